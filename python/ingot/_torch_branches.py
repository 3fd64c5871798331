"""Turns the branches that a trace took into guards, but for those that make no difference.

Libraries branch on sizes of 1 all the time, mostly to skip work that does nothing there: `if length > 1`,
`if batch != 1: x = x.expand(batch, -1)`. Refusing those sizes would be safe, but useless. So the module is
traced again at size 1, and if that gives the graph that the first trace gives there, no guard is needed.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

import torch
from torch.export import ExportedProgram

from ._errors import CompileError
from ._torch_export import Export
from ._torch_lower import lower
from ._torch_transcribe import Transcriber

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
        return torch.equal(*(each.flatten().contiguous().view(torch.uint8) for each in (x, y)))

    return all(same(x, b.constants[name]) for name, x in a.constants.items() if name in b.constants)


def _serves_ones(export: Export, program: ExportedProgram, ranges: Ranges, ones: Sequence[str]) -> bool:
    """Whether the program is right where these dimensions are 1 and its other conditions hold."""
    try:
        ours = with_inputs(export, program, {**ranges, **dict.fromkeys(ones, (1, 1))})
        other = export.specialized(ours.input_shapes)
        other_program, decomposed = lower(other.program)
        theirs = with_inputs(
            other, other_program, {name: ranges[name] for name in ranges if name not in ones}
        )
        same_graph = graph_text(ours) == graph_text(theirs)
    except CompileError:
        return False
    known = {ours.sizes.shown(text) for text in export.conditions}
    no_new_branch = all(
        other.holds(text, theirs.sizes) or theirs.sizes.shown(text) in known
        for text in [*other.conditions, *decomposed]
    )
    return same_graph and no_new_branch and same_constants(program, other_program)


def branch_guards(export: Export, program: ExportedProgram, ranges: Ranges) -> list[str]:
    """The conditions under which `program`, the export's once lowered, computes what the module does."""
    sizes = with_inputs(export, program, ranges).sizes
    guards = [text for text in export.conditions if not export.holds(text, sizes)]
    served: list[str] = []
    for name, (low, high) in ranges.items():
        if not guards or not low <= 1 < high or len(served) == _MOST_TRIED:
            continue
        above_one = with_inputs(export, program, {**ranges, name: (2, high)}).sizes
        about_one = [text for text in guards if export.holds(text, above_one)]
        # It may be 1 alone, or along with any of the others that are served.
        subsets = (others for n in range(len(served) + 1) for others in itertools.combinations(served, n))
        if about_one and all(_serves_ones(export, program, ranges, [name, *others]) for others in subsets):
            served.append(name)
            guards = [text for text in guards if text not in about_one]
            if low == 0:
                guards += [f"{text} or dim.{name} == 1" for text in about_one]
    return guards
