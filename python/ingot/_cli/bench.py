"""`ingot bench`."""

import argparse
import statistics
import time
from typing import Any

from .._runtime.errors import InputError
from .._runtime.model import plan_of, to_device
from .arguments import add_timing, entry_of, load_model, shapes_of, timed_call, title_of
from .outputs import print_json, prompt_text, shapes_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing(parser, runs=20)


def run(options: argparse.Namespace) -> None:
    model = entry_of(load_model(options), options.entry)
    on_host, rewind, prompt = timed_call(model, options)
    inputs = {name: to_device(model, tensor) for name, tensor in on_host.items()}

    def milliseconds_each(calls: int, out: Any, rewinds: bool = True) -> float:
        if rewinds:
            rewind()
            model.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            model.run(inputs, out)
        model.synchronize()
        return (time.perf_counter() - start) * 1e3 / calls

    rewind()
    start = time.perf_counter()
    out: Any = model.run(inputs)
    first = (time.perf_counter() - start) * 1e3
    if any(str(size).startswith("<=") for port in model.outputs for size in port.shape):
        out = None  # it was trimmed to the data, and a run needs room for the bound
    # A prompt takes far longer than a token, so tokens go on for as long as the cache has room.
    room = model.generation.tokens - prompt if model.generation and prompt else 1
    times = sorted(milliseconds_each(1, out, call % room == 0) for call in range(1, options.runs + 1))
    median = statistics.median(times)
    try:
        back_to_back = milliseconds_each(min(options.runs, room) if prompt else options.runs, out)
    except InputError:
        if not model.state:
            raise
        back_to_back = None  # as when a cache is full
    if options.json:
        print_json(
            {
                "device": model.device,
                "entry": plan_of(model).entry,
                "inputs": shapes_of(on_host),
                "prompt_tokens": prompt,
                "runs": options.runs,
                "first_call_ms": first,
                "latency_ms": {"median": median, "min": times[0], "max": times[-1]},
                "back_to_back_ms": back_to_back,
            }
        )
        return
    given = shapes_text(shapes_of(on_host)) + prompt_text(prompt)
    print(f"{title_of(model, options.model)} on {model.device}: {given}")
    print(f"first call    {first:.3f} ms")
    print(
        f"latency       {median:.3f} ms, the median of {options.runs} from {times[0]:.3f} to {times[-1]:.3f}"
    )
    if back_to_back is None:
        print(f"back to back  not timed: the state does not last for {options.runs} calls; try fewer --runs")
    else:
        print(f"back to back  {back_to_back:.3f} ms a call")
