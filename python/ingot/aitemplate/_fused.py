"""Reads an operator's meaning from its fused name: a product or a convolution, then steps from left to right.

In `gemm_rcr_bias_add_relu`, `rcr` is the layout (row- or column-major) of A, B and the result. `bias`, `add`
and `mul` each take the next operand. Ingot's passes join the steps again.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from . import _attention, _detection, _norms  # noqa: F401  (they fill OPERATORS)
from ._elementwise import ACTIVATIONS
from ._errors import Refused
from ._images import convolve, without_padded_channels
from ._operator import OPERATORS, operator_class
from ._products import permuted, product
from ._tensor import Tensor, aten
from ._views import concatenate, count, reshape

_BINARY = {"bias": "add", "add": "add", "mul": "mul"}
_STEP = "|".join([*_BINARY, *ACTIVATIONS])
_STEPS = rf"(?P<steps>(_({_STEP}))*)"
_HINTS = "(_k1|_small_nk)?"  # these only chose a kernel


def _operands(steps: Sequence[str], *given: Tensor | None) -> list[Tensor]:
    operands = [x for x in given if x is not None]
    wanted = sum(step in _BINARY for step in steps)
    if len(operands) != wanted:
        raise Refused(f"it takes {2 + wanted} tensors, but got {2 + len(operands)}")
    return operands


def _finish(y: Tensor, steps: Sequence[str], operands: Sequence[Tensor]) -> Tensor:
    remaining = iter(operands)
    for step in steps:
        if step not in _BINARY:
            y = ACTIVATIONS[step](y)
            continue
        other = next(remaining)
        has_the_rows = other.shape()[-1:] == y.shape()[-1:] and count(other.shape()) == count(y.shape())
        if other._rank() != y._rank() and has_the_rows:
            other = reshape(other, y.shape())  # as where a residual kept the batch apart from the rows
        shape, y = y.shape(), aten(_BINARY[step], y, other)
        if y._rank() != len(shape) or any(a == 1 != b for a, b in zip(shape, y.shape(), strict=True)):
            raise Refused(f"the operand of '{step}' is {other.shape()}, but the result is {shape}")
    return y


def _product(kind: str, layout: str, steps: list[str]) -> Callable[..., Tensor]:
    def run(a: Tensor, b: Tensor, bias: Any = None, d0: Any = None, d1: Any = None, c: Any = None) -> Tensor:
        return _finish(product(kind, layout, a, b), steps, _operands(steps, bias, d0, d1, c))

    return run


def _permuted_product(kind: str, layout: str, steps: list[str]) -> Callable[..., Tensor]:
    plain, default = _product(kind, layout, steps), {"gemm": "20314", "perm021fc": "021"}.get(kind, "0213")

    def run(a: Tensor, b: Tensor, bias: Any = None, *, shape: Any = (), layout: str = default) -> Tensor:
        return permuted(plain(a, b, bias), shape, layout)

    def run_without_shape(a: Tensor, b: Tensor, bias: Any = None, *, layout: str = default) -> Tensor:
        return run(a, b, bias, layout=layout)

    return run_without_shape if kind == "perm021fc" else run


def _grouped_product(kind: str, layout: str, steps: list[str]) -> Callable[..., Any]:
    plain = _product(kind, layout, steps)

    def run(operand_groups: Sequence[Sequence[Tensor]], output_stride_dim: int | None = None) -> Any:
        results = [plain(*group) for group in operand_groups]
        return results if output_stride_dim is None else concatenate(results, output_stride_dim)

    return run


def _dual_product(kind: str, layout: str, steps: list[str], join: str) -> Callable[..., Tensor]:
    first = _product(kind, layout, steps)
    return lambda a, b, bias: aten(join, first(a, b), product(kind, layout, a, bias))


def _convolution(sides: int, steps: list[str], transposed: bool, few_channels: bool) -> Callable[..., Tensor]:
    def run(
        x: Tensor,
        w: Tensor,
        b: Any = None,
        r: Any = None,
        *,
        stride: Any,
        pad: Any,
        dilate: Any = 1,
        group: int = 1,
    ) -> Tensor:
        operands = _operands(steps, b, r)
        has_bias = steps[:1] == ["bias"]
        y = convolve(x, w, b if has_bias else None, sides, stride, pad, dilate, group, transposed)
        return _finish(y, steps[has_bias:], operands[has_bias:])

    def run_on_few_channels(
        x: Tensor,
        w: Tensor,
        b: Any = None,
        *,
        stride: Any,
        pad: Any,
        dilate: Any = 1,
        auto_padding: bool = True,
    ) -> Tensor:
        w = without_padded_channels(w, x) if auto_padding else w
        return run(x, w, b, stride=stride, pad=pad, dilate=dilate)

    return run_on_few_channels if few_channels else run


def _parse(name: str) -> Callable[..., Any] | None:
    def match(pattern: str) -> dict[str, Any] | None:
        found = re.fullmatch(pattern, name)
        if not found:
            return None
        return {
            **found.groupdict(),
            "steps": re.findall(_STEP, found["steps"] + (found.groupdict().get("last") or "")),
        }

    head = "(?P<kind>gemm|bmm|perm021fc|perm102_bmm)_(?P<layout>[rc]{3})"
    if parts := match(f"{head}{_HINTS}{_STEPS}"):
        return _product(**parts)
    if parts := match(f"{head}{_STEPS}_permute(?P<last>_elup1)?"):
        return _permuted_product(parts["kind"], parts["layout"], parts["steps"])
    if parts := match(f"group_{head}{_STEPS}"):
        return _grouped_product(**parts)
    if parts := match(f"dual_{head}{_STEPS}(?P<div>_div)?"):
        return _dual_product(parts["kind"], parts["layout"], parts["steps"], "div" if parts["div"] else "mul")
    if parts := match(
        rf"(?P<up>transposed_)?conv(?P<sides>[23])d(_depthwise)?{_STEPS}(?P<few>_few_channels)?"
    ):
        return _convolution(int(parts["sides"]), parts["steps"], bool(parts["up"]), bool(parts["few"]))
    return None


@functools.cache
def find_operator(name: str) -> Any:
    """The class of that name, from a table or else from the grammar; or None."""
    if name in OPERATORS:
        return OPERATORS[name]
    function = _parse(name)
    return None if function is None else operator_class(name, function)
