"""A model under `ingot verify`, with what it takes to build its reference and its variants."""

from __future__ import annotations

import dataclasses
import json
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from .._compile import NARROW, compile_with, transcribe
from .._core import probe
from .._core.graph import Graph
from .._runtime.build import locate_nvrtc
from .._runtime.errors import CompileError, InputError
from .._runtime.files import path_text
from .._runtime.model import Model, fill_unset, load, metadata_of, plan_of

# By the coarsest arithmetic in the model. A sound BERT stays several times below them.
_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "tf32": 1e-2, "fp8": 0.15, "int8": 0.15, "int4": 0.4}
_FP32_TOLERANCE = 1e-4

Bounds = Mapping[str, tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The options of a compile that change its results."""

    precision: str = ""
    keep_fp32: tuple[str, ...] = ()
    remove_padding: bool = False
    weight_precision: str = ""
    keep_16bit: tuple[str, ...] = ()

    @property
    def narrow_type(self) -> str:
        return self.precision if self.precision in NARROW else self.weight_precision


def recipe_of(model: Model) -> Recipe:
    stored = json.loads(metadata_of(model).get("options", "{}"))
    fields: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}
    return Recipe(**fields)


def _imported(path: str, bounds: Bounds) -> Graph:
    return transcribe(path, (), None, None, dict(bounds) or None, True)[0]


def _with_weights(model: Model, weights: Sequence[str]) -> Model:
    if weights:
        model.set_weights(weights)
    return model


@dataclasses.dataclass(frozen=True)
class Subject:
    model: Model
    graph: Graph  # as optimised, with the model's weights
    source: Graph | None  # as imported
    weights: Sequence[str]  # checkpoints that replace weights in every model made here
    prefill: Graph | None = None  # for an entry that follows a prompt
    prompt: Sequence[Mapping[str, Any]] = ()  # the inputs of each call of that
    calls: int = 1  # from a reset, of which the last is compared

    @staticmethod
    def of_source(
        path: str,
        bounds: Bounds,
        recipe: Recipe,
        target: str | None,
        device: str | None,
        weights: Sequence[str],
        calibration: Sequence[str] | None = None,
    ) -> Subject:
        source = _imported(path, bounds)
        model = compile_with(source, target=target, device=device, calibration=calibration, **vars(recipe))
        if calibration:  # only a file has the scales beside the source's weights
            with tempfile.NamedTemporaryFile(suffix=".ingot") as file:
                model.save(file.name)
                return Subject(
                    _with_weights(model, weights), probe.graphs_in_file(file.name)[0], source, weights
                )
        return Subject(
            _with_weights(model, weights), probe.graph_of_plan(plan_of(model), source), source, weights
        )

    @staticmethod
    def of_file(
        path: str,
        source_path: str | None,
        bounds: Bounds,
        device: str | None,
        weights: Sequence[str],
        entry: str | None = None,
    ) -> Subject:
        model = load(path, device)
        model = model.entry(entry) if entry else model
        graphs = dict(zip(model.entries, probe.graphs_in_file(path_text(path)), strict=True))
        graph, source = graphs[plan_of(model).entry], None
        if source_path is not None:
            try:
                source = _imported(source_path, {**model.dims, **bounds})
            except CompileError:
                # A model that was compiled from a module has other names for its dimensions.
                source = _imported(source_path, bounds)
            fill_unset(model, graph, source)
        return Subject(_with_weights(model, weights), graph, source, weights, graphs.get("prefill"))

    @property
    def recipe(self) -> Recipe:
        return recipe_of(self.model)

    def half_type(self) -> str | None:
        types = {dtype for _, _, dtype, _, _ in probe.values(self.graph)}
        types |= {port.dtype for port in self.model.outputs}
        return next((dtype for dtype in ("bfloat16", "float16") if dtype in types), None)

    def usual_tolerance(self) -> float:
        asked = {"fp16": "float16", "bf16": "bfloat16"}.get(self.recipe.precision, self.recipe.precision)
        return max(
            _TOLERANCES.get(each or "", _FP32_TOLERANCE)
            for each in (asked, self.half_type(), self.recipe.narrow_type)
        )

    def run(self, model: Model, inputs: list[Any]) -> list[Any]:
        """Every model starts from the same state, whatever it has run before."""
        model.reset()
        for chunk in self.prompt:
            model.entry("prefill").run(chunk)
        return [model.run(inputs) for _ in range(self.calls)][-1]

    def on_cpu(self, graph: Graph, outputs_like: Model | None = None) -> Model:
        """Evaluates a graph as it is."""
        metadata = plan_of(outputs_like).metadata if outputs_like else {}
        counted = {key: metadata[key] for key in ("counted_outputs",) if key in metadata}
        others = {"prefill": probe.widened(self.prefill)} if self.prefill and self.prompt else {}
        return _with_weights(Model(probe.engine(graph, others, "cpu", "", "cpu", counted)), self.weights)

    def on_device(self, graph: Graph) -> Model:
        """Runs a graph as it is, where and how the model runs."""
        locate_nvrtc()
        others = {"prefill": self.prefill} if self.prefill and self.prompt else {}
        engine = probe.engine(
            graph, others, self.model.target, self.recipe.precision, self.model.device or "", {}
        )
        return _with_weights(Model(engine), self.weights)

    def unfused(self) -> tuple[Graph, Model]:
        """The source before any pass, unless it needs them to remove padding, which changes the results."""
        assert self.source is not None
        removes = self.recipe.remove_padding
        plain = compile_with(self.source, target="cpu", optimize=removes, remove_padding=removes)
        return probe.graph_of_plan(plan_of(plain), self.source), plain

    def reference(self) -> Model:
        graph, like = (self.graph, self.model) if self.source is None else self.unfused()
        for role in ("inputs", "outputs"):
            ours, theirs = (
                [(port.dtype, len(port.shape)) for port in getattr(m, role)] for m in (self.model, like)
            )
            if ours != theirs:
                raise InputError(
                    f"the model's {role} have the types and ranks {ours}, but the source's have {theirs}; "
                    "give the --source that it was compiled from"
                )
        return self.on_cpu(probe.widened(graph), like)

    def variant(self, recipe: Recipe, on_cpu: bool) -> tuple[Model, Graph]:
        """The source, compiled in another way."""
        assert self.source is not None
        target, device = ("cpu", "cpu") if on_cpu else (self.model.target, self.model.device)
        model = _with_weights(
            compile_with(self.source, target=target, device=device, **vars(recipe)), self.weights
        )
        return model, probe.graph_of_plan(plan_of(model), self.source)
