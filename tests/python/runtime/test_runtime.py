"""Calls: checks before any launch, layouts of callers' tensors, faults, streams and captures."""

import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.export import Dim

import ingot
from accuracy import assert_accurate
from backends import GPUS, HOPPER
from harness import Case, randn
from ingot._runtime.model import load_beside
from small_graphs import affine, affine_graph, place, rows


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((3, 4), (3, 1), r"input 'b': dimension 1 is 1, but the model was compiled for 4; compile it with"),
        ((9, 4), (9, 4), r"input 'a': dimension 0 \(batch\) is 9, but the model was compiled for 1 to 8$"),
        ((0, 4), (0, 4), r"input 'a': dimension 0 \(batch\) is 0, but the model was compiled for 1 to 8$"),
        (
            (2, 4),
            (3, 4),
            r"input 'b': dimension 0 \(batch\) is 3, but must be 2, since .* input 'a' sets batch",
        ),
        ((2, 4), (8,), r"input 'b' has shape \[8\], but the model was compiled for \[batch, 4\]"),
    ],
)
def test_shapes_are_checked(backend, a, b, message):
    graph = ingot.Graph()
    shape = [graph.dim("batch", 1, 8), 4]
    graph.output("y", graph.add(graph.input("a", "float32", shape), graph.input("b", "float32", shape)))
    model = ingot.compile(graph, **backend)
    with pytest.raises(ingot.InputError, match=message):
        model(torch.ones(a), torch.ones(b))
    with pytest.raises(
        ingot.InputError, match="'b' has type float16, but the model was compiled for float32"
    ):
        model(torch.ones(2, 4), torch.ones(2, 4).half())
    assert model(torch.ones(2, 4), torch.ones(2, 4)).eq(2).all()


def test_a_derived_dimension_sets_its_symbol(backend):
    graph = ingot.Graph()
    half = graph.dim("half", 1, 5)
    graph.output("y", graph.slice(graph.input("x", "int32", [2 * half + 1]), 0, 0, half))
    model = ingot.compile(graph, **backend)
    assert_array_equal(model(np.arange(7, dtype=np.int32)), [0, 1, 2])
    with pytest.raises(ingot.InputError, match="is 6, but the model was compiled for 3 to 11 in steps of 2"):
        model(np.arange(6, dtype=np.int32))


def test_every_batch_including_none(backend):
    model = ingot.compile(affine_graph(), **backend)
    outputs = {batch: model(place(torch.tensor(rows(batch)), model))[0] for batch in (3, 0, 6, 1, 0, 3)}
    for batch, y in outputs.items():  # later calls have not overwritten them
        assert_array_equal(y.cpu(), affine(rows(batch)))


LAYOUTS = {
    "two bytes off": lambda flat: flat[1:121].view(3, 5, 8),
    "transposed": lambda flat: flat[:120].view(8, 5, 3).permute(2, 1, 0),
    "every other": lambda flat: flat[:240].view(3, 5, 16)[..., 1::2],
    "padded rows": lambda flat: flat[:165].view(3, 5, 11)[..., :8],
    "broadcast": lambda flat: flat[:8].expand(3, 5, 8),
}


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(backend, layout, on_host):
    graph = ingot.Graph()
    graph.output("y", graph.mul(graph.input("x", "float16", [3, 5, 8]), 2))
    model = ingot.compile(graph, **backend)
    flat = torch.arange(300).half() if on_host else place(torch.arange(300).half(), model)
    x = LAYOUTS[layout](flat)
    assert torch.equal(model(x), x * 2)
    if layout == "broadcast":
        return
    memory, expected = -torch.ones_like(flat), -torch.ones_like(flat)
    LAYOUTS[layout](expected).copy_(x * 2)
    model.run([x], out=[LAYOUTS[layout](memory)])
    assert torch.equal(memory, expected)


def test_negative_strides_and_lazy_negation(backend):
    model = ingot.compile(affine_graph(), **backend)
    x = rows(5)[::-1, ::-1]
    assert_array_equal(model(x)[0], affine(x))
    negated = torch.complex(torch.zeros(2, 8), torch.tensor(rows(2))).conj().imag
    assert_array_equal(model(negated)[0], affine(-rows(2)))


def test_outputs_that_are_inputs_or_each_other(backend):
    graph = ingot.Graph()
    x = graph.input("x", "int64", [4])
    graph.input("unused", "bool", [2])
    doubled = graph.add(x, x)
    for name, value in {"same": x, "first": doubled, "second": doubled}.items():
        graph.output(name, value)
    values = np.arange(4)
    same, first, second = ingot.compile(graph, **backend)(values, np.ones(2, bool))
    assert_array_equal([same, first, second], [values, 2 * values, 2 * values])
    assert not np.shares_memory(same, values)
    assert not np.shares_memory(first, second)


CLOSE = {"rtol": 1e-3, "atol": 1e-3}


def norms(ops, x, count=6):
    """Enough launches for a CUDA graph. `ops` is torch or a Graph."""
    for _ in range(count):
        x = torch.layer_norm(x, x.shape[-1:]) if ops is torch else ops.layer_norm(x, epsilon=1e-5)
    return x


def leave_time_for_a_graph():
    """On a GPU another thread builds it. A slow one would only leave these calls to direct launches."""
    time.sleep(0.1)


def long_run(ops, x, deep):
    """`x` is read by the first launch and the last, and `deep` by too many to be used where it lies."""
    inner = x
    for _ in range(6):
        inner = ops.add(norms(ops, inner, 1), deep)
    return ops.add(norms(ops, inner), x), inner, x


def test_a_long_run_follows_its_tensors(backend):
    graph = ingot.Graph()
    shape = [graph.dim("rows", 1, 4), 7]
    results = long_run(graph, *(graph.input(name, "float32", shape) for name in ("x", "deep")))
    for name, value in zip(("y", "inner", "same"), results, strict=True):
        graph.output(name, value)
    model = ingot.compile(graph, **backend)

    def check(inputs, out=None):
        expected = long_run(torch, *(each.cpu().clone() for each in inputs))
        torch.testing.assert_close(model.run(inputs, out), expected, check_device=False, **CLOSE)

    kept = [[place(randn(count, 7), model) for _ in range(2)] for count in (3, 3, 1, 3)]
    for inputs in kept:
        check(inputs)
    leave_time_for_a_graph()
    x, deep = inputs
    flat = place(randn(64), model)
    for other in (flat[1:22].view(3, 7), flat[:21].view(7, 3).t(), x.cpu().clone()):
        check([other, deep])
        check([x, deep], {"y": other})
        check([x, deep])
    check([x, x])
    check([x, deep], {"y": x})
    check([flat[:21].view(3, 7), deep], {"y": flat[4:25].view(3, 7)})
    after = flat[21:].clone()
    check([x, deep], {"y": flat[:21].view(3, 7)})
    assert torch.equal(flat[21:], after)


@pytest.mark.parametrize("backend", HOPPER)
def test_tensor_maps_follow_their_tensors(backend):
    def layers(x, w):
        for _ in range(7):
            x = (x @ w).relu()
        return x

    case = Case(layers, [randn(5, 64)], [randn(64, 64) / 6])
    model = case.compile(backend, choose=lambda names: 0)
    inputs = [randn(5, 64).half() for _ in range(3)]
    placed = [place(x, model) for x in inputs]
    model(placed[-1])
    leave_time_for_a_graph()
    for x, y in zip(inputs, [model(x) for x in placed], strict=True):
        assert_accurate(y.cpu(), *case.references([x]))


@pytest.mark.parametrize("backend", HOPPER)
def test_many_ports_of_odd_sizes(backend):
    sizes = [3, 16, 4099] * 5
    graph = ingot.Graph()
    for i, size in enumerate(sizes):
        graph.output(f"y{i}", graph.input(f"x{i}", "uint8", [size]))
    model = ingot.compile(graph, **backend)
    for start in (0, 1):  # the second time, every other input is misaligned
        memory = [place(torch.randint(0, 200, [size + 1], dtype=torch.uint8), model) for size in sizes]
        inputs = [
            each[start * i % 2 :][:size] for i, (each, size) in enumerate(zip(memory, sizes, strict=True))
        ]
        guarded = [torch.full_like(each, 200) for each in memory]
        model.run(inputs, [each[:-1] for each in guarded])
        for x, y in zip(inputs, guarded, strict=True):
            assert y.tolist() == [*x.tolist(), 200]


@pytest.mark.parametrize("index", [5, -1, 2**40])
def test_an_index_past_the_table_names_its_layer(backend, index):
    graph, table = ingot.Graph(), rows(5)
    graph.set_layer("embeddings.word")
    graph.output("y", graph.embedding(graph.input("ids", "int64", [2]), graph.weight("table", table)))
    model = ingot.compile(graph, **backend)
    with pytest.raises(ingot.InputError, match=r"embeddings\.word"):
        model(place(torch.tensor([1, index]), model))
        model.synchronize()
    assert_array_equal(model(np.array([4, 0])), table[[4, 0]])
    model.synchronize()


@pytest.mark.parametrize("gpu", GPUS)
def test_calls_on_several_streams_take_turns(gpu):
    model = ingot.compile(affine_graph(), **gpu)
    streams, results = [torch.cuda.Stream("cuda:0") for _ in range(2)], []
    for i in range(20):
        with torch.cuda.stream(streams[i % 2]):
            torch.cuda._sleep(100_000 * (i % 3))
            results.append(model(torch.full((4, 8), float(i), device="cuda:0"))[0])
    x = torch.full((4, 8), 20.0, device="cuda:0")
    torch.cuda.synchronize("cuda:0")
    results.append(model.run([x], stream=streams[0])[0])
    torch.cuda.synchronize("cuda:0")
    for i, y in enumerate(results):
        assert_array_equal(y.cpu(), affine(np.full((4, 8), i)))


@pytest.mark.parametrize("gpu", GPUS)
def test_a_call_inside_the_callers_capture(gpu):
    model = ingot.compile(affine_graph(), **gpu)
    x, captured = torch.zeros(8, 3, device="cuda:0").t(), torch.cuda.CUDAGraph()
    with torch.cuda.device("cuda:0"), torch.cuda.graph(captured):
        y, _ = model(x)
    x.copy_(torch.tensor(rows(3)))
    captured.replay()
    assert_array_equal(y.cpu(), affine(rows(3)))


@pytest.mark.parametrize("gpu", GPUS)
def test_a_long_run_between_the_callers_kernels_and_in_a_capture(gpu):
    graph = ingot.Graph()
    inputs = [graph.input(name, "float32", [65536, 7]) for name in ("x", "deep")]
    graph.output("y", long_run(graph, *inputs)[0])
    model = ingot.compile(graph, **gpu)
    x, deep = (place(randn(65536, 7), model) for _ in range(2))
    model(x, deep)
    leave_time_for_a_graph()
    results = [model(x + i, deep * i) * 2 for i in range(20)]
    for i, y in enumerate(results):
        torch.testing.assert_close(y, long_run(torch, x + i, deep * i)[0] * 2, **CLOSE)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.device("cuda:0"), torch.cuda.graph(captured):
        y = model(x, deep)
    x.neg_()
    captured.replay()
    torch.testing.assert_close(y, long_run(torch, x, deep)[0], **CLOSE)


@pytest.mark.parametrize("backend", HOPPER)
def test_the_tuner_times_a_kernel_whose_strides_alone_are_dynamic(backend):
    def first_token(x, w):
        return x[:, 0] @ w

    case = Case(first_token, [randn(2, 5, 64)], [randn(64, 64) / 8], dynamic=[{1: Dim("seq", min=2, max=9)}])
    model = case.compile(backend, shortlist=2)
    assert_accurate(model(*case.inputs), *case.references(case.inputs), operator=True)


def test_models_share_an_arena_that_grows(backend, tmp_path):
    """Each has enough launches for a graph, which holds the arena's address."""

    def saved(rows):
        graph = ingot.Graph()
        x = graph.input("x", "float32", [graph.dim("rows", 1, rows), 8])
        graph.output("y", norms(graph, x))
        ingot.compile(graph, **backend).save(path := tmp_path / f"{rows}.ingot")
        return str(path)

    def check(model, rows):
        for x in torch.randn(3, rows, 8):
            torch.testing.assert_close(model(x), norms(torch, x), **CLOSE)

    small = ingot.load(saved(4), backend["device"])
    check(small, 3)
    large = load_beside(saved(400), small)
    for model, count in [(small, 3), (large, 400), (small, 4)]:
        check(model, count)
    del small
    check(large, 7)
