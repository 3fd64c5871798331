"""Notices when a parameter changes, without reading it.

A version counter misses writes through `.data`. But PyTorch can mark a storage as copy-on-write, and clears
the mark whenever anything asks for a writable pointer to it. While no lazy clone is alive nothing is copied
then, so the mark is a free dirty bit.
"""

import collections
import gc
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from .._core import Glance

Stamp = tuple[Any, ...]

_counter = itertools.count()
_latest = [-1]  # the generation that was last given to any storage
# Several models may hold one parameter, and the first to see the mark cleared sets it again.
_generations: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_is_marked = torch._C._is_cow_tensor


def stamp(tensor: torch.Tensor) -> Stamp | None:
    """Equal stamps mean equal values. None if the memory is shared with NumPy, a file or another process."""
    storage = tensor.untyped_storage()
    generation = _generations.get(storage)
    if generation is None or not _is_marked(tensor):
        if not storage.resizable():
            return None
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:  # the memory is not from one of PyTorch's own allocators
            return None
        generation = _generations[storage] = _latest[0] = next(_counter)
    version = 0 if tensor.is_inference() else tensor._version
    return generation, version, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Stamps:
    """The stamps of many tensors. While nothing changes, checking them runs no Python code for each."""

    def __init__(self, tensors: tuple[torch.Tensor, ...]) -> None:
        self.each = list(map(stamp, tensors))
        self._latest: int | None = None  # as of the last glance

    def are_current(self, tensors: tuple[torch.Tensor, ...]) -> bool:
        # A mark that was cleared and set again shows in `_latest`.
        if self._latest == _latest[0] and self._guards.check(*tensors) and self._glance.is_unchanged(tensors):
            return True
        # A glance may see a change where there was none. It comes first, so that no write falls in between.
        self._latest, latest = None, _latest[0]
        self._guards: TensorGuards = TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        self._glance: Glance = Glance(tensors, torch.Tensor, _is_marked)
        if None in self.each or list(map(stamp, tensors)) != self.each:
            return False
        self._latest = latest
        return True


def lent(tensors: tuple[torch.Tensor, ...], own: Iterable[torch.Tensor] = ()) -> list[torch.Tensor]:
    """Those that another library may hold through DLPack, and so write without clearing their marks.

    `own` are aliases of the caller's. Knowing them spares a search of all objects.
    """
    known = collections.Counter(x.untyped_storage()._cdata for x in own)
    storages = (x.untyped_storage()._cdata for x in tensors)
    holders: Iterable[Any] = tensors
    # A storage has its tensor and its Python object. A further user is an alias, which may be the one lent.
    if any(torch._C._storage_Use_Count(each) > 2 + known[each] for each in storages):
        holders = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
    held = {x.untyped_storage()._cdata for x in holders if x._use_count() > 1 and torch._C._has_storage(x)}
    return [x for x in tensors if x.untyped_storage()._cdata in held]


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the host. Lending the tensor itself through DLPack would clear its mark."""
    return tensor.detach().to("cpu", copy=True)
