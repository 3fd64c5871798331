"""Checks the plain arguments of Ingot's operators."""

from __future__ import annotations

import numbers
import sys
from typing import Any

from ._errors import InputError

_MOST = 2**31 - 1


def count(name: str, value: Any, least: int = 0) -> Any:
    """An int, or a size that is being traced."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.SymInt):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= _MOST:
        raise InputError(f"{name} is {value!r}; give an int from {least} to {_MOST}")
    return int(value)


def number(name: str, value: Any) -> float | None:
    if value is not None and not isinstance(value, numbers.Real):
        raise InputError(f"{name} is {value!r}; give a float")
    return None if value is None else float(value)
