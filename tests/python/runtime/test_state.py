"""Buffers that forward writes live on from call to call."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import ingot
from accuracy import assert_accurate, converted
from backends import HOPPER
from generators import tiny
from harness import CPU, work_of
from ingot._integrations.transformers.cache import cache_name


class StreamingConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv1d(8, 16, 4)
        self.register_buffer("tail", torch.zeros(2, 8, 3), persistent=False)

    def forward(self, x):
        joined = torch.cat([self.tail, x], 2)
        self.tail.copy_(joined[..., -3:])
        return self.convolution(joined)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(8, 16)
        self.register_buffer("hidden", torch.randn(2, 16))
        self.register_buffer("calls", torch.tensor(5), persistent=False)

    def forward(self, x):
        self.hidden = self.cell(x.mean(2), self.hidden)
        self.calls += 1
        return self.hidden, self.calls.clone()


class Exchange(nn.Module):
    """Each next value is an old one, and so is the result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("a", torch.randn(8, 8))
        self.register_buffer("b", torch.randn(8, 8))

    def forward(self, x):
        a, b = self.a.clone(), self.b.clone()
        self.a.copy_(b.T)
        self.b.copy_(a)
        return a, b + x.sum()


class Table(nn.Module):
    def __init__(self, reads_old=False):
        super().__init__()
        self.register_buffer("rows", torch.randn(3, 12, 8))
        self.reads_old = reads_old

    def forward(self, places, values):
        old = self.rows.sum(1) if self.reads_old else 0
        self.rows[:, places] = values
        return self.rows.cumsum(1), self.rows[:, 0] + old


def assert_follows(model, module, calls):
    own, exact = copy.deepcopy(module), copy.deepcopy(module).double()
    with torch.no_grad():
        for call in calls:
            assert_accurate(model(*call), own(*call), exact(*converted(call, torch.float64)))


def chunks(*lengths):
    return [(torch.randn(2, 8, length),) for length in lengths]


@pytest.mark.parametrize("kind", [StreamingConvolution, Cell, Exchange])
def test_state_lives_on_and_resets(kind, backend, tmp_path):
    module = kind().eval()
    before = copy.deepcopy(dict(module.named_buffers()))
    model = ingot.compile(module, chunks(5)[0], dynamic_shapes=[{2: Dim("n", min=2, max=9)}], **backend)
    torch.testing.assert_close(dict(module.named_buffers()), before, rtol=0, atol=0)
    assert {port.name for port in model.state} == {f"state.{name}" for name in before}
    assert_follows(model, module, chunks(5, 2, 9))
    model.save(tmp_path / "m.ingot")
    for fresh in (model.new_context(), ingot.load(tmp_path / "m.ingot", backend["device"])):
        assert_follows(fresh, module, chunks(3, 4))
    model.reset()
    assert_follows(model, module, chunks(7, 7, 7, 7))


def test_contexts_keep_their_own_state(backend):
    module = Cell().eval()
    first = ingot.compile(module, chunks(4)[0], **backend)
    second = first.new_context()
    counts = [int(model(*chunks(4)[0])[1]) for model in (first, first, second, first)]
    second.reset()
    assert counts + [int(model(*chunks(4)[0])[1]) for model in (first, second)] == [6, 7, 6, 8, 9, 6]


def test_a_reset_takes_the_first_values_that_were_last_set(backend, tmp_path):
    module, other = Cell().eval(), Cell().eval()
    ingot.compile(module, chunks(4)[0], **backend).save(tmp_path / "m.ingot", weights=False)
    model = ingot.load(tmp_path / "m.ingot", backend["device"])
    model.reset()
    model.set_weights(module.state_dict())
    assert_follows(model, module, chunks(4, 4))
    model.set_weights(other.state_dict())
    model.reset()
    assert_follows(model, other, chunks(4, 4))


@pytest.mark.parametrize("reads_old", [False, True])
def test_rows_are_written_in_place_unless_the_old_ones_are_read(reads_old, backend):
    module = Table(reads_old)
    calls = [
        (torch.tensor(x), torch.randn(3, 3, 8)) for x in ([4, 0, 7], [-1, 2, 4], [5, 11, 5], [0, 0, -12])
    ]
    model = ingot.compile(module, calls[0], **backend)
    assert "overwrite(" in model.graph_text
    assert_follows(model, module, calls)
    if backend["target"] != "cpu" and not reads_old:
        assert "copy" not in work_of(model)
    with pytest.raises(ingot.InputError, match="out of range"):
        model(torch.tensor([1, 12, 2]), calls[0][1])
    model.reset()
    assert_follows(model, module, calls[:1])


class WithStaticCache(nn.Module):
    """As transformers' own wrapper for export: the cache's tensors are buffers too."""

    def __init__(self, model):
        super().__init__()
        self.model, self.cache = model, transformers.StaticCache(model.config, max_cache_len=24)
        self.cache.early_initialization(1, 2, 16, model.dtype, "cpu")
        for i, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}{i}", getattr(layer, name), persistent=False)

    def forward(self, ids):
        return self.model(ids, **{cache_name(type(self.model)): self.cache}).logits


@pytest.mark.parametrize("backend", [pytest.param(CPU, id="cpu"), *HOPPER])
def test_the_static_cache_of_transformers(backend):
    own, exact = (
        WithStaticCache(tiny("llama", x, num_hidden_layers=1)) for x in (torch.float16, torch.float32)
    )
    ids = torch.randint(100, (1, 4))
    model = ingot.compile(own, (ids[:, :1],), **backend)
    assert "placed" in model.graph_text
    assert backend is CPU or work_of(model).count("decode") == 1
    with torch.no_grad():
        for token in ids.split(1, 1):
            assert_accurate(model(token), own(token), exact(token))


@pytest.mark.parametrize("has_bias", [False, True])
def test_cells_as_they_trace_on_a_gpu(has_bias):
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.lstm = nn.GRUCell(8, 16, has_bias), nn.LSTMCell(8, 16, has_bias)

        def forward(self, x, h, c):
            gates = [(x @ cell.weight_ih.T, h @ cell.weight_hh.T) for cell in (self.gru, self.lstm)]
            new = torch.ops.aten._thnn_fused_gru_cell(*gates[0], h, self.gru.bias_ih, self.gru.bias_hh)[0]
            return new, *torch.ops.aten._thnn_fused_lstm_cell(
                *gates[1], c, self.lstm.bias_ih, self.lstm.bias_hh
            )[:2]

    module, (x, h, c) = Fused(), (torch.randn(3, size) for size in (8, 16, 16))
    results = ingot.compile(module, (x, h, c), **CPU)(x, h, c)
    torch.testing.assert_close(results, (module.gru(x, h), *module.lstm(x, (h, c))))


def test_what_cannot_be_state_is_refused():
    class Growing(Cell):
        def forward(self, x):
            self.hidden = torch.cat([self.hidden, self.hidden])
            return x + self.hidden.sum()

    with pytest.raises(ingot.CompileError, match="hidden"):
        ingot.compile(Growing(), chunks(4)[0], **CPU)
    shared = Exchange()
    shared.b = shared.a.T
    with pytest.raises(ingot.CompileError, match="shares that memory"):
        ingot.compile(shared, chunks(4)[0], **CPU)
    with pytest.raises(ingot.CompileError, match=r"\.eval\(\)"):
        ingot.compile(nn.BatchNorm1d(8), chunks(4)[0], **CPU)


def test_serving_is_refused(cli):
    ingot.compile(Cell(), chunks(4)[0], **CPU).save("m.ingot")
    assert "keeps state between calls" in cli("serve m.ingot", 1)


@pytest.mark.gpu
def test_a_captured_call_moves_the_state_on_with_each_replay():
    x = torch.randn(2, 8, 4, device="cuda")
    model, graph = ingot.compile(Cell().cuda(), (x,), check=False), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls = model(x)[1]
    for expected in (8, 8):
        for _ in range(3):
            graph.replay()
        assert int(calls) == expected
        model.reset()


class Replacing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.register_buffer("a", torch.randn(4, 4))
        self.register_buffer("b", torch.randn(4, 4))
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def keeps_its_input(self, x):
    change, self.a = x - self.a, x
    return change


def swaps(self, x):
    self.a, self.b = self.b, self.a
    return self.a + x


def names_a_buffer_twice(self, x):
    self.a = self.b
    self.b.add_(x)
    return self.a + 1


def keeps_views_of_old_values(self, x):
    old, self.b, self.a = self.a.T, self.b + x, self.b.T
    return old


@pytest.mark.parametrize(
    "function", [keeps_its_input, swaps, names_a_buffer_twice, keeps_views_of_old_values]
)
@pytest.mark.parametrize("outer", [lambda x: x, nn.Sequential], ids=["outermost", "layer"])
def test_a_buffer_is_replaced_by_any_tensor(function, outer):
    module, calls = outer(Replacing(function)).eval(), [(x,) for x in torch.randn(4, 4, 4)]
    assert_follows(ingot.compile(module, calls[0], **CPU), module, calls)


def test_a_buffer_that_is_converted_to_its_own_type_is_no_state():
    def converts(self, x):
        self.a = self.a.to(x.device, x.dtype)
        return self.a + x

    assert not ingot.compile(nn.Sequential(Replacing(converts)).eval(), (torch.ones(4, 4),), **CPU).state


def test_a_write_that_would_show_in_another_buffer_is_refused():
    def lags(self, x):
        self.b.add_(x)
        seen, self.a = self.a + 1, self.b
        return seen

    with pytest.raises(ingot.CompileError, match=r"'b' and 'a' in the same memory.*clone\(\)"):
        ingot.compile(Replacing(lags).eval(), (torch.ones(4, 4),), **CPU)
