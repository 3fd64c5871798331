"""Splits a denoiser's trace in two graphs: what is the same at every step, and the rest.

The first has the text's projections and the rotary tables, say. Its results are the second's last inputs.
"""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ..._core import graph as core
from ..._torch.export import Export
from ..._torch.nodes import is_size
from ..._torch.transcribe import Transcriber

# Anything else is cheaper to compute where it is used than to store.
_COSTLY = ("linear", "addmm", "mm", "matmul", "bmm", "conv2d", "conv3d", "convolution", "sin", "cos", "cat")


def _name(node: Node) -> str:
    return str(node.target).removeprefix("aten.").partition(".")[0]


def _is_random(node: Node) -> bool:
    """PyTorch also tags dropout and attention, which draw nothing outside training."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and not _name(node).endswith(("dropout", "attention"))


def _stored(node: Node) -> Node:
    """The tensor that the node is only a view of, or a conversion that its readers do for free."""
    maker = node.all_input_nodes[0] if node.target is operator.getitem else node
    if not getattr(maker.target, "is_view", False) and _name(maker) != "_to_copy":
        return node
    source = maker.all_input_nodes[0]
    return node if source.meta["val"].dtype == torch.float64 else _stored(source)


def _split(program: ExportedProgram, fixed: Collection[int]) -> tuple[list[Node], list[Node]]:
    """The nodes that no step changes, and those of them to store. `fixed` are positions among the inputs."""
    inputs = list(program.graph_signature.user_inputs)
    changing: set[Node] = set()
    given: set[Node] = set()  # the others depend on weights alone, and are left to the prepare plan
    costly: set[Node] = set()
    stored: dict[Node, None] = {}
    for node in program.graph.nodes:
        sources = set(node.all_input_nodes)
        if node.op == "placeholder" and node.name in inputs:
            (given if inputs.index(node.name) in fixed else changing).add(node)
        elif node.op == "call_function" and is_size(node):
            given.add(node)
        elif sources & changing or node.op == "output" or _is_random(node):
            changing.add(node)
            if "assert" not in _name(node):
                stored |= dict.fromkeys(_stored(x) for x in node.all_input_nodes if x in costly)
        elif sources & given:
            given.add(node)
            costly |= {node} if sources & costly or _name(node) in _COSTLY else set()
    return [node for node in program.graph.nodes if node not in changing], list(stored)


class Hoisting(Transcriber):
    """Transcribes the step. If anything is hoisted, `setups` gets the graph of that, with the same inputs."""

    def __init__(
        self,
        fixed: Collection[int],
        favoured: Sequence[torch.Tensor],
        setups: list[core.Graph],
        program: ExportedProgram,
        dims: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(program, dims)
        self._setup, self._setups = Transcriber(program, dims), setups
        self._favoured = favoured
        self._unchanging, self._stored = _split(program, fixed) if fixed else ([], [])
        self._given: dict[Node, core.Value] = {}

    def add_inputs(self, export: Export | None) -> Any:
        self._setup.add_inputs(export)
        return super().add_inputs(export)

    def set_examples(self, leaves: Sequence[Any]) -> None:
        """The tuner favours other inputs than those that were traced."""
        self._setup.set_examples(self._favoured)
        super().set_examples(self._favoured)

    def add_operators(self, *, keep_assertions: bool) -> None:
        if self._stored:
            self._setup.add_weights(with_values=False)
            self._setup._add_nodes(self._unchanging)
            self._setups.append(self._setup.graph)
        for node in self._stored:
            name, example = f"hoisted_{len(self._given)}", node.meta["val"]
            self._setup.graph.output(name, self._setup.values[node.name])
            shape = [self.sizes.size(size) for size in example.shape]
            self._given[node] = self._add_input(name, example.dtype, shape, [])
        super().add_operators(keep_assertions=keep_assertions)

    def _call(self, node: Node) -> Any:
        return self._given[node] if node in self._given else super()._call(node)
