"""Finds the operators that Ingot takes, and replaces each group of them by a region."""

import collections
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.utils.fuser_utils import fuse_by_partitions

from ..._core import graph as core
from ..._runtime.errors import CompileError
from ..._torch.lower import custom_name, layer_of, source_of
from ..._torch.nodes import aten, is_size, tensors_in
from .options import Options, log
from .region import Region
from .symbols import Symbol, detach_sizes, find_symbols, names_in
from .transcribe import RegionTranscriber


def _tensors(*nodes: Node) -> list[torch.Tensor]:
    return tensors_in([node.meta.get("val") for node in nodes])


def _results(node: Node) -> list[Node]:
    """An operator, and the nodes that pick its results if it has several."""
    return [node, *(user for user in node.users if user.target is operator.getitem)]


def _try_import(node: Node, scratch: RegionTranscriber, symbols: Collection[str], home: torch.device) -> None:
    if not core.supports_aten(str(node.target)) and not custom_name(node.target):
        raise CompileError("Ingot lacks it")
    operands = node.all_input_nodes
    if not names_in([x.meta.get("val") for x in (node, *operands)]) <= set(symbols):
        raise CompileError("a size depends on data")
    for tensor in _tensors(node) + [x for x in _tensors(*operands) if x.dim() or x.device.type != "cpu"]:
        if tensor.device != home:
            raise CompileError(f"a tensor is on {tensor.device}, not on {home}")
        if tensor.layout != torch.strided:
            raise CompileError(f"a tensor has the layout {tensor.layout}")
    for operand in operands:
        if operand.name not in scratch.values and not is_size(operand):
            scratch.add_input(operand)
    for each in _results(node):
        scratch.add_operator(each)


def _entry(name: str, reason: str, nodes: list[Node]) -> str:
    count = f" x {len(nodes)}" if len(nodes) > 1 else ""
    return f"{name}{count} ({source_of(nodes[0]) or layer_of(nodes[0])}: {reason})"


def _supported(graph: Graph, symbols: Mapping[str, Symbol], home: torch.device) -> set[Node]:
    """Only importing an operator shows whether Ingot takes its arguments and types."""
    scratch = RegionTranscriber([], {x: x.bound(x.size.node.hint) for x in symbols.values()})
    supported: set[Node] = set()
    refused: dict[tuple[str, str], list[Node]] = collections.defaultdict(list)
    for node in graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem or not _tensors(node):
            continue
        try:
            _try_import(node, scratch, symbols, home)
            supported.update(_results(node))
        except CompileError as error:
            # An empty result is no work. Jagged tensors keep their lengths as the shapes of such, on the CPU.
            if all(statically_known_true(x.numel() == 0) for x in _tensors(node)):
                continue
            reason = str(error).removeprefix(f"layer '{layer_of(node)}': ")
            refused[str(node.target).removesuffix(".default"), reason].append(node)
    if refused:
        log.warning("Ingot leaves to PyTorch: %s", ", ".join(_entry(*key, refused[key]) for key in refused))
    return supported


def _is_view(node: Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return bool(source.target.is_view)


def _leave_views_outside(graph: Graph, group: dict[Node, Any]) -> None:
    """Ingot's outputs are fresh memory, so PyTorch must make the views that others see, from their bases."""
    for node in reversed(graph.nodes):
        if node not in group or not _is_view(node):
            continue
        if any(user not in group for user in node.users):
            with graph.inserting_after(node):
                outside = graph.node_copy(node)
            node.replace_all_uses_with(outside, lambda user: user not in group)
        if not node.users:
            del group[node]
            graph.erase_node(node)


def _tidy(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)  # it held while tracing, and guards keep it so
        elif node.target is torch.ops.prims.convert_element_type.default:  # as Python floats become tensors
            node.target, node.args, node.kwargs = (
                aten._to_copy.default,
                node.args[:1],
                {"dtype": node.meta["val"].dtype},
            )


def _is_fixed(node: Node, home: torch.device) -> bool:
    """Whether it is a plain tensor on that device, with static sizes and strides."""
    x = node.meta.get("val")
    if not isinstance(x, torch.Tensor) or x.device != home or x.layout != torch.strided or x.is_neg():
        return False
    return not names_in([x, x.stride()])


def partition(
    module: GraphModule, static: Collection[int], declared: set[str], options: Options
) -> GraphModule:
    """`static` has the positions of the parameters and buffers among the inputs."""
    graph = module.graph
    _tidy(graph)
    symbols = find_symbols(graph, declared)
    detach_sizes(graph, symbols)
    home = next((x.device for x in _tensors(*graph.nodes) if x.is_cuda), torch.device("cpu"))
    supported = _supported(graph, symbols, home)

    support = create_op_support(lambda _, node: node in supported)
    partitioner = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
    groups = [each.nodes for each in partitioner.propose_partitions()]
    for group in groups:
        _leave_views_outside(graph, group)
    fuse_by_partitions(module, [group for group in groups if group], always_return_tuple=True)

    graph = module.graph  # a sorted copy
    by_name = {node.name: node for node in graph.nodes}
    inputs = graph.find_nodes(op="placeholder")
    weights = {node for i, node in enumerate(inputs) if i in static and _is_fixed(node, home)}
    for node in [node for node in graph.nodes if node.op == "call_module"]:
        part: Any = module.get_submodule(node.target)
        values = [each.meta.get("val") for each in part.graph.nodes]
        strides = [x.stride() for x in _tensors(*part.graph.output_node().all_input_nodes)]
        used = [symbols[name] for name in sorted(names_in([values, strides]))]
        positions = [i for i, argument in enumerate(node.args) if argument in weights]
        setattr(module, node.target, Region(part, used, positions, home, options))
        node.args += tuple(by_name[symbol.source.name] for symbol in used)
    module.recompile()
    return module
