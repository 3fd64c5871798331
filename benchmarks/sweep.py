"""Tries Ingot on many architectures, at batch 1 and at a large batch, and writes JSON and Markdown.

Each is compiled whole, or else run through torch.compile, and held to the accuracy rule. On a GPU it runs in
fp16, and is timed beside torch.compile in a CUDA graph. On the CPU it runs in fp32, on small inputs.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from architectures import NAMES, STUDIED
from report import table
from run import describe_machine
from sweep_measure import measure

Result = dict[str, Any]

BATCHES = ("large", "one")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["*"], help="'studied', or patterns such as '*/t5'; by default all"
    )
    parser.add_argument("--draw", type=int, default=0, help="add so many of the others, reported apart")
    parser.add_argument("--seed", default="", help="decides the draw")
    parser.add_argument("--batch", choices=BATCHES, help="by default both")
    parser.add_argument("--no-peer", action="store_true", help="time Ingot alone")
    parser.add_argument("--out", type=Path, default=Path("build/sweep"), help="a folder for the results")
    parser.add_argument("--device", default="cuda:0", help="cuda:N or cpu")
    parser.add_argument("--target", help="also compile each in fp16 for this target, and count its launches")
    parser.add_argument("--jobs", type=int, default=1, help="how many models to try at once")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each model")
    parser.add_argument(
        "--resume", action="store_true", help="keep the results in --out, and skip those that passed"
    )
    parser.add_argument("--untuned", action="store_true", help="choose the kernels as without a GPU")
    parser.add_argument("--profile", action="store_true", help="add the time of each launch to the JSON")
    options = parser.parse_args()
    patterns = [each for given in options.models for each in (STUDIED if given == "studied" else [given])]
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(NAMES, pattern)]:
        parser.error(f"no model matches {unknown[0]}; they are {' '.join(NAMES)}")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; pass --device cpu to run without one")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    options.models = [name for name in NAMES if any(fnmatch.fnmatch(name, each) for each in patterns)]
    others = [name for name in NAMES if name not in options.models]
    if not 0 <= options.draw <= len(others):
        parser.error(f"--draw must be from 0 to {len(others)}, the number of the other models")
    options.drawn = random.Random(options.seed).sample(others, options.draw)
    return options


def work(job: str, options: argparse.Namespace, lock: Path, parent: Connection) -> None:
    name, _, batch = job.partition(":")
    try:
        parent.send({"drawn": name in options.drawn})
        for facts in measure(name, batch == "large", options, lock):
            parent.send(facts)
    except Exception as error:
        parent.send({"failure": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()})
    parent.send(None)


def try_model(job: str, options: argparse.Namespace, lock: Path) -> Result:
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    process = context.Process(target=work, args=(job, options, lock, theirs))
    process.start()
    theirs.close()  # so that the pipe ends if the process dies
    result: Result = {}
    deadline = time.monotonic() + options.timeout
    try:
        while ours.poll(max(deadline - time.monotonic(), 0)):
            if (facts := ours.recv()) is None:
                process.join(timeout=10)
                return result
            result |= facts
        return result | {"failure": "It ran past --timeout."}
    except (EOFError, ConnectionError):
        return result | {"failure": "Its process died."}
    finally:
        process.kill()
        process.join()


def passed(result: Result) -> bool:
    return bool(result.get("accurate")) and "failure" not in result


def _speedup(result: Result) -> float | None:
    return result["peer_ms"] / result["ms"] if "peer_ms" in result else None


def _summary(title: str, results: list[Result]) -> list[str]:
    if not (speedups := list(filter(None, map(_speedup, results)))):
        return []
    mean = statistics.geometric_mean(speedups)
    return [
        f"- {title}: {len(speedups)} speedups, with geometric mean {mean:.2f} and least {min(speedups):.2f}."
    ]


def _row(name: str, result: Result) -> dict[str, str]:
    def shown(pattern: str) -> str:
        try:
            return pattern.format(**result)
        except KeyError:
            return "-"

    return {
        "Model": name.partition(":")[0] + (", drawn" if result.get("drawn") else ""),
        "Batch": shown("{batch}"),
        "Compiles": {True: "whole", False: "in parts", None: "-"}[result.get("whole")],
        "Accurate": {True: "yes", False: "**no**", None: "-"}[result.get("accurate")],
        "Error": shown("{error:.1e} / {eager_error:.1e}"),
        "Launches": shown("{launches}"),
        "Compile (s)": shown("{compile_s:.0f}"),
        "Time (ms)": shown("{ms:.3f} / {peer_ms:.3f}" if "peer_ms" in result else "{ms:.3f}"),
        "Speedup": f"{speedup:.2f}" if (speedup := _speedup(result)) else "-",
    }


def markdown(machine: dict[str, str], results: dict[str, Result]) -> str:
    routes = [result["whole"] for result in results.values() if passed(result)]
    lines = [
        ", ".join(f"{key}: {value}" for key, value in machine.items()),
        "",
        f"Of {len(results)} builds, {routes.count(True)} compile whole and meet the accuracy rule, "
        f"{routes.count(False)} more meet it through torch.compile, and {len(results) - len(routes)} fail.",
    ]
    lines += ["", *_summary("All", list(results.values()))]
    lines += _summary("Batch 1", [each for each in results.values() if each.get("batch") == 1])
    lines += _summary("Large batches", [each for each in results.values() if each.get("batch") != 1])
    lines += _summary("Drawn", [each for each in results.values() if each.get("drawn")])
    lines += ["", *table([_row(name, result) for name, result in results.items()]), ""]
    lines += ["Times are Ingot / torch.compile. Errors are Ingot / eager PyTorch, against fp32.", ""]
    for name, result in results.items():
        lines += [
            f"- {name}: {' '.join(result[key].split())[:300]}"
            for key in ("refusal", "failure")
            if key in result
        ]
    return "\n".join(lines).rstrip() + "\n"


def main() -> int:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    stored = options.out / "results.json"
    results = json.loads(stored.read_text())["results"] if options.resume and stored.exists() else {}
    machine = describe_machine(options.device) | {
        "jobs": str(options.jobs),
        "tuned": str(not options.untuned),
    }
    os.environ.setdefault("OMP_NUM_THREADS", str(max(int(machine["cores"]) // options.jobs, 1)))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", os.environ["OMP_NUM_THREADS"])
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Forking saves the imports. A library that looked for a GPU through CUDA would spoil it for the children.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    multiprocessing.set_forkserver_preload(["torch._inductor.compile_fx", "timm"])
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(options.jobs) as pool:
        batches = [options.batch] if options.batch else BATCHES
        jobs = [f"{name}:{batch}" for batch in batches for name in options.models + options.drawn]
        names = [job for job in jobs if not passed(results.get(job, {}))]
        futures = {pool.submit(try_model, name, options, Path(lock.name)): name for name in names}
        try:
            for future in as_completed(futures):
                name = futures[future]
                results = dict(sorted((results | {name: future.result()}).items()))
                stored.write_text(json.dumps({"machine": machine, "results": results}, indent=1) + "\n")
                (options.out / "results.md").write_text(markdown(machine, results))
                print(*_row(name, results[name]).values(), sep="  ", file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)
    print(markdown(machine, results))
    return int(not all(map(passed, results.values())))


if __name__ == "__main__":
    sys.exit(main())
