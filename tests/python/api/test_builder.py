"""ingot.Graph, against the same networks in PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ingot


def random_weights(graph, **shapes):
    torch.manual_seed(0)
    tensors = {name: torch.rand(shape) + 0.1 for name, shape in shapes.items()}
    return tensors, {name: graph.weight(name, tensor) for name, tensor in tensors.items()}


def test_text_network():
    g = ingot.Graph()
    t, w = random_weights(g, table=(20, 8), places=(16, 8), qkv=(24, 8), bias=(24,), scale=(8,))
    batch, seq = g.dim("batch", 1, 4), g.dim("seq", 1, 16)
    ids, lengths = g.input("ids", "int64", [batch, seq]), g.input("lengths", "int64", [batch])
    x = g.layer_norm(g.add(g.embedding(ids, w["table"]), g.slice(w["places"], 0, end=seq)), w["scale"])
    heads = g.permute(g.reshape(g.linear(x, w["qkv"], w["bias"]), [batch, seq, 6, -1]), [0, 2, 1, 3])
    mask = g.less(g.arange(seq), g.reshape(lengths, [-1, 1, 1, 1]))
    y = g.attention(*[g.slice(heads, 1, i, i + 2) for i in (0, 2, 4)], mask=mask)
    assert (y.shape, y.dtype) == ((batch, 2, seq, 4), "float32")
    g.output("y", g.softmax(g.div(g.sum(g.gelu(g.rms_norm(y)), [2]), seq)))
    model = ingot.compile(g, target="cpu")

    for lengths in (torch.tensor([1]), torch.tensor([16, 3, 9])):
        ids = torch.randint(0, 20, (len(lengths), int(lengths[0])))
        x = F.layer_norm(t["table"][ids] + t["places"][: ids.shape[1]], (8,), t["scale"])
        q, k, v = F.linear(x, t["qkv"], t["bias"]).unflatten(2, (6, 4)).transpose(1, 2).chunk(3, 1)
        y = F.scaled_dot_product_attention(q, k, v, torch.arange(ids.shape[1]) < lengths.view(-1, 1, 1, 1))
        expected = F.gelu(F.rms_norm(y, (4,), eps=1e-6)).mean(2).softmax(-1)
        torch.testing.assert_close(model(ids, lengths=lengths), expected)


def test_image_network():
    g = ingot.Graph()
    t, w = random_weights(g, filter=(6, 2, 3, 3), bias=(6,), mean=(6,), variance=(6,))
    x = g.input("x", "float32", [2, 4, 2 * g.dim("half", 4, 8) + 1, 9])
    y = g.conv2d(x, w["filter"], w["bias"], stride=(2, 1), padding=(1, 1), groups=2)
    y = g.group_norm(g.relu(g.batch_norm(y, w["mean"], w["variance"])), 3)
    y = g.concat([g.silu(g.max_pool2d(y, 3, 2, 1)), g.tanh(g.avg_pool2d(y, 3, 2, 1))], 1)
    g.output("mean", g.mean(y, [2, 3]))
    g.output("best", g.argmax(g.max(y, [2, 3]), 1))

    x = torch.randn(2, 4, 11, 9)
    y = F.conv2d(x, t["filter"], t["bias"], (2, 1), 1, groups=2)
    y = F.group_norm(F.batch_norm(y, t["mean"], t["variance"]).relu(), 3)
    y = torch.cat([F.silu(F.max_pool2d(y, 3, 2, 1)), F.avg_pool2d(y, 3, 2, 1).tanh()], 1)
    torch.testing.assert_close(ingot.compile(g, target="cpu")(x), (y.mean((2, 3)), y.amax((2, 3)).argmax(1)))


def test_numpy_alone_with_a_weight_set_later():
    g = ingot.Graph()
    x = g.input("x", "int32", [2, 2])
    y = g.matmul(g.cast(x, "float32"), g.unset_weight("w", "float32", [2, 2]))
    g.output("y", g.where(g.equal(x, 3), -1, g.mul(g.sqrt(g.exp(g.log(y))), g.sub(2, g.sigmoid(y)))))
    model = ingot.compile(g, target="cpu")
    x, w = np.array([[1, 2], [3, 4]], np.int32), np.array([[0.5, 0.1], [0.2, 0.3]], np.float32)
    model.set_weights({"w": w})
    expected = np.where(x == 3, -1, np.sqrt(x @ w) * (2 - 1 / (1 + np.exp(-x @ w))))
    np.testing.assert_allclose(model(x), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: g.linear(x, g.unset_weight("w", "float32", [4, 5])), r"layer 'fc'.*\[4, 5\].*\[n, 6\]"),
        (lambda g, x: g.reshape(x, [-1, -1]), "cannot reshape"),
        (lambda g, x: g.softmax(x, 2), "no axis 2"),
        (lambda g, x: g.conv2d(x, x), r"expected \[batch, channels\]"),
        (lambda g, x: g.input("y", "float", [1]), "'float' is not supported"),
        (lambda g, x: g.dim("n", 1, 2), "two dimensions are named 'n'"),
        (lambda g, x: g.relu("x"), "Graph.relu cannot take"),
        (lambda g, x: ingot.compile(g, target="cpu"), "no output"),
        (
            lambda g, x: (other := ingot.Graph(), other.output("y", x), ingot.compile(other)),
            "not one of this",
        ),
    ],
)
def test_mistakes_are_refused(mistake, message):
    g = ingot.Graph()
    x = g.input("x", "float32", [g.dim("n", 1, 4), 6])
    g.set_layer("fc")
    with pytest.raises(ingot.CompileError, match=message):
        mistake(g, x)
