"""Swaps compiled methods into a model, and keeps them up to date with its weights and layers."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import threading
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ..._runtime.errors import CompileError, DeviceError, FileError, InputError
from ..._runtime.model import Model
from ..modules import weights
from ..modules.calls import Arguments
from ..modules.place import Place
from ..modules.watch import Watch
from . import examples, loop, patches, soundness
from .form import Call, Form
from .method import Method
from .ranges import Ranges
from .residence import Residence, move
from .steps import compile_steps

log = logging.getLogger("ingot")

_METHODS = re.compile(r"forward|get_(text|image|audio|video)_features")
_ENCODE_BATCH = 32  # sentence-transformers' default
_MOST_ENCODED_TOKENS = 8192  # some embedding models state far more than memory could be planned for


def _refuse_copy(*_: Any) -> NoReturn:
    raise FileError(
        "an accelerated model cannot be pickled or copied; copy it before accelerate, or use "
        "save_pretrained, and accelerate the copy"
    )


class Accelerated:
    def __init__(
        self, module: Any, device: torch.device, ranges: Ranges, example: Any, options: dict[str, Any]
    ) -> None:
        """`device` is where the user has put the module."""
        self._place = Place.choose(options["target"], options["precision"], options["device"], device)
        if not self._place.device and self._place.target != "cpu":
            raise DeviceError(
                f"no GPU here can run the target {self._place.target}; leave out target, or make a file for "
                "another machine with ingot.transformers.compile"
            )
        self._module, self._ranges, self._example = module, ranges, example
        self._options: dict[str, Any] = options | {
            "target": self._place.target,
            "device": self._place.device or None,
        }
        self.residence = Residence(module, device)
        self.methods: dict[str, Method] = {}
        self._steps: Model | None = None  # of generation
        self._generating: dict[tuple[Any, str], Callable[..., Any]] = {}  # its methods, by layer and name
        self._description: Any = None
        self._versions: dict[str, Any] = {}  # of the weights that every model has
        self._watch: Watch | None = None
        self._lock = threading.RLock()
        self._is_inside = False  # of a call that has looked for changes already

    def start(self) -> None:
        """A failure leaves a plain PyTorch model."""
        try:
            self._build(is_first=True)
        except BaseException:
            self.stop()
            move(self._module, self.residence.device)
            raise

    def stop(self) -> None:
        """Leaves the weights on the host."""
        patches.remove(self._module)
        self._generating.clear()
        self._forget()

    def _forget(self) -> None:
        """The device memory goes now, not when the collector comes by."""
        self.methods.clear()
        self._steps = self._description = self._watch = None

    def _build(self, is_first: bool) -> None:
        module = self._module
        self._versions = weights.versions(module, 1)  # first, since it may copy weights out of a mapped file
        description = soundness.describe(module)
        self._forget()
        for name in filter(_METHODS.fullmatch, dir(type(module))):
            compile_for = functools.partial(self._compile, name)
            self.methods[name] = Method(
                self._original(name), module.config, self._ranges, self._place.home, compile_for
            )
        if is_first and (self._example is not None or not module.can_generate()):
            self._prepare()
        check = None
        if module.can_generate():
            self._steps, check = compile_steps(module, self._ranges, {}, self._options, self.residence.settle)
        self.residence.settle()
        self._lend(self._models(), set(self._versions))  # only now is there memory on the host to share
        if check:
            check()
        self._patch()
        self._description, self._watch = description, Watch(module)

    def _original(self, name: str) -> Callable[..., Any]:
        return types.MethodType(getattr(patches.own_class(self._module), name), self._module)

    def _prepare(self) -> None:
        if (example := examples.given(self._example, self._options)) is not None:
            self.methods["forward"].prepare(dict(example), is_guess=False)
            return
        prepare = functools.partial(self.methods["forward"].prepare, is_guess=True)
        if examples.with_usual_call(self._module, self._ranges, prepare) is None:
            log.info("%s will be compiled at its first call", type(self._module).__name__)

    def _patch(self) -> None:
        patches.remove(self._module)
        self.residence.settle()
        own = vars(self._module)
        with patches.recorded(self._module):
            for name in self.methods:
                own[name] = self._stand_in(name)
            own["_apply"], own["__reduce_ex__"] = self._apply, _refuse_copy
        self._generating.clear()
        if self._steps is None:
            return
        module = self._module
        stepping = loop.Stepping(module, self._steps, module.forward)
        patches.replace_class(module, **loop.members(patches.own_class(module)))
        with patches.recorded(module):
            own[loop.STEPPING] = stepping
            for place, method in {**stepping.methods(module), (module, "generate"): module.generate}.items():
                self._generating[place] = method
                vars(place[0])[place[1]] = self._following(*place)

    def _following(self, layer: Any, name: str) -> Callable[..., Any]:
        """A method of generation that looks for changes first, and not again for each token."""

        @functools.wraps(self._generating[layer, name], updated=())
        def following(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                if not self._is_current():
                    self._follow()
                was_inside, self._is_inside = self._is_inside, True
                try:
                    return self._generating[layer, name](*args, **kwargs)
                finally:
                    self._is_inside = was_inside

        return following

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        return self.residence.apply(*args, **kwargs)

    def _stand_in(self, name: str) -> Callable[..., Any]:
        @functools.wraps(self._original(name))
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                return self._call(name, args, kwargs)

        return stand_in

    def _call(self, name: str, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        if self._watch is None:
            self._follow()
        # Looking for changes takes a while, which had better pass while the GPU works.
        try:
            result = self.methods[name].repeat(args, kwargs)
        except InputError:
            if self._is_current():
                raise
            result = None
        if not self._is_current():
            for model in self._models() if result is not None else ():
                with contextlib.suppress(InputError):  # such as a new token, which the old table lacks
                    model.synchronize()
            self._follow()
        elif result is not None:
            return result
        return self.methods[name](args, kwargs)

    def _is_current(self) -> bool:
        return self._is_inside or (self._watch is not None and self._watch.is_current())

    def _follow(self) -> None:
        """Brings the models up to date with the module."""
        self._watch = None
        self.residence.settle()
        versions = weights.versions(self._module, 1)
        if soundness.describe(self._module) != self._description:
            log.info("the layers or the configuration of %s have changed", type(self._module).__name__)
            self._build(is_first=False)
            return
        self._lend(self._models(), {name for name, x in versions.items() if x != self._versions.get(name)})
        self._watch = Watch(self._module)

    def _models(self) -> list[Model]:
        models = [model for method in self.methods.values() for _, model in method.models]
        return models if self._steps is None else [*models, self._steps]

    def _lend(self, models: list[Model], names: set[str]) -> None:
        self._versions = weights.lend(self._module, 1, names, self._place.home, models)

    def _compile(self, name: str, form: Form, call: Call) -> Model:
        options = dict(self._options)
        # It would refuse a later call that has no mask, and so no padding.
        if self._watch is not None and "attention_mask" not in call.arguments:
            options["remove_padding"] = False
        model = form.compile(patches.twin_for(self._module, name), call, options)
        if self._watch is not None:
            self._lend([model], set(self._versions))
            self._watch = Watch(self._module)
        return model


def accelerate_all(module: Any, batch: Any, tokens: Any, dims: Any, kwargs: Any, **options: Any) -> None:
    models = soundness.models_in(module)
    if not models:
        raise CompileError(
            f"a {type(module).__name__} is not a model of transformers, and holds none; pass such a model, "
            "as in pipe.model, or use ingot.compile"
        )
    usual: tuple[int, ...] = ()
    if isinstance(length := getattr(module, "max_seq_length", None), int) and module is not models[0]:
        usual = _ENCODE_BATCH, min(length, _MOST_ENCODED_TOKENS)
    for model in models:
        ranges = Ranges.parse(model, batch, tokens, dims, *usual)
        accelerated = Accelerated(model, model.device, ranges, kwargs, options)
        soundness.describe(model)  # a refusal should not cost an earlier acceleration
        if isinstance(earlier := getattr(model._apply, "__self__", None), Accelerated):
            earlier.stop()
        accelerated.start()
