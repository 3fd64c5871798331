"""Dynamo's symbolic sizes: where a graph gets their values, and how far Ingot compiles for each."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from ..._torch.nodes import aten
from ..._torch.sizes import python_text

_SIZE_READERS = (
    aten.sym_size.int,
    aten.sym_numel.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
)


@dataclasses.dataclass(frozen=True)
class Symbol:
    source: Node  # has its value, ahead of every operator
    low: int
    high: float  # as far as Dynamo's guards let it go, which may be infinity
    is_declared: bool  # the user chose `high`

    @property
    def size(self) -> Any:
        return self.source.meta["val"]

    @property
    def name(self) -> str:
        return str(self.size)

    def bound(self, value: int) -> int:
        """Memory is planned for the bound, so it only doubles as sizes grow."""
        doubled = 1 << (max(value, self.low, 1) - 1).bit_length()
        return int(self.high if self.is_declared else min(doubled, self.high))


def names_in(value: Any) -> set[str]:
    """The symbols in the sizes of a traced value."""
    sizes = [
        size
        for leaf in pytree.tree_leaves(value)
        for size in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf])
    ]
    return {str(x) for size in sizes if isinstance(size, torch.SymInt) for x in size.node.expr.free_symbols}


def evaluator(sizes: Any, symbols: Iterable[Symbol]) -> Callable[..., Any]:
    """A function from the symbols' values to these sizes: one, or nested lists of them."""

    def text(value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(text, value))}]"
        return python_text(value.node.expr) if isinstance(value, torch.SymInt) else str(value)

    source = f"lambda {', '.join(symbol.name for symbol in symbols)}: {text(sizes)}"
    function: Callable[..., Any] = eval(source, {"__name__": __name__, "math": math, "torch": torch})
    function.__name__ = "size"  # FX cannot call a lambda
    return function


def declared_bounds(module: GraphModule, examples: Sequence[Any]) -> set[str]:
    """The symbols of Dynamo's graph that have a `max` from `mark_dynamic`."""
    return {
        str(node.meta["example_value"].shape[marked.dim])
        for node, example in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)
        for marked in getattr(example, "_dynamo_dynamic_range", ())
        if marked.max is not None
    }


def find_symbols(graph: Graph, declared: set[str]) -> dict[str, Symbol]:
    """Those that the inputs decide, by name. Any other depends on data."""
    symbols: dict[str, Symbol] = {}

    def is_new(size: Any) -> bool:
        if not isinstance(size, torch.SymInt) or not size.node.expr.is_Symbol or str(size) in symbols:
            return False
        return isinstance(size.node.hint, int)  # a jagged size is not one number

    def add(source: Node) -> None:
        size = source.meta["val"]
        bounds = size.node.shape_env.bound_sympy(size.node.expr)
        # For an int that is negative the region does not run, but its dimension still needs a range.
        high = max(int(bounds.upper), 0) if bounds.upper < 2**62 else math.inf
        symbols[str(size)] = Symbol(
            source, int(max(bounds.lower, 0)), high, str(size) in declared and high < math.inf
        )

    inputs = graph.find_nodes(op="placeholder")
    for node in inputs:
        if is_new(node.meta.get("val")):
            add(node)
    for node in inputs:
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if is_new(size):
                with graph.inserting_after(inputs[-1]):
                    source = graph.call_function(aten.sym_size.int, (node, axis))
                source.meta["val"] = size
                add(source)
    return symbols


def detach_sizes(graph: Graph, symbols: Mapping[str, Symbol]) -> None:
    """Computes the sizes of intermediate tensors from the symbols, so that none must exist to be measured."""
    for node in graph.nodes:
        if node.target in _SIZE_READERS and node.args[0].op != "placeholder":
            names = names_in(node.meta["val"])
            if names <= symbols.keys():
                used = [symbols[name] for name in sorted(names)]
                node.target, node.args = evaluator(node.meta["val"], used), tuple(x.source for x in used)
