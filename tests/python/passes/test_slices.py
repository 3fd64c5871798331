"""Rows that only a slice reads are not computed."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from harness import CPU, UNTIMED, Case, randn, weight

BATCH, TOKENS = Dim("batch", max=4), Dim("tokens", min=8, max=40)


def block(x, up, bias, down):
    x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, (32,)), up, bias)), down)
    return F.layer_norm(x, (32,))


def rows_of_products(pick, dynamic=None):
    weights = [weight(64, 32), randn(64), weight(32, 64)]
    case = Case(lambda x, *w: pick(block(x, *w)), [randn(3, 10, 32)], weights, torch.float32, dynamic)
    case.check(CPU, more=[[randn(1, 8, 32)], [randn(4, 33, 32)]] if dynamic else ())
    products = [each.summary for each in case.compile(UNTIMED).kernels if each.summary.startswith("matmul")]
    return {summary.split("[")[1].split(",")[0] for summary in products}


@pytest.mark.parametrize(
    ("pick", "rows"),
    [
        (lambda y: y[:, 0], "3"),
        (lambda y: y[:, -2:], "6"),
        (lambda y: y[1], "10"),
        (lambda y: y.view(3, 5, 2, 32)[:, 3], "6"),
        (lambda y: y.view(3, 5, 2, 32)[:, :, 1], "15"),
        (lambda y: (y[:, 4].exp(), y[:, 4] * 2), "3"),
        # Near misses.
        (lambda y: y[:, 1:], "30"),
        (lambda y: y[:, ::5], "30"),
        (lambda y: y[..., :4], "30"),
        (lambda y: (y[:, 0], y[:, 1]), "30"),
        (lambda y: (y[:, 0], y), "30"),
        (lambda y: y.softmax(1)[:, 0], "30"),
        (lambda y: y.view(3, 4, 80)[:, 1], "30"),
    ],
)
def test_only_the_rows_of_a_slice_are_computed(pick, rows):
    assert rows_of_products(pick) == {rows}


@pytest.mark.parametrize("place", [0, -1])
def test_a_slice_of_a_dynamic_axis(place):
    assert rows_of_products(lambda y: y[:, place], [{0: BATCH, 1: TOKENS}]) == {"batch"}
