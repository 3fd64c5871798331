"""Follows the other side of a branch on sizes, in case one graph serves both.

diffusers' U-Net, for one, upsamples by a factor of 2 where its input's sides are multiples of 8, and to given
sizes where they are not. At multiples of 8 the second graph is the first, so it serves every size.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

from .._core import graph as core
from .._runtime.errors import CompileError
from .branches import Ranges, branch_guards, graph_text, same_constants, with_inputs
from .export import Export
from .lower import lower
from .transcribe import Transcriber

_MOST_TRACES = 6


@dataclasses.dataclass
class Path:
    """One trace, and the conditions under which it is what the module does."""

    export: Export
    program: ExportedProgram
    decomposed: list[str]  # what its decompositions assume
    ranges: Ranges
    first_open: int = 0  # another path has explored the guards before this one

    def __post_init__(self) -> None:
        self.guards = branch_guards(self.export, self.program, self.ranges)
        self.sizes = with_inputs(self.export, self.program, self.ranges).sizes
        found = (re.fullmatch(r"\((\w+) % (\d+)\) == 0", self.sizes.shown(text)) for text in self.guards)
        self.multiples = {match[1]: int(match[2]) for match in found if match and match[1] in self.ranges}

    def texts(self) -> list[str]:
        return [*self.guards, *self.decomposed] or ["True"]

    def condition(self) -> Any:
        return functools.reduce(operator.and_, map(self.sizes.condition, self.texts()))

    def serves_examples(self) -> bool:
        """They may lie outside the ranges, and a size of 0 or 1 was traced as 2."""
        shapes = with_inputs(self.export, self.program, self.ranges).input_shapes
        wanted = {i: list(self.export.examples[i].shape) for i in shapes}
        sizes = dict(self.sizes.examples)
        for i, shape in shapes.items():
            sizes |= {str(size): n for size, n in zip(shape, wanted[i], strict=True) if str(size) in sizes}
        try:
            there = with_inputs(self.export, self.program, {name: (n, n) for name, n in sizes.items()})
        except CompileError:
            return False
        # Those on sizes that the data decides cannot be settled here.
        on_inputs = [text for text in self.texts() if not re.search(r"\bu\d+\b", text)]
        return {i: list(shape) for i, shape in there.input_shapes.items()} == wanted and all(
            self.export.holds(text, there.sizes) for text in on_inputs
        )

    def serves(self, other: Path) -> bool:
        """Whether its graph is the other's, wherever the other's conditions hold."""
        try:
            ours, theirs = (
                graph_text(with_inputs(path.export, path.program, self.ranges, other.multiples))
                for path in (self, other)
            )
        except CompileError:
            return False
        return ours == theirs and same_constants(self.program, other.program)


def _nearby(sizes: Mapping[str, int], path: Path) -> Iterator[dict[str, int]]:
    """Sizes at which a remainder or a comparison may come out the other way."""
    divisors = {int(each) for text in path.guards for each in re.findall(r"% (\d+)", text)}
    for name, size in sizes.items():
        multiples = [size // divisor * divisor + more for divisor in divisors for more in (0, divisor)]
        low, high = path.ranges[name]
        for other in (size - 1, size + 1, *multiples, high, max(low, 2)):
            if max(low, 2) <= other <= high:
                yield {**sizes, name: other}
    yield {name: high for name, (_, high) in path.ranges.items()}


def _other_sides(path: Path) -> Iterator[Path]:
    """For each of its guards, a path that agrees on those before, and not on that one."""
    flipped: set[int] = set()
    for sizes in _nearby(path.sizes.examples, path):
        try:
            there = with_inputs(path.export, path.program, {name: (n, n) for name, n in sizes.items()})
            failing = (i for i, text in enumerate(path.guards) if not path.export.holds(text, there.sizes))
            if (first := next(failing, -1)) < path.first_open or first in flipped:
                continue
            flipped.add(first)
            export = path.export.resized(there.input_shapes)
            other = Path(export, *lower(export.program), path.ranges, first + 1)
            other.condition()
            yield other
        except CompileError:  # the module refuses these sizes, or Ingot refuses that side
            continue


def merge_paths(first: Path) -> list[Path]:
    """Paths that the first in the list serves. `first` is among them."""
    try:
        first.condition()
    except CompileError:  # it needs more than the inputs' sizes, such as one that the data decides
        return [first]
    paths = [first]
    for path in paths:
        others = _other_sides(path) if path.guards else iter(())
        while len(paths) < _MOST_TRACES and (other := next(others, None)):
            paths.append(other)
    widest = min(paths, key=lambda path: len(path.multiples))
    if widest is not first and not widest.serves(first):
        widest = first
    return [
        widest,
        *(path for path in paths if path is not widest and (path is first or widest.serves(path))),
    ]


def guard_paths(transcriber: Transcriber, paths: Sequence[Path]) -> None:
    """Has every call check that it takes one of these paths."""
    if len(paths) == 1:
        for text in paths[0].guards:
            transcriber.sizes.guard(text)
        return
    sides = [" and ".join(f"({path.sizes.shown(text)})" for text in path.texts()) for path in paths]
    core.add_guard(
        transcriber.graph, functools.reduce(operator.or_, map(Path.condition, paths)), " or ".join(sides)
    )
