"""What the user tells the backend, and where it answers."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import torch

from ... import _core
from ..._compile import NARROW, compile_with
from ..._core.graph import Graph
from ..._runtime.errors import CompileError
from ..._runtime.model import Model
from ..._runtime.tensors import device_name

log = logging.getLogger("ingot")


@dataclasses.dataclass(frozen=True)
class Options:
    target: str | None = None
    precision: str | None = None
    device: Any = None
    prepare_weights: bool = False
    weight_precision: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise CompileError(f"the backend has no option {unknown[0]!r}; its options are {names}")
        options = cls(**given)
        # Later, a bad option would look like a graph that Ingot cannot compile, and leave it to PyTorch.
        # With a target it asks no GPU's driver, which a graph on the CPU must leave alone.
        _core.resolve_target(str(options.target or "cpu"), str(options.precision or ""), "")
        if options.weight_precision not in (None, "int8", "fp8", "int4"):
            raise CompileError(f"weight_precision is {options.weight_precision!r}; use int8, fp8 or int4")
        is_narrow = options.precision in NARROW or options.weight_precision is not None
        return dataclasses.replace(options, prepare_weights=True) if is_narrow else options

    def compile(self, graph: Graph, home: torch.device, parameters: int) -> Model:
        """By default the model runs where the tensors are. So many of the last inputs are `parameters`."""
        device = self.device or (device_name(home) if home.type == "cuda" or not self.target else None)
        notes = {"parameters": str(parameters)}
        return compile_with(
            graph,
            target=self.target,
            precision=self.precision,
            weight_precision=self.weight_precision,
            device=device,
            notes=notes,
        )
