"""Runs a model for the shapes of its results alone."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree


def _is_hollow(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_is_hollow, value))
    return isinstance(value, torch.Tensor) and (
        value.is_meta or value.is_floating_point() or value.is_complex()
    )


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to("meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_key, value)) if isinstance(value, (list, tuple)) else repr(value)


class ShapesOnly(TorchFunctionMode):
    """Floats become meta tensors. Integers keep their values until they meet those, since masks decide paths.

    Blocks and steps repeat the same operators, some of which take a millisecond, so results are kept.
    """

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Any, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = (*args, *kwargs.values())
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "size", "dim") or not _is_hollow(given):
            return func(*args, **kwargs)
        if name == "__bool__":  # such as a test for overflow
            return False
        key = func, tuple(kwargs), _key(given)
        if key not in self._results or (name.endswith("_") and not name.endswith("__")):
            args, kwargs = pytree.tree_map(_on_meta, (args, kwargs))
            self._results[key] = func(*args, **kwargs)
        return self._results[key]
