"""`ingot profile`."""

import argparse
import collections
import json
from typing import Any

from .._runtime.files import write_file
from .._tools.profiling import chrome_trace, profile_of
from .arguments import (
    add_timing,
    entry_of,
    load_model,
    positive_integer,
    positive_number,
    shapes_of,
    timed_call,
    title_of,
)
from .outputs import MODELS, check_output, files_read, print_json, prompt_text, shapes_text, table

_MOST_LAYERS = 3  # in a row of the table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing(parser, runs=3)
    parser.add_argument("--top", type=positive_integer, metavar="N", help="list only the N slowest launches")
    parser.add_argument("--trace", metavar="FILE", help="also write a trace for Perfetto or chrome://tracing")
    parser.add_argument("--peak-tflops", type=positive_number, metavar="X", help="the GPU's peak TFLOP/s")
    parser.add_argument("--peak-gbps", type=positive_number, metavar="X", help="the GPU's peak GB/s")


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _row(launch: dict[str, Any], total: float) -> list[str]:
    layers = launch["layers"]
    more = f" and {len(layers) - _MOST_LAYERS} more" if len(layers) > _MOST_LAYERS else ""
    return [
        str(launch["number"]),
        f"{launch['microseconds']:.1f}",
        f"{launch['microseconds'] / total:.1%}",
        _figure(launch["tflops"], ".1f"),
        _figure(launch["gbps"], ".0f"),
        _figure(launch["roofline"], ".0%"),
        launch["bound"] or "",
        ": ".join(filter(None, [", ".join(layers[:_MOST_LAYERS]) + more, launch["summary"]])),
    ]


def _tables(report: dict[str, Any], top: int | None) -> str:
    launches, total = report["launches"], report["microseconds"] or 1
    listed = sorted(launches, key=lambda launch: -launch["microseconds"])[:top] if top else launches
    rows = [["launch", "us", "time", "TFLOP/s", "GB/s", "roofline", "bound", "layers: work"]]
    rows += [_row(launch, total) for launch in listed]
    times = collections.defaultdict(list)
    for launch in launches:
        times[launch["kind"]].append(launch["microseconds"])
    kinds = [["launches", "us", "time", "kind"]]
    for kind, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        kinds.append([str(len(each)), f"{sum(each):.1f}", f"{sum(each) / total:.1%}", kind])
    kinds.append([str(len(launches)), f"{report['microseconds']:.1f}", "", "in all"])
    return f"{table(rows, range(6))}\n\n{table(kinds, range(3))}"


def run(options: argparse.Namespace) -> None:
    model = entry_of(load_model(options), options.entry)
    if options.trace:
        check_output(options.trace, "--trace", files_read(options, model), MODELS)
    inputs, rewind, prompt = timed_call(model, options)
    report = profile_of(model, inputs, options.runs, options.peak_tflops, options.peak_gbps, rewind)
    if options.trace:
        write_file(options.trace, json.dumps(chrome_trace(report)).encode())
    if options.json:
        print_json({"inputs": shapes_of(inputs), "prompt_tokens": prompt, **report})
        return
    given = shapes_text(shapes_of(inputs)) + prompt_text(prompt)
    print(f"{title_of(model, options.model)} on {report['gpu']}: {given}\n")
    print(_tables(report, options.top))
    if model.device == "emulator":
        print("\nThe emulator's times say nothing about a GPU's.")
    elif None in (report["peaks"]["gbps"], report["peaks"]["tflops"]):
        print("\nThis GPU's peaks are unknown; for a roofline, give --peak-tflops and --peak-gbps.")
