"""What each layer's 8 or 4 bits cost a model's outputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from .._core import probe
from .._runtime.tensor_files import to_numpy
from .subject import Subject
from .values import relative


@dataclasses.dataclass(frozen=True)
class Rounding:
    layer: str
    error: float  # of the outputs, if this layer alone is rounded
    share: float  # of all layers' squared errors, which add up roughly
    clipped: int  # of its input's values, which lie beyond the calibrated range
    values: int


def roundings_of(subject: Subject, inputs: list[Any]) -> list[Rounding]:
    """The largest share first."""
    graph = probe.rounded_one_by_one(subject.graph)
    if graph is None:
        return []
    model = subject.on_cpu(graph)
    rows = [to_numpy(each).tolist() for each in subject.run(model, inputs)]
    total = sum(row[0] for row in rows) or 1
    found = [
        Rounding(port.name.partition(" ")[2], relative(lost, size), lost / total, int(clipped), int(values))
        for port, (lost, size, clipped, values) in zip(model.outputs, rows, strict=True)
    ]
    return sorted(found, key=lambda each: -each.share)


def layers_to_keep(roundings: Sequence[Rounding], error: float, wanted: float) -> list[str]:
    """The fewest whose shares should bring the error down so far."""
    left, kept = 1.0, []
    for each in roundings:
        if left * error**2 <= wanted**2:
            break
        kept.append(each.layer)
        left -= each.share
    return list(dict.fromkeys(kept))
