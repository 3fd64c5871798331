"""Tells whether a compiled model can stand in for a module, and whether it still does."""

from typing import Any

import transformers
from torch import nn

from ..._runtime.errors import CompileError
from ..modules import architecture
from . import patches


def models_in(module: Any) -> list[Any]:
    """The outermost of transformers' models."""
    if isinstance(module, transformers.PreTrainedModel):
        return [module]
    children = module.children() if isinstance(module, nn.Module) else ()
    return list(dict.fromkeys(model for child in children for model in models_in(child)))


def _check(module: Any) -> None:
    name = type(module).__name__
    random = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)
    if module.training or any(x.training for x in module.modules() if isinstance(x, random)):
        raise CompileError(f"{name} is in training mode, and Ingot only does inference; call eval() on it")
    if any(hasattr(x, "_hf_hook") for x in module.modules()) or any(x.is_meta for x in module.parameters()):
        raise CompileError(
            f"{name} is offloaded, spread over devices or not loaded; load it whole, without device_map"
        )
    if getattr(module, "is_quantized", False):
        raise CompileError(
            f"{name} is quantised by another library; give its name or folder to ingot.transformers.compile"
        )


def describe(module: Any) -> Any:
    """Equal while the module computes the same from the same weights. Raises if Ingot cannot run it."""
    _check(module)
    twin = patches.plain_copy(module)
    vars(twin).pop("generation_config", None)  # each call of generate reads it
    if architecture.is_patched(twin):
        raise CompileError(
            f"the forward of {type(module).__name__} has been replaced; pass a model that has not been "
            "through torch.compile or a similar tool"
        )
    try:
        described = architecture.describe(twin, lambda code, _: f"{id(code)}")
    except CompileError as error:
        raise CompileError(
            f"{error}; Ingot cannot run a model with such a hook or patch, so remove it"
        ) from None
    # A compiled model has one copy of tied weights. Asking for a tensor's address would count as a write.
    first: dict[Any, str] = {}
    weights = [
        (x.dtype, first.setdefault((x.untyped_storage()._cdata, x.storage_offset(), x.shape), name))
        for name, x in twin.named_parameters(remove_duplicate=False)
    ]
    return described, weights
