"""The default check refuses a module that differs from its trace or its compiled model, and no other."""

import collections
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ingot
from accuracy import Function, randomize
from ingot._torch import check, transcribe

CPU = {"target": "cpu"}
steps = itertools.count()


def around(function):
    block = nn.Sequential(collections.OrderedDict(inner=Function(function), act=nn.Tanh()))
    return nn.Sequential(collections.OrderedDict(first=nn.Linear(8, 8), block=block, last=nn.Linear(8, 8)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if torch.compiler.is_compiling() else x,
        lambda x: x if torch.compiler.is_compiling() else x * 1.01,
        lambda x: x + next(steps) % 5,
        lambda x: x * random.random(),
        lambda x: x * (1 if np.random.rand() < 0.5 else -1),
        lambda x: x.flip(0) if type(x) is torch.Tensor else x,
    ],
)
@pytest.mark.parametrize("options", [CPU, CPU | {"precision": "bf16"}], ids=["fp32", "bf16"])
def test_a_module_that_differs_from_its_trace_is_refused(function, options):
    random.seed(0), np.random.seed(0)
    module, x = around(function), torch.randn(4, 8)
    with pytest.raises(ingot.CompileError, match=r"first layer that differs is 'block.inner'.*check=False"):
        ingot.compile(module, (x,), **options)
    assert ingot.compile(module, (x,), check=False, **options)(x).shape == (4, 8)


def test_a_difference_between_layers_names_the_enclosing_one():
    class Outer(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x) + torch.compiler.is_compiling()).argmax(1)

    module = nn.Sequential(nn.Tanh(), Outer(nn.Linear(8, 8), nn.Linear(8, 8)))
    with pytest.raises(ingot.CompileError, match=r"differs is '1' \(Outer\)"):
        ingot.compile(module, (torch.randn(1, 8).expand(64, 8) * torch.randn(64, 1),), **CPU)


def test_an_example_of_size_one_is_checked():
    module = around(lambda x: x + torch.compiler.is_compiling())
    with pytest.raises(ingot.CompileError, match="does not compute what was traced"):
        ingot.compile(module, (torch.randn(1, 8),), dynamic_shapes=({0: Dim("n", max=4)},), **CPU)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_wrong_import_is_refused(device, monkeypatch):
    add = transcribe.core.add_aten
    wrong = lambda graph, name, *rest: add(graph, name.replace("aten.sin.", "aten.cos."), *rest)  # noqa: E731
    monkeypatch.setattr(transcribe.core, "add_aten", wrong)
    with pytest.raises(ingot.CompileError, match=r"compiled model does not.*'block.inner' \(aten.sin\)"):
        ingot.compile(around(torch.sin).to(device), (torch.randn(4, 8, device=device),), device=device)


def test_examples_that_overflow_a_converted_layer_are_refused():
    module, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), torch.ones(4, 8)
    nn.init.constant_(module[0].weight, 100)
    with pytest.raises(ingot.CompileError, match=r"on the example inputs, .*does not fit float16"):
        ingot.compile(module, (x * 1000,), precision="fp16", **CPU)
    # As memory that nothing has written may hold.
    model = ingot.compile(module, (x * 1e30,), precision="fp16", **CPU)
    torch.testing.assert_close(model(x), module(x), rtol=1e-2, atol=1)


def cancelling(x):
    return (x * 1000 + 1) / 3 * 3 - x * 1000


RIGHT = {
    "cancellation": (lambda x: (x + 3000) - 3000, lambda: torch.randn(64) * 1e-3),
    "division by noise": (lambda x: 1 / (cancelling(x) - 1), lambda: torch.randn(64)),
    "tail of gelu": (F.gelu, lambda: torch.tensor([-4.5])),
    "chaos": (lambda x: (x.exp() * 1e6).sin(), lambda: torch.randn(64)),
    "norm of a constant": (lambda x: F.layer_norm(x.sin() * 1e4, [8], eps=1e-12), lambda: torch.ones(3, 8)),
    "ties": (
        lambda x: (x.topk(5), x.argmax(), x.sort(), x.long().topk(7)),
        lambda: torch.arange(99) % 3 * 1.0,
    ),
    "threshold": (lambda x: (x / 3 * 3 == x, (x * 0.1 * 10).floor()), lambda: torch.arange(999.0)),
    "overflow": (lambda x: 1 / (x * x) * 6e4, lambda: torch.full((4,), 300.0).half()),
    "underflow": (lambda x: (x @ x.T) * 1e8, lambda: torch.randn(4, 8) * 1e-5),
    "empty": (lambda x: (torch.empty(999), x.new_empty(999, dtype=torch.int64)), lambda: torch.ones(1)),
    "repeated writes": (lambda x: x.scatter(0, x.long() * 0, x), lambda: torch.randn(99)),
    "counted": (lambda x: x[x.sin() > 0], lambda: torch.arange(99) * torch.pi),
    "index out of range": (lambda x: x[x.long() + 9], lambda: torch.ones(3)),
    "NaN": (lambda x: x.softmax(0).sum(), lambda: torch.tensor([1, torch.nan, torch.inf])),
}


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_model_is_not_refused(name, precision):
    function, example = RIGHT[name]
    assert ingot.compile(Function(function), (example(),), precision=precision, **CPU).outputs


def test_the_fast_path_of_an_encoder_is_no_difference():
    module = randomize(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1))
    x, mask = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [2]])
    model = ingot.compile(module, (x,), {"src_key_padding_mask": mask}, **CPU)
    torch.testing.assert_close(model(x, src_key_padding_mask=mask), module(x, src_key_padding_mask=mask))


def test_examples_that_the_model_does_not_serve_are_not_compared():
    module, axes = (
        Function(lambda x: x * 2 if len(x.shape) and x.shape[0] == 1 else x * 3),
        {0: Dim("n", max=9)},
    )
    model = ingot.compile(module, (torch.ones(1),), dynamic_shapes={"args": (axes,)}, **CPU)
    assert model(torch.ones(2)).tolist() == [3, 3]
    model = ingot.compile(
        module, (torch.ones(8),), dynamic_shapes={"args": (axes,)}, dims={"n": (2, 4)}, **CPU
    )
    assert model(torch.ones(2)).tolist() == [3, 3]


def test_the_check_changes_nothing():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            self.seen.append(random.random() + np.random.rand())
            return super().forward(x)

    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:][1]

    module, x = Counting(8, 8), torch.randn(4, 8)
    module.calls, module.seen = 0, (seen := [])
    before = generators(), dict(vars(module)), x.tolist()
    ingot.compile(module, (x,), **CPU)
    assert (generators(), vars(module), x.tolist()) == before
    assert module.seen is seen and not seen


def test_a_slow_module_is_stopped_and_put_back(monkeypatch):
    class Endless(nn.Module):
        def forward(self, x):
            self.entered = True
            while not torch.compiler.is_compiling():
                x = x + 0
            return x + 1

    monkeypatch.setattr(check, "_LEAST_SECONDS", 0.1)
    with pytest.warns(UserWarning, match="too slow on the CPU to be checked"):
        model = ingot.compile(module := Endless(), (torch.ones(1),), **CPU)
    assert model(torch.ones(1)) == 2 and not hasattr(module, "entered")


@pytest.mark.gpu
def test_dummy_indices_leave_the_gpu_usable():
    module = nn.Embedding(10, 8).cuda()
    model = ingot.compile(module, (torch.full((4,), 99, device="cuda"),))
    ids = torch.arange(4, device="cuda")
    assert torch.equal(model(ids), module(ids))


@pytest.mark.gpu
def test_a_module_on_the_gpu_is_checked_and_left_as_it_was():
    layers = nn.Conv2d(8, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Flatten(2), nn.Linear(36, 64)
    module, x = randomize(nn.Sequential(*layers)).cuda().half(), torch.randn(2, 8, 8, 8, device="cuda").half()
    state = torch.cuda.get_rng_state()
    model = ingot.compile(module, (x,))
    assert torch.equal(torch.cuda.get_rng_state(), state) and torch.backends.cudnn.enabled
    torch.testing.assert_close(model(x), module(x), atol=1e-2, rtol=1e-2)
    module.append(Function(lambda y: y + torch.compiler.is_compiling()))
    with pytest.raises(ingot.CompileError, match="first layer that differs is '5'"):
        ingot.compile(module, (x,))
