"""What a trace does not see by itself: state, .data, strides, the order of keys, sizes of 0."""

import collections
import copy
import dataclasses
import logging
import numbers
import types
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import ingot
from accuracy import Function

# Each cause is handled by itself, so the check is off.
DIRECT = {"target": "cpu", "check": False}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=True)


def compile_function(function, *inputs, axes=None):
    return ingot.compile(Function(function), inputs, dynamic_shapes=axes and {"args": (axes,)}, **DIRECT)


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Stateful(nn.Module):
    """`code` is the body of forward, which starts from y = x * weight."""

    shared = 0

    def __init__(self, code):
        super().__init__()
        self.code, self.weight = code, nn.Parameter(torch.randn(3), requires_grad=False)
        self.step, self.kept, self.first, self.tensor = 0, None, True, torch.zeros(3)
        self.items, self.table, self.names, self.array = [], {"n": 0}, set(), np.zeros(1)
        self.line = collections.deque([None] * 3, 3)
        self.space, self.slotted = types.SimpleNamespace(count=0), Slotted()

    def forward(self, x):
        scope = {"self": self, "x": x, "y": x * self.weight, "n": x.shape[0], "torch": torch}
        exec(self.code, scope)
        return scope["y"]


def state_of(module):
    return repr(vars(module)), type(module).shared


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("self.step += 1; y = y * self.step", "0.step"),
        ("self.step += 1; y = y * 2 if self.step > 1000 else y", "0.step"),
        ("self.step += 1; y = y + self.step // 1000", "0.step"),
        ("y = y if self.kept is None else y + self.kept; self.kept = x[-1:]", "0.kept"),
        ("self.kept = x if self.kept is None else self.kept; y = y - self.kept", "0.kept"),
        ("self.kept = self.kept or n; y = y / self.kept", "0.kept"),
        ("self.kept = None if self.kept else 'set'; y = y * bool(self.kept)", "0.kept"),
        ("y = y * 2 if self.first else y; self.first = False", "0.first"),
        ("y = y + hasattr(self, 'new'); self.new = 1", "0.new"),
        ("self.tensor = self.tensor + 1; y = y + self.tensor", "0.tensor"),
        ("self.tensor += 1; y = y + self.tensor", "0.tensor"),
        ("self.tensor[:1].add_(1); y = y + self.tensor", "0.tensor"),
        ("self.items.append(x); y = y * (len(self.items) < 50)", "0.items"),
        ("self.items.append(x); y = y + self.items[0]", "0.items"),
        ("y = y if self.line[0] is None else self.line[0]; self.line.append(x)", "0.line"),
        ("self.items = [*(self.items or [self.tensor] * 4)[1:], x]; y = y + self.items[0]", "0.items"),
        ("self.table['n'] += 1; y = y * min(self.table['n'], 1 + self.table['n'] // 9)", "0.table"),
        ("y = y * ('a' in self.names); self.names.add('a')", "0.names"),
        ("self.array += 1; y = y * float(self.array[0] > 9)", "0.array"),
        ("self.space.count += 1; y = y * self.space.count", "0.space.count"),
        ("self.slotted.count += 1; y = y * self.slotted.count", "0.slotted.count"),
        ("type(self).shared += 1; y = y * self.shared", "Stateful.shared"),
    ],
)
def test_state_that_a_later_call_reads_is_refused(code, name):
    module = nn.Sequential(Stateful(code))
    before = state_of(module[0])
    with pytest.raises(ingot.CompileError, match=f"forward changes '{name}.*keeps no state"):
        ingot.compile(module, (torch.randn(4, 3),), dynamic_shapes=({0: Dim("n", min=1, max=8)},), **DIRECT)
    assert state_of(module[0]) == before


@pytest.mark.parametrize(
    "code",
    [
        "self.step += 1; self.table['n'] += 2; f'call {self.step:3}'",
        "self.kept = y.detach(); self.new = (x, n)",
        "self.tensor = self.tensor + y.sum(0)",
        "self.items.append(y * 2); y = self.items[-1]",
        "self.items.clear(); self.items.append(y * 2); y = self.items[0]",
        "self.table['y'] = y * 2; y = self.table['y']",
        "y = y + self.table.setdefault(str(x.device), self.weight[torch.tensor([2, 0, 1])])",
        "self.kept = x.new_ones(3).cumsum(0) if self.kept is None else self.kept; y = y + self.kept",
        "if self.step != n: self.step, self.kept = n, torch.arange(n)[:, None]\ny = y + self.kept",
        "if self.step < n: self.step, self.kept = n, torch.arange(n)[:, None]\ny = y + self.kept[:n]",
        "self.tensor = self.tensor.to(x); y = y + self.tensor",
        "self.items = [each.to(x) for each in self.items or self.tensor]; y = y + self.items[0]",
    ],
)
def test_state_that_makes_no_difference_compiles(code):
    module = Stateful(code)
    eager, before = copy.deepcopy(module), state_of(module)
    model = ingot.compile(
        module, (torch.randn(4, 3),), dynamic_shapes=({0: Dim("n", min=1, max=8)},), target="cpu"
    )
    assert state_of(module) == before
    for n in (4, 2, 8):
        x = torch.randn(n, 3)
        assert_same(model(x), eager(x))


def test_state_in_a_closure_is_refused():
    count = 0

    def hook(module, args, y):
        nonlocal count
        count += 1
        return y * count

    module = nn.Linear(3, 3)
    module.register_forward_hook(hook)
    with pytest.raises(ingot.CompileError, match="forward changes 'count'"):
        ingot.compile(module, (torch.randn(3),), **DIRECT)
    assert count == 0


CALLS, POSITIONS = 0, {}


def count_call():
    global CALLS
    CALLS += 1
    return CALLS


def test_state_in_a_global_is_refused_and_a_global_cache_is_left_as_it_was():
    with pytest.raises(ingot.CompileError, match="forward changes 'CALLS'"):
        compile_function(lambda x: x * (count_call() < 1000), torch.ones(2))
    model = compile_function(lambda x: x + POSITIONS.setdefault(2, torch.arange(2)), torch.ones(2))
    assert (model(torch.ones(2)).tolist(), CALLS, POSITIONS) == ([1, 2], 0, {})


def test_an_interrupted_trace_leaves_pytorch_as_it_was():
    with pytest.raises(KeyboardInterrupt):
        ingot.compile(Stateful("raise KeyboardInterrupt"), (torch.ones(2, 3),), **DIRECT)
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_a_memoised_weight_follows_set_weights():
    module, x = Stateful("y = y + self.table.setdefault('w', self.weight.flip(0))"), torch.randn(2, 3)
    model = ingot.compile(module, (x,), target="cpu")
    model.set_weights({"weight": (weight := torch.randn(3))})
    assert_same(model(x), x * weight + weight.flip(0))


def test_an_assignment_to_data_is_refused():
    with pytest.raises(ingot.CompileError, match=r"assigns to a tensor's \.data.*y\.copy_"):
        ingot.compile(Stateful("y.data = x * 3"), (torch.randn(2, 3),), **DIRECT)


@pytest.mark.parametrize(
    "code",
    [
        "y.data.mul_(3)",
        "y.data[0] = 1",
        "y = y + self.weight.data",
        "z = y[0]; torch.add(x, 1, out=y); y = y + z",
        "z = torch.einsum('ab->ba', y); z.add_(1)",
        "torch.atleast_2d(y).add_(1)",
        "torch.broadcast_tensors(x, y)[1].add_(1)",
        "y.contiguous().unsqueeze_(0)",
        "y.type_as(x).add_(1)",
        "torch.nn.functional.dropout1d(y, training=False).add_(1)",
        "with torch.enable_grad(): y[0].add_(1)",
    ],
)
def test_indirect_writes_are_seen(code):
    module, x = Stateful(code), torch.randn(2, 3)
    assert_same(ingot.compile(module, (x,), **DIRECT)(x), module(x))


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "expanded": lambda x: x[:1].expand_as(x),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "code",
    [
        "y = x + 1; z = y.contiguous(); z.mul_(2); y = y + z",
        "y = x + 1; z = y.flatten(2); y.mul_(2); y = z",
        "y = x + 1; y.to(memory_format=torch.channels_last)[0] = 5",
        "y = x * (2 if x.is_contiguous() else 3)",
    ],
)
def test_a_result_that_depends_on_strides_is_right_or_refused(code, layout, tmp_path):
    module, x = Stateful(code), torch.randn(2, 2, 4, 3)
    ingot.compile(module, (LAYOUTS[layout](x),), **DIRECT).save(tmp_path / "m.ingot")
    model = ingot.load(tmp_path / "m.ingot")
    for name, lay_out in LAYOUTS.items():
        if name == layout:
            assert_same(model(lay_out(x)), module(lay_out(x)))
            assert_same(model.run([lay_out(x)])[0], module(lay_out(x)))
        else:
            for call in (model, lambda x: model.run([x]), lambda x: model.run({"x": x})):
                with pytest.raises(ingot.InputError, match="input 'x' has the strides"):
                    call(lay_out(x))


@pytest.mark.parametrize(
    "code",
    [
        "y = y.contiguous().mul_(2)",
        "y = x @ torch.eye(3); y.reshape(-1)[0] = 5",
        "y = (x if x.is_contiguous() else x.contiguous()).view(-1)",
    ],
)
def test_other_models_take_any_strides(code):
    module, x = Stateful(code), torch.randn(2, 2, 4, 3)
    model = ingot.compile(module, (LAYOUTS["transposed"](x),), **DIRECT)
    for lay_out in LAYOUTS.values():
        assert_same(model(lay_out(x)), module(lay_out(x)))


def test_a_view_that_needs_the_examples_strides_compiles():
    x = torch.randn(3, 2).t()
    assert_same(compile_function(lambda a: a.t().view(-1) + 1, x)(x), x.t().flatten() + 1)


def test_a_copy_that_is_a_view_at_size_one_is_guarded():
    module = Stateful("y.t().contiguous().mul_(2)")
    model = ingot.compile(
        module, (torch.ones(4, 3),), dynamic_shapes=({0: Dim("n", min=1, max=8)},), **DIRECT
    )
    assert_same(model(torch.ones(2, 3)), module(torch.ones(2, 3)))
    with pytest.raises(ingot.InputError, match="n is 1"):
        model(torch.ones(1, 3))


FEATURES = {"a": torch.zeros(2), "b": torch.ones(2), "c": torch.full((2,), 2.0)}


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize(
    "function",
    [
        lambda d: torch.cat(list(d.values())),
        lambda d: d[list(d)[1]] + 1,
        lambda d: torch.cat([*{**d}.values()]),
        lambda d: d.copy().popitem()[1] + 1,
    ],
)
def test_keys_that_are_iterated_must_keep_their_order(function, kind):
    model = compile_function(
        lambda items: function(items[0]["inner"]), [{"inner": kind(FEATURES), "other": 1}]
    )
    assert_same(model([{"other": 1, "inner": FEATURES}]), function(FEATURES))
    with pytest.raises(ingot.InputError, match=r"\['inner'\]' come in the order \['b', 'a', 'c'\]"):
        model([{"inner": {key: FEATURES[key] for key in "bac"}, "other": 1}])


@pytest.mark.parametrize(
    "function",
    [
        lambda d: d["a"] - d.get("c") * len(d),
        lambda d: torch.cat([d[key] for key in sorted(d)]),
        lambda d: {key: value + 1 for key, value in d.items()}["b"],
        lambda d: (lambda a, b, c: a - b * c)(**d),
    ],
)
def test_keys_that_are_looked_up_may_come_in_any_order(function):
    assert_same(compile_function(function, FEATURES)(dict(reversed(FEATURES.items()))), function(FEATURES))


def test_collected_keywords_that_are_iterated_must_keep_their_order():
    class Collects(nn.Module):
        def forward(self, a, **others):
            return torch.cat([a, *others.values()])

    model, (a, b, c) = ingot.compile(Collects(), (), FEATURES, **DIRECT), FEATURES.values()
    assert_same(model(b=b, a=a, c=c), torch.cat([a, b, c]))
    with pytest.raises(ingot.InputError, match=r"keyword arguments come in the order \['c', 'b'\]"):
        model(a, c=c, b=b)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mean(0) if len(x) > 0 else x.new_zeros(3),
        lambda x: x.mean(0) if x.shape[0] else x.new_zeros(3),
        lambda x: x.new_zeros(3) if x.numel() == 0 else x.mean(0),
        lambda x: x.new_zeros(3) if 0 in x.shape else x.mean(0),
        lambda x: x.new_zeros(3) if x.size(0) < 1 else x.mean(0),
        lambda x: x.sum(0) / max(x.shape[0], 1),
        lambda x: x.sum(0) + min(1, x.shape[0]),
        lambda x: x.sum(0) / torch.sym_max(1, x.shape[0]),
    ],
)
def test_a_branch_on_a_size_of_zero_is_right_or_refused(function):
    model = compile_function(function, torch.randn(4, 3), axes={0: Dim("b", max=8)})
    for n in (1, 8):
        assert_same(model(x := torch.randn(n, 3)), function(x))
    with pytest.raises(ingot.InputError, match="b is 0"):
        model(torch.ones(0, 3))


@pytest.mark.parametrize(
    "function", [lambda x: x.sum(0), lambda x: x.new_empty(0, 2) if x.numel() == 0 else x[:, 1:] * 2]
)
def test_an_empty_input_is_served_where_no_branch_changes_the_result(function):
    model = compile_function(function, torch.randn(4, 3), axes={0: Dim("b", max=8)})
    assert_same(model(torch.ones(0, 3)), function(torch.ones(0, 3)))


@pytest.mark.parametrize("kind", [int, (float, int), numbers.Integral])
def test_a_dynamic_size_is_an_int(kind):
    function = lambda x: x * (2 if isinstance(x.shape[0], kind) else 3) * len(x)  # noqa: E731
    model = compile_function(function, torch.ones(4), axes={0: Dim("n", max=8)})
    assert model(torch.ones(2)).tolist() == [4, 4]
    assert "isinstance" not in globals()


@pytest.mark.parametrize("examine", [len, lambda text: text == "5", lambda text: text in {"5": 1}])
def test_the_text_of_a_dynamic_size_may_be_printed_but_not_examined(examine):
    axes = {0: Dim("n", max=8)}
    with pytest.raises(ingot.CompileError, match="examines the text of a dynamic size"):
        compile_function(lambda x: x + examine(str(x.shape[0])), torch.ones(4), axes=axes)
    model = compile_function(
        lambda x: print(f"{x.shape[0]} rows", x.shape[0]) or x + 1, torch.ones(4), axes=axes
    )
    assert model(torch.ones(1)) == 2


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("weights.pth", lambda m, path: torch.save(m.state_dict(), path), "a checkpoint"),
        ("m.pt2", lambda m, path: torch.save(m, path), "a checkpoint"),
        ("model.safetensors", lambda m, path: path.write_bytes(b"\2\0\0\0\0\0\0\0{}"), "a checkpoint"),
        ("notes.txt", lambda m, path: path.write_text("text"), "not a program"),
    ],
)
def test_a_file_that_is_no_program_gets_one_line(name, write, message, tmp_path, capfd):
    write(nn.Linear(2, 2), tmp_path / name)
    with pytest.raises(
        ingot.FileError, match=rf"^[^\n]*{name}': it is {message}[^\n]*torch\.export\.save[^\n]*$"
    ):
        ingot.compile(tmp_path / name, target="cpu")
    assert capfd.readouterr() == ("", "")


def test_a_suffix_in_capitals_loads_without_a_warning(tmp_path):
    x = torch.randn(3)
    torch.export.save(torch.export.export(nn.ReLU(), (x,)), tmp_path / "p.pt2")
    with mock.patch.object(logging.Logger, "warning") as warning:
        model = ingot.compile((tmp_path / "p.pt2").rename(tmp_path / "P.PT2"), target="cpu")
    warning.assert_not_called()
    assert_same(model(x), x.relu())
