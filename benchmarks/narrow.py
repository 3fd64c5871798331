"""The throughput set in fp8 and int8, beside Ingot's own fp16 and torch.compile, as a Markdown table."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import multiprocessing
import statistics
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from measure import relative_errors
from report import table
from timing import Run, captured, interleaved, peer_of
from torch.utils._pytree import tree_leaves
from turns import Turns
from workloads import WORKLOADS, images

import ingot

CHOICES = {name: each for name, each in WORKLOADS.items() if each.set == "throughput"}
for _batch in (256, 512):
    CHOICES[f"resnet50:{_batch}"] = dataclasses.replace(
        WORKLOADS["resnet50:128"], title=f"ResNet-50, batch {_batch}", inputs=images(_batch), set="other"
    )
TYPES = ("fp8", "int8")


def _with_torchao(module: torch.nn.Module) -> torch.nn.Module:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, quantize_

    module = copy.deepcopy(module).bfloat16()
    quantize_(module, Float8DynamicActivationFloat8WeightConfig())
    return module


def _as(dtype: torch.dtype, inputs: Any) -> tuple[torch.Tensor, ...]:
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


def measure(name: str, peers: list[str], lock: Path, compiled: threading.Barrier) -> dict[str, float]:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    workload, turns = CHOICES[name], Turns(lock)
    try:
        with turns.take(alone=False), torch.device("cuda"):
            module = workload.module().eval().to(memory_format=torch.channels_last)
            inputs, *others = (_as(torch.float16, workload.inputs()) for _ in range(3))
            exact = tree_leaves(module(*_as(torch.float32, inputs)))
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

        def calibration() -> Iterator[Any]:
            with turns.take(alone=False):
                yield from others

        program = torch.export.export(module.half(), inputs)
        with turns.compiling():
            models = {
                kind: ingot.compile(program, precision=kind, calibration=calibration()) for kind in TYPES
            }
            models["fp16"] = ingot.compile(program)
        runs: dict[str, Run] = {kind: functools.partial(model, *inputs) for kind, model in models.items()}
        theirs = {}
        for peer in peers:
            subject, dtype = (
                (module, torch.float16) if peer == "peer" else (_with_torchao(module), torch.bfloat16)
            )
            theirs[peer] = functools.partial(peer_of(subject), *_as(dtype, inputs))
            with turns.compiling():
                theirs[peer]()
    finally:
        compiled.wait()
    with turns.take():
        for run in theirs.values():  # a later compile may have made it forget its tuning
            run()
        found = {f"{kind} error": max(relative_errors(runs[kind](), exact)) for kind in TYPES}
        found |= interleaved(
            runs | {peer: captured(run)[0] for peer, run in theirs.items()}, rounds=30, calls=1
        )
    print(name, found, flush=True)
    return found


def _report(results: dict[str, dict[str, float]], peers: list[str]) -> str:
    against = {"fp16": "Ingot's fp16", "peer": "torch.compile", "torchao": "torchao's fp8"}
    sides = ["fp16", *peers]
    speedups = {
        name: {side: found[side] / min(found[kind] for kind in TYPES) for side in sides}
        for name, found in results.items()
    }
    rows = [
        {"Workload": CHOICES[name].title}
        | {f"{kind} (ms)": f"{found[kind]:.3f}" for kind in ("fp16", *TYPES)}
        | {f"Over {against[side]}": f"{speedups[name][side]:.2f}" for side in sides}
        | {"Error, fp8 / int8": " / ".join(f"{found[f'{kind} error']:.3f}" for kind in TYPES)}
        for name, found in results.items()
    ]
    counted = [each for name, each in speedups.items() if CHOICES[name].set == "throughput"]
    means = [
        f"Over {against[side]}, the set has {statistics.geometric_mean(x[side] for x in counted):.2f}."
        for side in sides
        if counted
    ]
    return "\n".join(["A speedup is that of the faster type.", "", *table(rows), "", *means])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CHOICES)}; by default all")
    parser.add_argument("--no-peer", action="store_true", help="time Ingot alone")
    parser.add_argument("--torchao", action="store_true", help="time torch.compile with torchao's fp8 too")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CHOICES):
        parser.error(f"there is no workload {min(unknown)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    names, peers = (
        options.names or list(CHOICES),
        ["peer"] * (not options.no_peer) + ["torchao"] * options.torchao,
    )
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.NamedTemporaryFile() as lock,
        context.Manager() as manager,
        context.Pool(len(names)) as pool,
    ):
        compiled = manager.Barrier(len(names), timeout=1200)
        found = pool.starmap(
            measure, [(name, peers, Path(lock.name), compiled) for name in names], chunksize=1
        )
    print(_report(dict(zip(names, found, strict=True)), peers))


if __name__ == "__main__":
    main()
