"""`aitemplate.utils.shape_utils`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ._dims import IntImm, IntVar, as_dim, is_static, static

Shape = Sequence[IntVar]


def gen_int_var(values: Sequence[int], name: str | None = None, symbolic_value: Any = None) -> IntVar:
    return IntImm(values[0], name) if len(set(values)) == 1 else IntVar(values, name, symbolic_value)


def gen_int_var_min_max(values: Sequence[int], name: str | None = None, symbolic_value: Any = None) -> IntVar:
    return gen_int_var([min(values), max(values)], name, symbolic_value)


def get_broadcast_max_shape(shape1: Shape, shape2: Shape) -> tuple[bool, list[IntVar] | None]:
    pairs = list(itertools.zip_longest(reversed(shape1), reversed(shape2), fillvalue=IntImm(1)))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return False, None
    return True, [b if a == 1 else a for a, b in reversed(pairs)]


def get_num_rightmost_static_elements(shape: Shape, num_rightmost_dims: int | None = None) -> int:
    return math.prod(map(static, itertools.takewhile(is_static, shape[::-1][:num_rightmost_dims])))


def all_static_dimensions(shape: Shape, from_dim: int = 0) -> bool:
    return all(map(is_static, shape[from_dim:]))


def is_static_dimension(shape: Shape, dim: int) -> bool:
    return is_static(shape[dim])


def get_static_stride(shape: Shape, dim: int) -> int | None:
    return math.prod(map(static, shape[dim + 1 :])) if all_static_dimensions(shape, dim + 1) else None


def convert_shape_to_IntVar(shape: Sequence[Any]) -> list[IntVar]:
    return [as_dim(size) for size in shape]


def convert_IntVar_to_int(var: Any) -> int:
    return static(var)


def is_singleton_dimension(dim: Any) -> bool:
    return as_dim(dim) == 1


def is_same_shape(shapes1: Shape, shapes2: Shape) -> bool:
    return list(shapes1) == list(shapes2)
