"""Maps a module's own arguments and results to and from a model's flat tensors.

A structure is stored as a JSON tree, whose nodes are:

    {"port": 0}                                         a tensor
    {"port": 0, "offsets": 1, "axis": 1}                a jagged nested tensor; its offsets are an input
    {"constant": "'mean'"}                              any other leaf, by its repr
    {"items": [...], "keys": [...], "class": "m:C"}     a container; a sequence has no keys

A mapping has "ordered": true if the order of its keys makes a difference to the model.
"""

import ast
import collections
import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .errors import CompileError, FileError, InputError
from .strides import Order, has_order, strides_for
from .tensors import is_nested, is_torch, jagged_axis, nested_like, same_sequences, values_of

Tree = dict[str, Any]

_KEY = "python.signature"


@dataclasses.dataclass(frozen=True)
class Port:
    """Stands for a tensor in a structure that is to be described."""

    index: int


class Record(dict[str, Any]):
    """Stands in for a class whose module is not imported. Has its fields by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def describe(value: Any, path: str, names: dict[int, str]) -> Tree:
    """The tree of a structure that has a Port for each tensor. Enters each port's path in `names`."""
    if isinstance(value, Port):
        names[value.index] = path
        return {"port": value.index}
    kind = type(value)
    tree: Tree = {"class": f"{kind.__module__}:{kind.__qualname__}"}
    if isinstance(value, Mapping):
        fields = dict(value)
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(kind, "__match_args__"):  # named tuples, PyTorch's included
        fields = dict(zip(kind.__match_args__, value, strict=True))
        tree["tuple"] = True
    elif isinstance(value, (list, tuple)):
        items = [describe(item, f"{path or 'output'}_{i}", names) for i, item in enumerate(value)]
        return {"items": items, "tuple": isinstance(value, tuple)}
    elif value is None or isinstance(value, (bool, int, float, str)) or kind.__module__ == "torch":
        return {"constant": repr(value)}
    else:
        raise CompileError(
            f"'{path or 'output'}' is a {kind.__name__}; use tensors, in tuples, lists, dicts or dataclasses"
            + (" (pass use_cache=False)" if "Cache" in kind.__name__ else "")
        )
    if not all(isinstance(key, (str, int)) for key in fields):
        raise CompileError(f"'{path or 'output'}' has the keys {list(fields)}; use strings or integers")
    items = [describe(item, f"{path}.{key}" if path else str(key), names) for key, item in fields.items()]
    return {**tree, "keys": list(fields), "items": items}


def mark_jagged(trees: Iterable[Tree], port: int, offsets: int, axis: int) -> None:
    for tree in trees:
        if tree.get("port") == port:
            tree.update(offsets=offsets, axis=axis)
        mark_jagged(tree.get("items", ()), port, offsets, axis)


def mark_ordered(trees: Iterable[Tree], ordered: Container[tuple[Any, ...]]) -> None:
    for tree in trees:
        if "keys" in tree and "tuple" not in tree and tuple(tree["keys"]) in ordered:
            tree["ordered"] = True
        mark_ordered(tree.get("items", ()), ordered)


def to_metadata(
    positional: Sequence[str],
    arguments: Mapping[str, Tree],
    defaults: Mapping[str, str],
    result: Tree,
    ordered_keywords: Sequence[str] = (),
    memory_orders: Sequence[tuple[int, Order]] = (),
) -> dict[str, str]:
    """`positional` names the parameters that may come by position; `defaults` holds reprs.

    A call must keep to the order of `ordered_keywords`, and to `memory_orders`, which are by port.
    """
    signature = {
        "positional": positional,
        "arguments": arguments,
        "defaults": defaults,
        "result": result,
        "ordered_keywords": ordered_keywords,
        "memory_orders": memory_orders,
    }
    return {_KEY: json.dumps(signature)}


@functools.cache
def _constant(text: str) -> Any:
    if text in ("inf", "-inf", "nan"):
        return float(text)
    return getattr(sys.modules["torch"], text[6:]) if text.startswith("torch.") else ast.literal_eval(text)


@functools.cache
def _named_tuple(name: str, keys: tuple[str, ...]) -> Callable[..., Any]:
    return collections.namedtuple(name.replace(":", ".").rpartition(".")[2], keys, rename=True)


def _imported_class(name: str) -> Any:
    """Nothing is imported for it: a file must run where the library that it came from is absent."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


# By class and fields, for mappings whose constructor was seen only to store those: all their attributes.
_stored_attributes: dict[tuple[Any, ...], dict[str, None]] = {}


def _instance(kind: Any, fields: dict[str, Any]) -> Any:
    """Transformers' outputs take longer to construct than a model takes to launch, so that is done once."""
    attributes = _stored_attributes.get((kind, *fields))
    if attributes is not None:
        made = collections.OrderedDict.__new__(kind)
        vars(made).update(attributes, **fields)
        for key, value in fields.items():
            collections.OrderedDict.__setitem__(made, key, value)
        return made
    made = kind(**fields)
    if isinstance(made, collections.OrderedDict) and list(made) == list(fields):
        stored = [*made.items(), *vars(made).items()]
        if fields.keys() <= vars(made).keys() and all(value is fields.get(key) for key, value in stored):
            _stored_attributes[(kind, *fields)] = dict.fromkeys(vars(made))
    return made


def _rebuild(tree: Tree, tensors: Sequence[Any], nested: Any) -> Any:
    if "offsets" in tree:
        return nested_like(nested, tensors[tree["port"]], tree["axis"])
    if "port" in tree:
        return tensors[tree["port"]]
    if "constant" in tree:
        return _constant(tree["constant"])
    items = [_rebuild(item, tensors, nested) for item in tree["items"]]
    if "keys" not in tree:
        return tuple(items) if tree["tuple"] else items
    kind = _imported_class(tree["class"])
    if tree.get("tuple"):
        if kind is None or not issubclass(kind, tuple):
            return _named_tuple(tree["class"], tuple(tree["keys"]))(*items)
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    fields = dict(zip(tree["keys"], items, strict=True))
    if kind in (dict, collections.OrderedDict):
        return kind(fields)
    return _instance(kind, fields) if hasattr(kind, "__dataclass_fields__") else Record(fields)


def _check_constant(path: str, value: Any, compiled: str) -> None:
    if repr(value) != compiled:
        shown = f"a {type(value).__name__}" if hasattr(value, "shape") else repr(value)
        raise InputError(f"argument '{path}' is {shown}, but the model was compiled for {compiled}")


def _check_order(what: str, given: list[Any], compiled: Sequence[Any]) -> None:
    if given != compiled:
        raise InputError(
            f"{what} come in the order {given}, but the model goes through them one by one, and was compiled "
            f"for {compiled}; pass them in that order"
        )


def _collect_nested(tree: Tree, value: Any, path: str, tensors: list[Any]) -> None:
    """Leaves the nested tensor itself in the place of its offsets."""
    if not is_nested(value) or jagged_axis(path, value) != tree["axis"]:
        raise InputError(
            f"argument '{path}' must be a nested tensor that is jagged on axis {tree['axis']}, as it was "
            "when the model was compiled; Model.run takes values and offsets"
        )
    if (other := tensors[tree["offsets"]]) is not None and not same_sequences(other, value):
        raise InputError(f"argument '{path}' has other offsets than the nested tensor before it")
    tensors[tree["port"]], tensors[tree["offsets"]] = values_of(path, value), value


def _collect(tree: Tree, value: Any, path: str, tensors: list[Any]) -> None:
    if "offsets" in tree:
        _collect_nested(tree, value, path, tensors)
        return
    if "port" in tree:
        tensors[tree["port"]] = value
        return
    if "constant" in tree:
        _check_constant(path, value, tree["constant"])
        return
    keys = tree.get("keys", range(len(tree["items"])))
    if "tuple" in tree and isinstance(value, (list, tuple)) and len(value) == len(keys):
        items = list(value)
    elif "tuple" not in tree and isinstance(value, Mapping) and set(value) == set(keys):
        if "ordered" in tree:
            _check_order(f"the keys of argument '{path}'", list(value), keys)
        items = [value[key] for key in keys]
    elif dataclasses.is_dataclass(value) and all(hasattr(value, str(key)) for key in keys):
        items = [getattr(value, key) for key in keys]
    else:
        expected = f"a sequence of {len(keys)}" if "tuple" in tree else f"a mapping with the keys {keys}"
        raise InputError(f"argument '{path}' must be {expected}, as it was when the model was compiled")
    for key, child, item in zip(keys, tree["items"], items, strict=True):
        if len(child) == 1 and "port" in child:  # a ranking model has dozens, and paths are slow to spell
            tensors[child["port"]] = item
        else:
            _collect(child, item, f"{path}[{key!r}]", tensors)


def _has(key: str, tree: Tree) -> bool:
    return key in tree or any(_has(key, item) for item in tree.get("items", ()))


class Signature:
    """How a model is called. Without metadata: inputs by position or name, and one tensor or a tuple back."""

    def __init__(
        self, metadata: Mapping[str, str], input_names: Sequence[str], output_names: Sequence[str]
    ) -> None:
        self._count = len(input_names)
        outputs = [{"port": i} for i in range(len(output_names))]
        self._positional: Sequence[str] = input_names
        self._arguments: dict[str, Tree] = {name: {"port": i} for i, name in enumerate(input_names)}
        self._defaults: dict[str, str] = {}
        self._result: Tree = outputs[0] if len(outputs) == 1 else {"items": outputs, "tuple": True}
        self._ordered_keywords: list[str] = []
        self._memory_orders: list[tuple[int, Order]] = []
        self._input_names = input_names
        if _KEY in metadata:
            try:
                stored = json.loads(metadata[_KEY])
                self._positional, self._arguments = stored["positional"], stored["arguments"]
                self._defaults, self._result = stored["defaults"], stored["result"]
                self._ordered_keywords = stored.get("ordered_keywords", [])
                self._memory_orders = stored.get("memory_orders", [])
            except (ValueError, KeyError, TypeError) as error:
                raise FileError(f"the model's Python signature is damaged: {error!r}") from error
        self._is_jagged = any(_has("offsets", tree) for tree in self._arguments.values())
        leading = [self._arguments.get(name) for name in self._positional[: self._count]]
        self._is_flat = len(self._arguments) == self._count and leading == [
            {"port": i} for i in range(self._count)
        ]

    def check_strides(self, tensors: Sequence[Any]) -> None:
        """Of flat inputs. Those with no strides to ask for, or of another rank, are left to the runtime."""
        for port, order in self._memory_orders:
            x = tensors[port]
            if isinstance(x, np.ndarray):
                strides = [abs(stride) // x.itemsize for stride in x.strides]
            else:
                strides = list(x.stride()) if is_torch(x) else []
            if strides and len(strides) == len(order) and not has_order(x.shape, strides, order):
                expected = strides_for(x.shape, order)
                is_plain = [list(each) for each in order] == [[i, "dense"] for i in range(len(order))][::-1]
                remedy = "make it contiguous" if is_plain else "lay it out as the example was"
                raise InputError(
                    f"input '{self._input_names[port]}' has the strides {strides}, but the model was "
                    f"compiled for {expected}, and its result depends on them, as after a write in place to "
                    f"what reshape() or contiguous() gives; {remedy}, or have the model write to a clone()"
                )

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
        """The tensors of a call, in the order of the model's inputs, and any nested tensor among them."""
        tensors, nested = self._flatten(args, kwargs)
        if self._memory_orders:
            self.check_strides(tensors)
        return tensors, nested

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
        if self._is_flat and not kwargs and len(args) == self._count:
            return list(args), None
        given = dict(zip(self._positional, args, strict=False))
        if len(args) > len(given):
            raise InputError(
                f"the model takes {len(given)} arguments by position, not {len(args)}; "
                f"it was compiled for {list(self._arguments)}"
            )
        for name, value in kwargs.items():
            if name in given:
                raise InputError(f"argument '{name}' is given twice, by position and by name")
            given[name] = value
        tensors: list[Any] = [None] * self._count
        for name, tree in self._arguments.items():
            if name in given:
                _collect(tree, given.pop(name), name, tensors)
            elif _has("port", tree):
                raise InputError(
                    f"input '{name}' is missing; the model was compiled for {list(self._arguments)}"
                )
            elif name in self._defaults and tree.get("constant") != self._defaults[name]:
                raise InputError(
                    f"argument '{name}' is left at its default, {self._defaults[name]}, but the model was "
                    f"compiled for {tree.get('constant', 'another value')}; pass that"
                )
        for name, value in given.items():
            if name not in self._defaults:
                raise InputError(
                    f"the model has no argument '{name}'; it was compiled for {list(self._arguments)}"
                )
            _check_constant(name, value, self._defaults[name])
        if self._ordered_keywords:
            names = [name for name in kwargs if name in self._ordered_keywords]
            _check_order("the keyword arguments", names, [x for x in self._ordered_keywords if x in kwargs])
        if not self._is_jagged:
            return tensors, None
        return [*tensors[:-1], tensors[-1].offsets()], tensors[-1]

    def unflatten(self, outputs: Sequence[Any], nested: Any) -> Any:
        """The model's outputs in the structure that its source returned."""
        return _rebuild(self._result, outputs, nested)
