"""Finds a pipeline's models and their parts, and decides where PyTorch's copies of their weights lie."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import diffusers
import torch
import transformers
from torch import nn

from ..modules import architecture

_HOST = torch.device("cpu")
_SEQUENCES = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def models_of(pipe: Any) -> Iterator[tuple[str, Any]]:
    """Without the safety checker, which works on finished pictures with NumPy."""
    for name, module in pipe.components.items():
        if isinstance(module, nn.Module) and name != "safety_checker":
            yield name, module


def is_autoencoder(model: Any) -> bool:
    return (
        isinstance(model, diffusers.ModelMixin) and hasattr(model, "decode") and "decoder" in model._modules
    )


def paths_of_parts(module: Any) -> list[tuple[str, str]]:
    """The path of a model in the module, and of a part in that model. Tiling stays outside the parts."""
    if isinstance(getattr(module, "nets", None), nn.ModuleList):  # several ControlNets
        return [(f"nets.{i}", "") for i, _ in module.nets.named_children()]  # each once
    if is_autoencoder(module):
        return [("", path) for path in ("decoder", "encoder") if module._modules.get(path) is not None]
    return [("", "")] if isinstance(module, (diffusers.ModelMixin, transformers.PreTrainedModel)) else []


def is_streamed(module: nn.Module) -> bool:
    """Whether accelerate or diffusers brings its layers to the device one by one."""
    return any(
        ("_hf_hook" in vars(layer) and type(layer._hf_hook).__name__ != "CpuOffload")
        or any("offload" in name for name in getattr(vars(layer).get("_diffusers_hook"), "hooks", ()))
        for layer in module.modules()
    )


def _put_smallest_first(model: nn.Module) -> None:
    """A text encoder would begin with its large table. Layers that run in their order keep it."""

    def candidates(module: nn.Module, path: list[str]) -> Iterator[tuple[int, list[str]]]:
        if own := list(module.parameters(recurse=False)):
            yield sum(x.numel() for x in own), path
        for name, child in () if isinstance(module, _SEQUENCES) else module.named_children():
            yield from candidates(child, [*path, name])

    module = model
    for step in min(candidates(model, []), default=(0, []))[1]:
        module._modules = {step: module._modules[step], **module._modules}
        module = module.get_submodule(step)


class Resident(Protocol):
    """A part, as its component sees it."""

    module: nn.Module
    refusal: str

    def release(self) -> None: ...


class _Summons(architecture.Inert):
    """Brings a layer of a compiled part to the device when PyTorch is to run it, as under `clip_skip`."""

    def __init__(self, component: Component) -> None:
        self._component = component

    def __call__(self, layer: nn.Module, args: Any) -> None:
        self._component.summon(layer)


class Component:
    """One of a pipeline's models. The weights of its compiled parts stay on the host, whatever `to` asks.

    Pipelines take a model's device and type from its first parameters, so those layers do follow.
    """

    def __init__(self, module: nn.Module, holder: nn.Module, home: torch.device) -> None:
        """`holder` is what the pipeline has: the module, or a list of ControlNets around it."""
        earlier = Component._of(module)
        self.module, self.home, self._holder = module, home, holder
        self.parts: dict[str, Resident] = {}
        self.device = _HOST if self.offloads else home
        self._summoned: set[nn.Module] = set()
        self._on_host: set[nn.Module] = set()
        if isinstance(module, transformers.PreTrainedModel):
            _put_smallest_first(module)
        # None once it has been converted, after which no weight has a type of its own.
        self._own_dtype: torch.dtype | None = earlier._own_dtype if earlier else self.dtype
        for handle in earlier._handles if earlier else ():
            handle.remove()
        layers = module.modules() if home != _HOST else ()
        self._handles: list[Any] = [
            layer.register_forward_pre_hook(_Summons(self)) for layer in layers if layer is not module
        ]
        vars(module)["_apply"] = self._apply

    @staticmethod
    def _of(module: nn.Module) -> Component | None:
        return getattr(vars(module).get("_apply"), "__self__", None)

    @staticmethod
    def cast_of(module: nn.Module) -> torch.dtype | None:
        component = Component._of(module)
        return component.cast(component.dtype) if component else None

    def cast(self, dtype: torch.dtype) -> torch.dtype | None:
        """What the weights are converted to for computing in `dtype`. None if each keeps its own type."""
        return None if dtype == self._own_dtype else dtype

    @property
    def offloads(self) -> bool:
        """accelerate sets this attribute before it first moves the model."""
        return "_old_forward" in vars(self._holder)

    def _first_layers(self) -> Iterator[nn.Module]:
        """Up to the first that has the model's type."""
        wide = getattr(self.module, "_keep_in_fp32_modules", None) or ()
        for path, layer, adapter in architecture.layers(self.module):
            if names := [name for name, x in layer._parameters.items() if x is not None]:
                yield adapter or layer
                if not any(each in path + names[0] for each in wide):
                    return

    @property
    def dtype(self) -> torch.dtype:
        *_, last = self._first_layers()
        return next(last.parameters()).dtype

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> nn.Module:
        asked = function(torch.empty(0, dtype=self.dtype, device=self.device))
        if asked.device != _HOST:
            self.device = self.home
        elif self.offloads:
            self.device = _HOST
            for part in self.parts.values():
                part.release()
        self._own_dtype = self._own_dtype if asked.dtype == self.dtype else None
        self._move(self.cast(asked.dtype))
        return self.module

    def _move(self, dtype: torch.dtype | None = None) -> None:
        """Puts the layers that PyTorch may run on the device, and the others on the host."""
        if is_streamed(self.module):
            return
        compiled = (part.module for part in self.parts.values() if not part.refusal)
        kept = (*self._first_layers(), *self._summoned)
        self._on_host = {each for x in compiled for each in x.modules()}
        self._on_host -= {each for x in kept for each in (x.modules() if x is not self.module else [x])}

        def placed(x: torch.Tensor) -> torch.Tensor:
            return x.to(self.device, dtype if x.is_floating_point() else None)

        with torch.inference_mode(False):
            for layer in self.module.modules():
                function = torch.Tensor.cpu if layer in self._on_host else placed
                nn.Module._apply(layer, function, recurse=False)  # type: ignore[no-untyped-call]

    def place(self) -> None:
        self._move(self.cast(self.dtype))

    def summon(self, layer: nn.Module) -> None:
        if layer in self._on_host and all(layer is not part.module for part in self.parts.values()):
            self._summoned.add(layer)
            self.place()
