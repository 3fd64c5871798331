"""What a model knows of its constants. The file keeps it, for whoever reopens that."""

import dataclasses
import math
from typing import Any

import numpy as np

from .._runtime.errors import InputError
from .._runtime.tensors import check_readable, is_torch, type_name
from ._dtypes import string_to_torch_dtype
from ._errors import BadConstant

METADATA = "aitemplate.constants"


@dataclasses.dataclass
class Constant:
    name: str
    dtype: str
    shape: list[int]
    is_bound: bool  # it had a value when the model was compiled
    is_read: bool  # and so is one of Ingot's weights
    is_folded: bool  # an operator reads it along with constants only
    assumed: list[int] | None  # the only value for which the model is right

    def checked(self, tensor: Any) -> Any:
        """A copy on the host. As in AITemplate, any shape with the right number of elements will do."""
        given = type_name(getattr(tensor, "dtype", type(tensor).__name__))
        is_tensor = is_torch(tensor) or isinstance(tensor, np.ndarray)
        if not is_tensor or (given != self.dtype and not ("float" in given and "float" in self.dtype)):
            raise BadConstant(f"constant '{self.name}' takes a tensor of {self.dtype}, but got {given}")
        if is_torch(tensor):
            try:
                check_readable(tensor, f"constant '{self.name}'")
            except InputError as error:
                raise BadConstant(str(error)) from None
            copy = tensor.detach().to("cpu", string_to_torch_dtype(self.dtype), copy=True)
        elif self.dtype == "bfloat16":
            raise BadConstant(f"constant '{self.name}' is bfloat16, which NumPy lacks; give a PyTorch tensor")
        else:
            copy = tensor.astype(self.dtype)
        if math.prod(copy.shape) != math.prod(self.shape):
            raise BadConstant(f"constant '{self.name}' is {self.shape}, but got {list(copy.shape)}")
        if self.assumed is not None and copy.flatten().tolist() != self.assumed:
            raise BadConstant(
                f"constant '{self.name}' is {copy.tolist()}, but MultiheadAttention takes sequences of equal "
                f"length, {self.assumed}; use nn.FlashAttention for others"
            )
        return copy.reshape(self.shape)
