"""If, Loop and Scan. A compiled model has no control flow, so their subgraphs are laid out in line."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from .._core import graph as core
from .._runtime.errors import CompileError

_MOST_ITERATIONS = 4096


@dataclasses.dataclass(frozen=True)
class Subgraph:
    run: Callable[[Sequence[Any]], list[Any]]  # transcribes it once more, on these inputs
    outer: list[Any]  # what it reads from the graphs around it
    output_count: int


@dataclasses.dataclass(frozen=True)
class Call:
    """A node, with values for its names. An absent input is None."""

    graph: core.Graph
    importer: core.OnnxImporter
    layer: str
    inputs: list[Any]
    attributes: dict[str, Any]
    used: list[bool]  # for each output

    def apply(self, op_type: str, *inputs: Any, **attributes: Any) -> Any:
        """Another operator, as a part of this node."""
        return self.importer.add(op_type, 11, list(inputs), attributes, [True], self.layer)[0]

    def stack(self, parts: Sequence[Any], axis: int) -> Any:
        return self.apply("ConcatFromSequence", list(parts), axis=axis, new_axis=1)


def _if(call: Call) -> list[Any]:
    condition, then, otherwise = (
        call.inputs[0],
        call.attributes["then_branch"],
        call.attributes["else_branch"],
    )
    if (taken := call.importer.settle(condition, True, call.layer)) is not None:
        return list((then if taken else otherwise).run([]))
    read = [each if isinstance(each, list) else [each] for each in (*then.outer, *otherwise.outer)]
    outer = [tensor for each in read for tensor in each if tensor is not None]
    return core.add_conditional(
        call.graph, condition, lambda: then.run([]), lambda: otherwise.run([]), outer, call.layer
    )


def _loop(call: Call) -> list[Any]:
    def settled(value: Any, role: str) -> int:
        if (number := call.importer.settle(value, False, call.layer)) is None:
            raise CompileError(
                f"it is unrolled, but its {role} varies with the inputs; make that a constant, or the "
                "dimensions that it depends on static"
            )
        return number

    limit, condition, *states = [*call.inputs, None, None][: max(len(call.inputs), 2)]
    body: Subgraph = call.attributes["body"]
    proceeds = condition or call.apply("Cast", call.apply("Constant", value_int=1), to=9)
    gathered: list[list[Any]] = [[] for _ in range(body.output_count - 1 - len(states))]
    for i in itertools.count() if limit is None else range(settled(limit, "trip count")):
        if condition is not None and not settled(proceeds, "condition"):
            break
        if i == _MOST_ITERATIONS:
            raise CompileError(f"it is unrolled, so it may run at most {_MOST_ITERATIONS} times")
        proceeds, *results = body.run([call.apply("Constant", value_int=i), proceeds, *states])
        states = results[: len(states)]
        for parts, part in zip(gathered, results[len(states) :], strict=True):
            parts.append(part)
    return [*states, *(call.stack(parts, 0) for parts in gathered)]


def _scan(call: Call) -> list[Any]:
    def arrangement(side: str, count: int) -> list[tuple[int, int]]:
        """The axis and the step of each."""
        axes = call.attributes.get(f"scan_{side}_axes", [0] * count)
        directions = call.attributes.get(f"scan_{side}_directions", [0] * count)
        if len(axes) != count or len(directions) != count or not set(directions) <= {0, 1}:
            raise CompileError(f"it needs an axis, and a direction of 0 or 1, for each of {count} {side}s")
        return [(axis, 1 - 2 * direction) for axis, direction in zip(axes, directions, strict=True)]

    body: Subgraph = call.attributes["body"]
    count = call.attributes["num_scan_inputs"]
    if not 0 < count <= len(call.inputs) <= body.output_count + count:
        raise CompileError(f"num_scan_inputs is {count}, which does not fit its inputs and its body")
    states = call.inputs[:-count]
    scanned = [
        call.apply("SplitToSequence", tensor, axis=axis, keepdims=0)[::step]
        for tensor, (axis, step) in zip(call.inputs[-count:], arrangement("input", count), strict=True)
    ]
    if len(lengths := {len(parts) for parts in scanned}) > 1 or max(lengths) > _MOST_ITERATIONS:
        raise CompileError(
            f"it scans {sorted(lengths)} steps; that must be one number, to {_MOST_ITERATIONS}"
        )
    steps = []
    for parts in zip(*scanned, strict=True):
        results = body.run([*states, *parts])
        states = results[: len(states)]
        steps.append(results[len(states) :])
    outputs = enumerate(arrangement("output", body.output_count - len(states)))
    return [*states, *(call.stack([each[i] for each in steps[::step]], axis) for i, (axis, step) in outputs)]


# Each with the attributes that it knows.
CONTROL: dict[str, tuple[Callable[[Call], list[Any]], str]] = {
    "If": (_if, "else_branch then_branch"),
    "Loop": (_loop, "body"),
    "Scan": (
        _scan,
        "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
    ),
}
