"""Operators that move or select elements, and those on shapes and lists."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ._dims import IntImm, IntVar, as_dim, is_static, ranges_of, static
from ._errors import Refused
from ._operator import OPERATORS, define, operator
from ._tensor import IntVarTensor, Tensor, as_type, aten, aten_results, conform

_TO_THE_END = 2**31 - 1


def count(dims: Sequence[IntVar]) -> IntVar:
    return math.prod(dims, start=IntImm(1))


@operator
def reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    dims = [as_dim(size) for size in shape]
    dynamic = [i for i, dim in enumerate(dims) if not is_static(dim)]
    known = ranges_of(x.shape())
    new = [i for i in dynamic if any(symbol not in known for symbol in dims[i]._ranges)]
    if len(new) == 1 and IntImm(-1) not in dims:
        # An IntVar that is new here names whatever the others leave, as -1 does.
        inferred = aten("reshape", x, [-1 if i in new else dim for i, dim in enumerate(dims)])
        named = conform(inferred, dims)
        return conform(inferred, inferred.shape(), named) if inferred._size(new[0]) in x.shape() else named
    return aten("reshape", x, dims)


@operator
def flatten(x: Tensor, *, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return aten("flatten", x, start_dim, end_dim)


@operator
def squeeze(x: Tensor, *, dim: int | None) -> Tensor:
    """A dynamic dimension stays, even when it is 1."""
    axes = range(x._rank()) if dim is None else [dim]
    return aten("squeeze.dims", x, dim=[axis for axis in axes if x._size(axis) == 1])


@operator
def unsqueeze(x: Tensor, *, dim: int) -> Tensor:
    return aten("unsqueeze", x, dim=dim)


@operator
def identity(x: Tensor) -> Tensor:
    return x


@operator
def expand(
    tensor: Tensor, shape: Sequence[Any], index_type: str = "int64", optimize_fixed_dims: bool = True
) -> Tensor:
    for size, wanted in zip(reversed(tensor.shape()), map(as_dim, reversed(shape)), strict=False):
        if size != 1 and wanted not in (size, -1):
            raise Refused(f"cannot expand {tensor.shape()} to {list(map(as_dim, shape))}: only a 1 can grow")
    return aten("expand", tensor, shape)


@operator
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return aten("permute", x, dims=dims)


@operator
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    return aten("transpose", x, dim0, dim1)


def _permutation(digits: str) -> Callable[..., Tensor]:
    return lambda x: permute(x, [int(digit) for digit in digits])


define("permute021", lambda x: transpose(x, -1, -2))  # with any number of leading axes
for _digits in ("102", "210", "0213"):
    define(f"permute{_digits}", _permutation(_digits))


@operator
def concatenate(inputs: Sequence[Tensor], dim: int = 0, *, fast_cat: bool = True) -> Tensor:
    return aten("cat", [x for x in inputs if x.shape() != [0]] or inputs[:1], dim=dim)


@operator
def concatenate_tanh(inputs: Sequence[Tensor], dim: int = 0) -> Tensor:
    return aten("tanh", concatenate(inputs, dim))


@operator
def split(x: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    name = "split_with_sizes" if isinstance(split_size_or_sections, (list, tuple)) else "split.Tensor"
    return tuple(aten_results(name, x, split_size_or_sections, dim=dim))


@operator
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    static(input._size(dim), "the size to cut")
    return tuple(aten_results("chunk", input, chunks=chunks, dim=dim))


def narrow(x: Tensor, axis: int, start: Any, end: Any) -> Tensor:
    return aten("slice", x, dim=axis, start=start, end=end, step=1)


@operator
def dynamic_slice(x: Tensor, start_indices: Sequence[Any], end_indices: Sequence[Any]) -> Tensor:
    if not len(start_indices) == len(end_indices) == x._rank():
        raise Refused(f"give a start and an end for each axis of {x.shape()}")
    for axis, (start, end) in enumerate(zip(start_indices, end_indices, strict=True)):
        x = narrow(x, axis, start, None if end == _TO_THE_END else end)
    return x


@operator
def full(shape: Any, fill_value: float, dtype: str = "float16") -> Tensor:
    sizes = shape if isinstance(shape, (list, tuple)) else [shape]
    return aten("full", size=sizes, fill_value=fill_value, dtype=as_type(dtype))


def arange(length: Any, trailing_axes: int = 0) -> Tensor:
    return aten("reshape", aten("arange", end=length, dtype=as_type("int64")), [length] + [1] * trailing_axes)


@operator
def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return aten("gather", x, dim=dim, index=index)


@operator
def batch_gather(x: Tensor, indices: Tensor) -> Tensor:
    """Along the last axis of `indices`, whose other axes are the first of `x`."""
    axis = indices._rank() - 1
    batch = [arange(size, axis - i) for i, size in enumerate(x.shape()[:axis])]
    return aten("index", x, indices=[*batch, indices])


@operator
def index_select(x: Tensor, dim_idxs: Tensor, *, dim: int = 0) -> Tensor:
    return aten("index_select", x, dim=dim, index=dim_idxs)


@operator
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    return aten("masked_select", x, mask=mask)


@operator
def topk(x: Tensor, *, k: Any) -> tuple[Tensor, ...]:
    return tuple(aten_results("topk", x, k=k, dim=-1, largest=True))


@operator
def pad_last_dim(x: Tensor, *, ndim: int, out_dim: int) -> Tensor:
    if x._rank() != ndim or x._size(-1).upper_bound() > out_dim:
        raise Refused(f"cannot pad {x.shape()} to {ndim} axes that end in {out_dim}")
    return aten("constant_pad_nd", x, pad=[0, out_dim - x._size(-1)])


define("nhwc3to4", lambda x: pad_last_dim(x, ndim=4, out_dim=4))
define("nhwc3to8", lambda x: pad_last_dim(x, ndim=4, out_dim=8))
define("ndhwc3to8", lambda x: pad_last_dim(x, ndim=5, out_dim=8))


@operator
def size(x: Tensor, dim: int | None = None) -> Any:
    return [IntVarTensor(each) for each in x.shape()] if dim is None else IntVarTensor(x._size(dim))


# These return their operands themselves.
OPERATORS["getitem"] = lambda: lambda vals, index: vals[int(index)]
OPERATORS["tuple_construct"] = lambda: lambda *args: args
OPERATORS["list_construct"] = lambda: lambda *args: list(args)
