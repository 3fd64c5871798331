"""What the parts of a pipeline share: the ranges, and all that is known of their calls."""

import collections
import logging
import threading
from collections.abc import Mapping
from typing import Any

from torch import nn

from .call import Call
from .form import Form
from .library import Library
from .rehearsal import Key, Rehearsal, Run
from .request import Range, Request
from .survey import Shapes, Survey

log = logging.getLogger("ingot")


class Director:
    """It must not hold the pipeline, which is free to go while another keeps its parts."""

    def __init__(
        self, ranges: Mapping[str, Range], library: Library, precision: str | None, has_16_bits: bool
    ) -> None:
        self.ranges, self.library, self.precision = ranges, library, precision
        self.has_16_bits = has_16_bits  # in its denoiser
        self.occasion = 0  # counts the calls of the pipeline in which a part lacked a model
        self._surveys: collections.defaultdict[Key, Survey] = collections.defaultdict(Survey)
        self._rehearsed: Any = None  # the identity of the last request
        self._lock = threading.Lock()

    def foresee(self, pipe: Any) -> Run:
        """The calls for a prompt, and for images if it needs those. Empty if the pipeline needs yet more."""

        def survey(request: Request | None) -> Run | None:
            return Rehearsal(request).survey(self.ranges, self._surveys) if request else None

        runs = [survey(each) or survey(each.with_pictures(self.ranges)) for each in Request.usual(pipe)]
        return next(filter(None, runs), {})

    def meet(self, part: nn.Module, call: Call) -> None:
        """Learns from a call that no model serves, and from the call of the pipeline that it belongs to."""
        request = Request.current()
        with self._lock:
            if request is None or request.identity is not self._rehearsed:
                self.occasion += 1
            if request is not None and request.identity is not self._rehearsed:
                request.check(self.ranges)
                self._rehearsed, rehearsal = request.identity, Rehearsal(request)
                if rehearsal.survey(self.ranges, self._surveys) is None:
                    log.warning(
                        "Ingot compiles for sizes as they come, since the pipeline fails at the ranges' "
                        "upper ends: %s",
                        rehearsal.failure,
                    )
        self.note(part, call)

    def note(self, part: nn.Module, call: Call) -> None:
        with self._lock:
            self._surveys[part, call.kind].add(call)

    def forms(self, part: nn.Module, call: Call, hoists: bool) -> list[Form]:
        """To try in this order. Later ones ask less of the model's code, and serve fewer calls."""
        with self._lock:
            survey = self._surveys[part, call.kind]
            shapes, fixed = survey.shapes(), tuple(sorted(survey.fixed if hoists else ()))
            example = survey.example(shapes)
        inputs = None if call.floats else ()
        forms = [
            Form(call.kind, shapes, example, inputs, fixed),
            Form(call.kind, shapes, call.sizes, inputs, fixed),
            Form(call.kind, shapes, call.sizes, call.floats),
            Form(call.kind, Shapes(list(call.sizes)), call.sizes, call.floats),
        ]
        return [form for i, form in enumerate(forms) if form not in forms[:i]]
