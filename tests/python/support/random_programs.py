"""Seeded random PyTorch programs over every primitive, with odd, zero, one and dynamic sizes."""

import dataclasses
import math
import random

import torch
import torch.nn.functional as F
from torch import nn

SIZES = [1, 1, 2, 3, 4, 5, 8, 8, 13, 16, 24, 33, 64, 72]
LARGEST = 19  # of the dynamic size
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum]
UNARY = [torch.tanh, torch.sigmoid, F.gelu, F.silu, torch.relu, torch.abs, torch.sin, lambda x: x * 0.5 + 1]


@dataclasses.dataclass
class Value:
    index: int
    samples: list  # one tensor for each value of the dynamic size
    exact: bool  # nothing has rounded it, so comparing it cannot go either way

    @property
    def shape(self):
        """None stands for a dynamic size."""
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes, strict=True)]

    @property
    def shapes(self):
        return [sample.shape for sample in self.samples]


class Program(nn.Module):
    """`calls` holds its inputs at each value of the dynamic size, the example first."""

    def __init__(self, seed, length=10):
        super().__init__()
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = self.random.choice([torch.float16, torch.float16, torch.bfloat16, torch.float32])
        self.least = self.random.choice([None, 0, 1, 1])
        self.lengths = [None] if self.least is None else [7, LARGEST, *range(1, self.least - 1, -1)]
        self.steps, self.values, self.dynamic_axes = [], [], []
        self.add_inputs()
        self.calls = [tuple(value.samples[i] for value in self.values) for i in range(len(self.lengths))]
        while len(self.steps) < length:
            self.try_step(self.random.choice(STEPS))
        used = {index for _, operands, _ in self.steps for index in operands}
        self.outputs = [v.index for v in self.values if v.index not in used or self.random.random() < 0.1]
        del self.values, self.random, self.generator

    def forward(self, *inputs):
        values = list(inputs)
        for function, operands, names in self.steps:
            values.append(function(*(values[i] for i in operands), *(getattr(self, name) for name in names)))
        return tuple(values[i] for i in self.outputs)

    def noise(self, *shape, scale=1.0):
        """In fp64, but exact in the program's type."""
        return (torch.randn(shape, generator=self.generator) * scale).to(self.dtype).double()

    def add_inputs(self):
        shape = [math.inf]
        while math.prod(shape) > 3000:
            shape = [self.random.choice(SIZES) for _ in range(self.random.choice([2, 3, 4, 4]))]
        axis = self.random.randrange(len(shape) - 1)
        if self.random.random() < 0.05:
            shape[self.random.randrange(len(shape))] = 0
        for index in range(2):
            shapes = [
                [*shape[:axis], shape[axis] if n is None else n, *shape[axis + 1 :]] for n in self.lengths
            ]
            self.values.append(Value(index, [self.noise(*each) for each in shapes], True))
            self.dynamic_axes.append(axis)

    def try_step(self, step):
        """Keeps the step if PyTorch accepts it at every size, and its result stays small and tame."""
        x = self.values[-1] if self.random.random() < 0.7 else self.random.choice(self.values)
        other = self.random.choice([value for value in self.values if value.shapes == x.shapes])
        try:
            function, tensors, exact = step(self, x, other)
            samples = [function(a, b, *tensors) for a, b in zip(x.samples, other.samples, strict=True)]
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
            return
        if any(not 0 < s.dim() < 6 or s.numel() > 40000 or not s.abs().lt(20).all() for s in samples):
            return
        names = [f"t{len(self.steps)}_{i}" for i in range(len(tensors))]
        for name, tensor in zip(names, tensors, strict=True):
            self.register_buffer(name, tensor)
        self.steps.append((function, (x.index, other.index), names))
        self.values.append(Value(len(self.values), samples, exact and x.exact and other.exact))

    def axis(self, x, static=False):
        return self.random.choice([i for i, size in enumerate(x.shape) if size is not None or not static])


# A step returns a function of (x, other, *tensors), those tensors, and whether it only moves values.
STEPS = []


def step(weight):
    return lambda function: STEPS.extend([function] * weight)


@step(3)
def _unary(p, x, other):
    function = p.random.choice(UNARY)
    return lambda x, _: function(x), [], False


@step(3)
def _binary(p, x, other):
    return p.random.choice(BINARY), [], False


@step(3)
def _with_weight(p, x, other):
    function = p.random.choice(BINARY)
    shape = [size if size is not None and p.random.random() < 0.6 else 1 for size in x.shape]
    return lambda x, _, w: function(x, w), [p.noise(*shape[p.random.randrange(len(shape)) :])], False


@step(1)
def _select(p, x, other):
    axis = p.axis(x)

    def by_coordinate(x, other):
        at = torch.arange(x.shape[axis]).view(-1, *[1] * (x.dim() - 1 - axis))
        return torch.where(at % 3 == 1, x, other)

    return (lambda x, y: torch.where(x > y, x, -y)) if x.exact and other.exact else by_coordinate, [], True


@step(1)
def _integers(p, x, other):
    axis = p.axis(x)
    if not x.exact:
        raise ValueError
    function = p.random.choice(
        [
            lambda x: (x * 4).int() // 3,
            lambda x: x.argmax(axis, keepdim=True) % 5,
            lambda x: (x > 0).cumsum(axis) % 7,
            lambda x: (x > 1).any(axis),
        ]
    )
    return lambda x, _: function(x).to(x.dtype), [], True


@step(3)
def _permute(p, x, other):
    order = p.random.sample(range(len(x.shape)), len(x.shape))
    return lambda x, _: x.permute(order), [], True


@step(3)
def _reshape(p, x, other):
    axis, factor = p.axis(x), p.random.choice([1, 2, 3, 4, 8])
    if p.random.random() < 0.5:
        return lambda x, _: x.flatten(axis, axis + 1), [], True
    sizes = p.random.sample([factor, x.shape[axis] // factor], 2)
    return lambda x, _: x.unflatten(axis, sizes), [], True


@step(2)
def _slice(p, x, other):
    axis = p.axis(x, static=True)
    start, stop = sorted(p.random.randrange(x.shape[axis] + 1) for _ in range(2))
    cut = (slice(None),) * axis + (slice(start, stop + 1, p.random.choice([1, 1, 2, 3])),)
    return p.random.choice([lambda x, _: x[cut], lambda x, _: x.flip(axis)]), [], True


@step(1)
def _broadcast(p, x, other):
    axis, count = p.axis(x), p.random.choice([2, 3])
    return lambda x, _: x.unsqueeze(axis).expand(*x.shape[:axis], count, *x.shape[axis:]), [], True


@step(1)
def _pad(p, x, other):
    widths = [p.random.choice([0, 0, 1, 3]) for _ in range(2 * len(x.shape))]
    value = p.random.choice([0, -1.5])
    return lambda x, _: F.pad(x, widths, value=value), [], True


@step(2)
def _concatenate(p, x, other):
    axis = p.axis(x)
    return lambda x, other: torch.cat([x, other], axis), [], True


@step(1)
def _gather(p, x, other):
    axis = p.axis(x, static=True)
    shape = [p.random.choice([1, 3, 8]) for _ in range(p.random.choice([1, 2]))]
    index = torch.randint(-x.shape[axis], x.shape[axis], shape, generator=p.generator)
    return lambda x, _, index: x[(slice(None),) * axis + (index,)], [index], True


@step(1)
def _scatter(p, x, other):
    axis = p.axis(x, static=True)
    index = torch.randint(0, x.shape[axis], [x.shape[axis]], generator=p.generator)
    return lambda x, other, index: x.index_add(axis, index, other), [index], False


@step(1)
def _sort(p, x, other):
    axis, descending = p.axis(x), p.random.random() < 0.5
    return lambda x, _: x.sort(axis, descending)[0], [], True


@step(1)
def _by_mask(p, x, other):
    axis = p.axis(x)
    if not (x.exact and other.exact):
        raise ValueError
    function = p.random.choice([lambda x: x.sum(0), lambda x: x.tanh().flip(0).cumsum(0)[:3].sum(0)])

    def selected(x, other):
        rows = x.movedim(axis, 0)
        return function(rows[other.movedim(axis, 0).flatten(1)[:, 0] > 0])

    return selected, [], False


@step(1)
def _resize(p, x, other):
    _, _, _, _ = x.shape
    mode, size = p.random.choice(["bilinear", "bicubic"]), [p.random.choice(SIZES[:9]) for _ in "hw"]
    return lambda x, _: F.interpolate(x, size, mode=mode), [], False


@step(1)
def _transposed_convolution(p, x, other):
    _, channels, _, _ = x.shape
    size, stride, padding = ([p.random.choice(s) for _ in "hw"] for s in ([1, 2, 3, 4], [1, 2, 3], [0, 1]))
    weight = p.noise(channels, p.random.choice([1, 3, 8]), *size, scale=1 / math.sqrt(4 * channels + 1))
    return lambda x, _, w: F.conv_transpose2d(x, w, None, stride, padding), [weight], False


@step(2)
def _reduce(p, x, other):
    axes, keep = sorted({p.axis(x), p.axis(x)}), p.random.random() < 0.7
    function = p.random.choice([torch.sum, torch.mean, torch.amax, torch.amin])
    return lambda x, _: function(x, axes, keepdim=keep), [], False


@step(1)
def _scan(p, x, other):
    axis = p.axis(x)
    return lambda x, _: (x * 0.25).cumsum(axis), [], False


@step(2)
def _normalize(p, x, other):
    axis, tail = p.axis(x), x.shape[-p.random.choice([1, 1, 2]) :]
    # A large epsilon, so that rows of almost equal values do not amplify rounding.
    function = p.random.choice(
        [
            lambda x: x.softmax(axis),
            lambda x: x.log_softmax(axis),
            lambda x: F.layer_norm(x, tail, eps=0.5),
            lambda x: F.rms_norm(x, tail, eps=0.5),
        ]
    )
    return lambda x, _: function(x), [], False


@step(4)
def _linear(p, x, other):
    n, k = p.random.choice(SIZES), x.shape[-1]
    tensors = [p.noise(n, k, scale=1 / math.sqrt(k + 1)), p.noise(n)]
    return lambda x, _, *tensors: F.linear(x, *tensors), tensors[: p.random.choice([1, 2])], False


@step(2)
def _matmul(p, x, other):
    return p.random.choice([lambda x, y: x @ y.mT * 0.125, lambda x, y: x.mT @ y * 0.125]), [], False


@step(5)
def _convolution(p, x, other):
    _, channels, _, _ = x.shape
    groups = p.random.choice([1, 1, 1, 2, channels])
    size, stride, padding, dilation = (
        [p.random.choice(s) for _ in "hw"] for s in ([1, 2, 3], [1, 2], [0, 1], [1, 1, 2])
    )
    out, inner = groups * p.random.choice([1, 3, 8, 24]), channels // groups
    tensors = [p.noise(out, inner, *size, scale=1 / math.sqrt(inner * math.prod(size))), p.noise(out)]
    return lambda x, _, w, b: F.conv2d(x, w, b, stride, padding, dilation, groups), tensors, False


@step(2)
def _pool(p, x, other):
    _, _, _, _ = x.shape
    function, size, stride = (
        p.random.choice([F.max_pool2d, F.avg_pool2d]),
        p.random.choice([2, 3]),
        p.random.choice([1, 2]),
    )
    return lambda x, _: function(x, size, stride, 1), [], False


@step(4)
def _attention(p, x, other):
    _, _, _, size = x.shape
    if any(shape[1] == 0 for shape in x.shapes):
        raise ValueError  # with no heads, PyTorch crashes
    kind, scale = p.random.choice(["plain", "causal", "bias"]), 1 / (size + 1)

    def function(x, other):
        bias = x[..., :1].mT if kind == "bias" else None
        return F.scaled_dot_product_attention(x, other, x, bias, is_causal=kind == "causal", scale=scale)

    return function, [], False
