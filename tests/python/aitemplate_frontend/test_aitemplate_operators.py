"""AITemplate's operators and layers against PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from accuracy import assert_accurate, converted
from aitemplate_cases import (
    FAMILIES,
    IMAGE,
    OFFSETS,
    ROIS,
    VIDEO,
    X,
    aligned,
    fast_gelu,
    nhwc,
    packed_attention,
    sdpa,
)
from aitemplate_models import Tensor, build, nn, run
from backends import on

CPU = {"device": "cpu"}


def operand(given):
    return given.contiguous() if isinstance(given, torch.Tensor) else torch.randn(given).half()


def check(cases, folder, backend):
    """Compiles the cases as one model. A layer's parameters follow the operands of its reference."""
    inputs, constants, outputs, expected = {}, {}, [], {}
    for name, (function, reference, *given) in cases.items():
        operands = {f"{name}_{i}": operand(each) for i, each in enumerate(given)}
        inputs |= operands
        values = list(operands.values())
        tensors = [Tensor(x.shape, key, dtype=str(x.dtype)[6:], is_input=True) for key, x in operands.items()]
        outputs += tree_leaves(function(*tensors))
        for path, parameter in function.named_parameters(name) if isinstance(function, nn.Module) else ():
            shape = [size.value() for size in parameter.tensor().shape()]
            value = torch.rand(shape) + 0.5 if path.endswith("running_var") else torch.randn(shape) / 4
            values.append(CU_LENGTHS[name] if path.endswith("cu_length") else value.half())
            parameter.tensor()._attrs["name"], constants[path] = path, values[-1]
        expected[name] = [
            tree_leaves(reference(*each)) for each in (values, converted(values, torch.float64))
        ]
    model = build(outputs, folder, backend, constants)
    results = iter(zip(outputs, run(model, inputs), strict=True))
    for name, (own, exact) in expected.items():
        tensors, actual = zip(*(next(results) for _ in own), strict=True)
        assert_accurate({name: list(actual)}, {name: own}, {name: exact}, operator=True)
        for tensor, result in zip(tensors, actual, strict=True):
            sizes = zip(tensor.shape(), result.shape, strict=True)
            assert all(dim.lower_bound() <= size <= dim.upper_bound() for dim, size in sizes), name


def convolution(name, finish=lambda y: y, *residuals):
    def reference(x, *others):
        return finish(F.conv2d(x, *others[len(residuals) :], stride=2, padding=1), *others[: len(residuals)])

    return getattr(nn, name)(8, 16, 3, 2, 1), nhwc(reference), IMAGE, *residuals


def few_channels(name, finish):
    reference = nhwc(lambda x, w, b: finish(F.conv2d(x, w[:, :3], b, 2)))
    return getattr(nn, name)(3, 8, 3, 2), reference, (1, 7, 7, 3)


def heads(q, k, v, **options):
    q, k, v = (x.unflatten(-1, (2, -1)).transpose(1, 2) for x in (q, k, v))
    return sdpa(q, k, v, **options).transpose(1, 2).flatten(2)


def self_attention(x, *weights, **options):
    """The weights of the stacked projection, perhaps without a bias, then of the last."""
    return F.linear(heads(*F.linear(x, *weights[:-2]).chunk(3, -1), **options), *weights[-2:])


def masked_attention(x, _, mask, w, proj, bias):
    y = heads(*F.linear(x[:, :-2], w).chunk(3, -1))
    return F.linear(torch.cat([y, mask.flatten(1)[None]], 1), proj, bias)


def cross_attention(q, k, v, r, *weights):
    q, k, v = (F.linear(x, w) for x, w in zip((q, k, v), weights, strict=False))
    return F.linear(heads(q, k, v), *weights[3:]) + r


def batch_norm(x, weight, bias, mean, variance, _):
    return F.batch_norm(x, mean, variance, weight, bias, eps=0.01)


def embeddings(words, types, places, word_table, place_table, type_table, *affine):
    return F.layer_norm(word_table[words] + type_table[types] + place_table[places], (8,), *affine, 0.01)


TOKENS, TEXT, HALVED = (2, 6, 32), (2, 5, 32), (2, 3, 4, 16)
IDS = torch.tensor([[0, 2, 1], [1, 1, 0]])
CU_LENGTHS = {
    "FlashAttention": OFFSETS,
    "MultiheadAttention": torch.tensor([0, 6, 12]).int(),
    "use_mem_eff": torch.tensor([0, 6, 12]).int(),
    "mask_seq": torch.tensor([0, 4]).int(),
}

LAYERS = {
    "Linear": (nn.Linear(8, 5), F.linear, X),
    "specialized": (nn.Linear(8, 8, False, "add"), lambda x, r, w: x @ w.T + r, X, X),
    "Conv2d": convolution("Conv2d"),
    "Conv2dBias": convolution("Conv2dBias"),
    "Conv2dBiasRelu": convolution("Conv2dBiasRelu", F.relu),
    "Conv2dBiasSigmoid": convolution("Conv2dBiasSigmoid", F.sigmoid),
    "Conv2dBiasHardswish": convolution("Conv2dBiasHardswish", F.hardswish),
    "Conv2dBiasAddRelu": convolution("Conv2dBiasAddRelu", lambda y, r: F.relu(y + r), HALVED),
    "Conv2dBiasAddHardswish": convolution("Conv2dBiasAddHardswish", lambda y, r: F.hardswish(y + r), HALVED),
    "Conv2dBiasFewChannels": few_channels("Conv2dBiasFewChannels", lambda y: y),
    "Conv2dBiasReluFewChannels": few_channels("Conv2dBiasReluFewChannels", F.relu),
    "Conv2dBiasHardswishFewChannels": few_channels("Conv2dBiasHardswishFewChannels", F.hardswish),
    "Conv2dDepthwise": (
        nn.Conv2dDepthwise(8, 8, 3, 1, groups=8),
        nhwc(lambda *x: F.conv2d(*x, groups=8)),
        IMAGE,
    ),
    "DepthwiseBias": (
        nn.Conv2dDepthwiseBias(8, 8, 3, 1, groups=8),
        nhwc(lambda *x: F.conv2d(*x, groups=8)),
        IMAGE,
    ),
    "ConvTranspose2dBias": (
        nn.ConvTranspose2dBias(8, 4, 2, 2),
        nhwc(lambda *x: F.conv_transpose2d(*x, 2)),
        IMAGE,
    ),
    "TransposeRelu": (
        nn.ConvTranspose2dBiasRelu(8, 4, 2, 2),
        nhwc(lambda *x: F.conv_transpose2d(*x, 2).relu()),
        IMAGE,
    ),
    "Conv1d": (nn.Conv1d(8, 5, 3, 2, 1, bias=True), nhwc(lambda *x: F.conv1d(*x, 2, 1)), X),
    "Conv3d": (nn.Conv3d(8, 4, (1, 3, 3), 1, groups=2), nhwc(lambda *x: F.conv3d(*x, groups=2)), VIDEO),
    "LayerNorm": (nn.LayerNorm([4, 8], 0.1), lambda x, *w: F.layer_norm(x, (4, 8), *w, 0.1), X),
    "GroupNorm": (nn.GroupNorm(2, 8, 0.1), nhwc(lambda x, *w: F.group_norm(x, 2, *w, 0.1)), IMAGE),
    "BatchNorm1d": (nn.batch_norm.BatchNorm1d(4, 0.01, permute_input_output=True), batch_norm, X),
    "BatchNorm2d": (nn.batch_norm.BatchNorm2d(8, 0.01), nhwc(batch_norm), IMAGE),
    "BatchNorm3d": (nn.batch_norm.BatchNorm3d(8, 0.01), nhwc(batch_norm), VIDEO),
    "BertEmbeddings": (nn.BertEmbeddings(8, 5, 4, 3, 0.01, 0.0), embeddings, IDS, IDS.flip(0), IDS.flip(1)),
    "DualGemm": (nn.DualGemm(8, 5, False), lambda x, a, b: F.silu(x @ a.T) * (x @ b.T), X),
    "T5": (nn.T5DenseGatedGeluDense(8, 16), lambda x, a, b, c: (fast_gelu(x @ a.T) * (x @ b.T)) @ c.T, X),
    "Sequential": (
        nn.Sequential(nn.Dropout(0.5), nn.GELU("tanh"), nn.DropPath(), nn.Identity()),
        fast_gelu,
        X,
    ),
    "Softmax": (nn.Softmax(0), lambda x: x.softmax(0), X),
    "MaxPool2d": (nn.MaxPool2d(3, 2, 1), nhwc(lambda x: F.max_pool2d(x, 3, 2, 1)), IMAGE),
    "MaxPool3d": (nn.MaxPool3d((1, 2, 2)), nhwc(lambda x: F.max_pool3d(x, (1, 2, 2))), VIDEO),
    "AvgPool2d": (nn.AvgPool2d(2, 1, 0), nhwc(lambda x: F.avg_pool2d(x, 2, 1)), IMAGE),
    "Upsampling2d": (nn.Upsampling2d(2, "nearest"), nhwc(lambda x: F.interpolate(x, None, 2.0)), IMAGE),
    "Upsampling2dAdd": (nn.Upsampling2dAdd(1, "bilinear"), torch.add, IMAGE, IMAGE),
    "Nhwc3to8": (nn.Nhwc3to8(), lambda x: F.pad(x, (0, 5)), (1, 2, 2, 3)),
    "Ndhwc3to8": (nn.Ndhwc3to8(), lambda x: F.pad(x, (0, 5)), (1, 2, 2, 2, 3)),
    "Reshape": (lambda x: nn.View()(nn.Reshape()(x, [-1]), [6, -1]), lambda x: x.view(6, -1), X),
    "Flatten": (nn.Flatten(1), lambda x: x.flatten(1), X),
    "RoiAlign": (nn.RoiAlign(2, 2, 2, 0.5, False, True), lambda x, r: aligned(x, r, 0.5), IMAGE, ROIS[:2]),
    "FPNRoiAlign": (
        lambda x, r: nn.FPNRoiAlign(1, 2, 2, 1.0, False, True, (12, 14))([x] * 4, r),
        lambda x, r: aligned(x, r, 0.5),
        *(IMAGE, ROIS[[1, 0]]),
    ),
    "FlashAttention": (nn.FlashAttention(3, 6, causal=True), packed_attention, (8, 3, 2, 16)),
    "MultiheadAttention": (
        nn.MultiheadAttention(32, 2, 6, 2, causal=True),
        lambda x, r, _, *w: self_attention(x, *w, is_causal=True) + r,
        *(TOKENS, TOKENS),
    ),
    "use_mem_eff": (
        nn.MultiheadAttention(32, 2, 6, 2, has_residual=False, use_mem_eff=True),
        lambda x, _, *w: self_attention(x, *w),
        TOKENS,
    ),
    "mask_seq": (
        nn.MultiheadAttention(32, 1, 6, 2, has_residual=False, mask_seq=2),
        masked_attention,
        (1, 6, 32),
    ),
    "Vanilla": (nn.VanillaMultiheadAttention(32, num_heads=2, has_residual=False), self_attention, TOKENS),
    "CrossAttention": (nn.CrossAttention(32, 6, 5, 2), cross_attention, TOKENS, TEXT, TEXT, TOKENS),
    "VanillaCross": (nn.VanillaCrossAttention(32, 6, 5, 2), cross_attention, TOKENS, TEXT, TEXT, TOKENS),
    "ScaledDotProduct": (nn.ScaledDotProductAttention(), lambda *x: sdpa(*x).transpose(1, 2), *[HALVED] * 3),
    "vanilla_attention": (
        lambda q, k, v, mask: nn.vanilla_attention(q, k, v, 0.1, mask),
        lambda q, k, v, mask: heads(
            *(x.flatten(2) for x in (q, k, v)), scale=0.1, attn_mask=mask.view(2, 2, 6, 6)
        ),
        *((2, 6, 2, 16), (2, 6, 2, 16), (2, 6, 2, 16), (4, 6, 6)),
    ),
}
TABLES = {**FAMILIES, "layers": LAYERS}


@pytest.mark.parametrize(("family", "name"), [(family, name) for family in TABLES for name in TABLES[family]])
def test_each_on_the_cpu(family, name, tmp_path):
    check({name: TABLES[family][name]}, tmp_path, CPU)


EMULATED = pytest.param(
    {"target": "sm_90", "device": "emulator"}, id="emulator-sm_90", marks=pytest.mark.full
)


@pytest.mark.parametrize("backend", [EMULATED, on("gpu", "sm_90")])
@pytest.mark.parametrize("family", TABLES)
def test_each_family_as_kernels(family, backend, tmp_path):
    check(TABLES[family], tmp_path, backend)
