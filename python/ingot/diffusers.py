"""Stable Diffusion pipelines."""

import importlib.util
from typing import Any, TypeVar

from ._runtime.errors import CompileError

__all__ = ["accelerate"]

_Pipeline = TypeVar("_Pipeline")
_Range = int | tuple[int, int]


def accelerate(
    pipe: _Pipeline,
    height: _Range | None = None,
    width: _Range | None = None,
    batch: _Range = 1,
    *,
    tokens: _Range = (1, 308),
    target: str | None = None,
    precision: str | None = None,
    device: Any = None,
) -> _Pipeline:
    """Compiles the text encoders, U-Net, VAE and ControlNets of a pipeline in place, and returns it.

    Args:
        height, width: The inclusive range of the images' sides, in pixels. By default the U-Net's own size.
        batch: The range of the number of images in a call.
        tokens: The range of the length of `prompt_embeds`.
        target, precision, device: As for `ingot.compile`.
    """
    if importlib.util.find_spec("diffusers") is None:
        raise CompileError("this needs diffusers; run: pip install 'ingot-compiler[diffusers]'")
    from ._integrations.diffusers import install

    install(
        pipe, {"height": height, "width": width, "batch": batch, "tokens": tokens}, target, precision, device
    )
    return pipe
