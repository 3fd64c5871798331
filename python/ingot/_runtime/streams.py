"""Runs on a stream that is not PyTorch's current one."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from .errors import InputError

_DEFAULT_STREAMS = (0, 1)  # null, and CUDA's name for the legacy default stream


def stream_handle(stream: Any) -> int:
    if isinstance(stream, int) and stream >= 0:
        return stream
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InputError(f"stream is {stream!r}; pass a torch.cuda.Stream, or a stream's handle as an int")


@contextlib.contextmanager
def on_side_stream(stream: Any, device: Any, tensors: Sequence[Any]) -> Iterator[None]:
    """Makes `stream` current, after the work that may still be making or using `tensors`. PyTorch will not
    reuse their memory before it has finished."""
    torch, handle = sys.modules["torch"], stream_handle(stream)
    current = torch.cuda.current_stream(device)
    is_pytorchs = type(stream) is torch.cuda.Stream
    if handle in _DEFAULT_STREAMS:
        side, is_pytorchs = torch.cuda.default_stream(device), True
    else:
        side = stream if is_pytorchs else torch.cuda.ExternalStream(handle, device)
    if side.device != device:
        raise InputError(
            f"the stream is on {side.device}, but the tensors are on {device}; pass one of theirs"
        )
    with torch.cuda.device(device):
        was_capturing = torch.cuda.is_current_stream_capturing()
    with torch.cuda.stream(side):
        if not was_capturing and torch.cuda.is_current_stream_capturing():
            yield  # a capture cannot wait for work outside it, and nothing runs yet
            return
        side.wait_stream(current)
        yield
    if not is_pytorchs and not was_capturing:
        # PyTorch uses the stream when a tensor is freed, by when its owner may have destroyed it.
        side, foreign = torch.cuda.Stream(device), side
        side.wait_stream(foreign)
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
            tensor.record_stream(side)
