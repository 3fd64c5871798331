"""Keeps PyTorch's tracers from starting the GPU's driver, after which a forked child cannot use the GPU.

They ask `torch.cuda.is_available()`, which starts the driver, and on a yes they save the GPU's random state.
So they are told that there is no GPU. The module's own code, and a file that keeps the answer as it is
imported, get the truth from NVML, which is no obstacle to a fork. Other threads see no change.

What `is_available` calls is replaced, and not that function itself, which Dynamo knows by its identity.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _triton

from . import patches

_TRACERS = ("torch._subclasses.", "torch._dynamo.", _triton.__name__)
_FORWARDERS = ("torch.cuda", "torch.accelerator")


def _is_asked_by_tracer(told: set[str]) -> bool:
    """For a replacement of what `is_available` calls. `told` collects the modules that it says yes for."""
    frame = sys._getframe(3)
    if frame.f_code.co_name != "is_available":
        return False
    while frame.f_back and frame.f_globals.get("__name__") in _FORWARDERS:
        frame = frame.f_back
    asker = frame.f_globals.get("__name__", "")
    if not asker.startswith(_TRACERS) or frame.f_code.co_name == "<module>":
        return False
    told.add(asker)
    return True


@contextlib.contextmanager
def driver_left_alone() -> Iterator[None]:
    """Holds in this thread, and in those that copy its context."""
    cuda: Any = torch.cuda
    if not cuda._is_compiled() or cuda.is_initialized():  # as it is once any tensor is on a GPU
        yield
        return
    told: set[str] = set()
    replacements: dict[patches.Patch, patches.Replacement] = {
        patches.USES_NVML: lambda _: not _is_asked_by_tracer(told),
        patches.COUNT_GPUS: lambda count: 0 if _is_asked_by_tracer(told) else count(),
        # It counts the GPUs in C++, and serves only fake tensors on one.
        patches.SET_DEVICE_GUARD: lambda _: None,
        # transformers asks this in every forward.
        patches.IS_CAPTURING: lambda is_capturing: cuda.is_initialized() and is_capturing(),
    }
    try:
        with patches.applied(replacements):
            yield
    finally:
        if _triton.__name__ in told:  # it caches the answer, which would disable Inductor's GPU kernels
            for function in vars(_triton).values():
                if hasattr(function, "cache_clear"):
                    function.cache_clear()
