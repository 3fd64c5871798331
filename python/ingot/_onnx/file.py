"""Reads an ONNX model and the data of its tensors."""

import graphlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from .._runtime.errors import CompileError, FileError
from .._runtime.files import path_text

NIBBLES = (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH)


def _calls(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[str, str, str]]:
    for node in nodes:
        yield node.domain, node.op_type, node.overload
        for graph in subgraphs(node):
            yield from _calls(graph.node)


def _tensors_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.type == attribute.TENSOR)
        for subgraph in subgraphs(node):
            yield from _tensors_in(subgraph)


class ModelFile:
    """A model with its local functions inlined. External data is read as it is asked for."""

    def __init__(self, source: Any) -> None:
        self._path = None if isinstance(source, onnx.ModelProto) else Path(path_text(source))
        self.model: onnx.ModelProto = source if self._path is None else self._read(self._path)
        if not self.model.graph.output or not self.model.opset_import:
            raise self.damaged("it lacks outputs or an opset, so it is truncated or not an ONNX model")
        if self.model.functions:
            self._inline()

    def damaged(self, reason: str) -> FileError:
        return FileError(f"cannot read {repr(str(self._path)) if self._path else 'the model'}: {reason}")

    def _read(self, path: Path) -> onnx.ModelProto:
        try:
            return onnx.load_model(path, format="protobuf", load_external_data=False)
        except OSError as error:
            raise self.damaged(error.strerror or str(error)) from error
        except Exception as error:  # protobuf's own
            raise self.damaged(f"it is truncated or not an ONNX model ({error})") from error

    def _inline(self) -> None:
        calls = {
            (each.domain, each.name, each.overload): set(_calls(each.node)) for each in self.model.functions
        }
        try:
            graphlib.TopologicalSorter(calls).prepare()
            self.model = onnx.inliner.inline_local_functions(self.model)
        except graphlib.CycleError as error:
            raise self.damaged(f"its function '{error.args[1][0][1]}' calls itself") from None
        except Exception as error:  # the inliner has no type of its own
            raise CompileError(f"cannot inline the model's local functions: {error}") from error

    def data_files(self) -> set[Path]:
        """Those that hold its external data."""
        entries = (entry for tensor in _tensors_in(self.model.graph) for entry in tensor.external_data)
        return {self._path.parent / x.value for x in entries if x.key == "location"} if self._path else set()

    def bytes_of(self, tensor: onnx.TensorProto) -> Any:
        """The tensor's elements as a vector of uint8. Those of 4 bits stay packed."""
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"its shape is {list(tensor.dims)}")
            count, is_packed = math.prod(tensor.dims), tensor.data_type in NIBBLES
            width = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            if tensor.data_location == tensor.EXTERNAL:
                return self._external_bytes(tensor, (count + 1) // 2 if is_packed else count * width)
            if is_packed:
                return np.array(bytearray(tensor.raw_data or list(tensor.int32_data)), np.uint8)
            return np.ascontiguousarray(onnx.numpy_helper.to_array(tensor)).reshape(-1).view(np.uint8)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise self.damaged(f"tensor '{tensor.name}' is damaged: {error}") from error

    def _external_bytes(self, tensor: onnx.TensorProto, size: int) -> Any:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = fields.get("location", ""), int(fields.get("offset", 0))
        where = f"the data of tensor '{tensor.name}' is in '{location}'"
        if self._path is None:
            raise self.damaged(f"{where}; pass the model's path, or load it with its external data")
        path = Path(os.path.realpath(self._path.parent / location))
        # Hugging Face's cache links a model and its data alike into another folder.
        folders = (os.path.realpath(self._path.parent), os.path.dirname(os.path.realpath(self._path)))
        if (
            os.path.isabs(location)
            or ".." in Path(location).parts
            or not any(map(path.is_relative_to, folders))
        ):
            raise self.damaged(f"{where}, which is outside the model's folder; save it beside the model")
        if not os.path.isfile(path):
            raise self.damaged(f"{where}, which is missing; put it beside the model")
        if offset < 0 or int(fields.get("length", size)) != size:
            raise ValueError(f"it has {size} bytes, but its external data is {fields}")
        try:
            if (have := path.stat().st_size) < offset + size:
                raise self.damaged(f"{where}, which is truncated: it has {have} bytes of {offset + size}")
            return np.fromfile(path, np.uint8, size, offset=offset)
        except OSError as error:
            raise self.damaged(f"{where}: {error.strerror}") from error
