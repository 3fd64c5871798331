"""Stands in for a module's `forward`, and follows what diffusers and the user do to that module."""

from __future__ import annotations

import functools
import inspect
import logging
import threading
import types
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ..._compile import NARROW, compile_with, declared_layers
from ..._runtime.errors import CompileError, FileError
from ..._runtime.model import Model, lend_weights
from ..._torch.lower import MissingOperatorError
from ..modules import architecture, weights
from ..modules.calls import refuse_gradients
from ..modules.watch import Watch
from .call import Call
from .compiled import Compiled
from .component import Component
from .director import Director
from .form import Form
from .library import FOLLOWED
from .precision import is_denoiser, precision_for, wide

log = logging.getLogger("ingot")

_CALIBRATING = "it is being calibrated"


def forward_slot(module: nn.Module) -> str:
    """The attribute that has the module's own `forward`. Offloading puts another around it."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


class Part:
    def __init__(self, name: str, component: Component, path: str, director: Director) -> None:
        self.module = component.module.get_submodule(path)
        self.refusal = ""  # why PyTorch runs it
        self._said = ""  # the last such reason
        self.compiled: list[Compiled] = []
        self.__wrapped__ = types.MethodType(type(self.module).forward, self.module)
        self._signature = inspect.signature(self.__wrapped__)
        self._name, self._component, self._director = name, component, director
        self._refused: dict[tuple[Any, ...], str] = {}  # by kind
        self._failed: list[tuple[Form, str]] = []
        self._samples: list[Call] = []  # to calibrate on
        self._architecture = ""  # empty if PyTorch must run every call
        self._watch: Watch | None = None
        self._versions: dict[str, Any] = {}  # of `_weights`
        self._weights: dict[str, torch.Tensor] = {}  # on the host: the module's own, or merged with adapters
        self._scale = 1.0
        self._lock = threading.RLock()
        if isinstance(earlier := getattr(self.module, forward_slot(self.module)), Part):
            earlier.compiled.clear()  # its device memory goes now, not when the collector comes by
        component.parts[path] = vars(self.module)[forward_slot(self.module)] = self

    def __reduce__(self) -> NoReturn:
        raise FileError(
            "an accelerated pipeline cannot be pickled or deep-copied; copy it before accelerate, or use "
            "save_pretrained, and accelerate the copy"
        )

    def release(self) -> None:
        """Frees its device memory, until the next call."""
        with self._lock:
            for each in self.compiled:
                each.release()

    def calibrate(self, is_on: bool) -> None:
        """While it is on, PyTorch runs the part, and a denoiser keeps its calls."""
        self._start_over(_CALIBRATING if is_on else "")

    def prepare(self, call: Call) -> None:
        """Compiles for a call that the pipeline is expected to make."""
        self._serving(call, is_real=False)
        if self._component.offloads:
            self.release()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        component = self._component
        with self._lock:
            try:
                call = Call(self.module, self._signature, component.dtype, *self._converted((args, kwargs)))
            except CompileError as error:
                self._refuse(str(error))
                return self.__wrapped__(*args, **kwargs)
            refuse_gradients(self._name, call.arguments)
            if self.refusal == _CALIBRATING:
                if is_denoiser(component.module):
                    self._director.note(self.module, call)
                    self._samples.append(call.mapped(lambda x: x.to("cpu", copy=True)))
                return self.__wrapped__(*args, **kwargs)
            # Checking takes a millisecond, which in a step of the loop had better pass while the GPU works.
            ready = (each for each in self.compiled if each.has_weights and each.serves(call))
            compiled = next(ready, None) if is_denoiser(component.module) else None
            output = compiled.run(call) if compiled else None
            if output is None or not self._is_current(call.scale):
                if (compiled := self._serving(call, is_real=True)) is None:
                    return self.__wrapped__(*args, **kwargs)
                output = compiled.run(call)
        if component.device != component.home:  # offloading has been turned off, and the pipeline left there
            output = pytree.tree_map_only(torch.Tensor, lambda x: x.to(component.device), output)
        call.write_back(output[1])
        return output[0]

    def _converted(self, arguments: Any) -> Any:
        """Autocast mixes types. Timesteps, scales and tables of positions keep theirs."""
        kind = self._component.home.type
        if not torch.is_autocast_enabled(kind):
            return arguments

        def is_activation(x: Any) -> bool:
            is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
            return is_float and x.dim() > (1 if x.dtype == torch.get_autocast_dtype(kind) else 2)

        def converted(x: Any) -> Any:
            return x.to(self._component.dtype) if is_activation(x) else x

        # A container is replaced only if it must be, since `forward` may write to it.
        def each(value: Any) -> Any:
            differs = pytree.tree_any(lambda x: is_activation(x) and x.dtype != self._component.dtype, value)
            return pytree.tree_map(converted, value) if differs else value

        args, kwargs = arguments
        return tuple(map(each, args)), {name: each(value) for name, value in kwargs.items()}

    def _is_current(self, scale: float) -> bool:
        return self._watch is not None and self._watch.is_current() and scale == self._scale

    def _serving(self, call: Call, is_real: bool) -> Compiled | None:
        """With its weights set. None if PyTorch must run this call."""
        try:
            if not self._is_current(call.scale):
                self._follow(call.scale)
            if self._architecture and self._refused.get(call.kind, "") != self.refusal:
                self._start_over(self._refused.get(call.kind, ""))
            if self.refusal:
                self._watch = self._watch or Watch(self.module)
                return None
            if self._watch is None:
                self._update_weights()
        except CompileError as error:
            self._architecture = ""
            self._refuse(str(error))
            return None
        try:
            compiled = next((each for each in self.compiled if each.serves(call)), None)
            compiled = compiled or self._add(call, is_real)
        except CompileError as error:
            self._refused[call.kind] = str(error)
            self._refuse(str(error))
            return None
        if not compiled.has_weights and (is_real or not self._component.offloads):
            self._lend(compiled.load(), self._weights)
            compiled.has_weights = True
        return compiled

    def _refuse(self, reason: str) -> None:
        if reason != self._said:
            self._said = reason
            log.warning("Ingot leaves %s to PyTorch: %s", self._name, " ".join(reason.split()))
        if reason != self.refusal:
            self._start_over(reason)
        self._watch = self._watch or Watch(self.module)

    def _start_over(self, refusal: str) -> None:
        """The weights move, so the next call that a model serves reads them again."""
        self.refusal, self._watch = refusal, None
        self.compiled.clear()
        self._versions, self._weights = {}, {}
        self._component.place()

    def _follow(self, scale: float) -> None:
        """What failed may work once the module is another."""
        previous, self._architecture, self._watch, self._scale = self._architecture, "", None, scale
        self._architecture = architecture.describe(self.module)
        if self._architecture != previous:
            self._start_over("")
            self._refused.clear()
            self._failed.clear()

    def _update_weights(self) -> None:
        versions = weights.versions(self.module, self._scale)
        changed = {name for name, version in versions.items() if version != self._versions.get(name)}
        loans = weights.loans(self.module, self._scale, changed, self._component.home)
        self._weights |= loans
        for each in self.compiled if loans else ():
            each.forget()
        self._lend([model for each in self.compiled if each.has_weights for model in each.models], loans)

    def _lend(self, models: list[Model], loans: dict[str, torch.Tensor]) -> None:
        """The models borrow the tensors. One that is then written is set again before the next run."""
        self._watch = None
        for model in models if loans else ():
            lend_weights(model, loans)
        # Lending a tensor looks like writing it, so the versions are read afterwards.
        self._versions = weights.versions(self.module, self._scale)
        self._watch = Watch(self.module, self._weights.values())

    def _add(self, call: Call, is_real: bool) -> Compiled:
        director = self._director
        if is_real:
            director.meet(self.module, call)
        # Each model has its own copy of the weights, so guesses that failed and narrower forms go first.
        self.compiled = [
            each
            for each in self.compiled
            if each.born == director.occasion or (each.is_used and each.form.kind != call.kind)
        ]
        failure = ""
        for form in director.forms(self.module, call, hoists=is_denoiser(self._component.module)):
            if any(each.form == form for each in self.compiled):
                continue
            if known := next((reason for each, reason in self._failed if each == form), ""):
                failure = known
                continue
            load = functools.partial(self._models, form, call.mapped(lambda x: x.to("meta")))
            compiled = Compiled(form, load, self._component.home, director.occasion)
            try:
                if compiled.serves(call):
                    if failure and not form.shapes.ranges:
                        log.warning("Ingot compiles %s for one size at a time: %s", self._name, failure)
                    self.compiled.append(compiled)
                    return compiled
            except MissingOperatorError:
                raise
            except CompileError as error:
                failure = " ".join(str(error).split())
                self._failed.append((form, failure))
            compiled.release()
        raise CompileError(failure or "its trace does not take the sizes that it was made for")

    def _models(self, form: Form, call: Call) -> list[Model]:
        component, director = self._component, self._director
        precision = precision_for(component.module, call.dtype, director.precision, director.has_16_bits)
        cast = component.cast(call.dtype)
        types = {name: cast or x.dtype for name, x in sorted(self._weights.items()) if x.is_floating_point()}
        samples = [each for each in self._samples if form.has_constants_of(each)]
        compile_for = functools.partial(self._compile, form, call, cast, precision, samples)
        identity = self._architecture, form, types, precision
        return director.library.models(self._name, identity, compile_for, is_private=bool(samples))

    def _compile(
        self,
        form: Form,
        call: Call,
        cast: torch.dtype | None,
        precision: str | None,
        samples: list[Call],
        target: str,
        device: str | None,
    ) -> Iterator[Model]:
        with torch.inference_mode(False):
            twin = architecture.skeleton(self.module, cast)
            (*setups, step), metadata = form.trace(twin, call, target)

        def build(graph: Any, precision: str | None, **options: Any) -> Model:
            kept = declared_layers(twin, [graph], precision or "")
            options |= {"target": target, "device": device, "precision": precision, "keep_fp32": kept}
            return compile_with(graph, keeps_state=False, **options)

        hoisted = [build(graph, wide(precision, call.dtype), notes={FOLLOWED: ""}) for graph in setups]
        yield from hoisted

        def batch(sample: Call, observer: Model) -> list[torch.Tensor]:
            """The compiler's own model has no weights either."""
            if sample is samples[0]:
                self._lend([*hoisted, observer], self._weights)
            inputs = form.inputs(sample, self._component.home)
            return inputs + [x for model in hoisted for x in model.run(inputs)]

        batches = [functools.partial(batch, each) for each in samples] or None
        try:
            yield build(step, precision, notes=metadata, calibration=batches)
        except CompileError as error:
            if precision not in NARROW or samples:
                raise
            yield build(step, wide(precision, call.dtype), notes=metadata)
            log.warning("Ingot keeps %s in 16 bits: %s", self._name, error)
