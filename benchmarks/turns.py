"""Processes that compile side by side take turns on the GPU for whatever they time."""

from __future__ import annotations

import contextlib
import fcntl
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import ingot._compile


class Turns:
    def __init__(self, lock: Path) -> None:
        self.lock, self.waited = lock, 0.0

    @contextlib.contextmanager
    def take(self, alone: bool = True) -> Iterator[None]:
        """Work that is not timed can share its turn with other such work."""
        start = time.perf_counter()
        with self.lock.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            self.waited += time.perf_counter() - start
            yield

    @contextlib.contextmanager
    def compiling(self) -> Iterator[Callable[[], float]]:
        """Both compilers' tuners take turns. Gives a function for the seconds so far, less the waiting."""
        from torch._inductor.runtime.benchmarking import benchmarker

        def report(stage: str, done: int, total: int) -> None:
            if stage == "timing candidates" and done == 0:
                turn.enter_context(self.take())
            elif stage != "timing candidates":
                turn.close()

        start = time.perf_counter() - self.waited
        with (
            contextlib.ExitStack() as turn,
            mock.patch.object(ingot._compile, "progress", lambda: contextlib.nullcontext(report)),
            mock.patch.object(benchmarker, "benchmark_gpu", self.take()(benchmarker.benchmark_gpu)),
        ):
            yield lambda: time.perf_counter() - self.waited - start
