"""The command line. A command is a module with `add_arguments(parser)` and `run(options)`."""

import argparse
import os
import re
import sys
from collections.abc import Sequence

from .. import _core
from .._integrations.serve import command as serve
from .._runtime.errors import Error
from . import bench, compile, doctor, generate, inspect, profile, run, verify
from .outputs import shown_lines

_COMMANDS = {
    "compile": (compile, "compile a model into one .ingot file"),
    "run": (run, "run a compiled model"),
    "generate": (generate, "answer a prompt with a compiled language model"),
    "bench": (bench, "time a compiled model"),
    "verify": (
        verify,
        "compare a model with its fp32 reference, and find the layer that overflows or drifts",
    ),
    "inspect": (inspect, "show what a .ingot file holds; it needs no GPU"),
    "profile": (profile, "time each kernel of a compiled model"),
    "serve": (serve, "serve a compiled model over HTTP, through Ray Serve"),
    "doctor": (doctor, "check the driver, the GPUs and the kernel compiler"),
}

# The library's messages name Python's arguments. These patterns give the flags instead.
_AS_FLAGS = {
    r"(?:dims=\{|(?<=\)),( ))'(\w+)': \((\d+), (\d+)\)\}?": r"\1--dim \2=\3:\4",
    r"\bdims\['(\w+)'\]": r"--dim \1",
    r"give \(min, max\)": "give MIN:MAX",
    r"\bdims (names|can only)": r"--dim \1",
    r"axes in dynamic_shapes": "axes in torch.export's dynamic_shapes",
    r"pass (it|them|the path) to set_weights": r"pass \1 with --weights",
    r"\bkeep_fp32 (names|exempts)": r"--keep-fp32 \1",
    r"\bkeep_16bit (names|exempts)": r"--keep-16bit \1",
    r"\bweight_precision\b": "--weight-precision",
    r"\bdrop_wide_weights\b": "--drop-wide-weights",
    r"as `calibration`": "with --calibration",
    r"\bremove_padding (found|leaves)": r"--remove-padding \1",
    r"give precision 'fp16' or 'bf16'": "give --precision fp16 or bf16",
}


def _with_flags(message: str) -> str:
    for pattern, replacement in _AS_FLAGS.items():
        message = re.sub(pattern, replacement, message)
    return message


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ingot", description="Compiles and runs neural networks.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"ingot {_core.version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(action=module.run)
        module.add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status: int | None = options.action(options)
        sys.stdout.flush()
    except Error as error:
        print(f"ingot: {shown_lines(_with_flags(str(error)))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `head`; without this Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status or 0
