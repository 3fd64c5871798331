"""Reads and writes the command line's tensors: .npy, .npz and .safetensors."""

import io
import os
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy

from .. import _core
from .errors import FileError, InputError
from .files import suffix_of, write_file
from .model import Port
from .tensors import Tensor

# safetensors raises TypeError or AttributeError for a type that NumPy lacks.
_DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    TypeError,
    AttributeError,
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
)


def as_declared(array: Any, port: Port | None) -> Any:
    """NumPy has no bfloat16, so such an input takes any float type."""
    if array.dtype == np.dtype("V2"):  # how np.save writes bfloat16
        return array.view(ml_dtypes.bfloat16)
    if port and port.dtype == "bfloat16" and array.dtype.kind == "f":
        return Tensor(_core.convert_floats(array, port.dtype), port.dtype, array.shape)
    return array


def to_numpy(tensor: Any) -> Any:
    is_bfloat16 = isinstance(tensor, Tensor) and tensor.dtype == "bfloat16"
    return np.from_dlpack(_core.convert_floats(tensor, "float32") if is_bfloat16 else tensor)


def _read(path: str) -> Any:
    """An array, or arrays by name."""
    if suffix_of(path) == ".safetensors":
        return safetensors.numpy.load_file(path)
    with open(path, "rb") as file:
        return (
            dict(np.lib.npyio.NpzFile(file)) if suffix_of(path) == ".npz" else np.lib.format.read_array(file)
        )


def _named(name: str | None, path: str, ports: Sequence[Port]) -> dict[str, Any]:
    try:
        found = _read(path)
    except _DAMAGE as error:
        what = f"input '{name}'" if name else "inputs"
        raise FileError(
            f"cannot read {what} from '{path}', as .npy, .npz or .safetensors: {error}"
        ) from error
    if not isinstance(found, dict):
        if name is None and len(ports) != 1:
            names = [port.name for port in ports]
            raise InputError(
                f"'{path}' is one tensor, but the model's inputs are {names}; pass --input NAME={path}"
            )
        return {name or ports[0].name: found}
    if name is not None and name not in found:
        raise InputError(f"'{path}' has no tensor '{name}'; it has {list(found)}")
    return found if name is None else {name: found[name]}


def split_input(text: str, names: Collection[str]) -> tuple[str | None, str]:
    """NAME=FILE, or FILE. Both a name and a path may hold "=", so the model and the disk decide."""
    is_file = os.path.exists(text)
    for name in sorted(names, key=len, reverse=True):
        path = text.removeprefix(f"{name}=")
        if path != text and (os.path.exists(path) or not is_file):
            return name, path
    name, _, path = text.partition("=")
    is_named = name and path and not is_file and (os.path.exists(path) or "/" not in name)
    return (name, path) if is_named else (None, text)


def read_inputs(texts: Sequence[str], ports: Sequence[Port]) -> dict[str, Any]:
    """A later file replaces the tensors of an earlier one."""
    by_name = {port.name: port for port in ports}
    return {
        name: as_declared(np.asarray(array), by_name.get(name))
        for text in texts
        for name, array in _named(*split_input(text, by_name), ports).items()
    }


def write_outputs(path: str, outputs: Mapping[str, Any], ports: Sequence[Port]) -> None:
    """Takes the results of `to_numpy`. Any other suffix than .npy and .safetensors gives a .npz file."""
    contents = io.BytesIO()
    if suffix_of(path) == ".safetensors":
        declared = {port.name: np.asarray(outputs[port.name], port.dtype, order="C") for port in ports}
        try:
            contents = io.BytesIO(safetensors.numpy.save(declared))
        except safetensors.SafetensorError as error:
            raise FileError(f"cannot write '{path}': {error}") from error
    elif suffix_of(path) != ".npy":
        with zipfile.ZipFile(contents, "w") as archive:  # np.savez reserves some names for its own options
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, array)
    elif len(outputs) == 1:
        np.save(contents, outputs[ports[0].name])
    else:
        raise FileError(
            f"'{path}' would hold one tensor, but the model's outputs are {list(outputs)}; "
            "name a .npz or .safetensors file"
        )
    write_file(path, contents.getvalue())
