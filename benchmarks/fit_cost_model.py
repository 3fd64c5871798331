"""Refits the constants of the Hopper matmul's cost model: `time` needs an H100, and `fit` needs no GPU."""

from __future__ import annotations

import argparse
import re
import time
import zlib
from pathlib import Path

import numpy as np

from ingot import _core

HEADER = Path(__file__).parents[1] / "src/codegen/families/matmul/sm90_costs.h"
CONSTANT = re.compile(r"(?<=double )(\w+) = ([^;]+)")
PROBLEM = re.compile(
    r"(?:matmul|convolution) 16-bit (?P<batches>\d+)x\d+x(?P<n>\d+)x(?P<k>\d+)[a-z ]*; "
    r"rows=(?P<m>\d+)[a-z ]* columns=(?P<columns>\d+) cost=(?P<cost>\d+) \w+"
)
FLAGS = ("convolution", "transposed", "scattered", "residual", "gated")
MOST_ROWS = 32768
SHORTLIST = 32  # at the example's rows; each other range times up to half as many
HELD_OUT = 4  # one problem in so many
PRIOR = 0.02  # the weight that keeps a constant where it is, if the timings say nothing of it

Timing = tuple[str, str, float]  # a tuning key, a candidate and its microseconds


def write_timings(out: Path, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    import torch  # slow to import, and `fit` does without it
    from make_table import SIDE, ChannelsLast, Layer, linear, own_cache, records, tune
    from torch import nn

    def convolution(depth: int, width: int) -> tuple[Layer, list[torch.Tensor]]:
        return Layer(ChannelsLast(depth, width, 3, padding=1), nn.ReLU()), [torch.zeros(2, SIDE, SIDE, depth)]

    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU")
    # Each with the rows of its example. Unlike ones come first, since the deadline may cut the list short.
    layers = [
        (linear(768, 2304), 1024),
        (linear(3072, 768, residual=True), 512),
        (convolution(256, 256), 3072),
        (linear(1024, 4096, nn.GELU()), 4096),
        (linear(512, 1001), 2048),  # rows of an odd width cannot leave by TMA
        (linear(64, 256, residual=True), 16384),
        (convolution(640, 640), 256),
        (linear(4096, 4096), 128),
        (linear(1024, 256, nn.ReLU()), 6144),
        (convolution(64, 64), 12288),
        (linear(320, 1280, nn.GELU()), 8192),
        (linear(1280, 1280, residual=True), 256),
    ]
    with own_cache() as cache:
        for (layer, inputs), rows in layers:
            if time.monotonic() < deadline:
                count = rows // inputs[0][0, ..., 0].numel()
                tune(
                    layer, [x.new_zeros(count, *x.shape[1:]) for x in inputs], MOST_ROWS, SHORTLIST, deadline
                )
        timed = {problem: times for problem, times in sorted(records(cache)) if PROBLEM.fullmatch(problem)}
    gpu = torch.cuda.get_device_properties(0)
    lines = [f"{problem}\t{name}\t{value}" for problem, times in timed.items() for name, value in times]
    out.write_text("\n".join([f"{gpu.name}\t{gpu.multi_processor_count}", *lines, ""]))
    print(f"{out} has {len(lines)} timings of {len(timed)} problems")


def read_timings(path: Path) -> tuple[list[Timing], int]:
    """The first line has the GPU's name and its multiprocessors, and each other a timing. Tabs part them."""
    (_, multiprocessors), *rows = (line.split("\t") for line in path.read_text().splitlines())
    return [(problem, name, float(value)) for problem, name, value in rows], int(multiprocessors)


def shape_of(problem: str) -> dict[str, int]:
    match = PROBLEM.fullmatch(problem)
    if match is None:
        raise ValueError(f"'{problem}' is no key of the Hopper matmul")
    return {name: int(x) for name, x in match.groupdict().items()} | {x: int(x in problem) for x in FLAGS}


class Sample:
    """Timings, and the cost model of the same candidates."""

    def __init__(self, timings: list[Timing], multiprocessors: int) -> None:
        self.model = _core.MatmulCostModel([(shape_of(x), name) for x, name, _ in timings], multiprocessors)
        self.seconds = np.array([microseconds for _, _, microseconds in timings]) * 1e-6
        problems = np.array([problem for problem, _, _ in timings])
        self.problems = [np.flatnonzero(problems == problem) for problem in np.unique(problems)]

    def errors(self, costs: np.ndarray) -> np.ndarray:
        return np.log(self.model.seconds(costs.tolist()) / self.seconds)

    def report(self, costs: np.ndarray) -> str:
        """Regret is how much slower the model's first choice is than the fastest that was timed."""
        errors = self.errors(costs)
        estimates = errors + np.log(self.seconds)
        regrets = [
            self.seconds[at[estimates[at].argmin()]] / self.seconds[at].min() - 1 for at in self.problems
        ]
        error = np.sqrt(np.mean(errors**2))
        return f"error {error:6.1%}, regret {np.mean(regrets):5.1%}, worst {max(regrets):6.1%}"

    def fit(self, start: np.ndarray) -> np.ndarray:
        """Levenberg-Marquardt on the logarithms of the constants, which keeps them positive."""

        def residuals(shifts: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):  # a step too far gives NaN, and is refused
                return np.concatenate([self.errors(start * np.exp(shifts)), PRIOR * shifts])

        identity, shifts, damping = np.eye(len(start)), np.zeros(len(start)), 1.0
        for _ in range(100):
            now = residuals(shifts)
            slopes = np.stack([(residuals(shifts + 1e-6 * axis) - now) / 1e-6 for axis in identity], 1)
            step = np.linalg.solve(slopes.T @ slopes + damping * identity, -slopes.T @ now)
            if np.abs(step).max() < 1e-5:
                break
            if np.sum(residuals(shifts + step) ** 2) < now @ now:
                shifts, damping = shifts + step, damping / 4
            else:
                damping *= 8
        return start * np.exp(shifts)


def read_costs(header: Path) -> dict[str, float]:
    return {name: float(value) for name, value in CONSTANT.findall(header.read_text())}


def refit(path: Path, header: Path, writes: bool) -> None:
    timings, multiprocessors = read_timings(path)
    parts: dict[bool, list[Timing]] = {False: [], True: []}
    for timing in timings:
        parts[zlib.crc32(timing[0].encode()) % HELD_OUT == 0].append(timing)
    if not all(parts.values()):
        raise SystemExit(f"{path} has too few problems to hold some out")
    fitted, held_out, whole = (Sample(x, multiprocessors) for x in (parts[False], parts[True], timings))
    present = read_costs(header)
    before = np.array(list(present.values()))
    trial = fitted.fit(before)
    final = np.array([float(f"{value:.3g}") for value in whole.fit(before)])
    for title, sample, after in (
        ("fitted", fitted, trial),
        ("held out", held_out, trial),
        ("all", whole, final),
    ):
        print(f"{title}: {len(sample.problems)} problems, {len(sample.seconds)} timings")
        print(f"  before  {sample.report(before)}\n  after   {sample.report(after)}")
    costs = dict(zip(present, final, strict=True))
    for name, value in costs.items():
        print(f"{name:24}{present[name]:10g}{value:10g}")
    if writes:
        header.write_text(CONSTANT.sub(lambda found: f"{found[1]} = {costs[found[1]]:g}", header.read_text()))
        print(f"wrote {header}; run clang-format on it, and rebuild")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    timing = commands.add_parser("time", help="time many candidates for each of a spread of shapes")
    timing.add_argument("--out", type=Path, required=True)
    timing.add_argument(
        "--seconds", type=float, default=50, help="stop after so long, and keep what is timed"
    )
    fitting = commands.add_parser("fit", help="fit the constants to a file that `time` wrote")
    fitting.add_argument("timings", type=Path)
    fitting.add_argument(
        "--write", action="store_true", help=f"put the fit to all timings into {HEADER.name}"
    )
    options = parser.parse_args()
    if options.command == "time":
        write_timings(options.out, options.seconds)
    else:
        refit(options.timings, HEADER, options.write)


if __name__ == "__main__":
    main()
