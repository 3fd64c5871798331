"""Brings a program down to the operators that the importer knows, or says which ones it lacks."""

import operator
import re
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .. import custom
from .._core import graph as core
from .._runtime.errors import CompileError
from . import patches
from .aliasing import buffers_in_writes, explicit_aliases, mutates_visibly
from .export import Branch, conditions_of, explained, recorded_branches, tracing
from .nodes import aten, is_size, layers_of, nodes_of
from .state import refuse_other_writes, refuse_shared_writes

# Arithmetic on floats that come from sizes is done on tensors of rank 0.
FLOAT_ARITHMETIC: dict[Any, Any] = {
    torch.sym_float: aten.alias.default,
    torch._sym_sqrt: aten.sqrt.default,  # type: ignore[attr-defined]
    torch.sym_max: aten.maximum.default,
    torch.sym_min: aten.minimum.default,
    operator.neg: aten.neg.default,
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.pow: aten.pow.Tensor_Tensor,
}
# They compute nothing, and what they assert is checked as the graph is built.
IGNORED = {
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}


class MissingOperatorError(CompileError):
    """No other sizes or examples would help."""


def layer_of(node: Node) -> str:
    """The path of the innermost module; for an operator of the root module, its own name."""
    return (layers_of(node) or [""])[-1] or node.name


def source_of(node: Node) -> str:
    """ "model.py:41": the last line outside PyTorch on the way to the operator, if that is known."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [
        (path, line) for path, line in frames if not Path(path).is_relative_to(Path(torch.__file__).parent)
    ]
    return f"{Path(outside[-1][0]).name}:{outside[-1][1]}" if outside else ""


def place_of(node: Node) -> str:
    return ", ".join(filter(None, [f"layer '{layer_of(node)}'", source_of(node)]))


def custom_name(target: Any) -> str | None:
    """The operator's name, if the user has bound a rule to it."""
    name = getattr(getattr(target, "_schema", None), "name", "")
    return name if custom._is_bound(name) else None


def is_known(node: Node) -> bool:
    if node.target is torch.ops.higher_order.cond or custom_name(node.target):
        return True
    if node.op != "call_function" or is_size(node) or node.target in IGNORED:
        return True
    if isinstance(node.meta.get("val"), (torch.SymFloat, float)):
        return node.target in FLOAT_ARITHMETIC
    return node.target in (operator.getitem, aten._assert_scalar.default) or core.supports_aten(
        str(node.target)
    )


def _refuse_missing(program: ExportedProgram) -> None:
    places: dict[str, list[str]] = {}
    for node in nodes_of(program.graph_module):
        if not is_known(node):
            places.setdefault(str(node.target).removesuffix(".default"), []).append(place_of(node))
    if places:
        lines = [
            f"\n  {name} ({where[0]}{f'; and {len(where) - 1} more' if len(where) > 1 else ''})"
            for name, where in places.items()
        ]
        raise MissingOperatorError(
            f"cannot import {len(places)} operator{'s' if len(places) > 1 else ''}:{''.join(lines)}\n"
            "rewrite these layers with other operators, or bind device code to them with ingot.custom; "
            'torch.compile(backend="ingot") would leave them to PyTorch'
        )


def decompositions() -> Any:
    """PyTorch's decompositions of the operators that the importer lacks."""
    table: Any = torch.export.default_decompositions()
    for overload in list(table):
        if custom_name(overload) or core.supports_aten(str(overload)):
            table.pop(overload)
    return table


def lower(program: ExportedProgram) -> tuple[ExportedProgram, list[str]]:
    """The program in known operators, and the conditions on sizes that its decompositions need."""
    branches: list[Branch] = []
    # Decomposing traces the whole program again, so it is left out where it is not needed.
    if not all(map(is_known, nodes_of(program.graph_module))) or mutates_visibly(program):
        refuse_shared_writes(program, buffers_in_writes(program))
        with (
            explained("decompose the model's operators"),
            tracing(),
            explicit_aliases(program),
            # Comparing an output with its base would make the sides of a square example one symbol.
            patches.SAME_METADATA.applied(lambda _, condition: statically_known_true(condition)),
            recorded_branches() as branches,
        ):
            program = program.run_decompositions(decompositions())
    refuse_other_writes(program)
    _refuse_missing(program)
    # Decompositions test for sizes of 0 and 1 only to save work.
    return program, conditions_of([each for each in branches if not each.is_settled()])
