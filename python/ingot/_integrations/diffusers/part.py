"""Stands in for a module's `forward`, and follows what diffusers and the user do to that module."""

from __future__ import annotations

import functools
import inspect
import logging
import threading
import types
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ..._runtime.errors import CompileError, FileError
from ..._runtime.model import Model, lend_weights
from ..._torch.lower import MissingOperatorError
from ..modules import architecture, weights
from ..modules.calls import refuse_gradients
from ..modules.watch import Watch
from .call import Call, in_own_type
from .compiled import Compiled
from .component import Component
from .director import Director
from .form import Form
from .precision import is_denoiser, precision_for
from .recipe import Recipe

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
        # Hooks copy the attributes of what they wrap, so these containers are emptied, never replaced.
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
                dtype = component.dtype
                given = in_own_type(args, kwargs, dtype, component.home.type)
                call = Call(self.module, self._signature, dtype, *given)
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
        self._versions.clear()
        self._weights.clear()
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
        self.compiled[:] = [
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
        samples = [each for each in self._samples if form.has_constants_of(each)]
        recipe = Recipe(self._name, self.module, form, call, component.cast(call.dtype), precision, samples)
        floats = sorted(name for name, x in self._weights.items() if x.is_floating_point())
        types = [recipe.cast or self._weights[name].dtype for name in floats]

        def compile_for(target: str, device: str | None) -> list[Model]:
            return recipe.compile(target, device, component.home, lambda x: self._lend(x, self._weights))

        identity = self._architecture, form, types, precision
        return director.library.models(self._name, identity, compile_for, is_private=bool(samples))
