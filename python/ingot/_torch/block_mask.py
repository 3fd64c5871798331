"""Translates FlexAttention's BlockMask, whose partial blocks are decided by a Python function.

The function is evaluated on those blocks. If it draws a band there, as causal and sliding masks do, nothing
more is stored. Otherwise it becomes a boolean mask.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.nn.attention.flex_attention import create_mask
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from .._runtime.arguments import OPEN, Band
from .._runtime.errors import InputError

_MOST_ELEMENTS = 1 << 28  # of a boolean mask
_AT_ONCE = 1 << 24


class Translation(NamedTuple):
    layout: torch.Tensor
    block_size: int
    band: Band
    mask: torch.Tensor | None


class _Reads(TorchFunctionMode):
    """The tensors that code uses and did not make."""

    def __init__(self) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self._made: dict[int, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in pytree.tree_leaves((args, kwargs)):
            if isinstance(x, torch.Tensor) and id(x) not in self._made:
                self.tensors[id(x)] = x
        result = func(*args, **(kwargs or {}))
        self._made.update({id(x): x for x in pytree.tree_leaves(result)})
        return result


def _watch(tensor: torch.Tensor) -> Callable[[], bool]:
    """A test of whether the tensor is unchanged."""
    if not tensor.is_inference():
        version = tensor._version
        return lambda: tensor._version == version
    copy = tensor.clone()  # it has no version
    return lambda: (tensor.is_cuda and torch.cuda.is_current_stream_capturing()) or tensor.equal(copy)


def _table(counts: torch.Tensor, indices: torch.Tensor, columns: int) -> torch.Tensor:
    listed = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
    table = torch.zeros((*counts.shape, columns + 1), dtype=torch.bool, device=counts.device)
    return table.scatter_(-1, torch.where(listed, indices, columns).long(), True)[..., :columns]


class _Blocks:
    def __init__(self, source: Any, batch: Any, heads: Any) -> None:
        self.function, (self.queries, self.keys) = source.mask_mod, source.seq_lengths
        self.height, self.width = source.BLOCK_SIZE
        self.device = source.kv_indices.device
        probe = [torch.zeros((), dtype=torch.long, device=self.device) for _ in range(4)]
        with _Reads() as reads:
            self.function(*probe)
        if any(map(is_fake, reads.tensors.values())):
            raise InputError("the BlockMask's mask_mod reads a traced tensor; pass a boolean mask instead")
        self.reads = list(reads.tensors.values())
        # A shared table still has its function called with each batch and head.
        shape = [
            int(size) if id(index) in reads.tensors else own
            for index, size, own in zip(probe, (batch, heads), source.kv_num_blocks.shape, strict=False)
        ]
        rows, columns = -(-self.queries // self.height), -(-self.keys // self.width)
        self.partial = _table(source.kv_num_blocks, source.kv_indices, columns).expand(*shape, rows, columns)
        self.full = torch.zeros_like(self.partial)
        if source.full_kv_indices is not None:
            self.full |= _table(source.full_kv_num_blocks, source.full_kv_indices, columns)

    def _partial_blocks(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """A few at a time: what is visible, and key - query. The last row and column repeat past the end."""
        height, width = min(self.height, self.queries), min(self.width, self.keys)
        for blocks in torch.split(self.partial.nonzero(), max(_AT_ONCE // (height * width), 1)):
            batch, head, row, column = blocks.T
            query = (row[:, None] * self.height + torch.arange(height, device=self.device)).clamp(
                max=self.queries - 1
            )
            key = (column[:, None] * self.width + torch.arange(width, device=self.device)).clamp(
                max=self.keys - 1
            )
            each = torch.vmap(torch.vmap(self.function, (None, None, None, 0)), (None, None, 0, None))
            if len(blocks):
                yield torch.vmap(each)(batch, head, query, key).bool(), key[:, None, :] - query[:, :, None]

    def diagonals(self) -> tuple[int, int] | None:
        """The least and greatest key - query that is visible, if the layout and these two say all."""
        _, _, row, column = self.full.nonzero().T
        shown = [
            column * self.width - ((row + 1) * self.height).clamp(max=self.queries) + 1,
            ((column + 1) * self.width).clamp(max=self.keys) - 1 - row * self.height,
        ]
        hidden = [row[:0]]
        for visible, distance in self._partial_blocks():
            shown.append(torch.unique(distance[visible]))
            hidden.append(torch.unique(distance[~visible]))
        every, gaps = torch.cat(shown), torch.cat(hidden)
        if not len(gaps):
            return -self.queries, self.keys
        if not len(every) or ((gaps >= every.min()) & (gaps <= every.max())).any():
            return None
        low, high = int(every.min()), int(every.max())
        return low if gaps.min() < low else -self.queries, high if gaps.max() > high else self.keys

    def mask(self) -> torch.Tensor:
        batch, heads = self.full.shape[:2]
        shape = [batch, heads, self.queries, self.keys]
        if math.prod(shape) > _MOST_ELEMENTS:
            raise InputError(
                f"the BlockMask's mask_mod is neither causal nor a window inside its blocks, so it would be "
                f"stored as a mask of {shape}, and the limit is {_MOST_ELEMENTS} elements; describe "
                "documents with offsets, padding with a mask of [batch, 1, 1, keys], or use smaller blocks"
            )
        rows = torch.arange(self.queries, device=self.device)[:, None] // self.height
        columns = torch.arange(self.keys, device=self.device) // self.width
        return (
            create_mask(self.function, batch, heads, self.queries, self.keys, self.device).bool()
            | self.full[:, :, rows, columns]
        )


def _translate(blocks: _Blocks, band: Band) -> Translation:
    size = math.gcd(blocks.height, blocks.width)
    if size % 16:
        raise InputError(f"the BlockMask has blocks of {blocks.height} x {blocks.width}; use multiples of 16")
    rows = torch.arange(0, blocks.queries, size, device=blocks.device)[:, None] // blocks.height
    columns = torch.arange(0, blocks.keys, size, device=blocks.device) // blocks.width
    layout = (blocks.partial | blocks.full)[:, :, rows, columns].contiguous()
    if diagonals := blocks.diagonals():
        low, high = diagonals
        for from_end in (False, True) if band == Band() else (band.from_end,):
            shift = blocks.keys - blocks.queries if from_end else 0
            if low <= shift <= high:
                before, after = (
                    OPEN if low == -blocks.queries else shift - low,
                    OPEN if high == blocks.keys else high - shift,
                )
                return Translation(layout, size, band._replace(from_end=from_end).within(before, after), None)
    return Translation(layout, size, band, blocks.mask())


_cache: weakref.WeakKeyDictionary[Any, tuple[Any, list[Callable[[], bool]], Translation]]
_cache = weakref.WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def translate(source: Any, q: Any, k: Any, band: Band) -> Translation:
    """The BlockMask along with `band`. It is worked out again when a tensor that it depends on changes."""
    tables = [source.kv_num_blocks, source.kv_indices, source.full_kv_num_blocks, source.full_kv_indices]
    if is_fake(source.kv_indices):
        raise InputError("a BlockMask cannot be a model's input; make it an attribute, or pass a layout")
    if (
        len(q.shape) != 4
        or source.kv_num_blocks.dim() != 3
        or (q.shape[2], k.shape[-2]) != source.seq_lengths
    ):
        raise InputError(
            f"the BlockMask is {list(source.shape)}, but q and k are {list(q.shape)} and {list(k.shape)}; "
            "make it for their lengths, with axes for the batch and heads"
        )
    key = (str(q.shape[:2]), band, source.mask_mod, *map(id, tables))
    with _disable_current_modes(), torch._C.DisableTorchFunctionSubclass():  # a trace must not see this work
        if (cached := _cache.get(source)) and cached[0] == key and all(test() for test in cached[1]):
            return cached[2]
        try:
            blocks = _Blocks(source, *q.shape[:2])
            result = _translate(blocks, band)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise InputError(f"cannot evaluate the BlockMask for q of {list(q.shape)}: {error}") from error
        _cache[source] = key, [_watch(x) for x in (*tables, *blocks.reads) if x is not None], result
    return result
