"""Light work that its readers compute, and norms that do the work before or after them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import ingot
from backends import CDNA, HOPPER
from harness import UNTIMED, Case, WithWeights, launches_of, randn
from ingot._compile import compile_with


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def rotate_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotate_pairs(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def rotate_some(x, cos, sin):
    return torch.cat([rotate_halves(x[..., :16], cos[..., :16], sin[..., :16]), x[..., 16:]], -1)


def ids(*shape):
    return torch.randint(0, 50, shape)


def heads(rotate, prepare):
    """As from a merged projection, with the tokens outside the heads."""

    def function(qkv, scale, cos, sin):
        q = prepare(qkv[..., 64:160].unflatten(-1, (3, 32)), scale).transpose(1, 2)
        return rotate(q, cos, sin).transpose(1, 2)

    return Case(function, [randn(2, 9, 192)], [randn(32), randn(9, 32), randn(9, 32)])


def rms(x, scale):
    return F.rms_norm(x, x.shape[-1:], scale, 1e-6)


def widened(x, cos, sin):
    return (
        rotate_halves(x.double(), cos, sin).to(x.dtype)
        if x.dtype == torch.float64
        else (rotate_halves(x.float(), cos.float(), sin.float()).to(x.dtype))
    )


ONE_LAUNCH = {
    "embeddings": Case(
        lambda a, b, words, kinds, places: norm(F.embedding(a, words) + F.embedding(b, kinds) + places),
        [ids(3, 7), ids(3, 7)],
        [randn(50, 96), randn(50, 96), randn(7, 96)],
    ),
    "kept-embedding": Case(
        lambda a, words: ((x := F.embedding(a, words)), rms(x, None)), [ids(3, 7)], [randn(50, 64)]
    ),
    "kept-sum": Case(lambda x, y: (x + y, norm(x + y)), [randn(5, 3, 40), randn(5, 3, 40)]),
    "kept-long-rows": Case(lambda x, y: (x + y, norm(x + y)), [randn(2, 20000), randn(2, 20000)]),
    "product-into-sum": Case(lambda x, y: (x * y).sum(1), [randn(4, 2, 9, 16), randn(4, 2, 1, 16)]),
    "odd-rows-into-softmax": Case(lambda x, y: (x * y).softmax(-1), [randn(5, 13), randn(13)]),
    "slices-of-a-product": Case(lambda x: ((y := x * x)[:, 3:11] + y[:, :8]).amax(0), [randn(6, 16)]),
    "roll-into-norm": Case(lambda x: norm(x.roll((2, -3), (1, 2))), [randn(2, 7, 7, 24)]),
    "roll-of-channels": Case(lambda x, y: x.roll(3, -1) * y, [randn(5, 24), randn(5, 24)]),
    "class-token": Case(
        lambda x, token: norm(torch.cat([token.expand(3, 1, 32), x], 1)), [randn(3, 6, 32)], [randn(1, 1, 32)]
    ),
    "padding-into-mean": Case(lambda x: F.pad(x, (1, 2, 0, 3), value=2.0).mean(-1), [randn(4, 5, 13)]),
    "computed-indices": Case(lambda a, words: words[(a * 7 + 1) % 50], [ids(9)], [randn(50, 16)]),
    "flags-into-scan": Case(lambda a: (a != 3).cumsum(1), [ids(4, 40)]),
    "l2": Case(lambda x: F.normalize(x[:, 32:].unflatten(1, (2, 32)), dim=-1), [randn(19, 96)]),
    "share-of-sum": Case(lambda x: x.exp() / x.exp().sum(-1, keepdim=True).sqrt(), [randn(7, 21)]),
    "halves-in-fp32": heads(widened, lambda x, scale: x),
    "pairs": heads(rotate_pairs, lambda x, scale: x),
    "some": heads(rotate_some, lambda x, scale: x),
    "norm-and-halves": heads(rotate_halves, rms),
    "norm-and-pairs": heads(rotate_pairs, rms),
}


@pytest.mark.parametrize("backend", HOPPER + CDNA)
@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_one_launch(name, backend):
    assert len(launches_of(ONE_LAUNCH[name].check(backend))) == 1


TWO_LAUNCHES = {
    # The elements that it reads have other statistics.
    "norm-of-other-rows": Case(lambda x: (y := rms(x, None)) + y.flip(0), [randn(6, 32)]),
    "norm-across-rows": Case(lambda x: (y := rms(x, None).flatten())[16:] * y[:-16], [randn(6, 32)]),
    "sums-of-other-rows": Case(lambda x: x / x.abs().sum(-1), [randn(16, 16)]),
    "sum-that-is-an-output": Case(lambda x: ((s := x.abs().sum(-1, keepdim=True)), x / s), [randn(6, 32)]),
    "norm-of-a-part": Case(lambda x, y: (x + y, norm((x + y)[:, :16])), [randn(5, 32), randn(5, 32)]),
    "transposed-operand": Case(lambda x, y: norm(x + y.T), [randn(32, 64), randn(64, 32)]),
}


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("name", TWO_LAUNCHES)
def test_near_misses(name, backend):
    assert len(launches_of(TWO_LAUNCHES[name].check(backend))) == 2


def test_costly_work_is_not_repeated_for_each_element():
    case = Case(lambda x, y: x * y.tanh().exp(), [randn(64, 512, 128), randn(64, 1, 128)])
    assert launches_of(case.compile(UNTIMED)) == ["pointwise", "pointwise"]


def test_a_kernel_takes_only_so_many_operands():
    def function(a, *tables):
        return sum(table[a[i]] for i, table in enumerate(tables)).softmax(-1)

    case = Case(function, [ids(50, 3)], [randn(50, 8) for _ in range(50)])
    assert 1 < len(launches_of(case.compile(UNTIMED))) <= 3


@pytest.mark.parametrize("backend", HOPPER)
def test_dynamic_sizes(backend):
    def function(x, y):
        joined = torch.cat([x[:, 1:], y * 2, x[:, :1]], 1)
        return F.normalize(joined, dim=-1), norm(joined)

    batch = Dim("batch", min=2, max=9)
    dynamic = [{0: batch, 1: Dim("m", min=3, max=40)}, {0: batch, 1: Dim("n", min=2, max=40)}]
    case = Case(function, [randn(3, 5, 16), randn(3, 4, 16)], dynamic=dynamic)
    case.check(backend, uses="sum_norm", more=[(randn(9, 33, 16), randn(9, 2, 16))])


@pytest.mark.parametrize("backend", HOPPER)
def test_it_rounds_as_the_store_would(backend):
    x = torch.tensor([[300.0, 1.0], [math.nan, 2.0], [0.1, 3.0]]).half()
    model = Case(lambda x: (x * x).mean(1), [x]).compile(backend)
    assert len(launches_of(model)) == 1
    torch.testing.assert_close(model(x), (x * x).mean(1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("rows", [slice(None), slice(1)], ids=["read", "not-read"])
def test_a_bad_index_is_reported(rows, backend):
    case = Case(lambda a, words: norm(F.embedding(a, words)[rows]), [ids(4)], [randn(50, 32)])
    with pytest.raises(ingot.Error, match="out of range"):
        case.compile(backend)(torch.tensor([0, 1, 50, 2]))


@pytest.mark.parametrize("backend", HOPPER)
def test_an_overflow_is_reported(backend):
    def function(x, a, b):
        y = F.linear(x, a)
        return F.linear((y * y.flip(1)).amax(1), b)

    module = WithWeights(function, [torch.eye(16), randn(8, 16)])
    model = compile_with(module, (randn(2, 4, 16),), precision="fp16", **backend)
    assert "pointwise" not in launches_of(model)[1:]
    with pytest.raises(ingot.Error, match="keep_fp32"):
        model(torch.full((2, 4, 16), 300.0))
