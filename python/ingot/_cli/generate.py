"""`ingot generate`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import sys
import time
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from .._runtime.errors import Error, FileError, InputError
from .._runtime.model import Model, load, plan_of
from .arguments import add_json, positive_integer, positive_number
from .outputs import print_json, shown

if TYPE_CHECKING:
    from .._integrations.text import Decoder, Text

_USUAL_NEW_TOKENS = 512
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # they would command a terminal


def _temperature(text: str) -> float:
    return 0 if re.fullmatch(r"0+\.?0*", text) else positive_number(text)


def _share(text: str) -> float:
    if positive_number(text) > 1:
        raise argparse.ArgumentTypeError(f"'{text}' is more than 1")
    return float(text)


def _whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"'{text}' is not an integer from 0 to 2**63 - 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a .ingot file that was compiled from a Hugging Face model")
    # With nargs="?", argparse would refuse a prompt that follows an option.
    parser.add_argument("prompt", help="without it, or with -, it is read from stdin").required = False
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="the system message")
    form.add_argument("--raw", action="store_true", help="apply no chat template, and heed special tokens")
    parser.add_argument(
        "-n",
        "--max-new-tokens",
        type=positive_integer,
        metavar="N",
        help=f"by default {_USUAL_NEW_TOKENS}, or as many as there is room for",
    )
    for flag, kind, name, meaning in (
        ("--temperature", _temperature, "X", "samples; 0 always takes the likeliest token"),
        ("--top-k", _whole_number, "N", "samples from the N likeliest tokens; 0 is no limit"),
        ("--top-p", _share, "X", "samples from the likeliest tokens that add up to X"),
        ("--repetition-penalty", positive_number, "X", "above 1, tokens are less apt to come again"),
        ("--seed", _whole_number, "N", "makes sampling repeatable"),
    ):
        parser.add_argument(flag, type=kind, metavar=name, help=meaning)
    parser.add_argument("--device", help="cuda:N, hip:N, cpu or emulator; by default one that fits the model")
    add_json(parser)


def _text_of(model: Model, path: str) -> Text:
    if importlib.util.find_spec("tokenizers") is None:
        raise Error("this needs tokenizers; run: pip install 'ingot-compiler[generate]'")
    from .._integrations.text import TOKENIZER, Text

    metadata = plan_of(model).metadata
    if TOKENIZER not in metadata:
        raise FileError(
            f"'{path}' holds no tokenizer; compile it from a name or folder that has one, or pass "
            "tokenizer= to ingot.transformers.compile"
        )
    return Text(metadata)


def _prompt(options: argparse.Namespace, text: Text) -> list[int]:
    prompt = options.prompt
    if prompt is None and sys.stdin.isatty():
        raise InputError("there is no prompt; give it after the file's name, or on stdin")
    try:
        if prompt in (None, "-"):
            prompt = sys.stdin.read().removesuffix("\n")
        f"{prompt}{options.system}".encode()
    except UnicodeError:
        raise InputError("the prompt or the system message is not UTF-8; convert it") from None
    ids = text.raw(prompt) if options.raw else text.prompt(prompt, options.system)
    if not prompt or not ids:
        raise InputError("the prompt is empty; give some text")
    return ids


def _new_tokens(generation: Any, prompt: int, asked: int | None) -> int:
    """An encoder-decoder's answer begins with a start token, and has a length of its own."""
    most = generation.tokens
    room: int = most - (1 if generation.is_encoder_decoder else prompt)
    if prompt > most or (asked or 1) > room:
        needed = max(prompt, most - room + (asked or 1))
        counted = (
            "each of prompt and answer" if generation.is_encoder_decoder else "prompt and answer together"
        )
        raise InputError(
            f"the prompt has {prompt} tokens{f' and the answer up to {asked}' if asked else ''}, but the "
            f"model was compiled for {most} in {counted}; ask for less, or compile it with at least "
            f"--dim tokens=1:{needed} if it has that many positions"
        )
    return asked or min(room, _USUAL_NEW_TOKENS)


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    """Those that are left out come from the file."""
    sampling = {
        name: x for name in ("temperature", "top_k", "top_p") if (x := vars(options)[name]) is not None
    }
    if options.temperature == 0:
        sampling = {"do_sample": False}
    elif sampling:
        sampling["do_sample"] = True
    others = {name: x for name in ("repetition_penalty", "seed") if (x := vars(options)[name]) is not None}
    return sampling | others


class _Answer:
    """A streamer, as transformers defines it. It prints the text as it comes."""

    def __init__(self, decoder: Decoder, is_printed: bool) -> None:
        self.text, self.count = "", 0
        self._decoder, self._is_printed = decoder, is_printed
        self._has_prompt = False

    def put(self, ids: Any) -> None:
        for index in np.ravel(ids).tolist() if self._has_prompt else ():
            self.count += 1
            self._add(self._decoder.step(index))
        self._has_prompt = True

    def end(self) -> None:
        self._add(self._decoder.end())

    def _add(self, piece: str) -> None:
        self.text += piece
        if piece and self._is_printed:
            safe = _CONTROLS.sub(lambda match: shown(match[0]), piece) if sys.stdout.isatty() else piece
            encoding = sys.stdout.encoding or "utf-8"
            print(safe.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _start_transformers(model: Model, prompt: Any) -> None:
    """Its import is no part of the speed, and its warnings advise on Python code."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.filterwarnings("ignore", module="transformers")
    model.generate(prompt[:, -1:], max_new_tokens=1)


def run(options: argparse.Namespace) -> None:
    model = load(options.model, options.device)
    generation = model.generation
    if generation is None:
        raise InputError(f"'{options.model}' is not a model that generates; use `ingot run`")
    if generation.input_name != "input_ids":
        raise InputError(
            f"'{options.model}' takes {generation.input_name}, not text; pass those to generate() in Python"
        )
    text = _text_of(model, options.model)
    from .._integrations.text import Decoder

    ids = _prompt(options, text)
    most = _new_tokens(generation, len(ids), options.max_new_tokens)
    continues = not generation.is_encoder_decoder and (options.raw or text.chat is None)
    answer = _Answer(Decoder(text.tokenizer, ids if continues else ()), not options.json)
    settings = _settings(options) | {"max_new_tokens": most}
    prompt, is_streamed = np.array([ids], np.int64), "num_beams" not in generation.lacking
    if generation.lacking:
        _start_transformers(model, prompt)
    start = time.perf_counter()
    result = model.generate(prompt, streamer=answer if is_streamed else None, **settings)
    seconds = time.perf_counter() - start
    if not is_streamed:
        for part in np.split(np.ravel(result), [1 if generation.is_encoder_decoder else len(ids)]):
            answer.put(part)
        answer.end()
    count = answer.count
    if options.json:
        report = {"text": answer.text, "prompt_tokens": len(ids), "new_tokens": count, "seconds": seconds}
        print_json({"device": model.device, **report, "tokens_per_second": count / seconds})
        return
    print(flush=True)
    speed = f"{count} tokens in {seconds:.2f} s, after a prompt of {len(ids)}: {count / seconds:.1f} tokens/s"
    print(speed + (f"; it stopped at the limit of {most}" if count == most else ""), file=sys.stderr)
