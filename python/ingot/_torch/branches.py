"""Turns the branches that a trace took into guards, but for those that make no difference.

Libraries branch on sizes of 1 all the time, mostly to skip work that does nothing there: `if length > 1`,
`if batch != 1: x = x.expand(batch, -1)`. Refusing those sizes would be safe, but useless. So the module is
traced again at size 1, and if that gives the graph that the first trace gives there, no guard is needed.
The same goes for a size of 0.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from .._runtime.errors import CompileError
from .export import Export
from .lower import lower
from .nodes import bytes_of
from .transcribe import Transcriber

Ranges = Mapping[str, tuple[int, int]]

_MOST_TRIED = 3  # each dimension may double the number of traces


def with_inputs(
    export: Export, program: ExportedProgram, ranges: Ranges, multiples: Mapping[str, int] | None = None
) -> Transcriber:
    transcriber = Transcriber(program, {**export.formulas, **ranges})
    transcriber.sizes.multiples = multiples or {}
    transcriber.add_inputs(export)
    return transcriber


def graph_text(transcriber: Transcriber) -> str:
    transcriber.add_weights(with_values=False)
    transcriber.add_operators(keep_assertions=False)
    structure = transcriber.add_outputs()
    return re.sub(r"  # .*| \(layer .*", "", f"{transcriber.graph}{structure}")  # layers may be numbered anew


def same_constants(a: ExportedProgram, b: ExportedProgram) -> bool:
    def same(x: object, y: object) -> bool:
        if x is y or not isinstance(x, torch.Tensor) or not isinstance(y, torch.Tensor) or x.is_meta:
            return x is y
        # By their bits, since -0 equals 0.
        return torch.equal(bytes_of(x), bytes_of(y))

    return all(same(x, b.constants[name]) for name, x in a.constants.items() if name in b.constants)


def _empty_outputs(transcriber: Transcriber) -> list[Any] | None:
    """The types and shapes of a transcribed program's outputs, if none has an element."""
    results: Any = transcriber.program.graph.output_node().args[0]
    values = [transcriber.values.get(getattr(result, "name", "")) for result in results]
    if not all(value is not None and 0 in value.shape for value in values):
        return None
    return [
        transcriber.program.call_spec.out_spec,
        *((x.dtype, list(map(str, x.shape))) for x in values if x),
    ]


def _serves(
    export: Export, program: ExportedProgram, ranges: Ranges, names: Sequence[str], size: int
) -> bool:
    """Whether the program is right where these dimensions have this size and its other conditions hold."""
    try:
        ours = with_inputs(export, program, {**ranges, **dict.fromkeys(names, (size, size))})
        other = export.specialized(ours.input_shapes)
        other_program, decomposed = lower(other.program)
        theirs = with_inputs(
            other, other_program, {name: ranges[name] for name in ranges if name not in names}
        )
        same_graph = graph_text(ours) == graph_text(theirs) and same_constants(program, other_program)
    except CompileError:
        return False
    known = {ours.sizes.shown(text) for text in export.conditions}
    no_new_branch = all(
        other.holds(text, theirs.sizes) or theirs.sizes.shown(text) in known
        for text in [*other.conditions, *decomposed]
    )
    empty = _empty_outputs(ours)
    same_state = bool(export.watch.changed) or not other.watch.changed
    return (
        no_new_branch
        and same_state
        and (same_graph or (empty is not None and empty == _empty_outputs(theirs)))
    )


def branch_guards(export: Export, program: ExportedProgram, ranges: Ranges) -> list[str]:
    """The conditions under which `program`, the export's once lowered, computes what the module does."""

    def failing(texts: Sequence[str], narrowed: Ranges) -> list[str]:
        sizes = with_inputs(export, program, {**ranges, **narrowed}).sizes
        return [text for text in texts if not export.holds(text, sizes)]

    guards = failing(export.conditions, {})
    for size in (0, 1):
        served: list[str] = []
        for name, (low, high) in ranges.items():
            if not guards or not low <= size < high or len(served) == _MOST_TRIED:
                continue
            others = failing(guards, {name: (size + 1, high)})
            about_it = [text for text in failing(guards, {name: (size, high)}) if text not in others]
            # It may have that size alone, or along with any of those that are served.
            subsets = (each for n in range(len(served) + 1) for each in itertools.combinations(served, n))
            if about_it and all(_serves(export, program, ranges, [name, *each], size) for each in subsets):
                served.append(name)
                guards = [text for text in guards if text not in about_it]
                if low < size:
                    guards += [f"{text} or dim.{name} == 1" for text in about_it]
    return guards
