"""Ingot compiles neural networks ahead of time into fused GPU kernels, and runs them."""

from . import _core, custom, diffusers, layouts, packed, transformers
from ._compile import compile
from ._core.graph import Graph
from ._operators import attention
from ._runtime.errors import (
    CompileError,
    DeviceError,
    Error,
    FileError,
    InputError,
    InternalError,
    WeightError,
)
from ._runtime.model import Model, load
from ._runtime.tensors import Tensor

__version__: str = _core.version()

__all__ = [
    "CompileError",
    "DeviceError",
    "Error",
    "FileError",
    "Graph",
    "InputError",
    "InternalError",
    "Model",
    "Tensor",
    "WeightError",
    "attention",
    "compile",
    "custom",
    "diffusers",
    "layouts",
    "load",
    "packed",
    "transformers",
]
