"""Translates transformers' generation settings for the runtime's loop, and names those that it lacks."""

from __future__ import annotations

import json
import math
from typing import Any

import torch
import transformers
from transformers.generation import logits_process as processors
from transformers.generation import stopping_criteria as criteria

from ..._runtime import generation

KEY = "transformers"  # in a file's metadata: what it takes to make the model again, without its weights

# They do not change the tokens, or do so only along with a setting that is named on its own.
_WITHOUT_EFFECT = {
    *(
        "bos_token_id",
        "use_cache",
        "cache_implementation",
        "cache_config",
        "max_cache_len",
        "prefill_chunk_size",
    ),
    *("compile_config", "disable_compile", "transformers_version", "length_penalty", "early_stopping"),
}


def stored_with(module: Any, output_class: str, batch: int, tokens: int) -> dict[str, str]:
    """The metadata of a file."""
    kind, given = type(module), module.generation_config
    defaults = given._get_default_generation_params()
    own = {k: x for k, x in given.to_dict().items() if x is not None and not k.startswith("_")}
    # The default max_length counts new tokens, as the runtime's does.
    chosen = {**defaults, "max_length": None, "eos_token_id": None, **own}
    chosen.setdefault("decoder_start_token_id", own.get("bos_token_id"))
    known = {*generation.SETTINGS, *_WITHOUT_EFFECT}
    lacking = [k for k, x in own.items() if k not in known and x != defaults.get(k, False)]
    if kind.generate is not transformers.GenerationMixin.generate:
        lacking = [f"{kind.__name__}.generate"]
    stored = generation.plain_settings({name: chosen.get(name) for name in generation.SETTINGS})
    stored |= {"batch": batch, "tokens": tokens, "lacking": lacking, "input_name": module.main_input_name}
    stored["is_encoder_decoder"] = bool(module.config.is_encoder_decoder)
    described = {
        "class": kind.__name__,
        "output_class": output_class,
        "dtype": str(module.dtype).removeprefix("torch."),
        "config": json.loads(module.config.to_json_string(use_diff=False)) | {"_name_or_path": ""},
        "generation_config": json.loads(given.to_json_string(ignore_metadata=True)),
    }
    return {generation.KEY: json.dumps(stored), KEY: json.dumps(described)}


def _setting_of(rule: Any, mask: torch.Tensor, found: dict[str, Any]) -> dict[str, Any] | None:
    """What a logits processor comes to. None if the runtime's loop would do anything else."""
    kind, stops, prompt = type(rule), found.get("eos_token_id"), mask.shape[1]
    cuts = kind in (processors.TopKLogitsWarper, processors.TopPLogitsWarper)
    is_plain_cut = cuts and rule.min_tokens_to_keep == 1 and rule.filter_value == -math.inf
    delays = kind in (processors.MinLengthLogitsProcessor, processors.MinNewTokensLengthLogitsProcessor)
    ends_alike = delays and rule.eos_token_id.flatten().tolist() == stops
    if kind is processors.RepetitionPenaltyLogitsProcessor:
        ignored = torch.as_tensor(0 if rule.prompt_ignore_length is None else rule.prompt_ignore_length).cpu()
        return {"repetition_penalty": rule.penalty} if (ignored == mask.argmax(1)).all() else None
    if kind is processors.MinLengthLogitsProcessor and ends_alike:
        return {"min_length": rule.min_length}
    if kind is processors.MinNewTokensLengthLogitsProcessor and ends_alike:
        return {"min_new_tokens": rule.min_new_tokens + rule.prompt_length_to_skip - prompt}
    if kind is processors.ForcedBOSTokenLogitsProcessor:
        return {"forced_bos_token_id": rule.bos_token_id}
    if kind is processors.ForcedEOSTokenLogitsProcessor and rule.max_length == found["max_length"]:
        return {"forced_eos_token_id": rule.eos_token_id.flatten().tolist()}
    if kind is processors.SuppressTokensLogitsProcessor:
        return {"suppress_tokens": rule.suppress_tokens.tolist()}
    if kind is processors.SuppressTokensAtBeginLogitsProcessor:
        begins = prompt + (prompt == 1 and "forced_bos_token_id" in found)
        return (
            {"begin_suppress_tokens": rule.begin_suppress_tokens.tolist()}
            if rule.begin_index == begins
            else None
        )
    if kind is processors.TemperatureLogitsWarper:
        return {"temperature": rule.temperature}
    if kind is processors.TopKLogitsWarper and is_plain_cut:
        return {"top_k": rule.top_k}
    return {"top_p": rule.top_p} if kind is processors.TopPLogitsWarper and is_plain_cut else None


# The runtime applies the rules in this order. Those of one rank commute.
_RANKS = {"repetition_penalty": 0, "min_length": 0, "min_new_tokens": 0, "forced_bos_token_id": 1}
_RANKS |= {"forced_eos_token_id": 2, "suppress_tokens": 3, "begin_suppress_tokens": 3}
_RANKS |= {"temperature": 4, "top_k": 5, "top_p": 6}


def for_device_loop(rules: Any, stops: Any, config: Any, mask: torch.Tensor) -> dict[str, Any] | None:
    """From the processors and criteria that transformers has made, so that no setting can be overlooked."""
    pad = config._pad_token_tensor
    found: dict[str, Any] = {
        "do_sample": bool(config.do_sample),
        "pad_token_id": None if pad is None else int(pad),
    }
    for stop in stops:
        if type(stop) is criteria.MaxLengthCriteria and "max_length" not in found:
            found["max_length"] = stop.max_length
        elif type(stop) is criteria.EosTokenCriteria and "eos_token_id" not in found:
            found["eos_token_id"] = stop.eos_token_id.flatten().tolist()
        else:
            return None
    if "max_length" not in found:
        return None
    if config.max_new_tokens is not None:
        found["max_new_tokens"] = found["max_length"] - mask.shape[1]
    rank = 0
    for rule in rules:
        setting = _setting_of(rule, mask, found)
        if setting is None or (name := next(iter(setting))) in found or _RANKS[name] < rank:
            return None
        rank = _RANKS[name]
        found |= setting
    return found
