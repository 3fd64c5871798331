"""Tunes common layers on an H100, and writes the table that compiles without a GPU choose from."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from products import ChannelsLast
from torch import nn
from torch.export import Dim

from ingot._compile import transcribe
from ingot._runtime.build import build

MOST_ROWS = 65536  # each range of rows up to it gets an entry
SIDE = 8  # of the images, whose number makes the rows
TRANSFORMER_WIDTHS = (384, 512, 768, 1024, 1280)
BOTTLENECK_WIDTHS = (64, 128, 256, 512)
CONVOLUTION_WIDTHS = (64, 128, 256, 320, 512, 640, 1280)
LEAST_MICROSECONDS = 12  # a shorter launch depends on its neighbours, and the cost model chooses it better
SEAL_BYTES = 16  # a cache entry starts with its checksum


Inputs = list[torch.Tensor]


class Layer(nn.Module):
    """With or without a residual."""

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*modules)

    def forward(self, inputs: Inputs) -> torch.Tensor:
        return sum(inputs[1:], self.body(inputs[0]))


def linear(depth: int, width: int, *after: nn.Module, residual: bool = False) -> tuple[Layer, Inputs]:
    inputs = [torch.zeros(2, depth), torch.zeros(2, width)]
    return Layer(nn.Linear(depth, width), *after), inputs[: 1 + residual]


def catalogue() -> list[tuple[Layer, Inputs]]:
    layers = []
    for width in TRANSFORMER_WIDTHS:
        layers += [linear(width, 3 * width), linear(width, width, residual=True)]
        layers += [linear(width, 4 * width, nn.GELU()), linear(4 * width, width, residual=True)]
    for width in BOTTLENECK_WIDTHS:
        layers += [linear(4 * width, width, nn.ReLU()), linear(width, 4 * width, residual=True)]
    for width in CONVOLUTION_WIDTHS:
        convolution = ChannelsLast(width, width, 3, padding=1)
        layers.append((Layer(convolution, nn.ReLU()), [torch.zeros(2, SIDE, SIDE, width)]))
    return layers


class Enough(Exception):
    """Ends a compile."""


def tune(
    layer: Layer,
    inputs: Inputs,
    most_rows: int = MOST_ROWS,
    shortlist: int | None = None,
    deadline: float = math.inf,
    device: str = "cuda:0",
) -> None:
    """Leaves a record in the cache for each range of rows that it times before the deadline."""

    def stop_when_timed(stage: str, done: int, total: int) -> None:
        if (stage == "timing candidates" and done == total) or time.monotonic() > deadline:
            raise Enough

    axes = {0: Dim("count", min=1, max=most_rows // inputs[0][0, ..., 0].numel())}
    halves = ([x.half() for x in inputs],)
    graph, _, _ = transcribe(layer.half().eval(), halves, None, ([axes] * len(inputs),), None, False, "sm_90")
    with contextlib.suppress(Enough):
        build(graph, target="sm_90", device=device, shortlist=shortlist, progress=stop_when_timed)


@contextlib.contextmanager
def own_cache() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["INGOT_CACHE_DIR"] = cache
        yield Path(cache)


def records(cache: Path) -> Iterator[tuple[str, list[tuple[str, float]]]]:
    """Each problem, with its candidates and their microseconds. The best comes first."""
    for path in (cache / "choices").glob("*"):
        problem, *lines = path.read_text()[SEAL_BYTES:].splitlines()
        yield problem, [(name, float(microseconds)) for name, microseconds in map(str.split, lines)]


def stands_for_its_entry(problem: str) -> bool:
    """An entry serves up to the rows in its name. A winner at fewer may need a further wave there."""
    named = re.match(r"(?:matmul|convolution) 16-bit \d+x(\d+)x.*; rows=(\d+)", problem)
    return named is not None and named[1] == named[2]


def winners(cache: Path) -> list[str]:
    return sorted(
        f"{problem.partition(';')[0]}; {best}"
        for problem, ((best, microseconds), *_) in records(cache)
        if stands_for_its_entry(problem) and microseconds >= LEAST_MICROSECONDS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "src/tune/tables/sm_90.txt")
    out = parser.parse_args().out
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    with own_cache() as cache:
        for layer, inputs in catalogue():
            tune(layer, inputs)
        lines = winners(cache)
    heading = f"# Made by benchmarks/make_table.py on an {torch.cuda.get_device_name()}."
    out.write_text("\n".join([heading, *lines, ""]))
    print(f"{out} has {len(lines)} choices")


if __name__ == "__main__":
    main()
