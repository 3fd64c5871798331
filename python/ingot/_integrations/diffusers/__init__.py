"""Swaps compiled parts into a pipeline. Its modules stay what they are, but for `forward` and `_apply`."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import diffusers
import torch
import transformers

from ..._runtime.errors import CompileError
from ..modules.architecture import is_patched
from .calls import Calls, ControlNetCalls, DecoderCalls, EncoderCalls, Ranges, TextCalls, UNetCalls
from .library import Library
from .part import Component, Part

log = logging.getLogger("ingot")


def _controlnets(pipe: Any) -> list[tuple[str, Any]]:
    controlnet: Any = getattr(pipe, "controlnet", None)
    if hasattr(controlnet, "nets"):
        return [(f"controlnet.nets.{i}", net) for i, net in controlnet.nets.named_children()]  # each once
    return [("controlnet", controlnet)]


def _components(pipe: Any, ranges: Ranges) -> Iterator[tuple[str, Any, dict[str, Calls]]]:
    """Each with its parts, by their paths in it."""
    kinds: dict[Any, Any] = {
        diffusers.UNet2DConditionModel: lambda unet: {"": UNetCalls(pipe, unet, ranges)},
        diffusers.ControlNetModel: lambda net: {"": ControlNetCalls(pipe, net, ranges)},
        diffusers.AutoencoderKL: lambda vae: {
            "decoder": DecoderCalls(pipe, vae, ranges),
            "encoder": EncoderCalls(pipe, vae, ranges),
        },
    }
    for kind in (transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection):
        kinds[kind] = lambda encoder: {"": TextCalls(pipe, encoder, ranges)}
    named: list[tuple[str, Any]] = [
        (name, getattr(pipe, name, None)) for name in ("unet", "vae", "text_encoder", "text_encoder_2")
    ]
    for name, module in named + _controlnets(pipe):
        if type(module) in kinds and is_patched(module) and not isinstance(module.forward, Part):
            log.warning("Ingot leaves %s to PyTorch: its forward has been replaced", name)
        elif type(module) in kinds:
            yield name, module, kinds[type(module)](module)
        elif module is not None:
            log.warning("Ingot leaves %s to PyTorch: it does not know a %s", name, type(module).__name__)


def install(
    pipe: Any, ranges: Mapping[str, Any], target: str | None, precision: str | None, device: Any
) -> None:
    if not isinstance(getattr(pipe, "unet", None), diffusers.UNet2DConditionModel):
        raise CompileError(
            f"a {type(pipe).__name__} has no UNet2DConditionModel as its unet; pass a Stable Diffusion "
            "pipeline that has not been through torch.compile, or compile its parts with ingot.compile"
        )
    if any(hasattr(each, "_hf_hook") for each in pipe.components.values()):
        raise CompileError(
            "the pipeline offloads its models, which Ingot cannot; call pipe.remove_all_hooks()"
        )
    components = list(_components(pipe, Ranges.parse(pipe, ranges)))
    library = Library(target, precision, device, pipe.unet.device)
    parts = []
    for name, module, calls in components:
        component = Component(module, library.home)
        parts += [Part(f"{name}.{path}".rstrip("."), component, path, calls[path], library) for path in calls]
        component.place()
    for module in pipe.components.values():
        if isinstance(module, torch.nn.Module):
            module.to(library.home)
    torch.cuda.empty_cache()  # PyTorch would keep the memory that the weights have left
    for part in parts:
        part.prepare()
