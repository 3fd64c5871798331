"""A call, and its form: what it has in common with all the others that one compiled model serves."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from ..._compile import compile_with
from ..._runtime.errors import InputError
from ..._runtime.model import Model
from ..modules.calls import Arguments, whole_ranges
from .axes import Axes, name_axes
from .ranges import Range

CONSTANTS = (type(None), bool, int, float, str)


class Call:
    def __init__(self, arguments: Arguments, has_decoder: bool) -> None:
        self.arguments, self._has_decoder = arguments, has_decoder
        self.names: list[str] = []  # of the argument that holds each tensor
        self.tensors: list[torch.Tensor] = []
        kind: list[Any] = []
        for name, value in arguments.items():
            leaves, structure = pytree.tree_flatten(value)
            kind += [name, str(structure)]
            for x in leaves:
                if isinstance(x, torch.Tensor):
                    self.names.append(name)
                    self.tensors.append(x)
                elif not isinstance(x, CONSTANTS):
                    raise InputError(
                        f"argument '{name}' holds a {type(x).__name__}, but a compiled model takes only "
                        "PyTorch's tensors, numbers and strings; "
                        + ("leave it out" if "Cache" in type(x).__name__ else "convert it, or leave it out")
                    )
                kind.append((x.dtype, x.dim()) if isinstance(x, torch.Tensor) else repr(x))
        self.kind = tuple(kind)  # all but the sizes

    def axes(self, counts_images: bool = True) -> list[Axes]:
        shapes = [(name, tuple(x.shape)) for name, x in zip(self.names, self.tensors, strict=True)]
        return name_axes(shapes, self._has_decoder, counts_images)

    def sizes(self) -> dict[str, tuple[str, int]]:
        """Each dimension's size, with the first argument that has it."""
        found: dict[str, tuple[str, int]] = {}
        for argument, x, axes in zip(self.names, self.tensors, self.axes(), strict=True):
            for name, size in zip(axes, x.shape, strict=True):
                found.setdefault(name, (argument, size))
        return found

    def like(self, batch: Any) -> Any:
        """A batch of calibration, with this call's constants and without the tensors that it lacks."""
        if not isinstance(batch, Mapping):
            return batch
        constants = {name: x for name, x in self.arguments.items() if name not in self.names}
        return constants | {name: x for name, x in batch.items() if name in self.names}

    def replaced(self, tensors: list[torch.Tensor]) -> Arguments:
        each = iter(tensors)
        return pytree.tree_map_only(torch.Tensor, lambda _: next(each), self.arguments)  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)
class Form:
    kind: tuple[Any, ...]
    shapes: tuple[tuple[int | str, ...], ...]
    ranges: Mapping[str, Range]

    @staticmethod
    def of(call: Call, ranges: Mapping[str, Range], counts_images: bool = True) -> Form:
        """The axes that have a range are dynamic."""
        wide = {name: (low, high) for name, (low, high) in ranges.items() if low < high}
        shapes = tuple(
            tuple(name if name in wide else size for name, size in zip(axes, x.shape, strict=True))
            for x, axes in zip(call.tensors, call.axes(counts_images), strict=True)
        )
        return Form(call.kind, shapes, {name: wide[name] for name in wide if any(name in x for x in shapes)})

    def compile(self, twin: torch.nn.Module, call: Call, options: Mapping[str, Any]) -> Model:
        """The caller then sets the weights."""
        dims = {name: Dim(name, min=low, max=high) for name, (low, high) in self.ranges.items()}
        dynamic_shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        device = next(twin.parameters()).device
        batches = options.get("calibration")
        if batches is not None:
            options = {**options, "calibration": [call.like(batch) for batch in batches]}
        # A call may come in inference mode, whose tensors cannot be traced.
        with torch.inference_mode(False), whole_ranges():
            examples = [x.detach().to(device, copy=True) for x in call.tensors]
            for example, shape in zip(examples, self.shapes, strict=True):
                dynamic_shapes[example] = {i: dims[x] for i, x in enumerate(shape) if isinstance(x, str)}
            return compile_with(
                twin,
                kwargs=call.replaced(examples),
                dynamic_shapes=dynamic_shapes,
                keeps_state=False,
                with_weights=options["check"] or batches is not None,  # which need them
                **options,
            )
