"""Swaps compiled parts into a pipeline. Its modules stay what they are, but for `forward` and `_apply`."""

import logging
from collections.abc import Mapping
from typing import Any

import diffusers
import torch

from ..._runtime.errors import CompileError
from ..modules.calls import Arguments
from .component import Component, is_streamed, models_of, paths_of_parts
from .director import Director
from .library import Library
from .part import Part, forward_slot
from .precision import calibration_requests, has_16_bits
from .request import Request, parse_ranges

log = logging.getLogger("ingot")


def _obstacle(module: Any) -> str:
    if not paths_of_parts(module):
        return f"a {type(module).__name__} is no model of diffusers or transformers"
    if is_streamed(module):
        return "its layers are offloaded one by one; use enable_model_cpu_offload"
    for owner, path in paths_of_parts(module):
        part = module.get_submodule(owner).get_submodule(path)
        forward = getattr(part, forward_slot(part))
        if not isinstance(forward, Part) and getattr(forward, "__func__", None) is not type(part).forward:
            return "its forward has been replaced"
    return ""


def _swap_in(pipe: Any, director: Director) -> dict[torch.nn.Module, Part]:
    parts = {}
    for name, module in models_of(pipe):
        if obstacle := _obstacle(module):
            log.warning("Ingot leaves %s to PyTorch: %s", name, obstacle)
            continue
        components: dict[str, Component] = {}
        for owner, path in paths_of_parts(module):
            if owner not in components:
                components[owner] = Component(module.get_submodule(owner), module, director.library.home)
            part = Part(".".join(filter(None, (name, owner, path))), components[owner], path, director)
            parts[part.module] = part
        for component in components.values():
            component.place()
    for module in pipe.components.values():
        if (
            isinstance(module, torch.nn.Module)
            and not hasattr(module, "_hf_hook")
            and not is_streamed(module)
        ):
            module.to(director.library.home)
    return parts


def _calibrate(pipe: Any, parts: list[Part], requests: list[Arguments], director: Director) -> None:
    largest = {name: high for name, (_, high) in director.ranges.items()}
    try:
        for part in parts:
            part.calibrate(True)
        for arguments in requests:
            request = Request(pipe, arguments)
            request.check(director.ranges)
            pipe(**{"generator": torch.Generator().manual_seed(0), **request.sized(largest), **arguments})
    finally:
        for part in parts:
            part.calibrate(False)


def install(
    pipe: Any,
    ranges: Mapping[str, Any],
    target: str | None,
    precision: str | None,
    device: Any,
    calibration: Any,
) -> None:
    if not isinstance(pipe, diffusers.DiffusionPipeline):
        raise CompileError(
            f"a {type(pipe).__name__} is no DiffusionPipeline; pass a whole pipeline, or compile one model "
            "with ingot.compile"
        )
    parsed, requests = parse_ranges(pipe, ranges), calibration_requests(calibration, precision)
    library = Library(target, precision, device, pipe._execution_device)
    director = Director(parsed, library, precision, has_16_bits(pipe))
    parts = _swap_in(pipe, director)
    if requests:
        _calibrate(pipe, list(parts.values()), requests, director)
    torch.cuda.empty_cache()  # PyTorch would keep the memory that the weights have left
    for (module, _), calls in director.foresee(pipe).items():
        for call in calls if module in parts else ():
            parts[module].prepare(call)
