"""Pointwise work on the input of a linear layer runs inside the Hopper matmul."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import ingot
from backends import GPUS, HOPPER
from harness import UNTIMED, Case, launches_of, randn, weight, work_of


def activated(x, w, scale, shift):
    return F.linear((x * scale + shift).relu(), w)


def case(function=activated, rows=70, depth=96, width=128, **options):
    return Case(function, [randn(rows, depth)], [weight(width, depth), randn(depth), randn(depth)], **options)


def reciprocal(x, w, scale, shift):
    """Infinite where TMA fills in zeros."""
    return F.linear(1 / x.abs(), w)


def with_runtime_scale(x, w, scale, shift):
    return F.linear(x[1:] * x[0] + shift, w) + x[1:, :64]


def from_floats(x, w, scale, shift):
    return F.linear((x.float().cumsum(0) * scale + shift).relu().to(w.dtype), w), x.float().cumsum(0)


def gated(x, w, scale, shift):
    x = x * scale
    return F.silu(F.linear(x, w[:64])) * F.linear(x, w[64:])


def dense_block(x, first, second, scale, shift):
    for w in (first, second):
        channels = x.shape[1]
        y = (x * scale[:channels, None, None] + shift[:channels, None, None]).relu()
        x = torch.cat([x, F.conv2d(y, w)], 1)
    return x


CASES = {
    "split": (lambda: case(depth=584), "64x64_split3"),
    "two row blocks": (lambda: case(rows=300, depth=32, dtype=torch.bfloat16), "256x64"),
    "zeros past k": (lambda: case(reciprocal, depth=72), None),
    "runtime scale": (lambda: case(with_runtime_scale, width=64), None),
    "ping-pong": (lambda: case(rows=8600, depth=128, width=64), "64x64_pingpong"),
}


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("name", CASES)
def test_one_launch(name, backend):
    make, candidate = CASES[name]
    model = make().check(backend, candidate)
    assert work_of(model) == ["matmul"]
    assert not any(kernel.spilled_bytes for kernel in model.kernels)


@pytest.mark.parametrize("backend", HOPPER)
def test_a_matrix_of_floats(backend):
    model = case(from_floats, rows=130, depth=152).check(backend, "128x64")
    assert [kernel.config["a_panels"] for kernel in model.kernels if "matmul" in kernel.name] == ["2"]


def test_a_gate_shares_the_prologue():
    assert work_of(case(gated).compile(UNTIMED)) == ["matmul"]


@pytest.mark.parametrize("backend", HOPPER)
def test_slices_of_a_concatenation(backend):
    weights = [weight(32, 64, 1, 1), weight(32, 96, 1, 1), randn(96), randn(96)]
    x = randn(2, 64, 5, 7).to(memory_format=torch.channels_last)
    made = Case(dense_block, [x], weights, dynamic=[{0: Dim("batch", min=1, max=3)}])
    model = made.check(backend, more=[[x[:1]]])
    assert work_of(model).count("matmul") == 2 and "pointwise" not in work_of(model), launches_of(model)


@pytest.mark.parametrize("backend", HOPPER)
def test_overflow_is_reported_for_real_rows_alone(backend):
    x = torch.full((5, 72), 300.0)
    made = Case(lambda x, w: F.linear((x - 300) * 300, w), [x], [weight(64, 72) / 100], torch.float32)
    model = made.compile(backend, precision="fp16")
    assert any("report_prologue_overflow" in kernel.source for kernel in model.kernels)
    assert not model(x).any()
    model.synchronize()
    x[4, 71] = 0
    with pytest.raises(ingot.Error, match="does not fit float16"):
        model(x), model.synchronize()


NEAR_MISSES = {
    "another reader": lambda: case(lambda x, w, s, b: (F.linear(y := x.relu(), w), y)),
    "also the residual": lambda: case(lambda x, w, s, b: F.linear(y := x.relu(), w) + y, width=96),
    "varies by row": lambda: case(lambda x, w, s, b: F.linear((x * s[:70, None]).relu(), w)),
    "two matrices": lambda: case(lambda x, w, s, b: F.linear(x[:35] * x[35:], w)),
    "reversed columns": lambda: case(lambda x, w, s, b: F.linear(x.cumsum(1).flip(1).relu(), w)),
    "many columns": lambda: case(width=1024),
    "odd depth": lambda: case(depth=70),
    "fp32": lambda: case(dtype=torch.float32),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    assert not any("prologue<" in kernel.source for kernel in NEAR_MISSES[name]().compile(UNTIMED).kernels)


@pytest.mark.parametrize("gpu", GPUS[:1])
@pytest.mark.parametrize("rows", [1570, 25090])
def test_every_candidate(rows, gpu):
    assert case(rows=rows, depth=608).check_every_candidate(gpu) > 1
