"""Static, dynamic and jagged dimensions. Their arithmetic is that of Ingot's sizes."""

from __future__ import annotations

import enum
import itertools
import numbers
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._core import graph as core
from ._errors import Refused

__all__ = ["DynamicProfileStrategy", "IntImm", "IntVar", "JaggedDim", "JaggedIntVar"]

SYMBOL = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")
Ranges = dict[str, tuple[int, int]]

_unnamed = itertools.count()
_declared: Ranges = {}  # for an IntVar that is given another's symbolic value


def _symbol_for(name: str) -> str:
    """An identifier, which differs for different names."""
    return re.sub(r"\W|^\d", lambda found: f"_{ord(found[0]):x}_", name, flags=re.ASCII)


class DynamicProfileStrategy(enum.Enum):
    """Changes nothing: Ingot tunes over the whole range of a dimension."""

    MIN = 1
    MAX = 2
    HINTS = 3


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: IntVar, other: object) -> Any:
        if not isinstance(other, (IntVar, numbers.Integral)):
            return NotImplemented
        a, b = (as_dim(other), self) if reflected else (self, as_dim(other))
        return dim_of(function(a.symbolic_value(), b.symbolic_value()), [a, b])

    return method


class IntVar:
    """A size between the least and the greatest of `values`. Those of one name are equal."""

    def __init__(self, values: Sequence[int], name: str | None = None, symbolic_value: Any = None) -> None:
        if len(values) < 2 or min(values) < 0:
            raise Refused(f"IntVar takes at least two sizes, none negative, but got {values}")
        values = sorted({int(value) for value in values})
        self._ranges: Ranges = {}  # of the symbols in it
        if len(values) == 1:
            symbolic_value, values = values[0], values * 2
        elif symbolic_value is None:
            symbol = _symbol_for(name) if name else f"_dim{next(_unnamed)}"
            symbolic_value = core.Graph().dim(symbol, values[0], values[-1])
            self._ranges[symbol] = _declared[symbol] = (values[0], values[-1])
        else:
            self._ranges = {s: _declared[s] for s in SYMBOL.findall(str(symbolic_value)) if s in _declared}
        self._attrs: dict[str, Any] = {"name": name, "values": values, "symbolic_value": symbolic_value}

    def lower_bound(self) -> int:
        return int(self._attrs["values"][0])

    def upper_bound(self) -> int:
        return int(self._attrs["values"][-1])

    def symbolic_value(self) -> Any:
        return self._attrs["symbolic_value"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (IntVar, int)) and repr(self) == repr(other)

    def __deepcopy__(self, memo: Any) -> IntVar:
        return self

    def __hash__(self) -> int:
        return hash(self.symbolic_value() if is_static(self) else repr(self))

    def __repr__(self) -> str:
        return str(self.symbolic_value())

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __truediv__ = __floordiv__ = _arithmetic(lambda a, b: (core.Size(0) + a) // b)
    __rtruediv__ = _arithmetic(lambda a, b: (core.Size(0) + a) // b, True)


class IntImm(IntVar):
    def __init__(self, value: int, name: str | None = None) -> None:
        if not isinstance(value, numbers.Integral):
            raise Refused(f"a size must be an integer or an IntVar, but got {value!r}")
        self._ranges = {}
        self._attrs = {"name": name, "values": [int(value)], "symbolic_value": int(value)}

    def value(self) -> int:
        return self.lower_bound()


class JaggedDim:
    """The bounds on the lengths of sequences. `make_jagged` attaches their offsets."""

    def __init__(self, min_value: IntVar | int, max_value: IntVar | int) -> None:
        low, high = as_dim(min_value), as_dim(max_value)
        if not 0 <= low.lower_bound() <= high.upper_bound():
            raise Refused(f"JaggedDim needs 0 <= min_value <= max_value, but got {low} and {high}")
        self._attrs: dict[str, Any] = {"values": [low, high], "offsets": None}

    def min_value(self) -> IntVar:
        return as_dim(self._attrs["values"][0])

    def max_value(self) -> IntVar:
        return as_dim(self._attrs["values"][1])

    def offsets(self) -> Any:
        return self._attrs["offsets"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JaggedDim) and self._attrs == other._attrs


class JaggedIntVar(IntVar):
    """The rows of all sequences of a batch, end to end."""

    def __init__(self, total_length: IntVar, batch_dim: IntVar, jagged_dims: Sequence[JaggedDim]) -> None:
        self._ranges = total_length._ranges
        self._attrs = {**total_length._attrs, "batch_dim": batch_dim, "jagged_dims": list(jagged_dims)}
        self._total_length = total_length

    def total_length(self) -> IntVar:
        return self._total_length

    def batch_dim(self) -> IntVar:
        return as_dim(self._attrs["batch_dim"])

    def jagged_dims(self) -> list[JaggedDim]:
        return list(self._attrs["jagged_dims"])

    def get_max_dense_shape(self) -> list[IntVar]:
        return [self.batch_dim(), *(dim.max_value() for dim in self.jagged_dims())]


def as_dim(size: Any) -> IntVar:
    """From an integer, an IntVar or an IntVarTensor."""
    size = getattr(size, "_attrs", {}).get("int_var", size)
    return size if isinstance(size, IntVar) else IntImm(size)


def is_static(dim: IntVar) -> bool:
    return dim.lower_bound() == dim.upper_bound()


def static(size: Any, role: str = "a size") -> int:
    dim = as_dim(size)
    if not is_static(dim):
        raise Refused(f"{role} is {dim}, from {dim.lower_bound()} to {dim.upper_bound()}; it must be static")
    return dim.lower_bound()


def ranges_of(dims: Iterable[IntVar]) -> Ranges:
    """A symbol that was given several ranges must lie in all of them."""
    ranges: Ranges = {}
    for dim in dims:
        for name, (low, high) in dim._ranges.items():
            before = ranges.get(name, (low, high))
            ranges[name] = (max(low, before[0]), min(high, before[1]))
    return ranges


def dim_of(size: Any, sources: Sequence[IntVar]) -> IntVar:
    """The IntVar for a size that was computed from `sources`: one of them, if it is equal."""
    symbols = SYMBOL.findall(text := str(size))
    if not symbols:
        return IntImm(int(text))
    if equal := [dim for dim in sources if repr(dim) == text]:
        return equal[0]
    low, high = -core.largest(-size), core.largest(size)
    if low == high:
        return IntImm(low)
    ranges = ranges_of(sources)
    if any(symbol not in ranges for symbol in symbols):  # it depends on the data
        return IntVar([max(low, 0), high])
    dim = IntVar([0, 1], symbolic_value=size)
    # A size is not negative, but an index or a factor may always be.
    dim._attrs["values"] = [max(low, 0) if high > 0 else low, high]
    dim._ranges = {symbol: ranges[symbol] for symbol in symbols}
    return dim
