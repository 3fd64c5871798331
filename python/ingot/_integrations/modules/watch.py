"""Tells whether anything in a module has been written or replaced."""

import collections
import copy
import enum
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ..._core import Dictionaries
from ..._torch.nodes import bytes_of
from ..._torch.stamps import Stamps, lent
from .architecture import IGNORED, layers
from .weights import adapter_scales

_PLAIN = (type(None), bool, int, float, str, enum.Enum, torch.dtype, nn.Module)


def _tables(root: nn.Module) -> Iterator[Any]:
    """The dictionaries in which modules keep their attributes, children, tensors and hooks."""
    for _, layer, adapter in layers(root):
        for module in (layer,) if adapter is None else (layer, adapter):
            yield from (vars(module), module._modules, module._parameters, module._buffers)
            yield from (module._forward_pre_hooks, module._forward_hooks)
        if adapter is None:
            continue
        yield adapter_scales(adapter)
        # An adapter's own modules outnumber the model's. They never run, so only their tensors count.
        for inner in adapter.modules():
            if inner is not adapter and inner is not layer:
                yield from filter(None, (inner._modules, inner._parameters, inner._buffers))


def _reachable(root: nn.Module) -> list[Any]:
    """What the modules' plain attributes hold, at any depth."""
    found: dict[int, Any] = {}

    def visit(value: Any) -> None:
        if (
            isinstance(value, _PLAIN)
            or id(value) in found
            or inspect.isroutine(value)
            or inspect.isclass(value)
        ):
            return
        found[id(value)] = value
        if isinstance(value, (dict, list, tuple, set, frozenset, collections.deque)):
            for item in value.values() if isinstance(value, dict) else value:
                visit(item)
        if not isinstance(value, torch.Tensor) and not inspect.ismodule(value):
            visit(getattr(value, "__dict__", None))

    for _, layer, adapter in layers(root):
        for name, value in vars(layer).items():
            if name not in IGNORED:
                visit(value)
        if adapter is not None:
            visit(adapter.active_adapters if isinstance(adapter._active_adapter, list) else None)
            visit(adapter.merged_adapters)
    return list(found.values())


def _is_equal(value: Any, earlier: Any) -> bool:
    if isinstance(value, np.ndarray):
        value, earlier = ((x.shape, x.tobytes()) for x in (value, earlier))
    return bool(value == earlier)


class Watch:
    """Every call asks, so it loops in Python only over sets, arrays and lent tensors, which are rare."""

    def __init__(self, root: nn.Module, loans: Iterable[torch.Tensor] = ()) -> None:
        reachable = _reachable(root)

        def of_kind(*kinds: type) -> list[Any]:
            return [value for value in reachable if isinstance(value, kinds)]

        self._containers = Dictionaries([*_tables(root), *of_kind(dict)], of_kind(list))
        self._copies = [(x, copy.copy(x)) for x in of_kind(set, collections.deque, bytearray, np.ndarray)]
        self._tensors = (*root.parameters(), *root.buffers(), *of_kind(torch.Tensor))
        # What holds a tensor that needs gradients is an earlier result's graph: `__dlpack__` refuses it.
        held = [x for x in lent(self._tensors, loans) if not (x.requires_grad and x._use_count() > 1)]
        self._lent = [(x, bytes_of(x).clone()) for x in held]
        self._stamps = Stamps(self._tensors)

    def is_current(self) -> bool:
        for tensor, earlier in self._lent:
            if not torch.equal(bytes_of(tensor), earlier):
                tensor.data_ptr()  # which changes its stamp
        return (
            self._containers.are_unchanged()
            and all(_is_equal(value, earlier) for value, earlier in self._copies)
            and self._stamps.are_current(self._tensors)
        )
