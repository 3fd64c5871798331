"""The published peaks of GPUs, and how near a launch comes to them."""

import dataclasses
from typing import Any

_ARITHMETICS = ("half", "tf32", "fp32", "fp64")

# By the driver's name: GB/s, then dense TFLOP/s in that order. Data sheets often give twice the first two,
# for sparse operands. Ingot's fp32 and fp64 do not use tensor cores.
_PUBLISHED = {
    "NVIDIA H100 80GB HBM3": (3350, 989.4, 494.7, 66.9, 33.5),
    "NVIDIA H100 PCIe": (2000, 756, 378, 51.2, 25.6),
    "NVIDIA H100 NVL": (3900, 835.5, 417.5, 60, 30),
    "NVIDIA H200": (4800, 989.4, 494.7, 66.9, 33.5),
    "NVIDIA H200 NVL": (4800, 835.5, 417.5, 60, 30),
    "NVIDIA A100-SXM4-40GB": (1555, 312, 156, 19.5, 9.7),
    "NVIDIA A100-SXM4-80GB": (2039, 312, 156, 19.5, 9.7),
    "NVIDIA A100-PCIE-40GB": (1555, 312, 156, 19.5, 9.7),
    "NVIDIA A100 80GB PCIe": (1935, 312, 156, 19.5, 9.7),
}


@dataclasses.dataclass(frozen=True)
class Peaks:
    gbps: float | None
    tflops: dict[str, float] | None  # by arithmetic


def peaks_of(gpu: str, tflops: float | None = None, gbps: float | None = None) -> Peaks:
    """The figures that are given replace the published ones. `tflops` holds for every arithmetic."""
    by_arithmetic = None
    if gpu in _PUBLISHED:
        published_gbps, *rates = _PUBLISHED[gpu]
        gbps = gbps or published_gbps
        by_arithmetic = dict(zip(_ARITHMETICS, rates, strict=True))
        by_arithmetic["tf32x3"] = by_arithmetic["tf32"] / 3
        by_arithmetic["8-bit"] = by_arithmetic["half"] * 2
    if tflops:
        by_arithmetic = dict.fromkeys((*_ARITHMETICS, "tf32x3", "8-bit"), tflops)
    return Peaks(gbps, by_arithmetic)


def _skips_rows(launch: dict[str, Any], removes_padding: bool) -> bool:
    if not launch["config"]:  # an older file does not say which of its kernels do
        return removes_padding
    return any(name.split(".")[-1] == "counted" and x == "true" for name, x in launch["config"].items())


def rates_of(launch: dict[str, Any], peaks: Peaks, removes_padding: bool) -> dict[str, Any]:
    """For a launch with its time. Its roofline is the least time that the peaks allow, as a share of that."""
    rates: dict[str, Any] = dict.fromkeys(("tflops", "gbps", "roofline", "bound"))
    # Only the device knows how many rows a kernel skips.
    if launch["microseconds"] <= 0 or not launch["bytes"] or _skips_rows(launch, removes_padding):
        return rates
    rates["gbps"] = launch["bytes"] / launch["microseconds"] / 1e3
    compute = 0.0
    if launch["operations"]:
        rates["tflops"] = launch["operations"] / launch["microseconds"] / 1e6
        if not peaks.tflops or not launch["arithmetic"]:
            return rates
        compute = rates["tflops"] / peaks.tflops[launch["arithmetic"]]
    if peaks.gbps:
        rates["roofline"], rates["bound"] = max((compute, "compute"), (rates["gbps"] / peaks.gbps, "memory"))
    return rates
