"""Finds out why a model's outputs are wrong, and what cures them."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from .._core import probe
from .._core.graph import Graph
from .._runtime.errors import Error, InputError, is_overflow
from .._runtime.model import Model, in_order
from .._runtime.tensor_files import to_numpy
from .rounding import Rounding, layers_to_keep, roundings_of
from .subject import Recipe, Subject
from .values import FLOAT16_MAX, OutputError, Value, compare, harmful, measure, suspects

Result = TypeVar("Result")

_MOST_ROUNDS = 8  # of adding layers to a cure; each runs the model three times on the CPU
_MOST_PRUNED = 12  # a longer cure is not worth a run for each of its layers


@dataclasses.dataclass(frozen=True)
class Cure:
    precision: str
    keep_fp32: tuple[str, ...]
    confirmed: bool = False  # a compile with it is within the tolerance, on the model's own device
    error: float | None = None
    keep_16bit: tuple[str, ...] = ()

    @property
    def flags(self) -> list[str]:
        flags = ["--precision", self.precision] if self.precision else []
        for flag, layers in (("--keep-fp32", self.keep_fp32), ("--keep-16bit", self.keep_16bit)):
            for layer in layers:
                flags += [f"{flag}={layer}"] if layer.startswith("-") else [flag, layer]
        return flags


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str  # "overflow", "drift", "rounding", "kernel", "weights" or "source"
    text: str
    layer: str | None = None
    fused_with: tuple[str, ...] = ()
    cure: Cure | None = None


def _place(layer: str | None, layers: Sequence[str], operation: str) -> tuple[str, tuple[str, ...]]:
    others = tuple(each for each in layers if each != layer)
    fused = f", fused with {', '.join(map(repr, others))}" if others else ""
    return f"{layer!r} ({operation}{fused})" if layer is not None else f"an unnamed {operation}", others


def _unless_overflow(run: Callable[[], Result]) -> Result | None:
    try:
        return run()
    except Error as error:
        if not is_overflow(error):
            raise
        return None


class _Case:
    """One model on one set of inputs."""

    def __init__(self, subject: Subject, inputs: Mapping[str, Any], tolerance: float) -> None:
        self.subject, self.tolerance = subject, tolerance
        # By position from here on, since a source may name them otherwise.
        self.inputs = in_order("input", inputs, [port.name for port in subject.model.inputs])
        results = _unless_overflow(lambda: self._outputs(subject.model))
        self.is_refused = results is None
        if results is None:
            # The same graph without its checks shows what the overflow does to the outputs.
            self.got = self._outputs(subject.on_cpu(subject.graph, subject.model))
        else:
            self.got = results
        self.expected = self._outputs(subject.reference())

    def _outputs(self, model: Model) -> list[Any]:
        return [to_numpy(output) for output in self.subject.run(model, self.inputs)]

    def errors(self, outputs: Sequence[Any]) -> list[OutputError]:
        triples = zip(self.subject.model.outputs, outputs, self.expected, strict=True)
        return [compare(port.name, port.dtype, got, expected) for port, got, expected in triples]

    def is_right(self) -> bool:
        return not self.is_refused and all(each.is_within(self.tolerance) for each in self.errors(self.got))

    def _worst(self, model: Model) -> float:
        outputs = _unless_overflow(lambda: self._outputs(model))
        return math.inf if outputs is None else max(each.error for each in self.errors(outputs))

    def _variant(self, precision: str, keep_fp32: Sequence[str], on_cpu: bool) -> tuple[float, Graph | None]:
        """The greatest error of the source as compiled in another way, and its graph."""
        recipe = Recipe(precision, tuple(keep_fp32), self.subject.recipe.remove_padding)
        compiled = _unless_overflow(lambda: self.subject.variant(recipe, on_cpu))
        return (math.inf, None) if compiled is None else (self._worst(compiled[0]), compiled[1])

    def _wrong(self, values: Sequence[Value], is_refused: bool) -> list[int]:
        """A run reports an overflow even if it does no harm."""
        too_large = [i for i, value in enumerate(values) if value.lost and value.peak > FLOAT16_MAX]
        return harmful(values, self.tolerance) or (too_large if is_refused else [])

    def _families(self, layers: Sequence[str]) -> list[str]:
        """The same layer of another block is apt to fail on the next input."""
        return probe.families_of(self.subject.source or self.subject.graph, layers)

    def explain(self) -> Finding:
        subject = self.subject
        if subject.source is not None:
            error = self._worst(subject.on_cpu(probe.widened(subject.graph), subject.model))
            if error > self.tolerance:
                return self._other_model(error)
        if (
            self.roundings
            and (error := self._worst(subject.on_cpu(subject.graph, subject.model))) > self.tolerance
        ):
            return self._narrow_types(error)
        values = measure(subject, subject.graph, self.inputs)
        if self.roundings:
            return self._kernel(values)
        if wrong := self._wrong(values, self.is_refused):
            return self._rounding(values, wrong)
        if self.is_refused or self._worst(subject.on_cpu(subject.graph, subject.model)) > self.tolerance:
            # Such as a few flipped integers, which weigh little in the L2 norm.
            last = [i for i, value in enumerate(values) if value.is_output]
            if last:
                return self._rounding(values, [max(last, key=lambda i: values[i].error)])
            text = "An output that depends on weights alone does not fit 16 bits."
            return Finding("drift", text, cure=self._first_that_works(["fp32"]))
        return self._kernel(values)

    @functools.cached_property
    def roundings(self) -> list[Rounding]:
        return roundings_of(self.subject, self.inputs) if self.subject.recipe.narrow_type else []

    def _narrow_types(self, error: float) -> Finding:
        recipe, worst = self.subject.recipe, self.roundings[0]
        text = f"Rounding to {recipe.narrow_type} costs most in {worst.layer!r}, "
        text += f"with {worst.share:.0%} of the error."
        if any(each.clipped for each in self.roundings):
            text += " Some values lie beyond the calibrated range, so also calibrate on inputs like these."
        kept = (*recipe.keep_16bit, *layers_to_keep(self.roundings, error, self.tolerance / 2))
        return Finding(
            "rounding", text, worst.layer, cure=Cure(recipe.precision, recipe.keep_fp32, keep_16bit=kept)
        )

    def _other_model(self, error: float) -> Finding:
        assert self.subject.source is not None
        if names := probe.differing_weights(self.subject.graph, self.subject.source):
            return Finding(
                "weights",
                f"The file and the source differ in {len(names)} of their weights, first in {names[0]!r}. "
                "Give both the same with --weights, or leave out --source to verify the file with its own.",
            )
        return Finding(
            "source",
            f"Even in fp32 the compiled graph is {error:.2e} from the source. If it was compiled from that "
            "source, either the model magnifies fp32's own rounding, or a pass is wrong; please report the "
            "latter.",
        )

    def _rounding(self, values: Sequence[Value], wrong: Sequence[int]) -> Finding:
        first = values[wrong[0]]
        likely = self._first_too_large(first) if first.lost else None
        cure = self._cure(values, wrong, likely)
        kept = [layer for layer in first.layers if cure and self._families([layer])[0] in cure.keep_fp32]
        layer = likely or next(iter(kept + first.layers), None)
        place, others = _place(layer, first.layers, first.operation)
        if first.lost:
            text = (
                f"The first layer to overflow is {place}: {first.lost:,} of its values are infinite or NaN. "
            )
            text += f"In fp32 they reach {first.peak:.3g}"
            if first.peak > FLOAT16_MAX:
                text += f", and float16 ends at {FLOAT16_MAX}."
            else:
                text += ", so the cause is a weight or a step on the way."
        else:
            before = max((values[i].error for i in first.sources), default=0)
            text = f"The first layer to drift is {place}: its error is {first.error:.2e}, "
            text += f"from {before:.2e} in its inputs."
        if cure is None:
            text += " No precision cures it, since outputs keep their types: change the model."
        return Finding("overflow" if first.lost else "drift", text, layer, others, cure)

    def _first_too_large(self, fused: Value) -> str | None:
        """Among the layers of one kernel."""
        if self.subject.source is None or len(fused.layers) < 2:
            return next(iter(fused.layers), None)
        apart = measure(self.subject, self.subject.unfused()[0], self.inputs)
        large = (layer for value in apart if value.peak > FLOAT16_MAX for layer in value.layers)
        return next((layer for layer in large if layer in fused.layers), fused.layers[0])

    def _confirmed(self, precision: str, keep_fp32: Sequence[str] = ()) -> Cure | None:
        error, _ = self._variant(precision, keep_fp32, on_cpu=False)
        return Cure(precision, tuple(keep_fp32), True, error) if error <= self.tolerance else None

    def _first_that_works(self, precisions: Sequence[str]) -> Cure | None:
        if self.subject.source is None:
            return Cure(precisions[0], ())
        return next(filter(None, map(self._confirmed, precisions)), None)

    def _cure(self, values: Sequence[Value], wrong: Sequence[int], culprit: str | None) -> Cure | None:
        """Keeps more and more layers in fp32 until the outputs are right. It searches on the CPU."""
        subject = self.subject
        precision = subject.recipe.precision
        if precision not in ("fp16", "bf16"):
            precision = "bf16" if subject.half_type() == "bfloat16" else "fp16"
        kept, reach = list(subject.recipe.keep_fp32), 1
        for _ in range(_MOST_ROUNDS):
            while True:
                more = [x for x in self._families(suspects(values, wrong, reach)) if x not in kept]
                if more or reach >= len(values):
                    break
                reach *= 2
            if not more:
                break
            kept += more
            if subject.source is None:
                return Cure(precision, tuple(kept))
            error, graph = self._variant(precision, kept, on_cpu=True)
            if graph is None:
                break
            if error <= self.tolerance:
                pruned = self._pruned(precision, kept, error, culprit)
                cure = self._confirmed(precision, pruned) or (
                    None if pruned == kept else self._confirmed(precision, kept)
                )
                if cure:
                    return cure
                break
            values = measure(subject, graph, self.inputs)
            wrong = self._wrong(values, math.isinf(error)) or [len(values) - 1]
            # Error that gathers over many layers would take a round for each.
            reach *= 1 if values[wrong[0]].lost else 2
        return self._first_that_works(["fp32"])

    def _pruned(self, precision: str, kept: list[str], error: float, culprit: str | None) -> list[str]:
        """Without the layers that make little difference, but with the user's own.

        The one that overflows stays too, even if its fusion with a kept layer happens to save it.
        """
        fixed = [*self.subject.recipe.keep_fp32, *self._families([culprit] if culprit else [])]
        added = [layer for layer in kept if layer not in fixed]
        # A cure that only just passes would fail on the next input.
        limit = min(self.tolerance, max(self.tolerance / 4, 2 * error))
        for layer in reversed(added) if len(added) <= _MOST_PRUNED else ():
            fewer = [each for each in kept if each != layer]
            if self._variant(precision, fewer, on_cpu=True)[0] <= limit:
                kept = fewer
        return kept

    def _error_on_device(self, value: int) -> float:
        cut = probe.cut_at(self.subject.graph, value)
        assert cut is not None
        (got,) = self._outputs(self.subject.on_device(cut))
        (expected,) = self._outputs(self.subject.on_cpu(probe.widened(cut)))
        return compare("", str(expected.dtype), got, expected).error

    def _kernel(self, values: Sequence[Value]) -> Finding:
        """The graph is right on the CPU, so this bisects on the device."""
        subject, tolerance = self.subject, self.tolerance
        sound = [i for i, value in enumerate(values) if not value.lost and value.error <= tolerance]
        sound = [i for i in sound if probe.cut_at(subject.graph, i) is not None]
        # Only along what one wrong output is computed from do errors carry on.
        ends = (i for i in sound if values[i].is_output and self._error_on_device(i) > tolerance)
        if (end := next(ends, None)) is not None:
            needed = {end}
            for i in range(end, -1, -1):
                needed.update(values[i].sources if i in needed else ())
            sound = [i for i in sound if i in needed]
        at = bisect.bisect_left(sound, True, key=lambda i: self._error_on_device(i) > tolerance)
        text = f"The graph is right on the CPU, but not on {subject.model.device}."
        layer, others = None, tuple[str, ...]()
        if at < len(sound):
            first = values[sound[at]]
            layer = next(iter(first.layers), None)
            place, others = _place(layer, first.layers, first.operation)
            text += f" There, the first layer to drift is {place}."
        if subject.recipe.precision.startswith("tf32"):
            better = ["tf32x3", "fp32"] if subject.recipe.precision == "tf32" else ["fp32"]
            return Finding("drift", text, layer, others, self._first_that_works(better))
        text += " Unless the tolerance is as small as the rounding, a kernel is at fault; please report it."
        return Finding("kernel", text, layer, others)


def _has_room(subject: Subject, inputs: list[Any]) -> bool:
    """One call may fill a cache."""
    try:
        subject.run(subject.reference(), inputs)
    except InputError:
        return False
    return True


def diagnose(
    subject: Subject, inputs: Mapping[str, Any], tolerance: float
) -> tuple[list[OutputError], Finding | None, int, list[Rounding]]:
    """Each output's error, a finding unless all are within the tolerance, the call that those are of, and the
    layers in narrow types."""
    case = _Case(subject, inputs, tolerance)
    if subject.model.state and case.is_right():  # only a second call shows what the first has stored
        again = dataclasses.replace(subject, calls=2)
        if _has_room(again, case.inputs):
            case = _Case(again, inputs, tolerance)
    return (
        case.errors(case.got),
        None if case.is_right() else case.explain(),
        case.subject.calls,
        case.roundings,
    )
