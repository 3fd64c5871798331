"""Custom operators: device code that is bound to the name of a PyTorch or ONNX operator."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ._core import graph as core
from ._runtime.errors import CompileError, Error

__all__ = ["Kernel", "Pointwise", "operator"]


@dataclasses.dataclass(frozen=True)
class Pointwise:
    """A C++ expression in `x0`, `x1`, ..., one element of each input. It fuses like any pointwise operator.

    The inputs broadcast against each other. The result has `dtype`, by default that of the first input.
    """

    code: str
    inputs: Sequence[core.Value]
    dtype: str | None = None


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The body of a kernel that reads `x0`, `x1`, ... and writes all of `y`, pointers to dense tensors."""

    code: str
    inputs: Sequence[core.Value]
    shape: Sequence[int | core.Size]
    dtype: str
    blocks: int | core.Size
    threads: int = 256
    shared_bytes: int = 0


_Rule = TypeVar("_Rule", bound=Callable[..., Any])
_rules: dict[str, Callable[..., Any]] = {}


def operator(name: str) -> Callable[[_Rule], _Rule]:
    """Decorates the rule for "library::operator" in PyTorch, or for "domain::OpType" in ONNX.

    The rule gets the operator's arguments, with a `shape` and a `dtype` for each tensor, and ONNX's
    attributes by keyword. It returns a `Pointwise` or a `Kernel`, or a tuple of them for several results.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w.]+::\w+", name):
        raise CompileError(f"cannot bind an operator to {name!r}; give a name such as 'library::operator'")

    def bind(rule: _Rule) -> _Rule:
        _rules[name] = rule
        return rule

    return bind


def _is_bound(name: str) -> bool:
    return name in _rules


def _apply(
    graph: core.Graph, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], layer: str
) -> core.Value | list[core.Value]:
    def add(result: Any) -> core.Value:
        if not isinstance(result, (Pointwise, Kernel)):
            raise CompileError(f"the rule of {name} returned {result!r}, not a Pointwise or a Kernel")
        arguments = {**vars(result), "name": name, "inputs": list(result.inputs)}
        arguments["dtype"] = result.dtype and core.DType(result.dtype)
        if isinstance(result, Kernel):
            arguments["shape"] = list(result.shape)
        kind = "kernel" if isinstance(result, Kernel) else "pointwise"
        value: core.Value = core.add_aten(graph, f"ingot.custom_{kind}.default", arguments, layer)
        return value

    try:
        results = _rules[name](*args, **kwargs)
        return list(map(add, results)) if isinstance(results, (tuple, list)) else add(results)
    except Error:
        raise
    except Exception as error:
        raise CompileError(f"the rule of {name} failed: {type(error).__name__}: {error}") from error
