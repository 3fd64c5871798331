"""What `precision` means for each part, and the calls that 8 bits are calibrated on."""

from collections.abc import Iterable, Mapping
from typing import Any

import diffusers
import torch
from torch import nn

from ..._compile import NARROW
from ..._runtime.errors import CompileError
from ..modules.calls import Arguments
from .component import is_autoencoder, models_of


def is_denoiser(model: nn.Module) -> bool:
    """A transformer, U-Net or ControlNet, which runs at every step."""
    return isinstance(model, diffusers.ModelMixin) and not is_autoencoder(model)


def has_16_bits(pipe: Any) -> bool:
    return any(is_denoiser(model) and model.dtype.itemsize == 2 for _, model in models_of(pipe))


def wide(precision: str | None, dtype: torch.dtype) -> str | None:
    """For work that 8 bits are not worth their error in, since it is done once for a picture."""
    if precision not in NARROW:
        return precision
    return "bf16" if dtype == torch.float32 else None


def precision_for(model: Any, dtype: torch.dtype, asked: str | None, beside_16_bits: bool) -> str | None:
    if is_autoencoder(model) and dtype == torch.float32:
        overflows = asked == "fp16" and model.config.get("force_upcast")
        # tf32 has the digits of fp16 and the range of fp32. PyTorch's convolutions use it too.
        if overflows or asked in NARROW or (asked is None and beside_16_bits):
            return "tf32"
    return asked if is_denoiser(model) else wide(asked, dtype)


def calibration_requests(calibration: Any, precision: str | None) -> list[Arguments]:
    """The arguments of each call of the pipeline."""
    if calibration is None:
        return []
    if precision not in NARROW:
        raise CompileError(f"calibration is for precision='fp8' or 'int8', not {precision!r}; leave it out")
    is_single = isinstance(calibration, (str, Mapping)) or not isinstance(calibration, Iterable)
    given = [calibration] if is_single else list(calibration)
    if not given or not all(isinstance(each, (str, Mapping)) for each in given):
        raise CompileError("calibration must be a list of prompts, or of dicts of the pipeline's arguments")
    return [{"prompt": each} if isinstance(each, str) else dict(each) for each in given]
