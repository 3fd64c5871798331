"""PyTorch's jagged nested tensors, which neither trace nor speak DLPack, as values and offsets."""

from __future__ import annotations

import sys
from typing import Any

from .errors import InputError
from .tensors import is_torch


def is_nested(tensor: Any) -> bool:
    return is_torch(tensor) and bool(tensor.is_nested)


def jagged_axis(name: str, tensor: Any) -> int:
    if tensor.layout != sys.modules["torch"].jagged:
        raise InputError(f"'{name}' is a strided nested tensor; make it with layout=torch.jagged")
    if tensor.lengths() is not None:
        raise InputError(f"'{name}' has gaps between its sequences; call .contiguous() on it")
    return int(tensor._ragged_idx)


def values_of(name: str, tensor: Any) -> Any:
    """With the tokens first: the jagged axis trades places with axis 1."""
    return tensor.values().transpose(0, jagged_axis(name, tensor) - 1)


def nested_like(source: Any, values: Any, axis: int) -> Any:
    """The reverse of `values_of`, with the sequences of `source`."""
    nested = sys.modules["torch"].nested.nested_tensor_from_jagged(
        values, source.offsets(), min_seqlen=source._maybe_min_seqlen, max_seqlen=source._maybe_max_seqlen
    )
    return nested if axis == 1 else nested.transpose(1, axis)


def same_sequences(a: Any, b: Any) -> bool:
    """Waits for the device only if they are not made from one tensor of offsets."""
    return a.offsets() is b.offsets() or a.offsets().long().equal(b.offsets().long())
