"""Convolution, pooling and resizing of channels-last images.

Ingot's operators take channels first. Its passes cancel the permutations around them.
"""

from collections.abc import Callable
from typing import Any

from ._dims import static
from ._errors import Refused
from ._operator import OPERATORS, define, operator
from ._tensor import Tensor, aten
from ._views import narrow


def channels_first(x: Tensor) -> Tensor:
    return aten("movedim", x, -1, 1)


def channels_last(x: Tensor) -> Tensor:
    return aten("movedim", x, 1, -1)


def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    sides: int,
    stride: Any,
    pad: Any,
    dilate: Any,
    group: int,
    transposed: bool = False,
) -> Tensor:
    if not x._rank() == w._rank() == sides + 2:
        raise Refused(f"the input is {x.shape()} and the filter {w.shape()}; both need {sides + 2} axes")
    window = {"stride": stride, "padding": pad, "dilation": dilate, "output_padding": 0}
    operands = {"weight": channels_first(w), "bias": bias, "groups": group, "transposed": transposed}
    return channels_last(aten("convolution", channels_first(x), **operands, **window))


def without_padded_channels(w: Tensor, x: Tensor) -> Tensor:
    """A few-channel filter comes padded to 4 or 8 channels. Cutting it saves padding the image with zeros."""
    channels = static(x._size(-1), "the number of channels")
    padded = 4 if channels <= 4 else max(channels, 8)
    if w._size(-1) != padded:
        raise Refused(f"the filter is {w.shape()}; for {channels} channels, pad its last axis to {padded}")
    return narrow(w, -1, 0, channels)


@operator
def depthwise_conv3d(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    stride: Any,
    pad: Any,
    dilate: Any = 1,
    group: int = 1,
    bias: bool = False,
) -> Tensor:
    if bias != (b is not None):
        raise Refused(f"bias={bias}, but the call has {'no' if b is None else 'a'} bias")
    return convolve(x, w, b, 3, stride, pad, dilate, group)


class _DepthwiseConv3d(OPERATORS["depthwise_conv3d"]):  # type: ignore[misc,valid-type]
    """The constructor and the call both have a parameter `bias`."""

    def __call__(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Any:
        return super().__call__(x, w, bias)


_DepthwiseConv3d.__name__ = "depthwise_conv3d"
OPERATORS["depthwise_conv3d"] = _DepthwiseConv3d


def pooling(name: str) -> Callable[..., Tensor]:
    def pool(x: Tensor, *, kernel_size: Any, stride: Any, pad: Any) -> Tensor:
        if x._rank() != (rank := 5 if name.endswith("3d") else 4):
            raise Refused(f"the input is {x.shape()}; it needs {rank} axes")
        window = {"kernel_size": kernel_size, "stride": stride, "padding": pad, "count_include_pad": True}
        return channels_last(aten(name, channels_first(x), **window))

    return pool


define("max_pool2d", pooling("max_pool2d"))
define("avg_pool2d", pooling("avg_pool2d"))


@operator
def upsampling2d(x: Tensor, *, scale_factor: float, mode: str) -> Tensor:
    names = {"nearest": "upsample_nearest2d", "bilinear": "upsample_bilinear2d"}
    if x._rank() != 4:
        raise Refused(f"the input is {x.shape()}; give [batch, height, width, channels]")
    if mode not in names:
        raise Refused(f"mode is {mode!r}; give 'nearest' or 'bilinear'")
    return channels_last(
        aten(f"{names[mode]}.vec", channels_first(x), scale_factors=[float(scale_factor)] * 2)
    )


@operator
def upsampling2d_add(x: Tensor, r: Tensor, *, scale_factor: float, mode: str) -> Tensor:
    return upsampling2d(x, scale_factor=scale_factor, mode=mode) + r
