"""One row for each operator, against PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ingot
from accuracy import Function, assert_matches, randomize

torch.manual_seed(0)


def r(*shape):
    return torch.randn(shape)


def ints(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, dtype=dtype)


x, y, row = r(3, 5, 12), r(3, 5, 12), r(12)
positive = x.abs() + 0.1
mask = r(3, 1, 12) > 0
i, j = ints(-20, 20, 4, 9), ints(1, 6, 4, 9) * (ints(0, 2, 4, 9) * 2 - 1)
special = torch.tensor([[0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -3.0, math.inf, -math.inf, math.nan]])
image, line = r(2, 6, 11, 9), r(2, 6, 17)
q, k, v = r(2, 4, 7, 16), r(2, 4, 9, 16), r(2, 4, 9, 16)
sdpa = F.scaled_dot_product_attention


def each(*functions):
    """One row for several operators that take the same inputs."""
    return lambda *inputs: [function(*inputs) for function in functions]


def assigned(x, y):
    x = x.clone()
    x[:, 1] = y[:, 0]
    x[1:, :, 2:9:3] += 1
    x[..., -2:] = 0
    return x


def in_place(x, y):
    return (x * 2).add_(y).relu_().mul_(y).clamp_(max=1).masked_fill_(y > 1, 3)


POINTWISE = {
    "unary": (each(torch.neg, torch.abs, torch.exp, torch.expm1, torch.square, torch.sign), x),
    "trigonometric": (each(torch.sin, torch.cos, torch.tanh, torch.sinh, torch.cosh, torch.erf), x),
    "tan": (torch.tan, x.clamp(-1.3, 1.3)),
    "logarithms": (each(torch.log, torch.log1p, torch.log2, torch.log10, torch.exp2), positive),
    "roots": (each(torch.sqrt, torch.rsqrt, torch.reciprocal), positive),
    "rounding": (each(torch.floor, torch.ceil, torch.round, torch.trunc), special),
    "classify": (each(torch.isnan, torch.isinf, torch.isfinite), special),
    "nan_to_num": (lambda x: torch.nan_to_num(x, 2.0, 7.0, -9.0), special),
    "arithmetic": (each(torch.add, torch.sub, torch.mul, torch.div, torch.minimum, torch.maximum), x, row),
    "extrema_propagate_nan": (lambda x: (torch.maximum(x, x.T), torch.minimum(x, x.T), x.relu()), special),
    "alpha": (lambda x, y: (x.add(y, alpha=2), x.sub(y, alpha=0.5), 1 - x, torch.rsub(x, y, alpha=3)), x, y),
    "addcmul": (each(torch.addcmul, torch.addcdiv, torch.lerp), x, y, positive),
    "powers": (lambda x: [x**p for p in (2, 3, 0.5, -0.5, -1, -2, 1.7, 0)] + [2**x, x**x], positive),
    "whole_powers": (lambda n: (3.0 ** n.double()).long(), torch.arange(20)),
    "float_division": (each(torch.fmod, torch.remainder, torch.floor_divide), i / 4, j / 2),
    "truncating_division": (lambda a, b: torch.div(a, b, rounding_mode="trunc"), i / 4, j / 2),
    "integer_division": (each(torch.fmod, torch.remainder, torch.floor_divide, torch.true_divide), i, j),
    "integer_rounding": (lambda a, b: [a.div(b, rounding_mode=mode) for mode in ("trunc", "floor")], i, j),
    "integer_arithmetic": (lambda a, b: (a * b - 3, a ** b.abs(), a.abs(), a.sign(), a.clamp(-3, 4)), i, j),
    "integer_wrapping": (lambda a: ((a * 50 + 100) // 3, (a.to(torch.uint8) - 9) > 100), i.to(torch.int8)),
    "bitwise": (lambda a, b: (a & b, a | b, a ^ b, ~a, a & 5), i.int(), j.int()),
    "comparisons": (each(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge), special, special.T),
    "compare_with_scalar": (lambda x: (x == 0.1, x > 0.3, x <= 1), torch.arange(12) / 10),
    "logical": (each(torch.logical_and, torch.logical_or, torch.logical_xor), i % 2, j > 0),
    "booleans": (lambda a, b: (a & b, a | ~b, a + b, a * b, a.logical_not(), a * 3), i > 0, j > 0),
    "promotion": (lambda x, a: (x * a[0, 0], a * 0.5, a.int() + a[0, 0], a.short() + a.int(), a > 0.5), x, i),
    "casts": (lambda x: [(x * 8).to(t) for t in (torch.int32, torch.int8, torch.bool)], ints(-9, 9, 40) / 16),
    "cast_rounds": (lambda x: x.bfloat16().to(x.dtype) == x, x),
    "type_as": (lambda x, a: a.type_as(x) + x[0, :4, :9], x, i),
    "where": (
        lambda m, x, y: (torch.where(m, x, y), torch.where(m, x, 2), torch.where(m, 1, 0)),
        mask,
        x,
        row,
    ),
    "masked_fill": (lambda x, m: (x.masked_fill(m, -math.inf), x.masked_fill(~m, x[0, 0, 0])), x, mask),
    "clamp": (lambda x, y: (x.clamp(-0.5, 1), x.clamp_min(0), x.clamp_max(0), x.clamp(y, y + 1)), x, row),
    "in_place": (in_place, x, y),
    "rectifiers": (each(F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.hardsigmoid, F.hardswish), x * 4),
    "gelu": (each(F.gelu, lambda x: F.gelu(x, approximate="tanh")), x * 3),
    "smooth": (each(torch.sigmoid, F.silu, F.mish, F.softplus, F.logsigmoid), x * 10),
    "elu": (each(F.elu, F.selu, lambda x: F.celu(x, 0.7)), x),
    "threshold": (lambda x: F.threshold(x, 0.25, 5), x),
    "prelu": (nn.PReLU(6), image),
    "glu": (F.glu, x),
    "by_decomposition": (each(F.softshrink, F.hardshrink, F.softsign, torch.frac), x),
}

SHAPES = {
    "reshape": (lambda x: (x.view(-1, 6), x.flatten(1), x.unflatten(2, (-1, 4)), x.mT.reshape(4, -1)), x),
    "squeeze": (lambda m: (m.squeeze(), m.squeeze(0), m.squeeze((0, 1)), m.unsqueeze(-1)), mask),
    "permute": (lambda x: (x.permute(2, 0, 1), x.transpose(0, -1), x[0].t(), x.movedim(0, 2)), x),
    "expand": (lambda a, x: (a.expand(2, -1, 5, -1), a.expand_as(x)), r(3, 1, 12), x),
    "slice": (lambda x: (x[1:], x[:, -3:], x[..., 1:-1:3], x[:, 7:], x[:, -9:99], x.narrow(2, 3, 4)), x),
    "select": (lambda x: (x[0], x[:, -1], x[1, 2, 3]), x),
    "split": (lambda x: (x.split(5, -1), x.split([1, 4], 1), x.chunk(3, 1), x.chunk(5, 2), x.unbind()), x),
    "flip": (lambda x: x.flip(0, -1), x),
    "cat": (lambda x, y: (torch.cat([x, y, x], 1), torch.cat([x, y[..., :1]], -1)), x, y),
    "cat_promotes": (lambda x, a: torch.cat([x[0, :, :9], a]), x, i),
    "stack": (lambda x, y: (torch.stack([x, y]), torch.stack([x, y], -1)), x, y),
    "roll": (lambda x: (x.roll(2, 1), x.roll((-1, 14), (0, 2)), x.roll(7)), x),
    "repeat": (lambda x: (x.repeat(2, 1, 3, 1), x.tile(2), x.repeat_interleave(3, 1)), x),
    "pad_constant": (lambda x: (F.pad(x, (1, 2, 0, 3), value=1.5), F.pad(x, (-2, 1, 1, -1))), image),
    "pad_borders": (
        lambda x: [F.pad(x, (2, 1, 0, 3), m) for m in ("reflect", "replicate", "circular")],
        image,
    ),
    "assignment": (assigned, x, y),
    "diff": (lambda x: (x.diff(), x.diff(2, 1, prepend=x[:, :1])), ints(0, 9, 3, 5, 4)),
    "triangles": (lambda x: (x.tril(), x.triu(2), x.tril(-1), (x > 0).triu()), x),
    "embedding": (nn.Embedding(20, 24), ints(0, 20, 3, 7)),
    "index": (lambda x, a: (x[a], x[:, a], x[a, a], x[a, :, a[0]], x[:, a, a[:, :1]]), x, ints(-3, 3, 2, 4)),
    "index_by_list": (lambda x: x[:, [4, 0, 0]], x),
    "index_select": (lambda x, a: x.index_select(1, a), x, ints(0, 5, 7, dtype=torch.int32)),
    "gather": (lambda x, a: (x.gather(1, a), x.gather(2, a)), x, ints(0, 5, 2, 4, 7)),
    "one_hot": (lambda a: (F.one_hot(a, 5), F.one_hot(a[0, 0], 7).float()), ints(0, 5, 3, 7)),
    "nearest": (lambda x: [F.interpolate(x, scale_factor=s) for s in (2, 3, 1.5, 0.6)], image),
    "nearest_to_size": (
        lambda x: [F.interpolate(x, (7, 20), mode=m) for m in ("nearest", "nearest-exact")],
        image,
    ),
    "nearest_1d": (lambda x: F.interpolate(x, 40), line),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), r(2, 8, 3, 5)),
    "fills": (lambda x: (torch.zeros_like(x), x.new_ones(2, 3), torch.full((4,), 7), x.new_full((), 1.5)), x),
    "integer_arange": (lambda x: torch.arange(-1.5, 9.5, 2.5, dtype=torch.int32), x),
    "linspace": (lambda x: [torch.linspace(-2, 5.5, n) for n in (0, 1, 2, 11)], x),
    "integer_linspace": (lambda x: torch.linspace(x, -30.5, 50, dtype=torch.int64), torch.tensor(4.75)),
    "arange": (lambda x: (torch.arange(5), torch.arange(9, -4, -3).int(), torch.arange(0.5, 3, 0.25)), x),
    "eye": (lambda x: torch.eye(5, 12, dtype=x.dtype) + x, x),
    "literal": (lambda x: x + torch.tensor([[1.0], [2], [3], [4], [5]], dtype=x.dtype), x),
}

REDUCTIONS = {
    "sum": (lambda x: (x.sum(), x.sum(1), x.sum((0, 2), keepdim=True)), positive),
    "sum_of_integers": (lambda a: (a.int().sum(0), (a > 0).sum()), i),
    "mean": (lambda x: (x.mean(), x.mean(-1), x.mean((0, 1), True)), positive),
    "prod": (lambda x: x.prod(1), x),
    "extrema": (lambda x: (x.max(), x.min(), x.amax((0, 2)), x.amin(1, True)), x),
    "extrema_with_indices": (lambda a: (a.max(1), a.min(0, keepdim=True)), i % 3),
    "extrema_of_nan": (lambda x: (x.amax(-1), x.amin(-1), x.argmax(-1)), special),
    "argmax": (lambda x: (x.argmax(), x.argmax(1), x.argmin(-1, keepdim=True)), x),
    "any_all": (lambda m: (m.any(), m.all(), m.any(0), m.all(0, True), m.any((0, 1))), mask),
    "variance": (lambda x: (x.var(), x.var(1, False), x.std(-1, correction=2), torch.var_mean(x, 0)), x + 30),
    "norms": (lambda x: [torch.linalg.vector_norm(x, p, 1) for p in (2, 1, 0, 3, math.inf)], x),
    "normalize": (F.normalize, x),
    "logsumexp": (lambda x: x.logsumexp(1), x * 20),
    "cumsum": (lambda x, a: (x.cumsum(1), x.cumprod(0), (a > 0).cumsum(-1)), x, i),
    "softmax": (lambda x: (x.softmax(-1), x.softmax(0), x.log_softmax(1)), x * 5),
    "rank_zero": (lambda x: (x.sum(0), x.mean(), x.softmax(0), x.argmax(), x.cumsum(0)), r()),
}

LAYERS = {
    "linear": (nn.Linear(12, 7), x),
    "linear_of_vector": (nn.Linear(12, 8, bias=False), row),
    "matmul": (lambda a, b: a @ b, x, r(12, 9)),
    "matmul_broadcasts": (torch.matmul, r(2, 1, 5, 8), r(3, 8, 6)),
    "matmul_vectors": (lambda x, row: (x @ row, row @ x.mT, row @ row, torch.outer(row, row)), x, row),
    "bmm": (torch.bmm, x, r(3, 12, 4)),
    "integer_addmm": (lambda i, j: torch.addmm(i[:, :4], i, j.t(), beta=2.7, alpha=-1.5), i, j),
    "flash_attention": (
        lambda *x: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*x)[0],
        q,
        k,
        v,
    ),
    "cross_entropy": (lambda p, y: F.binary_cross_entropy(p, y, reduction="none"), x.sigmoid(), y.sigmoid()),
    "addmm": (lambda c, a, b: (c.addmm(a, b), c.addmm(a, b, beta=0.5, alpha=2)), r(9), r(5, 12), r(12, 9)),
    "baddbmm": (lambda c, a, b: c.baddbmm(a, b.mT, beta=0, alpha=0.3), torch.full((3, 5, 5), math.nan), x, y),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), x, y),
    "conv2d": (nn.Conv2d(6, 8, 3, padding=1), image),
    "conv2d_uneven": (nn.Conv2d(6, 5, (3, 2), (2, 1), (0, 2), (1, 2)), image),
    "conv2d_grouped": (nn.Conv2d(6, 9, 3, groups=3, bias=False), image),
    "conv2d_same": (nn.Conv2d(6, 4, (4, 3), padding="same", dilation=(1, 2)), image),
    "conv2d_unbatched": (nn.Conv2d(6, 4, 3, padding=1, padding_mode="reflect"), image[0]),
    "conv1d": (nn.Conv1d(6, 4, 5, 2, 3, 2, groups=2), line),
    "max_pool": (each(nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2), nn.MaxPool2d((3, 2), 1, 1, 2)), image - 5),
    "max_pool_ceil": (each(*[nn.MaxPool2d(*a, ceil_mode=True) for a in [(2,), (2, 2, 1), (1, 3)]]), image),
    "avg_pool": (each(*[nn.AvgPool2d(3, 2, 1, count_include_pad=c) for c in (True, False)]), image),
    "avg_pool_ceil": (each(*[nn.AvgPool2d(4, 3, 1, True, c) for c in (True, False)]), image),
    "avg_pool_divisor": (nn.AvgPool2d(2, divisor_override=3), image),
    "pool1d": (each(nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(4, ceil_mode=True), nn.AdaptiveAvgPool1d(5)), line),
    "adaptive_avg_pool": (each(*[nn.AdaptiveAvgPool2d(size) for size in (1, (11, 3), (4, 5))]), image + 1),
    "adaptive_max_pool": (each(*[nn.AdaptiveMaxPool2d(size) for size in (1, (11, 3), (4, 5))]), image),
    "layer_norm": (nn.LayerNorm(12), x),
    "layer_norm_2d": (nn.LayerNorm((5, 12), bias=False), x),
    "rms_norm": (nn.RMSNorm(12), x),
    "rms_norm_of_tiny_values": (nn.RMSNorm(12), x * 1e-3),
    "group_norm": (nn.GroupNorm(2, 6), image),
    "group_norm_of_rows": (nn.GroupNorm(3, 12), x[0]),
    "instance_norm": (nn.InstanceNorm1d(6, affine=True), line),
    "instance_norm_tracked": (nn.InstanceNorm2d(6, track_running_stats=True), image),
    "batch_norm": (nn.BatchNorm2d(6), image),
    "batch_norm_plain": (nn.BatchNorm1d(12, affine=False), x[0]),
    "batch_norm_untracked": (nn.BatchNorm1d(6, track_running_stats=False), line),
    "attention": (sdpa, q, k, v),
    "attention_causal": (lambda *qkv: sdpa(*qkv, is_causal=True, scale=0.4), q, k, v),
    "attention_boolean_mask": (sdpa, q, k, v, (r(2, 1, 7, 9) > 0) & (torch.arange(7) != 3)[:, None]),
    "attention_float_mask": (sdpa, q, k, v, r(7, 9)),
    "attention_grouped": (lambda *qkv: sdpa(*qkv, enable_gqa=True), q, k[:, :2], v[:, :2]),
    "attention_rank_3": (sdpa, q[0], k[0], r(4, 9, 24), r(4, 1, 9)),
    "attention_rank_5": (sdpa, r(2, 3, 2, 5, 8), r(2, 1, 2, 6, 8), r(2, 1, 2, 6, 8)),
    "transformer_layer": (nn.TransformerEncoderLayer(12, 3, 20, batch_first=True), x),
}

ROWS = POINTWISE | SHAPES | REDUCTIONS | LAYERS
# The emulator compiles each kernel with the host's compiler, so it takes only a few rows.
EMULATED = {"integer_division", "flip", "gather", "avg_pool_divisor"}


@pytest.mark.rotates
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("name", ROWS)
def test_operator(name, dtype, backend):
    if backend["device"] == "emulator" and (name not in EMULATED or dtype != torch.float16):
        pytest.skip("the emulator takes a few rows")
    function, *inputs = ROWS[name]
    if isinstance(function, nn.Module):
        randomize(function)
    assert_matches(function, inputs, dtype, backend, operator=True)


CPU = {"target": "cpu"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=["bf16", "fp64"])
@pytest.mark.parametrize(
    "name",
    ["gelu", "powers", "softmax", "variance", "linear", "conv2d", "batch_norm", "attention_boolean_mask"],
)
def test_other_types(name, dtype):
    function, *inputs = ROWS[name]
    assert_matches(function, inputs, dtype, CPU, operator=True)


# Functions of [n, 4, m], where n runs from 1 and m from 3.
DYNAMIC = {
    "reshape": lambda x: (x.flatten(), x.view(x.shape[0], -1), x.transpose(0, 2).reshape(-1, 2, x.shape[0])),
    "slice": lambda x: (x[..., 1:], x[..., -2:], x[..., ::2], x[..., : x.shape[2] // 2], x[-1], x[:1]),
    "sizes_as_numbers": lambda x: (x * x.shape[0], x / x.shape[2], x * x.shape[2] ** -0.5),
    "arange": lambda x: x + torch.arange(x.shape[2]) + torch.arange(1, 2 * x.shape[0], 2)[:, None, None],
    "cat": lambda x: (torch.cat([x, x[..., 1:]], 2), torch.cat([x, x]), x.roll(1, 2), x.flip(0, 2)),
    "pad": lambda x: (F.pad(x, (0, -x.shape[2] % 4)), F.pad(x, (2, 1), "reflect")),
    "repeat": lambda x: (x.repeat(2, 1, 2), x[:, :1].expand(-1, x.shape[2], -1)),
    "reduce": lambda x: (x.mean((0, 2)), x.var(2), x.amax(0), x.softmax(2), x.cumsum(2), x.tril()),
    "matmul": lambda x: (x @ x.mT, x.mT @ x),
    "pool": lambda x: (F.max_pool2d(x[:, None], 3, 2, 1), F.avg_pool2d(x[:, None], 3, 2, 1, False, False)),
    "adaptive_pool": lambda x: F.adaptive_avg_pool1d(x, 1),
    "upsample": lambda x: F.interpolate(x, scale_factor=2),
    "group_norm": lambda x: F.group_norm(x, 2),
    "decomposed": lambda x: torch.einsum("nam,nbm->nab", x, x),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_sizes(name, backend):
    if backend["device"] == "emulator" and name != "sizes_as_numbers":
        pytest.skip("the emulator takes a few rows")
    shapes = ({0: Dim("n", min=1, max=6), 2: Dim("m", min=3, max=40)},)
    more = [(r(n, 4, m),) for n, m in [(1, 3), (6, 40), (2, 17)]]
    assert_matches(
        DYNAMIC[name],
        (r(3, 4, 10),),
        torch.float32,
        backend,
        dynamic_shapes=shapes,
        more_inputs=more,
        operator=True,
    )


def test_bounds_that_an_integer_cannot_hold_do_not_wrap_around():
    function = lambda a, b: (a.clamp(-1, 9), a.clamp_min(-3), b.clamp(-200, 200))  # noqa: E731
    a, b = torch.tensor([0, 5, 200], dtype=torch.uint8), torch.tensor([-100, 100], dtype=torch.int8)
    # PyTorch 2.11 itself wraps the first two around, and refuses the third.
    model = ingot.compile(Function(function), (a, b), check=torch.__version__ >= "2.16", **CPU)
    assert [y.tolist() for y in model(a, b)] == [[0, 5, 9], [0, 5, 200], [-100, 100]]


@pytest.mark.parametrize("weight", [1.0, 0.75, 0.25, torch.tensor([1.0, 0.0, 0.75])])
def test_lerp_starts_from_the_nearer_end(weight):
    a, b = torch.tensor([1e30, 0.5, math.inf]), torch.tensor([0.5, 1e30, 1.0])
    model = ingot.compile(Function(lambda a, b: torch.lerp(a, b, weight)), (a, b), **CPU)
    torch.testing.assert_close(model(a, b), torch.lerp(a, b, weight), equal_nan=True)


@pytest.mark.parametrize("bad", [-1, 5])
def test_one_hot_reports_a_class_out_of_range(bad, backend):
    model = ingot.compile(Function(lambda a: F.one_hot(a, 5)), (torch.tensor([0, 4]),), **backend)
    with pytest.raises(ingot.InputError, match="index"):
        model(torch.tensor([0, bad]))
        model.synchronize()
