"""A part's weights with its LoRA adapters merged in, and which of them have changed."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._errors import CompileError
from .._torch_export import explained
from .._torch_stamps import is_marked, stamp
from .architecture import layers, shallow_copy, tensors


def _tables(root: nn.Module) -> Iterator[Any]:
    """The dictionaries that hold a module's state."""
    for _, layer, adapter in layers(root):
        for module in (layer,) if adapter is None else (layer, adapter):
            yield from (vars(module), module._modules, module._parameters, module._buffers)
            yield from (module._forward_pre_hooks, module._forward_hooks)
        if adapter is None:
            continue
        yield _scales(adapter)
        # An adapter's own modules outnumber the model's. They never run, so only their tensors count.
        for inner in adapter.modules():
            if inner is not adapter and inner is not layer:
                yield from filter(None, (inner._modules, inner._parameters, inner._buffers))


class Watch:
    """Tells whether anything in a module has been written or replaced. Every call asks, so it has no loop in
    Python."""

    def __init__(self, root: nn.Module) -> None:
        self._tables = list(_tables(root))
        self._values = self._read()
        self._tensors = [*root.parameters(), *root.buffers()]
        for tensor in self._tensors:
            stamp(tensor)
        self._places = self._locate()

    def _locate(self) -> list[list[Any]]:
        """Assigning to `.data` may bring back memory that still has its mark."""
        readers: Any = vars(torch._C)["_data_address"], torch.Tensor.storage_offset, torch.Tensor.stride
        return [list(map(read, self._tensors)) for read in readers]

    def _read(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, self._tables)))

    def is_current(self) -> bool:
        values = self._read()
        is_same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return is_same and all(map(is_marked, self._tensors)) and self._locate() == self._places


def _version(tensor: torch.Tensor) -> Any:
    if stamp(tensor) is None:  # as when it maps a checkpoint's file
        tensor.data = tensor.data.clone()
    return stamp(tensor) or object(), tensor.stride()


def _scales(adapter: Any) -> dict[str, float]:
    return getattr(adapter, "scaling", {})  # some kinds, such as OFT, have none


def _applied(adapter: Any, path: str) -> list[str]:
    """The adapters that the layer's forward would add to its base."""
    if adapter is None:
        return []
    if adapter.disable_adapters and adapter.merged:
        adapter.unmerge()
    if adapter.disable_adapters or adapter.merged:
        return []
    names = [name for name in adapter.active_adapters if name in adapter._all_available_adapter_names()]
    if len(names) > 1 and any(name in getattr(adapter, "lora_variant", ()) for name in names):
        raise CompileError(
            f"'{path.rstrip('.')}' has several adapters, and a DoRA among them does not add up"
        )
    return names


def versions(root: nn.Module, scale: float) -> dict[str, Any]:
    """For each weight, a value that stays equal while the weight does."""
    found = {}
    for path, module, adapter in layers(root):
        added: Any = None
        if names := _applied(adapter, path):
            added = (
                scale,
                [(name, _scales(adapter).get(name)) for name in names],
                list(map(_version, adapter.parameters())),
            )
        found.update({path + name: (_version(x), added) for name, x in tensors(module).items()})
    return found


def _merged(adapter: Any, names: list[str], scale: float) -> nn.Module:
    """A copy of the base layer in fp32, into which PEFT has merged the adapters."""
    twin, base = shallow_copy(adapter), shallow_copy(adapter.get_base_layer())
    for name, x in tensors(base).items():
        base._parameters[name] = nn.Parameter(x.to(torch.float32, copy=True), requires_grad=False)
    twin.base_layer, twin.merged_adapters, twin._caches = base, [], {}
    twin.scaling = {name: own * scale for name, own in _scales(adapter).items()}
    with explained("merge an adapter into its layer"):
        twin.merge(adapter_names=names)
    return base  # type: ignore[no-any-return]


def values(root: nn.Module, scale: float, wanted: set[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """On the host. One without an adapter is the module's own tensor, not a copy."""
    for path, module, adapter in layers(root):
        own = {name: x for name, x in tensors(module).items() if path + name in wanted}
        source = _merged(adapter, names, scale) if own and (names := _applied(adapter, path)) else module
        for name, x in own.items():
            yield path + name, tensors(source)[name].detach().to("cpu", x.dtype)
