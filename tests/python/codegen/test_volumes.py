"""3-D convolution of many channels is one launch, which finds its taps along the depth itself."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ingot
from accuracy import assert_matches
from backends import GPUS, HOPPER
from harness import UNTIMED, Case, randn, work_of


def volume(channels=40, filters=24, sides=(5, 6, 7), taps=(3, 3, 3), case=(), **options):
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
    kernels = volume(**WINDOWS[name]).check(backend).kernels
    assert sum(kernel.name != "ingot_add_parts" for kernel in kernels) <= 1  # split-k has a second launch


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("candidate", ["64x32_split3", "64x64_multicast1x2"])
def test_splits_and_multicast(candidate, backend):
    case = (
        volume(filters=128, sides=(4, 12, 16), padding=1) if "multicast" in candidate else volume(padding=1)
    )
    case.check(backend, candidate)


def test_dynamic_sides(backend):
    dynamic = [{0: Dim("batch", min=1, max=3), 2: Dim("frames", min=3, max=9), 4: Dim("width", min=2, max=9)}]
    case = volume(padding=1, stride=(2, 1, 1), case={"dynamic": dynamic})
    case.check(backend, more=[(randn(3, 40, 3, 6, 9),), (randn(1, 40, 9, 6, 2),)])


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("channels", [1, 24, 44])
def test_few_or_odd_channels(channels, dtype, backend):
    volume(channels, padding=1, case={"dtype": dtype}).check(backend)


@pytest.mark.parametrize(("taps", "kernel"), [((3, 3, 3), "halo"), ((1, 3, 3), "convolution")])
def test_each_plane_of_taps_counts_towards_the_halo_kernel(taps, kernel):
    case = volume(32, 32, (8, 32, 32), taps, padding="same")
    assert work_of(case.compile(UNTIMED)) == [kernel]


def test_a_far_reach_gathers_its_planes():
    case = volume(dilation=(8, 1, 1), padding=(8, 0, 0))
    assert any("gather" in kernel.summary for kernel in case.compile(UNTIMED).kernels)


@pytest.mark.parametrize("gpu", GPUS[:2])
def test_every_candidate(gpu):
    assert volume(64, 96, (6, 13, 17), padding=1).check_every_candidate(gpu) > 5
