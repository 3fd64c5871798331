"""A module's weights with its LoRA adapters merged in, and which of them have changed."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..._runtime.errors import CompileError
from ..._runtime.model import Model, lend_weights
from ..._torch.export import explained
from ..._torch.stamps import stamp
from . import ip_adapter
from .architecture import is_adapted, layers, tensors


def _version(tensor: torch.Tensor) -> Any:
    if stamp(tensor) is None:  # as when it maps a checkpoint's file
        tensor.data = tensor.data.clone()
    return stamp(tensor) or object()


def adapter_scales(adapter: Any) -> dict[str, float]:
    return getattr(adapter, "scaling", {})  # some kinds, such as OFT, have none


def _applied(adapter: Any, path: str) -> list[str]:
    """The adapters that the layer's forward would add to its base."""
    if adapter is None:
        return []
    if is_adapted(adapter.base_layer):
        raise CompileError(
            f"'{path.rstrip('.')}' has adapters of two kinds, one around the other; unload one"
        )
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
    found: dict[str, Any] = {}
    for path, module, adapter in layers(root):
        added: Any = None
        if names := _applied(adapter, path):
            added = (
                scale,
                [(name, adapter_scales(adapter).get(name)) for name in names],
                list(map(_version, adapter.parameters())),
            )
        found.update({path + name: (_version(x), added) for name, x in tensors(module).items()})
        if scales := ip_adapter.scales(module):
            found[path + ip_adapter.WEIGHT] = scales
    return found


def _widened(module: nn.Module, idle: set[str], device: torch.device, dtype: torch.dtype) -> Any:
    """A copy with tensors of its own, but for those of the `idle` adapters."""
    kept = idle if isinstance(module, (nn.ModuleDict, nn.ParameterDict)) else ()

    def copied(name: str, x: Any) -> Any:
        if x is None or name in kept:
            return x
        if isinstance(x, nn.Module):
            return _widened(x, idle, device, dtype)
        # Crossing to a GPU first, in the narrower type, spares the host the conversion.
        value = x.detach().to(device).to(dtype if x.is_floating_point() else x.dtype, copy=True)
        return nn.Parameter(value, requires_grad=False) if isinstance(x, nn.Parameter) else value

    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    for table in ("_parameters", "_buffers", "_modules"):
        vars(twin)[table] = {name: copied(name, x) for name, x in vars(module)[table].items()}
    return twin


def _merged(adapter: Any, names: list[str], scale: float, device: torch.device) -> nn.Module:
    """A copy of the base layer, into which PEFT has merged the adapters."""
    # A GPU may multiply fp32 as tf32, which has the digits of a 16-bit weight only.
    is_half = all(x.itemsize == 2 for x in adapter.get_base_layer().parameters())
    dtype = torch.float32 if is_half or device.type == "cpu" else torch.float64
    with explained("merge an adapter into its layer"), torch.autocast(device.type, enabled=False):
        twin = _widened(adapter, set(adapter._all_available_adapter_names()) - set(names), device, dtype)
        # Merging also writes the layer's notes, and removes the hooks that it has handles for.
        vars(twin).update({name: copy.copy(x) for name, x in vars(twin).items() if type(x) in (dict, list)})
        twin.merged_adapters, twin._caches, twin.hook_handles = [], {}, []
        twin.scaling = {name: own * scale for name, own in adapter_scales(adapter).items()}
        twin.merge(adapter_names=names)
    return twin.get_base_layer()  # type: ignore[no-any-return]


def values(
    root: nn.Module, scale: float, wanted: set[str], device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """On the host, after merging on `device`. One without an adapter is the module's own, not a copy."""
    for path, module, adapter in layers(root):
        if path + ip_adapter.WEIGHT in wanted:
            yield path + ip_adapter.WEIGHT, torch.tensor(ip_adapter.scales(module), device="cpu")
        own = {name: x for name, x in tensors(module).items() if path + name in wanted}
        names = _applied(adapter, path) if own else []
        source = _merged(adapter, names, scale, device) if names else module
        for name, x in own.items():
            yield path + name, tensors(source)[name].detach().to(x.dtype).cpu()


class _Loan(torch.Tensor):
    """An alias for Ingot to hold. `Watch` takes a plain one for another library's, which might write to it,
    and would keep a second copy of the weight to compare with."""


def loans(root: nn.Module, scale: float, wanted: set[str], device: torch.device) -> dict[str, torch.Tensor]:
    with torch.no_grad():
        return {
            name: torch.Tensor._make_subclass(_Loan, x) for name, x in values(root, scale, wanted, device)
        }


def lend(
    root: nn.Module, scale: float, wanted: set[str], device: torch.device, models: Sequence[Model]
) -> dict[str, Any]:
    """Lends these weights to the models, and gives the `versions` of all."""
    lent = loans(root, scale, wanted if models else set(), device)
    for model in models if lent else ():
        lend_weights(model, lent)
    # Lending a tensor looks like writing it, so the versions are read afterwards.
    return versions(root, scale)
