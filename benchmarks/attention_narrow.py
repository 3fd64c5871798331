"""Long attention in 8 bits, beside Ingot's bf16 and PyTorch's, as a Markdown table."""

from __future__ import annotations

import argparse
import functools

import torch
import torch.nn.functional as F
from attention import microseconds
from measure import relative_errors
from report import table

import ingot

SHAPES = [(3072, 16), (4608, 24), (8448, 24), (32760, 12)]  # tokens, and heads of 128


class Attention(torch.nn.Module):
    def forward(self, *operands: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands)).transpose(1, 2)


def measure(tokens: int, heads: int) -> dict[str, str]:
    operands = tuple(torch.randn(1, tokens, heads, 128, device="cuda").bfloat16() for _ in range(3))
    sides = {
        "8 bits": ingot.compile(Attention(), operands, precision="fp8"),
        "bf16": ingot.compile(Attention(), operands),
        "PyTorch": Attention(),
    }
    runs = {side: functools.partial(each, *operands) for side, each in sides.items()}
    results = {side: run() for side, run in runs.items()}
    times = microseconds(runs, calls=3)
    return {
        "Tokens, heads": f"{tokens}, {heads}",
        **{f"{side} (us)": f"{time:.0f}" for side, time in times.items()},
        "TFLOP/s": f"{4 * tokens**2 * heads * 128 / times['8 bits'] / 1e6:.0f}",
        "Error": f"{relative_errors(results['8 bits'], [results['PyTorch']])[0]:.3f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    torch.manual_seed(0)
    print(*table([measure(*shape) for shape in SHAPES]), sep="\n")


if __name__ == "__main__":
    main()
