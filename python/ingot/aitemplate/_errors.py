"""Ingot's errors, in the classes that AITemplate's callers catch."""

from typing import Any

from .._runtime.errors import CompileError, Error, InputError, WeightError


class Refused(CompileError, RuntimeError, ValueError):
    """A graph or an option that the layer cannot honour."""


class BadCall(InputError, RuntimeError, ValueError):
    """A call's tensors do not fit the model."""


class BadConstant(WeightError, RuntimeError):
    """Constants are unset, unknown or of the wrong size."""


class MissingName(Error, AttributeError):
    """An attribute of AITemplate's that the layer lacks."""


class MissingModule(Error, ImportError):
    """Not a ModuleNotFoundError, whose message `from package import name` would replace."""


class MissingKey(Error, KeyError):
    """An entry of `_attrs` that the layer lacks."""


class Attributes(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise MissingKey(lacks(f"_attrs[{key!r}]"))


def lacks(name: str) -> str:
    return f"Ingot's AITemplate layer lacks '{name}'; docs/aitemplate.md lists what it has"


def refuse_options(owner: str, **options: object) -> None:
    """For options that the layer honours only while they are off."""
    for name, value in options.items():
        if value:
            raise Refused(f"{owner}: Ingot's AITemplate layer cannot honour {name}={value!r}")
