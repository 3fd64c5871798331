"""What the passes leave of common patterns. Compiling for sm_90 needs no GPU, and shows the launches."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ingot
from accuracy import assert_accurate, randomize
from harness import CPU, UNTIMED, Case, randn


def launches(module, *args, **options):
    model = ingot.compile(randomize(module).eval(), args, target="sm_90", **options)
    return [kernel.summary.split(",")[0] for kernel in model.kernels]


def summaries(case):
    """Checks the optimised graph on the CPU too."""
    case.check(CPU)
    return [kernel.summary.split(",")[0] for kernel in case.compile(UNTIMED).kernels]


def test_a_chain_that_reuses_its_input_is_one_epilogue():
    def function(x, r, w):
        y = F.linear(x, w).view(2, 5, 4, 8).transpose(1, 2)
        return (y * torch.sigmoid(1.702 * y) + r).transpose(1, 2).flatten(2)

    case = Case(function, [randn(2, 5, 16), randn(2, 4, 5, 8)], [randn(32, 16)])
    assert summaries(case) == ["matmul + mul + sigmoid + mul + add"]


def test_a_value_with_other_users_is_stored():
    case = Case(lambda x, w: (y := F.linear(x, w), y.exp()), [randn(4, 16)], [randn(8, 16) / 4])
    assert summaries(case) == ["matmul", "exp"]


def test_parallel_linear_layers_merge_with_or_without_bias():
    def function(x, q, k, v, bias):
        parts = F.linear(x, q, bias), F.linear(x, k), F.linear(x, v, bias)
        heads = (part.unflatten(2, (2, 16)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)

    case = Case(function, [randn(2, 9, 24)], [*(randn(32, 24) / 5 for _ in range(3)), randn(32)])
    assert summaries(case) == ["matmul + add", "attention"]


def test_equal_work_is_done_once_and_unused_work_not_at_all():
    def function(x):
        x.cumsum(0)
        return x.softmax(-1) @ x.softmax(-1).T

    assert summaries(Case(function, [randn(8, 16)])) == ["normalize", "matmul"]


def test_zeros_of_either_sign_stay_apart():
    case = Case(lambda x: (1 / (x.abs() * 0.0), 1 / (x.abs() * -0.0)), [randn(4)], dtype=torch.float32)
    positive, negative = case.compile(CPU)(randn(4))
    assert (positive == torch.inf).all() and (negative == -torch.inf).all()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.left = nn.Sequential(nn.Conv2d(32, 16, 1, bias=False), nn.BatchNorm2d(16))
        self.right = nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.GroupNorm(4, 32), nn.SiLU())
        self.last = nn.Conv2d(48, 32, 3, padding=1)

    def forward(self, x):
        x = self.first(x)
        return (self.last(torch.cat([self.left(x), self.right(x)], 1)) + x).relu().mean((2, 3))


def test_a_cnn_has_no_transposes_copies_or_batch_norms():
    x = randn(2, 32, 6, 6).half().to(memory_format=torch.channels_last)
    assert [summary.split(" ")[0] for summary in launches(Branches().half(), x)] == [
        *("convolution", "convolution", "pool", "normalize", "convolution", "mean")
    ]
    assert launches(Branches().first.half(), x)[0] == "convolution + mul + add + max"
    assert launches(Branches().first.bfloat16(), x.bfloat16())[0] == "convolution + add + max"


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize(("weight", "variance", "spread"), [(1e-4, 100, 17), (6e4, 1e-3, 1e-3)])
def test_batch_norm_cannot_take_a_filter_out_of_fp16s_range(weight, variance, spread, precision):
    module = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)).eval().requires_grad_(False)
    module[0].weight *= 4
    module[0].bias *= spread
    module[1].weight.fill_(weight)
    module[1].running_var.fill_(variance)
    x = randn(1, 64, 8, 8) * spread
    exact, halved = module(x), copy.deepcopy(module).half()
    source, given = (module, x) if precision else (halved, x.half())
    model = ingot.compile(source, (given,), target="cpu", precision=precision)
    assert_accurate(model(given).half(), halved(x.half()), exact)


def test_a_layer_scale_is_not_folded_into_a_half_filter():
    case = Case(
        lambda x, w, scale: F.conv2d(x, w) * scale.view(-1, 1, 1),
        [randn(1, 32, 4, 4) * 1000],
        [randn(8, 32, 1, 1) / 50, torch.full((8,), 1e-6)],
    )
    case.check(CPU)


@pytest.mark.parametrize("causal", [False, True])
def test_a_mask_from_coordinates_and_padding_is_never_square(causal):
    def function(x, padding):
        at = torch.arange(x.shape[2])
        rows = torch.arange(x.shape[0]).view(-1, 1, 1, 1)
        visible = (at <= at[:, None] if causal else at[:, None] >= 0) & padding.bool()[rows, at]
        return F.scaled_dot_product_attention(x, x, x, visible.expand(-1, 1, x.shape[2], x.shape[2]))

    batch, length = Dim("batch", max=2), Dim("length", max=4096)
    padding = (torch.arange(9) < torch.tensor([[4], [9]])).long()
    case = Case(
        function, [randn(2, 1, 9, 16), padding], dynamic=[{0: batch, 2: length}, {0: batch, 1: length}]
    )
    assert summaries(case) == ["cast", "attention"]
    model = case.compile(UNTIMED)
    assert model.memory.arena < 4096 * 4096 // 8
    assert model.kernels[-1].config["after"] == ("0" if causal else "-1")


@pytest.mark.parametrize("lowest", [-1e4, -1e12, torch.finfo(torch.float32).min])
def test_mask_constants_survive_fp16(lowest):
    def function(x, padding):
        return (x @ x.transpose(1, 2) + (1 - padding[:, None]) * lowest).softmax(-1) @ x

    x, padding = randn(3, 8, 16) / 2, (torch.arange(8) < torch.tensor([[0], [3], [8]])).float()
    result = Case(function, [x, padding], dtype=torch.float32).compile(CPU, precision="fp16")(x, padding)
    assert result.dtype == torch.float32
    torch.testing.assert_close(result, function(x, padding), atol=3e-3, rtol=0)


def test_a_norm_written_out_survives_fp16():
    def function(x, w):
        y = F.linear(x, w)
        return y * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

    x, w = randn(4, 32) * 100, randn(32, 32)
    result = Case(function, [x], [w], dtype=torch.float32).compile(CPU, precision="fp16")(x)
    torch.testing.assert_close(result, function(x, w), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.lp_pool2d(x, 2, 2),
        lambda x, w: F.avg_pool2d(F.conv2d(x, w).relu().pow(3), 4).pow(1 / 3),
        lambda x, w: F.avg_pool2d(F.pad(x * x, (1, 1)), 2).sqrt(),
        lambda x, w: F.adaptive_avg_pool2d(x**2, 3).sqrt(),
        lambda x, w: (x**2 + F.conv2d(x, w) ** 2).sum(1).sqrt(),
        lambda x, w: F.avg_pool2d(x.abs() * 30, 4, divisor_override=1),
    ],
)
def test_sums_of_powers_survive_fp16(function):
    x, w = randn(1, 4, 4, 4) * 300, randn(4, 4, 1, 1)
    result = Case(function, [x], [w], dtype=torch.float32).compile(CPU, precision="fp16")(x)
    expected = function(x, w)
    assert (result - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    "reduce", [lambda y: y.amax(-1), lambda y: y.min(-1).values, lambda y: y.logsumexp(-1)]
)
def test_a_masked_row_has_finite_extremes_in_fp16(reduce, stored):
    def function(x, mask, w):
        return reduce(F.linear(x, w) + mask)

    x, mask, w = randn(3, 8), torch.zeros(3, 8), randn(8, 8) / 3
    mask[1] = mask[2, 4:] = -1e9
    inputs, weights = ([x], [mask, w]) if stored else ([x, mask], [w])
    result = Case(function, inputs, weights, dtype=torch.float32).compile(CPU, precision="fp16")(*inputs)
    torch.testing.assert_close(result, function(x, mask, w), atol=5e-3, rtol=1e-6)


def timestep_embedding(steps, frequencies):
    angles = steps[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)


def rotary_embedding(steps, frequencies):
    angles = (frequencies[:, None] @ steps[None]).T
    return torch.cat([angles, angles], 1).cos()


def looked_up_angles(steps, frequencies):
    return (frequencies * 1000)[steps.long() % 8].sin()


def whole_and_fraction(steps, frequencies):
    scaled = steps[:, None] * frequencies
    return (scaled.long() % 2).float() + scaled % 1


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "function", [timestep_embedding, rotary_embedding, looked_up_angles, whole_and_fraction]
)
def test_angles_and_what_is_rounded_keep_their_digits(function, precision):
    steps, frequencies = torch.tensor([431.0, 999.0, 3001.0]), torch.rand(8)
    model = Case(function, [steps], [frequencies], dtype=torch.float32).compile(CPU, precision=precision)
    torch.testing.assert_close(model(steps), function(steps, frequencies), atol=1e-2, rtol=0)


def test_a_tiny_bound_survives_fp16():
    def function(x):
        bounded = x.abs().clamp(min=1e-9)
        return x / bounded, bounded.log()

    x = torch.tensor([0.0, -2.0])
    result = Case(function, [x], dtype=torch.float32).compile(CPU, precision="fp16")(x)
    torch.testing.assert_close(result, function(x), atol=1e-2, rtol=0)


@pytest.mark.parametrize("select", [lambda y, rows: y[rows], lambda y, rows: F.max_pool1d(y, 2)])
def test_what_is_selected_from_a_kept_layer_stays_fp32(select):
    class Loud(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud = nn.Linear(8, 8)
            self.loud.weight.data *= 1e6

        def forward(self, x, rows):
            y = select(self.loud(x), rows)
            return F.layer_norm(y, y.shape[1:])

    module, inputs = Loud().requires_grad_(False), (randn(3, 8), torch.tensor([2, 0]))
    model = ingot.compile(module, inputs, target="cpu", precision="fp16", keep_fp32=["loud"])
    torch.testing.assert_close(model(*inputs), module(*inputs), atol=5e-3, rtol=0)


def test_scalars_are_not_taken_for_channels():
    scale, shift = torch.tensor(2.0), torch.tensor(3.0)
    Case(lambda x, a, b: x * a + b, [torch.tensor(1.0)], [scale, shift]).check(CPU)


def test_precision_converts_weights_when_they_are_set():
    model = ingot.compile(nn.Linear(256, 256), (randn(8, 256),), target="sm_90", precision="bf16")
    assert [kernel.summary.split(",")[0] for kernel in model.kernels] == ["matmul + add"]
    assert model.memory.weights == 256 * 256 * 2 + 256 * 4


class Overflowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.block = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
        self.block[0].weight.data *= 1e6
        self.block[2].weight.data /= 1e6

    def forward(self, x):
        return self.block(self.first(x))


def test_named_layers_stay_in_fp32(backend):
    module, x = Overflowing(), randn(4, 16)
    with pytest.raises(ingot.Error, match=r"add 'block\.0' to keep_fp32"):
        ingot.compile(module, (x,), precision="fp16", **backend)(x)
    model = ingot.compile(module, (x,), precision="fp16", keep_fp32=["block"], **backend)
    torch.testing.assert_close(model(x), module(x), atol=2e-3, rtol=0)
    assert "float16" in model.graph_text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16", "keep_fp32": ["bloc"]}, "names 'bloc'"),
        ({"keep_fp32": ["block"]}, "give precision"),
    ],
)
def test_a_mistaken_exemption_is_refused(options, message):
    with pytest.raises(ingot.CompileError, match=message):
        ingot.compile(Overflowing(), (randn(4, 16),), target="cpu", **options)


def rotated_halves(x, cos, sin):
    return x * cos + torch.cat([-x[..., 16:], x[..., :16]], -1) * sin


def rotated_apart(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[:, :16], sin[:, :16]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rotated_pairs(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


@pytest.mark.parametrize("rotate", [rotated_halves, rotated_apart, rotated_pairs])
def test_a_rotary_embedding_is_one_launch(rotate, backend):
    def function(x, cos, sin, w):
        q = F.linear(x, w).view(2, 9, 4, 32).transpose(1, 2)
        return rotate(q, cos, sin).transpose(1, 2)

    case = Case(function, [randn(2, 9, 16), randn(9, 32), randn(9, 32)], [randn(128, 16) / 4])
    assert len(case.check(backend).kernels) == (0 if backend["target"] == "cpu" else 2)
