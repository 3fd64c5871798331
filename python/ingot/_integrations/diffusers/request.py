"""A call of the whole pipeline, and the same call at other sizes.

Only the names of `__call__`'s arguments are known here, which diffusers keeps alike across its pipelines.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
import traceback
from collections.abc import Mapping
from typing import Any

import diffusers
import PIL.Image
import torch
from torch.utils import _pytree as pytree

from ..._runtime.errors import CompileError, InputError
from ..modules.calls import Arguments

Range = tuple[int, int]

SIDES = {"height": "height", "width": "width", "frames": "num_frames"}  # and the arguments that give them
_COPIES = ("num_images_per_prompt", "num_videos_per_prompt")
_TOKENS = "max_sequence_length"
_SIZES = SIDES | {"tokens": _TOKENS}
_EMBEDDED_TOKENS = (1, 308)  # four of CLIP's windows, which tools for long prompts join
_LONG_PROMPT = "a " * 2048
_NO_GRAD = torch.no_grad()(lambda: None).__code__.co_filename


def _parameters(pipe: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipe.__call__).parameters


def parse_ranges(pipe: Any, given: Mapping[str, Any]) -> dict[str, Range]:
    """Without the dimensions that are left to the calls."""
    ranges: dict[str, Range] = {}
    parameters = _parameters(pipe)
    latent = getattr(pipe, "vae_scale_factor", getattr(pipe, "vae_scale_factor_spatial", 1))
    if given["frames"] is not None and SIDES["frames"] not in parameters:
        raise CompileError(f"a {type(pipe).__name__} takes no num_frames; leave out frames")
    for name, value in given.items():
        unit = latent if name in ("height", "width") else 1
        match (value, value) if isinstance(value, int) else value:
            case None:
                ranges |= {name: _EMBEDDED_TOKENS} if name == "tokens" and _TOKENS not in parameters else {}
            case (int(low), int(high)) if 0 < low <= high and low % unit == high % unit == 0:
                ranges[name] = 1 if name == "batch" else low, high
            case _:
                raise CompileError(
                    f"{name} is {value!r}; give (min, max) or one number, with 0 < min <= max"
                    + (f", in multiples of {unit} pixels" if unit > 1 else "")
                )
    return ranges


def _sides_of(picture: Any) -> tuple[int, ...]:
    if isinstance(picture, PIL.Image.Image):
        return picture.height, picture.width
    shape = tuple(getattr(picture, "shape", ()))
    return () if len(shape) < 3 else shape[-2:] if isinstance(picture, torch.Tensor) else shape[-3:-1]


def _resized(picture: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    if _sides_of(picture) != old:
        return picture
    if isinstance(picture, PIL.Image.Image):
        return picture.resize((new[1], new[0]))
    rows, columns = (torch.arange(to) * size // to for size, to in zip(old, new, strict=True))
    if isinstance(picture, torch.Tensor):
        return picture[..., rows, :][..., columns]
    return picture[..., rows.numpy(), :, :][..., columns.numpy(), :]


@dataclasses.dataclass(frozen=True)
class Request:
    pipe: Any
    arguments: Arguments
    identity: object = None  # the same for as long as one call of the pipeline lasts

    @staticmethod
    def current() -> Request | None:
        """The call that this thread is in. `torch.no_grad`, around every pipeline, has its arguments."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            held = frame.f_locals if frame.f_code.co_filename == _NO_GRAD else {}
            pipe, *args = held.get("args") or [None]
            if isinstance(pipe, diffusers.DiffusionPipeline) and held["func"].__name__ == "__call__":
                positional = dict(zip(_parameters(pipe), args, strict=False))
                return Request(pipe, positional | held["kwargs"], held["kwargs"])
        return None

    def _picture(self) -> tuple[int, ...]:
        """The sides of the image that the call starts from, if any."""
        pictures = pytree.tree_leaves(
            [self.arguments.get(name) for name in ("image", "video", "control_image")]
        )
        return next(filter(None, map(_sides_of, pictures)), ())

    def sizes(self) -> dict[str, int]:
        """Those that the call states."""
        given = {name: x for name, x in self.arguments.items() if x is not None}
        sizes = {name: given[each] for name, each in _SIZES.items() if each in given}
        if "height" not in _parameters(self.pipe):
            sizes |= dict(zip(SIDES, self._picture(), strict=False))
        prompts = given.get("prompt_embeds", given.get("prompt", ""))
        if isinstance(prompts, torch.Tensor) and prompts.dim() == 3:
            sizes["tokens"] = prompts.shape[1]
        copies = next((given[name] for name in _COPIES if name in given), 1)
        return sizes | {"batch": copies * (1 if isinstance(prompts, str) else len(prompts))}

    def check(self, ranges: Mapping[str, Range]) -> None:
        for name, size in self.sizes().items():
            low, high = ranges.get(name, (size, size))
            if not low <= size <= high:
                raise InputError(
                    f"{name} is {size}, but the pipeline was compiled for {low} to {high}; call "
                    f"ingot.diffusers.accelerate again with {name}=({min(low, size)}, {max(high, size)})"
                )

    def at(self, sizes: Mapping[str, int], is_brief: bool = False) -> Arguments:
        """The arguments of a short run on the host. Its prompt is the longest, or the briefest."""
        parameters, arguments = _parameters(self.pipe), {}
        batch, tokens = sizes.get("batch"), sizes.get("tokens")
        old = self._picture()
        new = tuple(sizes.get(side, size) for side, size in zip(SIDES, old, strict=False))
        for name, value in self.arguments.items():
            if name.startswith("callback") or name in ("generator", "latents", "timesteps", "sigmas"):
                continue
            value = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), value)
            if "prompt" in name and isinstance(value, torch.Tensor):
                value = value[[0] * batch] if batch else value
                value = value[:, [0] * tokens] if tokens and "pooled" not in name else value
            elif "prompt" in name and pytree.tree_all(lambda x: isinstance(x, str), value):
                own = [value] if isinstance(value, str) else value
                first = "a a" if is_brief and len(set(own)) > 1 else " " if is_brief else _LONG_PROMPT
                # Prompts that differ stay so, since only they may come with a mask.
                texts = [first] + [" " if len(set(own)) > 1 else first] * ((batch or len(own)) - 1)
                value = texts if len(texts) > 1 else first
            elif old and name.endswith(("image", "video")):
                value = pytree.tree_map(lambda x: _resized(x, old, new), value)
            arguments[name] = value
        changes = dict.fromkeys(_COPIES if batch else (), 1) | {"num_inference_steps": 3, "strength": 1}
        return arguments | self.sized(sizes) | {name: x for name, x in changes.items() if name in parameters}

    def sized(self, sizes: Mapping[str, int]) -> Arguments:
        """The arguments that ask for these sides and this length of text."""
        parameters = _parameters(self.pipe)
        return {each: sizes[name] for name, each in _SIZES.items() if name in sizes and each in parameters}

    @staticmethod
    def usual(pipe: Any) -> list[Request]:
        """A prompt alone. A pipeline that picks the nearest of its own sizes may be told not to."""
        switch = {"use_resolution_binning": False}
        changes = [switch, {}] if switch.keys() <= _parameters(pipe).keys() else [{}]
        return [Request(pipe, {"prompt": "", **each}) for each in changes]

    def with_pictures(self, ranges: Mapping[str, Range]) -> Request | None:
        """With a blank for each image that it takes. None if their size is not known."""
        names = [name for name in ("image", "mask_image", "control_image") if name in _parameters(self.pipe)]
        if not names or not {"height", "width"} <= ranges.keys():
            return None
        blank = PIL.Image.new("RGB", (ranges["width"][1], ranges["height"][1]))
        pictures: Arguments = dict.fromkeys(names, blank)
        if nets := getattr(getattr(self.pipe, "controlnet", None), "nets", None):
            pictures[names[-1]] = [blank] * len(nets)
        return Request(self.pipe, self.arguments | pictures)

    def unguided(self) -> Request:
        """Guidance doubles the batch in many pipelines."""
        changes = {"guidance_scale": 1.0} if "guidance_scale" in _parameters(self.pipe) else {}
        return Request(self.pipe, self.arguments | changes)

    def counts_tokens(self) -> bool:
        """Whether `at` can set the length of the text."""
        return _TOKENS in _parameters(self.pipe) or self.arguments.get("prompt_embeds") is not None
