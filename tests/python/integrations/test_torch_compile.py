"""torch.compile(backend="ingot")."""

import copy
import gc
import itertools
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ingot
from accuracy import assert_accurate, converted, randomize
from backends import BACKENDS, HOPPER, home_of
from ingot._integrations.dynamo import _say_gradients_stay
from ingot._integrations.dynamo.options import Options
from ingot._integrations.dynamo.weights import InPlace
from ingot._runtime.model import plan_of, run_with
from ingot._torch.stamps import Stamps

# What the backend does is the same for every target.
some_backends = pytest.mark.parametrize("backend", BACKENDS[:3])


@torch.library.custom_op("tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()


opaque.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """What the backend has compiled. Each model counts its `runs`, and lists the weights that were `set`."""
    compiled, compile_graph = [], Options.compile

    class Watched:
        def __init__(self, model):
            self.model, self.runs, self.set = model, 0, []

        def __getattr__(self, name):
            return getattr(self.model, name)

        def set_weights(self, weights):
            self.set += weights
            self.model.set_weights(weights)

    def watched(*args):
        compiled.append(model := Watched(compile_graph(*args)))
        return model

    def counted(model, *args):
        model.runs += 1
        run_with(model.model, *args)

    monkeypatch.setattr(Options, "compile", watched)
    monkeypatch.setattr("ingot._integrations.dynamo.region.run_with", counted)
    torch._dynamo.reset()
    with torch.no_grad():
        yield compiled


@pytest.fixture
def said(caplog):
    return lambda: [
        x.getMessage() for x in caplog.records if x.name == "ingot" and x.levelno >= logging.WARNING
    ]


def compiled(function, **options):
    return torch.compile(function, backend="ingot", **options)


def prepared(function, **options):
    return compiled(function, options={"prepare_weights": True, **options})


def check(fast, function, *args):
    actual, expected = fast(*copy.deepcopy(args)), function(*copy.deepcopy(args))
    torch.testing.assert_close(actual, expected, check_stride=True)


def home(backend):
    return home_of(backend["device"])


def convolution():
    return randomize(nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU()))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm = nn.Linear(32, 96), nn.LayerNorm(32)

    def forward(self, x):
        q, k, v = (y.unflatten(-1, (2, 16)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        return self.norm(x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


@some_backends
def test_a_module_is_one_model(backend, models, said):
    wide = randomize(Block()).to(home(backend))
    module, x = copy.deepcopy(wide).half(), torch.randn(2, 9, 32, device=home(backend)).half()
    assert_accurate(compiled(module, options=backend)(x), module(x), wide(x.float()))
    (model,) = models
    assert (model.target, model.device, len(model.inputs)) == (*backend.values(), 5)
    assert "attention" in model.graph_text
    assert not said()


@some_backends
def test_what_ingot_lacks_stays_in_pytorch(backend, models, said):
    def function(x):
        y = opaque(opaque(x * 2)) + x.sin()
        return torch.fft.rfft(y).mul(2).real.relu(), y.shape[0]

    check(compiled(function, options=backend), function, torch.randn(4, 8, device=home(backend)))
    assert [model.runs for model in models] == [1, 1, 1]
    (line,) = said()
    assert "tests.opaque x 2 (test_torch_compile.py:" in line
    assert "aten.mul.Tensor" in line and "complex64" in line


def test_a_result_that_ingot_does_not_compute(models, said):
    def function(x):
        y, mean, _ = torch.native_layer_norm(x + 1, [8], None, None, 1e-5)
        return y * mean

    check(compiled(function), function, torch.randn(4, 8))
    assert len(models) == 2
    assert "aten.native_layer_norm" in said()[0]


def test_random_numbers_are_pytorchs(said):
    def function(x):
        return F.dropout(x + 1, 0.5) * 2

    x = torch.randn(64)
    results = [(torch.manual_seed(0), each(x))[1] for each in (compiled(function), function)]
    torch.testing.assert_close(*results)
    assert "dropout" in said()[0]


def test_graph_breaks(models):
    def function(x):
        y = x.exp()
        return y * 2 if y.sum() > 10 else y - 1

    fast = compiled(function)
    for x in (torch.zeros(4), torch.ones(4), torch.zeros(4)):
        check(fast, function, x)
    assert [model.runs for model in models] == [3, 2, 1]


def test_sizes_and_branches_that_depend_on_data(models, said):
    def function(x):
        kept = (x * 2)[x > 0]
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + (kept + 1).sum()

    fast = compiled(function, fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for x in (torch.randn(9), -torch.ones(9)):
            check(fast, function, x)
    assert models
    assert "a size depends on data" in said()[0]


def test_a_region_that_fails_to_compile_runs_in_pytorch(monkeypatch, said):
    def refuse(*_):
        raise ingot.CompileError("no kernel fits")

    monkeypatch.setattr(Options, "compile", refuse)
    fast = compiled(module := convolution())
    for _ in range(2):
        check(fast, module, torch.randn(1, 3, 8, 8))
    assert said() == ["Ingot leaves a part of the graph to PyTorch: no kernel fits"]


@some_backends
def test_bounds_double_as_sizes_grow(backend, models):
    def function(x):
        return (x * x.shape[0]).softmax(-1)

    fast = compiled(function, options=backend)
    for rows in (2, 5, 8, 3, 9, 16, 2):
        check(fast, function, torch.randn(rows, 6, device=home(backend)))
    assert [list(model.dims.values()) for model in models] == [[], [(2, 8)], [(2, 16)]]


def test_bounds_from_mark_dynamic(models):
    fast = compiled(module := convolution())
    for batch in (4, 21, 3):
        x = torch.randn(batch, 3, 8, 8)
        torch._dynamo.mark_dynamic(x, 0, min=3, max=21)
        torch.testing.assert_close(fast(x), module(x))
    assert [list(model.dims.values()) for model in models] == [[(3, 21)]]


def test_sizes_that_no_input_of_a_region_has(models):
    module = convolution()

    def function(x):
        y = opaque(module(x).flatten(2))
        return (y + torch.arange(y.shape[2]) * x.shape[3] ** -0.5).cumsum(1).view(x.shape[0], -1)

    fast = compiled(function, dynamic=True)
    for shape in [(2, 3, 15, 11), (2, 3, 10, 16)]:
        check(fast, function, torch.randn(shape))
    assert [model.runs for model in models] == [2, 2]


def test_python_numbers_that_vary():
    def function(x, step, scale):
        return (x + step) * scale

    fast = compiled(function)
    for step, scale in [(2, 0.5), (7, 0.25), (-3, 1e-3), (0, 3.0), (10**12, 1.5)]:
        check(fast, function, torch.randn(5), step, scale)


def test_mutated_inputs_and_buffers(models):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            before = x * self.total
            x[1:].mul_(2)
            self.total += x.sum(0)
            return before + self.total

    module = Cache()
    fast = prepared(ours := copy.deepcopy(module))
    for _ in range(7):
        x = torch.randn(3, 4)
        torch.testing.assert_close((fast(y := x.clone()), y, ours.total), (module(x), x, module.total))
    assert len(models[-1].inputs) == 2, "a buffer that changes on every call is an input"


def test_inputs_that_alias_each_other():
    def function(a, b):
        a.add_(1)
        return b * 2

    x, y = torch.arange(6.0), torch.arange(6.0)
    torch.testing.assert_close((compiled(function)(x[:4], x[2:]), x), (function(y[:4], y[2:]), y))


def test_outputs_alias_as_in_eager_mode(models):
    def function(x):
        y = x.exp()
        first, second = y.t().split(2)
        return y, second, first * 2, x[1], x.clone(), y.clone(), y[:1].expand(5, 4)

    results = []
    for each in (compiled(function), function):
        x = torch.arange(12.0).view(3, 4) / 9
        outputs = each(x)
        outputs[0].add_(1), x.neg_()
        results.append(outputs)
    torch.testing.assert_close(*results, check_stride=True)
    assert len(models) == 1


@some_backends
def test_outputs_have_pytorchs_strides(backend):
    module = convolution().to(home(backend))

    def function(x):
        y = module(x)
        return y, opaque(y.permute(0, 2, 3, 1).view(-1, 8)), x[0, 0].t() + 1

    x = torch.randn(2, 3, 9, 7, device=home(backend)).to(memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(compiled(function, options=backend), function, x)


def test_autocast(models):
    module, x = randomize(Block()), torch.randn(2, 9, 32)
    with torch.autocast("cpu", torch.bfloat16):
        actual, own = compiled(module)(x), module(x)
    assert_accurate(actual, own, module(x))
    assert "bfloat16" in models[0].graph_text


def test_options(models):
    module, x = nn.Linear(8, 8), torch.randn(2, 8)
    actual = compiled(module, options={"precision": "fp16"})(x)
    assert_accurate(actual, copy.deepcopy(module).half()(x.half()).float(), module(x))
    assert "float16" in models[0].graph_text
    assert len(models[0].inputs) == 3
    for options, message in [({"fast": True}, "no option 'fast'"), ({"precision": "fp4"}, "fp4")]:
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message) as raised:
            compiled(module, options=options)(x)
        assert isinstance(raised.value.inner_exception, ingot.CompileError)


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data[0].normal_(),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn_like(layer.weight)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn_like(layer.weight))),
    "state dict": lambda layer: layer.load_state_dict({"weight": layer.weight + 1}, strict=False),
}


@some_backends
def test_parameters_are_read_where_they_lie(backend, models):
    module, x = convolution().to(home(backend)), torch.randn(1, 3, 8, 8, device=home(backend))
    fast, alias = compiled(module, options=backend), torch.from_dlpack(module[1].bias.detach())

    def misalign(layer):
        layer.weight.data = torch.randn(217, device=x.device)[1:].view_as(layer.weight)

    for name, change in {"alias": lambda _: alias.add_(1), **CHANGES, "misaligned": misalign}.items():
        fast(x)
        change(module[0])
        expected = copy.deepcopy(module).double()(x.double()).float()
        torch.testing.assert_close(fast(x), expected, atol=1e-4, rtol=1e-4, msg=name)
    (model,) = models
    assert not model.set and not plan_of(model.model).weights


@some_backends
def test_parameters_take_no_memory_in_ingot(backend, models):
    """Five launches use the one weight, which would have an ordinary input copied."""
    layer = nn.Linear(64, 64).to(home(backend)).half()

    def function(x):
        for _ in range(5):
            x = layer(x).relu()
        return x

    x = torch.randn(2, 64, device=home(backend)).half()
    torch.testing.assert_close(compiled(function, options=backend)(x), function(x), atol=2e-3, rtol=2e-3)
    assert models[0].memory.arena + models[0].memory.weights < layer.weight.nbytes / 2


@pytest.mark.parametrize("backend", HOPPER)
def test_parameters_are_fetched_as_early_as_weights(backend, models):
    """The emulator refuses an early read of anything else, such as a parameter's copy with padded rows."""
    wide = randomize(nn.Sequential(nn.Linear(64, 4480), nn.ReLU(), nn.Linear(4480, 70), nn.Linear(70, 64)))
    wide = wide.to(home(backend))
    module, x = copy.deepcopy(wide).half(), torch.randn(128, 64, device=home(backend)).half()
    fast = compiled(module, options=backend)
    for _ in range(3):
        for layer in module[2], wide[2]:
            layer.weight.data = -layer.weight
        assert_accurate(fast(x), module(x), wide(x.float()))
    matmuls = [kernel.config for kernel in models[0].kernels if kernel.summary.startswith("matmul")]
    assert [config["b_is_weight"] for config in matmuls] == ["true", "true", "false"]


@pytest.mark.parametrize("prepares", [False, True])
def test_a_parameter_that_gets_other_strides(prepares):
    module, x = nn.Linear(4, 4, bias=False), torch.randn(2, 4)
    fast = compiled(module, options={"prepare_weights": prepares})
    for weight in (square := torch.randn(4, 4), square.t(), torch.randn(5, 8)[1:, ::2]):
        module.weight.data = weight
        check(fast, module, x)


def test_a_parameter_of_another_size_is_not_read_out_of_bounds():
    """Some versions of Dynamo trace again, and others do not notice."""
    parameters = InPlace({0: torch.empty(4, 4)}, 0)
    parameters.locate((weight := nn.Parameter(torch.ones(4, 4)),))
    for data in (torch.ones(2, 4), torch.ones(4, 4).half()):
        weight.data = data
        with pytest.raises(ingot.InputError, match=r"traced as torch\.float32 \[4, 4\].*compiler\.reset"):
            parameters.locate((weight,))


def test_a_parameter_that_cannot_be_read_in_place_is_refused():
    parameters, weight = InPlace({0: torch.empty(4)}, 0), nn.Parameter(torch.ones(8)[4:])
    parameters.locate((weight,))
    weight.untyped_storage().resize_(0)
    for unreadable, message in [(weight, "no memory"), (torch._neg_view(torch.ones(4)), "negated")]:
        with pytest.raises(ingot.InputError, match=message):
            parameters.locate((unreadable,))


def test_mapped_parameters_and_other_modules_share_one_model(models, tmp_path):
    blocks, x = [randomize(Block(), seed) for seed in range(3)], torch.randn(1, 5, 32)
    torch.save(blocks[0].state_dict(), tmp_path / "weights.pt")
    blocks[0].load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    fast = compiled(lambda block, x: block(x))
    for block in blocks * 2:
        torch.testing.assert_close(fast(block, x), block(x))
    assert [model.runs for model in models] == [6]


@pytest.mark.parametrize("prepares", [False, True])
def test_a_deleted_module_frees_its_weights(prepares, models):
    module, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), torch.randn(2, 8)
    fast = compiled(lambda module, x: module(x), options={"prepare_weights": prepares})
    torch.testing.assert_close(fast(module, x), module(x))
    storage, model = weakref.ref(module[0].weight.untyped_storage()), weakref.ref(models.pop())
    del module
    gc.collect()
    assert storage() is None
    assert model() is None if prepares else not plan_of(model().model).weights


def test_a_buffer_that_is_replaced_before_every_call_stops_being_prepared(models):
    module, x = nn.Module(), torch.randn(4)
    module.register_buffer("state", torch.zeros(4))
    fast = prepared(lambda x: x + module.state)
    for step in range(12):
        module.state = torch.full([4], float(step))
        torch.testing.assert_close(fast(x), x + step)
    assert len(models) <= 5 and len(models[-1].inputs) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("prepares", [False, True])
def test_a_capture_outlives_the_model_that_larger_sizes_replace(prepares, models):
    module = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).cuda()
    fast = compiled(module, dynamic=True, options={"prepare_weights": prepares})
    x, graph = torch.randn(4, 64, device="cuda"), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    models.clear()
    fast(torch.randn(4000, 64, device="cuda"))
    gc.collect()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, module(x), atol=1e-4, rtol=1e-4)


def test_prepared_parameters_that_change_after_calls_without_a_change(models):
    first, x = nn.Linear(4, 4, bias=False), torch.randn(2, 4)
    second, pool = nn.Sequential(first, nn.ReLU()), torch.randn(2, 4, 4)
    fast_first, fast_second = prepared(lambda x: first(x)), prepared(lambda x: second(x))

    def written_and_marked_again():
        first.weight.data.add_(1)
        fast_second(x)

    def point_at(data):
        return lambda: setattr(first.weight, "data", data)

    other = torch.randn(2, 4, 4)
    for change in (
        written_and_marked_again,
        *map(point_at, (pool[0], pool[1], other[1], pool[1], pool[1].t())),
    ):
        for _ in range(3):
            check(fast_first, first, x)
        change()
        check(fast_first, first, x)


def test_a_prepared_parameter_whose_memory_is_read_as_another_type():
    weights = (nn.Parameter(torch.ones(4, dtype=torch.float16)),)
    stamps = Stamps(weights)
    assert stamps.are_current(weights)
    weights[0].data = weights[0].data.view(torch.bfloat16)
    assert not stamps.are_current(weights)


@some_backends
def test_changed_parameters_are_prepared_again(backend, models):
    module, x = convolution().to(home(backend)), torch.randn(1, 3, 8, 8, device=home(backend))
    fast = prepared(module, **backend)
    fast(x)
    for count, (name, change) in enumerate(CHANGES.items(), 1):
        change(module[0])
        for _ in range(2):
            expected = copy.deepcopy(module).double()(x.double()).float()
            torch.testing.assert_close(fast(x), expected, atol=1e-4, rtol=1e-4, msg=name)
        (model,) = models
        assert len(model.set) == count, name


def test_two_graphs_see_one_change(models):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    functions = [lambda x: layer(x) + 1, lambda x: layer(x) * 2]
    pairs = [(prepared(function), function) for function in functions]
    for _ in range(2):
        for fast, function in pairs * 2:
            check(fast, function, x)
        layer.bias.data.add_(1)
    assert [len(model.set) for model in models] == [1, 1]


def test_parameters_that_numpy_can_write():
    module, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast, early = prepared(module), module.weight.detach().numpy()
    check(fast, module, x)
    late = module.bias.detach().numpy()
    for array in (early, late, late):
        array += 1
        check(fast, module, x)


def test_instances_share_a_graph_but_not_weights(models):
    blocks, x = [randomize(Block(), seed) for seed in range(3)], torch.randn(1, 5, 32)
    fast = prepared(lambda block, x: block(x))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for block in blocks * 2:
            torch.testing.assert_close(fast(block, x), block(x))
    assert [(model.runs, model.set) for model in models] == [(2, [])] * 3


def test_inference_mode(models):
    with torch.inference_mode():
        module, x = randomize(Block()), torch.randn(1, 5, 32)
        fast = prepared(module)
        for _ in range(2):
            check(fast, module, x)
            module.norm.bias.add_(1)
    assert [len(model.set) for model in models] == [1]


def test_gradients_stay_in_pytorch(models, said):
    _say_gradients_stay.cache_clear()
    module = nn.Linear(4, 4)
    fast = compiled(module)
    with torch.enable_grad():
        for x in (torch.randn(2, 4), torch.randn(3, 2, 4)):
            torch.testing.assert_close(
                *(torch.autograd.grad(f(x).sum(), module.weight) for f in (fast, module))
            )
        assert not models
        check(compiled(torch.no_grad()(lambda x: module(x))), torch.no_grad()(lambda x: module(x)), x)
    assert len(models) == 1
    (line,) = said()
    assert "torch.no_grad()" in line


def jagged(values, offsets, **options):
    return torch.nested.nested_tensor_from_jagged(values, offsets, **options)


def each_sequence(function, values, offsets):
    """`function` takes a batch of one sequence from each of `values`."""
    spans = zip(*(itertools.pairwise(each.tolist()) for each in offsets), strict=True)
    return torch.cat(
        [function(*(x[None, a:b] for x, (a, b) in zip(values, span, strict=True)))[0] for span in spans]
    )


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


@some_backends
def test_jagged_attention_with_a_loose_maximum_length(backend, models, said):
    offsets = torch.tensor([0, 3, 5], device=home(backend))
    stored = torch.randn(3, 128, 2, 16, device=home(backend)).half()
    stored[:, 5:] = torch.nan
    values = list(stored[:, :5])
    fast = compiled(attend, options=backend, fullgraph=True)
    loose, exact = (fast(*(jagged(x, offsets, max_seqlen=most) for x in values)) for most in (128, 3))
    references = (each_sequence(attend, x, [offsets] * 3) for x in (values, converted(values, torch.float64)))
    assert_accurate(loose.values(), *references, operator=True)
    assert torch.equal(loose.values(), exact.values())
    assert models and all("attention" in model.graph_text for model in models)
    assert not said()


def test_an_empty_tensor_on_another_device_is_not_worth_a_line(models, said):
    result, empty = compiled(lambda x: (x + 1, torch.zeros(3, 0, device="meta")))(torch.ones(2))
    assert result.tolist() == [2, 2] and empty.shape == (3, 0)
    assert models and not said()


def test_jagged_attention_with_options_and_other_keys():
    def function(q, k, v):
        return attend(q, k, v, is_causal=True, scale=0.7, enable_gqa=True)

    offsets = [torch.tensor([0, 3, 7]), *[torch.tensor([0, 5, 9])] * 2]
    values = torch.randn(7, 4, 8), torch.randn(9, 2, 8), torch.randn(9, 2, 8)
    actual = compiled(function, fullgraph=True)(*map(jagged, values, offsets))
    torch.testing.assert_close(actual.values(), each_sequence(function, values, offsets))


def test_a_block_on_jagged_tensors(models):
    block = randomize(Block())
    fast = compiled(block, fullgraph=True)
    for offsets in map(torch.tensor, ([0, 3, 7], [0, 2, 8])):
        values = torch.randn(offsets[-1], 32)
        torch.testing.assert_close(
            fast(jagged(values, offsets)).values(), each_sequence(block, [values], [offsets])
        )
    assert all("attention" in model.graph_text for model in models)


def test_other_backends_keep_their_jagged_attention():
    graphs, x = [], jagged(torch.randn(5, 2, 8), torch.tensor([0, 3, 5]))

    def other(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compile(attend, backend=other)(x, x, x)
    assert not any("attention" in code for code in graphs), "on the CPU it breaks the graph"


def test_an_int_that_turns_negative():
    fast, x = torch.compile(lambda x, end: x[:end] * 2, backend="ingot"), torch.arange(6.0)
    for end in (2, -2, -3, 4):
        assert torch.equal(fast(x, end), x[:end] * 2)
