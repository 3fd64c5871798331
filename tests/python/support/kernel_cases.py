"""Cases for the kernels that have candidates."""

import math

import torch
import torch.nn.functional as F

from harness import Case, randn


def linear(m, n, k, **options):
    """With a bias, an activation and a residual, so that every way into the epilogue is used."""
    return Case(
        lambda x, r, w, b: F.gelu(F.linear(x, w, b)) + r,
        [randn(m, k), randn(m, n)],
        [randn(n, k) / math.sqrt(k), randn(n)],
        **options,
    )


def convolution(n, c, h, w, out, size, dtype=torch.float16, **window):
    size = (size, size) if isinstance(size, int) else size
    inner = c // window.get("groups", 1)
    return Case(
        lambda x, w, b: F.conv2d(x, w, b, **window).relu(),
        [randn(n, c, h, w)],
        [randn(out, inner, *size) / math.sqrt(inner * size[0] * size[1]), randn(out)],
        dtype=dtype,
    )


def attention(batch, heads, queries, keys, size, value_size=None, dtype=torch.float16, mask=None, **options):
    inputs = [
        randn(batch, heads, queries, size),
        randn(batch, heads, keys, size),
        randn(batch, heads, keys, value_size or size),
    ]
    return Case(
        lambda q, k, v, *mask: F.scaled_dot_product_attention(q, k, v, *mask, **options),
        inputs if mask is None else [*inputs, mask],
        dtype=dtype,
    )
