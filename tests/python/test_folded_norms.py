"""Norms between matmuls, which on Hopper have no launch of their own."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from accuracy import assert_accurate, relative_error
from backends import HOPPER, on
from harness import UNTIMED, Case, randn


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


def launches(model):
    return [kernel.name.split("_")[1] for kernel in model.kernels]


@pytest.mark.parametrize(
    ("candidate", "shape"), [("64x64_split2", (77, 288, 264)), ("256x64", (300, 96, 72))]
)
def test_each_kind_of_matmul(hopper, candidate, shape):
    assert launches(block(*shape).check(hopper, candidate)) == ["matmul"] * 3


def test_many_rows_have_their_moments_merged_once(hopper):
    case = block(8600, 96, 72, dynamic=[{0: Dim("rows", min=1024, max=8600)}])
    wanted = "128x64_pingpong"
    model = case.compile(hopper, choose=lambda names: names.index(wanted) if wanted in names else 0)
    assert launches(model) == ["matmul", "merge", "matmul", "matmul"] and wanted in model.kernels[-1].name
    assert_accurate(model(*case.inputs), *case.references(case.inputs), operator=True)


@pytest.mark.parametrize("shape", [(1025, 64, 64), (1000, 64, 4096)], ids=["many rows", "many results"])
def test_a_norm_keeps_its_launch_where_that_is_faster(shape):
    assert launches(block(*shape).compile(UNTIMED)) == ["matmul", "norm", "matmul", "matmul"]


@pytest.mark.parametrize(
    ("rows", "width", "dynamic"),
    [
        (200, 1056, None),
        *(
            (rows, width, [{0: Dim("rows", min=1024, max=rows)}])
            for rows, width in [(2000, 1664), (8200, 416)]
        ),
    ],
)
@pytest.mark.parametrize("gpu", [on("gpu", "sm_90")])
def test_every_candidate(rows, width, dynamic, gpu):
    case = block(rows, width, width, exact=True, dynamic=dynamic)
    case.inputs[0][::7] += 500
    assert "norm" not in launches(case.compile(UNTIMED))
    assert case.check_every_candidate(gpu) > 3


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

    weights = [randn(64, 16, 3, 3) / 12 + 0.1, randn(64), randn(64), randn(128, 64) / 8, randn(128)]
    image = randn(2, 16, 5, 7).to(memory_format=torch.channels_last)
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
