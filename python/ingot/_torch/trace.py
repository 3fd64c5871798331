"""Imports a PyTorch model: export, lower to known operators, transcribe, guard."""

import dataclasses
import functools
import logging
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from .._core.graph import Graph
from .._runtime import structure
from .._runtime.errors import CompileError, FileError
from .._runtime.strides import Order
from . import operators  # noqa: F401 (a .pt2 file may hold Ingot's operators)
from .aliasing import deciding_views, inputs_behind
from .branches import with_inputs
from .calls import branches_on_strides, ordered_keys, refuse_state
from .examples import memory_order
from .export import Export
from .lower import lower
from .nodes import tensors_in
from .paths import Path, guard_paths, merge_paths
from .transcribe import Transcriber
from .watch import Keys


@dataclasses.dataclass(frozen=True)
class Example:
    """A call of a module, and the program that was traced for it."""

    module: torch.nn.Module
    leaves: list[Any]
    structure: Any
    program: ExportedProgram
    path: Path

    def graph_up_to(self, node: torch.fx.Node) -> Graph:
        transcriber = with_inputs(self.path.export, self.program, self.path.ranges)
        transcriber.add_weights(with_values=True)
        transcriber.add_operators(keep_assertions=False)
        transcriber.graph.output("output", transcriber.values[node.name])
        return transcriber.graph


def _load(path: str | os.PathLike[str]) -> ExportedProgram:
    if not os.path.isfile(path):
        raise FileError(f"cannot read '{os.fspath(path)}': there is no such file")
    # PyTorch logs the traceback of each format that it tries.
    log, thread = logging.getLogger("torch.export"), threading.get_ident()
    log.addFilter(is_others := lambda record: record.thread != thread)
    try:
        # Given a path, PyTorch warns unless it ends in a lower-case ".pt2".
        with open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise FileError(
            f"cannot read '{os.fspath(path)}' as a program from torch.export.save: it is damaged, or from a "
            f"newer PyTorch than {torch.__version__}, or uses operators or classes that are not imported"
        ) from error
    finally:
        log.removeFilter(is_others)


def _export(
    module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, dims: Any
) -> tuple[Export, ExportedProgram, list[str], set[int]]:
    """The trace, its lowered program and what that assumes, and the flat inputs whose strides matter."""
    again = functools.partial(Export, module, args, kwargs, dynamic_shapes, dims)
    try:
        export = again()
    except CompileError:
        if all(x.is_nested or x.is_contiguous() for x in tensors_in((args, kwargs))):
            raise
        export = again(keeps_strides=True)  # which a view() may need
    strided = export.strided_inputs
    if export.has_deciding_views or export.watch.reads_strides:
        export = again(keeps_strides=True)
    program, decomposed = lower(export.program)
    if branches_on_strides(export, program):
        strided = set(range(len(export.examples)))
    return export, program, decomposed, strided | export.strided_inputs


def _memory_orders(program: ExportedProgram, positions: set[int]) -> list[tuple[int, Order]]:
    """By port, for these flat inputs."""
    specs = zip(program.graph_signature.input_specs, program.graph.nodes, strict=False)
    values = [node.meta.get("val") for spec, node in specs if spec.kind == InputKind.USER_INPUT]
    tensors = [(i, value) for i, value in enumerate(values) if isinstance(value, torch.Tensor)]
    return [(port, memory_order(value)) for port, (i, value) in enumerate(tensors) if i in positions]


def trace(
    source: Any,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    dims: Mapping[str, Any] | None,
    with_weights: bool,
    kind: Callable[..., Transcriber] = Transcriber,
) -> tuple[Graph, dict[str, str], Example | None]:
    """Imports an `nn.Module`, an `ExportedProgram` or a .pt2 file, as a graph and its metadata.

    There is no example if the source is no module, or if the program does not serve its examples.
    """
    export = None
    if isinstance(source, torch.nn.Module):
        if not isinstance(args, (tuple, list, type(None))) or not isinstance(kwargs, (Mapping, type(None))):
            raise CompileError("args must be a tuple of example inputs, such as (x,), and kwargs a dict")
        arguments = tuple(args or ()), dict(kwargs or {}), dynamic_shapes, dims or {}
        export, program, decomposed, strided = _export(source, *arguments)
        if export.jagged:  # its Dim has the bound now
            dims = {name: bounds for name, bounds in (dims or {}).items() if name != export.jagged.name}
        examples, guards = export.examples, []
    elif isinstance(source, (ExportedProgram, str, os.PathLike)):
        if dynamic_shapes is not None:
            raise CompileError("an exported program has its dynamic shapes already; bound them with dims")
        given = source if isinstance(source, ExportedProgram) else _load(source)
        examples, strided = (
            pytree.tree_leaves(given.example_inputs),
            inputs_behind(given, list(deciding_views(given))),
        )
        # Another's trace comes with nothing but PyTorch's guards. Decomposing would add to their list.
        guards = list(given._guards_code)
        program, decomposed = lower(given)
    else:
        raise CompileError(
            f"cannot compile a {type(source).__name__}; pass an nn.Module, an ExportedProgram, the path of a "
            ".pt2 file, or an ingot.Graph"
        )

    transcriber = kind(program, dims)
    positional, trees = transcriber.add_inputs(export)
    paths, example, ordered = [], None, set[Keys]()
    if export:
        first = Path(export, program, decomposed, transcriber.sizes.ranges)
        if not export.jagged and first.serves_examples():
            example = Example(source, examples, export.structure, program, first)
        paths = merge_paths(first)
        for path in paths:
            refuse_state(path.export, path.program)
            ordered |= ordered_keys(path.export, path.program)
            strided |= path.export.strided_inputs
        if paths[0].export is not export:
            export, decomposed = paths[0].export, paths[0].decomposed
            transcriber = kind(paths[0].program, dims)
            transcriber.add_inputs(export)
    transcriber.set_examples(examples)
    transcriber.add_weights(with_values=with_weights)
    transcriber.add_operators(keep_assertions=export is None)
    result = transcriber.add_outputs()
    if paths:
        guard_paths(transcriber, paths)
    for text in [*guards, *decomposed]:
        transcriber.sizes.guard(text)
    parameters = export.signature.parameters.values() if export else ()
    defaults = {each.name: repr(each.default) for each in parameters if each.default is not each.empty}
    structure.mark_ordered(trees.values(), ordered)
    keywords = list(export.collected) if export and tuple(export.collected) in ordered else []
    orders = [] if export and export.jagged else _memory_orders(program, strided)
    metadata = structure.to_metadata(positional, trees, defaults, result, keywords, orders)
    return transcriber.graph, metadata, example
