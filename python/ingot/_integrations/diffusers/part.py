"""Stands in for a module's `forward`, and follows what diffusers and the user do to that module."""

from __future__ import annotations

import inspect
import logging
import threading
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ..._runtime.errors import CompileError, FileError
from ..._runtime.model import Model
from ..modules import architecture, weights
from ..modules.calls import Arguments, named, refuse_gradients
from ..modules.watch import Watch
from .calls import Calls
from .form import Form
from .library import Library

log = logging.getLogger("ingot")


class Component:
    """One of a pipeline's models. The weights of its compiled parts stay on the host, whatever `to` asks.

    Pipelines take a model's device and type from its first parameter, so the layer that has it does follow.
    """

    def __init__(self, module: nn.Module, home: torch.device) -> None:
        self.module, self.home = module, home
        self.parts: dict[str, Part] = {}
        # A text encoder would begin with its large table. Its last norm is small, and `clip_skip` calls that.
        if norm := next(
            (name for name, _ in module.named_modules() if name.endswith("final_layer_norm")), ""
        ):
            for step in norm.split("."):
                module._modules = {step: module._modules[step], **module._modules}
                module = module.get_submodule(step)
        vars(self.module)["_apply"] = self._apply

    @property
    def dtype(self) -> torch.dtype:
        return next(self.module.parameters()).dtype

    def _layers(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """Those that PyTorch may run, and the others."""
        layers = architecture.layers(self.module)
        first = next(adapter or layer for _, layer, adapter in layers if architecture.tensors(layer))
        compiled = {
            each for part in self.parts.values() if not part.refusal for each in part.module.modules()
        }
        compiled -= set(first.modules())
        return [each for each in self.module.modules() if each not in compiled], list(compiled)

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> nn.Module:
        for layer in self._layers()[0]:
            nn.Module._apply(layer, lambda x: function(x).to(self.home), recurse=False)  # type: ignore[no-untyped-call]
        return self.module

    def place(self) -> None:
        dtype = self.dtype
        self._apply(lambda x: x.to(dtype) if x.is_floating_point() else x)
        for layer in self._layers()[1]:
            nn.Module._apply(layer, torch.Tensor.cpu, recurse=False)  # type: ignore[no-untyped-call]


class Part:
    def __init__(self, name: str, component: Component, path: str, calls: Calls, library: Library) -> None:
        self.module = component.module.get_submodule(path)
        self.refusal = ""  # why PyTorch runs it
        self.models: list[tuple[Form, Model]] = []
        self.__wrapped__ = types.MethodType(type(self.module).forward, self.module)
        self._signature = inspect.signature(self.__wrapped__)
        self._name, self._component, self._calls, self._library = name, component, calls, library
        self._refused: list[tuple[Form, str]] = []
        self._architecture = ""  # empty if PyTorch must run every call
        self._watch: Watch | None = None
        self._versions: dict[str, Any] = {}  # of the weights that every model has
        self._scale = 1.0
        self._is_guess = False  # the one model was made for a call that has not come
        self._lock = threading.Lock()
        if isinstance(earlier := self.module.forward, Part):
            earlier.models.clear()  # its device memory goes now, not when the collector comes by
        component.parts[path] = vars(self.module)["forward"] = self

    def __reduce__(self) -> NoReturn:
        raise FileError(
            "an accelerated pipeline cannot be pickled or deep-copied; copy it before accelerate, or use "
            "save_pretrained, and accelerate the copy"
        )

    def prepare(self) -> None:
        """Compiles for the call that the pipeline is expected to make."""
        if not self._calls.is_predictable():
            return
        dtype = self._calls.dtype(self._component.dtype)
        self._model(self._calls.normalized(self._calls.example(dtype)), dtype, 1.0)
        self._is_guess = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = named(self._signature, args, kwargs)
        arguments = self._calls.normalized(given)
        options = dict(arguments.pop("cross_attention_kwargs", {}))
        scale = float(options.pop("scale", 1))  # of LoRA
        arguments |= {"cross_attention_kwargs": options} if options else {}
        refuse_gradients(self._name, arguments)
        dtype, home = self._component.dtype, self._component.home

        def converted(x: torch.Tensor) -> torch.Tensor:
            """Autocast mixes types. Timesteps and scales keep theirs."""
            return x.to(home, dtype if x.is_floating_point() and x.dim() > 1 else None)

        arguments = pytree.tree_map_only(torch.Tensor, converted, arguments)
        with self._lock:
            # Checking takes a millisecond, which in a step of the loop had better pass while the GPU works.
            if self._calls.is_in_loop and self.models and (model := self._find(self._form(arguments, dtype))):
                output = model(**arguments)
                if self._is_current(scale):
                    self._is_guess = False
                    return self._calls.result(output, given)
            model = self._model(arguments, dtype, scale)
            self._is_guess = False
            if model is None:
                return self.__wrapped__(*args, **kwargs)
            return self._calls.result(model(**arguments), given)

    def _form(self, arguments: Arguments, dtype: torch.dtype) -> Form:
        return Form.of(arguments, self._calls, dtype, self._library.precision)

    def _find(self, form: Form) -> Model | None:
        return next((model for each, model in self.models if each == form), None)

    def _is_current(self, scale: float) -> bool:
        return self._watch is not None and self._watch.is_current() and scale == self._scale

    def _model(self, arguments: Arguments, dtype: torch.dtype, scale: float) -> Model | None:
        """None if PyTorch must run this call."""
        form = None
        try:
            if not self._is_current(scale):
                self._follow(scale)
            if not self._architecture:
                return None
            form = self._form(arguments, dtype)
            refusal = next((reason for each, reason in self._refused if each == form), "")
            if refusal != self.refusal:
                self._start_over(refusal)
            return None if refusal else self._find(form) or self._add(form)
        except CompileError as error:
            if str(error) != self.refusal:
                log.warning("Ingot leaves %s to PyTorch: %s", self._name, " ".join(str(error).split()))
            self._refused += [(form, str(error))] if form else []
            self._start_over(str(error))
            return None

    def _start_over(self, refusal: str) -> None:
        self.refusal = refusal
        self.models.clear()
        self._component.place()
        self._watch = Watch(self.module)

    def _follow(self, scale: float) -> None:
        """Brings the models up to date with the module."""
        previous, self._architecture, self._watch, self._scale = self._architecture, "", None, scale
        described = architecture.describe(self.module)
        versions = weights.versions(self.module, scale)
        changed = {name for name, version in versions.items() if version != self._versions.get(name)}
        if described != previous:
            self._start_over("")
        if described != previous or changed:
            self._refused.clear()
        self._set_weights([model for _, model in self.models], changed)
        self._architecture = described

    def _add(self, form: Form) -> Model:
        def compile_for(target: str, device: str | None) -> Model:
            traced = architecture.skeleton(self.module, form.dtype)
            self._calls.adapt(traced)
            return form.compile(traced, target, device)

        if self._is_guess:
            self.models.clear()
        model = self._library.model(self._name, (self._architecture, form), compile_for)
        self._set_weights([model], set(self._versions))
        self.models.append((form, model))
        return model

    def _set_weights(self, models: list[Model], names: set[str]) -> None:
        """The models borrow the tensors. One that is then written is set again before the next run."""
        self._watch = None
        self._versions = weights.lend(self.module, self._scale, names, self._component.home, models)
        self._watch = Watch(self.module)
