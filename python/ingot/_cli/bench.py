"""`ingot bench`."""

import argparse
import statistics
import time
from typing import Any

from .._runtime.model import to_device
from .arguments import add_timing, inputs_for, load_model, shapes_of
from .outputs import print_json, shapes_text, shown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing(parser, runs=20)


def run(options: argparse.Namespace) -> None:
    model = load_model(options)
    on_host = inputs_for(model, options, {name: int(size) for name, size in options.dim})
    inputs = {name: to_device(model, tensor) for name, tensor in on_host.items()}

    def milliseconds_each(calls: int, out: Any) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            model.run(inputs, out)
        model.synchronize()
        return (time.perf_counter() - start) * 1e3 / calls

    start = time.perf_counter()
    out: Any = model.run(inputs)
    first = (time.perf_counter() - start) * 1e3
    if any(str(size).startswith("<=") for port in model.outputs for size in port.shape):
        out = None  # it was trimmed to the data, and a run needs room for the bound
    times = sorted(milliseconds_each(1, out) for _ in range(options.runs))
    median, back_to_back = statistics.median(times), milliseconds_each(options.runs, out)
    if options.json:
        print_json(
            {
                "device": model.device,
                "inputs": shapes_of(on_host),
                "runs": options.runs,
                "first_call_ms": first,
                "latency_ms": {"median": median, "min": times[0], "max": times[-1]},
                "back_to_back_ms": back_to_back,
            }
        )
        return
    print(f"{shown(options.model)} on {model.device}: {shapes_text(shapes_of(on_host))}")
    print(f"first call    {first:.3f} ms")
    print(
        f"latency       {median:.3f} ms, the median of {options.runs} from {times[0]:.3f} to {times[-1]:.3f}"
    )
    print(f"back to back  {back_to_back:.3f} ms a call")
