"""Copies and launches that a better layout, or another place for a scale, removes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import ingot
from backends import AMPERE, HOPPER
from harness import UNTIMED, Case, launches_of, randn, weight, work_of


def mixed(x, first, bias, second):
    y = F.layer_norm(x, x.shape[-1:]).transpose(1, 2)
    return x + F.linear(F.gelu(F.linear(y, first, bias)), second).transpose(1, 2)


def attended(scale_query):
    def function(x, wq, bq, wk, wv, bv):
        q, k, v = scale_query(F.linear(x, wq, bq)), F.linear(x, wk), F.linear(x, wv, bv)
        return F.scaled_dot_product_attention(*(y.unflatten(-1, (2, 32)).transpose(1, 2) for y in (q, k, v)))

    return Case(
        function, [randn(2, 20, 64)], [weight(64, 64), randn(64), weight(64, 64), weight(64, 64), randn(64)]
    )


def scores(x, scale):
    q, k = x.chunk(2, -1)
    return (q * scale) @ k.transpose(1, 2)


def masked_attention(x, mask, size):
    q, k, v = x.chunk(3, -1)
    scores = q @ (k / size.sqrt()).transpose(-1, -2)
    return (scores + mask).softmax(-1) @ v


def rolled_windows(x):
    return x.roll((-1, -2), (1, 2)).view(2, 2, 3, 2, 3, 16).transpose(2, 3).flatten(0, 4)


def talking_heads(q, k, v, before, bias, after):
    def across_heads(x, *layer):
        return F.linear(x.permute(0, 2, 3, 1), *layer).permute(0, 3, 1, 2)

    return across_heads(across_heads(q @ k.mT, before, bias).softmax(-1), after) @ v


def joined_layers(x, a, b, scale):
    return F.silu(torch.cat([F.linear(x[:, :16], a), F.linear(x[:, 16:], b)], 1) * scale)


def columns_of_odd_rows(x, a, b):
    y = F.linear(x, a)
    return F.linear(y[:, 32:64], b) * y[:, 66:]


MIXER = [weight(40, 49), randn(40), weight(49, 40)]
CASES = {
    "odd-rows": (
        Case(
            lambda x, a, b: F.linear(F.linear(x, a).relu(), b),
            [randn(33, 32)],
            [weight(27, 32), weight(16, 27)],
        ),
        ["matmul", "matmul"],
    ),
    "odd-softmax": (
        Case(lambda x, v: x.softmax(-1).relu() @ v, [randn(2, 9, 21), randn(2, 21, 64)]),
        ["softmax", "matmul"],
    ),
    "transposed-work": (
        Case(lambda x, w: F.linear(x.exp().transpose(1, 2), w), [randn(2, 24, 40)], [weight(16, 24)]),
        ["pointwise", "matmul"],
    ),
    "rolled-windows": (
        Case(
            lambda x, w: F.linear(rolled_windows(x), w),
            [randn(2, 6, 6, 16)],
            [weight(16, 16)],
        ),
        ["copy", "matmul"],
    ),
    "norm-of-rolled-windows": (
        Case(
            lambda x, w: F.linear(rolled_windows(F.layer_norm(x, (16,), w[0])), w),
            [randn(2, 6, 6, 16)],
            [weight(16, 16)],
        ),
        ["norm", "matmul"],
    ),
    "roll-of-a-norm-with-an-operand": (
        Case(
            lambda x, w: F.linear(rolled_windows(F.layer_norm(x, (16,)) * x), w),
            [randn(2, 6, 6, 16)],
            [weight(16, 16)],
        ),
        ["norm", "copy", "matmul"],
    ),
    "talking-heads": (
        Case(
            talking_heads,
            [weight(2, 4, 21, 16) * 8, randn(2, 4, 21, 16), randn(2, 4, 21, 64)],
            [weight(4, 4), randn(4), weight(4, 4)],
        ),
        ["matmul", "softmax", "pointwise", "matmul"],
    ),
    "tiny-matrices": (Case(torch.matmul, [randn(70, 8, 5, 9), randn(70, 8, 9, 16)]), ["pointwise"]),
    "few-tiny-matrices": (Case(lambda a, b: a @ b.mT, [randn(7, 5, 8), randn(7, 16, 8)]), ["matmul"]),
    "longer-products": (Case(lambda a, b: a @ b.mT, [randn(512, 2, 16), randn(512, 8, 16)]), ["matmul"]),
    "work-on-joined-layers": (
        Case(joined_layers, [randn(9, 32)], [weight(24, 16), weight(8, 16), randn(32)]),
        ["grouped"],
    ),
    "work-on-a-joined-input": (
        Case(lambda x, a: torch.cat([F.linear(x, a), x], 1).exp(), [randn(9, 16)], [weight(8, 16)]),
        ["matmul", "pointwise"],
    ),
    "columns-of-odd-rows": (
        Case(columns_of_odd_rows, [randn(9, 16)], [weight(67, 16), weight(8, 32)]),
        ["matmul", "matmul"],
    ),
    "rejoined": (Case(lambda x: torch.cat(x.exp().split([3, 5], 1), 1).sum(0), [randn(4, 8)]), ["sum"]),
    "token-mixing": (Case(mixed, [randn(2, 49, 64)], MIXER), ["norm", "matmul", "matmul"]),
    "scaled-query": (attended(lambda q: q * 0.3), ["matmul", "attention"]),
    "scaled-operand": (Case(lambda x: scores(x, 0.3), [randn(2, 16, 64)]), ["matmul"]),
    "keys-over-a-weight": (
        Case(masked_attention, [randn(2, 2, 16, 96), randn(2, 1, 1, 16)], [torch.tensor(32.0)]),
        ["attention"],
    ),
    "two-scales-of-a-norm": (
        Case(
            lambda x, a, b: (F.layer_norm(x, (32,), a), F.layer_norm(x, (32,), b)),
            [randn(5, 32)],
            [randn(32), randn(32)],
        ),
        ["grouped"],
    ),
}


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("name", CASES)
def test_launches(name, backend):
    case, expected = CASES[name]
    assert work_of(case.check(backend)) == expected


@pytest.mark.parametrize("backend", AMPERE)
@pytest.mark.parametrize("name", ["odd-rows", "transposed-work", "token-mixing"])
def test_on_the_tiled_kernels(name, backend):
    CASES[name][0].check(backend)


@pytest.mark.parametrize("backend", HOPPER)
def test_token_mixing_with_a_dynamic_batch(backend):
    case = Case(mixed, [randn(2, 49, 64)], MIXER, dynamic=[{0: Dim("batch", min=2, max=5)}])
    assert "copy" not in work_of(case.check(backend, more=[(randn(5, 49, 64),)]))


def test_a_layer_that_is_not_transposed_back_stays_linear():
    case = Case(lambda x, w: F.linear(x.softmax(-1).transpose(1, 2), w), [randn(2, 48, 64)], [weight(16, 48)])
    assert "[128, 48] x [16, 48]" in case.compile(UNTIMED).kernels[-1].summary


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("scale", [-0.5, 0.0])
def test_a_scale_that_is_not_positive_stays(scale, backend):
    assert work_of(attended(lambda q: q * scale).check(backend)) != ["matmul", "attention"]


def test_a_layer_with_a_written_out_activation_keeps_its_epilogue():
    def function(x, a, b, c):
        y = F.linear(x, a)
        return y * (y + y * y).tanh(), F.linear(x, b).softmax(-1), F.linear(x, c).softmax(-1)

    model = Case(function, [randn(8, 32)], [weight(32, 32) for _ in range(3)]).compile(UNTIMED)
    assert not any("pointwise" in name for name in launches_of(model))


def relative_scores(clamps):
    def function(near, far, places):
        index = (places.clamp(0, 47) if clamps else places).expand(12, 32, 32)
        return near.gather(-1, index) / 3 + far.gather(-1, index.transpose(1, 2)).transpose(1, 2)

    return Case(function, [randn(12, 32, 48), randn(12, 32, 48), torch.randint(0, 48, (32, 32))])


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("clamps", [True, False])
def test_two_gathers_and_a_transposition_share_a_launch(clamps, backend):
    assert launches_of(relative_scores(clamps).check(backend))[-1:] == ["gather_transposed"]


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("bad", [48, -49, 2**16 + 1, 2**32 + 1, -(2**40)])
def test_a_narrowed_index_is_still_checked(bad, backend):
    case = relative_scores(False)
    places = case.inputs[2].clone()
    places[3, 4] = bad
    with pytest.raises(ingot.Error, match="out of range"):
        case.compile(backend)(*case.inputs[:2], places)


ROOT = math.sqrt(2 / math.pi)
TANH_GELUS = {
    "aten": lambda x: F.gelu(x, approximate="tanh"),
    "new": lambda x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x**3))),
    "fast": lambda x: 0.5 * x * (1 + torch.tanh(x * ROOT * (1 + 0.044715 * x * x))),
}
NO_GELUS = {
    "even": lambda x: 0.5 * x * (1 + torch.tanh(x + x * x)),
    "fifth": lambda x: 0.5 * x * (1 + torch.tanh(x + x * x * x * x * x)),
    "other": lambda x: 0.5 * x * (2 + torch.tanh(x + x * x * x)),
}


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", TANH_GELUS | NO_GELUS)
def test_gelu_by_tanh(name, dtype, backend):
    x = torch.cat([randn(500) * 3, torch.tensor([0, math.inf, math.nan, 60000, -60000])])
    x = x if name in TANH_GELUS else x[:500]
    model = Case((TANH_GELUS | NO_GELUS)[name], [x], dtype=dtype).check(backend)
    assert ("sigmoid" in model.kernels[0].summary) == (name in TANH_GELUS)


def test_a_table_that_is_read_across_its_rows_is_transposed_once(backend):
    case = Case(lambda x, table: x * table.t()[:, None], [randn(512, 32, 64), randn(64, 512)])
    model = case.check(backend)
    assert backend["target"] == "cpu" or launches_of(model) == ["copy_transposed", "pointwise"]
