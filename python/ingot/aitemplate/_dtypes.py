"""AITemplate's names for types."""

from typing import Any

from ._errors import Refused

_BYTES = {"bool": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "int64": 8}


def normalize_dtype(dtype: str) -> str:
    name = {"float": "float32", "int": "int32"}.get(dtype, dtype)
    if name not in _BYTES:
        raise Refused(f"the type {dtype!r} is unknown; give one of {', '.join(_BYTES)}")
    return name


def get_dtype_size(dtype: str) -> int:
    return _BYTES[normalize_dtype(dtype)]


def is_same_dtype(dtype1: str, dtype2: str) -> bool:
    return normalize_dtype(dtype1) == normalize_dtype(dtype2)


def torch_dtype_to_string(dtype: Any) -> str:
    return normalize_dtype(str(dtype).removeprefix("torch."))


def string_to_torch_dtype(string_dtype: str | None) -> Any:
    import torch

    return None if string_dtype is None else getattr(torch, normalize_dtype(string_dtype))
