"""Serves a batch that is past the compiled range in several calls."""

import re
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..._runtime.model import Model
from ..modules.calls import Arguments
from .form import Call
from .ranges import BATCHES


def split(call: Call, name: str, most: int) -> list[Arguments]:
    """Along the dimension of this name, in slices that differ by at most one row."""
    count = -(-call.sizes()[name][1] // most)
    columns = [
        x.tensor_split(count) if axes[:1] == (name,) else [x] * count
        for x, axes in zip(call.tensors, call.axes(), strict=True)
    ]
    return [call.replaced(list(row)) for row in zip(*columns, strict=True)]


def joining_axes(model: Model, name: str, rows: int) -> list[int | None] | None:
    """For each output the axis of the slices, or None if it is the same in all. `rows` are those of a slice.

    None for the whole if an output mixes the rows, as a loss does.
    """
    others = [each for each in BATCHES if each != name and each in model.dims]
    if name not in model.dims:  # it is static, so only its size shows where it went
        is_plain = not others and all(port.shape[:1] == (rows,) for port in model.outputs)
        return [0] * len(model.outputs) if is_plain else None
    found: list[int | None] = []
    for port in model.outputs:
        axes = [i for i, size in enumerate(port.shape) if re.search(rf"\b{name}\b", str(size))]
        if len(axes) == 1 and port.shape[axes[0]] == name:
            found.append(axes[0])
        elif not axes and any(other in port.shape for other in others):
            found.append(None)
        else:
            return None
    return found


def joined(results: list[Any], axes: list[int | None]) -> Any:
    each = iter(axes)

    def join(first: Any, *rest: Any) -> Any:
        axis = next(each) if isinstance(first, torch.Tensor) else None
        return first if axis is None else torch.cat((first, *rest), axis)

    return pytree.tree_map(join, *results)
