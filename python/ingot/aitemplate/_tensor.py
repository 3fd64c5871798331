"""Tensors, and the steps that compute them.

Programs need shapes while they build, but name and mark tensors afterwards. So each step runs twice: at once
in a graph of its own, for its shapes, and again in the model's graph when that is compiled.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._core import graph as core
from .._runtime.errors import CompileError
from ._dims import SYMBOL, IntVar, JaggedIntVar, as_dim, dim_of, is_static, ranges_of
from ._dtypes import get_dtype_size, normalize_dtype
from ._errors import Attributes, MissingName, Refused, lacks, refuse_options

__all__ = ["IntVarTensor", "Tensor", "_NumpyConstantTensorData", "_TorchConstantTensorData"]

# A short name stands for its first overload. Those of one operator mostly share a row.
_OVERLOADS = {name.removeprefix("aten.").rpartition(".")[0]: name for name in reversed(core.aten_names())}
_serials = itertools.count()


@dataclasses.dataclass(eq=False)
class Step:
    """One of Ingot's ATen operators, or "conform". Steps are numbered in an order in which they can run."""

    name: str
    arguments: dict[str, Any]
    layer: str = ""
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))
    shapes: list[list[IntVar]] = dataclasses.field(default_factory=list)


# What Python's operators do to tensors, by FuncEnum's names. `_elementwise` fills it.
ARITHMETIC: dict[str, Callable[[Any, Any], Tensor]] = {}


def _elementwise(function: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: ARITHMETIC[function](*((other, self) if reflected else (self, other)))


class Tensor:
    """A leaf is an input if `is_input`, a number if it has a `value`, and otherwise a constant."""

    def __init__(
        self,
        shape: Sequence[IntVar | int],
        name: str | None = None,
        src_ops: Any = None,
        dst_ops: Any = None,
        dtype: str = "float16",
        is_input: bool = False,
        is_output: bool = False,
        value: Any = None,
        is_view_of: Any = None,
        is_internal_constant: bool = False,
        skip_constant_folding: bool = False,
        check_nan_and_inf: bool = False,
        check_outputs: bool = False,
        original_name: str | None = None,
    ) -> None:
        refuse_options("Tensor", src_ops=src_ops, dst_ops=dst_ops, is_view_of=is_view_of)
        refuse_options("Tensor", check_nan_and_inf=check_nan_and_inf, check_outputs=check_outputs)
        normalize_dtype(dtype)
        self._attrs = Attributes(shape=[as_dim(size) for size in shape], name=name, dtype=dtype, value=value)
        self._attrs.update(is_input=is_input, is_output=is_output, data=None, depth=0)
        self._step: tuple[Step, int] | None = None  # and which of its results this is
        self._sources: list[Tensor] = []  # the operands of the AITemplate operator that made it

    def shape(self) -> list[IntVar]:
        shape: list[IntVar] = self._attrs["shape"]
        return shape

    def dtype(self) -> str:
        return str(self._attrs["dtype"])

    def _rank(self) -> int:
        return len(self.shape())

    def _size(self, dim: int) -> IntVar:
        return self.shape()[dim]

    def is_a_const_num(self) -> bool:
        return not self.shape() and self._attrs["value"] is not None

    def is_jagged(self) -> bool:
        return bool(self.shape()) and isinstance(self._size(0), JaggedIntVar)

    def size_bytes(self, alignment: int = 1) -> int:
        size = math.prod(dim.upper_bound() for dim in self.shape()) * get_dtype_size(self.dtype())
        return size + -size % alignment

    def _bind_data(self, data: _TorchConstantTensorData) -> None:
        if self._step or self._attrs["is_input"]:
            raise Refused(f"only a constant can have data, and {self} is none")
        self._attrs["data"] = data

    def _refuse_edits(self) -> None:
        """Programs do write a result's shape, to rename its dynamic dimensions. That changes no value."""
        if not self._step:
            return
        real, claimed = self._step[0].shapes[self._step[1]], self.shape()
        pairs = zip(real, claimed, strict=False)
        if len(real) != len(claimed) or any(is_static(a) and is_static(b) and a != b for a, b in pairs):
            raise Refused(f"{self} is computed as {real}; use ops.reshape, not _attrs['shape']")
        if self._attrs["is_input"]:
            raise Refused(f"{self} is computed, so it cannot be an input")

    def _comes_from(self, sources: Sequence[Tensor]) -> None:
        self._sources = list(sources)
        self._attrs["depth"] = 1 + max((source._attrs["depth"] for source in sources), default=0)

    def __getattr__(self, name: str) -> Any:
        raise MissingName(lacks(f"Tensor.{name}"))

    def __repr__(self) -> str:
        return f"Tensor({self._attrs['name'] or 'unnamed'}, {self.dtype()}{self.shape()})"

    def __neg__(self) -> Tensor:
        return self * -1

    __add__, __radd__ = _elementwise("ADD"), _elementwise("ADD", True)
    __sub__, __rsub__ = _elementwise("SUB"), _elementwise("SUB", True)
    __mul__, __rmul__ = _elementwise("MUL"), _elementwise("MUL", True)
    __truediv__, __rtruediv__ = _elementwise("DIV"), _elementwise("DIV", True)


class IntVarTensor(Tensor):
    """A size as a value, such as `ops.size` gives."""

    def __init__(self, int_var: IntVar, name: str | None = None, **options: Any) -> None:
        super().__init__([], name, **options)
        self._attrs.update(int_var=int_var, symbolic_value=int_var.symbolic_value())


@dataclasses.dataclass
class _TorchConstantTensorData:
    tensor: Any


_NumpyConstantTensorData = _TorchConstantTensorData


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> list[Tensor]:
    """Without numbers, which are no part of a graph."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor) and not leaf.is_a_const_num()]


class Builder:
    """Runs steps in one of Ingot's graphs, whose symbols are those of `dims`."""

    def __init__(self, dims: Sequence[IntVar], value_of: Callable[[Tensor], core.Value]) -> None:
        self.graph, self.value_of = core.Graph(), value_of
        self.symbols: dict[str, Any] = {
            name: self.graph.dim(name, *bounds) for name, bounds in ranges_of(dims).items()
        }

    def knows(self, dim: IntVar) -> bool:
        return all(symbol in self.symbols for symbol in SYMBOL.findall(repr(dim)))

    def size(self, dim: IntVar) -> Any:
        if isinstance(value := dim.symbolic_value(), int):
            return value
        if not self.knows(dim):
            raise Refused(f"no input's shape determines the dimension {dim}; give an input an axis of it")
        if repr(dim) in self.symbols:
            return self.symbols[repr(dim)]
        return core.parse_size(self.graph, SYMBOL.sub(lambda name: f"({self.symbols[name[0]]})", repr(dim)))

    def argument(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self.argument(item) for item in value]
        if isinstance(value, (IntVar, IntVarTensor)):
            return self.size(as_dim(value))
        if isinstance(value, Tensor):
            return self.argument(value._attrs["value"]) if value.is_a_const_num() else self.value_of(value)
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        return value

    def run(self, step: Step) -> Any:
        arguments = {key: self.argument(value) for key, value in step.arguments.items()}
        return core.add_aten(
            self.graph, _OVERLOADS.get(step.name, f"aten.{step.name}"), arguments, step.layer
        )


def _result(step: Step, shape: Sequence[IntVar], dtype: str) -> Tensor:
    tensor = Tensor(shape, dtype=dtype)
    tensor._step = (step, len(step.shapes))
    tensor._comes_from(tensors_in(list(step.arguments.values())))
    step.shapes.append(list(shape))
    return tensor


def aten_results(name: str, *args: Any, **kwargs: Any) -> list[Tensor]:
    """Records an ATen operator. Ingot reads some arguments by position, and others by their schema's name."""
    step = Step(name, {**{str(i): value for i, value in enumerate(args)}, **kwargs})
    dims: list[IntVar] = []
    for leaf in leaves(list(step.arguments.values())):
        if isinstance(leaf, (IntVar, IntVarTensor)):
            dims.append(as_dim(leaf))
        elif isinstance(leaf, Tensor):
            leaf._refuse_edits()
            dims += leaf.shape()

    def stand_in(x: Tensor) -> core.Value:
        return builder.graph.input("x", normalize_dtype(x.dtype()), [builder.size(dim) for dim in x.shape()])

    builder = Builder(dims, stand_in)
    try:
        values = list(leaves(builder.run(step)))
    except CompileError as error:
        raise Refused(str(error)) from None
    shapes = [[dim_of(size, dims) for size in value.shape] for value in values]
    for shape in filter(None, shapes):  # jagged rows stay so, even if their number is static
        shape[0] = next((dim for dim in dims if isinstance(dim, JaggedIntVar) and dim == shape[0]), shape[0])
    return [_result(step, shape, value.dtype) for shape, value in zip(shapes, values, strict=True)]


def aten(name: str, *args: Any, **kwargs: Any) -> Tensor:
    return aten_results(name, *args, **kwargs)[0]


def conform(x: Tensor, shape: Sequence[IntVar], *after: Tensor) -> Tensor:
    """`x` with other names for its sizes. A run checks those that it knows, and learns the others.

    The steps of `after` are kept in the model, though nothing reads their results.
    """
    return _result(Step("conform", {"x": x, "after": after}), shape, x.dtype())


def as_type(dtype: str) -> core.DType:
    return core.DType(normalize_dtype(dtype))
