"""Keeps PyTorch's tracers from starting the GPU's driver, after which a forked child cannot use the GPU.

They ask `torch.cuda.is_available()`, which starts the driver, and on a yes they save the GPU's random state.
So they are told that there is no GPU. The module's own code, and a file that keeps the answer as it is
imported, get the truth from NVML, which is no obstacle to a fork. Other threads see no change.

What `is_available` calls is replaced, and not that function itself, which Dynamo knows by its identity.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.utils import _triton

_TRACERS = ("torch._subclasses.", "torch._dynamo.", _triton.__name__)
_FORWARDERS = ("torch.cuda", "torch.accelerator")

# The modules that were told that there is no GPU. None outside `driver_left_alone`.
_told: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("told", default=None)


def _hides_gpus_from(frame: FrameType) -> bool:
    """`frame` is a call of a function in torch.cuda."""
    told = _told.get()
    if told is None or frame.f_code.co_name != "is_available":
        return False
    while frame.f_back and frame.f_globals.get("__name__") in _FORWARDERS:
        frame = frame.f_back
    asker = frame.f_globals.get("__name__", "")
    if not asker.startswith(_TRACERS) or frame.f_code.co_name == "<module>":
        return False
    told.add(asker)
    return True


def _patch(stack: contextlib.ExitStack) -> None:
    core: Any = torch._C
    cuda: Any = torch.cuda
    uses_nvml, count = cuda._nvml_based_avail, core._cuda_getDeviceCount
    set_guard, is_capturing = core._ensureCUDADeviceGuardSet, cuda.graphs._cuda_isCurrentStreamCapturing

    def asks_nvml() -> bool:
        return uses_nvml() if _told.get() is None else not _hides_gpus_from(sys._getframe(1))

    def counted() -> Any:
        return 0 if _hides_gpus_from(sys._getframe(1)) else count()

    def guard_set() -> None:
        if _told.get() is None:  # it counts the GPUs in C++, and serves only fake tensors on one
            set_guard()

    def captures() -> Any:  # transformers asks this in every forward
        return (_told.get() is None or cuda.is_initialized()) and is_capturing()

    stack.enter_context(mock.patch.object(cuda.graphs, "_cuda_isCurrentStreamCapturing", captures))
    stack.enter_context(mock.patch.object(cuda, "_nvml_based_avail", asks_nvml))
    stack.enter_context(mock.patch.object(core, "_cuda_getDeviceCount", counted))
    stack.enter_context(mock.patch.object(core, "_ensureCUDADeviceGuardSet", guard_set))


class _SharedPatches:
    """In place while any thread is inside. Threads need not leave in the order that they came."""

    def __init__(self) -> None:
        self._lock, self._users, self._stack = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                _patch(self._stack)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


_patches = _SharedPatches()


@contextlib.contextmanager
def driver_left_alone() -> Iterator[None]:
    """Holds in this thread, and in those that copy its context."""
    cuda: Any = torch.cuda
    if not cuda._is_compiled() or cuda.is_initialized():  # as it is once any tensor is on a GPU
        yield
        return
    told: set[str] = set()
    token = _told.set(told)
    try:
        with _patches:
            yield
    finally:
        _told.reset(token)
        if _triton.__name__ in told:  # it caches the answer, which would disable Inductor's GPU kernels
            for function in vars(_triton).values():
                if hasattr(function, "cache_clear"):
                    function.cache_clear()
