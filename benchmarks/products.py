"""Times plain matmuls and convolutions beside cuBLAS and cuDNN, checks them, and prints Markdown.

Both sides repeat one call in a CUDA graph, so the times are of the kernels, on operands that L2 may hold.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import statistics
import sys
from collections.abc import Callable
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
FP8 = [(24576, 768, 768), (24576, 3072, 768), (24576, 768, 3072), (4608, 12288, 3072), (8192, 8192, 8192)]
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
    peers: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = ()  # other ways to the module's result


class ChannelsLast(nn.Conv2d):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Fp8Linear(nn.Module):
    def __init__(self, columns: int, depth: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.randn(columns, depth).to(torch.float8_e4m3fn))
        self.register_buffer("one", torch.ones(()))

    def forward(self, x: torch.Tensor, scales: Any = None, is_fast: bool = True) -> torch.Tensor:
        if x.dtype == torch.float64:
            return x @ self.weight.T
        scales = scales or (self.one, self.one)
        return torch._scaled_mm(x, self.weight.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=is_fast)


def fp8(rows: int, columns: int, depth: int) -> Problem:
    """PyTorch has other kernels for scales by row, and for sums in full fp32."""
    module, ones = Fp8Linear(columns, depth).eval(), (torch.ones(rows, 1), torch.ones(1, columns))
    peers = functools.partial(module, scales=ones), functools.partial(module, is_fast=False)
    x = torch.randn(rows, depth).to(torch.float8_e4m3fn)
    return Problem(f"Linear in fp8, {rows} x {columns} x {depth}", module, x, peers)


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
    runs |= {f"peer {i}": functools.partial(peer, x) for i, peer in enumerate(problem.peers)}
    for run in runs.values():
        run()
    flops = 2 * exact.numel() * module.weight[0].numel()
    times = microseconds(runs, calls=min(max(int(1e12 / flops), 1), 200))
    times["peer"] = min(time for side, time in times.items() if side != "ingot")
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
    parser.add_argument("--only", choices=("linear", "convolution", "fp8"), help="by default the two in fp16")
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    with torch.device("cuda"):
        problems = [linear(*shape) for shape in LINEAR if only in (None, "linear")]
        problems += [convolution(*shape) for shape in CONVOLUTION if only in (None, "convolution")]
        problems += [fp8(*shape) for shape in FP8 if only == "fp8"]
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Pairs are Ingot / cuBLAS or cuDNN.\n"
    )
    return int(not report(problems))


if __name__ == "__main__":
    sys.exit(main())
