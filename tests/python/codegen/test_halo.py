"""Dense convolution of few channels or few filters."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from accuracy import assert_accurate
from backends import AMPERE, GPUS, HOPPER
from harness import UNTIMED, Case, randn, work_of

FUNCTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def layer(channels, filters, sides, taps, batch=2, last=True, residual=False, case=(), **options):
    def convolve(x, w, bias):
        return FUNCTIONS[len(sides)](x, w, bias, **options).relu()

    def with_residual(x, w, bias):
        return convolve(x, w, bias) + x

    x = randn(batch, *sides, channels).movedim(-1, 1) if last else randn(batch, channels, *sides)
    weights = [randn(filters, channels, *taps) / math.sqrt(channels * math.prod(taps)), randn(filters)]
    return Case(with_residual if residual else convolve, [x], weights, **dict(case))


STEMS = {
    "3x3": lambda: layer(3, 16, (21, 19), (3, 3), stride=2, padding=1),
    "7x7": lambda: layer(3, 64, (30, 35), (7, 7), stride=2, padding=3),
    "planar": lambda: layer(3, 24, (13, 17), (3, 3), last=False, padding=1),
    "patches": lambda: layer(3, 96, (24, 20), (4, 4), stride=4, case={"dtype": torch.bfloat16}),
    "odd filters": lambda: layer(4, 37, (9, 11), (3, 2), padding=(0, 3)),
    "slabs": lambda: layer(1, 400, (403,), (10,), stride=5),
    "8 channels": lambda: layer(8, 8, (9, 23), (3, 3), residual=True, padding=1),
    "16 channels": lambda: layer(16, 40, (15, 14), (5, 3), stride=(1, 2), padding=2),
    "volume": lambda: layer(1, 32, (5, 9, 10), (3, 3, 3), padding=1),
    "video": lambda: layer(3, 16, (6, 17, 12), (3, 7, 7), last=False, stride=2, padding=(1, 3, 3)),
}


@pytest.mark.parametrize("backend", HOPPER + AMPERE)
@pytest.mark.parametrize("name", STEMS)
def test_stems(name, backend):
    STEMS[name]().check(backend, uses="halo")


def test_a_stem_reads_the_image_as_it_lies():
    for last in (True, False):
        model = layer(3, 64, (64, 64), (7, 7), last=last, stride=2, padding=3).compile(UNTIMED)
        assert "halo" in model.kernels[0].name


@pytest.mark.parametrize("backend", HOPPER)
def test_a_stem_multiplies_nothing_beyond_its_window(backend):
    case = STEMS["planar"]()
    case.inputs[0][0, 0, 5, 8] = math.nan
    got = case.compile(backend)(*case.inputs)
    assert torch.equal(got.isnan(), case.references(case.inputs)[1].isnan())


def pooled(case, *window, **options):
    """Without the activation, so that padding would show."""
    convolve = case.function
    case.function = lambda *operands: F.max_pool2d(convolve(*operands) - 3, *window, **options) * 2
    return case


POOLED = {
    "overlapping": lambda: pooled(layer(3, 64, (45, 70), (7, 7), stride=2, padding=3), 3, 2, 1),
    "ceil": lambda: pooled(layer(1, 8, (13, 17), (3, 3), case={"dtype": torch.bfloat16}), 2, ceil_mode=True),
}


@pytest.mark.parametrize("backend", HOPPER + AMPERE)
@pytest.mark.parametrize("name", POOLED)
def test_max_pooling_costs_no_launch(name, backend):
    assert work_of(POOLED[name]().check(backend)) == ["halo", "copy"], "the copy gives PyTorch's layout"


def test_poolings_that_keep_their_launch():
    def stem(filters=32):
        return layer(3, filters, (20, 20), (3, 3))

    shared = stem()
    shared.function = lambda x, w, bias: (y := F.conv2d(x, w, bias), F.max_pool2d(y, 2))
    for case in (pooled(stem(), 5, 2), pooled(stem(), 2, 2, 0, 2), pooled(stem(12), 2), shared):
        assert any("pool" in kernel.name for kernel in case.compile(UNTIMED).kernels)


def in_large_batches(*arguments, **options):
    """The kernel serves only models that may have many pixels."""
    return layer(*arguments, case={"dynamic": [{0: Dim("batch", min=1, max=1024)}]}, **options)


LAYERS = {
    "32 channels": lambda: in_large_batches(32, 32, (11, 18), (3, 3), residual=True, padding=1),
    "slices": lambda: in_large_batches(128, 32, (10, 9), (3, 3), padding=1),
    "dilated": lambda: in_large_batches(24, 72, (12, 13), (3, 3), dilation=2, stride=(2, 1)),
    "pointwise": lambda: in_large_batches(24, 144, (9, 7), (1, 1)),
    "narrowing": lambda: in_large_batches(136, 24, (9, 7), (1, 1)),
    "volume": lambda: in_large_batches(32, 32, (4, 6, 7), (3, 3, 3), padding=1, stride=(2, 1, 1)),
}


@pytest.mark.parametrize("backend", HOPPER + AMPERE)
@pytest.mark.parametrize("name", LAYERS)
def test_narrow_layers(name, backend):
    case = LAYERS[name]()
    case.check(backend, uses="halo", more=[[case.inputs[0][:1]]])


@pytest.mark.parametrize("backend", HOPPER + AMPERE)
def test_sides_are_dynamic(backend):
    sides = {2: Dim("height", min=3, max=300), 3: Dim("width", min=3, max=300)}
    case = layer(3, 32, (20, 30), (3, 3), last=False, stride=2, padding=1, case={"dynamic": [sides]})
    case.check(backend, uses="halo", more=[[randn(2, 3, 3, 3)], [randn(2, 3, 5, 141)]])


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize(
    ("make", "part"),
    [
        (lambda: in_large_batches(64, 32, (3, 8, 9), (3, 3, 3), padding=1), "slice16"),
        (lambda: layer(8, 16, (190, 200), (1, 3)), "warps4x1"),
        (lambda: layer(2, 16, (190, 200), (2, 1)), "warps4x1"),
    ],
    ids=["many steps", "many tiles", "many gathered tiles"],
)
def test_the_ring(make, part, backend):
    case = make()
    model = case.compile(backend, choose=lambda names: [part in name for name in names].index(True))
    assert_accurate(model(*case.inputs), *case.references(case.inputs), operator=True)


def test_wide_layers_and_few_pixels_keep_the_tiles():
    for case in (in_large_batches(128, 128, (16, 16), (3, 3)), layer(32, 32, (16, 16), (3, 3))):
        assert not any("halo" in kernel.name for kernel in case.compile(UNTIMED).kernels)


@pytest.mark.parametrize("gpu", GPUS[:2])
@pytest.mark.parametrize(
    "make",
    [
        lambda: layer(3, 72, (150, 141), (7, 7), batch=16, stride=2, padding=3),
        lambda: layer(48, 48, (61, 75), (3, 3), batch=20, residual=True, padding=1),
        lambda: layer(32, 24, (10, 41, 43), (3, 3, 3), batch=3, padding=1),
        lambda: pooled(layer(3, 72, (150, 141), (3, 3), batch=4, last=False), 3, 2, 1),
    ],
    ids=["stem", "image", "volume", "pooled"],
)
def test_every_candidate(make, gpu):
    assert make().check_every_candidate(gpu) > 3


@pytest.mark.parametrize(("backend", "channels"), [(HOPPER[0].values[0], 400), (AMPERE[0].values[0], 160)])
def test_weights_that_leave_no_room_for_a_tile(backend, channels):
    in_large_batches(channels, 32, (9, 8), (3, 3), padding=1).check(backend)
