"""A model's forward as a pure function of its cache, for tracing. No architecture is written here.

The cache is transformers' static one: new keys are copied to their positions, and attention covers all of it
under a mask. The compiler's passes recover the live length and the grouping of heads from that.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

State = dict[str, torch.Tensor]


def cache_name(kind: Any) -> str:
    """Of the argument and the result, which transformers has renamed."""
    return "cache" if "cache" in inspect.signature(kind.forward).parameters else "past_key_values"


def _as_type(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Even a conversion that does nothing takes time to trace."""
    return x if x.dtype == dtype else x.to(dtype)


class _Layer(cache_utils.StaticLayer):  # type: ignore[misc]
    """All layers share one length. A window is left to the mask, so every layer is as long as the others."""

    def __init__(self, state: State, written: State, name: str, dtype: torch.dtype) -> None:
        self._names, self._state, self._written = (f"{name}.keys", f"{name}.values"), state, written
        self.keys, self.values = (_as_type(state[each], dtype) for each in self._names)
        self.batch_size, self.max_cache_len = self.keys.shape[0], self._length()
        self.cumulative_length, self.is_initialized = state["length"], True
        self.dtype, self.device = dtype, self.keys.device

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        for name, new in zip(self._names, (keys, values), strict=True):
            self._written[name] = self._stored(self._state[name], _as_type(new, self._state[name].dtype))
        self.keys, self.values = (_as_type(self._written[name], self.dtype) for name in self._names)
        return self._whole(self.keys), self._whole(self.values)

    def _length(self) -> Any:
        return self._state["is_padding"].shape[1]

    def _whole(self, x: torch.Tensor) -> torch.Tensor:
        """A run in PyTorch stores only the first positions, so that one layer at a time takes the memory."""
        lacking = self.max_cache_len - x.shape[2]
        return torch.nn.functional.pad(x, (0, 0, 0, lacking)) if lacking else x

    def _stored(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        return old.index_copy(2, torch.arange(new.shape[2], device=new.device) + self.cumulative_length, new)


class _CrossLayer(_Layer):
    def _length(self) -> Any:
        return self.keys.shape[2]

    def _whole(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def _stored(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        return new


def _cache_of(state: State, written: State, dtype: torch.dtype, fills_cross: bool) -> Any:
    def layers(kind: type[_Layer], prefix: str) -> Any:
        names = [x.removesuffix(".keys") for x in state if x.startswith(prefix) and x.endswith(".keys")]
        return cache_utils.Cache(layers=[kind(state, written, name, dtype) for name in names])

    own, cross = layers(_Layer, "cache."), layers(_CrossLayer, "cross.")
    if not cross.layers:
        return own
    both = cache_utils.EncoderDecoderCache(own, cache_utils.Cache(layers=[]))
    both.cross_attention_cache = cross
    both.is_updated = dict.fromkeys(range(len(cross.layers)), not fills_cross)
    return both


def positions_name(module: Any) -> str | None:
    """The argument in which `generate` passes positions that skip the padding, if it does."""
    name = "decoder_position_ids" if module.config.is_encoder_decoder else "position_ids"
    if name not in inspect.signature(type(module).forward).parameters:
        return None
    if not module.config.is_encoder_decoder:
        return name
    # An encoder-decoder gets them only where its own class derives them from the mask.
    ids = torch.ones(1, 2, dtype=torch.long, device="cpu")
    prepared = module.prepare_inputs_for_generation(ids, decoder_attention_mask=ids)
    return None if prepared.get(name) is None else name


def decoder_arguments(module: Any, ids: Any, mask: Any, positions: Any, name: str | None) -> dict[str, Any]:
    """Those that `generate` would pass. `name` is the model's `positions_name`."""
    counted = {name: positions} if name else {}
    if module.config.is_encoder_decoder:
        return {"decoder_input_ids": ids, "decoder_attention_mask": mask} | counted
    keeps = "logits_to_keep" in inspect.signature(type(module).forward).parameters
    return {"input_ids": ids, "attention_mask": mask} | counted | ({"logits_to_keep": 1} if keeps else {})


def step(
    module: Any, state: State, ids: torch.Tensor, given: Mapping[str, Any], positions_as: str | None
) -> tuple[torch.Tensor, State]:
    """The logits after the last of `ids`, and the state that changes.

    To prefill, `given` has their `attention_mask`, and for an encoder-decoder `encoded` and perhaps
    `encoded_mask`.
    """
    length, steps = state["length"], torch.arange(ids.shape[1], device=ids.device)
    written = {"length": length + ids.shape[1]} | {k: x for k, x in given.items() if k in state}
    positions = (length - state["padding"])[:, None] + steps
    if "attention_mask" in given:
        is_padding = given["attention_mask"] == 0
        skipped = is_padding.long().cumsum(1)
        positions = (positions - skipped).masked_fill(is_padding, 0)
        written["padding"] = state["padding"] + skipped[:, -1]
        written["is_padding"] = state["is_padding"].index_copy(1, steps + length, is_padding)
    now = state | written
    arguments = decoder_arguments(module, ids, (~now["is_padding"]).long(), positions, positions_as)
    if module.config.is_encoder_decoder:
        arguments["encoder_outputs"] = BaseModelOutput(last_hidden_state=now["encoded"])
        arguments |= {"attention_mask": now["encoded_mask"]} if "encoded_mask" in state else {}
    arguments[cache_name(type(module))] = _cache_of(state, written, module.dtype, "encoded" in given)
    logits = type(module).forward(module, **arguments, use_cache=True, return_dict=True).logits
    return logits[:, -1].float(), written


class Traceable(torch.nn.Module):
    """A function of a model, whose layers and weights have the names that they have in the model."""

    def __init__(self, module: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[registry] = vars(module)[registry]
        self.training, self._function = False, function

    def forward(self, tensors: list[torch.Tensor]) -> Any:
        return self._function(tensors)
