"""Requests of different lengths share a run only where each gets what it would get alone."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import ingot
from backends import AMPERE, HOPPER
from ingot._integrations.serve.batching import Member, Unbatchable, plan_batching
from test_serve_batching import BATCH, RANDOM, assert_as_alone, floats, saved  # noqa: F401

# ruff: noqa: F811
SHAPE = {0: BATCH, 1: torch.export.Dim("seq", min=2, max=48)}
SIZES = {"vocab_size": 20, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
ONES = [[[1] * 7], [[1] * 3, [1, 1, 0]], [[1] * 5]]
HOLES = [[[1] * 7], [[0, 0, 1, 1]], [[1, 0, 1]], [[0, 0, 0]]]


def sentences(masks, inputs=2):
    masks = [np.array(mask) for mask in masks]
    return [[RANDOM.integers(2, 20, x.shape), x, RANDOM.integers(0, 2, x.shape)][:inputs] for x in masks]


def compiled(module, inputs=2, target="cpu", shape=SHAPE, **options):
    example = tuple(torch.ones(2, 5, dtype=torch.long) for _ in range(inputs))
    return ingot.compile(module.eval(), example, dynamic_shapes=(shape,) * inputs, target=target, **options)


def encoder(family, head="Model", attention="sdpa"):
    sizes = SIZES | {"hidden_dim" if family == "DistilBert" else "intermediate_size": 32}
    config = getattr(transformers, f"{family}Config")(
        **sizes, attn_implementation=attention, initializer_range=0.2
    )
    return getattr(transformers, family + head)(config)


@pytest.mark.parametrize(
    ("family", "head", "attention", "inputs"),
    [
        ("Bert", "Model", "sdpa", 3),
        ("Bert", "ForSequenceClassification", "eager", 2),
        ("Roberta", "ForTokenClassification", "sdpa", 2),
        ("DistilBert", "ForSequenceClassification", "sdpa", 2),
        ("MPNet", "Model", "eager", 2),
    ],
)
def test_encoders_are_padded(saved, family, head, attention, inputs):
    source = saved(compiled(encoder(family, head, attention), inputs))
    assert_as_alone(source, sentences(ONES, inputs), [3, 3, 3])
    # A finite fill makes a row that is all masked an average over its keys, so that one is not padded.
    assert_as_alone(source, sentences(HOLES, inputs), [3, 3, 3, 1] if attention == "eager" else [4] * 4)


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"weight_precision": "int4"}], ids=str)
def test_narrow_types_keep_requests_apart(saved, options):
    config = transformers.BertConfig(**SIZES | {"hidden_size": 64, "intermediate_size": 64})
    model = compiled(transformers.BertModel(config), **options)
    assert "fixed8" in model.graph_text
    assert_as_alone(saved(model), sentences(ONES), [3, 3, 3])


def test_32_sentences_of_mixed_lengths_take_few_runs(saved):
    shape = SHAPE | {0: torch.export.Dim("batch", min=1, max=32)}
    source = saved(compiled(encoder("Bert", attention="eager"), shape=shape))
    assert_as_alone(source, sentences([[[1] * n] for n in range(34, 2, -1)]), [23] * 23 + [9] * 9)


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_a_model_that_removes_padding_is_padded(saved, family):
    source = saved(compiled(encoder(family), remove_padding=True))
    assert_as_alone(source, sentences([*ONES, [[1, 0, 1]], [[0, 0]]]), [5] * 5)
    # Its pooler reads padding, and the other mask is not of flags.
    assert_as_alone(source, sentences([[[1] * 7], [[1] * 6], [[0, 1, 1]], [[1, 2]]]), [2, 2, None, None])


@pytest.mark.parametrize("options", [{}, {"remove_padding": True}])
def test_a_gpu_file_is_padded(saved, options):
    source = saved(compiled(encoder("Bert"), target="sm_90", precision="fp16", **options))
    assert plan_batching(source).length == "seq"


@pytest.mark.parametrize("backend", [*HOPPER, *AMPERE])
@pytest.mark.parametrize("options", [{}, {"remove_padding": True}])
def test_kernels_give_a_padded_request_its_own_answer(saved, backend, options, monkeypatch):
    source = saved(compiled(encoder("Bert"), **backend, **options))
    monkeypatch.setattr(
        "ingot._integrations.serve.source.load", lambda path: ingot.load(path, backend["device"])
    )
    assert_as_alone(source, sentences([*ONES, [[1, 0, 1]], [[1] * 20]]), [5] * 5)


class Tokens(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.words, self.function = nn.Embedding(20, 8), function

    def forward(self, ids, mask):
        return self.function(self.words(ids), mask)


def places(x):
    return torch.arange(x.shape[1])


def filled(x, mask, fill):
    return x.masked_fill(mask[..., None] == 0, fill)


def attend(x, bias):
    return (x @ x.mT + bias).softmax(-1) @ x


def weights_and_result(x, mask):
    weights = (x @ x.mT + (1.0 - mask[:, None]) * -10000).softmax(-1)
    return weights, weights @ x


IGNORES = {
    "mean under the mask": lambda x, m: (x * m[..., None]).sum(1) / m.sum(1, keepdim=True).clamp(min=1e-9),
    "maximum under the mask": lambda x, m: filled(x, m, -1e9).amax(1),
    "positions and a running sum": lambda x, m: (x + places(x)[:, None]).cumsum(1),
    "causal attention": lambda x, m: sdpa(x, x, x, is_causal=True),
    "attention's weights": weights_and_result,
    "the length first": lambda x, m: x.transpose(0, 1) * 2,
}
SEES = {
    "mean": lambda x, m: x.mean(1),
    "masked mean over the length": lambda x, m: (x * m[..., None]).mean(1),
    "maximum over zeros": lambda x, m: (x * m[..., None]).amax(1),
    "count of padding": lambda x, m: (m == 0).sum(1),
    "the length": lambda x, m: x / x.shape[1],
    "places from the end": lambda x, m: x + (x.shape[1] - 1 - places(x))[:, None],
    "flip": lambda x, m: x.flip(1),
    "last token": lambda x, m: x[:, -1],
    "a token by its index": lambda x, m: x[torch.arange(x.shape[0]), m.sum(1) - 1],
    "convolution": lambda x, m: nn.functional.conv1d(x.mT, torch.ones(8, 8, 3), padding=1),
    "sort": lambda x, m: x.sort(1)[0],
    "attention without a mask": lambda x, m: sdpa(x, x, x),
    "the mask inverted": lambda x, m: sdpa(x, x, x, m[:, None] == 0),
    "a mask of queries": lambda x, m: attend(x, (1.0 - m[..., None]) * -1e9),
    "a weak mask": lambda x, m: attend(x, (1.0 - m[:, None]) * -5),
    "a finite mask of pairs": lambda x, m: attend(x, (1.0 - m[:, None] * m[..., None]) * -1e9),
    "a finite mask with a causal part": lambda x, m: attend(
        x, torch.where((m[:, None] == 1) & (places(x) <= places(x)[:, None]), 0, -1e9)
    ),
    "tokens flattened": lambda x, m: x.flatten(0, 1) + 1,
}


@pytest.mark.parametrize("name", IGNORES)
def test_what_ignores_padding_is_padded(saved, name):
    assert_as_alone(saved(compiled(Tokens(IGNORES[name]))), sentences(ONES + HOLES[1:3]), [5] * 5)


@pytest.mark.parametrize("name", SEES)
def test_what_sees_padding_joins_only_equal_lengths(saved, name):
    source = saved(compiled(Tokens(SEES[name])))
    assert "\nnot padding: " in plan_batching(source).summary
    assert_as_alone(source, sentences([[[1] * 7], [[0, 1, 1]], [[1, 1, 0]]]), [1, 2, 2])


def rows_of_floats(function):
    graph = ingot.Graph()
    shape = [graph.dim("batch", 1, 64), graph.dim("seq", 1, 512)]
    x = graph.input("x", "float32", shape)
    graph.set_layer("pool")
    graph.output("y", function(graph, x))
    return ingot.compile(graph, target="cpu")


def test_the_layer_that_sees_padding_is_named(saved):
    summary = plan_batching(saved(rows_of_floats(lambda graph, x: graph.mean(x, [1])))).summary
    assert summary.endswith("not padding: a reduce in layer 'pool' may see padding along 'seq'")


def test_a_nan_from_the_padding_reaches_no_answer(saved):
    source = saved(rows_of_floats(lambda graph, x: graph.sum(graph.mul(x, graph.log(x)), [1])))
    assert_as_alone(source, [[floats(1, n) ** 2] for n in (5, 3)], [2, 1])


class Directions(nn.Module):
    def __init__(self, decide, least):
        super().__init__()
        self.words, self.decide, self.least = nn.Embedding(20, 8, padding_idx=0), decide, least

    def forward(self, ids, mask):
        x = self.words(ids)
        norm = x.square().sum(-1, keepdim=True).sqrt()
        x = x / (norm.clamp(min=self.least) if self.least else norm)
        return self.decide((x * mask[..., None]).sum(1))


@pytest.mark.parametrize("decide", [lambda x: x.argmax(1), lambda x: torch.where(x > 0, 1.0, -1.0)])
@pytest.mark.parametrize(("least", "shared"), [(0, 1), (1e-6, 3)])
def test_a_nan_from_the_padding_sways_no_decision(saved, decide, least, shared):
    assert_as_alone(saved(compiled(Directions(decide, least))), sentences(ONES), [shared] * 3)


def test_neighbours_in_length_go_together_and_padding_is_bounded(saved):
    batching = plan_batching(saved(rows_of_floats(lambda graph, x: graph.relu(x))))
    lengths = [4, 500, 5, 480, 6, 90, 3, 100]
    runs = batching.runs([Member([], None, 1, length, 0) for length in lengths])
    assert [[lengths[i] for i in run] for run in runs] == [[500, 480, 100], [90], [6, 5, 4, 3]]


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.linear = nn.Parameter(torch.randn(16, 8)), nn.Linear(8, 8)

    def forward(self, x, scale):
        x = self.linear(x + self.places[: x.shape[1]]) * scale[:, None]
        x = ingot.attention(*[x.unflatten(-1, (2, 4)).transpose(1, 2)] * 3).transpose(1, 2).flatten(2)
        return x, x.mean(1)


def test_nested_inputs_are_packed(saved):
    x = torch.nested.nested_tensor([torch.randn(n, 8) for n in (3, 5)], layout=torch.jagged)
    shapes = ({0: BATCH, 1: torch.export.Dim("length", max=16)}, {0: BATCH})
    source = saved(ingot.compile(Packed(), (x, torch.randn(2, 8)), dynamic_shapes=shapes, target="cpu"))

    def request(*offsets, tokens=None):
        return [floats(tokens or offsets[-1], 8), floats(len(offsets) - 1, 8), np.array(offsets)]

    assert_as_alone(source, [request(0, 4), request(0, 16, 17, 20), request(0, 2)], [3, 3, 3])
    # Tokens outside its sequences would become part of a neighbour's.
    odd = [request(0, 4), request(0, 2), request(1, 3), request(0, 2, tokens=3), request(0, 5, 3)]
    assert_as_alone(source, odd, [1, 1, 1, 1, None])


class Offsets(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, offsets):
        return self.function(ingot.attention(x, x, x, offsets=offsets, causal=True), offsets)


def test_values_and_offsets_are_packed_unless_the_model_reads_across_them(saved):
    def source(function):
        shapes = ({0: torch.export.Dim("tokens", max=12)}, {0: torch.export.Dim("ends", min=2, max=9)})
        example = (torch.randn(5, 2, 4), torch.tensor([0, 2, 5]))
        return saved(ingot.compile(Offsets(function), example, dynamic_shapes=shapes, target="cpu"))

    requests = [[floats(ends[-1], 2, 4), np.array(ends)] for ends in ([0, 4], [0, 3, 3, 7], [0, 2])]
    assert_as_alone(source(lambda x, offsets: ingot.packed.pool(x, offsets, "sum")), requests, [2, 2, 1])
    for function in (lambda x, offsets: x.cumsum(0), lambda x, offsets: (x, offsets * 2)):
        with pytest.raises(Unbatchable):
            plan_batching(source(function))
