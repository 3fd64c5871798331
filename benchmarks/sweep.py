"""Tries Ingot on many architectures of timm and transformers, and writes JSON and Markdown.

Each is compiled whole, or else run through torch.compile, and held to the accuracy rule. On a GPU it runs in
fp16, and is timed beside eager PyTorch in a CUDA graph. On the CPU it runs in fp32, on small inputs.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import multiprocessing
import os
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
from architectures import NAMES
from report import table
from run import describe_machine
from sweep_measure import measure

Result = dict[str, Any]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["*"], help="patterns such as 'timm/*' or '*/t5'; by default all"
    )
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
    if unknown := [pattern for pattern in options.models if not fnmatch.filter(NAMES, pattern)]:
        parser.error(f"no model matches {unknown[0]}; they are {' '.join(NAMES)}")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; pass --device cpu to run without one")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    options.models = [name for name in NAMES if any(fnmatch.fnmatch(name, each) for each in options.models)]
    return options


def work(name: str, options: argparse.Namespace, lock: Path, parent: Connection) -> None:
    try:
        for facts in measure(name, options, lock):
            parent.send(facts)
    except Exception as error:
        parent.send({"failure": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()})
    parent.send(None)


def try_model(name: str, options: argparse.Namespace, lock: Path) -> Result:
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    process = context.Process(target=work, args=(name, options, lock, theirs))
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


def _row(name: str, result: Result) -> dict[str, str]:
    def shown(pattern: str) -> str:
        try:
            return pattern.format(**result)
        except KeyError:
            return "-"

    speedup = f"{result['eager_ms'] / result['ms']:.2f}" if "eager_ms" in result else "-"
    return {
        "Model": name,
        "Compiles": {True: "whole", False: "in parts", None: "-"}[result.get("whole")],
        "Accurate": {True: "yes", False: "**no**", None: "-"}[result.get("accurate")],
        "Error": shown("{error:.1e} / {eager_error:.1e}"),
        "Launches": shown("{launches}"),
        "Compile (s)": shown("{compile_s:.0f}"),
        "Time (ms)": shown("{ms:.3f} / {eager_ms:.3f}"),
        "Speedup": speedup if result.get("eager_graphed", True) else f"{speedup}, without a graph",
    }


def markdown(machine: dict[str, str], results: dict[str, Result]) -> str:
    routes = [result["whole"] for result in results.values() if passed(result)]
    lines = [
        ", ".join(f"{key}: {value}" for key, value in machine.items()),
        "",
        f"Of {len(results)} models, {routes.count(True)} compile whole and meet the accuracy rule, "
        f"{routes.count(False)} more meet it through torch.compile, and {len(results) - len(routes)} fail.",
    ]
    if speedups := [each["eager_ms"] / each["ms"] for each in results.values() if each.get("eager_graphed")]:
        lines.append(
            f"The geometric mean of the speedup is {statistics.geometric_mean(speedups):.2f}; "
            f"it is below 1 for {sum(each < 1 for each in speedups)} of {len(speedups)}."
        )
    lines += ["", *table([_row(name, result) for name, result in results.items()]), ""]
    lines += ["Pairs are Ingot / eager PyTorch. Errors are relative L2 against PyTorch in fp32.", ""]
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
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Forking saves the imports. A library that looked for a GPU through CUDA would spoil it for the children.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    multiprocessing.set_forkserver_preload(["torch._dynamo", "timm", "transformers.modeling_utils"])
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(options.jobs) as pool:
        names = [name for name in options.models if not passed(results.get(name, {}))]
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
