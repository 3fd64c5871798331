"""Bounds an ONNX model's dimensions by the one call that `ingot verify` makes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from .._onnx.dims import _as_identifier, _axes_of
from .._onnx.file import ModelFile
from .._runtime.model import Port
from .._runtime.tensor_files import read_inputs


def implied_bounds(
    path: str, inputs: Sequence[str], sizes: Mapping[str, int], given: Mapping[str, tuple[int, int]]
) -> dict[str, tuple[int, int]]:
    """`given`, and for every other dimension the size that it has in `sizes` or in the files of `inputs`."""
    found = dict(sizes)
    if inputs:
        graph = ModelFile(path).model.graph
        weights = {tensor.name for tensor in graph.initializer}
        ports = [Port(x.name, "", tuple(_axes_of(x))) for x in graph.input if x.name not in weights]
        tensors = read_inputs(inputs, ports)
        axes = {axis for port in ports for axis in port.shape}
        for port in (port for port in ports if port.name in tensors):
            for axis, size in zip(port.shape, tensors[port.name].shape, strict=False):
                names = re.findall(r"[A-Za-z_]\w*", str(axis))
                # One such as "past + seq" follows from the others.
                if isinstance(axis, str) and (names == [axis] or not axes.issuperset(names)):
                    found.setdefault(_as_identifier(axis), size)
    return {name: (size, size) for name, size in found.items()} | dict(given)
