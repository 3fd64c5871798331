"""Jagged tensors: Ingot's packed ones, whose first dimension carries a tensor of offsets for each level."""

from collections.abc import Sequence
from typing import Any

from ._dims import IntImm, IntVar, JaggedDim, JaggedIntVar, is_static
from ._errors import Refused
from ._operator import operator
from ._tensor import Tensor, as_type, aten, conform, tensors_in
from ._views import arange, narrow, reshape, squeeze, transpose, unsqueeze


def jagged_dim(x: Tensor) -> JaggedIntVar:
    rows = x._size(0)
    if not isinstance(rows, JaggedIntVar):
        raise Refused(f"{x} is not jagged; pass it through make_jagged")
    return rows


def _rows_of_levels(rows: JaggedIntVar) -> list[IntVar]:
    """The sequences of one level are the rows of the level before."""
    return [*(dim.offsets()._size(0) - 1 for dim in rows.jagged_dims()[1:]), rows.total_length()]


def to_dense(x: Tensor, padding: float = 0) -> Tensor:
    rows = jagged_dim(x)
    for dim in reversed(rows.jagged_dims()):
        x = aten("ingot.to_padded", values=x, offsets=dim.offsets(), length=dim.max_value(), padding=padding)
    return conform(x, [rows.batch_dim(), *x.shape()[1:]])


def to_jagged(x: Tensor, rows: JaggedIntVar) -> Tensor:
    for dim, total in zip(rows.jagged_dims(), _rows_of_levels(rows), strict=True):
        x = aten("ingot.from_padded", padded=x, offsets=dim.offsets(), tokens=total)
    return conform(x, [rows, *x.shape()[1:]])


def aligned_with_jagged(operands: Sequence[Any]) -> list[Any]:
    """Beside a jagged operand, a dense one broadcasts to the padded shape. Takes its rows out of that."""
    jagged = [x for x in tensors_in(operands) if x.is_jagged()]
    if not jagged:
        return list(operands)
    rows, inner = jagged_dim(jagged[0]), jagged[0]._rank() - 1
    offsets = [[dim.offsets() for dim in jagged_dim(x).jagged_dims()] for x in jagged]
    if any(x._rank() != inner + 1 for x in jagged) or any(each != offsets[0] for each in offsets):
        raise Refused(f"the jagged operands {jagged} differ in their ranks or offsets")

    def align(x: Any) -> Any:
        if not isinstance(x, Tensor) or x._rank() <= inner:
            return x
        if x._rank() == inner + 1 and x._size(0) == rows:
            if is_static(rows) and not x.is_jagged():
                raise Refused(f"{x} could be packed or padded; give {jagged[0]} a dynamic total_length")
            x.shape()[0] = rows  # it has the same rows, and so is jagged from now on
            return x
        padded = rows.get_max_dense_shape()
        outer, rest = x.shape()[: x._rank() - inner], x.shape()[x._rank() - inner :]
        if len(outer) > len(padded):
            raise Refused(f"{x} has more axes than {jagged[0]} has when padded")
        if all(size == 1 for size in outer):
            return reshape(x, rest)
        # A bound serves as well as the longest length, which no input need determine.
        lengths = [size.upper_bound() for size in padded[1:]]
        outer = [IntImm(1)] * (len(padded) - len(outer)) + outer
        sizes = [
            wanted if size == 1 else size for size, wanted in zip(outer, [padded[0], *lengths], strict=True)
        ]
        return to_jagged(aten("expand", x, [*sizes, *rest]), rows)

    return [align(x) for x in operands]


def _checks(rows: JaggedIntVar, lengths_too: bool) -> list[Tensor]:
    checks = []
    for dim, total in zip(rows.jagged_dims(), _rows_of_levels(rows), strict=True):
        offsets = dim.offsets()
        lengths = narrow(offsets, 0, 1, None) - narrow(offsets, 0, 0, -1)
        low, high = (
            (dim.min_value().lower_bound(), dim.max_value().upper_bound()) if lengths_too else (0, total)
        )
        fits = aten("all", aten("logical_and", aten("ge", lengths, low), aten("le", lengths, high)))
        for end, wanted in ((0, 0), (-1, total)):
            fits = aten("logical_and", fits, aten("eq", aten("select", offsets, dim=0, index=end), wanted))
        message = f"offsets must rise from 0 to the number of rows, in steps of {low} to {high}"
        checks.append(aten("_assert_async.msg", fits, message))
    return checks


@operator
def make_jagged(
    source: Any,
    offsets_list: Sequence[Tensor],
    *,
    batch_dim: IntVar,
    jagged_dims: Sequence[JaggedDim],
    check_sequence_lengths: bool = True,
) -> Any:
    sources = [source] if isinstance(source, Tensor) else list(source)
    total = sources[0]._size(0)
    if is_static(total) or any(x._size(0) != total for x in sources):
        # A static one could not be told from a dense axis of that size.
        raise Refused(f"the sources are {sources}; they need one dynamic first dimension")
    if sources[0].is_jagged():  # as in AITemplate, they keep the offsets that they have
        return source
    if not jagged_dims or len(offsets_list) != len(jagged_dims):
        raise Refused(f"there are {len(jagged_dims)} jagged_dims and {len(offsets_list)} tensors of offsets")
    for dim, offsets in zip(jagged_dims, offsets_list, strict=True):
        if dim.offsets() not in (None, offsets):
            raise Refused(f"a JaggedDim has the offsets {dim.offsets()} already, and cannot take {offsets}")
        if offsets._rank() != 1 or not offsets.dtype().startswith("int"):
            raise Refused(f"the offsets are {offsets}; give a vector of int32 or int64")
        dim._attrs["offsets"] = offsets
    rows = JaggedIntVar(total, batch_dim, jagged_dims)
    batch = conform(narrow(offsets_list[0], 0, 1, None), [rows.batch_dim()])  # often nothing else gives it
    checks = _checks(rows, check_sequence_lengths)
    results = [conform(x, [rows, *x.shape()[1:]], batch, *checks) for x in sources]
    return results[0] if isinstance(source, Tensor) else results


@operator
def jagged_to_padded_dense(x: Tensor, *, padding_value: float = 0) -> Tensor:
    return to_dense(x, padding_value)


@operator
def padded_dense_to_jagged(x: Tensor, offsets_list: Sequence[Tensor], *, total_length: IntVar) -> Tensor:
    dims = [JaggedDim(0, size) for size in x.shape()[1 : 1 + len(offsets_list)]]
    for dim, offsets in zip(dims, offsets_list, strict=True):
        dim._attrs["offsets"] = offsets
    total = total_length.total_length() if isinstance(total_length, JaggedIntVar) else total_length
    return to_jagged(x, JaggedIntVar(total, x._size(0), dims))


@operator
def jagged_lengths_to_offsets(lengths: Tensor) -> Tensor:
    ends = aten("cumsum", lengths, dim=0, dtype=as_type(lengths.dtype()))
    return aten("constant_pad_nd", ends, pad=[1, 0])


@operator
def jagged_lengths_to_presences(lengths: Tensor, max_seq_len: int, dtype: str = "bool") -> Tensor:
    return aten("to.dtype", aten("lt", arange(max_seq_len), unsqueeze(lengths, dim=1)), dtype=as_type(dtype))


@operator
def batched_dense_vec_jagged_2d_mul(vectors: Tensor, matrices: Tensor) -> Tensor:
    """[batch, heads, length] times [rows, heads, size]."""
    offsets = [dim.offsets() for dim in jagged_dim(matrices).jagged_dims()]
    if len(offsets) != 1:
        raise Refused(f"the matrices have {len(offsets)} jagged dimensions; give one")
    padded = aten("ingot.to_padded", values=matrices, offsets=offsets[0], length=vectors._size(2), padding=0)
    padded = conform(padded, [vectors._size(0), *padded.shape()[1:]])
    return squeeze(aten("matmul", unsqueeze(vectors, dim=2), transpose(padded, 1, 2)), dim=2)
