"""How a tensor lies in memory: the order of its axes, and the dense tensor that it is a window on."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .tensors import is_torch

# A model keeps room for the whole dense tensor, so a small window is better copied.
_MOST_EXCESS = 4

# The axes from innermost to outermost, each "dense", "apart" or "expanded" by how its steps follow on
# from the axes before. This is all that decides whether a reshape can be a view.
Order = Sequence[tuple[int, str]]


def order_of(shape: Sequence[int], strides: Sequence[int]) -> Order:
    order, extent = [], 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis] > 1, -axis)):
        if shape[axis] < 2 or strides[axis] == extent:
            order.append((axis, "dense"))
        else:
            order.append((axis, "apart" if strides[axis] else "expanded"))
        if shape[axis] > 1 and strides[axis]:
            extent = strides[axis] * shape[axis]
    return order


def strides_for(shape: Sequence[int], order: Order) -> list[int]:
    strides, extent = [0] * len(shape), 1
    for axis, spacing in order:
        if spacing != "expanded":
            strides[axis] = extent + (spacing == "apart")
            extent = strides[axis] * max(shape[axis], 1)
    return strides


def has_order(shape: Sequence[int], strides: Sequence[int], order: Order) -> bool:
    """Axes of one element may lie anywhere."""

    def matters(items: Order) -> Order:
        return [(axis, spacing) for axis, spacing in items if shape[axis] > 1]

    return 0 in shape or matters(order_of(shape, strides)) == matters(
        order_of(shape, strides_for(shape, order))
    )


class Window(NamedTuple):
    """Along each axis the tensor is a part of `whole`, or else repeats its one element."""

    whole: tuple[int, ...]
    order: tuple[int, ...]  # the axes of `whole`, from outermost to innermost
    starts: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()  # of `whole`; empty if that is the tensor itself
    lead: int = 0  # elements from the start of `whole` to the tensor's

    def enclosing(self, tensor: Any) -> Any:
        if not self.strides:
            return tensor
        return tensor.as_strided(self.whole, self.strides, tensor.storage_offset() - self.lead)


def placement(tensor: Any) -> tuple[Any, ...]:
    """All that `window_of` depends on."""
    if not is_torch(tensor) or tensor.is_contiguous():
        return (tuple(tensor.shape),)
    room = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.shape, tensor.stride(), tensor.storage_offset(), room


def window_of(tensor: Any) -> Window:
    shape = tuple(tensor.shape)
    axes, zeros = tuple(range(len(shape))), (0,) * len(shape)
    if len(placement(tensor)) == 1:
        return Window(shape, axes, zeros, shape)
    _, strides, offset, room = placement(tensor)
    stored = sorted((axis for axis in axes if shape[axis] > 1 and strides[axis]), key=lambda a: -strides[a])
    order = (*(axis for axis in axes if axis not in stored), *stored)
    own = tuple(size if axis in stored else 1 for axis, size in enumerate(shape))
    copied = Window(own, axes, zeros, shape, () if own == shape else strides)
    if not stored or strides[stored[-1]] != 1:
        return copied

    whole, starts = list(own), list(zeros)
    for outer, axis in itertools.pairwise(stored):
        whole[axis], rest = divmod(strides[outer], strides[axis])
        if rest or whole[axis] < shape[axis]:
            return copied
    if math.prod(whole) > _MOST_EXCESS * math.prod(own):
        return copied
    # The later parts of a stacked tensor lie in a dense one that starts before them.
    rest = lead = offset % strides[stored[0]] if offset + math.prod(whole) > room else 0
    for axis in stored[1:]:
        starts[axis], rest = divmod(rest, strides[axis])
    if offset - lead + math.prod(whole) > room or any(starts[a] + shape[a] > whole[a] for a in stored):
        return copied
    return Window(tuple(whole), order, tuple(starts), shape, () if tuple(whole) == shape else strides, lead)
