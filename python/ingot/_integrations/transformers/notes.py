"""What a file stores beside the model to read and write text: the tokenizer and the chat template."""

import dataclasses
import json
import logging
import re
from typing import Any

from tokenizers import Tokenizer

from ..text import CHAT, TOKENIZER, Chat, Text

log = logging.getLogger("ingot")

_SYSTEM, _USER = "IngotSystemMessage", "IngotUserMessage"
# The stored pieces must give what the template does for these, as (user, system).
_TRIALS = [("Why is the sky blue?", "Be brief."), ('\n Héllo,\n\n"世界" <b> & {{ x }} ', " Two\nlines \n")]


def _applied(tokenizer: Any, user: str, system: str | None) -> str | None:
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages.append({"role": "user", "content": user})
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    except Exception:  # a template may raise anything, as some do for a system message
        return None


def _around(tokenizer: Any, *placeholders: str) -> list[str] | None:
    """None unless each message comes once, and in order."""
    text = _applied(tokenizer, _USER, _SYSTEM if _SYSTEM in placeholders else None) or ""
    parts = re.split(f"({_SYSTEM}|{_USER})", text)
    return parts[::2] if tuple(parts[1::2]) == placeholders else None


def _chat(tokenizer: Any) -> Chat | None:
    plain, with_system = _around(tokenizer, _USER), _around(tokenizer, _SYSTEM, _USER)

    def agrees(chat: Chat, has_system: bool) -> bool:
        trials = [(user, system if has_system else None) for user, system in _TRIALS]
        return all("".join(chat.pieces(*each)) == _applied(tokenizer, *each) for each in trials)

    for around in (with_system, None) if plain else ():
        for strips_user, strips_system in ((False, False), (True, True), (True, False), (False, True)):
            chat = Chat(plain or [], around, strips_user, strips_system)
            if agrees(chat, False) and (around is None or agrees(chat, True)):
                return chat
    return None


def notes_for(tokenizer: Any) -> dict[str, str]:
    """`tokenizer` is one of transformers' or of tokenizers', or None."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        if tokenizer is not None:
            log.warning("Ingot stores no tokenizer: a %s has no tokenizer.json", type(tokenizer).__name__)
        return {}
    # transformers leaves the settings of its last call in it.
    stored = Tokenizer.from_str(backend.to_str())
    stored.no_padding()
    stored.no_truncation()
    notes = {TOKENIZER: stored.to_str()}
    if not getattr(tokenizer, "chat_template", None):
        return notes
    if chat := _chat(tokenizer):
        whole = notes | {CHAT: json.dumps(dataclasses.asdict(chat))}
        user = _TRIALS[0][0]
        if Text(whole).prompt(user) == tokenizer.encode(
            _applied(tokenizer, user, None), add_special_tokens=False
        ):
            return whole
    log.warning(
        "Ingot stores no chat template, since this one does more than put text around the messages; write "
        "the template's text into the prompt, and give `ingot generate` --raw"
    )
    return notes
