"""Keeps a command from writing over a model, or over anything that it reads."""

from __future__ import annotations

import argparse
import os
from collections.abc import Collection, Iterable

from .. import _core
from .._runtime.errors import FileError
from .._runtime.files import path_text, suffix_of
from .._runtime.model import Model
from .._runtime.tensor_files import split_input

SOURCES = (".onnx", ".pt2")
PROGRAMS = (*SOURCES, ".ingot")
MODELS = (*PROGRAMS, ".safetensors")


def files_read(options: argparse.Namespace, model: Model) -> list[str]:
    """By a command that runs a model."""
    names = [port.name for port in model.inputs]
    weights = [file for path in options.weights for file in _core.checkpoint_files(path_text(path))]
    return [options.model, *weights, *(split_input(text, names)[1] for text in options.input)]


def check_output(
    path: str, flag: str, read: Iterable[str | os.PathLike[str]], protected: Collection[str]
) -> None:
    """`protected` has the suffixes of models that this kind of output should never replace."""
    if not os.path.isfile(path):
        return
    if {suffix_of(path), suffix_of(os.path.realpath(path))} & set(protected):
        raise FileError(f"the output would replace the model '{path}'; give {flag} another file")
    for each in read:
        if os.path.exists(each) and os.path.samefile(path, each):
            raise FileError(
                f"'{path}' would replace '{each}', which this command reads; give {flag} another file"
            )
