"""`compile_model`: builds Ingot's graph from the steps that the outputs depend on."""

import collections
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._compile import compile_with
from .._core import graph as core
from .._runtime.tensors import lend
from ._constants import METADATA, Constant
from ._dims import SYMBOL, static
from ._dtypes import normalize_dtype
from ._errors import Refused, refuse_options
from ._model import Model
from ._target import Target
from ._tensor import Builder, IntVarTensor, Step, Tensor, tensors_in

_numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


def _in_order(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Operands come before results, and the deepest first. That is how AITemplate numbers inputs."""
    done: dict[Tensor, None] = {}
    pending = list(reversed(outputs))
    while pending:
        waiting = [x for x in pending[-1]._sources if x not in done]
        if waiting:
            pending += sorted(waiting, key=lambda x: -x._attrs["depth"])[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def _steps_of(outputs: Sequence[Tensor]) -> tuple[list[Step], list[Tensor]]:
    """The steps in an order in which they can run, and the leaves that they read."""
    steps: set[Step] = set()
    read: dict[Tensor, None] = {}
    pending = list(outputs)
    while pending:
        x = pending.pop()
        if x._step is None:
            read[x] = None
        elif x._step[0] not in steps:
            steps.add(x._step[0])
            pending += tensors_in(list(x._step[0].arguments.values()))
    return sorted(steps, key=lambda step: step.serial), list(read)


def _named(tensors: Sequence[Tensor], prefix: str) -> list[str]:
    """A name stays on its tensor, which may be in later models too. So none is given out twice."""
    taken = {x._attrs["name"] for x in tensors}
    fresh = (name for i in _numbers[prefix] if (name := f"{prefix}_{i}") not in taken)
    for x in tensors:
        x._attrs["name"] = x._attrs["name"] or next(fresh)
    return [x._attrs["name"] for x in tensors]


def _name_all(tensors: Sequence[Tensor], prefix: str) -> list[str]:
    names = _named(tensors, prefix)
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise Refused(f"several {prefix}s are named '{repeated[0]}'; give each a name of its own")
    return names


class _Translation:
    def __init__(self, outputs: Sequence[Tensor], values: Mapping[str, Any]) -> None:
        steps, read = _steps_of(outputs)
        tensors = _in_order(outputs)
        self._check_outputs(outputs, tensors)
        leaves = [x for x in dict.fromkeys(tensors + read) if not x._step and not isinstance(x, IntVarTensor)]
        inputs = [x for x in leaves if x._attrs["is_input"]]
        self.builder = Builder([dim for x in inputs for dim in x.shape()], self.value_of)
        self.graph = self.builder.graph
        self.leaves: dict[Tensor, core.Value] = {}
        self.results: dict[Step, list[core.Value]] = {}
        for x, name in zip(inputs, _name_all(inputs, "input"), strict=True):
            if name in values:
                raise Refused(f"'{name}' is an input, but `constants` gives it a value")
            self.leaves[x] = self.graph.input(
                name, normalize_dtype(x.dtype()), self.builder.argument(x.shape())
            )
        self.constants: dict[str, Constant] = {}
        self._add_constants([x for x in leaves if x not in self.leaves], set(read), _folded(tensors), values)
        for step in steps:
            self._add_step(step)
        for x, name in zip(outputs, _name_all(outputs, "output"), strict=True):
            self.graph.output(name, self.value_of(x))

    @staticmethod
    def _check_outputs(outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        for x in outputs:
            if isinstance(x, IntVarTensor) or x.is_a_const_num():
                raise Refused(f"{x} is a number, which cannot be an output")
            if not x._attrs["is_output"]:
                raise Refused(f"{x} was passed to compile_model, but its _attrs['is_output'] is not set")
        for x in tensors:
            x._refuse_edits()
            if x._attrs["is_output"] and x not in outputs:
                raise Refused(f"{x} is marked as an output, but was not passed to compile_model")

    def _add_constants(
        self, tensors: list[Tensor], read: set[Tensor], folded: set[Tensor], values: Mapping[str, Any]
    ) -> None:
        weights: dict[str, core.Value] = {}
        _named(tensors, "constant")
        bound: dict[str, Any] = {}
        for x in tensors:
            name, data = x._attrs["name"], x._attrs["data"]
            if data and bound.setdefault(name, data.tensor) is not data.tensor:
                raise Refused(f"two constants are named '{name}', but have data of their own; rename one")
        # Tensors of one name are one constant, so those that are read come first.
        for x in sorted(tensors, key=lambda x: x not in read):
            name = x._attrs["name"]
            shape = [static(dim, f"a size of the constant '{name}'") for dim in x.shape()]
            dtype = normalize_dtype(x.dtype())
            if name not in self.constants:
                value = values.get(name, bound.get(name))
                facts = (value is not None, x in read, x in folded, x._attrs.get("assumed"))
                constant = self.constants[name] = Constant(name, dtype, shape, *facts)
                value = None if value is None else lend(constant.checked(value), 0)
                if x in read:
                    weights[name] = core.add_weight(self.graph, [name], dtype, shape, True, value)
            if x in read:
                if (weights[name].dtype, list(weights[name].shape)) != (dtype, shape):
                    raise Refused(f"two constants are named '{name}', but differ in type or shape")
                self.leaves[x] = weights[name]

    def value_of(self, x: Tensor) -> core.Value:
        return self.results[x._step[0]][x._step[1]] if x._step else self.leaves[x]

    def _add_step(self, step: Step) -> None:
        builder = self.builder
        if step.name == "conform":
            x = self.value_of(step.arguments["x"])
            pairs = zip(step.shapes[0], x.shape, strict=True)
            shape = [builder.size(dim) if builder.knows(dim) else size for dim, size in pairs]
            results = [core.conform(self.graph, x, shape, step.layer)]
        else:
            results = result if isinstance(result := builder.run(step), list) else [result]
        self.results[step] = results
        # A dimension that no input has takes its size from the first result that has it.
        for dims, value in zip(step.shapes, results, strict=True):
            for dim, size in zip(dims, value.shape, strict=True):
                if SYMBOL.fullmatch(repr(dim)):
                    builder.symbols.setdefault(repr(dim), size)


def _folded(tensors: Sequence[Tensor]) -> set[Tensor]:
    """The operands of the operators that depend on no input."""
    varying: set[Tensor] = set()
    for x in tensors:
        if x._attrs["is_input"] or any(source in varying for source in x._sources):
            varying.add(x)
    return {source for x in tensors if x not in varying for source in x._sources}


def compile_model(
    tensor: Tensor | Sequence[Tensor],
    target: Target,
    workdir: str | os.PathLike[str],
    test_name: str,
    profile_devs: Any = None,
    dynamic_profiling_strategy: Any = None,
    dll_name: str = "test.so",
    num_runtimes: int = 1,
    profile_dir: Any = None,
    constants: Mapping[str, Any] | None = None,
    allocator_kind: Any = None,
    debug_settings: Any = None,
    do_optimize_graph: bool = True,
    profile_timeout: Any = None,
) -> Model:
    """Compiles the graph behind the outputs, and saves it as `workdir/test_name/dll_name`, a .ingot file.

    The options on profiling and optimising change nothing: Ingot tunes in its own way, and has its own cache.
    """
    refuse_options("compile_model", allocator_kind=allocator_kind, debug_settings=debug_settings)
    if not isinstance(target, Target):
        raise Refused(f"compile_model: the target is {target!r}; give the result of detect_target()")
    translation = _Translation([tensor] if isinstance(tensor, Tensor) else list(tensor), constants or {})
    notes = {METADATA: json.dumps([dataclasses.asdict(each) for each in translation.constants.values()])}
    model = compile_with(translation.graph, target=target.asked, device=target.device or None, notes=notes)
    folder = os.path.join(workdir, test_name.replace(",", "_"))
    os.makedirs(folder, exist_ok=True)
    model.save(path := os.path.join(folder, dll_name))
    return Model(path, num_runtimes, _compiled=model)
