"""Tells whether two traces compute the same, however their nodes are named and whatever else they hold."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.node import map_arg

from .nodes import branch_of, bytes_of, example_of, is_size, named_arguments
from .state import written_buffers

# These do nothing where they keep the type and the shape.
_IDENTITIES = re.compile(
    r"aten\.(alias|detach_?|clone|contiguous|lift_fresh_copy|to|_to_copy|type_as|slice|narrow|expand)\."
)
_RESHAPES = re.compile(r"aten\.(view|_unsafe_view|reshape|flatten|view_as|reshape_as)\.")
# They read only the type and the shape of one argument.
_LIKE_SELF = re.compile(r"aten\.(\w+_like|new_\w+)\.")
_LIKE_OTHER = re.compile(r"aten\.(\w+_as\.|to\.other)")


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _of_constant(x: Any) -> str:
    if not isinstance(x, torch.Tensor) or x.is_meta:
        return _digest(x)
    return _digest(x.dtype, x.shape, hashlib.sha256(bytes_of(x.cpu()).numpy().data).digest())


def _type_and_shape(x: torch.Tensor) -> list[Any]:
    return [x.dtype, *map(example_of, x.shape)]


def _of_node(node: Node, known: dict[Node, str]) -> str:
    name, value = str(node.target), node.meta.get("val")
    if node.op == "get_attr":
        graph = branch_of(node).graph
        return _digest(_of_graph(graph, list(map(str, range(len(graph.nodes))))))
    if is_size(node) and example_of(value) is not None:
        return repr(example_of(value))
    if not isinstance(value, torch.Tensor):
        return _digest(name, map_arg((node.args, node.kwargs), known.__getitem__))
    first, kind = next(iter(node.all_input_nodes), node), _type_and_shape(value)
    if _IDENTITIES.match(name) and _type_and_shape(first.meta["val"]) == kind and None not in kind:
        return known[first]
    if _RESHAPES.match(name):
        return _digest(known[first], kind)
    arguments = named_arguments(node, node.args, node.kwargs)
    arguments.pop("self" if _LIKE_SELF.match(name) else "other" if _LIKE_OTHER.match(name) else "", None)
    return _digest(name, kind, map_arg(arguments, known.__getitem__))


def _of_graph(graph: torch.fx.Graph, inputs: Sequence[str]) -> list[str]:
    known = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=False))
    for node in graph.nodes:
        if node.op not in ("placeholder", "output"):
            known[node] = _of_node(node, known)
    results: Any = graph.output_node().args[0]
    return [known[x] if isinstance(x, Node) else repr(x) for x in results]


def fingerprint(program: ExportedProgram, prefix: str = "") -> list[str]:
    """A digest of each output of a lowered program, at the examples' sizes. Weights' names lose `prefix`."""
    inputs, position = [], 0
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(f"input {(position := position + 1)}")
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            inputs.append(_of_constant(program.constants[spec.target or ""]))
        else:
            inputs.append(f"weight {str(spec.target).removeprefix(prefix)}")
    digests = _of_graph(program.graph, inputs)
    if count := len(written_buffers(program)):  # their next values come first
        return [_digest(each, digests[:count]) for each in digests[count:]]
    return digests
