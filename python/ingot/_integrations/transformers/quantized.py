"""Loads a quantised checkpoint as it ships, without the library that made it."""

from __future__ import annotations

import copy
import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights
from transformers.utils import cached_file

from ..._runtime.errors import CompileError, FileError
from .quantized_layers import Awq, Gptq, Packed, Plain, QuantizedLinear

_MARKS = ("weight_scale", "weight_scale_inv", "qweight")  # a layer with one of these tensors is quantised
# Scales of activations and caches. Ingot finds the first by row, and keeps the second in 16 bits.
_UNUSED = re.compile(
    r".*\.((input|output)_(scale|zero_point)|[qkv]_(scale|zero_point)|activation_scale|weight_shape)"
)


@dataclasses.dataclass(frozen=True)
class Scheme:
    kind: type[QuantizedLinear]
    settings: Mapping[str, Any]
    precision: str | None = None  # that the checkpoint was made to multiply in


def _refuse(what: str) -> NoReturn:
    raise CompileError(
        f"the checkpoint is quantised with {what}, which Ingot does not read; use one in AWQ, GPTQ, fp8, or "
        "compressed-tensors' FP8, W8A8 or W4A16, or the original with weight_precision"
    )


def _names(targets: list[str], name: str) -> bool:
    return any(re.match(each[3:], name) if each.startswith("re:") else each == name for each in targets)


def _compressed(config: Mapping[str, Any], name: str) -> Scheme:
    for key in ("transform_config", "sparsity_config"):
        if config.get(key) and config[key].get("format") != "dense":
            _refuse(f"compressed-tensors' {key}")
    groups = list((config.get("config_groups") or {}).values())
    # A layer's own name goes before its class.
    fitting = [x for x in groups if _names(x["targets"], name)] + [
        x for x in groups if "Linear" in x["targets"]
    ]
    if not fitting or not fitting[0].get("weights"):
        _refuse(f"no scheme for the layer '{name}'")
    weights, inputs = fitting[0]["weights"], fitting[0].get("input_activations") or {}
    kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy")
    form = fitting[0].get("format") or config.get("format")
    is_packed = form == "pack-quantized"
    if (
        (not is_packed and form not in ("naive-quantized", "int-quantized", "float-quantized"))
        or bits not in ((8,) if kind == "float" else (2, 4, 8))
        or config.get("quantization_status", "compressed") != "compressed"
    ):
        _refuse(f"compressed-tensors' format {form}, with {kind} weights of {bits} bits")
    settings = {
        "bits": bits,
        "symmetric": weights.get("symmetric", True),
        "block": weights.get("block_structure"),
    }
    multiplies = (inputs.get("type", "int"), inputs.get("num_bits")) == (kind, 8) == (kind, bits)
    is_whole = strategy in ("tensor", "channel") and settings["symmetric"]
    precision = {"float": "fp8", "int": "int8"}[kind] if multiplies and is_whole else None
    return Scheme(Packed if is_packed else Plain, settings, precision)


def _scheme(config: Mapping[str, Any], name: str) -> Scheme:
    method, bits = str(config.get("quant_method")), config.get("bits", 4)
    if method == "compressed-tensors":
        return _compressed(config, name)
    if method == "fp8":
        block = config.get("weight_block_size")
        return Scheme(Plain, {"block": block}, None if block else "fp8")
    form = str(config.get("checkpoint_format") or config.get("format") or config.get("version") or "").lower()
    if method == "awq" and bits == 4 and form in ("", "gemm") and config.get("zero_point", True):
        return Scheme(Awq, {"bits": 4})
    if (
        method == "gptq"
        and bits in (2, 4, 8)
        and form in ("", "gptq", "gptq_v2")
        and not config.get("dynamic")
    ):
        settings = {
            "bits": bits,
            "symmetric": config.get("sym", True),
            "reorders": config.get("desc_act", False),
        }
        return Scheme(Gptq, settings | {"shift": int(form != "gptq_v2")})
    return _refuse(
        f"{method} ({bits} bits, {form or 'default'} layout)" if method in ("awq", "gptq") else method
    )


def _tensors(source: str) -> dict[str, torch.Tensor]:
    index = cached_file(source, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
    names = (
        set(json.loads(Path(index).read_text())["weight_map"].values()) if index else {"model.safetensors"}
    )
    return {
        key: x for name in names for key, x in safetensors.torch.load_file(cached_file(source, name)).items()
    }


def _check_shapes(name: str, layer: QuantizedLinear) -> None:
    try:
        found = list(copy.deepcopy(layer).to("meta").unpack().levels.shape)
    except KeyError as error:
        raise FileError(f"the checkpoint lacks '{name}.{error.args[0]}', which its scheme needs") from None
    if found != (wanted := [layer.out_features, layer.in_features]):
        raise FileError(f"the checkpoint's '{name}' unpacks to {found}, but its configuration gives {wanted}")


def _replace_layers(
    module: Any, tensors: dict[str, torch.Tensor], config: Mapping[str, Any]
) -> set[str | None]:
    """Takes their tensors out of `tensors`, and gives the precision of each."""
    by_layer: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        by_layer.setdefault(key.rpartition(".")[0], {})[key.rpartition(".")[2]] = tensor
    layers, precisions = dict(module.named_modules()), set()
    for name, own in by_layer.items():
        if own.keys().isdisjoint(_MARKS):
            continue
        if not isinstance(layers.get(name), nn.Linear):
            raise CompileError(f"the checkpoint quantises '{name}', which is no linear layer of its model")
        scheme = _scheme(config, name)
        module.set_submodule(name, layer := scheme.kind(layers[name], own, scheme.settings))
        _check_shapes(name, layer)
        precisions.add(scheme.precision)
    return precisions


def load_quantized(source: str, kind: Any, config: Any) -> tuple[Any, str | None]:
    """The model, and the precision that all its quantised layers were made for, if there is one."""
    quantization = dict(vars(config).pop("quantization_config"))
    if quantization.get("quant_method") != "compressed-tensors":
        _scheme(quantization, "")  # before the weights are fetched
    try:
        tensors = {key: x for key, x in _tensors(source).items() if not _UNUSED.fullmatch(key)}
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise FileError(f"cannot load the weights of '{source}': {error}") from error
    with no_init_weights():  # so the wide weights that are replaced never take memory
        module = getattr(kind, "from_config", None) or kind._from_config
        module = module(config, dtype=config.dtype or torch.float32)
    precisions = _replace_layers(module, tensors, quantization)
    types = {name: x.dtype for name, x in module.named_parameters(remove_duplicate=False)}
    loaded = module.load_state_dict(
        {key: x.to(types.get(key, x.dtype)) for key, x in tensors.items()}, False, True
    )
    if not isinstance(module.get_output_embeddings(), QuantizedLinear):
        module.tie_weights()
    given = {id(x) for name, x in module.named_parameters(remove_duplicate=False) if name in tensors}
    own = module.state_dict(keep_vars=True)
    if missing := [name for name in loaded.missing_keys if id(own[name]) not in given]:
        raise FileError(f"the checkpoint lacks '{missing[0]}', which a {type(module).__name__} needs")
    if module.can_generate() and cached_file(
        source, "generation_config.json", _raise_exceptions_for_missing_entries=False
    ):
        module.generation_config = transformers.GenerationConfig.from_pretrained(source)
    return module.eval(), precisions.pop() if len(precisions) == 1 else None
