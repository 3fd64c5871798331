"""Which requests may share a run, and that each gets what it would get alone."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import ingot
from ingot._integrations.serve.batching import Unbatchable, plan_batching
from ingot._integrations.serve.runner import Runner
from ingot._integrations.serve.source import Source
from small_graphs import affine_graph, affine_weights

RANDOM = np.random.default_rng(0)
BATCH = torch.export.Dim("batch", min=1, max=8)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


@pytest.fixture
def saved(tmp_path):
    def save(model, **options):
        model.save(tmp_path / "m.ingot", **options)
        return Source.read(tmp_path / "m.ingot")

    return save


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def traced(function, target="cpu"):
    example = (torch.randn(3, 4, 6),)
    return ingot.compile(Function(function), example, dynamic_shapes=({0: BATCH},), target=target)


def assert_as_alone(source, requests, shared, **options):
    """`shared` has the count of requests in each one's run, or None for one that fails."""
    runner = Runner(source, plan_batching(source, **options))
    for request, result, count in zip(requests, runner.run(requests), shared, strict=True):
        (alone,) = runner.run([request])
        if count is None:
            assert isinstance(result, ingot.InputError) and str(result) == str(alone)
        else:
            assert result.requests == count
            for name, expected in alone.outputs.items():
                np.testing.assert_allclose(result.outputs[name], expected, atol=1e-5, strict=True)


W = torch.randn(6, 6)
INDEPENDENT = {
    "linear": lambda x: (x @ W).relu() + x,
    "softmax, sort and scan": lambda x: x.softmax(1).sort(2)[0].cumsum(1),
    "rows folded and unfolded": lambda x: (x.reshape(-1, 6) @ W).reshape(-1, 24),
    "several rows of output for one": lambda x: x.reshape(-1, 6) + 1,
    "the batch last": lambda x: x.permute(1, 2, 0) * 2,
    "the batch inside": lambda x: (x.transpose(0, 1).reshape(-1, 6) @ W).reshape(4, -1, 6).sum(0),
    "attention": lambda x: nn.functional.scaled_dot_product_attention(x, x, x),
    "a token in front": lambda x: torch.cat([W[None, :1].expand(x.shape[0], 1, 6), x], 1),
    "a pick from each row": lambda x: x[torch.arange(x.shape[0]), x[:, :, 0].argmax(1)],
    "an output for all": lambda x: (x + 1, W * 2),
    "convolution": lambda x: nn.functional.max_pool2d(nn.functional.conv2d(x[:, None], W[None, None, :2]), 1),
}
MIXING = {
    "softmax": lambda x: x.softmax(0),
    "less the mean": lambda x: x - x.mean(0),
    "over the largest": lambda x: x / x.max(),
    "a total": lambda x: (x, x.sum(0)),
    "scan": lambda x: x.cumsum(0),
    "sort": lambda x: x.sort(0)[0],
    "flip": lambda x: x.flip(0),
    "the first row": lambda x: x - x[:1],
    "over the count": lambda x: x / x.shape[0],
    "positions": lambda x: x + torch.arange(x.shape[0])[:, None, None],
    "numbers": lambda x: (x, torch.arange(x.shape[0])),
    "pairs": lambda x: x[:, 0] @ x[:, 0].T @ x[:, 1],
    "summed in a product": lambda x: x[:, 0] @ (x[:, 0].T @ x[:, 1]),
    "attention": lambda x: nn.functional.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3),
    "shuffled by a reshape": lambda x: x.reshape(4, -1, 6).transpose(0, 1) + 1,
    "interleaved": lambda x: x.transpose(0, 1).reshape(-1, 6),
    "padded by the count": lambda x: x + nn.functional.pad(W[0, :1], (x.shape[0], 8 - x.shape[0]))[:6],
    "doubled": lambda x: torch.cat([x, x]),
    "a pick among rows": lambda x: x[(x[:, 0, 0] > 9).long()],
    "selected": lambda x: x[x[:, 0, 0] > 0],
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_share_a_run(saved, name):
    assert_as_alone(saved(traced(INDEPENDENT[name])), [[floats(n, 4, 6)] for n in (1, 3, 2)], [3, 3, 3])


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_interact_are_not_batched(saved, name):
    with pytest.raises(Unbatchable):
        plan_batching(saved(traced(MIXING[name])))


def bag(low=1):
    graph = ingot.Graph()
    batch = graph.dim("batch", low, 8)
    ids, scale = (
        graph.input("ids", "int64", [batch, graph.dim("seq", 1, 4)]),
        graph.input("s", "float32", [1]),
    )
    graph.set_layer("words")
    words = graph.embedding(ids, graph.weight("table", floats(10, 2)))
    graph.output("y", graph.mul(graph.mean(words, [1]), scale))
    return graph


def request(rows, seq=2, scale=1.0, low=0):
    return [RANDOM.integers(low, low + 10, (rows, seq)), np.float32([scale])]


def test_requests_are_grouped_by_their_other_sizes_and_shared_inputs(saved):
    requests = [request(1), request(1, seq=3), request(2), request(1, scale=2), request(3, seq=3), request(1)]
    assert_as_alone(saved(ingot.compile(bag(), target="cpu")), requests, [3, 2, 3, 1, 2, 3])


def test_a_batch_stays_within_its_limit(saved):
    source = saved(ingot.compile(bag(), target="cpu"))
    assert_as_alone(source, [request(n) for n in (4, 4, 1, 8, 9)], [2, 2, 1, 1, None], most_rows=100)
    assert_as_alone(source, [request(n) for n in (5, 1, 2, 1)], [1, 2, 2, 1], most_rows=3)
    with pytest.raises(Unbatchable, match="limited to 1 row"):
        plan_batching(source, 1)


def test_a_fault_fails_only_its_own_request(saved):
    source = saved(ingot.compile(bag(), target="cpu"))
    assert_as_alone(source, [request(1), request(1), request(1), request(1, low=10)], [2, 2, 1, None])


def test_mates_do_not_lift_a_request_into_range(saved):
    source = saved(ingot.compile(bag(low=2), target="cpu"))
    assert_as_alone(source, [request(1), request(2), request(1), request(3)], [None, 2, None, 2])


def test_a_batch_that_breaks_a_guard_is_split(saved):
    graph, core = ingot.Graph(), ingot._core.graph
    batch = graph.dim("batch", 1, 8)
    graph.output("y", graph.relu(graph.input("x", "float32", [batch])))
    core.add_guard(graph, core.at_least(batch % 2, 1), "batch is odd")
    source = saved(ingot.compile(graph, target="cpu"))
    assert_as_alone(source, [[floats(n)] for n in (1, 2, 3)], [1, None, 1])


def test_the_reason_is_given_and_the_user_may_vouch(saved):
    graph = ingot.Graph()
    x = graph.input("x", "float32", [graph.dim("n", 1, 8), 2])
    graph.set_layer("shift")
    graph.output("y", graph.add(x, graph.mul(graph.max(x, [0], True), 0.0)))
    source = saved(ingot.compile(graph, target="cpu"))
    with pytest.raises(Unbatchable, match="a reduce in layer 'shift' may mix"):
        plan_batching(source)
    assert [x.requests for x in Runner(source, None).run([[floats(1, 2)]] * 2)] == [1, 1]
    assert_as_alone(source, [[floats(1, 2)], [floats(2, 2)]], [2, 2], assume=True)


def test_sizes_that_depend_on_data_are_served_alone(saved):
    source, x = saved(traced(MIXING["selected"])), floats(8, 4, 6)
    with pytest.raises(Unbatchable, match="depends on the data"):
        plan_batching(source, assume=True)
    (answer,) = Runner(source, None).run([[x]])
    np.testing.assert_array_equal(*answer.outputs.values(), x[x[:, 0, 0] > 0], strict=True)


def test_a_replica_refuses_a_file_that_it_cannot_serve(saved, tmp_path):
    model = ingot.compile(bag(), target="cpu")
    first, weightless = saved(model), saved(model, weights=False)
    with pytest.raises(ingot.WeightError, match="table"):
        Runner(weightless, None)
    with pytest.raises(ingot.FileError, match="not the file that the server started with"):
        Runner(first, None)
    (tmp_path / "m.ingot").unlink()
    with pytest.raises(ingot.FileError, match="every node needs the file"):
        Runner(first, None)


def test_a_replica_refuses_other_weights_than_its_peers_have(tmp_path):
    ingot.compile(affine_graph(), target="cpu").save(tmp_path / "m.ingot")
    safetensors.numpy.save_file(affine_weights(), checkpoint := tmp_path / "w.safetensors")
    source = Source.read(tmp_path / "m.ingot", [checkpoint])
    Runner(source, None)
    safetensors.numpy.save_file({name: value + 1 for name, value in affine_weights().items()}, checkpoint)
    with pytest.raises(ingot.FileError, match=r"w\.safetensors' on node .* is not the file"):
        Runner(source, None)
