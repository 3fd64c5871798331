"""Runs the steps in PyTorch as they are traced, which shows without a device whether they suit the model."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .cache import State, step

_HALVES = (torch.float16, torch.bfloat16)
_MOST_KEYS = 8192  # of a layer's cache, which bounds the time and the memory
_LOOK_UPS = ("__get__", "__getitem__", "embedding")  # they read little of a tensor, or nothing


def _widened(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return x.float() if x.dtype in _HALVES else x
    return torch.float32 if isinstance(x, torch.dtype) and x in _HALVES else x


class InFloats(TorchFunctionMode):
    """Computes in fp32 whatever the model's type, with a wider copy of only one weight at a time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _LOOK_UPS:
            result = func(*args, **kwargs or {})
            return _widened(result) if isinstance(result, torch.Tensor) else result
        args, kwargs = pytree.tree_map(_widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def rehearse(
    module: Any, example: State, ids: torch.Tensor, given: State, positions_as: str | None
) -> list[torch.Tensor]:
    """The logits after all but the last of `ids`, and after the last. `example` has the state's shapes."""

    def first_value(name: str, x: torch.Tensor) -> torch.Tensor:
        shape = list(x.shape)
        if name.startswith("cache."):  # a layer pads it while it attends
            shape[2] = ids.shape[1]
        elif name == "is_padding":
            shape[1] = min(shape[1], _MOST_KEYS)
        return torch.zeros(shape, dtype=x.dtype, device=ids.device)

    state = {name: first_value(name, x) for name, x in example.items()}
    state |= {name: x for name, x in given.items() if name != "attention_mask"}
    after_prompt, written = step(module, state, ids[:, :-1], given, positions_as)
    after_token, _ = step(module, state | written, ids[:, -1:], {}, positions_as)
    return [after_prompt.cpu(), after_token.cpu()]
