"""Norms between matmuls, which on Hopper have no launch of their own."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from accuracy import assert_accurate, relative_error
from backends import HOPPER, on
from harness import UNTIMED, Case, randn
from ingot._tools.contents import launches_of


@pytest.fixture(params=HOPPER)
def hopper(request):
    return request.param


def block(rows, width, hidden, *, exact=False, scale=1.0, **options):
    """As in BERT. If `exact`, the norm gets the input itself, so that no earlier rounding hides its error."""

    def function(x, first, gamma, beta, up, bias, down):
        normed = F.layer_norm(F.linear(x, first), (width,), gamma, beta, 1e-12)
        inner = F.gelu(F.linear(normed, up, bias))
        return inner, F.linear(inner, down) + normed

    first = torch.eye(width) if exact else randn(width, width) / math.sqrt(width)
    norm = [(randn(width) * 0.5).exp() * scale, randn(width) * scale]
    rest = [randn(hidden, width) / width, randn(hidden) * scale / 8, randn(width, hidden) / math.sqrt(hidden)]
    return Case(function, [randn(rows, width)], [first, *norm, *rest], **options)


def launches(model, **sizes):
    return [launch["name"].split("_")[1] for launch in launches_of(model, sizes)]


@pytest.mark.parametrize(
    ("candidate", "shape"), [("64x64_split2", (77, 288, 264)), ("256x64", (300, 96, 72))]
)
def test_each_kind_of_matmul(hopper, candidate, shape):
    assert launches(block(*shape).check(hopper, candidate)) == ["matmul"] * 3


@pytest.mark.parametrize("example", [9, 1000, 1500])
def test_a_range_of_rows_folds_only_the_few(hopper, example):
    case = block(example, 96, 72, dynamic=[{0: Dim("rows", min=2, max=1500)}])
    model = case.check(hopper, more=[[randn(rows, 96)] for rows in (1024, 1025)])
    assert launches(model, rows=1024) == ["matmul"] * 3
    assert launches(model, rows=1025) == ["matmul", "norm", "matmul", "matmul"]


def test_two_norms_that_stop_folding_at_different_rows(hopper):
    def function(x, first, gamma, wide, narrow, last):
        normed = F.layer_norm(F.linear(x, first), (32,), gamma)
        summed = F.linear(F.linear(normed, wide), narrow) + normed
        return F.linear(F.layer_norm(summed, (32,), gamma), last)

    weights = [randn(32, 32), randn(32), randn(4096, 32) / 6, randn(32, 4096) / 64, randn(8, 32)]
    case = Case(function, [randn(5, 32)], weights, dynamic=[{0: Dim("rows", min=2, max=1100)}])
    model = case.check(hopper, more=[[randn(rows, 32)] for rows in (769, 1025)])
    assert [launches(model, rows=rows).count("norm") for rows in (768, 769, 1024, 1025)] == [0, 1, 1, 2]


@pytest.mark.parametrize("shape", [(1025, 64, 64), (1000, 64, 4096)], ids=["many rows", "many results"])
def test_a_norm_keeps_its_launch_where_that_is_faster(shape):
    assert launches(block(*shape).compile(UNTIMED)) == ["matmul", "norm", "matmul", "matmul"]


@pytest.mark.parametrize(("rows", "width"), [(200, 1056), (1000, 2944)])
@pytest.mark.parametrize("gpu", [on("gpu", "sm_90")])
def test_every_candidate(rows, width, gpu):
    case = block(rows, width, width, exact=True)
    case.inputs[0][::7] += 500
    assert "norm" not in launches(case.compile(UNTIMED))
    assert case.check_every_candidate(gpu) > 3


@pytest.mark.parametrize("candidate", ["64x32", "64x64_split2", "128x128", "64x64_split3"])
def test_a_tile_starts_again_for_a_row_far_from_zero(candidate, hopper):
    case = block(130, 1056, 256, exact=True)
    case.inputs[0][[3, 129]] += 500
    model = case.compile(hopper, choose=lambda names: names.index(candidate) if candidate in names else 0)
    assert any(kernel.name.endswith(candidate) and "norm_is_rms" in kernel.source for kernel in model.kernels)
    assert_accurate(model(*case.inputs), *case.references(case.inputs), operator=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_rows_far_from_zero(hopper, dtype):
    case = block(70, 96, 40, exact=True, dtype=dtype)
    (x,) = case.inputs
    x[1] += 1000
    x[12] = x[12] * 0.001 - 0.03
    x[21] = 60000 + x[21] * 300
    x[65] = 777
    x[66] = 0
    model = case.check(hopper)
    assert "norm" not in launches(model)
    _, exact = case.references(case.inputs)
    for ours, truth in zip(model(x), exact, strict=True):
        assert max(map(relative_error, ours, truth)) < 2 * torch.finfo(dtype).eps


def test_scales_that_would_leave_the_range_of_the_weights(hopper):
    case = block(20, 96, 40, exact=True, scale=2e-3)
    assert (case.weights[1] * case.weights[3]).abs().median() < torch.finfo(torch.float16).tiny
    case.check(hopper)


def test_rms_norm_before_a_gate(hopper):
    def function(x, first, gamma, gate, up):
        x = x + F.linear(x, first)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        normed = gamma * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        return F.silu(F.linear(normed, gate)) * F.linear(normed, up)

    weights = [randn(64, 64) / 8, randn(64), randn(96, 64) / 8, randn(96, 64) / 8]
    model = Case(function, [randn(2, 21, 64) + 1], weights).check(hopper, uses="gated")
    assert launches(model) == ["matmul", "matmul"]


def test_layer_norm_between_a_convolution_and_a_gate(hopper):
    def function(x, first, gamma, beta, both, bias):
        tokens = F.conv2d(x, first, padding=1).flatten(2).transpose(1, 2)
        value, gate = F.linear(F.layer_norm(tokens, (64,), gamma, beta), both, bias).chunk(2, -1)
        return value * F.gelu(gate)

    weights = [randn(64, 24, 3, 3) / 15 + 0.1, randn(64), randn(64), randn(128, 64) / 8, randn(128)]
    image = randn(2, 24, 5, 7).to(memory_format=torch.channels_last)
    assert launches(Case(function, [image], weights).check(hopper))[-2:] == ["convolution", "matmul"]


def test_a_range_of_rows_with_new_weights(hopper):
    case = block(9, 64, 32, dynamic=[{0: Dim("rows", min=2, max=1100)}])
    model = case.check(hopper, more=[[randn(rows, 64)] for rows in (512, 513)])
    case.weights[1].mul_(-3)
    model.set_weights({"weights.1": case.weights[1]})
    assert_accurate(model(*case.inputs), *case.references(case.inputs), operator=True)


@pytest.mark.parametrize(
    "use",
    [
        lambda normed, w: (normed, F.linear(normed, w)),
        lambda normed, w: F.linear(normed, w) + normed,
        lambda normed, w: F.linear(normed[:5], w),
    ],
    ids=["an output", "both operands", "some rows"],
)
def test_a_norm_that_is_needed_whole_keeps_its_launch(use):
    def function(x, w, gamma):
        return use(F.layer_norm(F.linear(x, w), (64,), gamma), w)

    assert (
        launches(Case(function, [randn(9, 64)], [randn(64, 64), randn(64)]).compile(UNTIMED)).count("norm")
        == 1
    )


def scales_and_folds(before, x, first, width):
    """Whether the next layer's weights take the norm's scale, and whether the norm loses its launch."""

    def function(x, first, gamma, last):
        return F.linear(F.layer_norm(before(x, first), (width,), gamma), last)

    stages = {}
    case = Case(function, [x], [first, randn(width), randn(8, width)])
    model = case.compile(UNTIMED, dump=stages.__setitem__)
    prepared = [line for line in stages["tune.steps"].splitlines() if line.startswith("prepare")]
    return any("mul" in line for line in prepared), "norm" not in launches(model)


@pytest.mark.parametrize(("width", "folds"), [(8192, True), (8224, False)])
def test_weights_are_scaled_only_at_widths_that_fold(width, folds):
    assert scales_and_folds(F.linear, randn(9, 16), randn(width, 16), width) == (folds, folds)


def test_weights_are_not_scaled_after_a_batched_matmul():
    assert scales_and_folds(torch.bmm, randn(2, 9, 16), randn(2, 16, 64), 64) == (False, False)


@pytest.mark.parametrize(("groups", "folds"), [(1, True), (2, False)])
def test_weights_are_not_scaled_after_a_grouped_convolution(groups, folds):
    def tokens(x, first):
        return F.conv2d(x, first, padding=1, groups=groups).flatten(2).transpose(1, 2)

    image = randn(2, 128, 5, 7).to(memory_format=torch.channels_last)
    assert scales_and_folds(tokens, image, randn(128, 128 // groups, 3, 3), 128) == (folds, folds)
