"""Packed tensors: sequences end to end in `values`, the i-th from row `offsets[i]` up to `offsets[i + 1]`.

Like `ingot.attention`, these run by themselves and inside a model that is being compiled.
"""

from typing import Any

from ._operators import call
from ._runtime.arguments import count, number

__all__ = ["from_padded", "pool", "to_padded"]


def to_padded(values: Any, offsets: Any, length: int, padding: float = 0, *, device: Any = None) -> Any:
    """[tokens, ...] as [sequences, length, ...]. A longer sequence is an error."""
    arguments = {"values": values, "offsets": offsets, "length": count("length", length)}
    return call("to_padded", {**arguments, "padding": number("padding", padding)}, device)


def from_padded(padded: Any, offsets: Any, tokens: int, *, device: Any = None) -> Any:
    """[sequences, length, ...] as [tokens, ...]. Rows outside all sequences are zero."""
    arguments = {"padded": padded, "offsets": offsets, "tokens": count("tokens", tokens)}
    return call("from_padded", arguments, device)


def pool(values: Any, offsets: Any, reduction: str = "mean", *, device: Any = None) -> Any:
    """[tokens, ...] as [sequences, ...], by the "sum", "mean", "min" or "max" of each sequence."""
    return call("pool", {"values": values, "offsets": offsets, "reduction": str(reduction)}, device)
