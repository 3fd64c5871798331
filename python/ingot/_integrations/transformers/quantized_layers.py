"""Linear layers that hold a quantised checkpoint's tensors under its names. Each format only unpacks them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


@torch.library.custom_op("ingot::dequantize", mutates_args=())
def _dequantize(
    levels: torch.Tensor,
    scales: torch.Tensor,
    zero_points: torch.Tensor | None,
    bits: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    groups = torch.unflatten(levels.float(), 1, (scales.shape[1], -1))
    steps = groups if zero_points is None else groups - zero_points[..., None]
    return (steps * scales[..., None]).flatten(1).to(dtype).contiguous()


_dequantize.register_fake(
    lambda levels, scales, zero_points, bits, dtype: levels.new_empty(levels.shape, dtype=dtype)
)


class Unpacked(NamedTuple):
    levels: torch.Tensor  # [out, in]
    scales: torch.Tensor  # [out, groups]
    zero_points: torch.Tensor | None = None
    group_of: torch.Tensor | None = None  # each input's group, where they are not in order


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Each word's, the lowest first, along the last axis."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & ((1 << bits) - 1)).to(torch.uint8).flatten(-2)


class QuantizedLinear(nn.Module):
    """`settings` are those of the checkpoint's quantization_config that concern this layer."""

    def __init__(
        self, like: nn.Linear, tensors: Mapping[str, torch.Tensor], settings: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = like.in_features, like.out_features
        self.bits, self.settings = settings.get("bits", 8), dict(settings)
        for name, tensor in {"bias": None, **tensors}.items():
            self.register_buffer(name, tensor)

    def unpack(self) -> Unpacked:
        raise NotImplementedError

    def _centred(self, levels: torch.Tensor, scales: torch.Tensor, group_of: Any) -> Unpacked:
        """For a zero point in the middle of the levels."""
        if self.bits == 8:
            return Unpacked((levels.int() - 128).to(torch.int8), scales, None, group_of)
        return Unpacked(levels, scales, torch.full_like(scales, 2 ** (self.bits - 1)), group_of)

    def _by_row(self, scales: torch.Tensor) -> torch.Tensor:
        """From one for the tensor, for each row or for each block."""
        rows, columns = self.settings.get("block") or (1, self.in_features)
        if scales.numel() == 1:
            return scales.reshape(1, 1).expand(self.out_features, 1)
        scales = scales.reshape(len(scales), -1).repeat_interleave(rows, 0)[: self.out_features]
        is_ragged = self.in_features % columns != 0
        return scales.repeat_interleave(columns, 1)[:, : self.in_features] if is_ragged else scales

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels, scales, zero_points, group_of = self.unpack()
        if group_of is not None:
            order = group_of.argsort(stable=True)
            x, levels = x[..., order], levels[:, order]
        bias: Any = self.bias
        weight = _dequantize(levels, scales, zero_points, self.bits, x.dtype)
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))


class Plain(QuantizedLinear):
    """compressed-tensors' 8-bit formats, and transformers' own fp8."""

    def unpack(self) -> Unpacked:
        own: Any = self._buffers
        scales = self._by_row(own["weight_scale"] if "weight_scale" in own else own["weight_scale_inv"])
        zero_points = None if self.settings.get("symmetric", True) else self._by_row(own["weight_zero_point"])
        if zero_points is not None and self.bits < 8:  # whose levels count from zero
            middle = 2 ** (self.bits - 1)
            return Unpacked(own["weight"] + middle, scales, zero_points + middle, own.get("weight_g_idx"))
        return Unpacked(own["weight"], scales, zero_points, own.get("weight_g_idx"))


class Packed(QuantizedLinear):
    """compressed-tensors' pack-quantized: levels along the inputs, and zero points along the outputs."""

    def unpack(self) -> Unpacked:
        own: Any = self._buffers
        levels = _fields(own["weight_packed"], self.bits)[:, : self.in_features]
        scales, group_of = self._by_row(own["weight_scale"]), own.get("weight_g_idx")
        if self.settings["symmetric"]:
            return self._centred(levels, scales, group_of)
        return Unpacked(
            levels, scales, _fields(own["weight_zero_point"].T, self.bits).T[: self.out_features], group_of
        )


class Gptq(QuantizedLinear):
    """Transposed, and packed as in `Packed`. The first version of the format stores zero points less one."""

    def unpack(self) -> Unpacked:
        own: Any = self._buffers
        levels, scales = _fields(own["qweight"].T, self.bits), own["scales"].T
        group_of = own["g_idx"] if self.settings["reorders"] else None
        if self.settings["symmetric"]:
            return self._centred(levels, scales, group_of)
        zero_points = (_fields(own["qzeros"], self.bits).T.int() + self.settings["shift"]) % 2**self.bits
        return Unpacked(levels, scales, zero_points, group_of)


class Awq(QuantizedLinear):
    """Transposed, and packed along the outputs. A word has its four even outputs first."""

    def unpack(self) -> Unpacked:
        own: Any = self._buffers

        def in_order(words: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(_fields(words, 4), 1, (-1, 2, 4)).transpose(2, 3).flatten(1).T

        return Unpacked(in_order(own["qweight"]), own["scales"].T, in_order(own["qzeros"]))
