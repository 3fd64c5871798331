"""The peer, and how two sides are timed against each other."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.compile_fx  # here, so that neither compiler's time has imports that they share

Run = Callable[[], Any]


def peer_of(module: torch.nn.Module) -> Any:
    """It compiles at its first call."""
    torch._inductor.config.freezing = True
    return torch.compile(module, dynamic=False)


def captured(run: Run) -> tuple[Run, Any]:
    """A function that replays the run as a CUDA graph, and where its outputs land."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run()
    return graph.replay, outputs


def milliseconds(run: Run, calls: int, on_gpu: bool) -> float:
    if not on_gpu:
        began = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - began) * 1e3 / calls
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / calls


def interleaved(runs: dict[str, Run], rounds: int, calls: int, on_gpu: bool = True) -> dict[str, float]:
    """Median milliseconds. The sides swap places each round, so that both see the same clocks and heat."""
    times: dict[str, list[float]] = {side: [] for side in runs}
    warm_up = rounds // 5
    for i in range(warm_up + rounds):
        for side in list(runs)[:: 1 if i % 2 == 0 else -1]:
            times[side].append(milliseconds(runs[side], calls, on_gpu))
    return {side: statistics.median(each[warm_up:]) for side, each in times.items() if rounds}
