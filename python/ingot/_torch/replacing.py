"""Traces `self.buffer = value` as a write to the buffer, at the end of the call.

torch.export does that only in the outermost module, and with one copy after another, so that a later copy
or a result reads a buffer that has been overwritten already.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils import _pytree as pytree

from .._runtime.errors import CompileError
from .aliasing import written_through


@dataclasses.dataclass(frozen=True, eq=False)
class _Buffer:
    path: str
    layer: torch.nn.Module
    name: str
    old: torch.Tensor
    node: torch.fx.Node

    @property
    def new(self) -> Any:
        return self.layer._buffers.get(self.name)

    def fits(self) -> bool:
        """Comparing a dynamic size would be a branch."""
        is_static = all(isinstance(size, int) for size in self.new.shape)
        return is_static and (self.new.shape, self.new.dtype) == (self.old.shape, self.old.dtype)


def _memory(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata if x.layout == torch.strided else id(x)


def _buffers_of(module: torch.nn.Module) -> list[_Buffer]:
    mode: Any = get_proxy_mode()
    return [
        _Buffer(f"{path}.{name}".lstrip("."), layer, name, x, slot.proxy.node)
        for path, layer in module.named_modules()
        for name, x in layer._buffers.items()
        if x is not None and (slot := get_proxy_slot(x, mode.tracer, None))
    ]


def _refuse_sharing(buffers: list[_Buffer], written: list[_Buffer]) -> None:
    """In the next call, PyTorch would show a write to one buffer in the other."""
    for one in written:
        for other in buffers:
            is_new = one.new is not one.old or other.new is not other.old
            if other is not one and is_new and other.node.users and _memory(one.new) == _memory(other.new):
                raise CompileError(
                    f"forward leaves the buffers '{one.path}' and '{other.path}' in the same memory, and "
                    f"changes '{one.path}' in place, but each state has its own memory; assign a clone()"
                )


def _written_back(module: torch.nn.Module, buffers: list[_Buffer], result: Any) -> Any:
    """The call's result, apart from the buffers that are overwritten."""
    buffers = [each for each in buffers if isinstance(each.new, torch.Tensor)]
    replaced = [each for each in buffers if each.new is not each.old]
    if not replaced:
        return result
    reached = written_through(replaced[0].node.graph)
    written = [each for each in buffers if each.node in reached]
    # A layer that only keeps a value which no call reads gives the model no state.
    if not written and not any(each.node.users or each.layer is module for each in replaced):
        return result
    _refuse_sharing(buffers, written)
    overwritten = {_memory(each.old) for each in replaced}
    result = pytree.tree_map_only(
        torch.Tensor, lambda x: x.clone() if _memory(x) in overwritten else x, result
    )
    for each, value in [(each, each.new.clone()) for each in replaced]:
        # One that does not fit is refused later, unless no call reads it.
        setattr(each.layer, each.name, each.old.copy_(value) if each.fits() else value)
    return result


@contextlib.contextmanager
def replacements_as_writes(module: torch.nn.Module) -> Iterator[None]:
    calls: list[list[_Buffer]] = []  # it may call itself

    def before(*_: Any) -> None:
        calls.append([] if calls else _buffers_of(module))

    def after(_: Any, __: Any, result: Any) -> Any:
        return _written_back(module, calls.pop(), result)

    with module.register_forward_pre_hook(before, prepend=True), module.register_forward_hook(after):
        yield
