"""A call of a part, taken apart into its *kind*, which one model can serve, and its sizes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from torch.utils import _pytree as pytree

from ..._runtime.errors import CompileError
from ..modules.calls import Arguments, named

_CONSTANTS = (type(None), bool, str, torch.dtype)


def is_size(leaf: Any) -> bool:
    """Such as the height that a transformer is told beside its packed latents."""
    return type(leaf) is int and leaf > 0


def _kind(name: str, leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.dim()
    if is_size(leaf) or type(leaf) is float:
        return type(leaf)
    if not isinstance(leaf, (*_CONSTANTS, int)):
        raise CompileError(f"no trace can take the {type(leaf).__name__} in its argument '{name}'")
    return repr(leaf)


def _plain(leaf: Any) -> Any:
    return leaf.item() if isinstance(leaf, np.generic) else leaf


def in_own_type(args: tuple[Any, ...], kwargs: Arguments, dtype: torch.dtype, kind: str) -> Any:
    """Autocast on this `kind` of device mixes types. Timesteps, scales and rotary tables keep theirs."""
    if not torch.is_autocast_enabled(kind):
        return args, kwargs

    def is_activation(x: Any) -> bool:
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return is_float and x.dim() > (1 if x.dtype == torch.get_autocast_dtype(kind) else 2)

    def converted(x: Any) -> Any:
        return x.to(dtype) if is_activation(x) else x

    # A container is replaced only if it must be, since `forward` may write to it.
    def each(value: Any) -> Any:
        differs = pytree.tree_any(lambda x: is_activation(x) and x.dtype != dtype, value)
        return pytree.tree_map(converted, value) if differs else value

    return tuple(map(each, args)), {name: each(value) for name, value in kwargs.items()}


class Call:
    def __init__(
        self,
        module: nn.Module,
        signature: inspect.Signature,
        dtype: torch.dtype,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> None:
        """`dtype` is the type that the module computes in."""
        given = named(signature, args, kwargs)
        self.dtype, self.scale = dtype, 1.0  # of LoRA, which is merged into the weights
        self.arguments: Arguments = {}
        for name in dict.fromkeys([*(name for name in signature.parameters if name in given), *given]):
            value = given[name]
            if name.endswith("attention_kwargs") and isinstance(value, dict):
                self.scale = float(value.get("scale", self.scale))
                value = {key: x for key, x in value.items() if key != "scale"} or None
            elif name == "timestep" and isinstance(value, (int, torch.Tensor)) and not np.ndim(value):
                value = torch.as_tensor(value, dtype=torch.float32)  # schedulers give integers or floats
            self.arguments |= {} if value is None else {name: value}
        if isinstance(module, transformers.PreTrainedModel) and "past_key_values" not in given:
            # A language model that only encodes the prompt.
            caches = getattr(module.config.get_text_config(), "use_cache", False)
            self.arguments |= {"use_cache": given.get("use_cache", False)} if caches else {}

        self.leaves: list[Any] = []
        # Residuals and frame caches come in lists. They stay channels-last from one model to the next.
        self.channels_last: set[int] = set()
        kind: list[Any] = [dtype]
        for name, value in self.arguments.items():
            leaves, structure = pytree.tree_flatten(value)
            kind += [name, "" if structure.is_leaf() else str(structure)]
            for leaf in map(_plain, leaves):
                if leaf is not value and isinstance(leaf, torch.Tensor) and leaf.dim() > 3:
                    self.channels_last.add(len(self.leaves))
                self.leaves.append(leaf)
                kind.append(_kind(name, leaf))
        self.kind = tuple(kind)
        self.floats = tuple(x for x in self.leaves if type(x) is float)
        # The integers come first, since the lengths of tensors follow from them.
        self.sizes: tuple[int, ...] = (
            *filter(is_size, self.leaves),
            *(size for x in self.leaves if isinstance(x, torch.Tensor) for size in x.shape),
        )

    def mapped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Call:
        """A copy with other tensors of the same types and shapes."""
        twin = copy.copy(self)
        twin.leaves = [function(x) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        twin.arguments = pytree.tree_unflatten(twin.leaves, pytree.tree_structure(self.arguments))
        return twin

    def write_back(self, written: Arguments) -> None:
        """Gives the caller's lists and dicts what `forward` left in them, as a video VAE does its caches."""
        for name, value in written.items():
            _written(self.arguments[name], value)


def _written(old: Any, new: Any) -> Any:
    if type(old) is type(new) is list:
        old[:] = [*map(_written, old, new), *new[len(old) :]]
    elif type(old) is type(new) is dict:
        items = {key: _written(old.get(key), item) for key, item in new.items()}
        old.clear()
        old.update(items)
    else:
        return new
    return old
