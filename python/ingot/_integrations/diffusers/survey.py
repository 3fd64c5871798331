"""Works out a part's dynamic dimensions from the sizes that its calls have had.

Each position in `Call.sizes` has a *column*: its value in every call. Positions whose columns agree, up to a
factor, a halving or a product, follow one dimension. A wrong guess costs only a compile, since a compiled
model checks the sizes of each call.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

from .call import Call

Sizes = tuple[int, ...]

_MOST_HALVINGS, _MOST_FACTORS = 4, 3


@dataclasses.dataclass(frozen=True)
class Axis:
    """A size that is `scale * dimension + offset`."""

    dimension: str
    scale: int = 1
    offset: int = 0


@dataclasses.dataclass
class Shapes:
    sizes: list[int | Axis] = dataclasses.field(default_factory=list)  # as in `Call.sizes`
    ranges: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    formulas: dict[str, str] = dataclasses.field(default_factory=dict)  # for those that follow from others

    def largest(self) -> Sizes:
        return tuple(
            x if isinstance(x, int) else x.scale * self.ranges[x.dimension][1] + x.offset for x in self.sizes
        )


def _formula(column: Sizes, free: Mapping[Sizes, tuple[Axis, Sizes]]) -> str:
    """In earlier dimensions, as for a U-Net's levels and a transformer's tokens. Empty if there is none.

    `free` has the first axis of each dimension by that axis's column, with the dimension's own column.
    """
    for sizes, (axis, _) in free.items():
        for divisor in (2**level for level in range(1, _MOST_HALVINGS + 1)):
            if column == tuple(-(-size // divisor) for size in sizes):
                return f"({axis.scale} * {axis.dimension} + {axis.offset + divisor - 1}) // {divisor}"
    for count in range(2, _MOST_FACTORS + 1):
        for factors in itertools.combinations(free.values(), count):
            products = list(map(math.prod, zip(*(own for _, own in factors), strict=True)))
            multiple = column[0] // products[0]
            if column == tuple(multiple * each for each in products):
                return " * ".join([str(multiple), *(axis.dimension for axis, _ in factors)])
    return ""


class Survey:
    """The calls of one kind."""

    def __init__(self) -> None:
        self.fixed: set[int] = set()  # the leaves that stay the same from one step to the next
        self._seen: set[Sizes] = set()
        self._sides: set[int] = set()  # positions that follow one side, perhaps in steps of more than 1
        self._ragged: set[int] = set()  # those that differ within a run, as the last tile's sides do

    def add(self, call: Call) -> None:
        self._seen.add(call.sizes)

    def add_rehearsal(self, largest: Sequence[Call], nearby: Sequence[Sequence[Call]]) -> None:
        """The calls of the run at the largest size, and of those with one side the least bit smaller."""
        for i in range(len(largest[0].sizes)):
            usual, *others = ({call.sizes[i] for call in run} for run in (largest, *nearby))
            if len(usual) > 1:
                self._ragged.add(i)
            if sum(bool(each) and each != usual for each in others) == 1:
                self._sides.add(i)

    def example(self, shapes: Shapes) -> Sizes:
        """The largest sizes that are not square. PyTorch may take equal sides for one and the same."""
        sides: dict[str, int] = {}  # the first position of each
        for i in sorted(self._sides):
            if isinstance(axis := shapes.sizes[i], Axis) and axis.dimension not in shapes.formulas:
                sides.setdefault(axis.dimension, i)
        sizes = [shapes.largest(), *sorted(self._seen, key=lambda each: (sum(each), each), reverse=True)]
        return next((x for x in sizes if len({x[i] for i in sides.values()}) == len(sides)), sizes[0])

    def shapes(self) -> Shapes:
        shapes = Shapes()
        names: dict[Sizes, str] = {}  # by the dimension's own column
        free: dict[Sizes, tuple[Axis, Sizes]] = {}  # those without a formula

        def axis_of(i: int, column: Sizes) -> Axis:
            unit = math.gcd(*(size - column[0] for size in column))
            steps = tuple(-(-size // unit) for size in column)
            for own, name in names.items():
                scale = (max(column) - min(column)) // (max(own) - min(own))
                offsets = {size - scale * each for size, each in zip(column, own, strict=True)}
                # Any two columns of two values each would fit some line.
                is_telling = offsets == {0} or len(set(own)) > 2 or (own == steps and i in self._sides)
                if len(offsets) == 1 and is_telling:
                    return Axis(name, scale, *offsets)
            name = f"d{len(names)}"
            formula = _formula(column, free)
            is_stepped = i in self._sides and i not in self._ragged and not formula
            own = steps if is_stepped else column
            axis = Axis(name, unit, column[0] - unit * own[0]) if is_stepped else Axis(name)
            names[own], shapes.ranges[name] = name, (1 if i in self._ragged else min(own), max(own))
            if formula:
                # Its range is what the others' allow, which the calls may not have reached.
                low, high = (
                    eval(formula, {x: ends[end] for x, ends in shapes.ranges.items()}) for end in (0, 1)
                )
                shapes.formulas[name], shapes.ranges[name] = formula, (low, high)
            else:
                free[column] = axis, own
            return axis

        for i, column in enumerate(zip(*sorted(self._seen), strict=True)):
            shapes.sizes.append(column[0] if len(set(column)) == 1 else axis_of(i, column))
        return shapes
