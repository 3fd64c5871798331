"""Compiles a part for one form of call, without its weights."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._compile import NARROW, compile_with, declared_layers
from ..._core.graph import Graph
from ..._runtime.errors import CompileError
from ..._runtime.model import Model
from ..modules import architecture
from .call import Call
from .form import Form
from .library import FOLLOWED
from .precision import wide

log = logging.getLogger("ingot")


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str
    module: nn.Module
    form: Form
    call: Call  # any of that form
    cast: torch.dtype | None  # as in `Component`
    precision: str | None
    samples: list[Call]  # to calibrate on

    def compile(
        self, target: str, device: str | None, home: torch.device, lend: Callable[[list[Model]], None]
    ) -> list[Model]:
        """The model, after that of its hoisted work if any. `lend` gives models weights, for calibrating."""
        with torch.inference_mode(False):
            twin = architecture.skeleton(self.module, self.cast)
            (*setups, step), metadata = self.form.trace(twin, self.call, target)

        def build(graph: Graph, precision: str | None, **options: Any) -> Model:
            kept = declared_layers(twin, [graph], precision or "")
            options |= {"target": target, "device": device, "precision": precision, "keep_fp32": kept}
            return compile_with(graph, keeps_state=False, **options)

        in_16_bits = wide(self.precision, self.call.dtype)
        hoisted = [build(graph, in_16_bits, notes={FOLLOWED: ""}) for graph in setups]

        def batch(sample: Call, observer: Model) -> list[torch.Tensor]:
            if sample is self.samples[0]:
                lend([*hoisted, observer])
            inputs = self.form.inputs(sample, home)
            return inputs + [x for model in hoisted for x in model.run(inputs)]

        batches = [functools.partial(batch, each) for each in self.samples] or None
        try:
            model = build(step, self.precision, notes=metadata, calibration=batches)
        except CompileError as error:
            if self.precision not in NARROW or self.samples:
                raise
            model = build(step, in_16_bits, notes=metadata)
            log.warning("Ingot keeps %s in 16 bits: %s", self.name, error)
        return [*hoisted, model]
