"""A module apart from the values of its weights, and from the adapters around its layers."""

import collections
import copy
import enum
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from ..._runtime.errors import CompileError
from . import ip_adapter

# Their code is pure, and their version stands for it.
_LIBRARIES = ("torch", "diffusers.models", "transformers")
_TABLES = frozenset(vars(nn.Module()))
# What Ingot, accelerate and diffusers put around a model's `forward`, which stays outside its trace.
_WRAPPINGS = ("forward", "_apply", "_old_forward", "_hf_hook", "_diffusers_hook")
# What says nothing of what a module computes, and differs within a family of checkpoints.
IGNORED = {
    *_TABLES,
    *_WRAPPINGS,
    *("_cache_config", "peft_config", "_hf_peft_config_loaded", "_output_capturing_hooks_installed"),
    *("name_or_path", "_name_or_path", "_diffusers_version", "transformers_version", "_use_default_values"),
    *("_class_name", "architectures", "dtype", "sample_size", "_is_hf_initialized", "_commit_hash"),
    *(
        "lora_scale",
        "_safe_fusing",
        "_weight_conversions",
        "_kernels_mode",
        "_use_kernels",
    ),  # notes of loaders
}


class Inert:
    """A hook of Ingot's own, which changes nothing that a module computes."""


def is_adapted(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_layer")


def is_patched(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not type(module).forward


def layers(module: Any, path: str = "") -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module with the prefix of its weights' names, and the adapter layer around it, if any."""
    adapter, module = (module, module.get_base_layer()) if is_adapted(module) else (None, module)
    yield path, module, adapter
    for name, child in module._modules.items():
        if child is not None:
            yield from layers(child, f"{path}{name}.")


def tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its own that are in the state dict."""
    own = {**module._parameters, **module._buffers}
    return {
        name: x for name, x in own.items() if x is not None and name not in module._non_persistent_buffers_set
    }


def _code(code: Any, path: str) -> str:
    home = getattr(code, "__module__", None) or ""
    name = getattr(code, "__qualname__", type(code).__name__)
    if not any(f"{home}.".startswith(f"{library}.") for library in _LIBRARIES):
        raise CompileError(
            f"'{path.rstrip('.')}' runs {name} from {home}, whose effects a trace may not show"
        )
    return f"{home}.{name}"


def _described(value: Any, path: str, code: Callable[[Any, str], str]) -> Any:
    if value is None or isinstance(value, (int, float, str, enum.Enum, torch.dtype)):
        return value
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, (bytes, bytearray, range, slice, complex, torch.device)):
        return repr(value)
    if isinstance(value, Mapping):
        # diffusers' configurations have each entry as an attribute too, and either can be written alone.
        entries = [*value.items(), *getattr(value, "__dict__", {}).items()]
        described = [(str(key), _described(item, path, code)) for key, item in entries if key not in IGNORED]
        return sorted(described, key=lambda each: each[0])
    if isinstance(value, (list, tuple, set, frozenset, collections.deque)):
        items = [_described(item, path, code) for item in value]
        return sorted(items, key=repr) if isinstance(value, (set, frozenset)) else items
    if isinstance(value, functools.partial):
        return _described([value.func, value.args, value.keywords], path, code)
    if inspect.isroutine(value) or inspect.isclass(value):
        return code(value, path)
    if isinstance(value, transformers.PretrainedConfig):
        return _described(value.to_dict(), path, code), value._attn_implementation
    kind = code(type(value), path) if callable(value) else type(value).__qualname__
    attributes = (
        ip_adapter.without_scales(value) if ip_adapter.is_processor(value) else getattr(value, "__dict__", {})
    )
    return kind, _described(attributes, path, code)


def _drops_out(module: Any) -> bool:
    """Attention layers keep a rate, and apply it themselves."""
    rate = module.p if isinstance(module, nn.modules.dropout._DropoutNd) else vars(module).get("dropout")
    return module.training and isinstance(rate, float) and rate > 0


def describe(root: nn.Module, code: Callable[[Any, str], str] = _code) -> str:
    """Equal for modules that compute the same from the same weights. Raises where that cannot be told.

    `code` names a class or function at a path. By default it refuses all but those of the known libraries.
    """
    described = []
    for path, module, adapter in layers(root):
        for each in [module] if adapter is None else [module, adapter]:
            for hook in (*each._forward_pre_hooks.values(), *each._forward_hooks.values()):
                if not isinstance(hook, Inert):
                    _code(hook, path)
            if is_patched(each) and module is not root:
                raise CompileError(f"the forward of '{path.rstrip('.')}' has been replaced")
        if any(map(_drops_out, [module] if adapter is None else adapter.modules())):
            raise CompileError(
                f"'{path.rstrip('.')}' is in training mode, with dropout; call eval() on the model"
            )
        shapes = {name: (tuple(x.shape), x.is_floating_point()) for name, x in tensors(module).items()}
        constants = [module._buffers.get(name) for name in sorted(module._non_persistent_buffers_set)]
        described.append((path, _described([module, constants], path, code), shapes))
    return repr(sorted(described, key=lambda each: each[0]))


def copy_of(module: Any, keeps_adapters: bool = False) -> Any:
    """In evaluation mode. It has layers of its own, which share the module's tensors."""
    module = module.get_base_layer() if is_adapted(module) and not keeps_adapters else module
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if name in _TABLES else value
    twin.training = False
    for name, child in twin._modules.items():
        twin._modules[name] = None if child is None else copy_of(child, keeps_adapters)
    return twin


def skeleton(module: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """A copy to trace, on the host and in any `dtype`. Nothing writes its weights, so they take no memory."""
    root: nn.Module = copy_of(module)
    for _, twin, _ in list(layers(root)):
        for name in _WRAPPINGS:
            vars(twin).pop(name, None)
        for key in [key for key, hook in twin._forward_pre_hooks.items() if isinstance(hook, Inert)]:
            del twin._forward_pre_hooks[key]
        weights = tensors(twin)
        for table in (twin._parameters, twin._buffers):
            for name, x in table.items():
                if x is None:
                    continue
                kind = dtype if dtype and x.is_floating_point() else x.dtype
                is_blank = name in weights or x.is_meta
                value: Any = torch.empty(x.shape, dtype=kind, device="cpu") if is_blank else x.to("cpu", kind)
                table[name] = nn.Parameter(value, requires_grad=False) if table is twin._parameters else value
        if ip_adapter.is_processor(twin):
            ip_adapter.trace_scales_as_weight(twin)
    return root
