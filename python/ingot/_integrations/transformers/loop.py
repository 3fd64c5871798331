"""Puts compiled steps under transformers' `generate` and `forward`.

`generate` prepares a call as it always does. If the runtime's loop has all the rules that come of that,
it takes over. Otherwise transformers' own loop goes on, and calls a `forward` that runs the steps.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from transformers import cache_utils, modeling_outputs
from transformers.generation import utils as generating

from ..._runtime.errors import InputError
from ..._runtime.model import Model, metadata_of, run_generation
from . import patches, settings
from .cache import cache_name, positions_name
from .history import History, HistoryLayer, LostLayer, Steps

STEPPING = "_ingot_stepping"  # the attribute of a model that holds its `Stepping`

_FEW_STEPS = 8  # positions whose logits are found one by one, not by a forward without a cache
_WITHOUT_EFFECT = ("use_cache", "return_dict", "logits_to_keep", "cache_position")
_TOKENIZERS = ("tokenizer", "assistant_tokenizer")  # which `generate` passes on, and no forward reads
_STATIC_CACHES = ("static", "sliding_window", "hybrid", "hybrid_chunked")


def _given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in arguments.items() if x is not None and x is not False}


def _own_part(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


def _history_in(cache: Any) -> History | None:
    layer = next(iter(_own_part(cache).layers), None) if cache is not None else None
    return layer.history if isinstance(layer, HistoryLayer) and layer.get_seq_length() > 0 else None


def _counted_positions(mask: torch.Tensor) -> torch.Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def _has_hooks(module: Any) -> bool:
    shared = torch.nn.modules.module
    own = module._forward_hooks or module._forward_pre_hooks
    return bool(own or shared._global_forward_hooks or shared._global_forward_pre_hooks)


def _under_mask(past: History, mask: torch.Tensor, name: str) -> History:
    """A row's last tokens can be hidden, since no other token has seen them. Others have left their trace."""
    was, now = past.mask != 0, mask != 0
    if torch.equal(was, now):
        return past
    is_seen = now.flip(1).cumsum(1).flip(1) > 0
    if was.shape != now.shape or not torch.equal(was & is_seen, now):
        raise InputError(
            f"{name} shows or hides other cached tokens than the mask that they came with, which an "
            "accelerated model cannot follow; pass that mask extended by the new tokens, or start a new cache"
        )
    return dataclasses.replace(past, mask=now.long())


class Stepping:
    """`plain` is the forward that takes no cache. If there is none, calls that need it are refused."""

    def __init__(self, module: Any, model: Model, plain: Callable[..., Any] | None) -> None:
        self.steps = Steps(model)
        self._config, self._plain, self._is_pair = module.config, plain, module.config.is_encoder_decoder
        self._signature = inspect.signature(type(module).forward.__get__(module))
        self._cache_name, self._source_name = cache_name(type(module)), module.main_input_name
        self._prefix = "decoder_" if self._is_pair else ""
        self._positions_name = positions_name(module)
        self.withheld: Any = None  # the last result whose cache was kept from the model's own `generate`
        described = json.loads(metadata_of(model)[settings.KEY])
        self._dtype = getattr(torch, described["dtype"])
        self._output = getattr(
            modeling_outputs, described["output_class"], modeling_outputs.CausalLMOutputWithPast
        )
        self._encode = model.entry("encode") if self._is_pair else None

    def methods(self, module: Any) -> dict[tuple[Any, str], Callable[..., Any]]:
        """What replaces which of the model's, by layer and name. transformers reads their signatures."""

        def like(layer: Any, method: Callable[..., Any]) -> Callable[..., Any]:
            return functools.wraps(type(layer).forward.__get__(layer), updated=())(functools.partial(method))

        forwards = {module: self.forward} | ({module.get_encoder(): self.encode} if self._is_pair else {})
        return {(layer, "forward"): like(layer, method) for layer, method in forwards.items()}

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        """An encoder's forward."""
        given = _given(dict(zip((self._source_name, "attention_mask"), args, strict=False)) | kwargs)
        if not given.keys() <= {self._source_name, "attention_mask", *_WITHOUT_EFFECT}:
            return self._encode_plainly(given)
        assert self._encode is not None
        self.steps.refuse_callback()
        source = given[self._source_name]
        source = source.to(self._dtype) if source.is_floating_point() else source.long()
        result = self._encode(source, *self._source_mask(source, given.get("attention_mask")))
        return (result,) if kwargs.get("return_dict") is False else modeling_outputs.BaseModelOutput(result)

    def _encode_plainly(self, given: dict[str, Any]) -> Any:
        """The whole model's forward also gives all that its encoder can."""
        like = next(x for x in given.values() if isinstance(x, torch.Tensor))
        start = {"decoder_input_ids": like.new_zeros(len(like), 1, dtype=torch.long)}
        whole = self._elsewhere(given)(**given | start | {"use_cache": False, "return_dict": True})
        found = {name.removeprefix("encoder_"): x for name, x in whole.items() if name.startswith("encoder_")}
        return modeling_outputs.BaseModelOutput(**found)

    def _source_mask(self, like: torch.Tensor, mask: Any) -> tuple[torch.Tensor, ...]:
        if self._source_name != "input_ids":
            return ()
        return (
            like.new_ones(like.shape[:2], dtype=torch.long) if mask is None else mask.to(like.device).long(),
        )

    def _elsewhere(self, given: Mapping[str, Any]) -> Callable[..., Any]:
        if self._plain is None:
            raise InputError(
                "a compiled file gives only the next token's logits, and cannot take a call with "
                f"{', '.join(given)}; use ingot.transformers.accelerate on the model itself"
            )
        return self._plain

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self._signature.parameters, args, strict=False)) | kwargs
        named = {name: x for name, x in named.items() if name not in _TOKENIZERS}
        old_name = named.pop("past_key_values", None)
        cache = named.pop(self._cache_name, old_name)
        caches = named.pop("use_cache", None)
        caches = cache is not None or (getattr(self._config, "use_cache", True) if caches is None else caches)
        given, past = _given(named), _history_in(cache)
        if cache is not None and past is None and cache.get_seq_length() > 0:
            raise InputError(
                "an accelerated model cannot continue a cache that another has filled; start a new one"
            )
        ids = given.pop(f"{self._prefix}input_ids", None)
        mask = given.pop(f"{self._prefix}attention_mask", None)
        if ids is None or (mask is not None and mask.dim() != 2):
            if cache is not None:
                raise InputError(
                    f"with a cache, an accelerated model takes {self._prefix}input_ids and a mask of two "
                    "axes, and no inputs_embeds; pass those, or call forward with use_cache=False"
                )
            return self._elsewhere(given)(**named, use_cache=False)
        keep = given.get("logits_to_keep", 0)
        count = min(keep or ids.shape[1], ids.shape[1]) if isinstance(keep, int) else 0
        past, mask = self._masked(past, ids, mask)
        now = self._extended(past, ids, mask, given)
        is_few = count > 0 and (count <= _FEW_STEPS or self._plain is None or (self._is_pair and caches))
        if is_few and self._suits_steps(now, given):
            logits = self.steps.advance(past, now, count, ids.device).to(self._dtype)
            result = self._output(logits=logits)
            if self._is_pair:
                result["encoder_last_hidden_state"] = now.encoded[0]
        elif past is None:
            result = self._elsewhere(given)(**named | {"use_cache": False, "return_dict": True})
        else:
            result = self._from_the_start(now, ids, given)
        if caches:
            result = type(result)(**result, **{self._cache_name: self._filled(cache, now)})
        is_dict = named.get("return_dict")
        return result if (self._config.return_dict if is_dict is None else is_dict) else result.to_tuple()

    def _masked(self, past: History | None, ids: Any, mask: Any) -> tuple[History | None, torch.Tensor]:
        """The cached tokens under their part of a call's mask, and the new tokens' part."""
        before, name = 0 if past is None else past.ids.shape[1], f"{self._prefix}attention_mask"
        length = before + ids.shape[1]
        mask = torch.ones(len(ids), length, device="cpu") if mask is None else mask.cpu().expand(len(ids), -1)
        if mask.shape[1] < length:
            raise InputError(
                f"{name} has {mask.shape[1]} columns, but must cover {before} cached and {ids.shape[1]} new "
                "tokens"
            )
        return past and _under_mask(past, mask[:, :before], name), mask[:, before:length]

    def _extended(self, past: History | None, ids: Any, mask: Any, given: dict[str, Any]) -> History:
        """Takes the positions, and what concerns the encoder, out of `given`."""
        before, count = 0 if past is None else past.ids.shape[1], ids.shape[1]
        positions = given.pop(self._positions_name, None) if self._positions_name else None
        positions = torch.arange(before, before + count) if positions is None else positions.cpu()
        new = [x.cpu().long().expand(ids.shape) for x in (ids, mask, positions)]
        encoded = self._encoded(past, given) if self._is_pair else ()
        if past is not None:
            new = [
                torch.cat(each, 1) for each in zip((past.ids, past.mask, past.positions), new, strict=True)
            ]
        return History(new[0], new[1], new[2], encoded)

    def _encoded(self, past: History | None, given: dict[str, Any]) -> tuple[torch.Tensor, ...]:
        source, mask, outputs = (
            given.pop(x, None) for x in (self._source_name, "attention_mask", "encoder_outputs")
        )
        if past is not None:
            if not all(map(torch.equal, past.encoded[1:], self._source_mask(past.encoded[0], mask))):
                raise InputError(
                    "attention_mask is not the one that the cache was filled with, which an accelerated "
                    "model cannot follow; pass that mask, or start a new cache"
                )
            return past.encoded
        if outputs is None and source is None:
            raise InputError(f"an accelerated model's encoder takes {self._source_name}; pass that")
        encoded = (self.encode(source, mask) if outputs is None else outputs)[0]
        return encoded, *self._source_mask(encoded, mask)

    def _suits_steps(self, history: History, given: Mapping[str, Any]) -> bool:
        """The steps count positions as `generate` does, and leave padding's own logits open."""
        asks_more = any(
            getattr(self._config, name, False) for name in ("output_attentions", "output_hidden_states")
        )
        real = history.mask != 0
        counts_alike = torch.equal(history.positions[real], _counted_positions(history.mask)[real])
        kept = given.get("logits_to_keep") or history.ids.shape[1]
        return (
            given.keys() <= set(_WITHOUT_EFFECT)
            and not asks_more
            and (counts_alike or not self._positions_name)
            and bool(real[:, -1].all() if self._is_pair or self._plain is None else real[:, -kept:].all())
            and history.ids.shape[0] <= self.steps.generation.batch
        )

    def _from_the_start(self, history: History, ids: torch.Tensor, given: dict[str, Any]) -> Any:
        """What a call with a cache gives, from a forward over all the tokens."""
        plain, count = self._elsewhere(given), ids.shape[1]
        if lost := [
            name for name, x in given.items() if isinstance(x, torch.Tensor) and name != "cache_position"
        ]:
            raise InputError(
                f"an accelerated model cannot take {lost[0]} with a filled cache; pass use_cache=False"
            )
        whole = {f"{self._prefix}input_ids": history.ids, f"{self._prefix}attention_mask": history.mask}
        whole |= {self._positions_name: history.positions} if self._positions_name else {}
        whole |= {"attention_mask": history.encoded[1]} if len(history.encoded) > 1 else {}
        arguments: dict[str, Any] = {name: x.to(ids.device) for name, x in whole.items()}
        arguments |= {"encoder_outputs": history.encoded[:1]} if self._is_pair else {}
        given.pop("cache_position", None)
        result = plain(**given | arguments | {"use_cache": False, "return_dict": True})
        for name, value in result.items():
            if name == "logits":
                result[name] = value[:, -count:]
            elif not name.startswith("encoder_"):
                result[name] = tuple(x[..., -count:, :] for x in value)
        return result

    def _filled(self, cache: Any, history: History) -> Any:
        """The caller may hold on to the cache that it gave, and so that one is changed."""
        if cache is None:
            cache = cache_utils.DynamicCache()
            cache = (
                cache_utils.EncoderDecoderCache(cache, cache_utils.DynamicCache()) if self._is_pair else cache
            )
        _own_part(cache).layers = [HistoryLayer(self.steps, history)]
        return cache

    def sample(
        self, ids: torch.Tensor, rules: Any, stops: Any, config: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        """The result of the runtime's loop. None if it cannot do all that is asked."""
        given = {name: x for name, x in _given(kwargs).items() if name not in _TOKENIZERS}
        streamer, cache = given.pop("streamer", None), given.pop(self._cache_name, None)
        mask = given.pop(f"{self._prefix}attention_mask", None)
        positions = given.pop(self._positions_name, None) if self._positions_name else None
        if ids.shape[1] == 0:  # the prompt is in inputs_embeds
            return None
        prompt = {"input": ids.cpu().long(), "mask": None if mask is None else mask.cpu().long()}
        wants = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
        real = (
            torch.ones(ids.shape, dtype=torch.long, device="cpu")
            if prompt["mask"] is None
            else prompt["mask"]
        )
        chosen = settings.for_device_loop(rules, stops, config, real)
        if (
            chosen is None
            or (config.return_dict_in_generate and any(getattr(config, name) for name in wants))
            or getattr(cache, "_is_user_defined", False)
            or (cache is not None and cache.get_seq_length() > 0)
            or real.shape != ids.shape
            or not real[:, -1].all()
            or (positions is not None and ((positions.cpu() - _counted_positions(real)) * real).any())
        ):
            return None
        encoded = self._encoded(None, given) if self._is_pair else ()
        if encoded:
            prompt = {f"decoder_{name}": x for name, x in prompt.items()}
            prompt |= {"input": encoded[0], "mask": encoded[1].cpu() if encoded[1:] else None}
        if not given.keys() <= set(_WITHOUT_EFFECT):
            return None

        def on_tokens(tokens: list[int]) -> bool:
            streamer.put(torch.tensor(tokens))
            return True

        try:
            with self.steps.lent():
                found = run_generation(
                    self.steps.model, prompt, chosen, streamer and on_tokens, self._is_pair
                )
        finally:
            if streamer is not None:
                streamer.end()
        sequences = torch.from_numpy(found)
        if not config.return_dict_in_generate:
            return sequences.to(ids.device)
        if cache is not None:  # as in transformers, it lacks the last token
            seen = sequences[:, :-1].clone()
            real = torch.nn.functional.pad(real, (0, seen.shape[1] - real.shape[1]), value=1)
            self._filled(cache, History(seen, real, _counted_positions(real), encoded))
        kind = (
            generating.GenerateEncoderDecoderOutput if self._is_pair else generating.GenerateDecoderOnlyOutput
        )
        return kind(sequences.to(ids.device), **{self._cache_name: cache})


def members(kind: Any) -> dict[str, Any]:
    """What a subclass of the model's class overrides. transformers looks its loops up in the class."""

    name, has_own = cache_name(kind), kind.generate is not transformers.GenerationMixin.generate

    def without_cache(self: Any, result: Any) -> Any:
        """A model's own `generate` may take the cache apart by layer, as Whisper's does."""
        if not has_own or not isinstance(result, transformers.utils.ModelOutput) or name not in result:
            return result
        getattr(self, STEPPING).withheld = result
        return type(result)(**{k: x for k, x in result.items() if k != name})

    @functools.wraps(kind.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Puts the cache back."""
        stepping = getattr(self, STEPPING)
        try:
            result, inner = kind.generate(self, *args, **kwargs), stepping.withheld
        finally:
            stepping.withheld = None
        if inner is None or type(result) is not type(inner):
            return result
        if not torch.equal(result.sequences.cpu(), inner.sequences.cpu()):
            _own_part(inner[name]).layers = [LostLayer()]
        return type(result)(**{**result, name: inner[name]})

    @functools.wraps(kind._sample)
    def _sample(
        self: Any,
        input_ids: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **kwargs: Any,
    ) -> Any:
        arguments = input_ids, logits_processor, stopping_criteria, generation_config
        # Hooks run around each call of forward, and the runtime's loop makes none.
        result = None if _has_hooks(self) else getattr(self, STEPPING).sample(*arguments, kwargs)
        return without_cache(self, kind._sample(self, *arguments, **kwargs) if result is None else result)

    @functools.wraps(kind._assisted_decoding)
    def _assisted_decoding(self: Any, *args: Any, **kwargs: Any) -> Any:
        return without_cache(self, kind._assisted_decoding(self, *args, **kwargs))

    @functools.wraps(kind._beam_search)
    def _beam_search(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if len(input_ids) > (most := getattr(self, STEPPING).steps.generation.batch):
            raise InputError(
                f"the batch times num_beams is {len(input_ids)}, but the model was compiled for batches of "
                f"up to {most}; pass fewer, or compile it with batch=(1, {len(input_ids)})"
            )
        return without_cache(self, kind._beam_search(self, input_ids, *args, **kwargs))

    def _prepare_cache_for_generation(self: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.cache_implementation in _STATIC_CACHES:  # as the compiled one is
            config.cache_implementation = None
        if config.cache_implementation not in (None, "dynamic"):
            raise InputError(
                f"cache_implementation is '{config.cache_implementation}', but a compiled model has its own "
                "cache; leave that setting out"
            )
        return kind._prepare_cache_for_generation(self, config, *args, **kwargs)

    overrides: list[Any] = [_sample, _assisted_decoding, _beam_search, _prepare_cache_for_generation]
    return {each.__name__: each for each in overrides} | ({"generate": generate} if has_own else {})


def shell_of(model: Model) -> Callable[..., Any]:
    """`generate` of a model that has the file's class and settings, no weights, and the compiled steps."""
    described = json.loads(metadata_of(model)[settings.KEY])
    kind = getattr(transformers, described["class"], None)
    if kind is None:
        raise InputError(f"this transformers has no class {described['class']}; upgrade it")
    with torch.device("meta"):
        shell = kind(kind.config_class.from_dict(described["config"])).eval()
    shell.generation_config = transformers.GenerationConfig.from_dict(described["generation_config"])
    patches.replace_class(shell, **members(kind), device=torch.device("cpu"))
    stepping = vars(shell)[STEPPING] = Stepping(shell, model, None)
    for (layer, name), method in stepping.methods(shell).items():
        vars(layer)[name] = method

    def generate(inputs: Any, kwargs: dict[str, Any]) -> Any:
        name, seed = shell.main_input_name, kwargs.pop("seed", None)
        first = kwargs.pop(name, None) if inputs is None else inputs
        tensors = {k: torch.as_tensor(x) for k, x in kwargs.items() if hasattr(x, "__array__")}
        with stepping.steps.lock, torch.random.fork_rng(enabled=seed is not None):
            stepping.steps.held = None  # the runtime's loop may have run since
            if seed is not None:
                torch.manual_seed(seed)
            source = None if first is None else torch.as_tensor(first)
            like = next((x for x in (source, *tensors.values()) if x is not None), None)
            type(shell).device = torch.device("cpu") if like is None else like.device
            result = shell.generate(source, **kwargs | tensors)
        is_array = first is not None and not isinstance(first, torch.Tensor)
        return result.numpy() if is_array and isinstance(result, torch.Tensor) else result

    return generate
