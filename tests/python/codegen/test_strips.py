"""Depthwise convolution, its kin and large pooling, in which a thread makes a strip of pixels."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from backends import CDNA, GPUS, HOPPER
from harness import UNTIMED, Case, randn

KERNELS = HOPPER + CDNA[:2]  # sm_80 renders the same source as sm_90


def images(*shape):
    return randn(*shape).to(memory_format=torch.channels_last)


def grouped(groups=16, channels=1, filters=1, taps=(3, 3), sides=(7, 13), case=(), before=None, **window):
    def layer(x, weight, bias):
        return (
            F.conv2d(before(x) if before else x, weight, bias, groups=groups, **window).relu().movedim(1, -1)
        )

    weight = randn(groups * filters, channels, *taps) / math.sqrt(channels * math.prod(taps))
    return Case(
        layer, [images(2, groups * channels, *sides)], [weight, randn(groups * filters)], **dict(case)
    )


# With a strip that does not divide the result, or else the one that the cost model picks.
LAYERS = {
    "seven_taps": ({"taps": (7, 7), "padding": 3}, "4x7x2"),
    "strided": ({"taps": (5, 4), "stride": (2, 3), "padding": (2, 1), "sides": (13, 20)}, "4x4x2"),
    "dilated": ({"dilation": (2, 3), "padding": (3, 1)}, "1x5x4"),
    "one_dimension": ({"taps": (1, 31), "padding": (0, 15), "sides": (1, 45)}, "1x15x2"),
    "a_column": ({"taps": (11, 1), "padding": (5, 0)}, "7x2x4"),
    "too_tall_to_unroll": ({"taps": (51, 3), "padding": (25, 0)}, "1x6x2"),
    "odd_channels": ({"groups": 5, "padding": 1}, "4x4x1"),
    "multiplier_2": ({"filters": 2, "padding": 1}, "2x4x8"),
    "multiplier_3": ({"filters": 3, "padding": 1}, "2x4x1"),
    "multiplier_16": ({"groups": 3, "filters": 16}, "2x4x8"),
    "pairs": ({"channels": 2, "filters": 2, "padding": 1}, "2x4x4"),
    "triples": ({"channels": 3, "filters": 6, "padding": 1}, "2x4x2"),
    "reduction": ({"groups": 4, "channels": 24, "padding": 1}, None),
    "fp32": ({"channels": 4, "filters": 4, "padding": 1, "case": {"dtype": torch.float32}}, None),
    "bf16": ({"padding": 2, "case": {"dtype": torch.bfloat16}}, None),
    "flipped": ({"padding": 1, "before": lambda x: x.flip(3)}, None),
    "upsampled": ({"padding": 1, "before": lambda x: F.interpolate(x, scale_factor=2)}, None),
}


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, backend):
    options, strip = LAYERS[name]
    uses = "small_groups" if "channels" in options else "depthwise"
    assert len(grouped(**options).check(backend, strip, uses).kernels) == 1


@pytest.mark.parametrize("backend", KERNELS)
def test_dynamic_sides(backend):
    dynamic = [{0: Dim("n", min=1, max=3), 2: Dim("h", min=2, max=16), 3: Dim("w", min=2, max=16)}]
    case = grouped(padding=1, case={"dynamic": dynamic})
    case.check(backend, "4x4x4", more=[(images(1, 16, 2, 16),), (images(3, 16, 15, 3),)])


@pytest.mark.parametrize("backend", KERNELS)
def test_a_nan_reaches_only_its_own_windows(backend):
    case = grouped(filters=2, padding=1)
    case.inputs[0][1, 5, 3, 4] = math.nan
    model = case.compile(backend, choose=lambda names: names.index("4x4x4"))
    assert model(*case.inputs).cpu().isnan().equal(case.references(case.inputs)[0].isnan())


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", ["strided", "pairs"])
def test_every_candidate(name, gpu):
    assert grouped(**LAYERS[name][0]).check_every_candidate(gpu) > 8


POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "dilated_max": lambda x: F.max_pool2d(x, (3, 2), 1, 1, (2, 3)),
    "average": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "average_without_padding": lambda x: F.avg_pool2d(x, (5, 3), (2, 1), (2, 1), count_include_pad=False),
}


def pooled(name, dtype=torch.float16):
    """The range makes it large. All inputs are negative, so padding must not count as zero."""
    dynamic = [{0: Dim("n", min=1, max=4096)}]
    return Case(lambda x: POOLS[name](x).movedim(1, -1), [images(2, 24, 11, 14) - 9], [], dtype, dynamic)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", POOLS)
def test_pooling(name, dtype, backend):
    assert "strips.cuh" in pooled(name, dtype).check(backend).kernels[-1].source


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", ["max", "average"])
def test_every_candidate_of_pooling(name, gpu):
    assert pooled(name).check_every_candidate(gpu) > 8


def test_a_large_input_is_turned_channels_last_first():
    case = Case(lambda x, w: F.conv1d(x, w, groups=256).mT, [randn(4, 256, 1024)], [randn(256, 1, 9)])
    assert [kernel.summary.split(",")[0] for kernel in case.compile(UNTIMED).kernels] == [
        "copy",
        "convolution",
    ]


@pytest.mark.parametrize("side", [3, 5, 7])
def test_an_average_of_ones_is_one(side, backend):
    model = Case(lambda x: (1 - F.avg_pool2d(x, side, 1)).sqrt(), [torch.ones(1, 8, 9, 9)]).compile(backend)
    assert not model(torch.ones(1, 8, 9, 9).half()).any()
