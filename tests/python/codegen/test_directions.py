"""Large kernels start at the end of a tensor that the one before them wrote last."""

import re

import pytest
import torch.nn.functional as F
from torch.export import Dim

from backends import AMPERE, CDNA, HOPPER
from harness import UNTIMED, Case, randn


def chain(before, **options):
    def function(x, w):
        for _ in range(before):
            x = F.linear(x, w).relu()
        heads = x.unflatten(-1, (-1, 40)).transpose(1, 2)
        x = F.linear(F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2), w)
        return F.layer_norm(x, (80,))

    return Case(function, [randn(7, 151, 80)], [randn(80, 80) / 9], **options)


def going_backwards(stages):
    """The kinds of kernel that do, at any size."""
    return set(re.findall(r"^  ([a-z]+).*\n(?:    .*\n)*?    .*, backwards$", stages["tune.steps"], re.M))


@pytest.mark.parametrize(("before", "kinds"), [(1, {"attention", "norm"}), (2, {"matmul"})])
@pytest.mark.parametrize("hopper", HOPPER)
def test_large_tensors_are_read_from_their_newer_end(hopper, before, kinds):
    stages = {}
    chain(before, dynamic=[{0: Dim("batch", min=7, max=400)}]).check(hopper, dump=stages.__setitem__)
    assert going_backwards(stages) == kinds


@pytest.mark.parametrize("backend", AMPERE + CDNA)
def test_the_norm_turns_on_other_targets_too(backend):
    stages = {}
    chain(1, dynamic=[{0: Dim("batch", min=7, max=400)}]).check(backend, dump=stages.__setitem__)
    assert going_backwards(stages) == {"norm"}


def test_small_tensors_stay_in_the_cache_anyway():
    stages = {}
    chain(2).compile(UNTIMED, dump=stages.__setitem__)
    assert not going_backwards(stages)
