"""The near misses of rewrites: inputs on which a rewrite's assumption would fail, against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ingot
from accuracy import Function
from backends import HOPPER, home_of
from harness import CPU, UNTIMED, Case, randn
from ingot._compile import compile_with

NAN, INF = torch.nan, torch.inf


def spoiled(x, *places):
    """With NaN, infinity and minus infinity in turn."""
    for place, value in zip(places, [NAN, INF, -INF], strict=False):
        x[place] = value
    return x


FILTERS = {
    "stem of 3": (F.conv2d, (8, 3, 3, 3), {"stride": 2, "padding": 1}),
    "stem of 7": (F.conv2d, (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "stem of 11": (F.conv2d, (8, 3, 11, 11), {"stride": 4, "padding": 2}),
    "stem of 5 by 4": (F.conv2d, (8, 3, 5, 4), {"stride": (2, 1)}),
    "stem of 3 by 9": (F.conv2d, (8, 3, 3, 9), {"stride": (2, 1)}),
    "stem of 6 by 5": (F.conv2d, (8, 3, 6, 5), {"stride": (4, 3), "padding": (1, 0)}),
    "stem with a long stride": (F.conv2d, (8, 3, 2, 11), {"stride": (3, 10)}),
    "transposed": (F.conv_transpose2d, (3, 8, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    "transposed with gaps": (F.conv_transpose2d, (3, 8, 2, 3), {"stride": (3, 2), "dilation": (1, 2)}),
}


@pytest.mark.parametrize("name", FILTERS)
def test_a_pixel_that_is_not_finite_stays_in_its_windows(name, backend):
    function, shape, options = FILTERS[name]
    x = spoiled(randn(2, 3, 24, 24), (0, 0, 4, 4), (0, 1, 16, 15), (1, 2, 9, 10))
    Case(lambda x, w: function(x, w, **options), [x], [randn(*shape)]).check(backend)


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
@pytest.mark.parametrize("dilation", [1, 2, 3])
def test_transposed_convolutions_read_only_their_taps(stride, dilation):
    def function(x, bias, *weights):
        options = {"stride": stride, "dilation": dilation, "groups": 2, "output_padding": stride - 1}
        return [F.conv_transpose1d(x, w, bias, padding=p, **options) for w in weights for p in (0, 1, 5)]

    x = spoiled(randn(1, 4, 30), (0, 0, 4), (0, 1, 15), (0, 3, 29))
    Case(function, [x], [randn(6), *(randn(4, 3, taps) for taps in (1, 2, 3, 5))], torch.float32).check(CPU)


@pytest.mark.parametrize("precision", ["tf32x3", "tf32"])
def test_tensor_cores_keep_infinities(precision, backend):
    x, w = spoiled(randn(20, 32), (0, 0), (1, 1), (2, 2)), randn(24, 32)
    w[3] = 1  # it has no rest
    w[5, 7], x[9, 7] = float("inf"), 2
    case = Case(F.linear, [x], [w], dtype=torch.float32)
    result = case.compile(backend, precision=precision)(x)
    torch.testing.assert_close(result, F.linear(x, w), equal_nan=True, atol=2e-2, rtol=0)


def written_attention(guard):
    def function(q, k, v, bias):
        weights = (q @ k.mT / 4 + bias).softmax(-1)
        return (torch.where(weights.isnan(), 0, weights) if guard else weights) @ v

    return function


@pytest.mark.parametrize("guard", [False, True], ids=["plain", "guarded"])
@pytest.mark.parametrize(
    ("queries", "keys", "dtype"),
    [(70, 150, torch.float16), (6, 1100, torch.float16), (9, 40, torch.float64)],
    ids=["tiled", "split", "plain"],
)
def test_a_softmax_that_is_nan_gives_what_was_written(queries, keys, dtype, guard, backend):
    q, k, v, bias = (
        randn(2, 1, queries, 32),
        randn(2, 1, keys, 32),
        randn(2, 1, keys, 32),
        randn(queries, keys),
    )
    q[0, 0, 1, 3] = v[1, 0, 7, 5] = NAN
    bias[2], bias[3, keys - 2], bias[4, 0], bias[5, : keys // 2] = -INF, INF, NAN, -INF
    Case(written_attention(guard), [q, k, v, bias], dtype=dtype).check(backend, uses=None)


def causal(fill, how):
    def function(q, k, v):
        hidden = torch.arange(k.shape[-2]) > torch.arange(q.shape[-2])[:, None]
        addend = torch.zeros(hidden.shape, dtype=q.dtype).masked_fill(hidden, fill)
        if how == "sdpa":
            return F.scaled_dot_product_attention(q, k, v, addend, scale=1)
        scores = q @ k.mT
        return (scores + addend if how == "added" else scores.masked_fill(hidden, fill)).softmax(-1) @ v

    return function


@pytest.mark.parametrize("how", ["added", "filled", "sdpa"])
@pytest.mark.parametrize("fill", [-1e4, -65504, -1e9])
def test_a_finite_mask_is_a_number_like_any_other(fill, how):
    q, v = torch.ones(1, 1, 8, 1), randn(1, 1, 8, 4)
    k = fill * torch.tensor([3.0, 2.5, 5, -2, 0.25, -4, 7, -1]).view(1, 1, 8, 1)
    Case(causal(fill, how), [q, k, v], dtype=torch.float32).check(CPU)


@pytest.mark.parametrize("how", ["added", "filled"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_lowest_number_of_a_type_is_a_band(dtype, how):
    case = Case(causal(torch.finfo(dtype).min, how), [randn(1, 1, 8, 16) for _ in range(3)], dtype=dtype)
    assert "after=0" in case.check(CPU).graph_text


def rms(x, axis=-1):
    return (x * x).mean(axis, keepdim=True)


def gelu_like(x, half=0.5, root=2**0.5, other=None):
    return x * half * (1 + torch.erf((x if other is None else other) / root))


def doubled(x):
    return F.interpolate(x, scale_factor=2)


MATRIX, IMAGE = (16, 16), (2, 8, 16, 16)
# Each is a step away from what a pass looks for. Inputs are x and y; w is a weight.
NEAR_MISSES = {
    "norm by another's squares": (lambda x, y, w: x * (rms(y) + 1e-5).rsqrt(), MATRIX),
    "norm along the other axis": (lambda x, y, w: x * ((x * x).mean(1) + 1e-5).rsqrt(), MATRIX),
    "norm centred on another axis": (
        lambda x, y, w: (u := x - x.mean(0, True)) / (rms(u) + 1e-5).sqrt(),
        MATRIX,
    ),
    "norm centred on another's mean": (
        lambda x, y, w: (u := x - y.mean(1, True)) / (rms(u) + 1).sqrt(),
        MATRIX,
    ),
    "norm with its epsilon outside": (lambda x, y, w: x / (rms(x).sqrt() + 0.5), MATRIX),
    "norm of a sum": (lambda x, y, w: x * ((x * x).sum(1, True) + 1e-5).rsqrt(), MATRIX),
    "norm upside down": (lambda x, y, w: x * (rms(x) + 1e-5).sqrt(), MATRIX),
    "gelu of another width": (lambda x, y, w: gelu_like(x, root=1.41), MATRIX),
    "gelu of another height": (lambda x, y, w: gelu_like(x, half=0.501), MATRIX),
    "gelu gated by another": (lambda x, y, w: gelu_like(x, other=y), MATRIX),
    "softmax over the queries": (lambda x, y, w: (x @ y.mT).softmax(0) @ y, MATRIX),
    "log softmax": (lambda x, y, w: (x @ y.mT).log_softmax(1) @ y, MATRIX),
    "weights on the right": (lambda x, y, w: y @ (x @ y.mT).softmax(1), MATRIX),
    "weights transposed": (lambda x, y, w: (x @ y.mT).softmax(1).mT @ y, MATRIX),
    "weights returned": (lambda x, y, w: ((p := (x @ y.mT).softmax(1)) @ y, p), MATRIX),
    "a negative scale": (lambda x, y, w: ((x * -0.5) @ y.mT).softmax(1) @ y, MATRIX),
    "a guard of another value": (lambda x, y, w: (p := (x @ y.mT).softmax(1)).where(p == p, 1) @ y, MATRIX),
    "a mask that is undone": (
        lambda x, y, w: (x @ y.mT + torch.full(MATRIX, -INF).triu(1)).clamp(min=-1).softmax(1) @ y,
        MATRIX,
    ),
    "a mask that hides the diagonal": (
        lambda x, y, w: (x @ y.mT).masked_fill(torch.ones(MATRIX).triu().bool(), -3e38).softmax(1) @ y,
        MATRIX,
    ),
    "a scale by column": (lambda x, y, w: F.conv2d(x, w[:8, :8, None, None]) * w[0] + w[1], IMAGE),
    "a convolution that is read twice": (
        lambda x, y, w: ((c := F.conv2d(x, w[:8, :8, None, None])) * w[0, :8, None, None] + 1, c),
        IMAGE,
    ),
    "a bias by row": (lambda x, y, w: (F.linear(x, w) + w[0, :, None], F.linear(x, w.t()) + w[1]), MATRIX),
    "halves that overlap": (lambda x, y, w: (h := F.linear(x, w))[:, :8] * h[:, 4:12].sigmoid(), MATRIX),
    "halves of the rows": (lambda x, y, w: (h := F.linear(x, w))[:8] * h[8:].sigmoid(), MATRIX),
    "zeros of both signs": (lambda x, y, w: (1 / (x * 0.0), 1 / (x * -0.0), 1 / (x * 0.0 + 0.0)), MATRIX),
    "a product with zero": (lambda x, y, w: (x * 0, x - x, x / x, x**0), MATRIX),
    "indices that are nearly a view": (
        lambda x, y, w: (x[torch.arange(16) // 2], x[torch.arange(16), torch.arange(16)]),
        MATRIX,
    ),
    "an argmax over turned axes": (
        lambda x, y, w: (y.relu().t().flatten().argmin(), y.relu().t().argmin()),
        MATRIX,
    ),
    "joins that differ in their middle": (
        lambda x, y, w: (torch.cat([x, y], 1), torch.cat([x, -y, y], 1), torch.cat([x, -y, y, x], 0)),
        MATRIX,
    ),
    "halves of a row that are swapped": (
        lambda x, y, w: (
            torch.cat([-x[:, 8:], x[:, :8]], 1) * y,
            torch.cat([x[:, 7:].exp(), x[:, :7]], 1) * y,
        ),
        MATRIX,
    ),
    "a gather along a middle axis": (
        lambda x, y, w: (x[:, :, i := y[0, 0, 0].argsort()], x[..., i], x[:, i % 8, :, i]),
        IMAGE,
    ),
    "work before a view that is read twice": (
        lambda x, y, w: ((u := x.exp() + y[0]).t() * y, u, (x * y[:, :1]).t().reshape(8, 32) + y.view(8, 32)),
        MATRIX,
    ),
    "upsampling before a stride": (
        lambda x, y, w: F.conv2d(doubled(y), w[:9, :8].t().reshape(1, 8, 3, 3), None, 2, 1),
        IMAGE,
    ),
    "upsampling before a dilation": (
        lambda x, y, w: F.conv2d(doubled(y), w[:9, :8].t().reshape(1, 8, 3, 3), None, 1, 2, 2),
        IMAGE,
    ),
    "tiling before a convolution": (
        lambda x, y, w: F.conv2d(y.repeat(1, 1, 2, 2), w[:9, :8].t().reshape(1, 8, 3, 3), padding=1),
        IMAGE,
    ),
    "upsampling of a NaN": (
        lambda x, y, w: F.conv2d(
            doubled(x.where(~x.isinf(), 0)), w[:9, :8].t().reshape(1, 8, 3, 3), padding=1
        ),
        IMAGE,
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name):
    function, shape = NEAR_MISSES[name]
    x = spoiled(randn(*shape), (..., 1, 1), (..., 5, 9), (..., 12, 3))
    case = Case(function, [x, randn(*shape)], [randn(16, 16)], dtype=torch.float32)
    case.check(CPU, more=[(randn(*shape), randn(*shape))])


@pytest.mark.parametrize(
    "masked",
    [
        lambda scores, hidden: scores.masked_fill(hidden, -2),
        lambda scores, hidden: scores.masked_fill(hidden, -INF).masked_fill(hidden.flip(0), 1),
        lambda scores, hidden: scores.masked_fill(hidden, -INF).clamp(min=-1),
    ],
    ids=["finite", "filled again", "clamped"],
)
def test_a_constant_mask_that_hides_nothing_for_good_skips_no_block(masked):
    hidden = torch.ones(256, 256).triu(1).bool()
    inputs = [randn(1, 1, 256, 8) for _ in range(3)]
    case = Case(lambda q, k, v, w: masked(q @ k.mT, w).softmax(-1) @ v, inputs, [hidden], torch.float32)
    assert "attention" in case.check(CPU).graph_text


ZERO_TESTS = {
    "bool": lambda p: p.bool(),
    "logical_not": torch.logical_not,
    "greater": lambda p: p > 0,
    "sign": torch.sign,
    "where": lambda p: torch.where(p > 0, p + 1, p),
}


@pytest.mark.parametrize("backend", [CPU, *HOPPER])
def test_a_half_that_underflows_is_zero_to_what_tests_it(backend):
    def function(x):
        tests = enumerate(ZERO_TESTS.values(), 1)  # each on a value of its own, which is then not stored
        return [y for i, test in tests for y in (test((x * i).softmax(-1)), test((x * i).exp()))]

    case = Case(function, [torch.tensor([[0.0, -30, -40, -50] * 4])])
    results = zip(case.compile(backend, shortlist=0)(*case.inputs), function(*case.inputs), strict=True)
    for i, (ours, theirs) in enumerate(results):
        assert torch.equal(ours, theirs), list(ZERO_TESTS)[i // 2]


@pytest.mark.parametrize("activation", [F.leaky_relu, F.elu, F.selu])
def test_an_activation_that_is_continuous_at_zero_is_not_rounded_first(activation):
    case = Case(lambda x, w: activation(F.linear(x, w)), [randn(4, 16)], [randn(16, 16)])
    assert "cast" not in case.check(CPU).graph_text


def test_parallel_integer_layers_with_one_bias():
    def function(x, a, b, bias):
        return F.linear(x, a) + bias, F.linear(x, b)

    x, a, b = torch.randint(9, (3, 8, 8))
    Case(function, [x], [a, b, a[0]]).check(CPU)


def test_a_norm_with_a_scale_by_row_is_not_folded():
    def function(x, w, scale):
        return F.linear(F.layer_norm(F.linear(x, w), [64]) * scale[:, None], w)

    case = Case(function, [randn(64, 64)], [randn(64, 64) / 8, randn(64)])
    assert any("normalize" in kernel.summary for kernel in case.compile(UNTIMED).kernels)


class Lookup(nn.Module):
    def __init__(self, look_up):
        super().__init__()
        self.table, self.linear, self.look_up = nn.Embedding(10, 16), nn.Linear(16, 8), look_up
        self.register_buffer("rows", torch.arange(10).flip(0))

    def forward(self, ids):
        return self.linear(self.look_up(self, ids)).relu()


LOOKUPS = {
    "embedding": (lambda m, ids: m.table(ids), [1]),
    "rows of rows": (lambda m, ids: m.table(m.rows[ids]), [0, 1, 2]),
    "one_hot": (lambda m, ids: F.one_hot(ids, 16).float(), [0, 1, 2]),
    "index_add": (lambda m, ids: m.table.weight[:3].index_add(0, ids, m.table.weight[3:6]), [0, 1, 2]),
    "bag": (lambda m, ids: F.embedding_bag(ids[:, None], m.table.weight), [1]),
}


def faulty_outputs(model, inputs, like, device, message):
    """What a caller sees who reads the output before the fault is raised."""
    out = torch.zeros_like(like, device=home_of(device))
    with pytest.raises(ingot.InputError, match=message):
        model.run([x.to(out.device) for x in inputs], out=[out])
        model.synchronize()
    return out.cpu()


@pytest.fixture
def gpu_backend(backend):
    if backend["target"] == "cpu":
        pytest.skip("a call on the CPU raises at once")
    return backend


@pytest.mark.parametrize("name", LOOKUPS)
def test_what_depends_on_a_bad_index_is_nan(name, gpu_backend):
    look_up, rows = LOOKUPS[name]
    module, ids = Lookup(look_up).requires_grad_(False), torch.tensor([2, 1, 0])
    model = compile_with(module, (ids,), **gpu_backend)
    torch.testing.assert_close(model(ids), module(ids))
    out = faulty_outputs(
        model, [torch.tensor([2, 99, 0])], module(ids), gpu_backend["device"], "out of range"
    )
    assert out[rows].isnan().all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, offsets: ingot.attention(x, x, x, offsets=offsets),
        lambda x, offsets: ingot.attention(x, x, x, offsets=torch.tensor([0, 4, 9]), kv_offsets=offsets),
        lambda x, offsets: ingot.packed.pool(x, offsets, "sum"),
        lambda x, offsets: ingot.packed.to_padded(x, offsets, 9),
    ],
    ids=["attention", "keys", "pool", "to_padded"],
)
def test_what_depends_on_bad_offsets_is_nan(function, gpu_backend):
    x, offsets = randn(9, 2, 32).half(), torch.tensor([0, 4, 9])
    model = compile_with(Function(function), (x, offsets), **gpu_backend)
    like = model(x, offsets)
    assert like.isfinite().all()
    out = faulty_outputs(model, [x, torch.tensor([0, 5, 3])], like, gpu_backend["device"], "offsets decrease")
    assert out.isnan().all()


def test_a_failed_assertion_gives_nan(gpu_backend):
    def function(x):
        torch._assert_async(x.sum() > 0, "the sum is negative")
        return x * 2

    model = compile_with(Function(function), (torch.ones(4),), **gpu_backend)
    assert (
        faulty_outputs(model, [-torch.ones(4)], torch.ones(4), gpu_backend["device"], "negative")
        .isnan()
        .all()
    )
