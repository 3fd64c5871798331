"""diffusers' pipelines for images and video."""

import importlib.util
from collections.abc import Iterable, Mapping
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
    frames: _Range | None = None,
    tokens: _Range | None = None,
    target: str | None = None,
    precision: str | None = None,
    device: Any = None,
    calibration: Iterable[str | Mapping[str, Any]] | None = None,
) -> _Pipeline:
    """Compiles the encoders, denoisers, ControlNets and VAE of a pipeline in place, and returns it.

    Args:
        height, width: The inclusive range of the sides, in pixels. By default the pipeline's own size.
        batch: The range of the number of images or videos in a call.
        frames: The range of `num_frames`. By default the pipeline's own.
        tokens: The range of `max_sequence_length`, or of the length of `prompt_embeds`.
        target, precision, device: As for `ingot.compile`. "fp8" and "int8" apply to what runs at every step.
        calibration: For "fp8" and "int8": a few prompts, or dicts of the pipeline's arguments.
    """
    if importlib.util.find_spec("diffusers") is None:
        raise CompileError("this needs diffusers; run: pip install 'ingot-compiler[diffusers]'")
    from ._integrations.diffusers import install

    ranges = {"height": height, "width": width, "frames": frames, "batch": batch, "tokens": tokens}
    install(pipe, ranges, target, precision, device, calibration)
    return pipe
