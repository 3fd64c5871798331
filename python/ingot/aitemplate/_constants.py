"""What a model knows of its constants. The file keeps it, for whoever reopens that."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from .. import _tensors
from ._errors import BadConstant

METADATA = "aitemplate.constants"


@dataclasses.dataclass
class Constant:
    name: str
    shape: list[int]
    is_bound: bool  # it had a value when the model was compiled
    is_read: bool  # and so is one of Ingot's weights
    is_folded: bool  # an operator reads it along with constants only
    assumed: list[int] | None  # the only value for which the model is right

    def checked(self, tensor: Any) -> Any:
        """A copy on the host. As in AITemplate, any shape with the right number of elements will do."""
        if _tensors.is_torch(tensor):
            copy = tensor.detach().to("cpu", copy=True)
        elif isinstance(tensor, np.ndarray):
            copy = tensor.copy()
        else:
            raise BadConstant(f"constant '{self.name}' got a {type(tensor).__name__}; give a tensor")
        if math.prod(copy.shape) != math.prod(self.shape):
            raise BadConstant(f"constant '{self.name}' is {self.shape}, but got {list(copy.shape)}")
        if self.assumed is not None and copy.flatten().tolist() != self.assumed:
            raise BadConstant(
                f"constant '{self.name}' is {copy.tolist()}, but MultiheadAttention takes sequences of equal "
                f"length, {self.assumed}; use nn.FlashAttention for others"
            )
        return copy.reshape(self.shape)
