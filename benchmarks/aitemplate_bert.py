"""Times BERT-base written in AITemplate's API against the same model imported from PyTorch.

    python benchmarks/aitemplate_bert.py
    python benchmarks/aitemplate_bert.py --device cpu --layers 1 --shapes 1x16 --rounds 10

Both sides take the same three inputs, which rotate, and give the last hidden state. The times are medians:
"call" is one call and the wait for it, by the host's clock; "single" is one call between two events on the
GPU; and "burst" is a call among several back to back.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from measure import ROTATING_INPUTS, Measurement, Run, relative_errors
from workloads import bert_encoder

import ingot
from accuracy import randomize
from aitemplate_models import Bert, TorchBert, bert_inputs, compile_bert
from ingot._runtime.tensors import device_name

SIDES = ("aitemplate", "pytorch")


class Clock(Measurement):
    """Only the timing of a Measurement."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.result = {side: {} for side in SIDES}


def timed(
    device: torch.device, waiting: dict[str, Run], queued: dict[str, Run], rounds: int
) -> dict[str, Any]:
    """The sides take turns. `waiting` calls return when the work is done, and `queued` ones at once."""
    clock = Clock(device)
    clock.time_interleaved(queued, rounds)
    seconds: dict[str, list[float]] = {side: [] for side in SIDES}
    for i in range(rounds):
        for side in SIDES[:: 1 if i % 2 == 0 else -1]:
            seconds[side].append(clock.wall_seconds(waiting[side]))
    for side in SIDES:
        clock.result[side]["call_ms"] = statistics.median(seconds[side]) * 1e3
    return clock.result


def compare(source: TorchBert, batch: int, length: int, device: torch.device, rounds: int) -> dict[str, Any]:
    config, half = source.encoder.config, copy.deepcopy(source).half()
    inputs = [[x.to(device) for x in bert_inputs(config, batch, length)] for _ in range(ROTATING_INPUTS)]
    with tempfile.TemporaryDirectory() as folder:
        written = compile_bert(half, batch, length, folder, {"device": device_name(device)})
    imported = ingot.compile(half, tuple(inputs[0]), device=device_name(device))

    output = torch.empty(written.get_output_maximum_shape(0), dtype=torch.float16, device=device)
    named = itertools.cycle([dict(zip(Bert.INPUTS, each, strict=True)) for each in inputs])
    positional = itertools.cycle(inputs)
    queued: dict[str, Run] = {
        "aitemplate": lambda: written.run_with_tensors(next(named), [output], sync=False),
        "pytorch": lambda: imported(*next(positional)),
    }
    waiting: dict[str, Run] = {
        "aitemplate": lambda: written.run_with_tensors(next(named), [output]),
        "pytorch": lambda: (imported(*next(positional)), imported.synchronize()),
    }
    result = timed(device, waiting, queued, rounds)

    checked = inputs[-1]
    exact = [source(*checked)]
    limit = 1.5 * relative_errors(half(*checked), exact)[0] + 1e-4
    outputs = (written.run_with_tensors(checked, [output.fill_(torch.nan)]), imported(*checked))
    for side, model, ours in zip(SIDES, (written.ingot_model, imported), outputs, strict=True):
        error = relative_errors(ours, exact)[0]
        result[side].update(launches=len(model.kernels), error=error, limit=limit, accurate=error <= limit)
    return result


def report(shape: str, result: dict[str, Any]) -> None:
    ours, theirs = (result[side] for side in SIDES)
    print(f"BERT-base, {shape}\n{'':12}{'AITemplate API':>16}{'from PyTorch':>16}{'ratio':>8}")
    for title, key in [("call, ms", "call_ms"), ("single, ms", "ms"), ("burst, ms", "burst_ms")]:
        if key in ours:
            print(f"{title:12}{ours[key]:16.4f}{theirs[key]:16.4f}{ours[key] / theirs[key]:8.3f}")
    print(f"{'launches':12}{ours['launches']:16}{theirs['launches']:16}")
    print(f"{'error':12}{ours['error']:16.2e}{theirs['error']:16.2e}  limit {ours['limit']:.2e}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--shapes", nargs="+", default=["1x128", "64x384"], help="each as BATCHxLENGTH")
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()

    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    source = randomize(TorchBert(*bert_encoder(num_hidden_layers=options.layers))).to(device)
    results = {}
    for shape in options.shapes:
        batch, length = map(int, shape.split("x"))
        results[shape] = compare(source, batch, length, device, options.rounds)
        report(shape, results[shape])
        if options.json:
            options.json.write_text(json.dumps(results, indent=2))
    return 0 if all(side["accurate"] for result in results.values() for side in result.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
