"""What Ingot has put into a model, so that it can be taken out again, or left out of a copy to trace."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..modules import architecture
from . import longrope

_RECORD = "_ingot_patches"  # in each layer that has any: their names
_CLASS = "_ingot_class"  # in a subclass that stands in for the model's class: that class
_MEMBERS = "_ingot_members"  # in the same: what it overrides


def own_class(module: nn.Module) -> Any:
    return vars(type(module)).get(_CLASS, type(module))


def replace_class(module: nn.Module, **members: Any) -> None:
    """With a subclass of the same name. A property, unlike a method, cannot be replaced in one object."""
    kind = own_class(module)
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, _CLASS: kind}
    earlier = vars(type(module)).get(_MEMBERS, {})
    members = earlier | members
    module.__class__ = type(kind)(kind.__name__, (kind,), names | members | {_MEMBERS: members})


@contextlib.contextmanager
def recorded(module: nn.Module) -> Iterator[None]:
    """Takes each attribute that is set meanwhile for a patch."""
    before = [(layer, dict(vars(layer))) for layer in module.modules()]
    try:
        yield
    finally:
        for layer, earlier in before:
            names = [name for name, x in vars(layer).items() if name not in earlier or earlier[name] is not x]
            if names:
                vars(layer)[_RECORD] = (*earlier.get(_RECORD, ()), *names)


def remove(module: nn.Module) -> None:
    for layer in module.modules():
        for name in vars(layer).pop(_RECORD, ()):
            vars(layer).pop(name, None)
    module.__class__ = own_class(module)


def plain_copy(module: nn.Module, keeps_adapters: bool = False) -> Any:
    """It shares the model's tensors. The outermost hooks stay behind, since they run around `forward`."""
    twin = architecture.copy_of(module, keeps_adapters)
    remove(twin)
    twin._forward_pre_hooks.clear()
    twin._forward_hooks.clear()
    return twin


def twin_for(module: nn.Module, name: str) -> Any:
    """A plain copy whose `forward` is the method of this name, with no cache unless it is asked for one."""
    twin = plain_copy(module)
    longrope.forget_frequencies(twin)
    method = types.MethodType(getattr(type(twin), name), twin)
    parameters = inspect.signature(method).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    is_caching = getattr(twin.config.get_text_config(), "use_cache", False)
    defaults = {"use_cache": False} if is_caching and ("use_cache" in parameters or takes_any) else {}
    twin.forward = functools.wraps(method)(lambda *args, **kwargs: method(*args, **defaults | kwargs))
    return twin
