"""Loads a model and what comes with it, from a folder or by its name on Hugging Face."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from ..._runtime.errors import CompileError, FileError
from .quantized import load_quantized

log = logging.getLogger("ingot")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _file(source: str, name: str) -> str | None:
    try:
        return cached_file(source, name)  # type: ignore[no-any-return]
    except (OSError, ValueError):
        return None


def _configuration(source: str) -> Any:
    if os.path.isdir(source) and not Path(source, "config.json").is_file():
        raise FileError(f"the folder '{source}' has no config.json; name one that save_pretrained wrote")
    if os.path.isfile(source):
        raise FileError(f"'{source}' is a file; name the folder that save_pretrained wrote")
    try:
        cached_file(source, "config.json")
    except (OSError, ValueError) as error:
        raise FileError(
            f"there is no file or folder '{source}', and Hugging Face gave no model of that name; check the "
            f"spelling and the network, and for a gated model run `hf auth login`\n{_first_line(error)}"
        ) from error
    try:
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # each configuration validates itself in its own way
        raise CompileError(
            f"transformers {transformers.__version__} cannot read the configuration of '{source}': "
            f"{_first_line(error)}; upgrade transformers, or for a model with code of its own, load it "
            "yourself and pass it to ingot.transformers.compile"
        ) from error


def load_model(source: str) -> tuple[Any, str | None]:
    """With the class that its configuration names, and the narrow precision that it was made for, if any."""
    config = _configuration(source)
    name = (config.architectures or ["AutoModel"])[0]
    if not hasattr(transformers, name):
        raise CompileError(
            f"'{source}' is a {name}, which transformers {transformers.__version__} does not have; load it "
            "yourself, and pass it to ingot.transformers.compile"
        )
    if getattr(config, "quantization_config", None):
        return load_quantized(source, getattr(transformers, name), config)
    try:
        return getattr(transformers, name).from_pretrained(source, trust_remote_code=False).eval(), None
    except Exception as error:  # a damaged checkpoint raises its own reader's errors
        raise FileError(f"cannot load the weights of '{source}': {_first_line(error)}") from error


def load_tokenizer(source: str, is_required: bool) -> Any:
    """None if there is none. Without its files, transformers would make one with an empty vocabulary."""
    names = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
    if not source or not any(_file(source, name) for name in names):
        if is_required:
            raise FileError(f"there is no tokenizer in '{source}'; name a folder or model that has one")
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # such as a missing library for its format
        if is_required:
            raise FileError(f"cannot load the tokenizer of '{source}': {_first_line(error)}") from error
        log.warning(
            "Ingot stores no tokenizer, since it cannot load that of '%s': %s", source, _first_line(error)
        )
        return None


def image_sides(source: str) -> dict[str, tuple[int, int]]:
    """The size that the model's preprocessor gives, where that is fixed. The configuration's may differ."""
    path = _file(source, "preprocessor_config.json") if source else None
    try:
        settings = json.loads(Path(path).read_text()) if path else {}
    except ValueError as error:
        raise FileError(f"cannot read '{path}': {error}") from error
    size = settings.get("crop_size") if settings.get("do_center_crop") else settings.get("size")
    sides = dict.fromkeys(("height", "width"), size) if not isinstance(size, dict) else size
    found = {name: sides.get(name) for name in ("height", "width")}
    return {name: (side, side) for name, side in found.items() if isinstance(side, int)}
