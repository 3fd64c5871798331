"""The builder. It is bound from C++; _core/graph.pyi has its signatures."""

import functools
from collections.abc import Callable
from typing import Any

from .._core.graph import Graph
from .errors import CompileError


def _with_own_errors(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """A catch-all overload cannot do this: nanobind would prefer it to converting an int to a Size."""

    @functools.wraps(method)
    def checked(self: Graph, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except TypeError as error:
            raise CompileError(
                f"Graph.{name} cannot take the arguments {args} and {kwargs}; see help(ingot.Graph.{name})"
            ) from error

    return checked


for _name, _method in list(vars(Graph).items()):
    if not _name.startswith("_"):
        setattr(Graph, _name, _with_own_errors(_name, _method))
Graph.__module__ = "ingot"

__all__ = ["Graph"]
