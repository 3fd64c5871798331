"""Every name in PyTorch's and torchvision's modules and classes that Ingot replaces, and how it does so.

While any thread uses a patch, a dispatcher stands in the name's place. It calls the replacement in that
thread, and the original in all others. tests/python/torch_frontend/test_patches.py has a case for each.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

Replacement = Callable[..., Any]  # it takes the original, and then the original's arguments

_installing = threading.Lock()


def _unchanged(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def _min_max_in_dynamo(original: Any, *args: Any, **kwargs: Any) -> Any:
    """While torch.export has replaced `max`, Dynamo takes the real one of two sizes for `min`."""
    if len(args) < 2 or len(kwargs) > 2 or not all(isinstance(x, (int, float)) for x in args):
        return original(*args, **kwargs)
    is_max = kwargs["tensor_callable"] is torch.maximum
    return functools.reduce(torch.sym_max if is_max else torch.sym_min, args)


def _min_max_elsewhere(_: Any, *args: Any, real_callable: Any, tensor_callable: Any, **kwargs: Any) -> Any:
    """torch.export replaces `max` in all threads, where `max(tensor)` would then fail."""
    return real_callable(*args, **kwargs)


@dataclasses.dataclass(eq=False)
class Patch:
    owner: str
    name: str
    elsewhere: Replacement = _unchanged  # for the other threads
    in_dynamo: Replacement = _unchanged  # it reads the branches of torch.cond, and cannot tell threads apart

    def __post_init__(self) -> None:
        self._users = 0
        self._replacement = contextvars.ContextVar[Replacement](self.name)

    def _dispatcher(self, original: Any) -> Any:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            is_read = torch.compiler.is_dynamo_compiling()
            chosen = self.in_dynamo if is_read else self._replacement.get(self.elsewhere)
            return chosen(original, *args, **kwargs)

        return dispatch

    @contextlib.contextmanager
    def applied(self, replacement: Replacement) -> Iterator[None]:
        """Holds in this thread, and in those that copy its context. Threads may leave in any order."""
        owner = pkgutil.resolve_name(self.owner)
        with _installing:
            if not self._users:
                self._original = vars(owner)[self.name]
                setattr(owner, self.name, self._dispatcher(self._original))
            self._users += 1
        token = self._replacement.set(replacement)
        try:
            yield
        finally:
            self._replacement.reset(token)
            with _installing:
                self._users -= 1
                if not self._users:
                    setattr(owner, self.name, self._original)

    def apply_for_good(self, replacement: Replacement) -> None:
        """In all threads, so the replacement must itself tell which calls are Ingot's."""
        owner = pkgutil.resolve_name(self.owner)
        original = vars(owner)[self.name]
        dispatch = functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))
        setattr(owner, self.name, dispatch)


@contextlib.contextmanager
def applied(replacements: Mapping[Patch, Replacement]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for patch, replacement in replacements.items():
            stack.enter_context(patch.applied(replacement))
        yield


def tracer_lock() -> contextlib.AbstractContextManager[Any]:
    """PyTorch's tracers replace `nn.Module.__call__`, `max` and more in all threads, so they must take turns.

    This is Dynamo's lock. A thread that holds it already gets a dummy, which a thread that it awaits can use.
    """
    lock = pkgutil.resolve_name("torch._dynamo.convert_frame:compile_lock")
    return contextlib.nullcontext() if lock._is_owned() else lock


_SHAPES = "torch.fx.experimental.symbolic_shapes"

# How traced code learns about sizes.
EVALUATE = Patch(f"{_SHAPES}:ShapeEnv", "evaluate_sym_node")  # bool(), int(), hash(), guard_or_false()
EXPECT = Patch("torch.fx.experimental.sym_node:SymNode", "expect_true")  # torch._check()
PROVE = Patch(_SHAPES, "_static_eval_sym_bool")  # statically_known_true()
SYMINT = {
    name: Patch("torch:SymInt", f"__{name}__")
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "bool", "repr", "sym_max", "sym_min")
}

# Parts of torch.export.
MIN_MAX = Patch("torch._export.non_strict_utils", "_tensor_min_max", _min_max_elsewhere, _min_max_in_dynamo)
TRACE = Patch("torch.export._trace", "_non_strict_export")
CHECK_RANGES = Patch("torch.export._trace", "produce_guards_and_solve_constraints")
SAME_METADATA = Patch("torch._functorch._aot_autograd.functional_utils", "guard_or_false")
LSTM_LAYER = Patch("torch._decomp.decompositions", "one_layer_lstm")

# What would start the GPU's driver.
USES_NVML = Patch("torch.cuda", "_nvml_based_avail")
COUNT_GPUS = Patch("torch._C", "_cuda_getDeviceCount")
SET_DEVICE_GUARD = Patch("torch._C", "_ensureCUDADeviceGuardSet")
IS_CAPTURING = Patch("torch.cuda.graphs", "_cuda_isCurrentStreamCapturing")

AS_TENSOR = Patch("torch", "as_tensor")
VIEW_AS_COMPLEX = Patch("torch", "view_as_complex")
JAGGED_ATTENTION = Patch("torch.nested._internal.ops", "jagged_scaled_dot_product_attention")

# The last two serve a module that imported `batched_nms` by name.
BATCHED_NMS = [
    Patch("torchvision.ops", "batched_nms"),
    Patch("torchvision.ops.boxes", "batched_nms"),
    Patch("torchvision.ops.boxes", "_batched_nms_vanilla"),
    Patch("torchvision.ops.boxes", "_batched_nms_coordinate_trick"),
]
MULTISCALE_ROI_ALIGN = Patch("torchvision.ops.poolers", "_multiscale_roi_align")
