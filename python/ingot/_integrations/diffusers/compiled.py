"""What serves one form of call: a model, and perhaps another for the work that no step changes."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._runtime.errors import InputError
from ..._runtime.model import Model, begin_call, metadata_of
from ..._runtime.structure import Signature
from ..._torch.stamps import stamp
from .call import Call
from .form import Form

_PROMPTS = 3  # that take turns within a step, under guidance


class Compiled:
    def __init__(self, form: Form, load: Callable[[], list[Model]], home: torch.device, born: int) -> None:
        """`load` gives the models without weights. `born` counts the pipeline's calls that had to compile."""
        self.form, self.born, self._load, self._home = form, born, load, home
        self.is_used = self.has_weights = False
        self.models: list[Model] = []  # none while they are offloaded
        self._verdicts: dict[tuple[int, ...], bool] = {}
        self._hoisted: collections.deque[tuple[Any, dict[int, torch.Tensor], list[Any]]]
        self._hoisted = collections.deque(maxlen=_PROMPTS)

    def load(self) -> list[Model]:
        if not self.models:
            self.models = self._load()
            self._signature = Signature(metadata_of(self.models[-1]), [], [])
        return self.models

    def release(self) -> None:
        self.models, self.has_weights = [], False
        self.forget()

    def forget(self) -> None:
        """The hoisted results, which depend on the weights."""
        self._hoisted.clear()

    def serves(self, call: Call) -> bool:
        if not self.form.has_constants_of(call):
            return False
        if call.sizes not in self._verdicts:
            self._verdicts[call.sizes] = self._takes(call)
        return self._verdicts[call.sizes]

    def _blank(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty((), dtype=dtype, device=self._home).expand(tuple(shape))

    def _takes(self, call: Call) -> bool:
        """Asks the models, which know their ranges and guards. A rehearsed call has no values to give."""
        *setups, step = self.load()
        if step.device is None:  # it is compiled only for the cache, and running it will say why it cannot
            return True
        inputs = [self._blank(x.shape, x.dtype) for x in self.form.inputs(call, torch.device("meta"))]
        try:
            for setup in setups:
                shapes = zip(begin_call(setup, inputs).output_shapes, setup.outputs, strict=True)
                inputs += [self._blank(shape, getattr(torch, port.dtype)) for shape, port in shapes]
            begin_call(step, inputs)
        except InputError:
            return False
        return True

    def _with_hoisted(self, call: Call, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        def key() -> Any:
            return call.sizes, [stamp(call.leaves[i]) or object() for i in self.form.fixed]

        wanted = key()
        found = next((each for each in self._hoisted if each[0] == wanted), None)
        if found is None:
            # Lending a tensor to a model looks like writing it, so the models get copies.
            places = map(self.form.positions(call).index, self.form.fixed)
            copies = {at: inputs[at].clone() for at in places}
            results = self.models[0].run([copies.get(at, x) for at, x in enumerate(inputs)])
            self._hoisted.append(found := (key(), copies, results))
        return [*(found[1].get(at, x) for at, x in enumerate(inputs)), *found[2]]

    def run(self, call: Call) -> tuple[Any, dict[str, Any]]:
        """As `Form.result`."""
        self.is_used = True
        inputs = self.form.inputs(call, self._home)
        outputs = self.models[-1].run(self._with_hoisted(call, inputs) if len(self.models) > 1 else inputs)
        return self.form.result(self._signature.unflatten(outputs, None))
