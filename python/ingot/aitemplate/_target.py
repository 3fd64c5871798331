"""`detect_target`."""

from __future__ import annotations

from typing import Any

from .. import _core
from ._errors import MissingName, Refused, lacks

__all__ = ["detect_target"]

# These choose among AITemplate's kernels, or trade accuracy for speed. Ingot accumulates in fp32 regardless.
_HINTS = {
    "allow_cutlass_sm90",
    "convert_conv_to_gemm",
    "elementwise_use_fp32_acc",
    "force_cutlass_sm90",
    "layernorm_use_welford_algorithm",
    "no_tf32",
    "optimize_for_compilation_time",
    "use_fast_math",
    "use_fp16_acc",
    "use_jagged_space_indexing",
    "use_tanh_for_sigmoid",
}


class Target:
    def __init__(self, target: str, device: str) -> None:
        self.target, self.device = _core.resolve_target(target, "", device), device
        self.asked = target or None  # so that falling back to the CPU beside an unknown GPU warns
        has_wgmma = any(row["has_wgmma"] for row in _core.gpu_targets() if row["name"] == self.target)
        self._arch = "90" if has_wgmma else "80"

    def name(self) -> str:
        """Programs choose a dialect of the API by this. The layer has CUDA's, on every device."""
        return "cuda"

    def in_ci_env(self) -> bool:
        return False

    def use_dummy_profiling_results(self) -> bool:
        return False

    def __enter__(self) -> Target:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def __getattr__(self, name: str) -> Any:
        raise MissingName(lacks(f"Target.{name}"))


def detect_target(*, target: str | None = None, device: str | None = None, **hints: Any) -> Target:
    """This machine's GPU, or else its CPU. `target` and `device` are as for `ingot.compile`."""
    if unknown := sorted(set(hints) - _HINTS):
        raise Refused(f"detect_target: Ingot's AITemplate layer cannot honour {', '.join(unknown)}")
    return Target(target or "", device or "")
