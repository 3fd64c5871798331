"""Pointwise operators, on dense and jagged tensors and on sizes."""

import enum
import functools
import inspect
import operator as python
from collections.abc import Callable
from typing import Any

from ._dims import as_dim
from ._errors import Refused
from ._jagged import aligned_with_jagged
from ._operator import OPERATORS, define, operator
from ._tensor import ARITHMETIC, IntVarTensor, Tensor, as_type, aten, tensors_in

__all__ = ["FuncEnum"]


def _unary(name: str, **options: Any) -> Callable[..., Tensor]:
    return lambda x: aten(name, x, **options)


def _binary(name: str) -> Callable[..., Tensor]:
    return lambda a, b: aten(name, a, b)


def _clamp_nan_to_num(x: Tensor, low: Any, high: Any, nan: Any) -> Tensor:
    return aten("where", aten("isnan", x), nan, aten("clamp", x, min=low, max=high))


# In the order of FuncEnum's values.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name.upper(): _binary(name) for name in ("add", "sub", "mul", "div")},
    **{name.upper(): _unary(name) for name in ("tanh", "cos", "sin", "sign", "abs")},
    "LOGE": _unary("log"),
    "EXP": _unary("exp"),
    "SQRT": _unary("sqrt"),
    "MAX": _binary("maximum"),
    "MIN": _binary("minimum"),
    "SIGMOID": _unary("sigmoid"),
    "LRELU": _binary("leaky_relu"),
    "HARDTANH": lambda x, low, high: aten("hardtanh", x, low, high),
    "RELU": _unary("relu"),
    "NAN_TO_NUM": lambda x, nan, posinf, neginf: aten("nan_to_num", x, nan=nan, posinf=posinf, neginf=neginf),
    "CLAMP_NAN_TO_NUM": _clamp_nan_to_num,
    "SILU": _unary("silu"),
    "POW": _binary("pow"),
    "GELU": _unary("gelu", approximate="none"),
    "FASTGELU": _unary("gelu", approximate="tanh"),
    "SOFTPLUS": lambda x, beta=1, threshold=20: aten("softplus", x, beta=beta, threshold=threshold),
    "ELU": lambda x, alpha=1: aten("elu", x, alpha, 1, 1),
    "SOFTSIGN": lambda x: x / (aten("abs", x) + 1),
    "FLOOR_DIV": _binary("floor_divide"),
    "CELU": lambda x, alpha=1: aten("celu", x, alpha),
    "FLOOR": _unary("floor"),
    "LOG1P": _unary("log1p"),
    "RECIPROCAL": _unary("reciprocal"),
}
FuncEnum: Any = enum.Enum("FuncEnum", list(_FUNCTIONS))  # type: ignore[misc]

# The words that end fused names.
ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: _FUNCTIONS[name.upper()] for name in ("relu", "sigmoid", "tanh", "gelu", "silu")},
    "fast_gelu": _FUNCTIONS["FASTGELU"],
    "swish": _FUNCTIONS["SILU"],
    "hardswish": _unary("hardswish"),
    "elup1": lambda x: aten("where", aten("ge", x, 0), x + 1, aten("exp", x)),
    "softmax": lambda x: aten("softmax", x, dim=-1),
}

_ON_SIZES = {"ADD": python.add, "SUB": python.sub, "MUL": python.mul, "DIV": python.truediv}


@operator
def elementwise(*args: Any, func_enum: Any) -> Tensor:
    function = _FUNCTIONS[func_enum.name]
    try:
        inspect.signature(function).bind(*args)
    except TypeError as error:
        raise Refused(f"{func_enum.name} cannot take {len(args)} operands: {error}") from None
    if all(isinstance(x, IntVarTensor) for x in tensors_in(args)):  # nothing has a type yet
        typed = [x.dtype() for x in args if isinstance(x, Tensor) and x.is_a_const_num()]
        dtype = typed[0] if typed else "float32"  # half would round a size above 2048
        first = aten("scalar_tensor", args[0], dtype=as_type(dtype if "int" in dtype else "float32"))
        return cast(function(first, *args[1:]), dtype)
    return function(*aligned_with_jagged(args))


@operator
def int_elementwise(*args: Any, func_enum: Any) -> IntVarTensor:
    if func_enum.name not in _ON_SIZES:
        raise Refused(f"sizes have {', '.join(_ON_SIZES)}, but not {func_enum.name}")
    return IntVarTensor(functools.reduce(_ON_SIZES[func_enum.name], map(as_dim, args)))


def _arithmetic(function: str, *args: Any) -> Tensor:
    on_sizes = all(isinstance(x, (IntVarTensor, int)) for x in args)
    result: Tensor = OPERATORS["int_elementwise" if on_sizes else "elementwise"](FuncEnum[function])(*args)
    return result


ARITHMETIC.update({name: functools.partial(_arithmetic, name) for name in ("ADD", "SUB", "MUL", "DIV")})


@operator
def clamp(x: Tensor, min_value: Any = None, max_value: Any = None) -> Tensor:
    if min_value is None and max_value is None:
        raise Refused("give min_value, max_value or both")
    return aten("clamp", x, min=min_value, max=max_value)


@operator
def cast(x: Tensor, dtype: str = "bfloat16") -> Tensor:
    return aten("to.dtype", x, dtype=as_type(dtype))


@operator
def where(condition: Tensor, input_tensor: Any, other_tensor: Any, dtype: str = "") -> Tensor:
    if not tensors_in([input_tensor, other_tensor]):
        if not dtype:
            raise Refused("both sides are numbers, so give dtype")
        input_tensor = aten("scalar_tensor", input_tensor, dtype=as_type(dtype))
    result = aten("where", *aligned_with_jagged([condition, input_tensor, other_tensor]))
    return cast(result, dtype) if dtype else result


def _comparison(name: str) -> Callable[..., Tensor]:
    return lambda left, right: aten(name, *aligned_with_jagged([left, right]))


for _name in ("ge", "le", "gt", "lt", "eq", "ne"):
    define(_name, _comparison(_name))

# These are functions and not classes: `ops.tanh(x)`.
_SPELLINGS = {"LOGE": "log", "LRELU": "leaky_relu", "FASTGELU": "fast_gelu"}
EXPORTS = {
    _SPELLINGS.get(name, name.lower()): OPERATORS["elementwise"](FuncEnum[name])
    for name in _FUNCTIONS
    if name not in (*_ON_SIZES, "CLAMP_NAN_TO_NUM")
}
