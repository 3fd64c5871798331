"""Hands a state dict to the core: on the model's GPU what is there already, and the rest on the host."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _core
from .errors import InputError, WeightError
from .tensors import check_readable, gpu_of, is_torch, torch_on


def _check(name: object, tensor: Any) -> None:
    if not isinstance(name, str):
        raise WeightError(f"weights are named by strings, but got {name!r}")
    try:
        check_readable(tensor, "it")
    except InputError as error:
        raise WeightError(f"cannot set weight '{name}': {error}") from None


def _for_device(tensor: Any, declared: str) -> Any:
    """Dense and of the declared type, which the GPU sees to far sooner than the host would."""
    torch = sys.modules["torch"]
    dtype = getattr(torch, declared)
    with contextlib.suppress(torch.OutOfMemoryError):
        # PyTorch would round a double twice on its way to 16 bits.
        if tensor.dtype in (torch.float16, torch.bfloat16, torch.float32) and dtype.is_floating_point:
            tensor = tensor.to(dtype)
        tensor = tensor.contiguous()
        if tensor.dtype == dtype and tensor.numel() and _core.are_plain([tensor]):
            return tensor
    return tensor.cpu()


def _placed(engine: _core.Engine, weights: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """One at a time, so that a checkpoint on another GPU is not held twice on the host."""
    declared = {name: dtype for names, dtype, _ in engine.head.weights for name in names}
    for name, tensor in weights.items():
        _check(name, tensor)
        if not is_torch(tensor):
            yield name, tensor
        elif name in declared and (gpu_of(tensor) or "emulator") == engine.device:
            yield name, _for_device(tensor.detach(), declared[name])
        else:
            yield name, tensor.detach().cpu()


def current_stream_on(device: str) -> int:
    """PyTorch's on that device. If PyTorch has not started the GPU's runtime, it has no tensor there."""
    torch, ordinal = sys.modules.get("torch"), device.partition(":")[2]
    if torch is None:
        return 0
    return torch_on(int(ordinal) if ordinal and torch.cuda.is_initialized() else -1).current_stream()


def set_from_tensors(engine: _core.Engine, weights: Mapping[str, Any]) -> None:
    engine.set_weights(_placed(engine, weights), False, current_stream_on(engine.device))
