"""Turns a prompt into tokens and tokens into text, with what a file stores and `tokenizers` alone."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from .._runtime.errors import FileError, InputError

# Keys of a file's metadata.
TOKENIZER, CHAT = "tokenizer", "chat_template"


@dataclasses.dataclass(frozen=True)
class Chat:
    """A chat template, as the text around the messages of a first turn."""

    plain: list[str]  # before and after the user's message
    with_system: list[str] | None  # before the system's message, between the two, and after the user's
    strips_user: bool  # of white space
    strips_system: bool

    def pieces(self, user: str, system: str | None) -> list[str]:
        """The template's text and the messages, by turns."""
        user = user.strip() if self.strips_user else user
        if system is None:
            return [self.plain[0], user, self.plain[1]]
        if self.with_system is None:
            raise InputError("the model's chat template takes no system message; put it in the prompt")
        before, between, after = self.with_system
        return [before, system.strip() if self.strips_system else system, between, user, after]


class Text:
    def __init__(self, metadata: Mapping[str, str]) -> None:
        try:
            self.tokenizer = Tokenizer.from_str(metadata[TOKENIZER])
            self.chat = Chat(**json.loads(metadata[CHAT])) if CHAT in metadata else None
        except Exception as error:  # tokenizers raises no narrower class
            raise FileError(f"cannot read the model's tokenizer: {error}; compile the model again") from error
        added = self.tokenizer.get_added_tokens_decoder()
        self._special = {index: token.content for index, token in added.items() if token.special}

    def prompt(self, user: str, system: str | None = None) -> list[int]:
        """In the chat template, if there is one. The name of a special token in a message is plain text."""
        if self.chat is not None:
            return self._encode(self.chat.pieces(user, system), adds_special=False)
        if system is not None:
            raise InputError("the model has no chat template, so it takes no system message")
        return self._encode(["", user], adds_special=True)

    def raw(self, text: str) -> list[int]:
        """As the tokenizer makes them, but a first token that the text has already is not doubled."""
        encoding = self.tokenizer.encode(text)
        ids: list[int] = encoding.ids
        return ids[1:] if encoding.special_tokens_mask[:2] == [1, 0] and ids[0] == ids[1] else ids

    def _encode(self, pieces: Sequence[str], adds_special: bool) -> list[int]:
        """The pieces are encoded together, since a token may span the end of one."""
        text, ends = "".join(pieces), list(itertools.accumulate(map(len, pieces)))
        messages = list(zip(ends[::2], ends[1::2], strict=False))
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        ids: list[int] = []
        run: list[int] = []  # the tokens since the template's last special one
        start, is_typed = 0, False
        for index, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if index in self._special:
                # A special token may take in the white space around it.
                at = text.find(self._special[index], begin, end)
                last = at + len(self._special[index])
                if at >= 0 and not any(at < high and low < last for low, high in messages):
                    ids += [*(self._as_text(text[start:begin]) if is_typed else run), index]
                    run, start, is_typed = [], end, False
                    continue
                is_typed |= self._special[index] in self._normalized(text[begin:end])
            run.append(index)
        ids += self._as_text(text[start:]) if is_typed else run
        if not adds_special:
            return ids
        whole = self.tokenizer.encode(text)
        first = next((i for i, added in enumerate(whole.special_tokens_mask) if not added), len(whole.ids))
        return [*whole.ids[:first], *ids, *whole.ids[first + len(encoding.ids) :]]

    def _normalized(self, text: str) -> str:
        """With the text itself, since a special token may be matched in either."""
        normalizer = self.tokenizer.normalizer
        return text + (normalizer.normalize_str(text) if normalizer else "")

    def _as_text(self, text: str) -> list[int]:
        self.tokenizer.encode_special_tokens = True
        try:
            encoding = self.tokenizer.encode(text, add_special_tokens=False)
        finally:
            self.tokenizer.encode_special_tokens = False
        ids = []
        for index, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # Some vocabularies, such as T5's, have their special tokens as ordinary pieces too.
            name = self._special.get(index, "")
            is_spelt = name and name in self._normalized(text[begin:end])
            ids += [x.id for c in name for x in self.tokenizer.model.tokenize(c)] if is_spelt else [index]
        return ids


class Decoder:
    """Gives the text of tokens as they come. It holds back a character until all its bytes are there."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        """The tokens continue `context`, which decides whether the first has a space before it."""
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self._held: list[int] = []
        for index in context:
            self.step(index)

    def step(self, index: int) -> str:
        self._held.append(index)
        try:
            text: str | None = self._stream.step(self._tokenizer, index)
        except Exception:  # a byte that is no UTF-8 has changed text that was given already
            self._stream = DecodeStream(skip_special_tokens=True)
            return self.end()
        if text is not None:
            self._held.clear()
        return text or ""

    def end(self) -> str:
        """What was held back, with U+FFFD for a character that is cut short."""
        held, self._held = self._held, []
        return str(self._tokenizer.decode(held))
