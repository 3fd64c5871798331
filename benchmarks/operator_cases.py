"""The operators of operators.py. All are in fp16 unless their title says otherwise."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Shape = tuple[int, ...]
MILLION = 1 << 20


class Operator(nn.Module):
    def __init__(self, function: Callable[..., Any], *inputs: torch.Tensor, unread_bytes: int = 0) -> None:
        super().__init__()
        self.function, self.inputs, self.unread_bytes = function, inputs, unread_bytes
        self.to(inputs[0].dtype if inputs[0].is_floating_point() else torch.float16).eval()

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


class ChannelsLast(nn.Module):
    """Ingot's results are row-major. This keeps a copy into that order out of a convolution's time."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.movedim(1, -1)


CASES: dict[str, Callable[[], Operator]] = {}


def add(name: str, make: Callable[..., Operator], *shapes: Shape) -> None:
    for shape in shapes:
        CASES[f"{name}, {' x '.join(map(str, shape))}"] = functools.partial(make, *shape)


def halves(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float16)


def images(*shape: int) -> torch.Tensor:
    return halves(*shape).to(memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d)


def on(function: Callable[..., Any], tensor: Callable[..., torch.Tensor] = halves) -> Callable[..., Operator]:
    return lambda *shape: Operator(function, tensor(*shape))


def linear(rows: int, depth: int, columns: int, dtype: torch.dtype = torch.float16) -> Operator:
    return Operator(nn.Linear(depth, columns), halves(rows, depth).to(dtype))


def convolution(
    width: int | None = None, taps: int = 3, dtype: torch.dtype = torch.float16
) -> Callable[..., Operator]:
    """In groups of `width` channels."""

    def make(*shape: int) -> Operator:
        kind, channels = nn.Conv2d if len(shape) == 4 else nn.Conv3d, shape[1]
        layer = kind(
            channels, channels, taps, padding=taps // 2, groups=channels // (width or channels), bias=False
        )
        order = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
        return Operator(
            nn.Sequential(layer.to(memory_format=order), ChannelsLast()), images(*shape).to(dtype)
        )

    return make


def depthwise(taps: int | Shape, stride: int = 1, multiplier: int = 1) -> Callable[..., Operator]:
    def make(*shape: int) -> Operator:
        channels, padding = shape[1], "same" if stride == 1 else taps // 2
        layer = nn.Conv2d(channels, channels * multiplier, taps, stride, padding, groups=channels, bias=False)
        return Operator(
            nn.Sequential(layer.to(memory_format=torch.channels_last), ChannelsLast()), images(*shape)
        )

    return make


def scatter(rows: int, columns: int, count: int) -> Operator:
    index = torch.rand(rows, columns).topk(count).indices
    return Operator(lambda x, i, y: x.scatter(1, i, y), halves(rows, columns), index, halves(rows, count))


def index_put(rows: int, width: int, count: int) -> Operator:
    index = torch.randperm(rows)[:count]
    return Operator(lambda x, i, y: x.index_put((i,), y), halves(rows, width), index, halves(count, width))


def attention(batch: int, heads: int, key_heads: int, queries: int, keys: int, size: int) -> Operator:
    function = functools.partial(F.scaled_dot_product_attention, enable_gqa=heads != key_heads)
    return Operator(
        function, halves(batch, heads, queries, size), *(halves(batch, key_heads, keys, size) for _ in "kv")
    )


def embedding(tokens: int, width: int) -> Operator:
    return Operator(
        nn.Embedding(65536, width), torch.randint(65536, (tokens,)), unread_bytes=(65536 - tokens) * width * 2
    )


def bags(count: int, each: int, width: int) -> Operator:
    layer, unread = nn.EmbeddingBag(65536, width, mode="sum"), max(65536 - count * each, 0) * width * 2
    return Operator(layer, torch.randint(65536, (count, each)), unread_bytes=unread)


def gather(matrices: int, rows: int, columns: int) -> Operator:
    index = torch.randint(2 * columns, (1, rows, columns))
    return Operator(
        lambda x, i: x.gather(2, i.expand(matrices, -1, -1)), halves(matrices, rows, 2 * columns), index
    )


def index_add(rows: int, width: int) -> Operator:
    return Operator(
        lambda x, i, y: x.index_add(0, i, y),
        halves(rows, width),
        torch.randint(rows, (rows,)),
        halves(rows, width),
    )


def grid_sample(*shape: int) -> Operator:
    grid = (torch.rand(shape[0], 2 * shape[2], 2 * shape[3], 2) * 2 - 1).half()
    return Operator(functools.partial(F.grid_sample, align_corners=False), halves(*shape), grid)


def bmm(batch: int, rows: int, depth: int, columns: int) -> Operator:
    return Operator(torch.bmm, halves(batch, rows, depth), halves(batch, depth, columns))


add("GELU", on(F.gelu), (128, 768), (16384, 3072))
add("Transpose", on(lambda x: x.t().contiguous()), (256, 256), (8192, 4096))
add("Concatenation", on(lambda x: torch.cat([x, x], 1)), (128, 768), (16384, 1024))
add("Padding", on(lambda x: F.pad(x, (1, 1, 1, 1))), (1, 64, 32, 32), (32, 64, 112, 112))
add(
    "Layer norm",
    lambda *shape: Operator(nn.LayerNorm(shape[1]), halves(*shape)),
    (128, 768),
    (32768, 1024),
    (262144, 96),
)
add("Softmax", on(lambda x: x.softmax(-1)), (128, 1000), (32768, 1024), (8, 128256))
add(
    "Group norm, channels last",
    lambda *shape: Operator(nn.GroupNorm(32, shape[1]), images(*shape)),
    (2, 320, 64, 64),
)
add(
    "Group norm",
    lambda *shape: Operator(nn.GroupNorm(32, shape[1]), halves(*shape)),
    (2, 320, 64, 64),
    (1, 128, 512, 512),
)
add("Sum", on(torch.sum), (4096,), (32 * MILLION,))
add("Sum of each row", on(lambda x: x.sum(1)), (128, 768), (65536, 256))
add("Mean over the rows", on(lambda x: x.mean(0)), (128, 768), (65536, 256))
add("Mean over pixels", on(lambda x: x.mean((2, 3)), images), (1, 2048, 7, 7), (64, 96, 56, 56))
add("Argmax", on(lambda x: x.argmax(-1)), (8, 128256), (4096, 1000))
add("Cumsum in fp32", on(lambda x: x.cumsum(-1), torch.randn), (MILLION,), (8, 512), (4096, 4096))
add("Cumsum over the rows in fp32", on(lambda x: x.cumsum(0), torch.randn), (4096, 1024))
add("Sort", on(lambda x: x.sort(stable=True)), (MILLION,), (1, 1000), (4096, 1024), (64, 32000))
add("Sort in fp32", on(lambda x: x.sort(stable=True), torch.randn), (MILLION,))
add("Top 100", on(lambda x: x.topk(100).values), (16, MILLION))
add("Top 50", on(lambda x: x.topk(50).values), (8, 128256))
add("Top 8", on(lambda x: x.topk(8).values), (4096, 128), (1, 1000))
add("Embedding", embedding, (128, 768), (32768, 768))
add("Embedding bag", bags, (256, 8, 64), (4096, 32, 128))
add("Gather along rows", gather, (12, 64, 64), (192, 256, 256))
add("Index add", index_add, (256, 64), (2048, 256), (65536, 256))
add("Scatter along rows", scatter, (128, 64, 8), (4096, 1000, 5))
add("Index put", index_put, (1024, 128, 16), (8192, 1024, 512))
add("Grid sample", grid_sample, (1, 16, 32, 32), (8, 32, 128, 128))
add(
    "Bilinear upsampling",
    on(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    (1, 64, 32, 32),
    (8, 64, 128, 128),
)
add(
    "Bilinear upsampling by 8",
    on(lambda x: F.interpolate(x, scale_factor=8, mode="bilinear")),
    (8, 21, 64, 64),
)
add("Average pooling", on(lambda x: F.avg_pool2d(x, 3, 1, 1).movedim(1, -1), images), (64, 768, 17, 17))
add("Max pooling", on(lambda x: F.max_pool2d(x, 3, 2, 1), images), (1, 64, 112, 112), (64, 64, 112, 112))
add(
    "Linear",
    linear,
    (1, 4096, 14336),
    (16, 4096, 4096),
    (8, 14336, 4096),
    (128, 768, 3072),
    (8192, 4096, 4096),
)
add("Linear in fp32", functools.partial(linear, dtype=torch.float32), (128, 768, 3072), (4096, 2048, 2048))
add("Batched matmul", bmm, (4096, 27, 64, 27), (64, 512, 64, 512))
add("Convolution", convolution(), (1, 256, 14, 14), (64, 128, 56, 56))
add("Convolution in fp32", convolution(dtype=torch.float32), (32, 128, 28, 28))
add("Convolution in groups of 4", convolution(4), (1, 128, 56, 56), (64, 128, 56, 56))
add("Convolution in groups of 16", convolution(16), (64, 512, 14, 14))
add("Convolution in groups of 32", convolution(32), (64, 1024, 7, 7))
add("Convolution in groups of 2", convolution(2), (32, 64, 56, 56))
add("Depthwise convolution, 3 taps", depthwise(3), (64, 144, 56, 56))
add("Depthwise convolution, 3 taps, stride 2", depthwise(3, stride=2), (64, 96, 112, 112))
add("Depthwise convolution, 3 taps, 2 filters each", depthwise(3, multiplier=2), (32, 64, 56, 56))
add("Depthwise convolution, 5 taps", depthwise(5), (64, 240, 28, 28))
add("Depthwise convolution, 5 taps, stride 2", depthwise(5, stride=2), (64, 144, 56, 56))
add("Depthwise convolution, 7 taps", depthwise(7), (1, 96, 56, 56), (64, 96, 56, 56), (64, 384, 14, 14))
add("Depthwise convolution, 9 taps", depthwise(9), (16, 768, 32, 32))
add("Depthwise convolution, 1 x 11 taps", depthwise((1, 11)), (64, 64, 56, 56))
add("Depthwise convolution, 1 x 31 taps", depthwise((1, 31)), (32, 512, 1, 1000))
add(
    "3-D convolution",
    convolution(),
    (1, 32, 16, 32, 32),
    (1, 16, 96, 96, 96),
    (2, 32, 96, 96, 96),
    (1, 128, 16, 128, 128),
)
add("Attention", attention, (1, 12, 12, 128, 128, 64), (4, 16, 16, 2048, 2048, 128), (8, 32, 8, 1, 8192, 128))
