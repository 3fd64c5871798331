"""Transcribes a part of AOTAutograd's graph."""

from collections.abc import Iterable, Mapping

import torch
from torch.fx import Node

from ..._torch.nodes import aten, example_of
from ..._torch.transcribe import OperatorTranscriber
from .symbols import Symbol


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost. Those of one element, or repeated, keep their places."""

    shape, strides = ([example_of(x) or 0 for x in each] for each in (tensor.shape, tensor.stride()))
    stored = [axis for axis in range(tensor.dim()) if shape[axis] > 1 and strides[axis]]
    ranked = iter(sorted(stored, key=lambda axis: -strides[axis]))
    return [next(ranked) if axis in stored else axis for axis in range(tensor.dim())]


class RegionTranscriber(OperatorTranscriber):
    def __init__(self, nodes: Iterable[Node], bounds: Mapping[Symbol, int]) -> None:
        super().__init__(nodes, {}, None)
        for symbol, bound in bounds.items():
            self.sizes.learn(symbol.size, self.graph.dim(symbol.name, symbol.low, bound))

    def add_carrier(self, symbol: Symbol) -> None:
        """An empty input whose shape tells the model a size that no other input has."""
        self.graph.input(symbol.name, "uint8", [0, self.sizes.size(symbol.size)])

    def add_input(self, node: Node) -> None:
        """A Python float becomes a tensor of rank 0."""
        example = node.meta["val"]
        if isinstance(example, torch.Tensor):
            shape = [self.sizes.size(size) for size in example.shape]
            self.values[node.name] = self._add_input(node.name, example.dtype, shape, memory_order(example))
        else:
            self.values[node.name] = self._add_input(node.name, torch.float64, [], [])

    def add_weight(self, node: Node, tensor: torch.Tensor) -> None:
        self.values[node.name] = self._add_weight([node.name], tensor, True, True)

    def add_operator(self, node: Node) -> None:
        self.values[node.name] = self._call(node)

    def add_output(self, node: Node) -> None:
        """With its axes in the order of PyTorch's strides, so that writing it takes no further copy."""
        order = memory_order(node.meta["val"])
        self.graph.output(
            node.name, self._aten(aten.permute.default, node, [self.values[node.name], order], {})
        )
