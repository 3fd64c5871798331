"""Checks the arguments that are no tensors: those of Ingot's operators, and the ranges of dimensions."""

from __future__ import annotations

import numbers
import sys
from typing import Any, NamedTuple

from .errors import CompileError, InputError

_MOST = 2**31 - 1
OPEN = -1  # a side of a band that has no limit
UNBOUNDED = 2**62  # from here on, a dimension's bound stands for "no bound"


def checked_range(name: str, bounds: Any) -> tuple[int, int]:
    match bounds:
        case (int(low), int(high)) if 0 <= low <= high < UNBOUNDED:
            return low, high
    raise CompileError(f"dims['{name}'] is {bounds!r}; give (min, max), with 0 <= min <= max")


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


class Band(NamedTuple):
    """A query sees so many keys before and after its place, which `from_end` counts from the last key."""

    before: int = OPEN
    after: int = OPEN
    from_end: bool = False

    def within(self, before: int, after: int) -> Band:
        def least(a: int, b: int) -> int:
            return max(a, b) if OPEN in (a, b) else min(a, b)

        return Band(least(self.before, before), least(self.after, after), self.from_end)


def band_of(causal: Any, window: Any) -> Band:
    if not isinstance(causal, (bool, str)) or causal not in (False, True, "bottom_right"):
        raise InputError(f"causal is {causal!r}; give False, True or 'bottom_right'")
    sides = window if isinstance(window, (tuple, list)) else (window, window)
    if len(sides) != 2:
        raise InputError(f"window is {window!r}; give an int, or a pair (before, after)")
    before, after = (OPEN if side is None else int(count("window", side)) for side in sides)
    return Band(before, 0 if causal else after, causal == "bottom_right")
