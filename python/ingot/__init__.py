"""Ingot compiles neural networks ahead of time into fused GPU kernels, and runs them."""

from . import _core, custom, diffusers, layouts, packed
from ._attention import attention
from ._compile import compile, load
from ._errors import CompileError, DeviceError, Error, FileError, InputError, InternalError, WeightError
from ._graph import Graph
from ._model import Model
from ._tensors import Tensor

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
]
