"""What a compiled model holds, as plain data."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from .._runtime.model import Model, head_of, plan_of
from .subject import recipe_of


def launches_of(model: Model, sizes: Mapping[str, int]) -> list[dict[str, Any]]:
    """Numbered from 1. A dimension that `sizes` leaves out is at its largest."""
    launches = plan_of(model).launches_at(sizes)
    for number, launch in enumerate(launches, 1):
        # A summary looks like "matmul + add, [8, 16] x [4, 16]" or "group: 2 x matmul".
        launch.update(number=number, kind=re.split(r"[,:]| \+ ", launch["summary"])[0])
        if launch["name"].startswith("ingot_pointwise") and launch["kind"] not in ("copy", "group"):
            launch["kind"] = "pointwise"
    return launches


def contents_of(model: Model, sizes: Mapping[str, int] | None = None) -> dict[str, Any]:
    plan, weights = plan_of(model), head_of(model).weights
    return {
        "target": model.target,
        "entry": plan.entry,
        "entries": model.entries,
        "generation": model.generation and dataclasses.asdict(model.generation),
        "options": dataclasses.asdict(recipe_of(model)),
        "dims": model.dims,
        "guards": plan.guards,
        "inputs": [dataclasses.asdict(port) for port in model.inputs],
        "outputs": [dataclasses.asdict(port) for port in model.outputs],
        "state": [dataclasses.asdict(port) for port in model.state],
        "weights": [{"names": names, "dtype": dtype, "shape": shape} for names, dtype, shape in weights],
        "weight_elements": sum(math.prod(shape) for _, _, shape in weights),
        "memory": dataclasses.asdict(model.memory),
        "launches": launches_of(model, sizes or {}),
    }
