"""Makes AITemplate's operator classes from functions."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from .._runtime.errors import Error
from ._errors import Attributes, Refused
from ._tensor import IntVarTensor, Tensor, aten, leaves, tensors_in

__all__ = ["Operator"]

Function = TypeVar("Function", bound=Callable[..., Any])

OPERATORS: dict[str, Any] = {}


class Operator:
    """The constructor takes the keyword-only parameters of a function, and a call takes the others."""

    _function: ClassVar[Callable[..., Any]]
    _options: ClassVar[inspect.Signature]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        name = type(self).__name__
        if not hasattr(self, "_function"):
            raise Refused(f"'{name}' is a custom operator, which the layer lacks; see ingot.custom")
        try:
            self._given = dict(self._options.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
        self._attrs = Attributes(op=name, name=None)

    def _get_op_attributes(self) -> dict[str, Any]:
        return dict(self._given)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = self._attrs["op"]
        if changed := [key for key in self._attrs if key not in ("op", "name")]:
            raise Refused(f"{name}: Ingot's AITemplate layer cannot honour _attrs['{changed[0]}']")
        sources = tensors_in([args, list(kwargs.values())])
        try:
            result = type(self)._function(*args, **kwargs, **self._given)
        except Refused as error:
            raise Refused(f"{name}: {error}") from None
        except Error:
            raise
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            given = {**kwargs, **self._given}
            raise Refused(f"{name} cannot take the operands {list(args)} with {given}: {error}") from error

        def own(x: Any) -> Any:
            if isinstance(x, (list, tuple)):
                return type(x)(map(own, x))
            if x in sources:  # naming the result must not rename an operand
                x = aten("alias", x)
            _label(x, self._attrs["name"] or name, sources)
            x._comes_from(sources)
            return x

        return own(result)


def _label(result: Tensor, layer: str, operands: list[Tensor]) -> None:
    """Gives the operator's name to the steps that it took, for errors and profiles."""
    pending = [result]
    while pending:
        x = pending.pop()
        if x not in operands and not isinstance(x, IntVarTensor) and x._step and not x._step[0].layer:
            x._step[0].layer = layer
            pending += [y for y in leaves(list(x._step[0].arguments.values())) if isinstance(y, Tensor)]


def operator_class(name: str, function: Callable[..., Any]) -> type[Operator]:
    options = [
        parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind == parameter.KEYWORD_ONLY
    ]
    members = {"_function": function, "_options": inspect.Signature(options), "__doc__": function.__doc__}
    return type(name, (Operator,), members)


def define(name: str, function: Callable[..., Any]) -> None:
    OPERATORS[name] = operator_class(name, function)


def operator(function: Function) -> Function:
    """Defines the operator of the function's name, and leaves the function for others to build on."""
    define(function.__name__, function)
    return function
