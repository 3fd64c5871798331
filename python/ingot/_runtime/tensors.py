"""Lends callers' tensors to the core, and makes outputs of the kind that the inputs were."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .. import _core
from .errors import InputError

_DLPACK_GPUS = {2: "cuda", 13: "cuda", 10: "hip"}  # by device type
_EXPORT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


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
        return gpu_of(self) or "cpu"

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


def device_name(torch_device: object) -> str:
    """PyTorch for ROCm calls AMD's GPUs cuda."""
    name = str(torch_device)
    return name.replace("cuda", "hip") if sys.modules["torch"].version.hip else name


def gpu_of(tensor: Any) -> str | None:
    if is_torch(tensor):
        return device_name(f"cuda:{tensor.get_device()}") if tensor.is_cuda else None
    kind, ordinal = tensor.__dlpack_device__() if hasattr(tensor, "__dlpack_device__") else (None, 0)
    return f"{_DLPACK_GPUS[kind]}:{ordinal}" if kind in _DLPACK_GPUS else None


def type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def span_of(tensor: Any) -> int:
    """How many elements of memory lie from the first of a PyTorch tensor's to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _why_unreadable(tensor: Any) -> str:
    """PyTorch exports some tensors that have no memory, with an address that is only their offset."""
    torch = sys.modules["torch"]
    kind = type(tensor)
    if hasattr(kind, "full_tensor"):
        return f"is a {kind.__name__}, whose elements may be on other ranks; pass its full_tensor()"
    if tensor.is_nested:
        return "is a nested tensor; pass its values(), or compile the model with a nested example"
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {kind.__name__}, a subclass that computes its own elements; pass a plain tensor of them"
    if tensor.layout != torch.strided:
        return f"is not a dense tensor with data: its layout is {tensor.layout}; pass its to_dense()"
    if tensor.is_quantized:
        return f"is quantised, as {tensor.dtype}; pass its dequantize()"
    if tensor.is_meta:
        return "is not a dense tensor with data: it is on the meta device; load its values first"
    if not tensor.numel():
        return ""
    with contextlib.suppress(RuntimeError):  # under vmap, there is no storage to ask
        room = tensor.untyped_storage().nbytes() // tensor.element_size()
        if tensor.storage_offset() + span_of(tensor) <= room and torch._C._data_address(tensor):
            return ""
    return (
        "has no memory for its elements, as after its storage was freed or under torch.func; "
        "pass an ordinary tensor"
    )


def check_readable(tensor: Any, subject: str) -> None:
    if is_torch(tensor) and (reason := _why_unreadable(tensor)):
        raise InputError(f"{subject} {reason}")


def _has_dlpack_layout(array: Any) -> bool:
    """DLPack has one byte order, and counts strides in elements."""
    is_whole = array.flags.aligned or not any(stride % array.itemsize for stride in array.strides)
    return bool(is_whole and array.dtype.isnative)


def check_writable(tensor: Any, subject: str) -> None:
    """`lend` copies these, so a result would be lost."""
    if is_torch(tensor):
        is_copied = tensor.is_neg()
    elif isinstance(tensor, np.ndarray):
        is_copied = not _has_dlpack_layout(tensor) or (
            tensor.dtype == _BFLOAT16 and not tensor.flags.writeable
        )
    else:
        is_copied = isinstance(tensor, np.generic)
    if is_copied:
        raise InputError(
            f"{subject} cannot be written in place: it is a scalar, read-only, a negated view, a field of "
            "records or in the other byte order; pass an ordinary tensor"
        )


def _lend_array(array: Any) -> Any:
    if not _has_dlpack_layout(array):
        array = array.astype(array.dtype.newbyteorder("="))
    return _core.as_bfloat16(array.view(np.int16)) if array.dtype == _BFLOAT16 else array


def lend(tensor: Any, stream: int, subject: str = "the tensor") -> Any:
    """The tensor as the core takes it, ready for work on `stream`."""
    if isinstance(tensor, (np.ndarray, np.generic)):
        return _lend_array(np.asarray(tensor))
    check_readable(tensor, subject)
    try:
        if is_torch(tensor):
            # Ten times as fast as __dlpack__, which also refuses tensors that require gradients.
            return sys.modules["torch"].to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)
        if gpu := gpu_of(tensor):
            # DLPack numbers CUDA's default stream 1, and ROCm's 0.
            return tensor.__dlpack__(stream=stream or int(gpu.startswith("cuda")))
    except _EXPORT_ERRORS as error:
        raise InputError(
            f"cannot read {subject}, a {type(tensor).__name__}, through DLPack: {error}"
        ) from error
    return tensor


def corner(tensor: Any, shape: Sequence[int]) -> Any:
    """A view of the first `shape` elements along each axis."""
    if isinstance(tensor, np.ndarray) or is_torch(tensor):
        return tensor[tuple(map(slice, shape))]
    return Tensor(_core.corner(lend(tensor, 0), shape), str(tensor.dtype), shape)


class Library:
    """Where a call's outputs come from. This one makes NumPy arrays."""

    needs_synchronize = False  # outputs that it makes cannot tell their readers which stream to wait for
    torch_gpu: Any = None  # the device, if PyTorch's streams and allocator are involved

    def current_stream(self) -> int:
        return 0

    def lend(self, tensors: list[Any], stream: int, subjects: Iterable[str]) -> list[Any]:
        return [lend(tensor, stream, subject) for tensor, subject in zip(tensors, subjects, strict=False)]

    def empty(self, engine: _core.Engine, dtype: str, shape: list[int]) -> Any:
        if dtype == "bfloat16":
            return Tensor(engine.empty(dtype, shape, False), dtype, shape)
        return np.empty(shape, dtype)


class _Neutral(Library):
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = self.needs_synchronize = on_gpu

    def empty(self, engine: _core.Engine, dtype: str, shape: list[int]) -> Any:
        return Tensor(engine.empty(dtype, shape, self._on_gpu), dtype, shape)


class _Torch(Library):
    """A GPU idles until the call has launched, so what can be looked up once is."""

    def __init__(self, ordinal: int) -> None:
        self._torch = torch = sys.modules["torch"]
        self._ordinal = ordinal
        self._device = torch.device("cpu") if ordinal < 0 else torch.device("cuda", ordinal)
        self.torch_gpu = None if ordinal < 0 else self._device
        _core.use_torch(torch.Tensor, torch.nn.Parameter)

    def current_stream(self) -> int:
        # What compiled PyTorch code calls: the public function builds a Stream object, in 5 us.
        return 0 if self._ordinal < 0 else self._torch._C._cuda_getCurrentRawStream(self._ordinal)

    def lend(self, tensors: list[Any], stream: int, subjects: Iterable[str]) -> list[Any]:
        return tensors if _core.are_plain(tensors) else super().lend(tensors, stream, subjects)

    def empty(self, engine: _core.Engine, dtype: str, shape: list[int]) -> Any:
        # With the size by position it takes twice as long.
        return self._torch.empty(size=shape, dtype=getattr(self._torch, dtype), device=self._device)


torch_on = functools.cache(_Torch)  # by the ordinal of a GPU, or -1 for the host


def library_of(tensors: Sequence[Any]) -> Library:
    """Among tensors of several kinds, one on a GPU decides, and otherwise PyTorch before NumPy."""
    from_torch = other = False
    for tensor in tensors:
        if is_torch(tensor):
            if tensor.is_cuda:
                return torch_on(tensor.get_device())
            from_torch = True
        elif not isinstance(tensor, (np.ndarray, np.generic)):
            if gpu_of(tensor):
                return _Neutral(on_gpu=True)
            other = True
    if from_torch:
        return torch_on(-1)
    return _Neutral(on_gpu=False) if other else Library()


def is_nested(tensor: Any) -> bool:
    """Such tensors neither trace nor speak DLPack, so they pass as values and offsets."""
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
