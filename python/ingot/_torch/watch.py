"""Watches a module while it is traced, for what it does that leaves no node in the graph."""

import collections
import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .._runtime.errors import CompileError
from .nodes import aten
from .snapshot import Snapshot
from .symbols import is_in_torch

Keys = tuple[Any, ...]

_WRITES = re.compile(r"(?!detach_|requires_grad_)[a-z]\w*[^_]_|__setitem__|__i(?!n|ter)\w+__")
_READS_STRIDES = ("stride", "is_contiguous", "dim_order")


class _WatchedDict(dict[Any, Any]):
    """Says when anything but a look-up could have shown the order of its keys."""

    on_iteration: Callable[[], None] = staticmethod(lambda: None)


def _announcing(name: str) -> Callable[..., Any]:
    def method(self: _WatchedDict, *args: Any) -> Any:
        self.on_iteration()
        return getattr(dict, name)(self, *args)

    return method


for _name in "__iter__ __reversed__ __or__ __ror__ __repr__ keys values items popitem copy".split():  # noqa: SIM905
    setattr(_WatchedDict, _name, _announcing(_name))

pytree.register_pytree_node(
    _WatchedDict,
    lambda mapping: (list(mapping.values()), list(mapping)),
    lambda values, keys: dict(zip(keys, values, strict=True)),
    flatten_with_keys_fn=lambda mapping: (
        [(pytree.MappingKey(k), v) for k, v in mapping.items()],
        list(mapping),
    ),
)


def map_dicts(function: Callable[[dict[Any, Any]], Any], value: Any) -> Any:
    """Applies a function to a copy of each dict with several keys, innermost first."""

    def is_dict(item: Any) -> bool:
        return type(item) in (dict, collections.OrderedDict, collections.defaultdict)

    def mapped(item: Any) -> Any:
        if not is_dict(item):
            return item
        copy = item.copy()
        copy.update({key: map_dicts(function, each) for key, each in item.items()})
        return function(copy) if len(copy) > 1 else copy

    return pytree.tree_map(mapped, value, is_leaf=is_dict)


def _model_frame() -> Any:
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename == __file__ or is_in_torch(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def stateful(names: list[str]) -> CompileError:
    listed = ", ".join(f"'{name}'" for name in names[:3]) + (" and more" if len(names) > 3 else "")
    return CompileError(
        f"forward changes {listed}, which a later call can read, but a compiled model keeps no state other "
        "than buffers; keep it in a tensor from register_buffer, or take it as an argument and return its "
        "new value"
    )


class Watch(TorchFunctionMode):
    """With `marks_views`, a `contiguous()` that does nothing still gives a tensor and a node of its own."""

    def __init__(self, module: torch.nn.Module, marks_views: bool) -> None:
        super().__init__()
        self.changed: list[str] = []  # the attributes that the call left changed
        self.iterated: set[Keys] = set()  # the dicts among the inputs whose order it may have seen
        self.reads_strides = False
        self.branches: list[Any] = []  # that the trace has taken so far
        self._module, self._marks_views = module, marks_views
        self._depth = 0
        self._buffers = {id(buffer): name for name, buffer in module.named_buffers()}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Hooks are the only place between the tracer's own changes to the module and the call's."""
        with (
            self._module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True),
            self._module.register_forward_hook(self._after, always_call=True),
        ):
            try:
                yield
            finally:
                if self._depth:  # Ctrl-C skips even such a hook
                    self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def _watched(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        keys = tuple(mapping)
        if type(mapping) is not dict:
            self.iterated.add(keys)
            return mapping
        watched = _WatchedDict(mapping)
        watched.on_iteration = lambda: self.iterated.add(keys)
        return watched

    def _before(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:  # it calls itself
            return None
        self.__enter__()  # type: ignore[no-untyped-call]
        self._snapshot = Snapshot(module)
        if self._follow_buffers(module):
            self._snapshot = Snapshot(module)
        return map_dicts(self._watched, args), {k: map_dicts(self._watched, v) for k, v in kwargs.items()}

    def _follow_buffers(self, module: torch.nn.Module) -> bool:
        """The tracer replaces buffers, but not where other objects hold them, as a static cache does."""
        held = [
            (place, key, name)
            for place in self._snapshot.places
            for key, value in place.contents.items()
            if (name := self._buffers.get(id(value)))
        ]
        for place, key, name in held:
            place.set(key, module.get_buffer(name))
        return bool(held)

    def _after(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            self.changed = [place.path_of(key) for place, key in self._snapshot.changes()]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if getattr(func, "__self__", None) is torch.Tensor.data:
            if name == "__get__":
                return args[0].detach()
            frame = _model_frame()
            raise CompileError(
                f"line {frame.f_lineno} of {frame.f_code.co_qualname} assigns to a tensor's .data, which a "
                "trace cannot follow; write y = value, or y.copy_(value)"
            )
        # The tracer would carry this out on the module's own tensor.
        writes = args and type(args[0]) in (torch.Tensor, torch.nn.Parameter) and _WRITES.fullmatch(name)
        if writes and (path := self._snapshot.path_of(args[0])):
            raise stateful([path])
        if name in _READS_STRIDES and _model_frame() is sys._getframe(1):
            self.reads_strides = True
        known = len(self.branches)
        result = func(*args, **kwargs)
        if self._marks_views and name == "contiguous":  # whether a size is 1 decides only if it copies
            self.branches[known:] = [each for each in self.branches[known:] if not each.is_settled()]
        if self._marks_views and (name == "contiguous" or (name == "to" and "memory_format" in kwargs)):
            order = kwargs.get("memory_format", torch.contiguous_format)
            if result is args[0] and order not in (None, torch.preserve_format):
                return aten.contiguous.default(aten.alias.default(result), memory_format=order)
        return result
