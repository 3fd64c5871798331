"""Nested tensors among a module's examples. It is traced on padded ones, and a pass packs the graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim

from .._runtime.errors import CompileError, InputError
from .._runtime.nested import is_nested, jagged_axis, same_sequences


@dataclasses.dataclass(frozen=True)
class Jagged:
    axes: dict[int, int]  # by flat position among the inputs
    name: str  # of the jagged dimension
    offsets_type: torch.dtype


def pad_examples(leaves: list[Any], specs: list[dict[int, Any]], dims: Mapping[str, Any]) -> Jagged | None:
    """Replaces the nested tensors in `leaves`, and gives their entries of `specs` the same two `Dim`s."""
    try:
        axes = {i: jagged_axis(f"input {i}", x) for i, x in enumerate(leaves) if is_nested(x)}
    except InputError as error:
        raise CompileError(str(error)) from None
    if not axes:
        return None
    first = leaves[min(axes)]
    if not all(same_sequences(first, leaves[i]) for i in axes):
        raise CompileError(
            "the nested tensors have different offsets, and a model has one jagged dimension; take values "
            "and offsets as separate inputs, and pass them to ingot.attention"
        )
    given = next((dim for i, axis in axes.items() if isinstance(dim := specs[i].get(axis), Dim)), None)
    name = given.__name__ if given else "jagged"
    longest = given.max if given else max(first.offsets().diff().tolist(), default=0)
    match dims.get(name):
        case (int(), int(most)):
            longest = min(most, longest) if given else most
    # PyTorch takes a jagged size to be at least 2 in comparisons, whatever the sequences' lengths.
    length = Dim(name, min=2, max=max(longest, 3) if longest < 2**62 else None)
    batch = next((specs[i][0] for i in axes if specs[i].get(0)), None)
    for i, axis in axes.items():
        shape = [2 if at == axis else size for at, size in enumerate(leaves[i].shape)]
        leaves[i] = torch.empty(shape, dtype=leaves[i].dtype, device=leaves[i].device)
        specs[i] = {**specs[i], 0: batch, axis: length}
    return Jagged(axes, name, first.offsets().dtype)
