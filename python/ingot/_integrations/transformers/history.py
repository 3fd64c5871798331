"""What stands in a caller's cache while its keys and values are in the compiled model: the tokens so far.

A context holds one cache. If another call has used it since, or the cache was cut or copied, the tokens are
prefilled again. So any number of caches can be alive, and only the time differs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import cache_utils

from ..._runtime.errors import InputError
from ..._runtime.model import Model


@dataclasses.dataclass(frozen=True, eq=False)
class History:
    """The tensors have the batch first. All but the encoder's result are on the host."""

    ids: torch.Tensor
    mask: torch.Tensor
    positions: torch.Tensor
    encoded: tuple[torch.Tensor, ...] = ()  # the encoder's result, and perhaps its mask

    def __deepcopy__(self, _: Any) -> History:
        return self

    def rows(self, chosen: torch.Tensor) -> History:
        ids, mask, positions, *encoded = (x[chosen.to(x.device)] for x in (*self._tokens(), *self.encoded))
        return History(ids, mask, positions, tuple(encoded))

    def first(self, count: int) -> History:
        ids, mask, positions = (x[:, :count] for x in self._tokens())
        return History(ids, mask, positions, self.encoded)

    def _tokens(self) -> tuple[torch.Tensor, ...]:
        return self.ids, self.mask, self.positions


class Steps:
    """Runs a model's entry points for one history after another."""

    def __init__(self, model: Model) -> None:
        assert model.generation is not None
        self.model, self.generation = model, model.generation
        self.lock = threading.RLock()
        self.held: History | None = None  # by the context
        self._is_lent = False
        self._prefill, self._decode, self._reorder = map(model.entry, ("prefill", "decode", "reorder"))
        self._chunk = self._prefill.dims.get("chunk", (1, 1))[1]

    def refuse_callback(self) -> None:
        """The lock keeps other threads out, but not a streamer on the thread that generates."""
        with self.lock:
            if self._is_lent:
                raise InputError(
                    "this model is generating already, and its streamer cannot call it; call it after "
                    "generate returns, or use a second model"
                )

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """To the runtime's loop."""
        with self.lock:
            self.refuse_callback()
            self.held, self._is_lent = None, True
            try:
                yield
            finally:
                self._is_lent = False

    def advance(self, past: History | None, now: History, kept: int, device: torch.device) -> torch.Tensor:
        """The logits after each of the last `kept` tokens of `now`, which continues `past`."""
        length = now.ids.shape[1]
        if length > self.generation.tokens:
            raise InputError(
                f"the sequence has {length} tokens, but the model was compiled for {self.generation.tokens} "
                "in all; ask for fewer, or compile it for more tokens"
            )
        with self.lock:
            self.refuse_callback()
            done = past.ids.shape[1] if past is not None and past is self.held else 0
            self.held = None
            if done == 0:
                self.model.reset()
            logits = []
            for end in range(length - kept + 1, length + 1):
                logits.append(self._run(now, done, end, device))
                done = end
            self.held = now
        return torch.stack(logits, 1)

    def _run(self, history: History, start: int, end: int, device: torch.device) -> Any:
        if 0 < start == end - 1 and history.mask[:, start].all():
            return self._decode(history.ids[:, start:end].to(device))
        for first in range(start, end, self._chunk):
            part = slice(first, min(first + self._chunk, end))
            inputs = history.ids[:, part], history.mask[:, part], *history.encoded
            logits = self._prefill(*(x.to(device) for x in inputs))
        return logits

    def reorder(self, history: History, rows: torch.Tensor) -> History:
        """The entry moves only what decoding writes, which is enough among the beams of one prompt."""
        moved = history.rows(rows)
        with self.lock:
            if history is self.held and torch.equal(moved.mask, history.mask) and _are_equal(moved, history):
                self._reorder.run([rows.long()])
                self.held = moved
        return moved


def _are_equal(a: History, b: History) -> bool:
    return all(map(torch.equal, a.encoded, b.encoded))


class LostLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """Stands for the cache of sequences that no single pass has made. None would pass for an empty cache."""

    def get_seq_length(self) -> int:
        raise InputError(
            "generate put these sequences together from several passes, so their cache cannot be continued; "
            "pass the whole sequences, and no cache"
        )


class HistoryLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """The one layer of a cache that a compiled model has filled."""

    def __init__(self, steps: Steps, history: History) -> None:
        super().__init__()
        self.history, self.is_initialized = history, True
        self._steps: Callable[[], Steps] = lambda: steps  # a copy of the cache shares a function

    def update(self, *_: Any, **__: Any) -> Any:
        raise InputError("this cache was filled by an accelerated model, and only that model can continue it")

    def get_seq_length(self) -> int:
        return self.history.ids.shape[1]

    def reset(self) -> None:
        self.history = self.history.first(0)

    def crop(self, tokens: int) -> None:
        """A negative number removes so many."""
        if tokens != 0:
            self.history = self.history.first(tokens)

    def reorder_cache(self, rows: torch.Tensor) -> None:
        self.history = self._steps().reorder(self.history, rows)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.history = self.history.rows(torch.arange(len(self.history.ids)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.history = self.history.rows(torch.as_tensor(indices))
