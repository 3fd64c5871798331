"""Matrix products in AITemplate's layouts. `_fused` names most of them."""

from collections.abc import Sequence

from ._errors import Refused
from ._operator import operator
from ._tensor import Tensor, aten
from ._views import count, permute, reshape, transpose


def product(kind: str, layout: str, a: Tensor, b: Tensor) -> Tensor:
    """A column-major matrix is stored as its transpose."""
    if kind == "perm102_bmm":  # the batch is the middle axis of A and of the result
        return transpose(product("bmm", layout, transpose(a, 0, 1), b), 0, 1)
    a, b = (transpose(x, -1, -2) if order == "c" else x for x, order in zip((a, b), layout, strict=False))
    y = aten("matmul", a, b)
    return transpose(y, -1, -2) if layout[2] == "c" else y


def permuted(y: Tensor, shape: Sequence[int], layout: str) -> Tensor:
    """Cuts a product's axes into the factors in `shape`, and reorders those."""
    rows, columns = count(y.shape()[:-1]), y._size(-1)
    match layout, *shape:
        case ("021",):
            return transpose(y, -1, -2)
        case "0213", heads:
            return transpose(reshape(y, [y._size(0) / heads, heads, *y.shape()[1:]]), 1, 2)
        case "0213", length, heads:
            return transpose(reshape(y, [rows / length, length, heads, columns / heads]), 1, 2)
        case "20314" | "m2n3", length, parts, heads:
            factors = [rows / length, length, parts, heads, columns / parts / heads]
        case "m3n2", middle, inner, heads:
            factors = [rows / middle / inner, middle, inner, heads, columns / heads]
        case _:
            raise Refused(f"layout={layout!r} is unknown, or does not go with shape={shape}")
    return permute(reshape(y, factors), [2, 0, 3, 1, 4])


@operator
def bmm_rcr_n1(a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    y = product("bmm", "rcr", a, b)
    return y if alpha == 1 else y * alpha
