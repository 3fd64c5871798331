"""Compares outputs with their reference, and every value that a graph stores with the same in fp32."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core import probe
from .._core.graph import Graph
from .._runtime.tensor_files import to_numpy
from .subject import Subject

FLOAT16_MAX = 65504
_OF_NO_LAYER = ("", "remove_padding")  # the second marks what that pass adds, which keep_fp32 cannot name


@dataclasses.dataclass(frozen=True)
class OutputError:
    name: str
    dtype: str
    shape: list[int]
    reference_shape: list[int]
    error: float  # relative L2; for integers and booleans, the share that differs
    max_difference: float
    not_finite: int = 0  # elements that differ, and are infinite or NaN on either side
    not_compared: int = 0  # elements that are NaN on both

    def is_within(self, tolerance: float) -> bool:
        return self.error <= tolerance


def relative(squared_difference: float, squared_reference: float) -> float:
    """Against a reference of zeros, the error is absolute."""
    return math.sqrt(squared_difference / (squared_reference or 1))


def compare(name: str, dtype: str, got: Any, expected: Any) -> OutputError:
    described = name, dtype, list(got.shape), list(expected.shape)
    if got.shape != expected.shape:
        return OutputError(*described, math.inf, math.inf)
    a, b = (np.asarray(each, np.float64).ravel() for each in (got, expected))
    if "float" not in dtype:
        share = int(np.count_nonzero(got != expected)) / max(got.size, 1)
        return OutputError(*described, share, float(np.abs(a - b).max(initial=0)))
    finite = np.isfinite(a) & np.isfinite(b)
    both_nan = np.isnan(a) & np.isnan(b)
    if lost := int(np.count_nonzero(~finite & (a != b) & ~both_nan)):
        return OutputError(*described, math.inf, math.inf, lost)
    difference, b = a[finite] - b[finite], b[finite]
    error = relative(float(difference @ difference), float(b @ b))
    return OutputError(*described, error, float(np.abs(difference).max(initial=0)), 0, int(both_nan.sum()))


@dataclasses.dataclass(frozen=True)
class Value:
    layers: list[str]
    operation: str
    dtype: str
    sources: list[int]  # the values that it is computed from
    is_output: bool
    error: float  # relative L2, of its finite elements
    peak: float  # the greatest magnitude in fp32
    lost: int  # elements that are finite only in fp32


def measure(subject: Subject, graph: Graph, inputs: list[Any]) -> list[Value]:
    """In the order that they are computed."""
    described = probe.values(graph)
    if not described:
        return []
    results = subject.run(subject.on_cpu(probe.compared_with_widened(graph)), inputs)
    values = []
    for description, result in zip(described, results, strict=True):
        differences, squares, peak, lost = to_numpy(result).tolist()
        values.append(Value(*description, relative(differences, squares), peak, int(lost)))
    return values


def harmful(values: Sequence[Value], tolerance: float) -> list[int]:
    """The wrong values that reach an output through other wrong ones.

    That leaves out a mask that becomes minus infinity, or an error that a later layer damps.
    """
    reaching = {i for i, value in enumerate(values) if value.is_output}
    found = []
    for i in reversed(range(len(values))):
        if i in reaching and (values[i].lost or values[i].error > tolerance):
            found.append(i)
            reaching.update(values[i].sources)
    return found[::-1]


def suspects(values: Sequence[Value], wrong: Sequence[int], reach: int) -> list[str]:
    """The layers whose rounding may be behind the first wrong value, up to `reach` steps before it."""
    first = wrong[0]
    too_large = {i for i in wrong if values[i].lost and values[i].peak > FLOAT16_MAX}
    if first in too_large:
        # A reader would round its operand to fp16 again.
        readers = {i for i, value in enumerate(values) if too_large.intersection(value.sources)}
        chosen, reach = too_large | readers, reach - 1
    else:
        chosen = {first}
    before = {first}
    for _ in range(reach):
        before |= {source for i in before for source in values[i].sources}
    layers = (layer for i in sorted(chosen | before) for layer in values[i].layers)
    return [layer for layer in dict.fromkeys(layers) if layer not in _OF_NO_LAYER]
