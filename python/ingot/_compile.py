"""`ingot.compile`: imports a source with its front end, builds the graph, and checks the result."""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib.util
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _core
from ._runtime.build import Entry, Report, build, choose_target, option_text, progress
from ._runtime.calibration import calibrator
from ._runtime.errors import CompileError
from ._runtime.files import check_source, path_text
from ._runtime.model import Model, plan_of
from ._runtime.tensors import gpu_of

if TYPE_CHECKING:
    from ._torch.trace import Example

log = logging.getLogger("ingot")

# transformers and diffusers list layers to keep in fp32 in these attributes. Most only need bf16's range.
_DECLARED = {
    "fp16": ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),
    **dict.fromkeys(("bf16", "fp8", "int8"), ("_keep_in_fp32_modules_strict",)),
}
NARROW = ("fp8", "int8")  # of `precision`
WIDE_LAYERS = "_ingot_wide_layers"  # a module's attribute: those that its checkpoint did not quantise
_NARROW_VALUE = re.compile(r": (float8_e4m3fn|fixed8)\[| = dequantize\(|is_narrow=true")


def _declared_layers(module: Any, precision: str) -> Iterator[str]:
    """Those whose weights are 16-bit already have nothing to keep."""
    float32 = sys.modules["torch"].float32
    for prefix, owner in module.named_modules():
        names = [name for key in _DECLARED.get(precision, ()) for name in getattr(owner, key, None) or ()]
        for path, layer in owner.named_modules(prefix=prefix) if names else ():
            is_named = any(f".{path}".endswith(f".{name}") for name in names)
            if is_named and any(weight.dtype == float32 for weight in layer.parameters()):
                yield glob.escape(path)


def _names(asked: Sequence[str]) -> list[str]:
    return [asked] if isinstance(asked, str) else [str(layer) for layer in asked]


def _present(layers: Iterable[str], graphs: list[_core.graph.Graph]) -> list[str]:
    return [path for path in layers if any(_core.probe.has_layer(graph, path) for graph in graphs)]


def declared_layers(module: Any, graphs: list[_core.graph.Graph], precision: str) -> list[str]:
    return _present(dict.fromkeys(_declared_layers(module, precision)), graphs)


def _kept_layers(
    source: Any, graphs: list[_core.graph.Graph], precision: str, asked: Sequence[str]
) -> list[str]:
    """What the caller asks for, and what a module declares for itself."""
    kept = _names(asked)
    if hasattr(source, "named_modules"):
        kept += [path for path in declared_layers(source, graphs, precision) if path not in kept]
    return kept


def _device_of_examples(target: str, examples: list[Any]) -> str:
    """The GPU that the examples are on, if it fits: that is where later inputs will be too."""
    used = [gpu for tensor in examples if (gpu := gpu_of(tensor))]
    if not used or target == "cpu":  # listing GPUs opens their driver, which a later fork could not use
        return ""
    fitting = [device for device, _, kind, _ in _core.list_gpus() if target in _core.targets_for(kind)]
    return used[0] if used[0] in fitting else ""


def _running_pytorch(target: str) -> contextlib.AbstractContextManager[None]:
    if target != "cpu":
        return contextlib.nullcontext()
    from ._torch.driver import driver_left_alone

    return driver_left_alone()


def _suggest_precision(model: Model) -> None:
    """Below a gigaflop a run is mostly launches. A model that mixes types has chosen them."""
    plan = plan_of(model)
    if any(tensor[1] in ("float16", "bfloat16") for tensor in (*plan.inputs, *plan.weights)):
        return
    products = [launch for launch in plan.launches_at({}) if launch["operations"]]
    if all(x["arithmetic"] == "fp32" for x in products) and sum(x["operations"] for x in products) >= 1e9:
        log.warning(
            "Ingot multiplies in fp32, as this model does. precision='fp16', 'bf16' or, on NVIDIA, 'tf32' is "
            "several times faster; pass precision='fp32' to say that this is intended"
        )


def _narrow_recipe(
    source: Any, graphs: list[_core.graph.Graph], weight_precision: str | None, keep_16bit: Sequence[str]
) -> dict[str, Any]:
    declared = map(glob.escape, getattr(source, WIDE_LAYERS, ()))
    return {
        "weight_precision": option_text(weight_precision),
        "keep_16bit": _names(keep_16bit) + _present(declared, graphs),
    }


def _has_narrow_types(recipe: Mapping[str, Any]) -> bool:
    return recipe["precision"] in NARROW or bool(recipe["weight_precision"])


def _say_if_all_is_wide(model: Model, recipe: Mapping[str, Any]) -> None:
    graphs = (model.entry(name).graph_text for name in model.entries)
    if _has_narrow_types(recipe) and not any(_NARROW_VALUE.search(each) for each in graphs):
        log.warning(
            "no layer of this model uses %s: each is first, last, kept, or too small to gain",
            recipe["weight_precision"] or recipe["precision"],
        )


def transcribe(
    source: Any,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    dims: Any,
    with_weights: bool,
    target: str = "cpu",
    kind: Callable[..., Any] | None = None,
) -> tuple[_core.graph.Graph, dict[str, str], Example | None]:
    if isinstance(source, _core.graph.Graph):
        if dynamic_shapes is not None or dims:
            raise CompileError("a Graph declares its own dimensions; leave out dynamic_shapes and dims")
        return source, {}, None
    if not isinstance(dims or {}, Mapping):
        raise CompileError(f"dims is {dims!r}; give a dict such as {{'batch': (1, 64)}}")
    is_path = isinstance(source, (str, os.PathLike))
    if (is_path and path_text(source).lower().endswith(".onnx")) or type(source).__name__ == "ModelProto":
        if dynamic_shapes is not None:
            raise CompileError("an ONNX model has its dynamic shapes already; bound them with dims")
        if importlib.util.find_spec("onnx") is None:
            raise CompileError("compiling an ONNX model needs onnx; run: pip install 'ingot-compiler[onnx]'")
        from . import _onnx

        return _onnx.transcribe(source, dims), {}, None
    if is_path:
        check_source(path_text(source))
    if importlib.util.find_spec("torch") is None:
        raise CompileError("compiling this source needs PyTorch; run: pip install 'ingot-compiler[torch]'")

    from ._torch.patches import tracer_lock
    from ._torch.trace import trace
    from ._torch.transcribe import Transcriber

    with _running_pytorch(target), tracer_lock():
        return trace(source, args, kwargs, dynamic_shapes, dims, with_weights, kind or Transcriber)


def compile_with(
    source: Any,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dims: Mapping[str, tuple[int, int] | str] | None = None,
    target: str | None = None,
    precision: str | None = None,
    device: Any = None,
    keep_fp32: Sequence[str] = (),
    remove_padding: bool = False,
    calibration: Iterable[Any] | None = None,
    weight_precision: str | None = None,
    keep_16bit: Sequence[str] = (),
    drop_wide_weights: bool = False,
    check: bool = False,
    with_weights: bool = True,
    lent_weights: dict[str, Any] | None = None,
    keeps_state: bool = True,
    dump: Callable[[str, str], None] | None = None,
    notes: Mapping[str, str] | None = None,
    optimize: bool = True,
    choose: Callable[[list[str]], int] | None = None,
    shortlist: int | None = None,
) -> Model:
    """`compile`, which can also leave a module's weights unset or share those of `lent_weights`, give `dump`
    each stage's name and graph, and keep `notes` in the file's metadata. `keeps_state` is false where the
    module's own buffers stay in use.

    The last three options are for tests: to skip the passes, pick candidates, or limit how many are timed.
    """
    precision = option_text(precision)
    chosen = choose_target(target, precision, device)
    started = time.monotonic()
    graph, metadata, example = transcribe(source, args, kwargs, dynamic_shapes, dims, with_weights, chosen)
    kept = _kept_layers(source, [graph], precision, keep_fp32)
    # So that `ingot verify` can compile the source again in the same way.
    recipe = {"precision": precision, "keep_fp32": kept, "remove_padding": bool(remove_padding)}
    recipe |= _narrow_recipe(source, [graph], weight_precision, keep_16bit)
    metadata = {**metadata, **(notes or {}), "options": json.dumps(recipe)}
    if device is None:
        device = _device_of_examples(chosen, [*(args or ()), *(kwargs or {}).values()])
    options = {**recipe, "optimize": optimize, "choose": choose, "dump": dump, "metadata": metadata}
    options |= {"drop_wide_weights": bool(drop_wide_weights), "lent_weights": lent_weights}
    build_with = functools.partial(build, target=chosen, device=option_text(device), **options)

    def build_whole(report: Report) -> Model:
        calibrate = None if calibration is None else calibrator(calibration, report)
        return build_with(graph, progress=report, shortlist=shortlist, calibrate=calibrate)

    if not check or example is None or not with_weights:
        with progress() as report:
            model = build_whole(report)
    else:
        from ._torch.check import Check

        with _running_pytorch(chosen), Check(example, precision, started) as comparison:
            with progress() as report:
                model = comparison.alongside(build_whole, report)
            # Without its padding or in narrow types, the model is meant to differ from the module.
            differs = remove_padding or _has_narrow_types(recipe)
            comparison.finish(model, None if differs else lambda part: build_with(part, shortlist=0))
    if model.state and not keeps_state:
        raise CompileError(
            f"forward writes the buffer '{model.state[0].name.removeprefix('state.')}', which PyTorch's "
            "code would no longer see; compile this model with ingot.compile, which keeps state"
        )
    if not precision:
        _suggest_precision(model)
    _say_if_all_is_wide(model, recipe)
    return model


def compile_entries(
    module: Any,
    make_entries: Callable[[str], tuple[list[Entry], Mapping[str, str]]],
    *,
    target: str | None = None,
    precision: str | None = None,
    device: Any = None,
    keep_fp32: Sequence[str] = (),
    calibration: Iterable[Any] | None = None,
    weight_precision: str | None = None,
    keep_16bit: Sequence[str] = (),
    **options: Any,
) -> Model:
    """Several entry points over a module's weights. `make_entries` traces them for a precision, and gives the
    metadata. The other options are those of `_core.compile`."""
    from ._torch.patches import tracer_lock

    if calibration is not None:
        raise CompileError(
            "a model that generates finds each token's scales as it runs; leave out calibration"
        )
    precision = option_text(precision)
    chosen = choose_target(target, precision, device)
    with _running_pytorch(chosen), tracer_lock():
        entries, metadata = make_entries(precision)
    graphs = [entry.graph for entry in entries]
    kept = _kept_layers(module, graphs, precision, keep_fp32)
    device = option_text(_device_of_examples(chosen, list(module.parameters())) if device is None else device)
    recipe = {
        "precision": precision,
        "keep_fp32": kept,
        **_narrow_recipe(module, graphs, weight_precision, keep_16bit),
    }
    options |= {**recipe, "metadata": {**metadata, "options": json.dumps(recipe)}}
    with progress() as report:
        model = build(entries, target=chosen, device=device, progress=report, **options)
    _say_if_all_is_wide(model, recipe)
    return model


def compile(
    source: Any,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    dims: Mapping[str, tuple[int, int] | str] | None = None,
    target: str | None = None,
    precision: str | None = None,
    device: Any = None,
    keep_fp32: Sequence[str] = (),
    remove_padding: bool = False,
    calibration: Iterable[Any] | None = None,
    weight_precision: str | None = None,
    keep_16bit: Sequence[str] = (),
    drop_wide_weights: bool = False,
    check: bool = True,
) -> Model:
    """Compiles a model ahead of time.

    Args:
        source: An `nn.Module`, an `ExportedProgram`, an `onnx.ModelProto`, the path of a .pt2 or .onnx
            file, or an `ingot.Graph`.
        args, kwargs, dynamic_shapes: As for `torch.export.export`. Only a module needs them.
        dims: Inclusive bounds on named dimensions, such as `{"batch": (1, 64)}`.
        target: "cpu", "sm_80", "sm_90", "gfx90a" or "gfx942". By default the best for this machine. None
            needs a GPU to compile.
        precision: "fp16", "bf16" or "fp32" converts the inside of the model; inputs and outputs keep their
            types. "tf32x3" and "tf32" let fp32 use tensor cores. "fp8" and "int8" multiply in 8 bits. By
            default the model's own types.
        device: "cuda:N", "hip:N", "cpu" or "emulator". By default a GPU that fits the target. With none, the
            model can be saved and inspected, and calling it says why it cannot run.
        keep_fp32: Layers that "fp16" and "bf16" leave alone, with all inside them: paths, bare names such as
            "wo", or globs such as "blocks.*.mlp".
        remove_padding: Runs an encoder only on the tokens that its attention mask marks as real. Padded
            positions of the outputs are then zero.
        calibration: For "fp8" and "int8": batches of real inputs, each like `args` or a dict like `kwargs`.
            They fix the scales of activations, which is faster than finding one for each row in every run.
        weight_precision: "int8", "fp8" or "int4", for the weights of linear layers. Activations keep their
            type.
        keep_16bit: Layers that 8 and 4 bits leave alone, named as in `keep_fp32`.
        drop_wide_weights: Rounds weights now and keeps only their narrow form, for a smaller file. Those
            weights cannot be set afterwards.
        check: Runs a module on the example inputs, and refuses it if the trace or the compiled model differs
            from it by more than rounding explains.
    """
    return compile_with(**locals())
