"""Query heads that share a head of keys become the rows of one tile, where they have few queries."""

import pytest
import torch.nn.functional as F
from torch.export import Dim

from backends import AMPERE, CDNA, HOPPER
from harness import UNTIMED, Case, randn
from ingot._runtime.model import plan_of


def grouped(queries, keys, key_heads=2, masked=False, dynamic=None, **options):
    def function(q, k, v, *bias):
        return F.scaled_dot_product_attention(q, k, v, *bias, enable_gqa=True, **options)

    inputs = [randn(2, 8, queries, 64), randn(2, key_heads, keys, 64), randn(2, key_heads, keys, 64)]
    return Case(function, inputs + [randn(2, 8, queries, keys)] * masked, dynamic=dynamic)


def blocks_of(model):
    return next(each["grid"][0] for each in plan_of(model).launches_at({}) if "attention" in each["name"])


@pytest.mark.parametrize("backend", HOPPER + AMPERE + CDNA)
@pytest.mark.parametrize(
    ("queries", "key_heads", "masked"), [(1, 2, False), (1, 1, True), (3, 4, True), (5, 2, False)]
)
def test_a_block_serves_all_heads_of_a_group(queries, key_heads, masked, backend):
    assert blocks_of(grouped(queries, 150, key_heads, masked).check(backend)) == 2 * key_heads


@pytest.mark.parametrize("backend", HOPPER)
def test_with_a_split_over_keys(backend):
    keys = {2: Dim("keys", min=2, max=3000)}
    case = grouped(1, 1100, dynamic=[None, keys, keys])
    case.check(
        backend, uses="merge_attention", more=[(case.inputs[0], randn(2, 2, 7, 64), randn(2, 2, 7, 64))]
    )


@pytest.mark.parametrize("backend", HOPPER)
def test_a_causal_band_keeps_the_heads_apart(backend):
    assert blocks_of(grouped(3, 40, is_causal=True).check(backend)) == 2 * 8


def test_many_queries_fill_their_own_tiles():
    assert blocks_of(grouped(33, 40).compile(UNTIMED)) == 2 * 8


@pytest.mark.parametrize("backend", HOPPER)
def test_heads_that_interleave_their_groups_stay_apart(backend):
    def function(q, k):
        return F.scaled_dot_product_attention(q, *[k.repeat(1, 4, 1, 1)] * 2)

    assert blocks_of(Case(function, [randn(2, 8, 1, 64), randn(2, 2, 40, 64)]).check(backend)) == 2 * 8
