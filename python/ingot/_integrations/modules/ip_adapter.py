"""Makes an IP-Adapter's scales a weight of its attention processor, so that a new scale needs no compile."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

WEIGHT = "ip_adapter_scales"
_PROCESSORS = ("IPAdapterAttnProcessor", "IPAdapterAttnProcessor2_0")


def is_processor(module: object) -> bool:
    """By name, since diffusers may be absent."""
    return type(module).__module__.startswith("diffusers.") and type(module).__name__ in _PROCESSORS


def scales(module: Any) -> list[float]:
    """One for each adapter, or for each of its masked images. Empty for any other kind of module."""
    return list(map(float, pytree.tree_leaves(module.scale))) if is_processor(module) else []


def without_scales(processor: Any) -> dict[str, Any]:
    """Its attributes, with only the nesting of the scales."""
    return {**vars(processor), "scale": pytree.tree_map(lambda _: None, processor.scale)}


@dataclasses.dataclass(eq=False)
class _Scale:
    """It equals no number, so the trace does not take the shortcut for a scale of 0."""

    processor: nn.Module
    index: int

    def __mul__(self, attended: torch.Tensor) -> torch.Tensor:
        scale = self.processor.get_buffer(WEIGHT)[self.index]
        return torch.where(scale == 0, 0, scale * attended)  # the shortcut would also hide a NaN


def trace_scales_as_weight(processor: Any) -> None:
    """Changes a copy of the processor."""
    processor.register_buffer(WEIGHT, torch.empty(len(scales(processor))))
    indices = itertools.count()
    processor.scale = pytree.tree_map(lambda _: _Scale(processor, next(indices)), processor.scale)
