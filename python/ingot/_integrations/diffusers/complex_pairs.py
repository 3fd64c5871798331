"""Traces the complex numbers of a rotary embedding as pairs of reals, since a graph has no complex type."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..._torch import patches


def _axis(dim: int) -> int:
    return dim - 1 if dim < 0 else dim


class Pairs:
    """A complex tensor. What it lacks raises, and so leaves the part to PyTorch."""

    def __init__(self, real: torch.Tensor) -> None:
        self._real = real  # its last axis has the two parts

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.view_as_real:
            return args[0]._real
        return _cat(*args, **(kwargs or {})) if func is torch.cat else NotImplemented

    @property
    def shape(self) -> torch.Size:
        return self._real.shape[:-1]

    @property
    def device(self) -> torch.device:
        return self._real.device

    def __mul__(self, other: Pairs) -> Pairs:
        # With each pair swapped, this is the form that diffusers' real rotary embeddings have.
        a, b = self._real.unbind(-1)
        return Pairs(self._real * other._real[..., :1] + torch.stack([-b, a], -1) * other._real[..., 1:])

    def __getitem__(self, index: Any) -> Pairs:
        if (
            isinstance(index, slice)
            and index.stop is index.step is None
            and index.start is not None
            and index.start < 0
        ):
            # A slice would clamp its start, to a size that the graph cannot prove the same.
            return Pairs(self._real.narrow(0, self.shape[0] + index.start, -index.start))
        index = index if isinstance(index, tuple) else (index,)
        return Pairs(self._real[(*index, slice(None))])

    def reshape(self, *shape: Any) -> Pairs:
        return Pairs(self._real.reshape(*(shape[0] if isinstance(shape[0], Sequence) else shape), 2))

    view = reshape

    def expand(self, *shape: Any) -> Pairs:
        return Pairs(self._real.expand(*(shape[0] if isinstance(shape[0], Sequence) else shape), 2))

    def unsqueeze(self, dim: int) -> Pairs:
        return Pairs(self._real.unsqueeze(_axis(dim)))

    def split(self, sizes: Any, dim: int = 0) -> tuple[Pairs, ...]:
        return tuple(map(Pairs, torch.split(self._real, sizes, _axis(dim))))

    def to(self, device: Any) -> Pairs:
        return Pairs(self._real.to(torch.device(device)))

    def clone(self) -> Pairs:
        return self  # nothing can write to it

    contiguous = clone


def _cat(tensors: Sequence[Pairs], dim: int = 0) -> Pairs:
    return Pairs(torch.cat([each._real for each in tensors], _axis(dim)))


def as_pairs(twin: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Changes the tables that a copy of a module holds, and while it lasts, what makes complex tensors."""
    for layer in twin.modules():
        tables = {
            name: x for name, x in vars(layer).items() if isinstance(x, torch.Tensor) and x.is_complex()
        }
        vars(layer).update(
            {name: Pairs(torch.view_as_real(x).to("cpu", copy=True)) for name, x in tables.items()}
        )
    return patches.VIEW_AS_COMPLEX.applied(lambda _, real: Pairs(real))
