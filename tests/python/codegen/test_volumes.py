"""3-D convolution is one launch, which finds its taps along the depth itself."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ingot
from accuracy import assert_matches
from backends import AMPERE, GPUS, HOPPER
from harness import UNTIMED, Case, randn


def volume(channels=40, filters=40, sides=(5, 6, 7), taps=(3, 3, 3), case=(), **options):
    def function(x, w, bias):
        return F.conv3d(x, w, bias, **options).relu().movedim(1, -1)

    x = randn(2, channels, *sides).to(memory_format=torch.channels_last_3d)
    weight = randn(filters, channels, *taps) / math.sqrt(channels * math.prod(taps))
    return Case(function, [x], [weight, randn(filters)], **dict(case))


# The sides differ in every respect, so that none can stand in for another.
WINDOWS = {
    "same": {"padding": 1},
    "uneven": {"taps": (2, 3, 4), "stride": (3, 1, 2), "padding": (2, 0, 1), "sides": (9, 5, 12)},
    "dilated": {"channels": 72, "taps": (3, 2, 1), "dilation": (2, 3, 1), "padding": (3, 1, 0)},
    "fp32": {"padding": (1, 2, 0), "stride": (2, 1, 1), "case": {"dtype": torch.float32}},
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows(name, backend):
    assert len(volume(**WINDOWS[name]).check(backend).kernels) <= 1


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("candidate", ["64x32_split3", "64x64_multicast1x2"])
def test_splits_and_multicast(candidate, backend):
    case = (
        volume(filters=128, sides=(4, 12, 16), padding=1) if "multicast" in candidate else volume(padding=1)
    )
    case.check(backend, candidate)


@pytest.mark.parametrize("channels", [40, 16])
def test_dynamic_sides(channels, backend):
    dynamic = [{0: Dim("batch", min=1, max=3), 2: Dim("frames", min=3, max=9), 4: Dim("width", min=2, max=9)}]
    case = volume(channels, padding=1, stride=(2, 1, 1), case={"dynamic": dynamic})
    case.check(backend, more=[(randn(3, channels, 3, 6, 9),), (randn(1, channels, 9, 6, 2),)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_block_with_norms_survives_saving(dtype, backend, tmp_path):
    convolutions = [nn.Conv3d(48, 48, 3, padding=1) for _ in range(2)]
    block = nn.Sequential(
        convolutions[0], nn.BatchNorm3d(48), nn.ReLU(), convolutions[1], nn.GroupNorm(4, 48)
    )
    x = randn(2, 48, 3, 4, 5)
    model = assert_matches(block, (x,), dtype, backend)
    model.save(tmp_path / "block.ingot")
    assert ingot.load(tmp_path / "block.ingot", backend["device"])(x.to(dtype)).equal(model(x.to(dtype)))


@pytest.mark.parametrize(
    "options",
    [
        {"channels": 3, "padding": 1, "case": {"dtype": torch.float32}},
        {"channels": 44},
        {"dilation": (8, 1, 1), "padding": (8, 0, 0)},
    ],
)
def test_others_gather_their_planes(options):
    assert any("gather" in kernel.summary for kernel in volume(**options).compile(UNTIMED).kernels)


@pytest.mark.parametrize("gpu", GPUS[:2])
def test_every_candidate(gpu):
    assert volume(64, 96, (6, 13, 17), padding=1).check_every_candidate(gpu) > 5


NARROW = {
    "same": ({"channels": 32, "filters": 32, "sides": (3, 18, 35), "padding": 1}, "16x32x32_warps8"),
    "few_filters": ({"channels": 64, "filters": 20, "padding": 1}, "8x16x32_warps4"),
    "several_slabs": ({"channels": 16, "filters": 72, "padding": 1}, "8x16x64_warps8"),
    "odd_filters": ({"channels": 24, "filters": 5, "padding": 1}, "8x16x16_warps4"),
    "uneven": ({**WINDOWS["uneven"], "channels": 8}, "8x16x32_warps4"),
    "dilated": ({**WINDOWS["dilated"], "channels": 16}, "16x16x32_warps4"),
    "strided": ({"channels": 32, "taps": (3, 5, 3), "stride": 2, "padding": 1, "sides": (5, 19, 9)}, None),
    "more_tiles_than_blocks": (
        {"channels": 8, "filters": 8, "sides": (150, 5, 3), "padding": 1},
        "4x16x16_warps4",
    ),
    "bf16": ({"channels": 16, "case": {"dtype": torch.bfloat16}}, None),
}


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("name", NARROW)
def test_few_channels_or_filters(name, backend):
    options, tiles = NARROW[name]
    assert len(volume(**options).check(backend, tiles, "narrow_volume").kernels) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_few_channels_on_every_target(dtype, backend):
    assert len(volume(16, padding=1, case={"dtype": dtype}).check(backend).kernels) <= 1


@pytest.mark.parametrize("backend", HOPPER + AMPERE)
def test_a_stem_pads_its_channels_and_spreads_no_nan(backend):
    case = volume(3, 32, padding=1)
    model = case.check(backend, uses="narrow_volume")
    assert len(model.kernels) == 2
    case.inputs[0][1, 2, 3, 4, 5] = math.nan
    assert model(*case.inputs).cpu().isnan().equal(case.references(case.inputs)[1].isnan())


@pytest.mark.parametrize("gpu", GPUS[:2])
def test_every_narrow_candidate(gpu):
    assert volume(32, 40, (6, 21, 37), padding=1).check_every_candidate(gpu) > 5
