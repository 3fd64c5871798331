"""`ingot run`."""

import argparse
from typing import Any

import numpy as np

from .._runtime.errors import InputError
from .._runtime.tensor_files import read_inputs, to_numpy, write_outputs
from .arguments import add_running, load_model
from .outputs import PROGRAMS, check_output, files_read, print_json, shown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_running(parser)
    parser.add_argument(
        "-o", "--output", help="a .npy, .npz or .safetensors file; by default the outputs are printed"
    )


def run(options: argparse.Namespace) -> None:
    model = load_model(options)
    if model.generation and not options.input:
        raise InputError(
            f"'{options.model}' is a model that generates; use `ingot generate`, or run its entry "
            f"{model.entries[0]} once, with {[port.name for port in model.inputs]} from --input"
        )
    if options.output:
        check_output(options.output, "-o", files_read(options, model), PROGRAMS)
    results = model.run(read_inputs(options.input, model.inputs))
    outputs = {name: to_numpy(result) for name, result in results.items()}
    if options.output:
        write_outputs(options.output, outputs, model.outputs)
    if options.json:
        described: list[dict[str, Any]] = []
        for port in model.outputs:
            array = outputs[port.name]
            described.append({"name": port.name, "dtype": port.dtype, "shape": array.shape})
            if not options.output:
                described[-1]["values"] = array.tolist()
        print_json({"device": model.device, "file": options.output, "outputs": described})
        return
    for name, array in outputs.items():
        print(f"{shown(name)}: {array.dtype} {list(array.shape)}")
        if not options.output:
            print(np.array2string(array, precision=4, threshold=40))
