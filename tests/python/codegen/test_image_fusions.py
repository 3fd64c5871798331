"""The kernels and fusions of diffusion and super-resolution networks."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from backends import HOPPER, on
from harness import CPU, UNTIMED, Case, randn


def image(*shape):
    return randn(*shape).to(memory_format=torch.channels_last)


def filter_of(*shape):
    return randn(*shape) / math.sqrt(math.prod(shape[1:]))


def names(model):
    return [kernel.name.removeprefix("ingot_") for kernel in model.kernels]


def group_norm(x, groups, **options):
    function = lambda x, w, b: F.silu(F.group_norm(x, groups, w, b)).permute(0, 2, 3, 1)  # noqa: E731
    return Case(function, [x], [randn(x.shape[1]), randn(x.shape[1])], **options)


@pytest.mark.parametrize("hopper", HOPPER)
@pytest.mark.parametrize(
    ("shape", "groups", "dtype", "kernels"),
    [
        ((2, 160, 5, 7), 16, torch.float16, ["held_group_norm"]),
        ((2, 80, 23, 29), 8, torch.bfloat16, ["held_group_norm"]),
        ((3, 72, 1, 3), 72, torch.float32, ["held_group_norm"]),
        ((1, 520, 9, 8), 1, torch.float16, ["held_group_norm"]),
        ((1, 15, 71, 69), 5, torch.float16, ["group_moments", "group_norm"]),
    ],
    ids=str,
)
def test_group_norm_reads_whole_pixels(hopper, shape, groups, dtype, kernels):
    model = group_norm(image(*shape) * 3 + randn(shape[1], 1, 1), groups, dtype=dtype).check(hopper)
    assert names(model) == kernels


@pytest.mark.parametrize("hopper", HOPPER)
@pytest.mark.parametrize(("channels", "groups", "candidate"), [(96, 16, "128x96"), (128, 4, "256x64")])
def test_a_convolution_measures_a_large_image_for_its_group_norm(hopper, channels, groups, candidate):
    """The filter only copies, so the norm's error is not hidden by a rounding before it."""

    def function(x, copy, w, b):
        return F.group_norm(F.conv2d(x, copy), groups, w, b).permute(0, 2, 3, 1)

    weights = [torch.eye(channels)[:, :, None, None], randn(channels), randn(channels)]
    dynamic = [{2: Dim("height", min=65, max=1100)}]
    x = image(2, channels, 67, 64) + randn(channels, 1, 1) + torch.tensor([1000, 0]).view(2, 1, 1, 1)
    case = Case(function, [x.to(memory_format=torch.channels_last)], weights, dynamic=dynamic)
    model = case.check(hopper, candidate)
    assert model.kernels[1].config["reads_cells"] == "true"


def test_group_norm_of_dynamic_sizes_around_a_large_mean(backend):
    dynamic = [{0: Dim("batch", max=3), 2: Dim("height", max=60), 3: Dim("width", max=60)}]
    others = [(image(*shape) + 1000,) for shape in [(1, 32, 1, 1), (3, 32, 37, 41), (0, 32, 60, 60)]]
    group_norm(image(2, 32, 4, 5) + 1000, 8, dynamic=dynamic).check(backend, more=others)


@pytest.mark.parametrize(("side", "kernel"), [(48, "held_group_norm"), (150, "group_moments")])
@pytest.mark.parametrize("hopper", HOPPER)
def test_group_norm_of_a_narrow_spread_with_an_outlier_first(hopper, side, kernel):
    x = image(2, 6, side, side + 2) * 0.01 + 100
    x[1, :, 0, 0] = 90
    group_norm(x, 2, dtype=torch.float32).check(hopper, uses=kernel)


def geglu(m, n, k, **options):
    def function(x, residual, w, b):
        value, gate = F.linear(x, w, b).chunk(2, -1)
        return value * F.gelu(gate) + residual

    return Case(function, [randn(1, m, k), randn(1, m, n)], [filter_of(2 * n, k), randn(2 * n)], **options)


@pytest.mark.parametrize("hopper", HOPPER)
@pytest.mark.parametrize(
    ("candidate", "shape"),
    [
        ("64x64_gated_split2", (77, 72, 300)),
        ("128x256_gated", (200, 136, 70)),
        ("128x192_gated_multicast2x1", (2200, 296, 200)),
        ("64x128_gated_pingpong", (4400, 72, 40)),
        ("64x64_gated", (5, 21, 9)),
    ],
)
def test_a_gated_layer_is_one_launch(hopper, candidate, shape):
    model = geglu(*shape).check(hopper, candidate)
    assert [name for name in names(model) if name != "copy"] == [f"matmul_{candidate}"]


@pytest.mark.parametrize("gpu", [on("gpu", "sm_90")])
@pytest.mark.parametrize("shape", [(200, 328, 1096), (9000, 648, 328)])
def test_every_gated_candidate(gpu, shape):
    assert geglu(*shape).check_every_candidate(gpu) > 3


def test_a_gated_layer_on_every_backend(backend):
    model = geglu(33, 24, 16, dynamic=[{1: (rows := Dim("rows", max=99))}, {1: rows}]).check(backend)
    assert len(model.kernels) == {"cpu": 0, "sm_90": 1}.get(backend["target"], 2)


@pytest.mark.parametrize("hopper", HOPPER)
def test_two_linear_layers_gate_each_other_unless_one_is_needed_too(hopper):
    def function(x, a, b, c, d):
        kept = F.linear(x, d)
        return F.silu(F.linear(x, a)) * F.linear(x, b), F.linear(x, c) * kept, kept

    model = Case(function, [randn(9, 16)], [filter_of(32, 16) for _ in range(4)]).check(hopper)
    gates = [x for kernel in model.kernels for name, x in kernel.config.items() if name.endswith("gated")]
    assert sorted(gates) == ["false", "false", "true"]


def upsampled(size, padding, dtype=torch.float16, **options):
    def function(x, residual, w, b):
        y = F.conv2d(F.interpolate(x, scale_factor=2.0), w, b, padding=padding)
        return (F.leaky_relu(y) + residual).permute(0, 2, 3, 1)

    inputs = [image(2, 24, 17, 16), image(2, 24, 34, 32)]
    return Case(function, inputs, [filter_of(24, 24, *size), randn(24)], dtype, **options)


@pytest.mark.parametrize("size", [(3, 3), (1, 1), (5, 3), (2, 4)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_upsampling_folds_into_any_filter(size, dtype):
    model = upsampled(size, "same", dtype).check(CPU)
    assert model.graph_text.count("= convolution(") == 4


def test_an_upsampled_image_is_never_stored(backend):
    height, width = Dim("height", max=20), Dim("width", max=20)
    case = upsampled((3, 3), 1, dynamic=[{2: height, 3: width}, {2: 2 * height, 3: 2 * width}])
    model = case.check(backend, more=[(image(2, 24, 1, 3), image(2, 24, 2, 6))])
    assert all("convolution" in name for name in names(model))


def test_upsampling_to_undo_a_stride(backend):
    def function(x):
        return F.interpolate(F.max_pool2d(x, 1, 2), size=x.shape[2:]).permute(0, 2, 3, 1)

    case = Case(
        function,
        [image(1, 8, 6, 7)],
        dynamic=[{2: Dim("height", min=3, max=2048), 3: Dim("width", min=3, max=9)}],
    )
    model = case.check(backend, more=[(image(1, 8, *sides),) for sides in [(2047, 4), (2048, 3), (3, 9)]])
    assert "gather" not in model.graph_text


def dense_block(x, *filters):
    features = [F.max_pool2d(x, 3, 1, 1)]
    for each in filters[:-1]:
        features.append(F.leaky_relu(F.conv2d(torch.cat(features, 1), each, padding=1), 0.2))
    return (F.conv2d(torch.cat(features, 1), filters[-1], padding=1) * 0.2 + features[0]).permute(0, 2, 3, 1)


def test_a_dense_block_is_written_in_place(backend):
    filters = [filter_of(8, 24 + 8 * i, 3, 3) for i in range(3)] + [filter_of(24, 48, 3, 3)]
    case = Case(dense_block, [image(2, 24, 5, 7)], filters, dynamic=[{2: Dim("height", max=9)}])
    case.check(backend, more=[(image(2, 24, 9, 7),)])
    assert "copy" not in names(case.compile(UNTIMED))
