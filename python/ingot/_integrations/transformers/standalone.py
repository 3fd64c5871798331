"""Compiles a model into an `ingot.Model` of its own, which can be saved."""

import inspect
import json
import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from ... import _core
from ..._compile import WIDE_LAYERS
from ..._runtime.build import choose_target
from ..._runtime.errors import CompileError
from ..._runtime.model import Model, metadata_of
from ..modules import weights
from ..modules.calls import Arguments
from . import examples, loading, patches, soundness
from .method import Method
from .notes import notes_for
from .ranges import Ranges
from .steps import compile_steps


def _module_of(source: Any) -> Any:
    if isinstance(source, transformers.PreTrainedModel):
        if source._forward_hooks or source._forward_pre_hooks:
            raise CompileError(
                f"{type(source).__name__} has a hook, which a file cannot hold; remove it, or use accelerate"
            )
        return source
    inner = ", ".join(type(each).__name__ for each in soundness.models_in(source))
    raise CompileError(
        f"a {type(source).__name__} is not a model of transformers; pass "
        + (f"the {inner} inside it, or accelerate it" if inner else "such a model, its name or its folder")
    )


def _load(source: str, options: dict[str, Any]) -> Any:
    """A checkpoint that was made to multiply in 8 bits does so, where the target can."""
    module, precision = loading.load_model(source)
    if precision and not options.get("precision") and not options.get("weight_precision"):
        target = choose_target(options.get("target"), "", options.get("device"))
        if all(row[f"has_{precision}"] for row in _core.gpu_targets() if row["name"] == target):
            options["precision"] = precision
            wide = [name for name, layer in module.named_modules() if isinstance(layer, torch.nn.Linear)]
            vars(module)[WIDE_LAYERS] = tuple(wide)
    return module


def _tokenizer_of(module: Any, given: Any) -> Any:
    if isinstance(given, (str, os.PathLike)):
        return loading.load_tokenizer(os.fspath(given), is_required=True)
    if given is not None:
        return getattr(given, "tokenizer", given)  # a processor has one
    has_text = module.can_generate() or "input_ids" in inspect.signature(module.forward).parameters
    return loading.load_tokenizer(module.name_or_path, is_required=False) if has_text else None


def _compile_forward(
    module: Any, ranges: Ranges, example: Any, tokenizer: Any, options: dict[str, Any]
) -> Model:
    twin = patches.twin_for(module, "forward")
    method = Method(
        twin.forward,
        module.config,
        ranges,
        torch.device("cpu"),
        lambda form, call: form.compile(twin, call, options),
    )
    if (example := examples.given(example, options)) is not None:
        return method.for_all_sizes(dict(example))

    def compile_for(arguments: Arguments) -> Model:
        """A file serves one form of call, so it takes what its tokenizer gives."""
        names = getattr(tokenizer, "model_input_names", None)
        if names and "input_ids" in arguments:
            arguments.pop("token_type_ids", None)
            if "token_type_ids" in names:
                arguments["token_type_ids"] = torch.zeros_like(arguments["input_ids"])
        return method.for_all_sizes(arguments)

    model = examples.with_usual_call(module, ranges, compile_for)
    if model is None:
        raise CompileError(
            f"cannot tell the inputs of {type(module).__name__} from its configuration; give "
            "ingot.transformers.compile an example call, as in kwargs=processor(..., return_tensors='pt')"
        )
    return model


def compile_model(
    source: Any,
    batch: Any = None,
    tokens: Any = None,
    tokenizer: Any = None,
    dims: Any = None,
    kwargs: Any = None,
    **options: Any,
) -> Model:
    """The options are those of `compile_with`."""
    module = _load(source, options) if isinstance(source, str) else _module_of(source)
    soundness.describe(module)
    has_images = "pixel_values" in inspect.signature(module.forward).parameters
    if has_images and kwargs is None and isinstance(dims or {}, Mapping):
        dims = {**loading.image_sides(module.name_or_path), **(dims or {})}
    ranges = Ranges.parse(module, batch, tokens, dims)
    tokenizer = _tokenizer_of(module, tokenizer)
    notes, generates = notes_for(tokenizer), module.can_generate() and kwargs is None
    names, host = set(weights.versions(module, 1)), torch.device("cpu")
    if options.get("drop_wide_weights"):  # which the compile itself rounds
        options["lent_weights"] = weights.loans(module, 1, names, host)
    if generates:
        model, check = compile_steps(module, ranges, notes, options)
    else:
        model = _compile_forward(module, ranges, kwargs, tokenizer, options | {"notes": notes})
    names -= set(json.loads(metadata_of(model).get("dropped_weights", "[]")))
    if isinstance(source, str):  # nobody else has the module, so nothing will write to it
        weights.lend(module, 1, names, host, [model])
    else:
        with torch.no_grad():
            model.set_weights(dict(weights.values(module, 1, names, host)))
    if generates:
        check()
    return model
