"""Checks paths, writes files whole, and says what to do with a file of the wrong kind."""

import os
import zipfile
from pathlib import Path

from .. import _core
from .errors import FileError

_EXPORT = "save the model with torch.export.save(torch.export.export(module, args), 'model.pt2')"


def path_text(path: object) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise FileError(f"expected a path, but got a {type(path).__name__}")
    text = os.fsdecode(path)
    if "\0" in text or text.encode(errors="ignore").decode() != text:
        raise FileError(f"cannot use the path {text!r}: it must be UTF-8, without a null")
    return text


def suffix_of(path: str | os.PathLike[str]) -> str:
    return os.path.splitext(path)[1].lower()


def write_file(path: str | os.PathLike[str], contents: bytes) -> None:
    """As `Model.save` does, except that a device or a pipe, such as /dev/stdout, is written in place."""
    if os.path.isfile(path) or not os.path.exists(path):
        _core.replace_file(path_text(path), contents)
        return
    try:
        Path(path).write_bytes(contents)
    except OSError as error:
        raise FileError(f"cannot write '{path}': {error.strerror}") from error


def check_source(path: str) -> None:
    """PyTorch's loader would log a traceback for any other file, and then blame its version."""
    suffix = suffix_of(path)
    if suffix == ".onnx" or not os.path.isfile(path):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            names = {os.path.basename(name) for name in archive.namelist()}
    except zipfile.BadZipFile:
        names = set()
    except OSError as error:
        raise FileError(f"cannot read '{path}': {error.strerror}") from error
    if names & {"archive_format", "serialized_exported_program.json"}:
        return
    if suffix == ".ingot":
        reason = "it is compiled already; run it, or compile the .onnx or .pt2 file that it came from"
    elif "constants.pkl" in names:
        reason = f"it is TorchScript, which Ingot does not read; {_EXPORT}, or export it to ONNX"
    elif "data.pkl" in names or suffix in (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".gguf"):
        reason = f"it is a checkpoint, which has weights but no graph; load it into its module, and {_EXPORT}"
    else:
        reason = f"it is not a program from torch.export.save, nor named *.onnx; copy it again, or {_EXPORT}"
    raise FileError(f"cannot compile '{path}': {reason}")
