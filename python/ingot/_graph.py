"""The builder. It is bound from C++; _core/graph.pyi has its signatures."""

from ._core.graph import Graph

Graph.__module__ = "ingot"

__all__ = ["Graph"]
