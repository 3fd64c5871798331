"""Small models for narrow types, and the same roundings simulated in plain PyTorch."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from accuracy import randomize, relative_error

LARGEST = {"fp8": 448, "int8": 127}


def rounded(x, kind, scale):
    y = (x / scale).clamp(-LARGEST[kind], LARGEST[kind])
    return (y.to(torch.float8_e4m3fn).float() if kind == "fp8" else y.round()) * scale


def by_rows(x, kind):
    if kind != "int4":
        return rounded(x, kind, x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / LARGEST[kind])
    groups = x.unflatten(1, (-1, next(size for size in (128, 64, 32) if x.shape[1] % size == 0)))
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    scale = (high - low) / 15
    zero = (-low / scale).round()
    return ((((groups / scale).round() + zero).clamp(0, 15) - zero) * scale).flatten(1)


class _Rounding(nn.Module):
    """With calibration it notes the peak of its inputs, and then rounds them with one scale."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.peak, self.is_noting = kind, 0, True

    def forward(self, x):
        if self.is_noting:
            self.peak = max(self.peak, x.abs().max())
            return x
        if not self.peak:
            return by_rows(x, self.kind)
        return rounded(x, self.kind, self.peak / LARGEST[self.kind] * (2 if self.kind == "fp8" else 1))


def simulated(module, precision=None, calibration=None, weight_precision=None, wide=("first", "last")):
    """In fp32. A `precision` leaves the `wide` layers alone, and rounds the residuals of bottlenecks."""
    twin, roundings, layers = copy.deepcopy(module).float(), [], []

    def round_input(layer):
        roundings.append(rounding := _Rounding(precision))
        layer.register_forward_pre_hook(lambda _, args: rounding(args[0]))

    for name, layer in twin.named_modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)) and (weight_precision or name not in wide):
            layers.append(layer)
        if precision and (layer in layers or type(layer).__name__ == "Bottleneck"):
            round_input(layer)
    for name, layer in twin.named_modules():
        if precision and name.endswith(("shortcut.1", "downsample.1")):
            round_input(layer)
    for batch in calibration or ():
        twin(*widened(batch))
    for each in roundings:
        each.is_noting = False
    for layer in layers:
        layer.weight.data = by_rows(layer.weight.data.flatten(1), precision or weight_precision).view_as(
            layer.weight
        )
    return twin


def widened(args):
    return [x.float() if x.is_floating_point() else x for x in args]


def assert_rounds_well(got, module, args, floor=0, **options):
    """The accuracy rule for 8 and 4 bits. The error of 16 bits comes on top: for an fp32 module, `floor`."""
    exact = copy.deepcopy(module).float()(*widened(args))
    theirs = simulated(module, **options)(*widened(args))
    limit = 1.25 * relative_error(theirs, exact) + max(relative_error(module(*args), exact), floor)
    got = got.cpu().float()
    assert relative_error(got, exact) <= limit
    assert (got - exact).abs().max() <= 12 * limit * exact.square().mean().sqrt()


class Block(nn.Module):
    def __init__(self, width, heads, kind):
        super().__init__()
        self.heads, self.kind = heads, kind
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 6 * width), nn.Linear(6 * width, width)
        if kind == "parallel":
            self.out, self.down = nn.Identity(), nn.Linear(7 * width, width)
        self.gate = nn.Linear(width, 6 * width) if kind == "gated" else None
        self.before, self.after = (
            (nn.RMSNorm if kind == "gated" else nn.LayerNorm)(width, 1e-5) for _ in range(2)
        )

    def attend(self, x):
        q, k, v = (
            each(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        return self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=self.kind == "gated").transpose(1, 2).flatten(2)
        )

    def widen(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x) if self.gate else F.gelu(self.up(x)))

    def forward(self, x):
        if self.kind == "parallel":
            y = self.before(x)
            return x + self.down(torch.cat([self.attend(y), F.gelu(self.up(y))], -1))
        if self.kind == "post":
            x = self.before(x + self.attend(x))
            return self.after(x + self.widen(x))
        x = x + self.attend(self.before(x))
        return x + self.widen(self.after(x))


class Encoder(nn.Module):
    """`kind` is "post" as BERT's norms, "pre" as ViT's, "gated" as Llama, or "parallel" as FLUX."""

    def __init__(self, kind, width=128, heads=2, dtype=torch.float16):
        super().__init__()
        self.start, self.block, self.end = nn.LayerNorm(width), Block(width, heads, kind), nn.LayerNorm(width)
        self.last = nn.Linear(width, 64)
        randomize(self).to(dtype)

    def forward(self, x):
        return self.last(self.end(self.block(self.start(x))))


def _convolution(before, after, size, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))


class Bottleneck(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.body = nn.Sequential(
            *(_convolution(before, 64, 1), nn.ReLU(), _convolution(64, 64, 3, stride), nn.ReLU()),
            _convolution(64, after, 1),
        )
        self.shortcut = _convolution(before, after, 1, stride) if before != after else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self, dtype=torch.float16, width=144):
        super().__init__()
        self.first = nn.Conv2d(3, 64, 3, padding=1)
        self.blocks = nn.Sequential(
            Bottleneck(64, width, 2), *(Bottleneck(width, width, 1) for _ in range(2))
        )
        self.last = nn.Conv2d(width, 64, 1)
        randomize(self).to(dtype)

    def forward(self, x):
        return self.last(self.blocks(F.max_pool2d(self.first(x).relu(), 2)))


class Sandwich(nn.Module):
    """One narrow layer, between norms that keep it from being first or last."""

    def __init__(self, layer, before, after, dtype=torch.float16):
        super().__init__()
        self.start, self.layer, self.end = nn.RMSNorm(before, 1e-5), layer, nn.RMSNorm(after, 1e-5)
        randomize(self).to(dtype)

    def forward(self, x):
        return self.end(self.layer(self.start(x)))


class Gated(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.gate, self.up = nn.Linear(before, after, bias=False), nn.Linear(before, after)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)
