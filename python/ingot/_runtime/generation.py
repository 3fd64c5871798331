"""`Model.generate`: transformers' arguments and result, around the runtime's loop."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from .. import _core
from .errors import InputError
from .tensors import is_torch, library_of

KEY = "generation"  # in a file's metadata

_TOKEN_LISTS = ("eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens")
# What the runtime's loop has of transformers' GenerationConfig.
SETTINGS = (
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length"),
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
    *("pad_token_id", "forced_bos_token_id", "decoder_start_token_id", *_TOKEN_LISTS),
)
_ARGUMENTS = ("attention_mask", "streamer", "seed")

# Makes transformers' `generate` over a model's steps. The package sets it, as this layer knows no library.
shell_of: Callable[[Any], Callable[[Any, dict[str, Any]], Any]]


@dataclasses.dataclass(frozen=True)
class Generation:
    """What a model that generates was compiled for."""

    batch: int  # the largest
    tokens: int  # of the decoder's prompt and the answer together
    is_encoder_decoder: bool
    input_name: str
    lacking: tuple[str, ...]  # its own settings that only transformers' loop has


class Turn:
    """Gives a context to one call of `generate` at a time. Between the steps of transformers' loop, the
    runtime cannot tell that one is under way."""

    def __init__(self) -> None:
        self._lock, self._is_taken = threading.RLock(), False

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with self._lock:
            if self._is_taken:
                raise InputError(
                    "this context is generating already; in a callback, use another from new_context"
                )
            self._is_taken = True
            try:
                yield
            finally:
                self._is_taken = False


def describe(stored: Mapping[str, Any]) -> Generation:
    fields = {each.name: stored[each.name] for each in dataclasses.fields(Generation)}
    return Generation(**{**fields, "lacking": tuple(stored["lacking"])})


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON can hold them. Where transformers takes a token or several, there is a list."""
    plain = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in settings.items()}
    return {name: [x] if name in _TOKEN_LISTS and isinstance(x, int) else x for name, x in plain.items()}


def needs_transformers(stored: Mapping[str, Any], kwargs: Mapping[str, Any]) -> list[str]:
    """The settings and arguments that the runtime's loop lacks."""
    known = (*SETTINGS, *_ARGUMENTS, stored["input_name"])
    return [*stored["lacking"], *(name for name, x in kwargs.items() if name not in known and x is not None)]


def host_tokens(tokens: Any, name: str) -> Any:
    array = np.asarray(tokens.cpu() if is_torch(tokens) else tokens)
    if array.dtype.kind not in "iub" or array.ndim != 2:
        raise InputError(f"{name} is {array.dtype}{list(array.shape)}, but must be integers [batch, length]")
    return np.array(array, np.int64)


def _fresh_seed() -> int:
    """From PyTorch's generator if there is one, so that `torch.manual_seed` repeats a sample."""
    torch = sys.modules.get("torch")
    return int(torch.randint(1 << 62, (), device="cpu")) if torch else secrets.randbits(64)


def run_loop(
    engine: _core.Engine,
    prompt: Mapping[str, Any],
    settings: Mapping[str, Any],
    on_tokens: Callable[[list[int]], bool] | None,
    *,
    is_encoded: bool = False,
) -> Any:
    """`prompt` has the tensors of C++'s `Prompt`. It gives the sequences as a NumPy array."""
    tensors = {name: x for name, x in prompt.items() if x is not None}
    library = library_of([tensors["input"]])
    stream = library.current_stream()
    tensors["input"] = library.lend([tensors["input"]], stream, ["the input"])[0]
    if settings.get("do_sample") and settings.get("seed") is None:
        settings = {**settings, "seed": _fresh_seed()}
    try:
        text = json.dumps(plain_settings(settings), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the generation settings must be finite numbers, or lists of them: {error}"
        ) from None
    return np.from_dlpack(engine.generate(tensors, is_encoded, text, on_tokens, stream))


def generate(engine: _core.Engine, stored: Mapping[str, Any], inputs: Any, kwargs: dict[str, Any]) -> Any:
    name, mask, streamer = (
        stored["input_name"],
        kwargs.pop("attention_mask", None),
        kwargs.pop("streamer", None),
    )
    if (inputs is None) == (kwargs.get(name) is None):
        raise InputError(f"generate takes {name} once, by position or by name")
    inputs = kwargs.pop(name) if inputs is None else inputs
    settings = {**stored, **plain_settings(kwargs)}
    if settings.get("max_new_tokens") == 0 or (kwargs.get("max_length") and stored.get("max_new_tokens")):
        raise InputError("max_new_tokens must be positive, and cannot be given along with max_length")
    prompt = {"input": host_tokens(inputs, name) if name == "input_ids" else inputs}
    pad = settings.get("pad_token_id")
    if mask is not None:
        prompt["mask"] = host_tokens(mask, "attention_mask")
    elif not stored["is_encoder_decoder"] and pad is not None and pad not in (settings["eos_token_id"] or ()):
        prompt["mask"] = (prompt["input"] != pad).astype(np.int64)  # as transformers guesses it

    def like_inputs(tokens: Any, device: Any = "cpu") -> Any:
        return sys.modules["torch"].tensor(tokens, device=device) if is_torch(inputs) else np.array(tokens)

    def on_tokens(tokens: list[int]) -> bool:
        streamer.put(like_inputs(tokens))
        return True

    if streamer is not None:
        start = [[settings["decoder_start_token_id"]]] * len(inputs)
        streamer.put(like_inputs(start if stored["is_encoder_decoder"] else prompt["input"]))
    try:
        sequences = run_loop(engine, prompt, settings, None if streamer is None else on_tokens)
    finally:
        if streamer is not None:  # a reader on another thread must not wait for good
            streamer.end()
    return like_inputs(sequences, getattr(inputs, "device", "cpu"))
