"""Records the Python state that a module can reach, to see what a call changes and to put it back."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .nodes import SYMBOLIC

MISSING = object()
Parts = list[tuple[str, Any]]  # what an object holds, by path

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_SCALARS = (*_PLAIN, np.generic, torch.dtype, torch.device, types.MethodType)
_REGISTRIES = ("_modules", "_buffers", "_parameters")  # their entries are attributes of the module
_SEQUENCES = (list, collections.deque)
# Their objects, such as loggers and queues, are shared with the rest of the process.
_FOREIGN = {*sys.stdlib_module_names, "torch", "numpy", "ingot"}
# PyTorch's recurrent layers list their parameters again whenever tracing swaps them.
_DERIVED = ("_flat_weights", "_flat_weight_refs")
# A module may refer to its trainer, and that to a whole data set.
_MOST_OBJECTS_DEEP, _MOST_ITEMS_FOLLOWED, _MOST_ARRAY_BYTES = 2, 4096, 1 << 24
_GLOBAL_DATA = (*_PLAIN, dict, list, set, collections.deque, types.SimpleNamespace, torch.Tensor, np.ndarray)


@dataclasses.dataclass(frozen=True, eq=False)
class _Attributes:
    """Of a class or an object with slots, which have no dict to write to."""

    owner: Any

    def read(self) -> dict[Any, Any]:
        if isinstance(self.owner, type):
            return {name: value for name, value in vars(self.owner).items() if not name.startswith("__")}
        fields = (item for kind in type(self.owner).__mro__ for item in vars(kind).items())
        names = (name for name, field in fields if isinstance(field, types.MemberDescriptorType))
        return {name: getattr(self.owner, name) for name in names if hasattr(self.owner, name)}

    def write(self, contents: dict[Any, Any]) -> None:
        now = self.read()
        for name in now.keys() - contents.keys():
            delattr(self.owner, name)
        for name, value in contents.items():
            if now.get(name, MISSING) is not value:
                setattr(self.owner, name, value)


@dataclasses.dataclass(frozen=True, eq=False)
class _Global:
    namespace: dict[str, Any]
    name: str

    def read(self) -> dict[Any, Any]:
        return {...: self.namespace.get(self.name)}

    def write(self, contents: dict[Any, Any]) -> None:
        self.namespace[self.name] = contents[...]


def _plain_class(mapping: dict[Any, Any]) -> Any:
    """A subclass may load its items lazily, or forbid writes."""
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def _read(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(_plain_class(holder).items(holder))
    if isinstance(holder, _SEQUENCES):
        return dict(enumerate(holder))
    if isinstance(holder, set):
        return dict.fromkeys(holder)
    if isinstance(holder, np.ndarray):
        return {...: holder.tobytes()}
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):  # the variable is unbound
            return {...: holder.cell_contents}
        return {}
    return holder.read()  # type: ignore[no-any-return]


def _write(holder: Any, contents: dict[Any, Any]) -> None:
    if isinstance(holder, dict):
        _plain_class(holder).clear(holder)
        for key, value in contents.items():
            _plain_class(holder).__setitem__(holder, key, value)
    elif isinstance(holder, set):
        holder.clear()
        holder.update(contents)
    elif isinstance(holder, _SEQUENCES):
        holder.clear()
        holder.extend(contents.values())
    elif isinstance(holder, np.ndarray):
        if holder.tobytes() != contents[...]:
            holder[...] = np.frombuffer(contents[...], holder.dtype).reshape(holder.shape)
    elif isinstance(holder, types.CellType):
        holder.cell_contents = contents.get(...)
    else:
        holder.write(contents)


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(_same, a, b))
    if type(a) is dict:
        return _same(list(a.items()), list(b.items()))
    if isinstance(a, SYMBOLIC):  # comparing them would be a branch
        return bool(a.node.expr == b.node.expr)
    return isinstance(a, _SCALARS) and bool(a == b)


def _is_foreign(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _FOREIGN


@dataclasses.dataclass(frozen=True)
class Place:
    """A container, or the attributes of an object, and what it held."""

    path: str
    holder: Any
    contents: dict[Any, Any]
    by_attribute: bool

    def path_of(self, key: Any) -> str:
        if key is ...:
            return self.path
        return f"{self.path}.{key}".lstrip(".") if self.by_attribute else f"{self.path}[{key!r}]"

    def changed_keys(self) -> list[Any]:
        before, now = self.contents, _read(self.holder)
        keys = [key for key in {**before, **now} if key not in _DERIVED]
        return [key for key in keys if not _same(before.get(key, MISSING), now.get(key, MISSING))]

    def get(self, key: Any) -> Any:
        return _read(self.holder).get(key, MISSING)

    def set(self, key: Any, value: Any) -> None:
        _write(self.holder, {**_read(self.holder), key: value})


class Snapshot:
    """Follows attributes, containers, closures and the globals that functions name. It copies no tensor."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.places: list[Place] = []
        self.namespaces: dict[int, dict[str, Any]] = {}  # the globals of the model's own functions
        self._globals: dict[tuple[int, str], _Global] = {}
        pending, seen = collections.deque[tuple[str, Any, int]]([("", module, 0)]), {}
        while pending:  # breadth first, so that everything has its shortest path
            path, value, depth = pending.popleft()
            if id(value) not in seen and type(value) not in _PLAIN:
                seen[id(value)] = value
                is_object = not isinstance(value, torch.nn.Module) and not _is_foreign(type(value).__module__)
                depth = 0 if isinstance(value, torch.nn.Module) else depth + is_object
                if depth <= _MOST_OBJECTS_DEEP:
                    pending.extend((name, part, depth) for name, part in self._visit(path, value))

    def _hold(self, path: str, holder: Any, by_attribute: bool = False) -> Parts:
        self.places.append(place := Place(path, holder, _read(holder), by_attribute))
        items = place.contents.items() if len(place.contents) <= _MOST_ITEMS_FOLLOWED else ()
        return [(place.path_of(key), x) for key, x in items if type(x) not in _PLAIN and key not in _DERIVED]

    def _visit_module(self, path: str, module: torch.nn.Module) -> Parts:
        registries = [vars(module).get(name, {}) for name in _REGISTRIES]
        parts = [*self._hold(path, vars(module), True), (path, type(module))]
        parts = [part for part in parts if all(part[1] is not each for each in registries)]
        return parts + [part for each in registries for part in self._hold(path, each, True)]

    def _visit_function(self, function: types.FunctionType) -> Parts:
        namespace, parts = function.__globals__, [("", getattr(function, "__wrapped__", None))]
        if _is_foreign(namespace.get("__name__")):
            return parts
        self.namespaces[id(namespace)] = namespace
        for name in function.__code__.co_names:
            value = namespace.get(name, MISSING)
            if type(value) in _GLOBAL_DATA:
                parts.append(
                    (name, self._globals.setdefault((id(namespace), name), _Global(namespace, name)))
                )
            elif isinstance(value, types.FunctionType) and value.__globals__ is namespace:
                parts.append((name, value))
        return [*parts, *zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)]

    def _visit(self, path: str, value: Any) -> Parts:
        if isinstance(value, (dict, set, *_SEQUENCES, types.CellType, _Global)):
            return self._hold(path, value)
        if isinstance(value, np.ndarray):
            is_plain = value.flags.writeable and not value.dtype.hasobject
            return self._hold(path, value) if is_plain and value.nbytes <= _MOST_ARRAY_BYTES else []
        if isinstance(value, tuple):
            return [(f"{path}[{i}]", item) for i, item in enumerate(value[:_MOST_ITEMS_FOLLOWED])]
        if isinstance(value, types.MethodType):
            return [(path, value.__self__), (path, value.__func__)]
        if isinstance(value, functools.partial):
            return [(path, each) for each in (value.func, *value.args, *value.keywords.values())]
        if isinstance(value, types.FunctionType):
            return self._visit_function(value)
        if isinstance(value, type):
            if not issubclass(value, torch.nn.Module) or _is_foreign(value.__module__):
                return []
            return self._hold(value.__name__, _Attributes(value), True) + [(path, x) for x in value.__bases__]
        if isinstance(value, torch.nn.Module):
            return self._visit_module(path, value)
        is_shared = isinstance(value, (torch.Tensor, types.ModuleType)) or _is_foreign(type(value).__module__)
        if is_shared and not isinstance(value, (types.SimpleNamespace, argparse.Namespace)):
            return []
        return self._hold(path, vars(value) if hasattr(value, "__dict__") else _Attributes(value), True)

    def path_of(self, value: Any) -> str | None:
        held = (
            (place, key) for place in self.places for key, item in place.contents.items() if item is value
        )
        return next((place.path_of(key) for place, key in held), None)

    def changes(self) -> list[tuple[Place, Any]]:
        """The keys that have been set, added or removed since."""
        return [(place, key) for place in self.places for key in place.changed_keys()]

    def restore(self) -> None:
        for place in self.places:
            before, now = place.contents, _read(place.holder)
            if before.keys() != now.keys() or any(now[key] is not value for key, value in before.items()):
                _write(place.holder, place.contents)


def python_generators() -> tuple[Any, Any]:
    """The states of Python's and NumPy's random numbers, in a form that compares."""
    state: Any = np.random.get_state()
    name, words, *rest = state
    return random.getstate(), (name, words.tolist(), *rest)


@contextlib.contextmanager
def preserved(module: torch.nn.Module) -> Iterator[Snapshot]:
    """Undoes what calls inside do to the module, and to the random numbers of the CPU."""
    snapshot, generators, state = Snapshot(module), python_generators(), torch.get_rng_state()
    try:
        yield snapshot
    finally:
        torch.set_rng_state(state)
        snapshot.restore()
        random.setstate(generators[0])
        np.random.set_state(generators[1])
