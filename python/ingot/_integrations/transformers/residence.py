"""Keeps a model's weights on the host, while the model goes on telling the device that it was put on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._runtime.errors import CompileError
from . import patches


def move(module: nn.Module, device: torch.device) -> None:
    """Past any replaced `_apply`. Tensors that share their memory still do afterwards."""
    moved: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}

    def once(x: torch.Tensor) -> torch.Tensor:
        if x.device == device:
            return x
        place = x.device, x.data_ptr(), x.dtype, x.shape, x.stride()
        if place not in moved:
            moved[place] = x.detach(), x.to(device)  # the first keeps the address from being used again
        return moved[place][1]

    # Outside inference mode the new tensors can be written, as by load_state_dict.
    with torch.inference_mode(False):
        for layer in module.modules():
            if any(x.device != device for x in (*layer.parameters(False), *layer.buffers(False))):
                nn.Module._apply(layer, once, recurse=False)  # type: ignore[no-untyped-call]
    if any(device.type == "cuda" for device, *_ in moved):
        moved.clear()
        torch.cuda.empty_cache()  # PyTorch would keep the memory that the weights have left


class Residence:
    """Pipelines put their inputs on `module.device`, and expect the results there."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self._module, self.device = module, device

    def settle(self) -> None:
        move(self._module, torch.device("cpu"))
        if self._module.device != self.device:
            device = self.device  # a class may outlive the model, so it must not refer to it
            patches.replace_class(self._module, device=property(lambda _: device))

    def apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Stands in for `_apply`, through which `to`, `cuda` and `half` go."""
        dtype = self._module.dtype
        asked = function(torch.empty(0, dtype=dtype, device=self.device))
        if asked.dtype != dtype:
            raise CompileError(
                f"an accelerated model cannot change from {dtype} to {asked.dtype}; convert it before "
                "accelerate, or call accelerate again with precision='fp16', 'bf16' or 'fp32'"
            )
        if asked.device != self.device:
            self.device = asked.device
            self.settle()
        return self._module
