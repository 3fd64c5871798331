"""Runs the requests that the server has collected in as few calls as give the right answers."""

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..._runtime.errors import DeviceError, Error, InputError
from ..._runtime.model import begin_call, plan_of
from ..._runtime.tensor_files import to_numpy
from .batching import Batching, Member
from .protocol import numpy_type
from .source import Source


@dataclasses.dataclass(frozen=True)
class Answer:
    outputs: dict[str, Any]
    requests: int  # how many shared the run


def _has_nan(outputs: Sequence[Any]) -> bool:
    return any(np.isnan(y).any() for y in outputs)


class Runner:
    """A loaded model. One thread at a time may use it."""

    def __init__(self, source: Source, batching: Batching | None) -> None:
        self._source, self._batching, self._model = source, batching, source.load()
        self.device_fault: DeviceError | None = None
        # Unset weights or a missing device should stop the start, not fail each request.
        shapes = plan_of(self._model).input_shapes({name: low for name, (low, _) in source.dims.items()})
        zeros = [
            np.zeros([max(size, 0) for size in shape], numpy_type(port.dtype))
            for port, shape in zip(source.inputs, shapes, strict=True)
        ]
        with contextlib.suppress(InputError):
            self._call(zeros)

    def run(self, requests: Sequence[Sequence[Any]]) -> list[Answer | Error]:
        """Each request gets what it would get alone, be that an answer or an error."""
        if not self._batching or len(requests) == 1:
            return [self._run_alone(inputs) for inputs in requests]
        results: dict[int, Answer | Error] = {}
        groups: dict[Hashable, list[tuple[int, Member]]] = {}
        for i, inputs in enumerate(requests):
            if member := self._member(self._batching, inputs):
                groups.setdefault(member.key, []).append((i, member))
            else:
                results[i] = self._run_alone(inputs)
        for group in groups.values():
            for run in self._batching.runs([member for _, member in group]):
                places, members = zip(*(group[i] for i in run), strict=True)
                results.update(zip(places, self._run_together(self._batching, members), strict=True))
        return [results[i] for i in range(len(requests))]

    def _member(self, batching: Batching, inputs: Sequence[Any]) -> Member | None:
        # This checks ranges and guards, which a request must not pass thanks to its mates. It reads no data.
        try:
            dims = begin_call(self._model, list(inputs)).symbols
        except Error:
            return None
        return batching.member(inputs, {name: dims[name] for name in self._source.dims})

    def _call(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            outputs = self._model.run(inputs)
            return [np.asarray(to_numpy(y), numpy_type(str(y.dtype))) for y in outputs]
        except DeviceError as error:
            self.device_fault = error
            raise

    def _answer(self, outputs: Sequence[Any], requests: int) -> Answer:
        return Answer({port.name: y for port, y in zip(self._source.outputs, outputs, strict=True)}, requests)

    def _run_alone(self, inputs: Sequence[Any]) -> Answer | Error:
        try:
            return self._answer(self._call(inputs), 1)
        except Error as error:
            return error

    def _run_together(self, batching: Batching, members: Sequence[Member]) -> list[Answer | Error]:
        if len(members) == 1:
            return [self._run_alone(members[0].inputs)]
        try:
            outputs = self._call(batching.join(members))
        except InputError:
            # One of them faulted, or their sum breaks a guard. Halving finds out in few runs.
            halves = members[: len(members) // 2], members[len(members) // 2 :]
            return [result for half in halves for result in self._run_together(batching, half)]
        except Error as error:
            return [error] * len(members)
        # A NaN may have come from the padding, where a weight of 0 does not hide one.
        is_suspect = _has_nan(outputs)
        return [
            self._run_alone(member.inputs)
            if is_suspect and _has_nan(own)
            else self._answer(own, len(members))
            for member, own in zip(members, batching.split(outputs, members), strict=True)
        ]
