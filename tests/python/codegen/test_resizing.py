"""Resizing where rounding picks the pixel, where a side keeps its size, and where pixels are not finite."""

import math

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ingot
from accuracy import Function
from backends import BACKENDS, on

CPU = {"target": "cpu"}
MODES = ["nearest", "nearest-exact", "bilinear", "bicubic", "bilinear antialiased", "bicubic antialiased"]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def resizing(mode, **options):
    return Function(lambda x: F.interpolate(x, mode=mode.split()[0], antialias=" " in mode, **options))


class Shrinks(nn.Module):
    def forward(self, x):
        return [F.interpolate(x, scale_factor=factor) for factor in (0.8, 1 / 3, 1.01)]


class ToSizes(nn.Module):
    def forward(self, x):
        return [F.interpolate(x, (20, 48)), F.interpolate(x, (x.shape[2] * 4 // 5, 20))]


@pytest.mark.filterwarnings("ignore")  # the exporters' own
@pytest.mark.parametrize("backend", [BACKENDS[0], on("gpu", "sm_90")])
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize(
    ("module", "is_dynamic"), [(Shrinks(), False), (ToSizes(), False), (ToSizes(), True)]
)
def test_nearest_from_onnx_picks_the_pixels_that_pytorch_does(module, is_dynamic, dynamo, backend, tmp_path):
    x, path = torch.randn(1, 1, 60, 60), tmp_path / "m.onnx"
    options = (
        {"dynamic_shapes": ({2: Dim("h", min=30, max=90)},)} if dynamo else {"dynamic_axes": {"x": {2: "h"}}}
    )
    torch.onnx.export(
        module.eval(), (x,), path, input_names=["x"], dynamo=dynamo, **options if is_dynamic else {}
    )
    model = ingot.compile(path, dims={"h": (30, 90)} if is_dynamic else None, **backend)
    for each in (x, x[:, :, :30]) if is_dynamic else (x,):
        assert all(map(torch.equal, model(each), module(each)))


@pytest.mark.parametrize("factor", [0.8, 0.6, 1.01])
def test_nearest_from_onnx_by_a_factor_on_a_dynamic_side(factor):
    """onnxruntime divides by the factor. At 0.6 that is not what PyTorch's product with its inverse gives."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 18]> g (float[1, 1, n] x) => (float[1, 1, ?] y) {{
            s = Constant<value_floats = [1.0, 1.0, {factor}]>()
            y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", s) }}"""
    )
    compiled = ingot.compile(model, dims={"n": (20, 90)}, **CPU)
    for n in (20, 60):
        x = torch.arange(float(n))[None, None]
        at = torch.arange(float(int(n * factor))) / factor if int(n * factor) != n else x
        assert torch.equal(compiled(x).flatten(), at.floor().flatten())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", MODES)
def test_a_factor_just_over_a_whole_one_follows_the_modules_device(mode, device):
    factors = [(2.02, 2.02), (1.01, 1.01), (1.01, 1.5)]
    module = Function(lambda x: [resizing(mode, scale_factor=each).forward(x) for each in factors])
    for side in (20, 70):
        x = torch.randn(1, 3, side, side, device=device)
        assert_same(ingot.compile(module, (x,), **CPU)(x.cpu()), [y.cpu() for y in module(x)])


def test_nearest_on_a_gpu_copies_a_dynamic_side_only_where_it_keeps_its_size():
    example, shapes = torch.empty(1, 2, 20, 3, device="meta"), ({2: Dim.AUTO(min=2, max=40)},)
    model = ingot.compile(nn.Upsample(scale_factor=1.0625), (example,), dynamic_shapes=shapes, **CPU)
    for n in (15, 16, 40):
        x, at = torch.randn(1, 2, n, 3), (torch.arange(int(n * 1.0625)) * (1 / 1.0625)).long()
        assert torch.equal(model(x), x if n == 15 else x[:, :, at])


def test_nearest_is_refused_where_pytorch_depends_on_the_layout():
    module, x = resizing("nearest", scale_factor=1.01), torch.randn(1, 4, 70, 70)
    with pytest.raises(ingot.CompileError, match=r"makes 70 of 70.*recompute_scale_factor=True"):
        ingot.compile(module, (x,), **CPU)
    module = resizing("nearest", scale_factor=1.01, recompute_scale_factor=True)
    assert torch.equal(ingot.compile(module, (x,), **CPU)(x), module(x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_pixels_that_are_not_finite_spread_as_in_pytorch(mode, device):
    sizes = [(5, 5), (5, 7), (10, 5), (1, 9)]
    module = Function(lambda x: [F.interpolate(x, size, mode=mode) for size in sizes])
    x = torch.randn(1, 3, 5, 5, device=device)
    x[0, 0, 0, 0], x[0, 1, 1, 2], x[0, 2, 4, 4] = math.inf, -math.inf, math.nan
    assert_same(ingot.compile(module, (x,), **CPU)(x.cpu()), [y.cpu() for y in module(x)])


def test_a_coordinate_of_nan_reads_the_first_pixel_under_border_padding():
    module = Function(lambda x, grid: F.grid_sample(x, grid, padding_mode="border", align_corners=False))
    inputs = torch.randn(1, 1, 3, 3), torch.tensor([[[[math.nan, 0.5], [0.0, math.nan]]]])
    assert_same(ingot.compile(module, inputs, **CPU)(*inputs), module(*inputs))
