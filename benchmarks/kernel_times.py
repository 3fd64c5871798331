"""Where the time of a run goes, from the GPU's own trace."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

CALLS = 7


def kernel_times(run: Callable[[], Any]) -> list[tuple[str, float]]:
    """The microseconds that each kernel or copy adds: from end to end, since launches overlap."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(CALLS):
            run()
        torch.cuda.synchronize()
    events = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    ends, each = [event.time_range.end for event in events], round(len(events) / CALLS)
    return [
        (events[i].name, round(statistics.median(ends[j] - ends[j - 1] for j in range(i, 0, -each)), 2))
        for i in range(len(events) - each, len(events))
    ]
