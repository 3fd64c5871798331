"""`ingot verify`."""

import argparse
import dataclasses
import importlib.util
import math
from typing import Any

from .._runtime.errors import InputError
from .._runtime.files import suffix_of
from .._runtime.model import plan_of
from .._tools.diagnosis import Cure, Finding, diagnose
from .._tools.rounding import Rounding
from .._tools.subject import Recipe, Subject
from .._tools.values import OutputError
from .arguments import (
    add_compiling,
    add_entry,
    add_repeated,
    add_running,
    follows_prompt,
    inputs_for,
    positive_number,
    prompt_for,
    shapes_of,
    title_of,
)
from .outputs import SOURCES, print_json, prompt_text, shapes_text, shell_word, shown, table

MISMATCH = 3  # the exit status
_MOST_LAYERS = 10
_USUAL_SIZE = 8  # the reference runs on the CPU, where the largest shape could take many minutes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_running(parser, model="a .onnx or .pt2 file to compile, or a .ingot file")
    parser.add_argument(
        "--source", metavar="FILE", help="the .onnx or .pt2 file that a .ingot file came from"
    )
    add_entry(parser, usual="the first")
    add_compiling(parser)
    add_repeated(
        parser,
        "--dim",
        pattern=r"(\w+)=(\d{1,18})(?::(\d{1,18}))?",
        form="NAME=SIZE|NAME=MIN:MAX",
        help=f"sizes made-up inputs (default: {_USUAL_SIZE}), or bounds a dimension of the source",
    )
    parser.add_argument(
        "--tolerance",
        type=positive_number,
        help="the greatest relative L2 error; by default set by the precision",
    )


def _sizes(options: argparse.Namespace) -> dict[str, int]:
    return {name: int(size) for name, size, high in options.dim if not high}


def _subject(options: argparse.Namespace) -> Subject:
    bounds = {name: (int(low), int(high)) for name, low, high in options.dim if high}
    recipe = Recipe(
        options.precision or "",
        tuple(options.keep_fp32),
        options.remove_padding,
        options.weight_precision or "",
        tuple(options.keep_16bit),
    )
    if suffix_of(options.model) in SOURCES:
        if options.source or options.entry:
            raise InputError(
                f"'{options.model}' is a source itself; leave out --{'source' if options.source else 'entry'}"
            )
        if suffix_of(options.model) == ".onnx" and importlib.util.find_spec("onnx"):
            from .._onnx.dims import implied_bounds

            bounds = implied_bounds(options.model, options.input, _sizes(options), bounds)
        return Subject.of_source(
            options.model,
            bounds,
            recipe,
            options.target,
            options.device,
            options.weights,
            options.calibration,
        )
    if options.target or options.calibration or recipe != Recipe():
        raise InputError(
            f"'{options.model}' is compiled already; to try another --target, --precision or other option "
            "of a compile, verify its source"
        )
    if bounds and not options.source:
        raise InputError(
            "--dim NAME=MIN:MAX bounds a source; give --source, or size the inputs by --dim NAME=SIZE"
        )
    return Subject.of_file(
        options.model, options.source, bounds, options.device, options.weights, options.entry
    )


def _error_row(error: OutputError, tolerance: float) -> list[str]:
    verdict = "ok" if error.is_within(tolerance) else "FAILED"
    if error.shape != error.reference_shape:
        verdict += f": the reference has the shape {error.reference_shape}"
    elif error.not_finite:
        verdict += f": {error.not_finite:,} values are infinite or NaN in only one of the two"
    elif error.not_compared:
        verdict += f": {error.not_compared:,} values are NaN in both"
    return [
        error.name,
        f"{error.dtype} {error.shape}",
        f"{error.error:.2e}",
        f"{error.max_difference:.2e}",
        verdict,
    ]


def _rounding_table(roundings: list[Rounding]) -> str:
    rows = [["narrow layer", "error alone", "share", "clipped"]]
    for each in roundings[:_MOST_LAYERS]:
        rows.append([each.layer, f"{each.error:.2e}", f"{each.share:.0%}", f"{each.clipped:,}"])
    if rest := roundings[_MOST_LAYERS:]:
        share, clipped = sum(each.share for each in rest), sum(each.clipped for each in rest)
        rows.append([f"{len(rest)} more, as --json lists", "", f"{share:.0%}", f"{clipped:,}"])
    return table(rows, right=(1, 2, 3))


def _advice(cure: Cure, lacks_source: bool) -> str:
    flags = " ".join(map(shell_word, cure.flags))
    if cure.confirmed:
        return f"Compile with: {flags}\nThe greatest error is then {cure.error:.2e}."
    return f"Try: {flags}" + ("\nWith --source, verify would test and refine this." if lacks_source else "")


def _finding_json(finding: Finding) -> dict[str, Any]:
    fields = dataclasses.asdict(finding)
    if finding.cure:
        fields["cure"]["flags"] = finding.cure.flags
    return fields


def run(options: argparse.Namespace) -> int:
    subject = _subject(options)
    model = subject.model
    if not model.outputs:
        raise InputError(f"the entry {options.entry} has no output to compare; choose another with --entry")
    sizes = _sizes(options)
    if suffix_of(options.model) == ".onnx":  # a dimension that had only a size is static now
        sizes = {name: size for name, size in sizes.items() if name in model.dims}
    inputs = inputs_for(model, options, sizes, _USUAL_SIZE)
    length = None
    if model.generation and follows_prompt(model):
        length = min(_USUAL_SIZE, model.generation.tokens // 2)
        subject = dataclasses.replace(subject, prompt=prompt_for(model, inputs, sizes, length, _USUAL_SIZE))
    tolerance = options.tolerance or subject.usual_tolerance()
    errors, finding, calls, roundings = diagnose(subject, inputs, tolerance)
    for each in errors:
        if finding is None and 0 < each.not_compared == math.prod(each.shape):
            raise InputError(
                f"output '{each.name}' is all NaN even in fp32, so there is nothing to compare; "
                "give inputs that suit the model with --input"
            )
    has_source = subject.source is not None
    if options.json:
        print_json(
            {
                "ok": finding is None,
                "device": model.device,
                "entry": plan_of(model).entry,
                "calls": calls,
                "reference": "source" if has_source else "file",
                "inputs": shapes_of(inputs),
                "made_up_inputs": not options.input,
                "tolerance": tolerance,
                "outputs": [{**dataclasses.asdict(each), "ok": each.is_within(tolerance)} for each in errors],
                "roundings": [dataclasses.asdict(each) for each in roundings],
                "finding": finding and _finding_json(finding),
            }
        )
        return MISMATCH if finding else 0
    reference = "its source" if has_source else "its own graph"
    print(f"{title_of(model, options.model)} on {model.device}, against {reference} in fp32 on the CPU")
    call = f", in call {calls}{prompt_text(length)}" if model.state else ""
    print(f"{'inputs' if options.input else 'made-up inputs'}: {shapes_text(shapes_of(inputs))}{call}\n")
    rows = [["output", "type", "error", "max diff", ""], *(_error_row(each, tolerance) for each in errors)]
    print(table(rows, right=(2, 3)), end="\n\n")
    if roundings:
        print(_rounding_table(roundings), end="\n\n")
    if finding is None:
        print(f"Every output is within {tolerance:g}.")
        if not options.input:
            print("An overflow depends on the data, so also try real inputs, with --input.")
        if len(model.entries) > 1:
            print("That is one entry of the file. `ingot inspect` lists the others, for --entry.")
        return 0
    print(f"The tolerance is {tolerance:g}. {shown(finding.text)}")
    if finding.cure:
        print(_advice(finding.cure, not has_source and model.generation is None and not roundings))
    return MISMATCH
