"""Which requests share a run, and how their tensors are joined and cut apart again."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ... import _core
from .source import Source

# A run may hold this many times its requests' own tokens.
_MOST_GROWTH = 1.5
# A run with no more tokens than this costs mostly its pass over the weights, so any padding is cheaper than
# another run.
_FREE_TOKENS = 128


class Unbatchable(Exception):
    """Why requests cannot share a run."""


@dataclasses.dataclass(frozen=True)
class Axes:
    """Those of an input or output that differ between requests."""

    joined: int | None  # None if all requests have the same tensor
    is_packed: bool  # `joined` counts packed tokens, not rows
    padded: list[int]


@dataclasses.dataclass(frozen=True)
class Member:
    """A request that can join those with an equal key."""

    inputs: Sequence[Any]
    key: Hashable
    rows: int
    length: int  # 0 for a model that is not padded
    tokens: int  # 0 for a model without packed inputs


@dataclasses.dataclass(frozen=True)
class Batching:
    """What src/analysis/joining.h has proved of a file, in a form that travels to the replicas."""

    dim: str
    most_rows: int
    inputs: list[Axes]
    outputs: list[Axes]
    tokens: str
    most_tokens: int
    offsets: int | None
    length: str
    mask: int | None
    summary: str

    def member(self, inputs: Sequence[Any], dims: Mapping[str, int]) -> Member | None:
        """None for a request that must run alone."""
        rows, length, tokens = 0, dims.get(self.length, 0), dims.get(self.tokens, 0)
        if self.offsets is None:
            rows = dims[self.dim]
        elif (ends := inputs[self.offsets]).size and ends[0] == 0 and ends[-1] == tokens:
            rows = len(ends) - 1
        if rows == 0:
            return None
        free = {self.dim, self.tokens}
        if length and (self.mask is None or (inputs[self.mask] == 1).any(1).all()):
            free.add(self.length)
        sizes = tuple(size for size in dims.items() if size[0] not in free)
        shared = (x.tobytes() for x, axes in zip(inputs, self.inputs, strict=True) if axes.joined is None)
        return Member(inputs, (sizes, *shared), rows, length, tokens)

    def runs(self, members: Sequence[Member]) -> Iterator[list[int]]:
        """Parts members of one key into runs, as indices. Neighbours in length go together."""
        run: list[int] = []
        rows = tokens = unpadded = 0
        for i in sorted(range(len(members)), key=lambda i: -members[i].length):
            new = members[i]
            rows, tokens, unpadded = rows + new.rows, tokens + new.tokens, unpadded + new.rows * new.length
            if run and (
                rows > self.most_rows
                or tokens > self.most_tokens
                or rows * members[run[0]].length > max(_MOST_GROWTH * unpadded, _FREE_TOKENS)
            ):
                yield run
                run, rows, tokens, unpadded = [], new.rows, new.tokens, new.rows * new.length
            run.append(i)
        yield run

    def join(self, members: Sequence[Member]) -> list[Any]:
        longest, joined = max(member.length for member in members), []
        for i, axes in enumerate(self.inputs):
            parts = [member.inputs[i] for member in members]
            if i == self.offsets:
                joined.append(_chained(parts))
            elif axes.joined is None:
                joined.append(parts[0])
            else:
                joined.append(_stacked(parts, axes.padded, longest))
        return joined

    def split(self, outputs: Sequence[Any], members: Sequence[Member]) -> list[list[Any]]:
        """The outputs of each member, as views."""
        shares: list[list[Any]] = [[] for _ in members]
        for y, axes in zip(outputs, self.outputs, strict=True):
            counts = [member.tokens if axes.is_packed else member.rows for member in members]
            each = 0 if axes.joined is None else y.shape[axes.joined] // max(sum(counts), 1)
            start = 0
            for member, count, share in zip(members, counts, shares, strict=True):
                index = [slice(member.length if axis in axes.padded else None) for axis in range(y.ndim)]
                if axes.joined is not None:
                    index[axes.joined] = slice(start, start := start + count * each)
                share.append(y[(*index, ...)])
        return shares


def _stacked(parts: Sequence[Any], padded: Sequence[int], longest: int) -> Any:
    shape = [longest if axis in padded else size for axis, size in enumerate(parts[0].shape)]
    whole, start = np.zeros([sum(map(len, parts)), *shape[1:]], parts[0].dtype), 0
    for x in parts:
        whole[(slice(start, start := start + len(x)), *map(slice, x.shape[1:]))] = x
    return whole


def _chained(offsets: Sequence[Any]) -> Any:
    """Offsets that decrease still do, even where they wrap, so the run refuses them."""
    steps = np.concatenate([offsets[0][:1], *map(np.diff, offsets)])
    return steps.cumsum(dtype=steps.dtype)


def _summary(source: Source, joining: Mapping[str, Any], padding_refusal: str) -> str:
    summary = f"batching up to {joining['most_rows']} rows along '{joining['dim']}'"
    if joining["tokens"]:
        summary += f", packed along '{joining['tokens']}'"
    if joining["length"]:
        summary += f", padded along '{joining['length']}'"
    if joining["mask"] is not None:
        summary += f" where each row of '{source.inputs[joining['mask']].name}' has a 1"
    if padding_refusal:
        summary += f"\nnot padding: {padding_refusal}"
    return summary


def plan_batching(source: Source, most_rows: int | None = None, assume: bool = False) -> Batching:
    """Raises Unbatchable. With `assume`, the user vouches that rows are independent."""
    for port in source.outputs:
        if any(str(size).startswith("<=") for size in port.shape):
            raise Unbatchable(f"the size of output '{port.name}' depends on the data")
    joining = _core.load_without_device(source.path).plan.joining(assume)
    if refusal := joining.pop("refusal"):
        raise Unbatchable(refusal)
    joining["most_rows"] = min(joining["most_rows"], most_rows or joining["most_rows"])
    if joining["most_rows"] <= 1:
        raise Unbatchable("a batch is limited to 1 row")
    for role in ("inputs", "outputs"):
        joining[role] = [Axes(*port) for port in joining[role]]
    summary = _summary(source, joining, joining.pop("padding_refusal"))
    most_tokens = source.dims[joining["tokens"]][1] if joining["tokens"] else 0
    return Batching(**joining, most_tokens=most_tokens, summary=summary)
