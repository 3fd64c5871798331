"""Finds the writes in place that another tensor sees, and those where that depends on the inputs' strides."""

import contextlib
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from .nodes import aten, is_size, named_arguments, nodes_of

# They may return their input, though their schemas do not say so.
_SILENT_ALIASES = re.compile(
    r"aten\.(\w*dropout|type_as|_unsafe_view|dequantize|positive|sum_to_size|atleast_.d|unsafe_\w+)\."
)
# So may these, of any tensor in their list.
_SILENT_LIST_ALIASES = re.compile(r"aten\.(einsum|broadcast_tensors|meshgrid|cartesian_prod|atleast_.d)\.")
_VIEWS_OR_COPIES = re.compile(r"aten\.(contiguous|reshape|reshape_as|flatten|ravel)\.")
# Their results have the same strides whatever their operands'.
_CONTIGUOUS = re.compile(r"aten\.(linear|matmul|b?mm|addmm|baddbmm|embedding|contiguous|new_\w+)\.")


def _nodes_in(value: Any) -> list[Node]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Node)]


def _written(node: Node) -> list[Node]:
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable or node.target is aten.detach_.default:
        return []
    named = named_arguments(node, node.args, node.kwargs)
    return _nodes_in([named.get(x.name) for x in schema.arguments if x.alias_info and x.alias_info.is_write])


def _bases(node: Node) -> list[Node]:
    """The operands whose memory its result may share."""
    name, schema = str(node.target), getattr(node.target, "_schema", None)
    if written := _written(node):
        return written
    if node.op == "call_function" and schema is None and node.target is not operator.getitem:
        return [] if is_size(node) else node.all_input_nodes  # a region, such as one without gradients
    if _SILENT_LIST_ALIASES.match(name):
        operands = _nodes_in(node.args)
        return operands if len(operands) == 1 or "einsum" not in name else []
    is_view = schema is None or any(x.alias_info for x in schema.returns) or _SILENT_ALIASES.match(name)
    return _nodes_in(node.args[:1]) if is_view and node.target is not aten.lift_fresh_copy.default else []


def written_through(graph: torch.fx.Graph) -> set[Node]:
    """The nodes that its in-place operators write, directly or through a view."""
    reached: set[Node] = set()
    for node in reversed(graph.nodes):
        reached.update(_bases(node) if node in reached else _written(node))
    return reached


class _Aliases:
    def __init__(self, program: ExportedProgram) -> None:
        self.nodes = list(nodes_of(program.graph_module))
        self.writes = [(node, target) for node in self.nodes for target in _written(node)]
        self._position = {node: i for i, node in enumerate(self.nodes)}

    def sharing(self, start: Node, apart: Node | None = None) -> set[Node]:
        """The nodes that may share memory with `start`, supposing that `apart` makes a copy."""
        found, pending = {start}, [start]
        while pending:
            node = pending.pop()
            views = [user for user in node.users if user is not apart and node in _bases(user)]
            linked = {*views, *(() if node is apart else _bases(node))} - found
            found |= linked
            pending += linked
        return found

    def is_seen(self, write: Node, by: set[Node]) -> bool:
        """Whether a tensor among these that is older than the write outlives it."""
        at = self._position[write]
        older = [node for node in by if self._position[node] < at]
        readers = (user for node in older for user in node.users if not is_size(user))
        return any(x.op == "placeholder" for x in older) or any(self._position[x] > at for x in readers)


def mutates_visibly(program: ExportedProgram) -> bool:
    """Whether anything could tell an in-place operator from one that makes a new tensor."""
    aliases = _Aliases(program)
    return any(aliases.is_seen(write, aliases.sharing(target)) for write, target in aliases.writes)


def buffers_in_writes(program: ExportedProgram) -> list[str]:
    """Those that an in-place operator may reach."""
    aliases = _Aliases(program)
    reached = {node.name for _, target in aliases.writes for node in aliases.sharing(target)}
    return [name for node, name in program.graph_signature.inputs_to_buffers.items() if node in reached]


def _returns_its_input(node: Node) -> bool:
    name, named = str(node.target), named_arguments(node, node.args, node.kwargs)
    if re.match(r"aten\.(feature_|alpha_)*dropout_?\.", name):
        return not named["train"] or named["p"] == 0
    if re.match(r"aten\.(type_as|positive)\.", name):
        x, y = named["self"].meta["val"], node.meta["val"]
        return bool(x.dtype == y.dtype and x.device == y.device)
    return False


@contextlib.contextmanager
def explicit_aliases(program: ExportedProgram) -> Iterator[None]:
    """Decomposing would take these operators for copies, and so lose the writes through them."""
    nodes = [node for node in nodes_of(program.graph_module) if _returns_its_input(node)]
    originals = [(node.target, node.args, node.kwargs) for node in nodes]

    def rewrite(calls: Sequence[Any]) -> None:
        for node, call in zip(nodes, calls, strict=True):
            node.target, node.args, node.kwargs = call
        for module in {node.graph.owning_module for node in nodes}:
            module.recompile()  # type: ignore[union-attr]

    rewrite([(aten.alias.default, node.args[:1], {}) for node in nodes])
    try:
        yield
    finally:
        rewrite(originals)


def deciding_views(program: ExportedProgram) -> Iterator[Node]:
    """The operators that give a view or a copy, as strides allow, where a later write tells which."""
    aliases = _Aliases(program)
    order = aliases.nodes.index
    for node in aliases.nodes if aliases.writes else ():
        is_conversion = str(node.target).startswith("aten.to.") and any(
            each not in (None, torch.preserve_format) and isinstance(each, torch.memory_format)
            for each in (*node.args, *node.kwargs.values())
        )
        if is_conversion or _VIEWS_OR_COPIES.match(str(node.target)):
            before, after = aliases.sharing(_bases(node)[0], node), aliases.sharing(node, node)
            if any(
                target in ours and order(write) > order(node) and aliases.is_seen(write, theirs)
                for ours, theirs in ((before, after), (after, before))
                for write, target in aliases.writes
            ):
                yield node


def is_copy(view: Node) -> bool:
    return view.meta["val"].untyped_storage() is not _bases(view)[0].meta["val"].untyped_storage()


def inputs_behind(program: ExportedProgram, views: list[Node]) -> set[int]:
    """The flat positions of the inputs whose strides may reach the operands of these."""
    specs = program.graph_signature.input_specs
    names = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]
    if any(view.graph is not program.graph for view in views):
        return set(range(len(names)))
    reached = {_bases(view)[0] for view in views}
    for node in reversed(program.graph.nodes):
        if node in reached and not is_size(node) and not _CONTIGUOUS.match(str(node.target)):
            reached.update(node.all_input_nodes)
    return {names.index(node.name) for node in reached if node.name in names}
