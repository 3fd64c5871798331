"""Self-attention on short sequences, which on Hopper shares a launch with its projections."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from backends import HOPPER, on
from harness import UNTIMED, Case, randn
from ingot._tools.contents import launches_of

FULL = 128  # blocks. With far fewer, two launches are faster


@pytest.fixture(params=HOPPER)
def hopper(request):
    return request.param


def heads_of(x, size):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def attend(q, k, v, size, **options):
    heads = (heads_of(each, size) for each in (q, k, v))
    return F.scaled_dot_product_attention(*heads, **options).transpose(1, 2).flatten(2)


def layer(batch, length, heads, size, *, depth=72, order=(0, 1, 2), is_causal=False, **options):
    def function(x, weight, bias):
        thirds = F.linear(x, weight, bias).chunk(3, -1)
        return attend(*(thirds[i] for i in order), size, is_causal=is_causal)

    weights = [randn(3 * heads * size, depth) / math.sqrt(depth), randn(3 * heads * size)]
    return Case(function, [randn(batch, length, depth)], weights, **options)


def names(model):
    return [kernel.name.removeprefix("ingot_") for kernel in model.kernels]


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((64, 33, 2, 64), "64"),
        ((64, 77, 4, 32), "128"),
        ((128, 128, 1, 64), "128"),
        ((128, 197, 1, 64), "256"),
        ((128, 256, 2, 32), "256"),
        ((66, 50, 4, 64), "64_pingpong"),
        ((132, 120, 4, 32), "128_pingpong"),
    ],
    ids=str,
)
def test_each_tile(hopper, shape, kernel):
    assert names(layer(*shape).check(hopper)) == [f"projected_attention_{kernel}"]


@pytest.mark.parametrize("length", [100, 230])
def test_a_causal_mask(hopper, length):
    layer(FULL, length, 2, 32, depth=16, is_causal=True, dtype=torch.bfloat16).check(hopper, uses="projected")


def test_the_thirds_may_come_in_any_order(hopper):
    layer(FULL, 50, 1, 64, order=(2, 0, 1)).check(hopper, uses="projected")


@pytest.mark.parametrize("order", [(0, 0, 2), (0, 1, 0), (0, 1, 1)], ids=str)
def test_a_third_that_serves_twice(hopper, order):
    layer(FULL, 100, 1, 64, depth=16, order=order).check(hopper)


def test_separate_projections_with_a_mask_and_a_bias(hopper):
    def function(x, mask, wq, wk, wv, bias):
        scores = bias.masked_fill(~mask[:, None, None], -math.inf)
        return attend(F.linear(x, wq), F.linear(x, wk), F.linear(x, wv), 32, attn_mask=scores)

    mask = torch.arange(70) < torch.randint(1, 71, (FULL // 2, 1))
    weights = [*(randn(128, 64) / 8 for _ in "qkv"), randn(4, 70, 70)]
    Case(function, [randn(FULL // 2, 70, 64), mask], weights).check(hopper, uses="projected")


def after_a_norm(batch, length, heads, **options):
    def function(x, first, gamma, beta, weight):
        return attend(
            *F.linear(F.layer_norm(F.linear(x, first), (96,), gamma, beta), weight).chunk(3, -1), 64
        )

    x = randn(batch, length, 96)
    x[:, ::7] += 500
    x[:, -1] = 60000  # rows past the end borrow these statistics, which would make infinities of them
    weights = [torch.eye(96), randn(96), randn(96), randn(192 * heads, 96) / 10]
    return Case(function, [x], weights, **options)


@pytest.mark.parametrize("sizes", [(8, 45, 16), (8, 100, 16), (16, 60, 16)], ids=str)
def test_after_a_folded_norm_of_rows_far_from_zero(hopper, sizes):
    assert "norm" not in names(after_a_norm(*sizes).check(hopper, uses="projected"))


def test_after_a_norm_that_is_folded_for_few_rows(hopper):
    case = after_a_norm(16, 64, 8, dynamic=[{0: Dim("batch", min=2, max=17)}])
    model = case.check(hopper, more=[[randn(17, 64, 96)]])
    for batch, norms in (16, 0), (17, 1):
        kinds = [launch["kind"] for launch in launches_of(model, {"batch": batch})]
        assert kinds == ["matmul", *["normalize"] * norms, "projection"]


def test_a_sequence_never_sees_its_neighbours(hopper):
    case = layer(FULL, 40, 1, 64)
    model, (x,) = case.check(hopper, uses="projected"), case.inputs
    spoiled = x.clone()
    spoiled[1::2] = math.nan
    assert torch.equal(model(spoiled)[::2], model(x)[::2])


def test_a_range_of_sizes_changes_kernels(hopper):
    axes = {0: Dim("batch", min=0, max=FULL), 1: Dim("length", min=2, max=128)}
    sizes = [(1, 2), (0, 50), (1, 128), (FULL, 32), (FULL, 33), (FULL, 64), (FULL, 65)]
    case = layer(2, 50, 1, 64, depth=16, dynamic=[axes])
    case.check(hopper, uses="projected", more=[[randn(*each, 16)] for each in sizes])


@pytest.mark.parametrize("gpu", [on("gpu", "sm_90")])
@pytest.mark.parametrize("sizes", [(11, 64), (11, 128), (11, 256), (33, 64), (33, 128)], ids=str)
def test_wide_layers(gpu, sizes):
    layer(*sizes, 12, 64, depth=768).check(gpu, uses="projected")


def test_few_long_projections_keep_their_launch():
    assert len(names(layer(1, 128, 12, 64, depth=768).compile(UNTIMED))) == 2


@pytest.mark.parametrize(
    "use",
    [
        lambda q, k, v: (attend(q, k, v, 64), k),
        lambda q, k, v: attend(q, k, v, 64) + v,
        lambda q, k, v: attend(q, k, v, 64, attn_mask=q[:, None, :, :1]),
        lambda q, k, v: attend(q[:, :40], k, v, 64),
        lambda q, k, v: attend(*(x.transpose(0, 1) for x in (q, k, v)), 64),
    ],
    ids=["an output", "another reader", "a bias", "some queries", "tokens first"],
)
def test_projections_that_are_needed_otherwise(use):
    def is_fused(use):
        case = Case(lambda x, w: use(*F.linear(x, w).chunk(3, -1)), [randn(FULL, FULL, 8)], [randn(192, 8)])
        return any("projected" in name for name in names(case.compile(UNTIMED)))

    assert is_fused(lambda q, k, v: attend(q, k, v, 64)) and not is_fused(use)
