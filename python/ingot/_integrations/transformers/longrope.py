"""LongRoPE writes one of two sets of frequencies to a buffer in each call. A copy to trace does without."""

from collections.abc import Iterator
from typing import Any

from ..._runtime.errors import CompileError


def _users(twin: Any) -> Iterator[tuple[Any, str | None, str]]:
    """Each rotary layer that has it, the type of the layers that this is for, and the buffers' prefix."""
    for layer in twin.modules():
        kinds: Any = getattr(layer, "rope_type", None)
        for key, kind in (kinds if isinstance(kinds, dict) else {None: kinds}).items():
            if kind == "longrope":
                yield layer, key, f"{key}_" if key else ""


def fix_frequencies(twin: Any, longest: int) -> None:
    """For steps. Up to the switch they are the first set, and after it the cached keys would be stale."""
    for layer, key, prefix in _users(twin):
        parameters = layer.config.rope_parameters
        switch = (parameters[key] if key else parameters)["original_max_position_embeddings"]
        if longest > switch:
            raise CompileError(
                f"{type(twin).__name__} changes its rotary frequencies (LongRoPE) after {switch} tokens, "
                f"which a compiled cache cannot follow; compile it with tokens={switch} or fewer"
            )
        layer._buffers[f"{prefix}inv_freq"] = getattr(layer, f"{prefix}original_inv_freq").clone()
        layer.rope_type = {**layer.rope_type, key: "default"} if key else "default"


def _writing_to_a_copy(kind: Any, name: str) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = self._buffers[name]
        self._buffers[name] = own.clone()
        try:
            return kind.forward(self, *args, **kwargs)
        finally:
            self._buffers[name] = own

    return type(kind.__name__, (kind,), {"forward": forward})


def forget_frequencies(twin: Any) -> None:
    """For a forward without a cache. No call reads what an earlier one wrote, so it need not be state."""
    for layer, _, prefix in _users(twin):
        layer.__class__ = _writing_to_a_copy(type(layer), f"{prefix}inv_freq")
