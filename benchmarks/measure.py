"""One workload's measurements, in a process of its own.

The peer is torch.compile with freezing and channels-last, replayed as a CUDA graph on inputs that are already
in place. Ingot is timed through its public call on rotating inputs, so its time includes Python and copies.
"""

from __future__ import annotations

import contextlib
import itertools
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import host_cost
import torch
from kernel_times import kernel_times
from timing import Run, captured, interleaved, peer_of
from torch.utils._pytree import tree_leaves
from turns import Turns
from workloads import Inputs, Workload

import ingot
import ingot._torch.trace
from ingot._compile import compile_with
from ingot._runtime.tensors import device_name
from ingot._torch.examples import stored_order

ROTATING_INPUTS = 4
BURST = 10  # calls in a row, for the time of a call when the GPU never waits for the host


@contextlib.contextmanager
def host_growth() -> Iterator[Callable[[], int]]:
    """Gives a function for how far this process's resident memory has risen above its level at the start."""

    def peak() -> int:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present level
    before = peak()
    yield lambda: peak() - before


def relative_errors(result: Any, exact: list[torch.Tensor]) -> list[float]:
    pairs = zip(tree_leaves(result), exact, strict=True)
    return [((ours.float() - truth).norm() / truth.norm()).item() for ours, truth in pairs]


def blank_result(workload: Workload) -> dict[str, Any]:
    return {"title": workload.title, "set": workload.set, "ingot": {}, "peer": {}}


class Measurement:
    """Construct and compile beside other processes; `finish` needs the machine to itself."""

    def __init__(self, workload: Workload, device: str, lock: Path) -> None:
        self.workload, self.device, self.turns = workload, torch.device(device), Turns(lock)
        self.on_gpu = self.device.type == "cuda"
        self.dtype = torch.float16 if self.on_gpu else torch.float32
        self.result: dict[str, Any] = blank_result(workload)
        self.peer: Any = None
        self.models: dict[str, ingot.Model] = {}
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        if self.on_gpu:
            torch.cuda.set_device(self.device)
        with self.device:
            self.module = workload.module().eval().to(memory_format=torch.channels_last)
        self.inputs = [self.make(workload.inputs) for _ in range(ROTATING_INPUTS)]
        # The last inputs, so that a result which stayed from the first would not pass.
        checked = self.inputs[-1]
        widened = [x.float() if x.is_floating_point() else x for x in checked]
        with self.turns.take():
            self.exact = self.compared(self.module(*widened))
            self.module.to(self.dtype)
            torch.cuda.empty_cache()  # all the workloads share the GPU's memory
            torch.backends.cudnn.benchmark = True  # the peer reuses its choices
            self.eager_errors = self.errors(self.module(*checked))
        self.result["eager_error"] = max(self.eager_errors)

    def make(self, inputs: Callable[[], Inputs]) -> Inputs:
        with self.device:
            return tuple(x.to(self.dtype) if x.is_floating_point() else x for x in inputs())

    def largest_inputs(self) -> Inputs:
        """At the top of the workload's ranges."""

        def grown(x: torch.Tensor, axes: dict[int, Any] | None) -> torch.Tensor:
            shape = [axes[i].max if axes and i in axes else size for i, size in enumerate(x.shape)]
            return torch.empty_permuted(shape, stored_order(x), dtype=x.dtype, device=x.device)

        return tuple(map(grown, self.inputs[0], self.workload.ranges))

    def compared(self, result: Any) -> list[torch.Tensor]:
        if not self.workload.remove_padding:
            return tree_leaves(result)
        real = self.inputs[-1][1].bool()
        return [x[real] if x.shape[:2] == real.shape else x for x in tree_leaves(result)]

    def errors(self, result: Any) -> list[float]:
        return relative_errors(self.compared(result), self.exact)

    def wall_seconds(self, run: Run) -> float:
        self.synchronize()
        start = time.perf_counter()
        run()
        self.synchronize()
        return time.perf_counter() - start

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def compile_peer(self) -> None:
        peer = peer_of(self.module)
        with self.turns.compiling() as seconds:
            peer(*self.inputs[-1])
        self.result["peer"]["compile_s"] = seconds()
        self.peer = peer

    def capture_peer(self) -> tuple[Run, Any]:
        """A function that runs the peer, and where its outputs land."""
        outputs = self.peer(*self.inputs[-1])
        if not self.on_gpu:
            return lambda: self.peer(*self.inputs[-1]), outputs
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        replay, outputs = captured(lambda: self.peer(*self.inputs[-1]))
        weights = sum(tensor.nbytes for tensor in self.module.state_dict().values())
        self.result["peer"]["memory_bytes"] = weights + torch.cuda.max_memory_allocated() - before
        return replay, outputs

    def compile_from_onnx(self) -> None:
        exported = torch.onnx.export(self.module, self.inputs[0], verbose=False)
        with self.turns.compiling():
            self.models["onnx"] = ingot.compile(exported.model_proto, device=device_name(self.device))
        self.result["onnx"] = {"launches": len(self.models["onnx"].kernels)}

    def compile_ingot(self, side: str, example: Inputs | None = None, **options: Any) -> None:
        ours = self.result.setdefault(side, {})
        options.setdefault("dynamic_shapes", self.workload.dynamic_shapes)
        with self.turns.compiling() as seconds, host_growth() as host_bytes:
            model = self.models[side] = compile_with(
                self.module,
                example or self.inputs[0],
                device=device_name(self.device),
                remove_padding=self.workload.remove_padding,
                **options,
            )
        ours.update(compile_s=seconds(), compile_host_bytes=host_bytes())
        memory = model.memory
        ours.update(launches=len(model.kernels), memory_bytes=memory.weights + memory.arena)
        ours.update(arena_bytes=memory.arena, peak_live_bytes=memory.peak_live)
        ours["spilled_bytes"] = sum(kernel.spilled_bytes for kernel in model.kernels)

    def time_interleaved(self, runs: dict[str, Run], rounds: int) -> None:
        for key, calls, count in [("ms", 1, rounds), ("burst_ms", BURST, rounds // BURST)]:
            for side, ms in interleaved(runs, count, calls, self.on_gpu).items():
                self.result[side][key] = ms

    def rotating(self, side: str) -> Run:
        """ONNX has no channels-last inputs."""
        model = self.models[side]
        inputs = itertools.cycle(
            [x.contiguous() if side == "onnx" else x for x in each] for each in self.inputs
        )
        return lambda: model(*next(inputs))

    def finish(self, rounds: int, profile: bool, host: bool) -> None:
        models, model, ours = self.models, self.models["ingot"], self.result["ingot"]
        ours["first_call_ms"] = self.wall_seconds(lambda: model(*self.inputs[0])) * 1e3
        runs = {side: self.rotating(side) for side in models}
        if self.peer is not None:
            with self.recording_failure("peer"):
                runs["peer"], peer_outputs = self.capture_peer()
        self.time_interleaved(runs, rounds)

        for side, each in models.items():
            errors = self.errors(each(*self.inputs[-1]))
            pairs = zip(errors, self.eager_errors, strict=True)
            accurate = all(error <= 1.5 * eager + 1e-4 for error, eager in pairs)
            self.result[side].update(error=max(errors), accurate=accurate)
        if "peer" in runs:
            self.result["peer"]["error"] = max(self.errors(peer_outputs))
        if host:  # before the profiler, whose hooks slow every later launch
            with self.recording_failure("host"):
                self.result["host"] = {"python_us": host_cost.from_python(model, self.inputs)}
                self.result["host"]["c_us"] = host_cost.from_c(model, self.inputs)
        if profile:
            ours["summaries"] = [kernel.summary for kernel in model.kernels]
            if self.workload.remove_padding:
                ours["is_packed"] = True
            for side, run in runs.items():
                self.result[side]["kernels_us"] = kernel_times(run)

    @contextlib.contextmanager
    def recording_failure(self, side: str) -> Iterator[None]:
        """One side's failure should not cost the other's measurements."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.result.setdefault(side, {})["failure"] = f"{type(error).__name__}: {error}"
