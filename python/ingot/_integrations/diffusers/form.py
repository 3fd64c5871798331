"""What a call has in common with all the others that one model serves."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from ..._compile import compile_with
from ..._runtime.model import Model
from ..modules.calls import Arguments, whole_ranges
from .calls import Axis, Calls


@dataclasses.dataclass(frozen=True)
class _Tensor:
    dtype: torch.dtype
    shape: tuple[int | Axis, ...]
    is_channels_last: bool


@dataclasses.dataclass(frozen=True)
class Form:
    dtype: torch.dtype
    precision: str | None
    dimensions: dict[str, tuple[int, int]]
    arguments: Arguments  # with a _Tensor for each tensor

    @staticmethod
    def of(arguments: Arguments, calls: Calls, dtype: torch.dtype, precision: str | None) -> Form:
        """Raises if a size is out of range."""
        dimensions = calls.dimensions()

        def describe(name: str, x: torch.Tensor) -> _Tensor:
            axes = calls.axes(name, x, arguments)
            for i, axis in axes.items():
                (low, high), size = dimensions[axis.dimension], x.shape[i] // axis.scale
                if axis.level == 0 and not low <= size <= high:
                    raise calls.ranges.refuse(axis.dimension, -(-size // calls.copies) if i == 0 else size)
            shape = tuple(axes.get(i, size) for i, size in enumerate(x.shape))
            return _Tensor(x.dtype, shape, x.dim() == 4 and name.endswith(("residual", "residuals")))

        described = {
            name: pytree.tree_map_only(torch.Tensor, functools.partial(describe, name), arguments[name])
            for name in sorted(arguments, key=lambda name: (name != "sample", name))  # others derive from it
        }
        return Form(dtype, calls.precision(precision, dtype), dimensions, described)

    def _range(self, axis: Axis) -> list[int]:
        return [-(-end >> axis.level) for end in self.dimensions[axis.dimension]]

    def compile(self, module: torch.nn.Module, target: str, device: str | None) -> Model:
        dims: dict[str, Any] = {}
        formulas: dict[str, Any] = {}
        dynamic_shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]

        def dim(axis: Axis) -> Any:
            low, high = self._range(axis)
            if low == high:
                return Dim.STATIC
            name = axis.dimension + (f"_{axis.level}" if axis.level else "")
            if axis.level:
                formulas[name] = f"({axis.dimension} + {2**axis.level - 1}) // {2**axis.level}"
            root = dims.setdefault(name, Dim(name, min=low, max=high))
            return root * axis.scale if axis.scale > 1 else root

        def example(x: _Tensor) -> torch.Tensor:
            shape = [each if isinstance(each, int) else self._range(each)[1] * each.scale for each in x.shape]
            order = torch.channels_last if x.is_channels_last else torch.contiguous_format
            tensor = torch.empty(shape, dtype=x.dtype, memory_format=order)
            dynamic_shapes[tensor] = {
                i: dim(each) for i, each in enumerate(x.shape) if isinstance(each, Axis)
            }
            return tensor

        arguments = pytree.tree_map_only(_Tensor, example, self.arguments)
        with whole_ranges():
            return compile_with(
                module,
                kwargs=arguments,
                dynamic_shapes=dynamic_shapes,
                dims=formulas,
                target=target,
                precision=self.precision,
                device=device,
                keeps_state=False,
                with_weights=False,
            )
