"""Norms and GELU that are written out. The passes that find them serve both front ends."""

import math

import pytest
import torch

from harness import CPU, UNTIMED, Case, randn


def mean(x, axes=-1):
    return x.mean(axes, keepdim=True)


def centred(x, axes=-1):
    return x - mean(x, axes)


def gate(x, root=2**0.5):
    return 1 + torch.erf(x / root)


FOUND = {
    "llama": (lambda x: x * torch.rsqrt(mean(x.pow(2)) + 1e-6), "normalize"),
    "reciprocal": (lambda x: (1e-6 + mean(x * x)).sqrt().reciprocal() * x, "normalize"),
    "layer": (lambda x: (u := centred(x)) / torch.sqrt(mean(u**2) + 1e-5) * 2, "normalize + mul"),
    "channels": (lambda x: centred(x, 1) / torch.sqrt(mean(centred(x, 1).pow(2), 1) + 1e-6), "normalize"),
    "half_last": (lambda x: x * gate(x) * 0.5, "gelu"),
    "half_first": (lambda x: x * 0.5 * gate(x), "gelu"),
    "half_inside": (lambda x: x * (0.5 * (torch.erf(x * math.sqrt(0.5)) + 1)), "gelu"),
}

# Each is one step from a pattern, and must keep its meaning.
NEAR = {
    "other_axes": lambda x: (u := centred(x, 1)) / torch.sqrt(mean(u**2) + 1e-5),
    "other_numerator": lambda x: x / torch.sqrt(mean(centred(x) ** 2) + 1e-5),
    "other_mean": lambda x: (u := x - mean(x.exp())) / torch.sqrt(mean(u**2) + 1e-5),
    "other_slice": lambda x: x[:1] * torch.rsqrt(mean(x[1:] ** 2) + 1e-6),
    "transposed": lambda x: x * torch.rsqrt(mean(x**2).transpose(1, 2) + 1e-6),
    "times_root": lambda x: x * torch.sqrt(mean(x**2) + 1e-6),
    "other_root": lambda x: x * gate(x, 1.4) * 0.5,
    "other_gate": lambda x: x * gate(x + 1) * 0.5,
}


@pytest.mark.parametrize("name", FOUND)
def test_found(name):
    function, launch = FOUND[name]
    case = Case(function, [randn(2, 8, 8)])
    case.check(CPU)
    assert [kernel.summary.split(",")[0] for kernel in case.compile(UNTIMED).kernels] == [launch]


@pytest.mark.parametrize("name", NEAR)
def test_near_misses(name):
    Case(NEAR[name], [randn(2, 8, 8)]).check(CPU)
