"""Lends callers' tensors to the core, and makes outputs of the kind that the inputs were."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _core
from ._errors import InputError

_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13


class Tensor:
    """An output for inputs that came from neither PyTorch nor NumPy, or of a type that NumPy lacks.

    Any library's `from_dlpack` takes it without a copy. Its contents are complete when the call returns.
    """

    __module__ = "ingot"

    def __init__(self, memory: Any, dtype: str, shape: Sequence[int]) -> None:
        self._memory = memory
        self.dtype = dtype
        self.shape = tuple(shape)

    @property
    def device(self) -> str:
        kind, ordinal = self.__dlpack_device__()
        return f"cuda:{ordinal}" if kind == _DLPACK_CUDA else "cpu"

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        return self._memory.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, ordinal = self._memory.__dlpack_device__()
        return kind, ordinal

    def __repr__(self) -> str:
        return f"ingot.Tensor(shape={self.shape}, dtype={self.dtype}, device={self.device})"


def is_torch(tensor: object) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    return torch is not None and isinstance(tensor, torch.Tensor)


def _is_on_gpu(tensor: Any) -> bool:
    locate = getattr(tensor, "__dlpack_device__", None)
    return locate is not None and locate()[0] in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED)


def gpu_of(tensor: Any) -> str | None:
    if is_torch(tensor):
        return f"cuda:{tensor.get_device()}" if tensor.is_cuda else None
    return f"cuda:{tensor.__dlpack_device__()[1]}" if _is_on_gpu(tensor) else None


def lend(tensor: Any, stream: int) -> Any:
    """The tensor as the core takes it, ready for work on `stream`."""
    if isinstance(tensor, (np.ndarray, np.generic)):
        return np.asarray(tensor)
    try:
        if is_torch(tensor):
            # Ten times as fast as __dlpack__, which also refuses tensors that require gradients.
            return sys.modules["torch"].to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)
        if _is_on_gpu(tensor):
            return tensor.__dlpack__(stream=stream or 1)  # DLPack's number for the default stream
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"cannot read a {type(tensor).__name__} through DLPack: {error}") from error
    return tensor


def corner(tensor: Any, shape: Sequence[int]) -> Any:
    """A view of the first `shape` elements along each axis."""
    if isinstance(tensor, np.ndarray) or is_torch(tensor):
        return tensor[tuple(map(slice, shape))]
    return Tensor(_core.corner(lend(tensor, 0), shape), str(tensor.dtype), shape)


def stream_handle(stream: Any) -> int:
    if isinstance(stream, int) and stream >= 0:
        return stream
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InputError(f"stream is {stream!r}; pass a torch.cuda.Stream, or a CUDA stream's handle as an int")


class Library:
    """Where a call's outputs come from. This one makes NumPy arrays."""

    needs_synchronize = False  # outputs that it makes cannot tell their readers which stream to wait for

    def current_stream(self) -> int:
        return 0

    def empty(self, engine: _core.Engine, dtype: str, shape: list[int], stream: int) -> Any:
        if dtype == "bfloat16":
            return Tensor(engine.empty(dtype, shape, False), dtype, shape)
        return np.empty(shape, dtype)


class _Neutral(Library):
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = self.needs_synchronize = on_gpu

    def empty(self, engine: _core.Engine, dtype: str, shape: list[int], stream: int) -> Any:
        return Tensor(engine.empty(dtype, shape, self._on_gpu), dtype, shape)


class _Torch(Library):
    def __init__(self, device: Any) -> None:
        self._torch = torch = sys.modules["torch"]
        self._device = device
        # What compiled PyTorch code calls: the public function builds a Stream object, in 5 us.
        self._stream: int = 0 if device.index is None else torch._C._cuda_getCurrentRawStream(device.index)

    def current_stream(self) -> int:
        return self._stream

    def empty(self, engine: _core.Engine, dtype: str, shape: list[int], stream: int) -> Any:
        torch, device = self._torch, self._device
        if stream == self._stream or device.index is None:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        # PyTorch hands out memory that earlier work on the allocating stream may still be using.
        owner = torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        with torch.cuda.stream(owner):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)


def library_of(tensors: Sequence[Any]) -> Library:
    """Among tensors of several kinds, one on a GPU decides, and otherwise PyTorch before NumPy."""
    from_torch = other = False
    for tensor in tensors:
        if is_torch(tensor):
            if tensor.is_cuda:
                return _Torch(tensor.device)
            from_torch = True
        elif not isinstance(tensor, (np.ndarray, np.generic)):
            if _is_on_gpu(tensor):
                return _Neutral(on_gpu=True)
            other = True
    if from_torch:
        return _Torch(sys.modules["torch"].device("cpu"))
    return _Neutral(on_gpu=False) if other else Library()
