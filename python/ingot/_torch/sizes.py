"""Transcribes PyTorch's symbolic sizes, and conditions on them."""

import ast
import functools
import operator
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import Dim
from torch.utils._sympy.functions import IntTrueDiv, ToFloat
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from .._core import graph as core
from .._runtime.arguments import UNBOUNDED, checked_range
from .._runtime.errors import CompileError
from .nodes import example_of


def _equal(a: Any, b: Any) -> Any:
    if isinstance(a, core.Condition):
        return (a & b) | (~a & ~b)
    return core.at_least(a, b) & core.at_least(b, a)


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.invert,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.GtE: core.at_least,
    ast.LtE: lambda a, b: core.at_least(b, a),
    ast.Gt: lambda a, b: ~core.at_least(b, a),
    ast.Lt: lambda a, b: ~core.at_least(a, b),
    ast.Eq: _equal,
    ast.NotEq: lambda a, b: ~_equal(a, b),
}
_FUNCTIONS = {
    "min": core.minimum,
    "max": core.maximum,
    "torch.sym_min": core.minimum,
    "torch.sym_max": core.maximum,
}


class UnsupportedSizeError(CompileError):
    """A size that is not integer arithmetic on known dimensions."""


def python_text(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression))


def condition_text(condition: bool | torch.SymBool) -> str:
    return str(condition) if isinstance(condition, bool) else python_text(condition.node.expr)


def _evaluate(node: ast.expr, known: Mapping[str, core.Size]) -> Any:
    def fold(function: Callable[..., Any], operands: list[ast.expr]) -> Any:
        return functools.reduce(function, [_evaluate(operand, known) for operand in operands])

    match node:
        case ast.Constant(bool(value)):
            return core.at_least(int(value), 1)
        case ast.Constant(int(value)):
            return core.Size(value)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(exponent))) if exponent > 0:
            return fold(operator.mul, [base] * exponent)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return fold(_OPERATORS[type(op)], [left, right])
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(operand, known))
        case ast.BoolOp(op, operands):
            return fold(_OPERATORS[type(op)], operands)
        case ast.Compare(left, ops, rest) if all(type(op) in _OPERATORS for op in ops):
            links = zip(ops, [left, *rest], rest, strict=False)
            return functools.reduce(operator.and_, [fold(_OPERATORS[type(op)], [a, b]) for op, a, b in links])
        case ast.Call(ast.Attribute(ast.Name("math"), "floor"), [ast.BinOp(left, ast.Div(), right)]):
            return fold(operator.floordiv, [left, right])
        case ast.Call(ast.Attribute(ast.Name("math"), "ceil"), [ast.BinOp(left, ast.Div(), right)]):
            return fold(lambda a, b: -(-a // b), [left, right])
        case ast.Call(function, operands) if ast.unparse(function) in _FUNCTIONS:
            return fold(_FUNCTIONS[ast.unparse(function)], operands)
    text = ast.unparse(node)
    if text not in known:
        raise UnsupportedSizeError(
            f"the size '{text}' is not integer arithmetic on the inputs' dimensions; "
            "compute it with + - * // %, or make the dimensions that it depends on static"
        )
    return known[text]


class Sizes:
    """The graph's dimensions, and what each of PyTorch's symbols is in terms of them."""

    def __init__(self, graph: core.Graph, ranges: Mapping[Any, Any], dims: Mapping[str, Any] | None) -> None:
        self._graph = graph
        self._traced_ranges = ranges
        self._bounds = dict(dims or {})
        self._declared: dict[str, core.Size] = {}
        self._known: dict[str, core.Size] = {}  # by text: "s77", "L['x'].size()[0]", "dim.batch"
        self.ranges: dict[str, tuple[int, int]] = {}  # of the graph's dimensions
        self.examples: dict[str, int] = {}  # the sizes that those were traced at
        self.multiples: Mapping[str, int] = {}  # dimensions to declare as multiples of these
        self._cache: dict[Any, core.Size] = {}

    def _declare(self, name: str, low: Any, high: Any) -> core.Size:
        if name in self._declared:
            return self._declared[name]
        if isinstance(formula := self._bounds.get(name), str):
            return self._declare_formula(name, formula)
        if name in self._bounds:
            first, last = checked_range(name, self._bounds[name])
            # A lower bound of 2 is torch.export's own, which it lets sizes of 0 and 1 pass too.
            if (first < low and low > 2) or last > high:
                raise CompileError(
                    f"dims['{name}'] is {first} to {last}, but the model was traced for {low} to {high}; "
                    "dims can only narrow that"
                )
            low, high = first, last
        if high >= UNBOUNDED:
            raise CompileError(
                f"dimension '{name}' has no upper bound, and memory is planned for the largest size; "
                f"pass dims={{'{name}': (1, 64)}} with your own limits, or give its Dim a max"
            )
        self.ranges[name] = int(low), int(high)
        unit = self.multiples.get(name, 1)
        size = self._graph.dim(name, -(-int(low) // unit), int(high) // unit) * unit
        self._declared[name] = self._known[f"dim.{name}"] = size
        return size

    def _declare_formula(self, name: str, formula: str) -> core.Size:
        try:
            size = _evaluate(ast.parse(formula, mode="eval").body, self._declared)
        except (SyntaxError, UnsupportedSizeError):
            size = None
        if not isinstance(size, core.Size):
            raise CompileError(
                f"dims['{name}'] is {formula!r}; give (min, max), or integer arithmetic on the dimensions of "
                f"earlier inputs, which are {list(self._declared)}"
            )
        self._declared[name] = size
        return size

    def declare_axis(self, size: int | torch.SymInt, dim: Any, name: str, sources: list[str]) -> core.Size:
        """An input's axis. `dim` is its entry in dynamic_shapes, and `name` serves if that has none."""
        if isinstance(dim, Dim):
            root = getattr(dim, "root", dim)
            result = self._declare(root.__name__, root.min, root.max)
            scale, offset = (int(dim.fn(1) - dim.fn(0)), int(dim.fn(0))) if hasattr(dim, "fn") else (1, 0)
            result = result * scale + offset
            self.learn(size, result)
            if root.__name__ in self.ranges:
                self.examples[root.__name__] = (int(example_of(size)) - offset) // scale
        else:
            for symbol in self._unknown_in(size):
                bounds = self._traced_ranges[symbol]
                low = bounds.lower
                if dim is not None and low == 2:  # Dim.AUTO or Dim.DYNAMIC, traced here: 1 is safe
                    low = 1 if dim.min is None else dim.min
                # A program that was not loaded from a file still knows its Dims' names.
                names = size.node.shape_env.source_name_to_debug_name  # type: ignore[union-attr]
                given = re.search(r"[^\W\d]\w*", names.get(sources[0], ""))
                chosen = given[0] if given else name
                self._known[symbol.name] = self._declare(chosen, low, bounds.upper)
                if chosen in self.ranges:
                    self.examples[chosen] = int(example_of(size))
            result = self.size(size)
        self._known.update(dict.fromkeys(sources, result))
        return result

    def declare_total(self, name: str, batch: int | core.Size, length: str) -> core.Size:
        """The number of tokens in a batch whose dimension `length` is jagged."""
        return self._declare(name, 0, core.largest(batch) * self.ranges[length][1])

    def check_all_bounds_used(self) -> None:
        if unknown := [name for name in self._bounds if name not in self._declared]:
            have = f"its dynamic dimensions are {list(self._declared)}"
            raise CompileError(
                f"dims names {unknown}, which the model lacks; "
                + (have if self._declared else "mark the dynamic axes in dynamic_shapes")
            )

    def _unknown_in(self, size: int | torch.SymInt) -> list[Any]:
        symbols = () if isinstance(size, int) else size.node.expr.free_symbols
        return sorted((symbol for symbol in symbols if symbol.name not in self._known), key=str)

    def learn(self, size: int | torch.SymInt, value: core.Size | int) -> None:
        """If `size` is linear in one symbol that is new, solves for that."""
        if isinstance(size, torch.SymInt) and len(unknown := self._unknown_in(size)) == 1:
            offset, rest = size.node.expr.as_coeff_Add()
            scale, symbol = rest.as_coeff_Mul()
            if symbol == unknown[0]:
                self._known[symbol.name] = (core.Size(0) + value - int(offset)) // int(scale)

    def size(self, size: int | torch.SymInt) -> core.Size:
        if isinstance(size, int):
            return core.Size(size)
        expression = size.node.expr
        if expression not in self._cache:
            self._cache[expression] = self._parse(python_text(expression))
        return self._cache[expression]

    def _parse(self, text: str) -> Any:
        return _evaluate(ast.parse(text, mode="eval").body, self._known)

    def truth(self, condition: bool | torch.SymBool) -> core.Size:
        """1 where the condition holds, else 0."""
        return core.minimum(core.maximum(self._parse(condition_text(condition)).margin + 1, 0), 1)

    def always_holds(self, text: str) -> bool:
        if text.endswith(f" <= {sys.maxsize}"):  # an open slice asks it, and the margin may not fit 64 bits
            return True
        try:
            return bool(self._parse(text).always)
        except UnsupportedSizeError:
            return False

    def bounds_show(self, condition: Any) -> bool:
        """As `always_holds`, for a SymPy expression, which may use floats."""
        symbols = condition.free_symbols
        if not condition.has(ToFloat, IntTrueDiv) or any(each.name not in self._known for each in symbols):
            return False
        sizes = {each: self._known[each.name] for each in symbols}
        ranges = {each: ValueRanges(-core.largest(-size), core.largest(size)) for each, size in sizes.items()}
        return bool(bound_sympy(condition, ranges).lower == True)  # noqa: E712 (SymPy's own kind of truth)

    def shown(self, text: str) -> str:
        """A condition in the names that the user knows."""

        def rename(match: re.Match[str]) -> str:
            size = str(self._known.get(match[0], match[0]))
            return size if size.isidentifier() or match[0] not in self._known else f"({size})"

        return re.sub(r"L\[.*?\.size\(\)\[\d+\]|\bdim\.\w+|\b[su]\d+\b", rename, text)

    def guard(self, text: str) -> None:
        """Has every call check a condition, given in Python's syntax."""
        core.add_guard(self._graph, self.condition(text), self.shown(text))

    def condition(self, text: str) -> Any:
        try:
            return self._parse(text)
        except UnsupportedSizeError as error:
            message = f"the model was traced where {self.shown(text)}, which Ingot cannot check: {error}"
            raise CompileError(message) from None
