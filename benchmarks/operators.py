"""Times an operator of each family of kernels, small and large, beside eager PyTorch and the GPU's roofline.

The operators are compiled side by side, and then timed one at a time. Both sides repeat one call in a CUDA
graph. The roofline counts the operator's inputs, weights and results once, and its multiplications.

    python benchmarks/operators.py [PART_OF_A_TITLE ...]
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from attention import microseconds
from measure import relative_errors
from operator_cases import CASES, Operator
from report import table
from torch.utils._pytree import tree_leaves
from turns import Turns

import ingot
from ingot._runtime.model import plan_of
from ingot._tools.roofline import peaks_of

GRAPH_MICROSECONDS = 1000


def make(title: str, device: str) -> Operator:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    with torch.device(device):
        return CASES[title]()


def compile_one(title: str, device: str, path: Path) -> None:
    operator = make(title, device)
    with Turns(path.parent / "lock").compiling():
        ingot.compile(operator, operator.inputs, check=False).save(path, weights=False)


def floor_us(operator: Operator, results: Any, model: ingot.Model) -> float | None:
    peaks = peaks_of(torch.cuda.get_device_name())
    if not peaks.gbps or not peaks.tflops:
        return None
    tensors = [*operator.inputs, *operator.parameters(), *tree_leaves(results)]
    launches = [each for each in plan_of(model).launches_at({}) if each["operations"]]
    compute = sum(each["operations"] / peaks.tflops[each["arithmetic"]] for each in launches) / 1e6
    return max(compute, (sum(x.nbytes for x in tensors) - operator.unread_bytes) / peaks.gbps / 1e3)


def measure(title: str, device: str, path: Path) -> dict[str, Any]:
    operator, model = make(title, device), ingot.load(path)
    model.set_weights(operator.state_dict())
    runs = {"ingot": lambda: model(*operator.inputs), "eager": lambda: operator(*operator.inputs)}
    results = {side: run() for side, run in runs.items()}
    wide = [x.float() if x.is_floating_point() else x for x in operator.inputs]
    exact = [x.float() for x in tree_leaves(copy.deepcopy(operator).float()(*wide))]
    errors = {side: max(relative_errors(result, exact)) for side, result in results.items()}
    slowest = max(microseconds(runs, calls=1, rounds=1).values())
    times = microseconds(runs, calls=max(int(GRAPH_MICROSECONDS / slowest), 1), rounds=9)
    floor = floor_us(operator, results["eager"], model)
    return {
        "Operator": title,
        "Time (us)": f"{times['ingot']:.1f} / {times['eager']:.1f}",
        "Speedup": round(times["eager"] / times["ingot"], 2),
        "Roofline": f"{floor / times['ingot']:.0%}" if floor else "",
        "Launches": len(model.kernels),
        "Accurate": errors["ingot"] <= 1.5 * errors["eager"] + 1e-4,
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=[""], metavar="PART_OF_A_TITLE")
    parts = parser.parse_args().parts
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    titles = [title for title in CASES if any(part in title for part in parts)]
    torch.backends.cudnn.benchmark = True
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        paths = {title: Path(folder, f"{i}.ingot") for i, title in enumerate(titles)}
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            jobs = {title: pool.submit(compile_one, title, "cuda", paths[title]) for title in titles}
        for title, job in jobs.items():
            if error := job.exception():
                print(f"{title} did not compile: {error}", file=sys.stderr)
            else:
                rows.append(measure(title, "cuda", paths[title]))
                print(*rows[-1].values(), sep="  ", file=sys.stderr)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Pairs are Ingot / eager.\n")
    print(*table([{key: str(cell) for key, cell in row.items()} for row in rows]), sep="\n")
    speedups = [row["Speedup"] for row in rows]
    mean = statistics.geometric_mean(speedups)
    print(f"\nA speedup of {mean:.2f} in geometric mean, and at least {min(speedups):.2f}.")
    return int(len(rows) < len(titles) or not all(row["Accurate"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
