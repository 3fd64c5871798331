"""Batches of small matrices are multiplied as they lie, with no copy into aligned rows."""

import math

import pytest
import torch
from torch.export import Dim

from backends import AMPERE, HOPPER
from harness import UNTIMED, Case, launches_of, randn


def batched(rows, depth, columns, batch=35, function=torch.bmm, **options):
    return Case(function, [randn(batch, rows, depth), randn(batch, depth, columns)], **options)


def transposed_with_epilogue(a, b):
    return (a.mT @ b.flip(1)).tanh() + b[:, :1]


CASES = {
    "odd columns": lambda: batched(27, 64, 27),
    "transposed": lambda: batched(37, 37, 12, function=transposed_with_epilogue, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("backend", HOPPER + AMPERE[1:])
@pytest.mark.parametrize("name", CASES)
def test_one_launch(name, backend):
    assert launches_of(CASES[name]().check(backend)) == ["matmul_small"]


@pytest.mark.parametrize("backend", AMPERE)
def test_dynamic_sizes_keep_a_nan_in_its_matrix(backend):
    rows, depth = Dim("rows", min=1, max=20), Dim("depth", min=1, max=70)
    made = batched(5, 33, 7, dynamic=[{1: rows, 2: depth}, {1: depth}])
    model = made.check(backend, uses="matmul_small", more=[[randn(35, 20, 70), randn(35, 70, 7)]])
    a, b = made.inputs
    a[3, 0, 0] = b[9, 0, 0] = math.nan
    assert model(a, b).isnan().any((1, 2)).nonzero().flatten().tolist() == [3, 9]


NEAR_MISSES = {
    "aligned": lambda: batched(27, 64, 27, function=lambda a, b: a @ a.mT),
    "large": lambda: batched(63, 64, 63),
    "long": lambda: batched(27, 512, 27),
    "few": lambda: batched(27, 64, 27, batch=4),
    "fp32": lambda: batched(27, 64, 27, dtype=torch.float32),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    assert "matmul_small" not in launches_of(NEAR_MISSES[name]().compile(UNTIMED))
