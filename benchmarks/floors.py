"""A workload's kernels beside the least time that an H100 could take for them.

Floors come from the shapes in a launch's summary, in fp16. Those leave out an epilogue's operands and a
causal mask, and say nothing of how much a gather reads.
"""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Sequence

OPERATIONS_PER_US, BYTES_PER_US = 790e6, 3e6
_COPIES = ("Memcpy", "Memset", "ingot_copy_many", "ingot_strided_copy")
_REDUCTIONS = ("sum", "mean", "argmax", "argmin", "pool")


def _shapes(summary: str) -> list[list[int]]:
    """Empty if a size is dynamic."""
    shapes = [re.findall(r"[^, ]+", sizes) for sizes in re.findall(r"\[(.*?)\]", summary)]
    is_static = all(size.isdigit() for shape in shapes for size in shape)
    return [[int(size) for size in shape] for shape in shapes] if is_static else []


def floor_us(summary: str, later: Sequence[str]) -> float:
    """0 if it is unknown. A convolution's stride shows only in the next image with as many channels."""
    kind, shapes = re.split("[ ,]", summary)[0], _shapes(summary)
    if not shapes or kind == "gather":
        return 0
    a, b = shapes[0], shapes[-1]
    operations, elements = 0, math.prod(a) * (1 if kind in _REDUCTIONS else 2)
    if kind == "matmul":
        results = math.prod(a[:-1]) * b[-2]
        operations, elements = 2 * results * a[-1], math.prod(a) + math.prod(b) + results
    elif kind == "convolution":
        results = math.prod(a[:-1]) * b[0]
        images = (shape for each in later for shape in _shapes(each)[:1] if len(shape) == len(a))
        results = min(results, next((math.prod(image) for image in images if image[-1] == b[0]), results))
        operations = 2 * results * math.prod(b[1:])
        read = min(math.prod(a), results // b[0] * math.prod(b[1:-1]) * a[-1])  # a stride may skip pixels
        elements = read + math.prod(b) + results
    elif kind == "projection":  # with its attention
        rows = a[0] * a[2]
        operations = 2 * rows * math.prod(b) + 4 * math.prod(a) * a[2]
        elements = rows * b[1] + math.prod(b) + math.prod(a)
    elif kind == "attention":
        operations, elements = 4 * math.prod(a) * b[-2], 2 * (math.prod(a) + math.prod(b))
    return max(operations / OPERATIONS_PER_US, 2 * elements / BYTES_PER_US)


def kernel_rows(
    summaries: Sequence[str], kernels: Sequence[tuple[str, float]], is_packed: bool
) -> list[dict[str, str]]:
    """A row for each summary, the largest gap first, and one for the total. Times are sums over a run.

    A packed model has no floors, since its summaries count the padding that it skips.
    """
    launched = [(name, us) for name, us in kernels if not name.startswith(_COPIES)]
    if len(launched) != len(summaries):  # they describe the largest shape, and another was timed
        summaries = [name for name, _ in launched]
    groups = collections.defaultdict(list)
    for i, (name, us) in enumerate(launched):
        floor = 0 if is_packed else floor_us(summaries[i], summaries[i + 1 :])
        groups[summaries[i]].append((name, us, floor))
    for name, us in kernels:
        if name.startswith(_COPIES):
            groups["copies of inputs and outputs"].append(("", us, 0))

    def row(title: str, launches: list[tuple[str, float, float]]) -> dict[str, str]:
        names, times, floors = zip(*launches, strict=True)
        return {
            "Launch": title,
            "Kernel": ", ".join(name.removeprefix("ingot_") for name in dict.fromkeys(names)),
            "Count": str(len(launches)),
            "Time (us)": f"{sum(times):.1f}",
            "Floor (us)": f"{sum(floors):.1f}" if any(floors) else "-",
            "Gap (us)": f"{sum(times) - sum(floors):.1f}",
        }

    rows = sorted((row(*group) for group in groups.items()), key=lambda each: -float(each["Gap (us)"]))
    return [*rows, row("Total", [("", *each[1:]) for group in groups.values() for each in group])]
