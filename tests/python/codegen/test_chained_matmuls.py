"""Two narrow linear layers of many rows share a kernel."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from accuracy import assert_accurate
from backends import GPUS, HOPPER
from harness import UNTIMED, Case, randn

MANY = 16384


def perceptron(x, first, bias, second):
    return F.linear(F.gelu(F.linear(x, first, bias)), second)


def with_residual(x, first, bias, second):
    return perceptron(x, first, bias, second) * bias[: x.shape[1]] + x


def keeping_hidden(x, first, bias, second):
    hidden = F.linear(x, first, bias).relu()
    return F.linear(hidden, second), hidden


def case(function, depth, hidden, width, rows=MANY + 37, **options):
    weights = [
        randn(hidden, depth) / math.sqrt(depth),
        randn(hidden),
        randn(width, hidden) / math.sqrt(hidden),
    ]
    return Case(function, [randn(rows, depth)], weights, **options)


def names(model):
    return [kernel.name for kernel in model.kernels]


CASES = {
    "residual": lambda: case(with_residual, 64, 128, 64),
    "odd sides": lambda: case(perceptron, 72, 96, 37, dtype=torch.bfloat16),
    "kept": lambda: case(keeping_hidden, 64, 128, 24),
}


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("name", CASES)
def test_one_launch(name, backend):
    assert len(CASES[name]().check(backend, uses="chained").kernels) == 1


@pytest.mark.parametrize("backend", HOPPER)
def test_a_range_holds_both_forms_and_takes_new_weights(backend):
    made = case(perceptron, 32, 64, 32, rows=50, dynamic=[{0: Dim("rows", min=1, max=4 * MANY)}])
    model = made.check(backend, uses="chained", more=[[randn(MANY - 1, 32)]])
    made.weights[2].mul_(-2)
    model.set_weights({"weights.2": made.weights[2]})
    x = randn(MANY, 32).half()
    x[5, 3], x[77, 31] = math.nan, math.inf
    assert_accurate(model(x)[100:], *(each[100:] for each in made.references([x])), operator=True)
    assert (~model(x).isfinite()).any(1).nonzero().flatten().tolist() == [5, 77]


@pytest.mark.parametrize(
    "make",
    [
        lambda: case(perceptron, 64, 128, 64, rows=MANY - 1),
        lambda: case(perceptron, 192, 768, 192),
        lambda: case(perceptron, 64, 72, 16),
        lambda: case(perceptron, 128, 64, 128),
        lambda: case(perceptron, 64, 128, 64, dtype=torch.float32),
        lambda: case(lambda x, w, b, v: F.linear(h := F.linear(x, w), v) + h[:, :64], 64, 128, 64),
        lambda: case(lambda x, w, b, v: F.linear(F.linear(x, w).flip(0), v), 64, 128, 64),
    ],
    ids=[
        "few rows",
        "large weights",
        "odd hidden",
        "bottleneck",
        "fp32",
        "hidden as an operand",
        "reordered",
    ],
)
def test_near_misses(make):
    assert not any("chained" in name for name in names(make().compile(UNTIMED)))


@pytest.mark.parametrize("gpu", GPUS[:1])
@pytest.mark.parametrize("function", [with_residual, keeping_hidden])
def test_every_candidate(function, gpu):
    assert case(function, 96, 384, 96, rows=70001).check_every_candidate(gpu) > 1
