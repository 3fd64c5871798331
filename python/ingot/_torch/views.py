"""Finds the constants that are views of a weight, which must change when that weight is set."""

from collections.abc import Mapping
from typing import Any

import torch

from .._runtime.errors import CompileError
from .._runtime.tensors import span_of
from .nodes import aten

Step = tuple[Any, list[Any]]  # an operator, and its arguments after the tensor


def _axes(tensor: torch.Tensor) -> list[int]:
    """From outermost in memory to innermost."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def _span(tensor: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    start = tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
    return range(start, start + span_of(tensor) * tensor.itemsize)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.device != b.device or not all(x.layout == torch.strided and x.numel() for x in (a, b)):
        return False
    if a.is_meta and a.untyped_storage() is not b.untyped_storage():  # their addresses all start at 0
        return False
    return _span(a).start < _span(b).stop and _span(b).start < _span(a).stop


def _steps(weight: torch.Tensor, view: torch.Tensor) -> list[Step] | None:
    """None unless reshaping, slicing, permuting and expanding the weight gives the view."""
    outer, inner = _span(weight), _span(view)
    if (
        view.dtype != weight.dtype
        or view.is_neg() != weight.is_neg()
        or not weight.permute(_axes(weight)).is_contiguous()
        or not outer.start <= inner.start < inner.stop <= outer.stop
    ):
        return None
    offset = (inner.start - outer.start) // view.itemsize
    steps: list[Step] = [
        (aten.permute.default, [_axes(weight)]),
        (aten.reshape.default, [[-1]]),
        (aten.slice.Tensor, [0, offset]),
    ]
    # Each axis in turn splits the last one into rows as long as its stride.
    moving = [axis for axis in _axes(view) if view.shape[axis] > 1 and view.stride(axis)]
    shape: list[int] = []
    length = weight.numel() - offset
    for i, axis in enumerate(moving):
        size, stride = view.shape[axis], view.stride(axis)
        if sum((view.shape[each] - 1) * view.stride(each) for each in moving[i + 1 :]) >= stride:
            return None  # its rows overlap
        shape.append(size)
        steps.append((aten.constant_pad_nd.default, [[0, size * stride - length]]))
        steps.append((aten.reshape.default, [[*shape, stride]]))
        length = stride
    return [
        *steps,
        (aten.select.int, [-1, 0]),
        (aten.permute.default, [[moving.index(axis) for axis in sorted(moving)]]),
        (aten.reshape.default, [[size if axis in moving else 1 for axis, size in enumerate(view.shape)]]),
        (aten.expand.default, [list(view.shape)]),
    ]


def as_view(
    name: str, constant: torch.Tensor, weights: Mapping[str, torch.Tensor]
) -> tuple[str, list[Step]] | None:
    """The weight that a constant shares memory with, if any, and the steps from that to the constant."""
    shared = [key for key, weight in weights.items() if _overlap(weight, constant)]
    for key in shared:
        if (steps := _steps(weights[key], constant)) is not None:
            return key, steps
    if shared:
        raise CompileError(
            f"'{name}' shares memory with the weight '{shared[0]}' but is not a plain view of it, so it "
            "would go stale when that is set; compute it from the weight in forward(), or make it a clone()"
        )
    return None
