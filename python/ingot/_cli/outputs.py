"""What commands write: text for terminals, JSON for programs, and never over a model or an input."""

import argparse
import json
import math
import os
import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import Any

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


def shown(text: str) -> str:
    """With escapes for what would end the line or command a terminal, since a name may hold anything."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shown_lines(text: str) -> str:
    return "\n".join(map(shown, text.split("\n")))


def shell_word(word: str) -> str:
    """One argument for bash or zsh, in printable characters."""
    if word.isprintable():
        return shlex.quote(word)
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in "'\\" else f"\\x{b:02x}" for b in word.encode())
    return f"$'{''.join(plain)}'"


def bytes_text(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"


def prompt_text(tokens: int | None) -> str:
    return "" if tokens is None else f", after a prompt of {tokens} tokens"


def shapes_text(shapes: dict[str, list[int]]) -> str:
    return shown(", ".join(f"{name} {shape}" for name, shape in shapes.items()))


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """`right` has the columns that align to the right."""
    cells = [[shown(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            (cell.rjust if i in right else cell.ljust)(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(report: Any) -> None:
    """JSON has no infinity or NaN, so those become null."""
    print(json.dumps(_finite(report), indent=2))
