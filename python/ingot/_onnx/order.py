"""Which nodes of an ONNX graph to import, and in what order. Nothing here recurses along a chain of nodes."""

import graphlib

import onnx

from .file import ModelFile, subgraphs


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def outer_names(graph: onnx.GraphProto) -> list[str]:
    """What a subgraph reads from the graphs around it."""
    own = {each.name for each in (*graph.input, *graph.initializer)}
    own.update(name for node in graph.node for name in node.output)
    read = [name for node in graph.node for name in _reads(node)] + [port.name for port in graph.output]
    return [name for name in dict.fromkeys(read) if name not in own]


def _reads(node: onnx.NodeProto) -> list[str]:
    return [*filter(None, node.input), *(name for graph in subgraphs(node) for name in outer_names(graph))]


def needed_nodes(graph: onnx.GraphProto, file: ModelFile) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that the outputs depend on, each after its operands, and the names that are read."""
    nodes = list(graph.node)
    reads = [_reads(node) for node in nodes]
    makers: dict[str, int] = {}
    for i, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, i) != i:
                raise file.damaged(f"two of its nodes give '{name}'")
    before = {i: [makers[name] for name in names if name in makers] for i, names in enumerate(reads)}
    order = list(before)
    # ONNX asks for sorted nodes, but tools that edit graphs do not all keep to that.
    if any(maker >= i for i in order for maker in before[i]):
        try:
            order = list(graphlib.TopologicalSorter(before).static_order())
        except graphlib.CycleError as error:
            cycle = [repr(name_of(nodes[i])) for i in error.args[1]]
            shown = " -> ".join(cycle if len(cycle) < 8 else [*cycle[:6], "..."])
            raise file.damaged(f"its graph has a cycle: {shown}") from None

    used, needed = {port.name for port in graph.output}, []
    for i in reversed(order):
        if not used.isdisjoint(nodes[i].output):
            used.update(reads[i])
            needed.append(nodes[i])
    return needed[::-1], used
