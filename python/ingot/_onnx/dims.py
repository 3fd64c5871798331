"""Gives the inputs of an ONNX model their shapes, over the ranges that the user chose."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from .._core import graph as core
from .._runtime.arguments import checked_range
from .._runtime.errors import CompileError
from .._runtime.model import Port
from .._runtime.tensor_files import read_inputs
from .file import ModelFile

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def _as_identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    return text if _IDENTIFIER.fullmatch(text) else name if name[:1].isalpha() else f"dim_{name}"


def _axes_of(port: onnx.ValueInfoProto) -> list[int | str]:
    if not port.type.HasField("tensor_type"):
        raise CompileError(f"input '{port.name}' is not a tensor; export the model with tensors for inputs")
    if not port.type.tensor_type.HasField("shape"):
        raise CompileError(f"input '{port.name}' has no shape, not even a rank; declare one in the model")
    axes: list[int | str] = []
    for axis, dim in enumerate(port.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            axes.append(dim.dim_value)
        else:  # converters write "?" or "-1" for any size, and do not mean that those are equal
            is_named = _IDENTIFIER.search(dim.dim_param) and dim.dim_param != "None"
            axes.append(dim.dim_param if is_named else _as_identifier(f"{port.name}_{axis}"))
    return axes


def input_shapes(
    graph: core.Graph, ports: Sequence[onnx.ValueInfoProto], dims: Any
) -> list[list[int | core.Size]]:
    """Declares the dimensions. A name such as "past + seq" is that sum, unless it is given a range itself."""
    ranges = {_as_identifier(str(name)): checked_range(name, each) for name, each in (dims or {}).items()}
    shapes = [_axes_of(port) for port in ports]
    texts = list(dict.fromkeys(axis for shape in shapes for axis in shape if isinstance(axis, str)))
    sizes: dict[str, core.Size] = {}
    declared: dict[str, core.Size] = {}

    def declare(name: str) -> core.Size:
        if name not in declared:
            declared[name] = graph.dim(name, *ranges.get(name, (1, 64)))  # a missing range is reported below
        return declared[name]

    for text in texts:
        names = [name for name in _IDENTIFIER.findall(text) if name not in ("min", "max")]
        if _as_identifier(text) not in ranges and all(name in texts or name in ranges for name in names):
            for name in names:
                declare(name)
            with contextlib.suppress(CompileError):
                sizes[text] = core.parse_size(graph, text)
        if text not in sizes:
            sizes[text] = declare(_as_identifier(text))

    if unknown := [name for name in ranges if name not in declared]:
        have = f"its dynamic dimensions are {list(declared)}" if declared else "its inputs have fixed shapes"
        raise CompileError(f"dims names {unknown}, which the model lacks; {have}")
    if missing := [name for name in declared if name not in ranges]:
        subject = f"dimension '{missing[0]}' has" if len(missing) == 1 else f"the dimensions {missing} have"
        example = {name: ranges.get(name, (1, 64)) for name in declared}
        raise CompileError(
            f"{subject} no range, and memory is planned for the largest size; pass dims={example} with your "
            "own limits"
        )
    return [[sizes[axis] if isinstance(axis, str) else axis for axis in shape] for shape in shapes]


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
