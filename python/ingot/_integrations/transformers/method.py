"""Serves the calls of one method of a model, such as `forward`, and compiles for each new form of call."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..._runtime.errors import CompileError, InputError
from ..._runtime.model import Model, begin_call
from ..modules.calls import Arguments, named, refuse_gradients
from . import slices
from .form import CONSTANTS, Call, Form
from .ranges import BATCHES, Range, Ranges

log = logging.getLogger("ingot")

_MOST_MODELS = 8  # each has the weights on the device
_MOST_ROUTES = 4096
_CONFIGURED = ("return_dict", "output_hidden_states", "output_attentions")  # None means the configuration's


def read_call(config: Any, signature: inspect.Signature, args: tuple[Any, ...], kwargs: Arguments) -> Call:
    """In the order of the signature, and without the arguments that say what is assumed anyway."""
    signature.bind(*args, **kwargs)
    assumed = {name: getattr(config, name, None) for name in _CONFIGURED} | {"use_cache": False}
    given = {name: x for name, x in named(signature, args, kwargs).items() if x is not assumed.get(name)}
    order = [name for name in signature.parameters if name in given] + sorted(given)
    return Call({name: given[name] for name in order}, config.is_encoder_decoder)


def _key(args: tuple[Any, ...], kwargs: Arguments) -> tuple[Any, ...] | None:
    """Equal for calls that go the same way. None if an argument is nested."""
    key: list[Any] = list(kwargs)
    for x in (*args, *kwargs.values()):
        if isinstance(x, torch.Tensor):
            key += x.shape, x.dtype, x.device, x.requires_grad
        elif isinstance(x, CONSTANTS):
            key += type(x), x
        else:
            return None
    return tuple(key)


class Method:
    def __init__(
        self,
        original: Callable[..., Any],
        config: Any,
        ranges: Ranges,
        home: torch.device,
        compile_for: Callable[[Form, Call], Model],
    ) -> None:
        self.models: list[tuple[Form, Model]] = []
        self._name, self._signature = original.__qualname__, inspect.signature(original)
        self._config, self._ranges, self._home, self._compile_for = config, ranges, home, compile_for
        # For the calls that have been seen: the model, and the position of each argument that it takes.
        self._routes: dict[Any, tuple[Model, list[tuple[str, int]]]] = {}
        self._seen: dict[Any, dict[str, Range]] = {}  # the extreme sizes, by kind of call
        self._refused: list[tuple[Form, str]] = []
        self._is_guess = False  # the one model was made for a call that has not come

    def prepare(self, arguments: Arguments, is_guess: bool) -> Model:
        """Compiles for a call before it comes."""
        model = self._model(self._example(arguments))
        self._is_guess = is_guess
        if is_guess:
            self._seen.clear()
        return model

    def for_all_sizes(self, arguments: Arguments) -> Model:
        """One model for the declared ranges. Unlike `prepare`, it does not settle for less."""
        call = self._example(arguments)
        return self._add(call, [Form.of(call, self._ranges.declared, counts) for counts in (True, False)])

    def _example(self, arguments: Arguments) -> Call:
        try:
            call = read_call(self._config, self._signature, (), arguments)
            for name, (argument, size) in call.sizes().items():
                if not self._ranges.holds(name, size):
                    raise self._ranges.refuse(argument, name, size)
        except (TypeError, InputError) as error:
            raise CompileError(f"kwargs is no call of {self._name} to compile for: {error}") from None
        return call

    def repeat(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Runs a call that is like an earlier one. For any other it gives None."""
        route = self._routes.get(_key(args, kwargs))
        if route is None:
            return None
        values = (*args, *kwargs.values())
        return route[0](**{name: values[i] for name, i in route[1]})

    def __call__(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        call = read_call(self._config, self._signature, args, kwargs)
        refuse_gradients(self._name, call.arguments)
        if not call.tensors:
            raise InputError(f"{self._name} is given no tensor; pass its inputs, as a tokenizer makes them")
        devices = {x.device for x in call.tensors}
        if devices not in ({self._home}, {torch.device("cpu")}):
            result, _ = self._run(self._call(call.replaced([x.to(self._home) for x in call.tensors])))
            return pytree.tree_map_only(torch.Tensor, lambda x: x.to(call.tensors[0].device), result)
        result, model = self._run(call)
        key = _key(args, kwargs)
        is_whole = all(self._ranges.holds(name, size) for name, (_, size) in call.sizes().items())
        if key is not None and is_whole and not any(x.requires_grad for x in call.tensors):
            if len(self._routes) == _MOST_ROUTES:
                self._routes.clear()
            names = [*list(self._signature.parameters)[: len(args)], *kwargs]
            self._routes[key] = model, [(name, names.index(name)) for name in call.arguments]
        return result

    def _call(self, arguments: Arguments) -> Call:
        return Call(arguments, self._config.is_encoder_decoder)

    def _run(self, call: Call) -> tuple[Any, Model]:
        outside = {name: x for name, x in call.sizes().items() if not self._ranges.holds(name, x[1])}
        for name, (argument, size) in outside.items():
            if name not in BATCHES or size < self._ranges.declared[name][0]:
                raise self._ranges.refuse(argument, name, size)
        if not outside:
            model = self._model(call)
            return model(**call.arguments), model
        name, (argument, size) = outside.popitem()
        low, high = self._ranges.declared[name]
        parts = [self._call(each) for each in slices.split(call, name, high)]
        if parts[-1].sizes()[name][1] >= low:
            first, model = self._run(parts[0])
            if axes := slices.joining_axes(model, name, parts[0].sizes()[name][1]):
                return slices.joined([first, *(self._run(each)[0] for each in parts[1:])], axes), model
        raise self._ranges.refuse(argument, name, size)

    def _serving(self, call: Call) -> Model | None:
        for form, model in self.models:
            if form.kind == call.kind:
                with contextlib.suppress(InputError):  # other sizes, or the other side of a guard
                    begin_call(model, call.tensors)
                    return model
        return None

    def _model(self, call: Call) -> Model:
        sizes = {name: size for name, (_, size) in call.sizes().items()}
        seen = self._seen.setdefault(call.kind, {})
        for name, size in sizes.items():
            low, high = seen.get(name, (size, size))
            seen[name] = min(low, size), max(high, size)
        model = self._serving(call)
        if model is None:
            model = self._add(call, self._forms(call, sizes, seen))
            if self._is_guess:
                del self.models[0]
        self._is_guess = False
        return model

    def _forms(self, call: Call, sizes: Mapping[str, int], seen: Mapping[str, Range]) -> Iterable[Form]:
        """From the most dynamic to the least. An axis that has had two sizes gets room for more."""
        declared = self._ranges.declared
        varied = {name: (low, high) for name, (low, high) in seen.items() if low < high}
        learnt = {name: (-(-low // 2), 1 << (high - 1).bit_length()) for name, (low, high) in varied.items()}
        # A trace takes a dynamic size to be at least 2.
        above_one = {name: each for name, each in declared.items() if sizes.get(name) != 1}
        for ranges in ({**learnt, **declared}, declared, above_one, {}):
            yield Form.of(call, ranges)
            yield Form.of(call, ranges, counts_images=False)

    def _add(self, call: Call, forms: Iterable[Form]) -> Model:
        """Compiles the first of the forms that serves the call."""
        tried: list[Form] = []
        errors, guards = [], []
        for form in forms:
            if form in tried:
                continue
            tried.append(form)
            try:
                model = self._compiled(form, call)
                if model.device is not None:  # a file for another machine cannot be asked
                    begin_call(model, call.tensors)
            except CompileError as error:
                errors.append(str(error))
            except InputError as error:
                guards.append(str(error))
            else:
                if errors and not form.ranges:
                    log.warning("Ingot compiles %s anew for each shape: %s", self._name, errors[0])
                self.models = [*self.models[1 - _MOST_MODELS :], (form, model)]
                self._routes.clear()
                return model
        raise CompileError([*errors, *guards][0])

    def _compiled(self, form: Form, call: Call) -> Model:
        for refused, reason in self._refused:
            if refused == form:
                raise CompileError(reason)
        log.info("compiling %s for %s", self._name, ", ".join(call.arguments))
        try:
            return self._compile_for(form, call)
        except CompileError as error:
            self._refused.append((form, str(error)))
            raise
