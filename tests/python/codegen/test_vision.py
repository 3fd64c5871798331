"""Resizing, sampling, the rarer convolutions and poolings, and detection, against PyTorch."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torchvision import ops
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from accuracy import assert_matches, randomize
from harness import UNTIMED, Case, randn

torch.manual_seed(0)

line, image, volume = randn(2, 4, 9), randn(2, 8, 7, 10), randn(2, 4, 5, 6, 7)
MODES = ["bilinear", "nearest", "bicubic"]
PADDINGS = ["zeros", "border", "reflection"]


def resized(mode, **options):
    return lambda x: [
        F.interpolate(x, size=[11, 4, 9][: x.dim() - 2], mode=mode, align_corners=True, **options),
        F.interpolate(x, scale_factor=1.7, mode=mode, **options),
        F.interpolate(x, size=3, mode=mode, **options),
    ]


def sampled(modes):
    return lambda x, grid: [
        F.grid_sample(x, grid, mode, padding, align_corners=i % 2 == 0)
        for i, (mode, padding) in enumerate(itertools.product(modes, PADDINGS))
    ]


def boxes(count, side=40.0):
    corners = torch.rand(count, 2) * side - 2
    return torch.cat([corners, corners + torch.rand(count, 2) ** 2 * side], 1)


def rois(count):
    return torch.cat([torch.randint(0, 2, (count, 1)), boxes(count, 14)], 1)


ROWS = {
    "linear": (resized("linear"), line),
    "bilinear": (resized("bilinear"), image),
    "trilinear": (resized("trilinear"), volume),
    "bicubic": (resized("bicubic"), image),
    "bilinear_antialiased": (resized("bilinear", antialias=True), image),
    "bicubic_antialiased": (resized("bicubic", antialias=True), image),
    "nearest_volume": (lambda x: F.interpolate(x, size=(7, 3, 14)), volume),
    "grid": (sampled(MODES), image, randn(2, 5, 3, 2) * 1.5),
    "grid_volume": (sampled(MODES[:1]), volume, randn(2, 3, 2, 4, 3)),
    "transposed": (nn.ConvTranspose2d(8, 6, 4, 2, 1), image),
    "transposed_uneven": (
        nn.ConvTranspose2d(8, 6, (3, 2), (3, 4), (2, 0), (1, 3), 2, dilation=(2, 1)),
        image,
    ),
    "transposed_without_stride": (nn.ConvTranspose2d(8, 3, 3, 1, (0, 3), dilation=(1, 2)), image),
    "transposed_line": (nn.ConvTranspose1d(4, 4, 16, 8, 4, groups=4, bias=False), line),
    "transposed_volume": (nn.ConvTranspose3d(4, 2, 3, 2, 1, 1), volume),
    "convolution_volume": (nn.Conv3d(4, 6, (3, 2, 3), (2, 1, 2), (1, 0, 1), (2, 1, 1), groups=2), volume),
    "tubelets": (nn.Conv3d(4, 8, 2, 2), volume),
    "pool_volume": (
        lambda x: [
            F.max_pool3d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool3d(x, (2, 3, 2), 2, 1, count_include_pad=False),
            F.adaptive_avg_pool3d(x, (3, 4, 1)),
            F.adaptive_max_pool3d(x, 2),
        ],
        volume,
    ),
    "unpool": (
        lambda x: [
            F.max_pool2d(x.round(), 3, 2, 1, return_indices=True),
            F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        ],
        image,
    ),
    "fold": (lambda x: F.fold(F.unfold(x, 3, padding=1, stride=2), (7, 10), 3, padding=1, stride=2), image),
    "cropping_borders": (lambda x: [F.pad(x, (2, -3, -1, 2), m) for m in ("reflect", "replicate")], image),
    "roi_align": (
        lambda x, r: [ops.roi_align(x, r, (3, 2), 0.5, 2), ops.roi_align(x, r, 2, 0.6, aligned=True)],
        *(image, rois(9)),
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_operators(name, backend):
    if backend == {"target": "sm_80", "device": "emulator"}:
        pytest.skip("they need no kernel that only this target has")
    function, *inputs = ROWS[name]
    module = randomize(function) if isinstance(function, nn.Module) else function
    assert_matches(module, inputs, torch.float32, backend, operator=True)


def test_a_decoder_in_fp16_with_dynamic_sides(backend):
    decoder = nn.Sequential(
        nn.ConvTranspose2d(8, 16, 4, 2, 1),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(16, 16, 5, padding=2, groups=16),
        nn.AdaptiveAvgPool2d(5),
    )
    shapes = ({0: Dim.AUTO(min=1, max=3), 2: Dim.AUTO(min=3, max=12), 3: Dim.AUTO(min=3, max=12)},)
    more = [(randn(1, 8, 12, 3),)]
    assert_matches(
        randomize(decoder), (image,), torch.float16, backend, dynamic_shapes=shapes, more_inputs=more
    )


def test_resizing_between_convolutions_is_one_launch_with_its_sum():
    def pyramid(x, y, a, b):
        return F.conv2d(F.interpolate(F.conv2d(x, a), scale_factor=2, mode="bilinear") + F.conv2d(y, a), b)

    inputs = [
        each.to(memory_format=torch.channels_last) for each in (randn(1, 64, 8, 8), randn(1, 64, 16, 16))
    ]
    model = Case(pyramid, inputs, [randn(64, 64, 1, 1), randn(64, 64, 3, 3)]).compile(UNTIMED)
    assert [kernel.summary.split(",")[0] for kernel in model.kernels[:4]].count("blend + add") == 1
    assert not any("copy" in kernel.name for kernel in model.kernels[:-1])


@pytest.mark.parametrize("count", [1, 33, 1500])
def test_suppression(count, backend):
    def function(boxes, scores, classes):
        return ops.nms(boxes, scores, 0.3), ops.batched_nms(boxes, scores, classes, 0.1)[:40]

    inputs = boxes(count), torch.randperm(count).float(), torch.randint(0, 4, (count,))
    assert_matches(function, inputs, torch.float32, backend)


def test_a_bin_far_larger_than_the_image_keeps_all_its_samples(backend):
    rois = torch.tensor([[0, -3000.0, 1, 2000, 5], [0, 2, -9, 4, 4087], [0, -5000, 0, -2000, 3]])
    module, features = ops.RoIAlign(1, 1.0, -1), randn(1, 8, 6, 6) + 3
    model = assert_matches(module, (features, rois), torch.float32, backend)
    assert not model(features, rois * torch.tensor([0, 1e30, 1, 1e30, 1]))[0].abs().gt(1e-9).any()


def test_rois_from_several_levels(backend):
    class Pooler(nn.Module):
        def __init__(self):
            super().__init__()
            self.pool = ops.MultiScaleRoIAlign(["a", "b", "c"], 3, 2, canonical_scale=16, canonical_level=2)

        def forward(self, a, b, c, first, second):
            return self.pool({"a": a, "b": b, "c": c}, [first, second], [(64, 64)] * 2)

    inputs = *(randn(2, 8, side, side) for side in (32, 16, 8)), boxes(12), boxes(7)
    assert_matches(Pooler(), inputs, torch.float32, backend)


def test_mask_rcnn(backend, request):
    detector = runpy.run_path(str(Path(__file__).parents[3] / "examples/mask_rcnn.py"))["Detector"]
    if backend["device"] == "emulator" and not request.config.getoption("--full"):
        pytest.skip("long: run with --full")
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    limits = {"rpn_pre_nms_top_n_test": 40, "rpn_post_nms_top_n_test": 12, "box_detections_per_img": 4}
    module = detector(MaskRCNN(backbone, num_classes=3, **limits), [(64, 96)])
    model = assert_matches(module, (torch.rand(1, 3, 64, 96),), torch.float32, backend)
    assert [port.shape for port in model.outputs][-1] == ("<=4", 1, 28, 28)
