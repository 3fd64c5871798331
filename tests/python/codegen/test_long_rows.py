"""Reductions, scans, sorts and gathers at sizes where they take several launches or wider threads."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import ingot
from accuracy import Function, assert_matches
from backends import AMPERE, CDNA, HOPPER
from harness import Case, randn

KERNELS = HOPPER + AMPERE + CDNA


def names_of(model):
    return {kernel.name.removeprefix("ingot_") for kernel in model.kernels}


def assert_same(function, inputs, backend, dynamic=None):
    """For results that involve no rounding. The first input is the example."""
    shapes = dynamic and ((dynamic,),)
    model = ingot.compile(Function(function), (inputs[0],), dynamic_shapes=shapes, check=False, **backend)
    for x in inputs:
        torch.testing.assert_close(model(x), function(x), rtol=0, atol=0, equal_nan=True, check_device=False)
    return model


def with_ties(dtype, *shape):
    """With the extremes of its type, and for floats both zeros and NaN of either sign."""
    if dtype == torch.bool:
        return torch.rand(shape) > 0.7
    x = (randn(*shape) * 40).round() / 4 if dtype.is_floating_point else torch.randint(-99, 99, shape)
    x = x.to(dtype)
    if dtype.is_floating_point:
        special = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, torch.finfo(dtype).tiny / 2]
    else:
        special = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    places = torch.randint(x.numel(), (3 * len(special),))
    x.view(-1)[places] = torch.tensor(3 * special, dtype=dtype)
    return x


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 140000), 1), ((1, 20001), 1), ((2100, 24), 0), ((3, 1100, 5), 1)]
)
def test_few_long_rows_are_reduced_in_chunks(shape, axis, backend):
    case = Case(lambda x: (x.sum(axis), (x.mean(axis) + 1).relu(), x.amax(axis)), [randn(*shape) + 0.1])
    assert any("of_chunks" in name for name in names_of(case.check(backend)))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize(("shape", "axis"), [((2, 20001), 1), ((2100, 24), 0)])
def test_chunks_give_the_first_extreme(shape, axis, dtype, backend):
    inputs = [
        with_ties(dtype, *shape),
        torch.randint(-3, 3, shape).to(dtype),
        torch.zeros(shape, dtype=dtype),
    ]
    model = assert_same(lambda x: (x.argmax(axis), x.argmin(axis)), inputs, backend)
    assert any("of_chunks" in name for name in names_of(model))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_range_splits_only_its_long_rows(axis, backend):
    def shape(length):
        return (length, 16) if axis == 0 else (2, length)

    inputs = [torch.randint(-9, 9, shape(length)) for length in (40, 1, 0, 1023, 1025, 4097, 17000)]
    dynamic = {axis: Dim("n", min=0, max=20000)}
    model = assert_same(lambda x: (x.sum(axis), x.cumsum(axis)), inputs, backend, dynamic)
    assert any("of_chunks" in name for name in names_of(model))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 40000), 1), ((1, 17001), 1), ((300, 48), 0), ((3, 70, 17), 1), ((20000, 3), 0), ((40, 72), 1)],
)
def test_scans(shape, axis, backend):
    x = randn(*shape).half()
    model = Case(lambda x: x.float().cumsum(axis).half() * 2, [x]).check(backend)
    assert model(x).equal(model(x))
    assert_same(lambda x: x.cummax(axis).values, [with_ties(torch.float32, *shape)], backend)


TYPES = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.bool,
    torch.uint8,
    torch.int16,
    torch.int64,
]


def both_orders(x):
    return [x.sort(stable=True, descending=descending).indices for descending in (False, True)]


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("length", "kernel"), [(700, "sort"), (4200, "move_by_digit")])
def test_every_type_sorts_stably(length, kernel, dtype, backend):
    assert kernel in names_of(assert_same(both_orders, [with_ties(dtype, 2, length)], backend))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("shape", [(70, 1), (300, 9), (5, 256), (2, 2049), (1, 4096)])
def test_tiles_of_each_size(shape, backend):
    assert_same(both_orders, [with_ties(torch.float32, *shape)], backend)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(
    ("dtype", "length", "count"),
    [
        (torch.float16, 16392, 50),
        (torch.float32, 8195, 7),
        (torch.int64, 2500, 1),
        (torch.float16, 30000, 2000),
    ],
)
def test_top_k_keeps_the_earliest_of_equals(dtype, length, count, backend):
    model = ingot.compile(
        Function(lambda x: x.topk(count).indices),
        (torch.zeros(2, length, dtype=dtype),),
        check=False,
        **backend,
    )
    assert "select" in names_of(model)
    lowest = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    for x in (with_ties(dtype, 2, length), torch.full((2, length), lowest, dtype=dtype)):
        assert model(x).cpu().equal(x.sort(stable=True, descending=True).indices[:, :count])


@pytest.mark.parametrize("backend", KERNELS)
def test_sorts_of_a_dynamic_length(backend):
    inputs = [torch.randint(-99, 99, (2, n)).half() for n in (5000, 3, 2049, 8192, 8194)]
    dynamic = {1: Dim("n", min=3, max=9000)}
    assert_same(lambda x: (x.sort(stable=True), x.topk(3).values), inputs, backend, dynamic)


@pytest.mark.parametrize("backend", HOPPER + CDNA[:2])
def test_a_block_sorts_several_tiles(backend):
    """The last chunks of the longest row are empty."""
    inputs = [torch.randint(256, (n,), dtype=torch.uint8) for n in (1_300_003, 9000)]
    dynamic = {0: Dim("n", min=3, max=1_400_000)}
    model = assert_same(lambda x: x.argsort(stable=True), inputs, backend, dynamic)
    assert [kernel.name for kernel in model.kernels] == ["ingot_count_digits", "ingot_move_by_digit"]


@pytest.mark.gpu("sm_80")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_million_elements(dtype):
    def function(x):
        return x.sort(stable=True).indices, x.topk(100).values, x.argmax(1), (x > 0).cumsum(1)

    assert_same(function, [with_ties(dtype, 3, 1_000_003)], {"device": "cuda:0"})


@pytest.mark.parametrize("backend", HOPPER)
def test_a_large_gather_along_rows_reports_each_bad_lane(backend):
    x, index = randn(5, 60, 100).half(), torch.randint(100, (5, 60, 1000))
    model = ingot.compile(Function(lambda x, i: x.gather(2, i)), (x, index), **backend)
    assert model(x, index).cpu().equal(x.gather(2, index))
    index[3, 7, 501] = 100
    with pytest.raises(ingot.InputError, match="out of range"):
        model(x, index)
        model.synchronize()


@pytest.mark.parametrize("backend", HOPPER)
def test_grid_sample_puts_channels_side_by_side_first(backend):
    inputs = (randn(1, 64, 20, 24), torch.rand(1, 128, 130, 2) * 2.2 - 1.1)
    model = assert_matches(
        lambda x, grid: F.grid_sample(x, grid, align_corners=False), inputs, torch.float32, backend
    )
    assert sum("copy" in kernel.summary for kernel in model.kernels) == 2  # and the result is turned back


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize(("rows", "passes"), [(300, 2), (40000, 4)])
def test_a_long_scatter_sorts_narrow_keys(rows, passes, backend):
    x, index, updates = (
        torch.zeros(rows, 2),
        torch.randint(rows, (4500,)),
        torch.randint(9, (4500, 2)).float(),
    )
    model = ingot.compile(Function(lambda x, i, y: x.index_add(0, i, y)), (x, index, updates), **backend)
    assert sum(kernel.name == "ingot_move_by_digit" for kernel in model.kernels) == passes
    assert model(x, index, updates).cpu().equal(x.index_add(0, index, updates))
    index[7] += 1 << 32  # its low bits are in range
    with pytest.raises(ingot.InputError, match="index"):
        model(x, index, updates)
        model.synchronize()


@pytest.mark.parametrize("backend", HOPPER)
def test_a_large_group_norm_turns_its_input_channels_last(backend):
    case = Case(lambda x, w, b: F.group_norm(x, 4, w, b), [randn(2, 32, 50, 44) + 3], [randn(32), randn(32)])
    case.check(backend, uses="group_norm")


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("size", [(40, 72), (7, 8)])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_many_images_of_odd_channels_are_resized_side_by_side(mode, size, backend):
    dynamic = [{0: Dim("n", min=1, max=4096)}]
    case = Case(lambda x: F.interpolate(x, size, mode=mode), [randn(2, 3, 10, 16)], dynamic=dynamic)
    assert [kernel.name for kernel in case.check(backend).kernels] == ["ingot_blend"] * 2
