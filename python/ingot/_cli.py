"""The command line."""

from __future__ import annotations

import argparse
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import _core, _reports
from ._compile import compile, load
from ._errors import DeviceError, Error, InputError
from ._model import Model, path_text
from ._tensor_files import as_declared, read_inputs, to_numpy, write_outputs

# The library's messages name Python's arguments. These patterns give the flags instead.
_AS_FLAGS = {
    r"(?:dims=\{|(?<=\)),( ))'(\w+)': \((\d+), (\d+)\)\}?": r"\1--dim \2=\3:\4",
    r"\bdims\['(\w+)'\]": r"--dim \1",
    r"give \(min, max\)": "give MIN:MAX",
    r"\bdims (names|can only)": r"--dim \1",
    r"axes in dynamic_shapes": "axes in torch.export's dynamic_shapes",
    r"pass (it|them|the path) to set_weights": r"pass \1 with --weights",
    r"\bkeep_fp32 (names|exempts)": r"--keep-fp32 \1",
    r"\bremove_padding (found|leaves)": r"--remove-padding \1",
    r"give precision 'fp16' or 'bf16'": "give --precision fp16 or bf16",
}


def _with_flags(message: str) -> str:
    for pattern, replacement in _AS_FLAGS.items():
        message = re.sub(pattern, replacement, message)
    return message


def _matching(pattern: str, example: str) -> Callable[[str], tuple[str, ...]]:
    def parse(text: str) -> tuple[str, ...]:
        if match := re.fullmatch(pattern, text):
            return match.groups()
        raise argparse.ArgumentTypeError(f"'{text}' should look like {example}")

    return parse


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive integer")
    return int(text)


def _load(options: argparse.Namespace) -> Model:
    model = load(options.model, options.device)
    if options.weights:
        model.set_weights(options.weights)
    return model


def _made_up_inputs(model: Model, sizes: dict[str, int]) -> dict[str, Any]:
    """Normal floats, true booleans, and zeros for integers, since 0 indexes any table."""
    for name, size in sizes.items():
        if name not in model.dims:
            raise InputError(f"the model has no dimension '{name}'; it has {list(model.dims)}")
        low, high = model.dims[name]
        if not low <= size <= high:
            raise InputError(f"{name} is {size}, but the model was compiled for {low} to {high}")
    shapes = model._engine.input_shapes({name: high for name, (_, high) in model.dims.items()} | sizes)
    random = np.random.default_rng(0)
    inputs = {}
    for port, shape in zip(model.inputs, shapes, strict=True):
        if "float" in port.dtype:
            values = np.asarray(random.standard_normal(shape), port.dtype.replace("bfloat16", "float32"))
        else:
            values = np.full(shape, port.dtype == "bool", port.dtype)
        inputs[port.name] = as_declared(values, port)
    return inputs


def _compile(options: argparse.Namespace) -> None:
    output = options.output or str(Path(options.source).with_suffix(".ingot"))
    start = time.perf_counter()
    model = compile(
        options.source,
        dims={name: (int(low), int(high)) for name, low, high in options.dim} or None,
        target=options.target,
        precision=options.precision,
        device=options.device,
        keep_fp32=options.keep_fp32,
        remove_padding=options.remove_padding,
    )
    model.save(output, weights=not options.no_weights)
    size = _reports.bytes_text(os.path.getsize(output))
    print(f"wrote {output} for {model.target}: {size}, in {time.perf_counter() - start:.1f} s")


def _run(options: argparse.Namespace) -> None:
    model = _load(options)
    results = model.run(read_inputs(options.input, model.inputs))
    outputs = {name: to_numpy(result) for name, result in results.items()}
    if options.output:
        write_outputs(options.output, outputs, model.outputs)
    for name, array in outputs.items():
        print(f"{name}: {array.dtype} {list(array.shape)}")
        if not options.output:
            print(np.array2string(array, precision=4, threshold=40))


def _bench(options: argparse.Namespace) -> None:
    model = _load(options)
    if options.input and options.dim:
        raise InputError("the files of --input decide the dimensions; leave out --dim")
    if options.input:
        on_host = read_inputs(options.input, model.inputs)
    else:
        on_host = _made_up_inputs(model, {name: int(size) for name, size in options.dim})
    inputs = {name: model._engine.to_device(tensor) for name, tensor in on_host.items()}

    def seconds_each(calls: int, out: Any) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            model.run(inputs, out)
        model.synchronize()
        return (time.perf_counter() - start) / calls

    start = time.perf_counter()
    out = model.run(inputs)
    first = time.perf_counter() - start
    times = sorted(seconds_each(1, out) for _ in range(options.runs))
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in on_host.items())
    print(f"{options.model} on {model.device}: {shapes}")
    print(f"first call    {first * 1e3:.3f} ms")
    print(f"latency       {statistics.median(times) * 1e3:.3f} ms, the median of {options.runs}", end="")
    print(f" from {times[0] * 1e3:.3f} to {times[-1] * 1e3:.3f}")
    print(f"back to back  {seconds_each(options.runs, out) * 1e3:.3f} ms a call")


def _inspect(options: argparse.Namespace) -> None:
    model = Model(_core.load_without_device(path_text(options.model)))
    if options.source is not None:
        print(_reports.sources(model, options.source))
    else:
        print(model.graph_text if options.graph else _reports.overview(model))


def _doctor(options: argparse.Namespace) -> None:
    report, works = _reports.diagnose()
    print(report)
    if not works:
        raise DeviceError("a check failed; see above")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ingot", description="Compiles and runs neural networks.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"ingot {_core.version()}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(action: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(
            action.__name__[1:], help=summary, description=summary, allow_abbrev=False
        )
        added.set_defaults(action=action)
        return added

    def repeated(to: argparse.ArgumentParser, *flags: str, pattern: str, form: str, help: str) -> None:
        to.add_argument(
            *flags, type=_matching(pattern, form), action="append", default=[], metavar=form, help=help
        )

    compiling = command(_compile, "compile a model into one .ingot file")
    compiling.add_argument("source", help="a .onnx file, or a .pt2 file from torch.export.save")
    compiling.add_argument("-o", "--output", help="by default the source, with the suffix .ingot")
    compiling.add_argument("--target", help="cpu, sm_80 or sm_90; by default the best for this machine")
    compiling.add_argument(
        "--precision", help="fp16, bf16, fp32, tf32x3 or tf32; by default the model's own types"
    )
    compiling.add_argument(
        "--keep-fp32", action="append", default=[], metavar="LAYER", help="keeps a layer in fp32"
    )
    compiling.add_argument(
        "--remove-padding", action="store_true", help="runs an encoder on its real tokens only"
    )
    compiling.add_argument("--device", help="the GPU to tune on, as cuda:N")
    compiling.add_argument("--no-weights", action="store_true", help="leave the weights out of the file")
    repeated(
        compiling,
        "--dim",
        pattern=r"(\w+)=(\d{1,18}):(\d{1,18})",
        form="NAME=MIN:MAX",
        help="bounds a dimension",
    )

    running, timing = command(_run, "run a compiled model"), command(_bench, "time a compiled model")
    for each in (running, timing):
        each.add_argument("model", help="a .ingot file")
        each.add_argument("--device", help="cuda:N, cpu or emulator; by default one that fits the file")
        each.add_argument("--weights", help="a .safetensors file that replaces some or all weights")
        repeated(
            each,
            "-i",
            "--input",
            pattern=r"(?:([^=]+)=)?(.+)",
            form="[NAME=]FILE",
            help="gives inputs, from a .npy, .npz or .safetensors file",
        )
    running.add_argument(
        "-o", "--output", help="a .npy, .npz or .safetensors file; by default the outputs are printed"
    )
    timing.add_argument("--runs", type=_positive, default=20, help="how many calls to time (default: 20)")
    repeated(
        timing,
        "--dim",
        pattern=r"(\w+)=(\d+)",
        form="NAME=SIZE",
        help="sizes made-up inputs (default: largest)",
    )

    inspecting = command(_inspect, "show what a .ingot file holds; it needs no GPU")
    inspecting.add_argument("model", help="a .ingot file")
    views = inspecting.add_mutually_exclusive_group()
    views.add_argument(
        "--source", nargs="?", type=_positive, const=0, metavar="N", help="print launch N's source, or all"
    )
    views.add_argument("--graph", action="store_true", help="print the optimised graph")

    command(_doctor, "check the driver, the GPUs and the kernel compiler")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.action(options)
        sys.stdout.flush()
    except Error as error:
        print(f"ingot: {_with_flags(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `head`; without this Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
