"""Arguments that several commands share, and the models and inputs that they stand for."""

import argparse
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._runtime.build import target_names
from .._runtime.errors import InputError
from .._runtime.model import Model, begin_call, load, plan_of
from .._runtime.tensor_files import as_declared, read_inputs
from .outputs import shown

_USUAL_PROMPT = 128  # tokens


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive integer")
    return int(text)


def positive_number(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a positive number")


def add_repeated(parser: argparse.ArgumentParser, *flags: str, pattern: str, form: str, help: str) -> None:
    """Each use gives the groups of `pattern`."""

    def parse(text: str) -> tuple[str, ...]:
        if match := re.fullmatch(pattern, text):
            return match.groups()
        raise argparse.ArgumentTypeError(f"'{text}' should look like {form}")

    parser.add_argument(*flags, type=parse, action="append", default=[], metavar=form, help=help)


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def add_compiling(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help=f"cpu, {target_names()}; by default the best for this machine")
    parser.add_argument(
        "--precision", help="fp16, bf16, fp32, tf32x3, tf32, fp8 or int8; by default the model's own types"
    )
    parser.add_argument(
        "--keep-fp32", action="append", default=[], metavar="LAYER", help="keeps a layer in fp32"
    )
    parser.add_argument("--weight-precision", help="int8, fp8 or int4, for the weights of linear layers")
    parser.add_argument(
        "--keep-16bit", action="append", default=[], metavar="LAYER", help="keeps a layer out of 8 and 4 bits"
    )
    parser.add_argument(
        "--calibration",
        action="extend",
        nargs="+",
        metavar="FILE",
        help="for fp8 and int8: .npz, .npy or .safetensors files, each with the inputs of one run",
    )
    parser.add_argument(
        "--remove-padding", action="store_true", help="runs an encoder on its real tokens only"
    )


def add_running(parser: argparse.ArgumentParser, model: str = "a .ingot file") -> None:
    parser.add_argument("model", help=model)
    parser.add_argument("--device", help="cuda:N, hip:N, cpu or emulator; by default one that fits the model")
    parser.add_argument(
        "--weights",
        action="append",
        default=[],
        metavar="PATH",
        help="replaces weights, from a .safetensors file or a sharded checkpoint's folder or index",
    )
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="gives inputs, from a .npy, .npz or .safetensors file",
    )
    add_json(parser)


def add_entry(parser: argparse.ArgumentParser, usual: str = "decode, or else the first") -> None:
    parser.add_argument("--entry", metavar="NAME", help=f"one of the file's entry points (default: {usual})")


def add_timing(parser: argparse.ArgumentParser, runs: int) -> None:
    add_running(parser)
    add_entry(parser)
    parser.add_argument(
        "--prompt-tokens",
        type=positive_integer,
        metavar="N",
        help=f"the length of the made-up prompt that decode follows (default: {_USUAL_PROMPT})",
    )
    parser.add_argument(
        "--runs", type=positive_integer, default=runs, help=f"how many times to measure (default: {runs})"
    )
    add_repeated(
        parser,
        "--dim",
        pattern=r"(\w+)=(\d+)",
        form="NAME=SIZE",
        help="sizes made-up inputs (default: largest)",
    )


def load_model(options: argparse.Namespace) -> Model:
    model = load(options.model, options.device)
    if options.weights:
        model.set_weights(options.weights)
    return model


def entry_of(model: Model, name: str | None) -> Model:
    """By default the one in which the model spends its time."""
    return model.entry(name or ("decode" if model.generation else model.entries[0]))


def title_of(model: Model, path: str) -> str:
    return shown(f"{path}, entry {plan_of(model).entry}," if len(model.entries) > 1 else path)


def timed_call(
    model: Model, options: argparse.Namespace
) -> tuple[dict[str, Any], Callable[[], None], int | None]:
    """The inputs, a function that gives the state the values to start from, and the prompt's length."""
    sizes = {name: int(size) for name, size in options.dim}
    if not follows_prompt(model):
        if options.prompt_tokens:
            raise InputError(
                "--prompt-tokens is for the entry decode of a model that generates; leave it out"
            )
        return inputs_for(model, options, sizes), model.reset, None
    assert model.generation is not None
    room = model.generation.tokens - 1
    if (length := options.prompt_tokens or min(_USUAL_PROMPT, room // 2 + 1)) > room:
        raise InputError(f"--prompt-tokens is {length}, but the model has room for {room} and one more token")
    inputs = inputs_for(model, options, sizes)
    prefill, chunks = model.entry("prefill"), prompt_for(model, inputs, sizes, length)

    def rewind() -> None:
        model.reset()
        for chunk in chunks:
            prefill.run(chunk)

    return inputs, rewind, length


def follows_prompt(model: Model) -> bool:
    return model.generation is not None and plan_of(model).entry in ("decode", "reorder")


def prompt_for(
    model: Model, inputs: Mapping[str, Any], sizes: Mapping[str, int], length: int, usual: float = math.inf
) -> list[dict[str, Any]]:
    """The made-up inputs of each call of prefill, before one with `inputs`."""
    rows = [x.shape[0] for x in inputs.values() if x.shape and "batch" in model.dims]
    prefill = model.entry("prefill")
    chosen = _sizes_for(prefill, {**sizes, "batch": rows[0]} if rows else sizes, usual)
    most = prefill.dims["chunk"][1]
    return [
        _made_up(prefill, plan_of(prefill).input_shapes({**chosen, "chunk": min(most, length - done)}))
        for done in range(0, length, most)
    ]


def _sizes_for(model: Model, sizes: Mapping[str, int], usual: float = math.inf) -> dict[str, int]:
    for name, size in sizes.items():
        if name not in model.dims:
            raise InputError(f"the model has no dimension '{name}'; it has {list(model.dims)}")
        low, high = model.dims[name]
        if not low <= size <= high:
            raise InputError(f"{name} is {size}, but the model was compiled for {low} to {high}")
    defaults = {name: int(min(max(usual, low), high)) for name, (low, high) in model.dims.items()}
    return {**defaults, **sizes}


def inputs_for(
    model: Model, options: argparse.Namespace, sizes: Mapping[str, int], usual: float = math.inf
) -> dict[str, Any]:
    """Those of `--input`, or made-up ones. A dimension without a size comes as close to `usual` as it can."""
    if options.input and sizes:
        raise InputError("the files of --input decide the dimensions; leave out --dim")
    if options.input:
        return read_inputs(options.input, model.inputs)
    chosen = _sizes_for(model, sizes, usual)
    try:
        inputs = _made_up(model, plan_of(model).input_shapes(chosen))
        if not follows_prompt(model):  # which has no guards, and takes some sizes from its state
            begin_call(model, list(inputs.values()))  # checks the guards
    except (InputError, MemoryError) as error:
        cause = str(error).split(";")[0]
        raise InputError(
            f"cannot make up inputs at {chosen}: {cause}; choose sizes with --dim NAME=SIZE"
        ) from None
    return inputs


def _made_up(model: Model, shapes: list[list[int]]) -> dict[str, Any]:
    """Normal floats, masks that hide nothing, and zeros for other integers, since 0 indexes any table.

    A decoder gets random tokens. One token that repeats can magnify rounding as no text does.
    """
    random = np.random.default_rng(0)
    inputs = {}
    for port, shape in zip(model.inputs, shapes, strict=True):
        if "float" in port.dtype:
            values = np.asarray(random.standard_normal(shape), port.dtype.replace("bfloat16", "float32"))
        elif model.generation and port.name == "input_ids" and plan_of(model).entry != "encode":
            values = random.integers(int(model.outputs[0].shape[1]), size=shape)
        else:
            values = np.full(shape, port.dtype == "bool" or "mask" in port.name, port.dtype)
        inputs[port.name] = as_declared(values, port)
    return inputs


def shapes_of(tensors: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}
