"""Squeeze-and-excite in two launches, and scales of a 1x1 convolution's input that move to its weights."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from accuracy import assert_converted_accurate, relative_error
from backends import AMPERE, CDNA, HOPPER
from harness import UNTIMED, Case, WithWeights, launches_of, randn, weight, work_of
from ingot._compile import compile_with
from ingot._runtime.model import plan_of


def image(batch, channels, height, width):
    return (randn(batch, channels, height, width) + randn(batch, channels, 1, 1)).to(
        memory_format=torch.channels_last
    )


def gates_of(x, first, first_bias, second, second_bias, gate=torch.sigmoid):
    hidden = F.silu(F.conv2d(x.mean((2, 3), keepdim=True), first, first_bias))
    return gate(F.conv2d(hidden, second, second_bias))


def layers(channels, hidden):
    return [weight(hidden, channels, 1, 1), randn(hidden), weight(channels, hidden, 1, 1), randn(channels)]


def excited(x, *weights):
    return (x * gates_of(x, *weights)).permute(0, 2, 3, 1)


@pytest.mark.parametrize("backend", HOPPER + AMPERE + CDNA)
@pytest.mark.parametrize(
    ("shape", "hidden", "dtype"),
    [
        ((1, 32, 60, 50), 8, torch.float16),
        ((3, 144, 7, 7), 6, torch.float16),
        ((9, 264, 3, 5), 72, torch.bfloat16),
        ((2, 27, 9, 11), 5, torch.float16),
        ((2, 70, 2, 1), 300, torch.float16),
        ((2, 40, 12, 12), 10, torch.float32),
    ],
    ids=str,
)
def test_two_launches(shape, hidden, dtype, backend):
    model = Case(excited, [image(*shape)], layers(shape[1], hidden), dtype).check(backend)
    assert launches_of(model) == ["squeeze", "excite"]


@pytest.mark.parametrize("backend", HOPPER)
def test_linear_layers_and_a_residual(backend):
    def function(x, y, first, second):
        gates = F.hardsigmoid(F.linear(F.linear(x.mean(1), first).relu(), second))
        return (x * gates[:, None] + y).relu()

    case = Case(function, [randn(3, 50, 48), randn(3, 50, 48)], [weight(12, 48), weight(48, 12)])
    assert launches_of(case.check(backend)) == ["squeeze", "excite"]


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_value_stays_in_its_image(value, backend):
    x = image(3, 80, 5, 5)
    x[1, 70, 4, 4] = value
    Case(excited, [x], layers(80, 6)).check(backend, uses="excite")


@pytest.mark.parametrize("backend", HOPPER)
def test_many_images_keep_the_matmuls(backend):
    sizes = {0: Dim("batch", min=2, max=64), 2: Dim("height", min=2, max=40)}
    case = Case(excited, [image(2, 512, 3, 2)], layers(512, 256), dynamic=[sizes])
    model = case.check(
        backend, more=[(image(32, 512, 2, 2),), (image(33, 512, 2, 2),), (image(3, 512, 40, 2),)]
    )
    names = [
        [each["name"] for each in plan_of(model).launches_at({"batch": n, "height": 2})] for n in (32, 33)
    ]
    assert names[0] == ["ingot_squeeze", "ingot_excite"]
    assert not set(names[0]) & set(names[1])


NEAR_MISSES = {
    "gates-are-an-output": lambda x, *w: (x * (gates := gates_of(x, *w)), gates),
    "mean-is-read-twice": lambda x, *w: x * gates_of(x, *w) + x.mean((2, 3), keepdim=True),
    "gates-of-other-images": lambda x, *w: x * gates_of(x, *w).flip(0),
    "maximum": lambda x, *w: x * gates_of(x.amax((2, 3), keepdim=True), *w),
}


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name, backend):
    assert "excite" not in work_of(
        Case(NEAR_MISSES[name], [image(2, 16, 4, 4)], layers(16, 8)).check(backend)
    )


def projected(gate):
    def function(x, projection, *weights):
        x = F.max_pool2d(x, 3, 1, 1)
        return F.conv2d(x * gates_of(x, *weights, gate=gate), projection).permute(0, 2, 3, 1)

    return function


def scales_weights(model):
    return not any("convolution" in kernel.summary for kernel in model.kernels)


@pytest.mark.parametrize("backend", HOPPER + AMPERE)
@pytest.mark.parametrize(
    "gate", [torch.sigmoid, F.hardsigmoid, lambda x: (x - 9).sigmoid()], ids=["soft", "hard", "tiny"]
)
def test_gates_go_into_the_weights(gate, backend):
    case = Case(projected(gate), [image(3, 40, 12, 13) * 100], [weight(16, 40, 1, 1) / 20, *layers(40, 8)])
    case.weights[1].div_(100)
    model = case.check(backend)
    assert work_of(model) == ["pool", "squeeze", "excite", "matmul"]
    assert scales_weights(model)


@pytest.mark.parametrize(
    ("gate", "side", "results"), [(torch.exp, 12, 16), (torch.sigmoid, 8, 16), (torch.sigmoid, 12, 96)]
)
def test_gates_that_may_be_large_or_that_save_nothing_stay(gate, side, results):
    case = Case(projected(gate), [image(3, 40, side, side)], [weight(results, 40, 1, 1), *layers(40, 8)])
    assert not scales_weights(case.compile(UNTIMED))


@pytest.mark.parametrize("backend", HOPPER)
def test_under_precision(backend):
    module = WithWeights(projected(torch.sigmoid), [weight(16, 40, 1, 1), *layers(40, 8)])
    x = image(2, 40, 12, 13)
    model = compile_with(module, (x,), precision="fp16", **backend)
    assert_converted_accurate(model(x), module, (x,), "fp16")


def normalised(activation, padding=0):
    def function(x, mean, variance, scale, shift, first, projection):
        x = F.max_pool2d(F.conv2d(x, first), 2)
        y = activation(F.batch_norm(x, mean, variance, scale, shift))
        return F.conv2d(y, projection, padding=padding).permute(0, 2, 3, 1), x.permute(0, 2, 3, 1)

    statistics = [randn(32), torch.rand(32) + 0.5, randn(32) * 0.01, randn(32) * 0.01]
    return Case(function, [image(2, 32, 6, 6)], [*statistics, weight(32, 32, 1, 1), weight(24, 32, 1, 1)])


@pytest.mark.parametrize("backend", HOPPER)
def test_a_batch_norm_goes_into_the_next_weights(backend):
    assert work_of(normalised(lambda x: x).check(backend)) == ["matmul", "pool", "matmul"]


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize(
    "case", [normalised(F.relu), normalised(lambda x: x, 1)], ids=["activation", "padding"]
)
def test_a_batch_norm_that_cannot(case, backend):
    model = case.check(backend)
    assert work_of(model)[2] == "pointwise" or "prologue<" in model.kernels[2].source


@pytest.mark.parametrize("backend", HOPPER)
def test_exact_halves_far_from_zero_lose_no_digits(backend):
    def function(x, mean, variance, projection):
        x = F.max_pool2d(x, 2)
        return F.conv2d(F.batch_norm(x, mean, variance), projection), x

    weights = [torch.full((32,), 200.0), torch.rand(32) + 0.5, weight(24, 32, 1, 1)]
    Case(function, [image(2, 32, 6, 6) + 200], weights).check(backend)


@pytest.mark.parametrize("backend", HOPPER)
def test_tf32_rounds_after_the_batch_norm(backend):
    def function(x, mean, variance, projection):
        x = x.permute(0, 3, 1, 2)
        y = F.batch_norm(torch.cat([x[:, 8:], x[:, :8]], 1), mean, variance)
        return F.conv2d(y, projection).permute(0, 2, 3, 1)

    weights = [torch.full((16,), 200.0), torch.ones(16), weight(16, 16, 1, 1)]
    case = Case(function, [randn(2, 8, 8, 16) + 200], weights, torch.float32)
    result = case.compile(backend, precision="tf32")(*case.inputs)
    assert relative_error(result, case.references(case.inputs)[1]) < 1e-3
