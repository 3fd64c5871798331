"""Times plain matmuls and convolutions beside cuBLAS and cuDNN in fp16, checks them, and prints Markdown.

Both sides repeat one call in a CUDA graph, so the times are of the kernels, on operands that L2 may hold.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import statistics
import sys
from typing import Any

import torch
from attention import microseconds
from measure import relative_errors
from report import table
from torch import nn

import ingot

# Rows, columns, depth.
LINEAR = [
    *(
        (rows, columns, depth)
        for rows in (77, 128, 616, 3072, 24576)
        for columns, depth in ((2304, 768), (768, 768), (3072, 768), (768, 3072))
    ),
    (4096, 4096, 4096),
]
# Batch, side, channels in and out, taps along a side, stride.
CONVOLUTION = [
    (1, 56, 64, 64, 3, 1),
    (1, 28, 128, 128, 3, 1),
    (1, 14, 256, 256, 3, 1),
    (1, 7, 512, 512, 3, 1),
    (64, 56, 64, 64, 3, 1),
    (64, 56, 128, 128, 3, 2),
    (64, 14, 256, 256, 3, 1),
    (64, 56, 64, 256, 1, 1),
    (2, 64, 320, 320, 3, 1),
    (2, 32, 640, 640, 3, 1),
    (2, 16, 1280, 1280, 3, 1),
    (2, 8, 1280, 1280, 3, 1),
    (1, 512, 128, 128, 3, 1),
    (1, 128, 512, 512, 3, 1),
]


@dataclasses.dataclass
class Problem:
    title: str
    module: nn.Module
    input: torch.Tensor


class ChannelsLast(nn.Conv2d):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def linear(rows: int, columns: int, depth: int) -> Problem:
    module = nn.Linear(depth, columns).half().eval()
    return Problem(f"Linear, {rows} x {columns} x {depth}", module, torch.randn(rows, depth).half())


def convolution(batch: int, side: int, inputs: int, outputs: int, taps: int, stride: int) -> Problem:
    """Without a bias, for which PyTorch would launch a second kernel."""
    module = ChannelsLast(inputs, outputs, taps, stride, taps // 2, bias=False)
    return Problem(
        f"Convolution, {batch} x {side} x {side}, {inputs} to {outputs}, {taps} x {taps}, stride {stride}",
        module.half().eval().to(memory_format=torch.channels_last),
        torch.randn(batch, side, side, inputs).half(),
    )


def measure(problem: Problem) -> dict[str, Any]:
    module, x = problem.module, problem.input
    model = ingot.compile(module, (x,))
    runs = {"ingot": lambda: model(x), "peer": lambda: module(x)}
    exact = copy.deepcopy(module).double()(x.double())
    errors = {side: relative_errors(run(), [exact])[0] for side, run in runs.items()}
    flops = 2 * exact.numel() * module.weight[0].numel()
    times = microseconds(runs, calls=min(max(int(1e12 / flops), 1), 200))
    return {
        "Problem": problem.title,
        "Kernel": ", ".join(kernel.name.removeprefix("ingot_") for kernel in model.kernels),
        "Time (us)": f"{times['ingot']:.1f} / {times['peer']:.1f}",
        "Speedup": times["peer"] / times["ingot"],
        "TFLOP/s": round(flops / times["ingot"] / 1e6),
        "Error": f"{errors['ingot']:.1e} / {errors['peer']:.1e}",
        "Accurate": errors["ingot"] <= 1.5 * errors["peer"] + 1e-4,
    }


def report(problems: list[Problem]) -> bool:
    """Returns whether all are accurate."""
    rows = []
    for row in map(measure, problems):
        rows.append(row)
        lines = table([{key: f"{cell:.2f}" if key == "Speedup" else str(cell) for key, cell in row.items()}])
        print(*(lines if len(rows) == 1 else lines[-1:]), sep="\n", flush=True)
    speedups = [row["Speedup"] for row in rows]
    mean, least = statistics.geometric_mean(speedups), min(speedups)
    print(f"\nA speedup of {mean:.2f} in geometric mean, and at least {least:.2f}.")
    return all(row["Accurate"] for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("linear", "convolution"))
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    with torch.device("cuda"):
        problems = [linear(*shape) for shape in LINEAR if only != "convolution"]
        problems += [convolution(*shape) for shape in CONVOLUTION if only != "linear"]
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Pairs are Ingot / cuBLAS or cuDNN.\n"
    )
    return int(not report(problems))


if __name__ == "__main__":
    sys.exit(main())
