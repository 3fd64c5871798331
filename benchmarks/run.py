"""Times Ingot and torch.compile in the same run, checks their outputs, and writes JSON and Markdown.

Each workload has a process. They build and compile their models side by side, and then each is measured while
the others wait. With `--jobs 1` they also compile one at a time, which the compile times need to be compared.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import platform
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from measure import Measurement, blank_result
from report import OUR_SIDES, failures, markdown
from workloads import WORKLOADS

import ingot

LARGE_MODEL_PARAMETERS = 500_000_000
LEAST_PEER_THREADS = 4  # with one, Inductor compiles the hundreds of kernels of a UNet in turn


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = {name: [name] for name in WORKLOADS}
    for name, workload in WORKLOADS.items():
        choices.setdefault(workload.set, []).append(name)
    parser.add_argument("workloads", nargs="*", help=f"or sets of them, by default all: {' '.join(choices)}")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="a folder for the results")
    parser.add_argument("--no-peer", action="store_true", help="time Ingot alone")
    parser.add_argument(
        "--sm80", action="store_true", help="time the sm_80 kernels too, on the throughput workloads"
    )
    parser.add_argument("--onnx", action="store_true", help="time each model as compiled from ONNX too")
    parser.add_argument("--untuned", action="store_true", help="time each as compiled without a GPU too")
    parser.add_argument(
        "--dynamic",
        action="store_true",
        help="time each with dynamic sizes too, compiled on the timed inputs and on the largest",
    )
    parser.add_argument(
        "--host", action="store_true", help="time what a call costs the host, in Python and C"
    )
    parser.add_argument("--warm", action="store_true", help="use the compilers' usual caches, not empty ones")
    parser.add_argument("--profile", action="store_true", help="add a table of kernels for each workload")
    parser.add_argument("--device", default="cuda:0", help="cuda:N or hip:N in fp16, or cpu in fp32")
    parser.add_argument("--rounds", type=int, default=60, help="timed calls of each side")
    parser.add_argument("--jobs", type=int, help="workloads that compile at once, by default all")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each stage of a workload")
    options = parser.parse_args()
    options.device = options.device.replace("hip", "cuda")  # as PyTorch names it
    if unknown := [name for name in options.workloads if name not in choices]:
        parser.error(f"there is no workload {unknown[0]}; choose from {' '.join(choices)}")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; pass --device cpu to run without one")
    chosen = [name for choice in options.workloads for name in choices[choice]]
    options.workloads = list(dict.fromkeys(chosen or WORKLOADS))
    if options.jobs is None:
        options.jobs = len(options.workloads)
    if min(options.rounds, options.jobs) < 1:
        parser.error("--rounds and --jobs must be at least 1")
    return options


def work(name: str, options: argparse.Namespace, scratch: Path, parent: Connection) -> None:
    """Sends its results so far after each stage, and waits for its next turn."""

    def end_stage() -> None:
        if options.device != "cpu":
            torch.cuda.empty_cache()  # all the workloads share the GPU's memory
        parent.send(measurement.result)
        parent.recv()

    if not options.warm:
        for variable in ("INGOT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = tempfile.mkdtemp(dir=scratch)
    workload = WORKLOADS[name]
    measurement = Measurement(workload, options.device, scratch / "gpu.lock")
    # The largest models compile for longest, so the run waits for them unless the others give way.
    if sum(weight.numel() for weight in measurement.module.parameters()) < LARGE_MODEL_PARAMETERS:
        os.nice(5)
    end_stage()
    with measurement.recording_failure("ingot"):
        measurement.compile_ingot("ingot", check=True)
    if not options.no_peer:
        with measurement.recording_failure("peer"):
            measurement.compile_peer()
    end_stage()
    with measurement.recording_failure("ingot"):
        if options.sm80 and workload.set == "throughput":
            measurement.compile_ingot("sm_80", target="sm_80")
        if options.onnx:
            measurement.compile_from_onnx()
    if options.untuned:
        with measurement.recording_failure("untuned"):
            measurement.compile_ingot("untuned", shortlist=0)
    if options.dynamic and workload.ranges:
        with measurement.recording_failure("dynamic"):
            measurement.compile_ingot("dynamic", dynamic_shapes=workload.ranges)
        with measurement.recording_failure("elsewhere"):
            measurement.compile_ingot(
                "elsewhere", measurement.largest_inputs(), dynamic_shapes=workload.ranges
            )
    end_stage()
    with measurement.recording_failure("ingot"):
        measurement.finish(options.rounds, options.profile, options.host)
    parent.send(measurement.result)


class Worker:
    def __init__(self, name: str, options: argparse.Namespace, scratch: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=work, args=(name, options, scratch, theirs))
        self.process.start()
        theirs.close()  # so that the pipe ends if the process dies
        self.result = blank_result(WORKLOADS[name])

    def receive(self, deadline: float) -> None:
        try:
            if self.pipe.poll(max(deadline - time.monotonic(), 0)):
                self.result = self.pipe.recv()
                return
            self.result["ingot"]["failure"] = "The workload ran past --timeout."
        except (EOFError, ConnectionError):
            self.result["ingot"]["failure"] = "The workload's process died."
        self.process.kill()

    def take_turn(self, timeout: float) -> None:
        if self.process.is_alive() and "failure" not in self.result["ingot"]:
            self.pipe.send("go")
            self.receive(time.monotonic() + timeout)


def prepare(workers: list[Worker], jobs: int, timeout: float) -> None:
    """Takes each through its first three stages: the model, both compilers, and Ingot's other builds."""
    deadline = time.monotonic() + timeout

    def build_model(worker: Worker) -> None:
        worker.receive(deadline)

    def take_turn(worker: Worker) -> None:
        worker.take_turn(timeout)

    def all_stages(worker: Worker) -> None:
        for stage in (build_model, take_turn, take_turn):
            stage(worker)

    # Only compiles that are kept apart need the others to wait between stages.
    everyone = len(workers)
    apart = [(build_model, everyone), (take_turn, jobs), (take_turn, everyone)]
    for stage, at_once in apart if jobs < everyone else [(all_stages, everyone)]:
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(stage, workers))


def describe_machine(device: str) -> dict[str, str]:
    return {
        "device": platform.machine() if device == "cpu" else torch.cuda.get_device_name(device),
        "type": "fp32" if device == "cpu" else "fp16",
        "cores": str(len(os.sched_getaffinity(0))),
        "Ingot": ingot.__version__,
        "PyTorch": torch.__version__,
    }


def main() -> int:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    jobs = min(options.jobs, len(options.workloads))
    machine = {**describe_machine(options.device), "compiled at once": str(jobs)}
    cores = int(machine["cores"])
    threads = max(cores // jobs, min(cores, LEAST_PEER_THREADS))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    os.environ.setdefault("OMP_NUM_THREADS", machine["cores"] if options.device == "cpu" else "2")
    results: dict[str, Any] = {}
    start = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        workers = {name: Worker(name, options, Path(scratch)) for name in options.workloads}
        try:
            prepare(list(workers.values()), jobs, options.timeout)
            print(f"{time.monotonic() - start:4.0f} s  all are ready", file=sys.stderr)
            for name, worker in workers.items():
                worker.take_turn(options.timeout)
                worker.process.join(timeout=10)
                results[name] = worker.result
                # After each workload, so that an interrupted run keeps what it has.
                document = {"machine": machine, "results": results}
                (options.out / "results.json").write_text(json.dumps(document, indent=1) + "\n")
                (options.out / "results.md").write_text(markdown(machine, results))
                print(f"{time.monotonic() - start:4.0f} s  {name} is done", file=sys.stderr)
        finally:
            for worker in workers.values():
                worker.process.kill()
    print(markdown(machine, results))
    failed = any(map(failures, results.values()))
    ours = [result[side] for result in results.values() for side in OUR_SIDES if side in result]
    return int(failed or not all(side.get("accurate") for side in ours))


if __name__ == "__main__":
    sys.exit(main())
