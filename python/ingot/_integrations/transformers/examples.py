"""Guesses the usual call of a model from its signature and configuration."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from ..._runtime.errors import CompileError
from ..modules.calls import Arguments
from . import patches
from .ranges import Ranges

_Result = TypeVar("_Result")

# The tuner favours the example's sizes, and the check runs it in PyTorch, perhaps on the CPU.
_USUAL = {"batch": 2, "tokens": 64, "decoder_tokens": 16, "samples": 16_000}
_USUAL_SIDE = 224


def _text(module: Any, batch: int, tokens: int, generator: torch.Generator) -> Arguments:
    config = module.config.get_text_config()
    ids = torch.randint(getattr(config, "vocab_size", None) or 2, (batch, tokens), generator=generator)
    end = getattr(config, "eos_token_id", None)
    if isinstance(end, int) and end < getattr(config, "vocab_size", 0):  # some heads look for it
        ids[ids == end] = int(end == 0)
        ids[:, -1] = end
    arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if (getattr(config, "type_vocab_size", None) or 0) > 1:
        arguments["token_type_ids"] = torch.zeros_like(ids)
    return arguments


def _image_shape(config: Any, ranges: Ranges) -> tuple[int, ...]:
    config = getattr(config, "vision_config", None) or config
    size = getattr(config, "image_size", None) or _USUAL_SIDE
    height, width = size[-2:] if isinstance(size, (list, tuple)) else (size, size)
    channels = getattr(config, "num_channels", None) or 3
    return channels, ranges.nearest("height", height), ranges.nearest("width", width)


def _guesses(module: Any, ranges: Ranges) -> Iterator[Arguments]:
    parameters, config = inspect.signature(module.forward).parameters, module.config
    size = {name: ranges.nearest(name, usual) for name, usual in _USUAL.items()}
    generator = torch.Generator().manual_seed(0)
    text = _text(module, size["batch"], size["tokens"], generator) if "input_ids" in parameters else {}
    bins, frames = getattr(config, "num_mel_bins", 0), getattr(config, "max_source_positions", 0)
    shapes = {
        "pixel_values": _image_shape(config, ranges),
        "input_values": (getattr(config, "max_length", 0), bins) if bins else (size["samples"],),
        "input_features": (bins, 2 * frames),
    }
    signals = {
        name: torch.randn(size["batch"], *shape, generator=generator).to(module.dtype)
        for name, shape in shapes.items()
        if name in parameters and all(shape)
    }
    arguments = {name: x for name, x in (text | signals).items() if name in parameters}
    if arguments:
        yield arguments
    if arguments and "decoder_input_ids" in parameters:
        answer = _text(module, size["batch"], size["decoder_tokens"], generator)
        yield arguments | {"decoder_input_ids": answer["input_ids"]}


def _accepts(twin: Any, arguments: Arguments) -> bool:
    """Whether PyTorch can make the call."""
    device = next(twin.parameters()).device
    try:
        with torch.no_grad():
            twin(**{name: x.to(device) for name, x in arguments.items()})
    except Exception:  # models refuse an input in many ways
        return False
    return True


def given(kwargs: Any, options: Mapping[str, Any]) -> Any:
    """The user's own call, if there is one. A batch of calibration is such a call."""
    calls = [kwargs, *(options.get("calibration") or ())]
    return next((each for each in calls if isinstance(each, Mapping)), kwargs)


def with_usual_call(
    module: Any, ranges: Ranges, compile_for: Callable[[Arguments], _Result]
) -> _Result | None:
    """Compiles for the likeliest call that the model takes. None if it takes none of the guesses."""
    with torch.device("cpu"):
        guesses = list(_guesses(module, ranges))
    twin = patches.twin_for(module, "forward")
    # Running the model may be slow, so the last guess is put to PyTorch only if it does not compile.
    for arguments in guesses:
        if arguments is guesses[-1] or _accepts(twin, arguments):
            try:
                return compile_for(arguments)
            except CompileError:
                if _accepts(twin, arguments):
                    raise
    return None
