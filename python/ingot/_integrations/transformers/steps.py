"""Compiles a model that generates into its entry points: encode, prefill and decode."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from ..._compile import NARROW, compile_entries
from ..._core import graph as core
from ..._runtime import structure
from ..._runtime.build import Entry
from ..._runtime.errors import CompileError
from ..._runtime.model import Model
from ..._runtime.tensors import type_name
from ..._torch.check import Supervised
from ..._torch.export import explained, without_autocast
from ..._torch.state import written_buffers
from ..._torch.trace import trace
from ..._torch.transcribe import Transcriber
from . import longrope, patches, settings
from .cache import State, Traceable, cache_name, decoder_arguments, positions_name, step
from .ranges import Range, Ranges
from .rehearsal import InFloats, rehearse

_CHUNK_TOKENS = 16384  # of a prefill's whole batch, which bounds the arena
_BATCH, _SOURCE, _PROMPT = 2, 7, 5  # of the examples
_CACHE_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
# Of logits, by the coarsest type. Rounding stays far below these, and a wrong position or mask far above.
_TOLERANCES = {torch.bfloat16: 0.15, torch.float16: 0.03, torch.float32: 0.005}


def _transcriber(entry: str, inputs: Sequence[str], state: Sequence[str]) -> type[Transcriber]:
    class EntryTranscriber(Transcriber):
        """The program's last inputs are state, and its results are an output and the state that changes."""

        def __init__(self, program: ExportedProgram, dims: Mapping[str, Any] | None) -> None:
            super().__init__(program, dims)
            self._names = iter([*inputs, *state])
            self._carried: dict[str, core.Value] = {}
            core.ignore_padded_queries(self.graph)

        def _add_input(self, name: str, dtype: torch.dtype, shape: list[Any], order: list[int]) -> core.Value:
            if (name := next(self._names)) in inputs:
                return super()._add_input(name, dtype, shape, order)
            self._carried[name] = core.add_state(self.graph, f"state.{name}", type_name(dtype), shape, None)
            return self._carried[name]

        def _add_weight(self, names: list[str], tensor: Any, swappable: bool, with_value: bool) -> core.Value:
            """Each trace numbers its own constants."""
            own = names if swappable else [f"{entry}.{name}" for name in names]
            return super()._add_weight(own, tensor, swappable, with_value)

        def add_outputs(self) -> structure.Tree:
            if changed := list(written_buffers(self.program)):
                raise CompileError(
                    f"the model changes its buffer '{changed[0]}' as it generates, and Ingot generates only "
                    "with a cache of keys and values; compile its forward with ingot.compile and "
                    "use_cache=False"
                )
            results = [self.values[spec.arg.name] for spec in self.program.graph_signature.output_specs]
            output, written = pytree.tree_unflatten(results, self.program.call_spec.out_spec)
            self.graph.output("encoded" if entry == "encode" else "logits", output)
            for name, value in written.items():
                core.update_state(self.graph, self._carried[name], value)
            return {"port": 0}

    return EntryTranscriber


def _source_example(module: Any, lengths: Range) -> State:
    """What the encoder takes. Only text varies in length."""
    name, config = module.main_input_name, module.get_encoder().config
    if name == "input_ids":
        length = min(max(_SOURCE, lengths[0]), lengths[1])
        ids = torch.arange(_BATCH * length).view(_BATCH, length) % config.vocab_size
        mask = torch.arange(length) < torch.tensor([[length], [(length + 1) // 2]])
        return {name: ids, "attention_mask": mask.long()}
    if name == "pixel_values" and hasattr(config, "image_size"):
        sides = config.image_size if isinstance(config.image_size, (list, tuple)) else [config.image_size] * 2
        shape = [config.num_channels, *sides]
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        shape = [config.num_mel_bins, 2 * config.max_source_positions]
    else:
        raise CompileError(
            f"the encoder of {type(module).__name__} takes {name}, whose size its configuration does not "
            "give; compile the encoder and the decoder with ingot.compile and use_cache=False"
        )
    return {name: torch.randn(_BATCH, *shape, generator=torch.Generator().manual_seed(0)).to(module.dtype)}


@dataclasses.dataclass
class Probe:
    """A short generation in PyTorch. It shows what the cache holds, and what the compiled steps must give."""

    source: State
    ids: torch.Tensor  # all but the last are the prompt
    mask: torch.Tensor
    encoded: torch.Tensor | None
    logits: list[torch.Tensor]  # after the prompt, and after the last token
    cache: Any
    output_class: str
    dtype: torch.dtype
    positions_as: str | None

    @classmethod
    def run(cls, module: Any, longest: int, lengths: Range) -> Probe:
        is_pair, device = module.config.is_encoder_decoder, module.device
        source = {k: x.to(device) for k, x in _source_example(module, lengths).items()} if is_pair else {}
        length, vocabulary = min(_PROMPT + 1, longest), module.config.get_text_config(decoder=True).vocab_size
        ids = (torch.arange(_BATCH * length, device=device).view(_BATCH, length) * 7 + 3) % vocabulary
        mask = torch.ones_like(ids)
        with explained(f"run {type(module).__name__} with a cache"), without_autocast(), Supervised():
            positions_as = positions_name(module)
            mask[1, : 0 if is_pair and not positions_as else (length - 1) // 2] = 0
            positions, name = (mask.cumsum(1) - 1).clamp(min=0), cache_name(type(module))
            encoded = module.get_encoder()(**source, return_dict=True).last_hidden_state if is_pair else None
            more = {k: x for k, x in source.items() if k == "attention_mask"}
            more |= {"encoder_outputs": BaseModelOutput(encoded)} if is_pair else {}
            logits = []
            for part in (slice(0, length - 1), slice(length - 1, length)):
                arguments = decoder_arguments(
                    module, ids[:, part], mask[:, : part.stop], positions[:, part], positions_as
                )
                result = module.forward(**arguments, **more, use_cache=True, return_dict=True)
                logits.append(result.logits[:, -1].float().cpu())
                more[name] = result.get(name)
        return cls(
            source, ids, mask, encoded, logits, more[name], type(result).__name__, module.dtype, positions_as
        )

    def kept(self) -> State:
        """What the state holds of the encoder."""
        found = {"encoded": self.encoded, "encoded_mask": self.source.get("attention_mask")}
        return {name: x for name, x in found.items() if x is not None}


def _state_example(module: Any, probe: Probe, longest: int, dtype: torch.dtype | None) -> State:
    """Only its shapes and types matter."""
    is_pair = isinstance(probe.cache, cache_utils.EncoderDecoderCache)
    caches = {"cache": probe.cache}
    if is_pair:
        caches = {"cache": probe.cache.self_attention_cache, "cross": probe.cache.cross_attention_cache}
    like = probe.ids
    state = {"length": like.new_zeros(()), "padding": like.new_zeros(_BATCH)}
    state["is_padding"] = like.new_zeros(_BATCH, longest, dtype=torch.bool)
    for prefix, cache in caches.items():
        layers = getattr(cache, "layers", [cache])
        if other := {type(layer).__name__ for layer in layers if type(layer) not in _PLAIN_LAYERS}:
            raise CompileError(
                f"{type(module).__name__} keeps a {min(other)} between tokens, and Ingot generates only "
                "with a cache of keys and values; compile its forward with ingot.compile and "
                "use_cache=False"
            )
        for i, layer in enumerate(layers):
            for name in ("keys", "values") if layer.keys is not None else ():
                x = getattr(layer, name)
                rows = longest if prefix == "cache" else x.shape[2]
                state[f"{prefix}.{i}.{name}"] = x.new_empty(
                    _BATCH, x.shape[1], rows, x.shape[3], dtype=dtype, device="meta"
                )
    return state


def _entry(
    name: str, module: Any, function: Callable[..., Any], inputs: State, state: State, axes: Any
) -> Entry:
    """`axes` gives the dynamic ones of a tensor by its name, each as a name and a range."""
    found = {key: axes(key, x) for key, x in (inputs | state).items()}
    dims = {dim: bounds for each in found.values() for dim, bounds in each.values()}
    symbols = {dim: Dim(dim, min=low, max=high) for dim, (low, high) in dims.items() if low < high}

    def sized(key: str, x: torch.Tensor) -> torch.Tensor:
        """Kernels are tuned for the examples: one sequence, and long."""
        sizes = {axis: low if dim == "batch" else high for axis, (dim, (low, high)) in found[key].items()}
        return x.new_empty([sizes.get(axis, size) for axis, size in enumerate(x.shape)], device=module.device)

    def call(tensors: list[torch.Tensor]) -> Any:
        named = dict(zip(found, tensors, strict=True))
        return function(*({key: named[key] for key in each} for each in (inputs, state)))

    examples = [sized(key, x) for key, x in (inputs | state).items()]
    shapes = [
        {axis: symbols[dim] for axis, (dim, _) in each.items() if dim in symbols} for each in found.values()
    ]
    transcriber = _transcriber(name, list(inputs), list(state))
    graph, _, _ = trace(Traceable(module, call), (examples,), {}, (shapes,), {}, False, transcriber)
    if guards := core.guards_of(graph):
        raise CompileError(
            f"{type(module).__name__} can {name} only where {guards[0]}; narrow `batch` or `tokens` to that"
        )
    return Entry(name, graph)


def _entries(
    module: Any, probe: Probe, batch: Range, longest: int, source: Range, precision: str
) -> list[Entry]:
    chunk = min(longest, max(_CHUNK_TOKENS // batch[1], 64))
    has_text = "attention_mask" in probe.source

    def axes_for(name: str) -> Callable[[str, torch.Tensor], Any]:
        def axes(key: str, x: torch.Tensor) -> dict[int, tuple[str, Range]]:
            found = {0: ("batch", batch)} if x.dim() else {}
            if has_text and (name == "encode" or key.startswith(("encoded", "cross."))):
                found[2 if key.startswith("cross.") else 1] = "source", source
            elif name == "prefill" and key in ("input_ids", "attention_mask"):
                found[1] = "chunk", (1, chunk)
            return found

        return axes

    def encode(inputs: State, _: State) -> tuple[Any, State]:
        return module.get_encoder()(**inputs, return_dict=True).last_hidden_state, {}

    def advance(inputs: State, state: State) -> tuple[Any, State]:
        given = {key.removeprefix("new_"): x for key, x in inputs.items()}
        return step(module, state, inputs["input_ids"], given, probe.positions_as)

    is_widest = precision in NARROW and probe.dtype == torch.float32  # what stays wide is then bf16
    state = _state_example(module, probe, longest, _CACHE_TYPES.get("bf16" if is_widest else precision))
    prompt = {"input_ids": probe.ids, "attention_mask": probe.mask}
    entries = []
    if probe.encoded is not None:
        entries.append(_entry("encode", module, encode, probe.source, {}, axes_for("encode")))
        kept = probe.kept()
        state, prompt = state | kept, prompt | {f"new_{key}": x for key, x in kept.items()}

    def prefill_axes(key: str, x: torch.Tensor) -> Any:
        return axes_for("prefill")(key.removeprefix("new_"), x)

    entries.append(_entry("prefill", module, advance, prompt, state, prefill_axes))
    entries.append(
        _entry("decode", module, advance, {"input_ids": probe.ids[:, :1]}, state, axes_for("decode"))
    )
    return entries


def _difference(found: list[torch.Tensor], expected: list[torch.Tensor], limit: float) -> str | None:
    for name, got, wanted in zip(("the prompt", "the next token"), found, expected, strict=True):
        finite = wanted.isfinite()
        error = float((got - wanted)[finite].norm() / wanted[finite].norm())
        if wanted[finite].any() and not error <= limit:
            return f"after {name} of a short example, the logits differ by {error:.2g} of their size"
    return None


def check_static_cache(module: Any, probe: Probe, longest: int, source: Range) -> None:
    """Refuses a model that computes something else once its cache has the full length from the start."""
    is_half = probe.dtype.itemsize < 4  # a limit that allowed for its rounding would pass a wrong mask
    with InFloats() if is_half else contextlib.nullcontext():
        probe = Probe.run(module, longest, source) if is_half else probe
        example = _state_example(module, probe, longest, None)
        given = {"attention_mask": probe.mask[:, :-1]} | probe.kept()
        with explained(f"run {type(module).__name__} with a static cache"), without_autocast(), Supervised():
            logits = rehearse(module, example, probe.ids, given, probe.positions_as)
    if found := _difference(logits, probe.logits, _TOLERANCES[torch.float32]):
        raise CompileError(
            f"{type(module).__name__} computes something else with a static cache of {longest} tokens, which "
            f"Ingot generates with: {found}. If its attention has a window, set tokens to the window's size "
            "or less; otherwise compile its forward with ingot.compile and use_cache=False"
        )


def check_steps(model: Model, probe: Probe, precision: str | None) -> None:
    """Refuses a model whose compiled steps differ from its own, as where it ignores the static cache."""
    if model.device in (None, "emulator"):  # which takes minutes for a real model
        return
    assert model.generation is not None
    low, high = model.entry("decode").dims.get("batch", (model.generation.batch,) * 2)
    rows = torch.arange(min(max(_BATCH, low), high)).remainder(_BATCH).flip(0)
    ids, mask = probe.ids.cpu()[rows], probe.mask.cpu()[rows]
    source = [x.cpu()[rows] for x in probe.source.values()]
    encoded = [model.entry("encode")(*source), *source[1:]] if source else []
    found = [model.entry("prefill")(ids[:, :-1], mask[:, :-1], *encoded), model.entry("decode")(ids[:, -1:])]
    model.reset()
    kinds = {probe.dtype, _CACHE_TYPES.get(precision or ""), torch.float16 if precision == "tf32" else None}
    limit = next((x for dtype, x in _TOLERANCES.items() if dtype in kinds), _TOLERANCES[torch.float32])
    if difference := _difference(found, [x[rows] for x in probe.logits], limit):
        raise CompileError(
            f"the compiled steps do not compute what the model does: {difference}. Its cache may work in a "
            "way that Ingot does not follow; please report it. check=False skips this comparison"
        )


def compile_steps(
    module: Any,
    ranges: Ranges,
    notes: Mapping[str, str],
    options: Mapping[str, Any],
    after_probe: Callable[[], None] = lambda: None,
) -> tuple[Model, Callable[[], None]]:
    """The model, whose weights are unset, and the check to run once they are set.

    From `after_probe` on, the module's own weights need not be on the GPU.
    """
    given = {name: x for name, x in options.items() if name != "check" and x is not None}
    if given.pop("remove_padding", False):
        raise CompileError("remove_padding is for encoders; leave it out for a model that generates")
    batch, source = ranges.declared["batch"], ranges.declared["tokens"]
    longest = ranges.declared["decoder_tokens" if module.config.is_encoder_decoder else "tokens"][1]
    if longest < 2:
        raise CompileError("tokens counts the prompt and the answer together; make it 2 or more")
    probes = []

    def make_entries(precision: str) -> tuple[list[Entry], dict[str, str]]:
        whole = patches.plain_copy(module, keeps_adapters=True)
        probes.append(probe := Probe.run(whole, longest, source))
        if options.get("check"):
            check_static_cache(whole, probe, longest, source)
        del whole  # it would keep buffers on the GPU
        after_probe()
        twin = patches.plain_copy(module)
        longrope.fix_frequencies(twin, longest)
        stored = settings.stored_with(twin, probe.output_class, batch[1], longest)
        return _entries(twin, probe, batch, longest, source, precision), {**notes, **stored}

    model = compile_entries(module, make_entries, **given)

    def check() -> None:
        is_narrow = options.get("precision") in NARROW or options.get("weight_precision")
        if options.get("check") and not is_narrow:  # which is meant to differ
            check_steps(model, probes[0], options.get("precision"))

    return model, check
