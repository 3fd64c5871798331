"""The ONNX front end. It transcribes nodes; what each operator means is decided in C++."""

import collections
import functools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import onnx

from .. import custom
from .._core import graph as core
from .._runtime.errors import CompileError
from .control import CONTROL, Call, Subgraph
from .dims import input_shapes
from .file import NIBBLES, ModelFile, subgraphs
from .order import name_of, needed_nodes, outer_names

OLDEST_OPSET, NEWEST_OPSET = 11, 29

_Import = Callable[[Call], list[Any]]
_Values = MutableMapping[str, Any]  # by name: a tensor, or a list of them for a sequence


@functools.cache
def operators() -> dict[str, list[str]]:
    """Those that Ingot supports, each with the attributes that it knows. Another domain is a prefix."""
    control = {name: attributes.split() for name, (_, attributes) in CONTROL.items()}
    return dict(sorted({**core.onnx_operators(), **control}.items()))


@functools.cache
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


def _check_signature(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> None:
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise CompileError(f"it cannot have {len(node.input)} inputs")
    declared, given = schema.attributes, {each.name: each.type for each in node.attribute}
    for name, kind in given.items():
        if name not in declared or name not in operators()[node.op_type]:
            raise CompileError(f"the attribute '{name}' is not supported")
        expected: Any = declared[name].type  # its stub lacks what an enum has
        if kind != expected.value:
            raise CompileError(f"the attribute '{name}' must be of type {expected.name}")
    if missing := [name for name, each in declared.items() if each.required and name not in given]:
        raise CompileError(f"the attribute '{missing[0]}' is missing")


def _dtype(role: str, name: str, code: int) -> str:
    try:
        if code == onnx.TensorProto.FLOAT8E4M3FN and role != "tensor":
            raise CompileError(f"the type float8e4m3fn is not supported for an {role}; cast it in the model")
        return core.onnx_dtype(code)
    except CompileError as error:
        raise CompileError(f"{role} '{name}': {error}") from None


class _Transcriber:
    def __init__(self, file: ModelFile) -> None:
        self.file, self.graph = file, core.Graph()
        self.importer = core.OnnxImporter(self.graph)
        opsets = [each.version for each in file.model.opset_import if each.domain in ("", "ai.onnx")]
        self.opset = max(opsets, default=OLDEST_OPSET)
        if self.opset > onnx.defs.onnx_opset_version():
            raise CompileError(
                f"the model has opset {self.opset}, but onnx {onnx.__version__} knows "
                f"{onnx.defs.onnx_opset_version()} at most; run: pip install --upgrade onnx"
            )
        self.find = functools.cache(self._find)

    def _find(self, domain: str, op_type: str) -> tuple[_Import, onnx.defs.OpSchema | None] | str:
        """How to import an operator, and the schema that its nodes must fit. If there is no way, its name."""
        if domain not in ("", "ai.onnx"):
            name = f"{domain}::{op_type}"
            if custom._is_bound(name):
                return functools.partial(self._add_custom, name), None
            return (functools.partial(self._add_foreign, name), None) if name in operators() else name
        schema = _schema(op_type, self.opset)
        if schema is None or op_type not in operators():
            return op_type
        version, oldest = schema.since_version, _schema(op_type, OLDEST_OPSET)
        if version > NEWEST_OPSET or (oldest is not None and version < oldest.since_version):
            return f"{op_type} of opset {self.opset}"
        if op_type in CONTROL:
            return CONTROL[op_type][0], schema
        add = self.importer.add
        return lambda call: add(op_type, version, call.inputs, call.attributes, call.used, call.layer), schema

    def _add_foreign(self, name: str, call: Call) -> list[Any]:
        """An operator that onnx has no schema of."""
        if unknown := [each for each in call.attributes if each not in operators()[name]]:
            raise CompileError(f"the attribute '{unknown[0]}' is not supported")
        return self.importer.add(name, 1, call.inputs, call.attributes, call.used, call.layer)

    def _add_custom(self, name: str, call: Call) -> list[Any]:
        results = custom._apply(self.graph, name, call.inputs, call.attributes, call.layer)
        return results if isinstance(results, list) else [results]

    def _with_subgraphs(self, nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        for node in nodes:
            yield node
            for graph in subgraphs(node):
                yield from self._with_subgraphs(needed_nodes(graph, self.file)[0])

    def check_support(self, nodes: Sequence[onnx.NodeProto]) -> None:
        lacking = collections.defaultdict(list)
        for node in self._with_subgraphs(nodes):
            if isinstance(found := self.find(node.domain, node.op_type), str):
                lacking[found].append(name_of(node))
        if not lacking:
            return
        lines = [
            f"  {name} (node '{first}'{f' and {len(others)} more' if others else ''})"
            for name, (first, *others) in lacking.items()
        ]
        if not OLDEST_OPSET <= self.opset <= NEWEST_OPSET:
            lines.append(
                f"Export the model at an opset from {OLDEST_OPSET} to {NEWEST_OPSET}, or convert it to one."
            )
        if any("::" in name for name in lacking):
            lines.append("Export the model without other domains, or bind those with ingot.custom.operator.")
        count = "1 operator" if len(lacking) == 1 else f"{len(lacking)} operators"
        raise CompileError("\n".join([f"the model has {count} that Ingot does not support:", *lines]))

    def add_tensor(self, name: str, tensor: onnx.TensorProto, *, is_initializer: bool = False) -> core.Value:
        if is_initializer and tensor.data_type in NIBBLES:
            is_signed = tensor.data_type == tensor.INT4
            return self.importer.add_nibbles(name, list(tensor.dims), self.file.bytes_of(tensor), is_signed)
        _dtype("tensor", name, tensor.data_type)
        data = self.file.bytes_of(tensor)
        return self.importer.add_tensor(name, tensor.data_type, list(tensor.dims), data, is_initializer)

    def value_of(self, name: str, values: _Values) -> Any:
        if name not in values:
            raise self.file.damaged(
                f"it reads '{name}', which is no input, dense initializer or node's output"
            )
        return values[name]

    def _subgraph(self, graph: onnx.GraphProto, values: _Values) -> Subgraph:
        nodes, used = needed_nodes(graph, self.file)
        outer = {name: self.value_of(name, values) for name in outer_names(graph)}
        constants = {each.name: self.add_tensor(each.name, each) for each in graph.initializer}
        names = [port.name for port in graph.input if port.name not in constants]

        def run(inputs: Sequence[Any]) -> list[Any]:
            if len(inputs) != len(names):
                raise CompileError(f"its subgraph takes {len(names)} inputs, but is given {len(inputs)}")
            inner = {**outer, **constants, **dict(zip(names, inputs, strict=True))}
            self.add_nodes(nodes, used, inner)
            return [inner[port.name] for port in graph.output]

        return Subgraph(run, list(outer.values()), len(graph.output))

    def _attribute(self, node: onnx.NodeProto, attribute: onnx.AttributeProto, values: _Values) -> Any:
        match value := onnx.helper.get_attribute_value(attribute):
            case bytes():
                return value.decode(errors="replace")
            case [bytes(), *_]:
                return [each.decode(errors="replace") for each in value]
            case onnx.TensorProto():
                return self.add_tensor(node.output[0], value)
            case onnx.GraphProto():
                return self._subgraph(value, values)
        return value

    def add_nodes(self, nodes: Sequence[onnx.NodeProto], used: set[str], values: _Values) -> None:
        for node in nodes:
            found, layer = self.find(node.domain, node.op_type), name_of(node)
            assert not isinstance(found, str)
            add, schema = found
            inputs = [self.value_of(name, values) if name else None for name in node.input]
            wanted = [name in used for name in node.output]
            try:
                if schema is not None:
                    _check_signature(node, schema)
                attributes = {each.name: self._attribute(node, each, values) for each in node.attribute}
                results = add(Call(self.graph, self.importer, layer, inputs, attributes, wanted))
                if any(wanted[len(results) :]):
                    raise CompileError(f"it has {len(wanted)} outputs, but gives {len(results)}")
            except CompileError as error:
                reason = str(error).removeprefix(f"layer '{layer}': ")
                raise CompileError(f"cannot import {node.op_type} (node '{layer}'): {reason}") from None
            values.update(zip(node.output, results, strict=False))

    def add_output(self, port: onnx.ValueInfoProto, values: _Values) -> None:
        value, code = self.value_of(port.name, values), port.type.tensor_type.elem_type
        if not isinstance(value, core.Value):
            raise CompileError(
                f"output '{port.name}' is not a tensor; export the model with tensors for outputs"
            )
        if code and (declared := _dtype("output", port.name, code)) != value.dtype:
            raise CompileError(
                f"output '{port.name}' is declared as {declared}, but its nodes give {value.dtype}"
            )
        self.graph.output(port.name, value)


def transcribe(source: Any, dims: Any) -> core.Graph:
    """Imports a `ModelProto` or a .onnx file."""
    file = ModelFile(source)
    transcriber, graph = _Transcriber(file), file.model.graph
    nodes, used = needed_nodes(graph, file)
    transcriber.check_support(nodes)

    # Older exporters list the initializers among the inputs too.
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    ports = [port for port in graph.input if port.name not in initializers]
    values: _Values = {}
    for port, shape in zip(ports, input_shapes(transcriber.graph, ports, dims), strict=True):
        dtype = _dtype("input", port.name, port.type.tensor_type.elem_type)
        values[port.name] = core.add_input(transcriber.graph, port.name, dtype, shape, [])
    for name, tensor in initializers.items():
        values[name] = transcriber.add_tensor(name, tensor, is_initializer=True)
    transcriber.add_nodes(nodes, used, values)
    for port in graph.output:
        transcriber.add_output(port, values)
    transcriber.importer.finish()
    return transcriber.graph
