"""`ingot.attention` written out in PyTorch, and the accuracy rule applied with it."""

import itertools
import math

import torch
from torch import nn

import ingot
from accuracy import assert_accurate, converted
from ingot._compile import compile_with


def offsets_of(lengths, dtype=torch.int32, start=0):
    return torch.tensor(list(itertools.accumulate(lengths, initial=start)), dtype=dtype)


def visible(queries, keys, causal=False, window=None, layout=None, block_size=None):
    row, column = torch.arange(queries)[:, None], torch.arange(keys)
    place = row + (keys - queries if causal == "bottom_right" else 0)
    before, after = window if isinstance(window, tuple) else (window, window)
    shown = torch.ones(queries, keys, dtype=torch.bool)
    if causal:
        shown &= column <= place
    if before is not None:
        shown &= column >= place - before
    if after is not None:
        shown &= column <= place + after
    if layout is not None:
        shown = shown & torch.as_tensor(layout)[..., row // block_size, column // block_size]
    return shown


def dense(q, k, v, mask=None, bias=None, scale=None, softcap=None, **pattern):
    """Rounds where PyTorch's fused kernels do: the weights, and the result."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.to(wide) @ k.to(wide).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(wide)
    shown = visible(*scores.shape[-2:], **pattern)
    scores = scores.masked_fill(~(shown if mask is None else shown & mask), -math.inf)
    if scores.shape[-1]:
        scores = scores - scores.amax(-1, keepdim=True).nan_to_num(neginf=0)
    weights = scores.exp()
    total = weights.sum(-1, keepdim=True).clamp_min(torch.finfo(wide).tiny)
    return (weights.to(dtype).to(wide) @ v.to(wide) / total).to(dtype)


def reference(q, k, v, offsets=None, kv_offsets=None, max_length=None, **options):
    if offsets is None:
        return dense(q, k, v, **options)
    result = q.new_zeros(*q.shape[:2], v.shape[2])
    spans = [itertools.pairwise(x.tolist()) for x in (offsets, offsets if kv_offsets is None else kv_offsets)]
    for i, (rows, columns) in enumerate(zip(*spans, strict=True)):
        own = dict(options)
        for name in ("mask", "bias"):
            if (x := options.get(name)) is not None:
                x = x.expand(len(offsets) - 1, -1, -1, -1)
                own[name] = x[i, :, : rows[1] - rows[0], : columns[1] - columns[0]]
        operands = q[slice(*rows)], k[slice(*columns)], v[slice(*columns)]
        result[slice(*rows)] = dense(*(x.transpose(0, 1) for x in operands), **own).transpose(0, 1)
    return result


def assert_attends(result, q, k, v, **options):
    exact = reference(*converted((q, k, v), torch.float64), **options)
    assert_accurate(result, reference(q, k, v, **options), exact, operator=True)


class Attend(nn.Module):
    """Its options that are tensors are inputs, unless they are among `constants`."""

    def __init__(self, options, constants):
        super().__init__()
        self.options = {name: x for name, x in options.items() if not torch.is_tensor(x)}
        for name in constants:
            self.register_buffer(name, options[name])

    def forward(self, q, k, v, tensors):
        return ingot.attention(q, k, v, **self.options, **dict(self.named_buffers()), **tensors)


def check(backend, q, k, v, *, constants=(), choose=lambda names: 0, **options):
    """Compiles a model of one `ingot.attention`, checks it, and returns the model and its result."""
    tensors = {name: x for name, x in options.items() if torch.is_tensor(x) and name not in constants}
    model = compile_with(Attend(options, constants), (q, k, v, tensors), choose=choose, **backend)
    result = model(q, k, v, tensors)
    assert_attends(result, q, k, v, **options)
    return model, result


def qkv(batch, heads, queries, keys, size, value_size=None, *, kv_heads=None, dtype=torch.float16):
    shapes = [
        (heads, queries, size),
        (kv_heads or heads, keys, size),
        (kv_heads or heads, keys, value_size or size),
    ]
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def packed_qkv(heads, queries, keys, *sizes, **options):
    return [x[0].transpose(0, 1).contiguous() for x in qkv(1, heads, queries, keys, *sizes, **options)]
