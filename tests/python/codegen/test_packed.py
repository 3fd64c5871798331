"""Packed batches: attention with offsets, conversions, pooling and nested tensors."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ingot
from accuracy import Function, assert_accurate, randomize
from attention_reference import assert_attends, check, offsets_of, packed_qkv
from backends import home_of
from ingot import packed
from ingot._compile import compile_with


def nested(lengths, *shape, dtype=torch.float32):
    values = torch.randn(sum(lengths), *shape).to(dtype)
    return torch.nested.nested_tensor_from_jagged(values, offsets_of(lengths, torch.int64))


def test_the_maximum_length_is_only_a_bound(backend):
    operands, offsets = packed_qkv(2, 5, 5, 64), offsets_of([3, 2])
    _, exact = check(backend, *operands, offsets=offsets, max_length=3)
    model, loose = check(backend, *operands, offsets=offsets, max_length=128)
    assert torch.equal(loose, exact)
    home = home_of(backend["device"])
    inputs = [torch.cat([x, torch.full((128, 2, 64), math.nan).half()]).to(home)[:5] for x in operands]
    room = torch.full((133, 2, 64), 7, dtype=torch.float16, device=home)
    model.run([*inputs, offsets.to(home)], out=[room[:5]])
    assert torch.equal(room[:5].cpu(), exact) and (room[5:] == 7).all()


def test_one_token_after_empty_sequences_is_its_value(backend):
    q, k, v = packed_qkv(21, 1, 1, 120, kv_heads=7)
    _, result = check(backend, q, k, v, offsets=offsets_of([0, 0, 0, 1]))
    assert torch.equal(result, v.repeat_interleave(3, 1))


def test_a_nan_stays_in_its_sequence(backend):
    operands, offsets = packed_qkv(2, 300, 300, 64), offsets_of([70, 100, 130])
    model, clean = check(backend, *operands, offsets=offsets)
    for x in operands:
        x[70:170] = math.nan
    result = model(*operands, {"offsets": offsets})
    assert torch.equal(result[:70], clean[:70]) and torch.equal(result[170:], clean[170:])


def test_bad_offsets_are_an_error_and_the_model_stays_usable(backend):
    operands, good = packed_qkv(2, 40, 40, 16), offsets_of([10, 10, 20], torch.int64)
    model, result = check(backend, *operands, offsets=good, max_length=25)
    for offsets, message in [
        ([0, 20, 10, 30], "decrease"),
        ([0, 20, 40, 41], "outside"),
        ([-1, 10, 20, 40], "outside"),
        ([0, 10, 20, 2**32 + 40], "outside"),
        ([0, 30, 35, 40], "maximum length of 25"),
    ]:
        with pytest.raises(ingot.InputError, match=message):
            model(*operands, {"offsets": torch.tensor(offsets)})
    assert torch.equal(model(*operands, {"offsets": good}), result)


def test_conversions_and_pooling(backend):
    def function(values, offsets):
        padded = packed.to_padded(values, offsets, 90, -1)
        pooled = [packed.pool(values, offsets, kind) for kind in ("sum", "mean", "min", "max")]
        return padded, packed.from_padded(padded + 1, offsets, values.shape[0]), *pooled

    shapes = {"args": ({0: Dim("tokens", max=200)}, {0: Dim("offsets", max=9)})}
    model = compile_with(
        Function(function), (torch.randn(9, 2, 12), offsets_of([4, 5])), dynamic_shapes=shapes, **backend
    )
    for lengths, spare in [([3, 90, 1, 40], 0), ([7], 3), ([0, 2, 0], 0)]:
        values, offsets = torch.randn(sum(lengths) + spare, 2, 12), offsets_of(lengths)
        parts = [values[a:b] for a, b in itertools.pairwise(offsets.tolist())]
        padded, again, total, mean, least, most = model(values, offsets)
        assert torch.equal(
            padded, torch.stack([F.pad(x, (0, 0, 0, 0, 0, 90 - len(x)), value=-1) for x in parts])
        )
        assert torch.equal(again, F.pad(torch.cat(parts) + 1, (0, 0, 0, 0, 0, spare)))
        for i, x in enumerate(parts):
            torch.testing.assert_close((total[i], mean[i]), (x.sum(0), x.mean(0)), equal_nan=True)
            assert torch.equal(least[i], x.amin(0) if len(x) else torch.full((2, 12), math.inf))
            assert torch.equal(most[i], x.amax(0) if len(x) else torch.full((2, 12), -math.inf))


def test_conversions_by_themselves():
    values, offsets = torch.arange(5), offsets_of([3, 2])
    padded = packed.to_padded(values, offsets, 3, 9, device="cpu")
    assert padded.tolist() == [[0, 1, 2], [3, 4, 9]]
    assert torch.equal(packed.from_padded(padded, offsets, 5, device="cpu"), values)
    assert packed.pool(values.float(), offsets, device="cpu").tolist() == [1, 3.5]
    with pytest.raises(ingot.InputError, match="maximum length of 2"):
        packed.to_padded(values, offsets, 2, device="cpu")
    with pytest.raises(ingot.InputError, match="'sum', 'mean', 'min' or 'max'"):
        packed.pool(values.float(), offsets, "median", device="cpu")


@pytest.mark.parametrize("axis", [1, 2])
def test_attention_on_nested_tensors(axis):
    q, k = nested([3, 0, 20], 4, 8), nested([9, 5, 2], 2, 8)
    v = k * 2
    result = ingot.attention(*(x.transpose(1, axis) for x in (q, k, v)), causal="bottom_right", device="cpu")
    result = result.transpose(1, axis)
    assert result.shape == q.shape
    options = {"offsets": q.offsets(), "kv_offsets": k.offsets(), "causal": "bottom_right"}
    assert_attends(result.values(), q.values(), k.values(), v.values(), **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.places = nn.Embedding(50, 64), nn.Parameter(torch.randn(200, 64))
        self.norm, self.qkv, self.out = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, ids):
        x = self.embedding(ids) + self.places[: ids.shape[1]]
        q, k, v = (y.unflatten(-1, (2, 32)).transpose(1, 2) for y in self.qkv(self.norm(x)).chunk(3, -1))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + F.gelu(self.out(y))
        return {"tokens": x, "pooled": x.mean(1)}


def nested_ids(lengths):
    return torch.nested.nested_tensor([torch.randint(50, (n,)) for n in lengths], layout=torch.jagged)


def test_a_model_takes_and_returns_nested_tensors(backend, tmp_path):
    module = randomize(Block()).half()
    shapes = ({0: Dim("batch", min=1, max=8), 1: Dim("length", max=200)},)
    compile_with(module, (nested_ids([3, 9]),), dynamic_shapes=shapes, **backend).save(tmp_path / "m.ingot")
    model = ingot.load(tmp_path / "m.ingot", device=backend["device"])

    def one_by_one(module, ids):
        results = [module(x[None]) for x in ids.unbind()]
        return [torch.cat([x["tokens"][0] for x in results]), torch.cat([x["pooled"] for x in results])]

    for lengths in ([1], [200, 1, 70], [5] * 8):
        ids = nested_ids(lengths)
        result = model(ids)
        assert result["tokens"].shape[:2] == ids.shape
        with torch.no_grad():
            references = one_by_one(module, ids), one_by_one(copy.deepcopy(module).float(), ids)
        assert_accurate([result["tokens"].values(), result["pooled"]], *references)
    with pytest.raises(ingot.InputError, match="maximum length of 200"):
        model(nested_ids([201, 3]))
    with pytest.raises(ingot.InputError, match="must be a nested tensor"):
        model(torch.zeros(2, 5, dtype=torch.long))


def test_the_example_bounds_a_jagged_dimension_unless_dims_does():
    module, longer = Function(lambda x, y: (x * y).sum(1)), nested([30, 2], 4)
    example = nested([5, 7], 4)
    assert ingot.compile(module, (example, example), target="cpu").dims == {"jagged_total": (0, 14)}
    model = ingot.compile(module, (example, example), dims={"jagged": (0, 40)}, target="cpu")
    torch.testing.assert_close(model(longer, longer), (longer * longer).sum(1))
    with pytest.raises(ingot.InputError, match="other offsets"):
        model(longer, nested([2, 30], 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cumsum(1),
        lambda x: x.softmax(1),
        lambda x: x[:, 0],
        lambda x: x / x.shape[1],
        lambda x: x.sum(0),
    ],
)
def test_what_has_no_meaning_on_a_jagged_dimension_is_refused(function):
    with pytest.raises(ingot.CompileError, match="jagged"):
        ingot.compile(Function(function), (nested([5, 7], 4),), target="cpu")
