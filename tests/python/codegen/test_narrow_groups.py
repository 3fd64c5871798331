"""Convolution in groups that are too narrow for the matmul's tiles."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from backends import AMPERE, GPUS, HOPPER
from harness import Case, randn

NVIDIA_GPUS = GPUS[:2]


def grouped(channels, filters, groups, sides=(9, 11), taps=(3, 3), batch=2, case=(), **options):
    def function(x, w, bias):
        return F.conv2d(x, w, bias, groups=groups, **options).relu()

    x = randn(batch, groups * channels, *sides).to(memory_format=torch.channels_last)
    weights = [
        randn(groups * filters, channels, *taps) / math.sqrt(channels * math.prod(taps)),
        randn(groups * filters),
    ]
    return Case(function, [x], weights, **dict(case))


SHAPES = {
    "4": (4, 4, 8),
    "8": (8, 8, 6),
    "16": (16, 16, 3),
    "24": (24, 24, 4),
    "48": (48, 48, 2),
    "8_to_32": (8, 32, 2),
    "32_to_8": (32, 8, 4),
}


@pytest.mark.parametrize("backend", HOPPER + AMPERE)
@pytest.mark.parametrize("name", SHAPES)
def test_widths(name, backend):
    grouped(*SHAPES[name], padding=1).check(backend, uses="narrow_groups")


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": 1},
        {"dilation": (2, 3), "padding": (2, 0)},
        {"taps": (1, 1)},
        {"taps": (5, 2), "stride": (1, 3), "padding": 4, "case": {"dtype": torch.bfloat16}},
    ],
    ids=["strided", "dilated", "pointwise", "oblong"],
)
def test_windows(options, backend):
    grouped(8, 8, 4, **options).check(backend, uses="narrow_groups")


@pytest.mark.parametrize("backend", HOPPER)
def test_dynamic_images_and_filters_that_are_inputs(backend):
    dynamic = [{0: Dim("batch", min=1, max=9), 2: Dim("height", min=2, max=40)}, None]
    case = Case(
        lambda x, w: F.conv2d(x, w, padding=1, groups=4) + x,
        [randn(2, 16, 5, 7), randn(16, 4, 3, 3) / 6],
        dynamic=dynamic,
    )
    case.check(backend, uses="narrow_groups", more=[(randn(5, 16, 37, 7), case.inputs[1])])


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("name", ["4", "8", "24"])
def test_an_infinity_stays_in_its_group_and_window(name, backend):
    case = grouped(*SHAPES[name], padding=1)
    (x,) = case.inputs
    x[0, 5, 4, 4], x[1, -1, -1, -1] = math.nan, math.nan
    assert case.compile(backend)(x).isnan().cpu().equal(case.references((x,))[1].isnan())


@pytest.mark.parametrize("backend", HOPPER)
def test_a_block_takes_several_tiles_in_turn(backend):
    case = grouped(32, 32, 4, sides=(7, 7), batch=135, padding=1)
    model = case.compile(
        backend, choose=lambda names: next(i for i, name in enumerate(names) if name.endswith("tiles2"))
    )
    torch.testing.assert_close(
        model(*case.inputs).cpu().double(), case.references(case.inputs)[1], rtol=2e-3, atol=2e-3
    )


@pytest.mark.parametrize("gpu", NVIDIA_GPUS)
@pytest.mark.parametrize("name", ["4", "24"])
def test_every_candidate(name, gpu):
    assert grouped(*SHAPES[name], sides=(30, 33), batch=21, padding=1).check_every_candidate(gpu) > 12
