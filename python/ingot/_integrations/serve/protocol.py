"""The bodies of the Open Inference Protocol (KServe v2), with the binary tensor extension."""

import dataclasses
import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from ..._runtime.model import Port

DATATYPES = {
    "bool": "BOOL",
    "uint8": "UINT8",
    "int8": "INT8",
    "int16": "INT16",
    "int32": "INT32",
    "int64": "INT64",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float32": "FP32",
    "float64": "FP64",
}

# Each would change what the answer means, so ignoring it would give a wrong one.
_UNSUPPORTED = ("classification", "shared_memory_region", "sequence_id")
_KINDS = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "true or false"}
_T = TypeVar("_T")
_shown = reprlib.repr  # a refusal must not echo megabytes


class Refusal(Exception):
    """An HTTP status other than 200, and its cause."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclasses.dataclass(frozen=True)
class Request:
    id: str | None
    inputs: list[Any]  # arrays, in the model's order
    outputs: dict[str, bool]  # those wanted, and whether as binary


def numpy_type(dtype: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def describe(port: Port) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else -1 for size in port.shape]
    return {"name": port.name, "datatype": DATATYPES[port.dtype], "shape": shape}


def configuration(
    inputs: Sequence[Port], outputs: Sequence[Port], batch: str, most_rows: int
) -> dict[str, Any]:
    """The tensors and batching of Triton's ModelConfig. `batch` is the dimension that requests join along."""
    # Triton's batch leads every tensor, and is left out of `dims`, which may not be empty.
    leads = all(len(port.shape) > 1 and port.shape[0] == batch for port in (*inputs, *outputs))

    def tensor(port: Port) -> dict[str, Any]:
        dims = describe(port)["shape"][leads:]
        return {"name": port.name, "data_type": f"TYPE_{DATATYPES[port.dtype]}", "dims": dims}

    return {
        "max_batch_size": most_rows if leads else 0,
        "input": [tensor(port) | {"format": "FORMAT_NONE", "optional": False} for port in inputs],
        "output": [tensor(port) for port in outputs],
    } | ({"dynamic_batching": {}} if leads else {})


def _field(owner: Any, where: str, key: str, kind: type[_T], default: _T | None = None) -> _T:
    if not isinstance(owner, dict):
        raise Refusal(f"{where} must be a JSON object, but is {_shown(owner)}")
    value = default if owner.get(key) is None else owner[key]
    if value is None:
        raise Refusal(f"{where} lacks '{key}', which is {_KINDS[kind]}")
    if type(value) is not kind:
        raise Refusal(f"{where}: '{key}' must be {_KINDS[kind]}, but is {_shown(value)}")
    return value


def _parameters(owner: Any, where: str) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(owner, where, "parameters", dict, {})
    for name in _UNSUPPORTED:
        if parameters.get(name):
            raise Refusal(f"{where}: this server does not support the parameter '{name}'; leave it out")
    return parameters


def _by_name(entries: list[Any], role: str, ports: Sequence[Port]) -> dict[str, Any]:
    names, found = [port.name for port in ports], {}
    for entry in entries:
        name = _field(entry, f"an {role}", "name", str)
        if name not in names:
            raise Refusal(f"the model has no {role} {_shown(name)}; its {role}s are {names}")
        if name in found:
            raise Refusal(f"{role} '{name}' is named twice")
        found[name] = entry
    return found


def _flattened(data: list[Any], shape: list[int], where: str) -> list[Any]:
    if not data or not isinstance(data[0], list):
        return data
    level = [data]
    for size in shape:
        if any(not isinstance(part, list) or len(part) != size for part in level):
            raise Refusal(f"{where}: 'data' is nested, but not in the shape {shape}")
        level = [element for part in level for element in part]
    return level


def _from_json(data: list[Any], shape: list[int], dtype: str, where: str) -> Any:
    values = _flattened(data, shape, where)
    if len(values) != math.prod(shape):
        raise Refusal(f"{where}: the shape {shape} has {math.prod(shape)} elements, but 'data' {len(values)}")
    # NumPy would read "1" as a number, and cut 1.5 down to an integer.
    allowed = {float, int} if "float" in dtype else {bool} if dtype == "bool" else {int}
    if not set(map(type, values)) <= allowed:
        wrong = next(value for value in values if type(value) not in allowed)
        raise Refusal(f"{where}: {_shown(wrong)} is not of the type {DATATYPES[dtype]}")
    try:
        exact = np.array(values, np.float64 if "float" in dtype else np.int64)
    except OverflowError:
        raise Refusal(f"{where}: {_shown(max(values, key=abs))} does not fit {DATATYPES[dtype]}") from None
    with np.errstate(over="ignore", invalid="ignore"):
        array = exact.astype(numpy_type(dtype))
        lost = np.isfinite(exact) & ~np.isfinite(array) if "float" in dtype else array != exact
    if lost.any():
        raise Refusal(f"{where}: {exact[lost][0]} does not fit {DATATYPES[dtype]}")
    return array


def _from_binary(data: memoryview, port: Port) -> Any:
    raw = np.frombuffer(data, np.uint8)
    if port.dtype == "bool" and raw.max(initial=0) > 1:
        raise Refusal(f"input '{port.name}': a BOOL is the byte 0 or 1, not {raw.max()}")
    return raw.copy().view(numpy_type(port.dtype))  # the copy is aligned


def _tensor(entry: Any, port: Port, binary: memoryview) -> tuple[Any, memoryview]:
    """An input, and the binary data after it."""
    where = f"input '{port.name}'"
    datatype, shape = _field(entry, where, "datatype", str), _field(entry, where, "shape", list)
    if datatype != DATATYPES[port.dtype]:
        raise Refusal(f"{where} is {_shown(datatype)}, but the model takes {DATATYPES[port.dtype]}")
    if len(shape) != len(port.shape):
        raise Refusal(f"{where} has the shape {_shown(shape)}, but the model takes {list(port.shape)}")
    # A size of 0 needs no data, so the body's length does not bound the others.
    if any(type(size) is not int or size < 0 for size in shape) or math.prod(filter(None, shape)) >= 2**56:
        raise Refusal(f"{where}: no tensor has the shape {_shown(shape)}")
    parameters = _parameters(entry, where)
    if "binary_data_size" not in parameters:
        return _from_json(_field(entry, where, "data", list), shape, port.dtype, where).reshape(shape), binary

    if entry.get("data") is not None:
        raise Refusal(f"{where} has both 'data' and 'binary_data_size'; give one")
    size, dtype = _field(parameters, where, "binary_data_size", int), numpy_type(port.dtype)
    if size != (needed := math.prod(shape) * dtype.itemsize):
        raise Refusal(
            f"{where}: {datatype} {shape} is {needed} bytes, but 'binary_data_size' is {_shown(size)}"
        )
    if size > len(binary):
        raise Refusal(f"{where} needs {size} bytes, but the body has only {len(binary)} left")
    return _from_binary(binary[:size], port).reshape(shape), binary[size:]


def _decode_raw(body: bytes, inputs: Sequence[Port], outputs: Sequence[Port]) -> Request:
    """Triton's raw binary request: the body is the one input's data, and its length gives the shape."""
    where = "a raw binary request (Inference-Header-Content-Length: 0)"
    if len(inputs) != 1:
        raise Refusal(f"{where} gives one input, but the model takes {[port.name for port in inputs]}")
    (port,) = inputs
    shape = describe(port)["shape"]
    if shape.count(-1) > 1 and shape[0] == -1:
        shape[0] = 1
    if shape.count(-1) > 1:
        raise Refusal(f"{where} cannot give the sizes of input '{port.name}', {list(port.shape)}; send JSON")
    step = abs(math.prod(shape)) * numpy_type(port.dtype).itemsize
    count = len(body) // step if step and -1 in shape else 1
    if len(body) != count * step:
        needed = f"a multiple of {step}" if -1 in shape else step
        raise Refusal(f"{where} has {len(body)} bytes, but input '{port.name}' needs {needed}")
    array = _from_binary(memoryview(body), port).reshape([count if size == -1 else size for size in shape])
    return Request(None, [array], {port.name: True for port in outputs})


def decode(body: bytes, json_length: int | None, inputs: Sequence[Port], outputs: Sequence[Port]) -> Request:
    """`json_length` is the header Inference-Header-Content-Length. The model checks the sizes' ranges."""
    if json_length == 0:
        return _decode_raw(body, inputs, outputs)
    if json_length is not None and json_length > len(body):
        raise Refusal(f"Inference-Header-Content-Length is {json_length}, but the body has {len(body)} bytes")
    end = len(body) if json_length is None else json_length
    try:
        message = json.loads(body[:end])
    except (ValueError, RecursionError) as error:
        hint = "; binary data needs the header Inference-Header-Content-Length" if json_length is None else ""
        raise Refusal(f"the request is not valid JSON ({error}){hint}") from None

    given = _by_name(_field(message, "the request", "inputs", list), "input", inputs)
    if missing := [port.name for port in inputs if port.name not in given]:
        raise Refusal(f"the request lacks the inputs {missing}")
    ports, arrays, binary = {port.name: port for port in inputs}, {}, memoryview(body)[end:]
    for name, entry in given.items():
        arrays[name], binary = _tensor(entry, ports[name], binary)
    if len(binary):
        raise Refusal(f"the body has {len(binary)} bytes that no input's 'binary_data_size' accounts for")

    as_binary = _field(_parameters(message, "the request"), "the request", "binary_data_output", bool, False)
    asked = _by_name(_field(message, "the request", "outputs", list, []), "output", outputs)
    wanted = {
        name: _field(
            _parameters(entry, f"output '{name}'"), f"output '{name}'", "binary_data", bool, as_binary
        )
        for name, entry in (asked or {port.name: {} for port in outputs}).items()
    }
    identifier = None if message.get("id") is None else _field(message, "the request", "id", str)
    return Request(identifier, [arrays[port.name] for port in inputs], wanted)


def encode(
    request: Request, outputs: Mapping[str, Any], fields: Mapping[str, Any]
) -> tuple[bytes, int | None]:
    """The response's body, and the length of its JSON if binary data follows."""
    entries, binary = [], []
    for name, as_binary in request.outputs.items():
        array = outputs[name]
        entry = {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        if as_binary:
            binary.append(array.tobytes())
            entry["parameters"] = {"binary_data_size": array.nbytes}
        else:
            entry["data"] = array.ravel().tolist()
        entries.append(entry)
    identifier = {} if request.id is None else {"id": request.id}
    text = json.dumps({**fields, **identifier, "outputs": entries}, separators=(",", ":")).encode()
    return b"".join([text, *binary]), len(text) if binary else None
