"""The ranges of a model's dimensions: those that the user gives, and defaults from the configuration."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from ..._runtime.errors import CompileError, InputError

Range = tuple[int, int]

BATCHES = ("batch", "images")
_USUAL_BATCH = 8
_USUAL_TOKENS, _TOKENS_WITHOUT_LIMIT = 2048, 512
_SAMPLES = (1600, 480_000)  # 0.1 to 30 seconds at 16 kHz


def _parsed(name: str, value: Any) -> Range:
    match (1, value) if isinstance(value, int) else value:
        case (int(low), int(high)) if 0 < low <= high:
            return low, high
    raise CompileError(f"{name} is {value!r}; give (min, max), with 0 < min <= max")


def _positions(module: Any) -> int | None:
    """How many tokens the model takes, if it has a limit."""
    config = module.config.get_text_config()
    stated = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
    most = next((each for each in stated if isinstance(each, int) and each > 0), None)
    for name, layer in module.named_modules():
        # RoBERTa and its kin count positions from after the padding index.
        padding = getattr(layer, "padding_idx", None)
        if name.endswith(".position_embeddings") and padding is not None and len(layer.weight) == most:
            return int(most - padding - 1)
    return most


@dataclasses.dataclass(frozen=True)
class Ranges:
    declared: Mapping[str, Range]
    positions: int | None

    @staticmethod
    def parse(
        module: Any,
        batch: Any,
        tokens: Any,
        dims: Any,
        usual_batch: int | None = None,
        usual_tokens: int | None = None,
    ) -> Ranges:
        if not isinstance(dims or {}, Mapping):
            raise CompileError(f"dims is {dims!r}; give a dict such as {{'height': (224, 448)}}")
        given = dict(dims or {})
        for name, value in (("batch", batch), ("tokens", tokens)):
            if value is not None and given.setdefault(name, value) != value:
                raise CompileError(f"{name} is given twice, once in dims; leave one out")
        parameters = inspect.signature(module.forward).parameters
        for name in given:
            is_named = name in (*BATCHES, "tokens", "decoder_tokens", "height", "width", "samples")
            if not is_named and str(name).rpartition("_")[0] not in parameters:
                raise CompileError(
                    f"there is no dimension {name!r}; name batch, tokens, decoder_tokens, images, height, "
                    "width or samples, or an input and its axis, as in input_features_1"
                )
        declared = {name: _parsed(name, value) for name, value in given.items()}
        positions = _positions(module)
        declared.setdefault("images", declared.setdefault("batch", (1, usual_batch or _USUAL_BATCH)))
        declared.setdefault(
            "tokens", (1, usual_tokens or (_USUAL_TOKENS if positions else _TOKENS_WITHOUT_LIMIT))
        )
        declared.setdefault("decoder_tokens", (1, declared["tokens"][1]))
        declared.setdefault("samples", _SAMPLES)
        for name in ("tokens", "decoder_tokens") if positions else ():
            low, high = declared[name]
            declared[name] = low, min(high, positions or high)
            if low > declared[name][1]:
                raise CompileError(f"{name} starts at {low}, but the model has only {positions} positions")
        return Ranges(declared, positions)

    def holds(self, name: str, size: int) -> bool:
        low, high = self.declared.get(name, (size, size))
        return low <= size <= high

    def nearest(self, name: str, size: int) -> int:
        low, high = self.declared.get(name, (size, size))
        return min(max(size, low), high)

    def refuse(self, argument: str, name: str, size: int) -> InputError:
        low, high = self.declared[name]
        wider = min(low, size), max(high, size)
        option = f"{name}={wider}" if name in ("batch", "tokens") else f"dims={ {name: wider} }"
        remedy = f"call ingot.transformers.accelerate again with {option}"
        if size == 0:
            remedy = "pass at least one"
        elif name.endswith("tokens") and size > (self.positions or size):
            remedy = f"the model has only {self.positions} positions, so truncate the text"
        return InputError(
            f"input '{argument}': {name} is {size}, but the model was compiled for {low} to {high}; {remedy}"
        )
