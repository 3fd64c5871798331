"""AITemplate's operators by family. A case has a function in that API, one in PyTorch, and their operands.

An operand is a shape, for random halves, or a tensor.
"""

import itertools

import torch
import torch.nn.functional as F
import torchvision

import aitemplate_models  # noqa: F401  (it installs the layer)

# isort: split
from aitemplate.compiler import ops
from aitemplate.compiler.base import IntVar, JaggedDim
from aitemplate.compiler.ops.b2b_bmm.b2b_bmm_base import CausalType
from aitemplate.compiler.ops.common.epilogue import FuncEnum

RANDOM = torch.Generator().manual_seed(0)
X, ROW, IMAGE, VIDEO = (3, 4, 8), (8,), (2, 6, 7, 8), (1, 4, 5, 6, 8)
POSITIVE = torch.rand(X, generator=RANDOM).half() + 0.5
SPECIAL = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.5, -3, 4]).half()


def indices(limit, *shape):
    return torch.randint(limit, shape, generator=RANDOM)


def nhwc(function):
    """Images and filters have their channels last."""
    return lambda *args: function(*(x.movedim(-1, 1) if x.dim() > 2 else x for x in args)).movedim(1, -1)


def fast_gelu(x):
    return F.gelu(x, approximate="tanh")


def pointwise(name, *numbers):
    return lambda *tensors: ops.elementwise(FuncEnum[name])(*tensors, *numbers)


UNARY = {
    **{name.upper(): getattr(torch, name) for name in ("tanh", "cos", "sin", "sign", "abs", "exp", "floor")},
    **{name.upper(): getattr(F, name) for name in ("sigmoid", "relu", "silu", "gelu", "softsign")},
    "FASTGELU": fast_gelu,
}
OF_POSITIVES = {"LOGE": torch.log, "LOG1P": torch.log1p, "SQRT": torch.sqrt, "RECIPROCAL": torch.reciprocal}
BINARY = {"ADD": torch.add, "SUB": torch.sub, "MUL": torch.mul, "MAX": torch.maximum, "MIN": torch.minimum}
WITH_NUMBERS = {
    "LRELU": (F.leaky_relu, 0.2),
    "HARDTANH": (F.hardtanh, -0.5, 0.25),
    "SOFTPLUS": (F.softplus, 2, 1.5),
    "ELU": (F.elu, 0.5),
    "CELU": (F.celu, 0.5),
    "POW": (torch.pow, 3),
    "FLOOR_DIV": (torch.floor_divide, 0.25),
}

ELEMENTWISE = {
    **{name: (pointwise(name), function, X) for name, function in UNARY.items()},
    **{name: (pointwise(name), function, POSITIVE) for name, function in OF_POSITIVES.items()},
    **{name: (pointwise(name), function, X, ROW) for name, function in BINARY.items()},
    **{
        name: (pointwise(name, *n), lambda x, f=f, n=n: f(x, *n), X) for name, (f, *n) in WITH_NUMBERS.items()
    },
    **{
        name: (getattr(ops, name)(), getattr(torch, name), X, X)
        for name in ("ge", "le", "gt", "lt", "eq", "ne")
    },
    "NAN_TO_NUM": (pointwise("NAN_TO_NUM", 1, 2, 3), lambda x: x.nan_to_num(1, 2, 3), SPECIAL),
    "CLAMP_NAN": (pointwise("CLAMP_NAN_TO_NUM", -1, 2, 7), lambda x: x.clamp(-1, 2).nan_to_num(7), SPECIAL),
    "arithmetic": (*[lambda a, b: -(2 - a) / b * 3 + 1 / b] * 2, X, POSITIVE),
    "functions": (lambda x: ops.leaky_relu(ops.log(x), 0.1), lambda x: F.leaky_relu(x.log(), 0.1), POSITIVE),
    "clamp": (lambda x: ops.clamp()(x, None, 0.5), lambda x: x.clamp(max=0.5), X),
    "where": (lambda a, b: ops.where()(ops.gt()(a, 0), b, 2), lambda a, b: torch.where(a > 0, b, 2), X, X),
    "cast": (lambda x: ops.cast()(x, "float"), lambda x: x.float(), X),
    "by_size": (lambda x: x / ops.sqrt(ops.size()(x, -1)), lambda x: x / 8**0.5, X),
}

VIEWS = {
    "reshape": (lambda x: ops.reshape()(x, [-1, ops.size()(x, 1) * 4]), lambda x: x.view(-1, 16), X),
    "flatten": (ops.flatten(1, 2), lambda x: x.flatten(1, 2), IMAGE),
    "squeeze": (ops.squeeze(None), torch.squeeze, (1, 3, 1, 2)),
    "unsqueeze": (ops.unsqueeze(-1), lambda x: x[..., None], X),
    "identity": (ops.identity(), lambda x: x, X),
    "expand": (lambda x: ops.expand()(x, [2, -1, 5]), lambda x: x.expand(2, -1, 5), (3, 1)),
    "permute": (lambda x: ops.permute()(x, [2, 0, 1]), lambda x: x.permute(2, 0, 1), X),
    "permute021": (ops.permute021(), lambda x: x.mT, IMAGE),
    "permute102": (ops.permute102(), lambda x: x.transpose(0, 1), X),
    "permute210": (ops.permute210(), lambda x: x.transpose(0, 2), X),
    "transpose": (lambda x: ops.transpose()(x, 0, -2), lambda x: x.transpose(0, -2), IMAGE),
    "concatenate": (lambda *x: ops.concatenate()(x, 1), lambda *x: torch.cat(x, 1), X, (3, 2, 8)),
    "concatenate_tanh": (lambda *x: ops.concatenate_tanh()(x), lambda *x: torch.cat(x).tanh(), X, X),
    "split": (lambda x: ops.split()(x, 3, 2), lambda x: x.split(3, 2), X),
    "sections": (lambda x: ops.getitem()(ops.split()(x, [1, 3], 1), -1), lambda x: x[:, 1:], X),
    "chunk": (lambda x: ops.chunk()(x, 3, -1), lambda x: x.chunk(3, -1), X),
    "slice": (lambda x: ops.dynamic_slice()(x, [1, None, -5], [None, -1, 99]), lambda x: x[1:, :-1, -5:], X),
    "full": (lambda x: x + ops.full()([4, 1], 1.5), lambda x: x + 1.5, X),
    "gather": (lambda x, i: ops.gather()(x, 1, i), lambda x, i: x.gather(1, i), X, indices(4, 3, 6, 8)),
    "batch_gather": (ops.batch_gather(), lambda x, i: x.take_along_dim(i[..., None], 1), X, indices(4, 3, 5)),
    "index_select": (ops.index_select(2), lambda x, i: x[..., i], X, indices(8, 5)),
    "masked_select": (ops.masked_select(), torch.masked_select, X, indices(2, 4, 8).bool()),
    "topk": (ops.topk(3), lambda x: x.topk(3), torch.randperm(96, generator=RANDOM).view(X).half()),
    "pad_last_dim": (ops.pad_last_dim(3, 11), lambda x: F.pad(x, (0, 3)), X),
    "nhwc3to4": (ops.nhwc3to4(), lambda x: F.pad(x, (0, 1)), (1, 2, 2, 3)),
}

A, B, BIAS, D = (12, 8), (24, 8), (24,), (12, 24)


def bmm_case(layout):
    def stored(x, order):
        return x.mT if order == "c" else x

    shapes = [
        stored(torch.empty(2, *shape), order).shape
        for shape, order in zip([A, (8, 24), D], layout, strict=True)
    ]

    def reference(a, b, d):
        return stored(stored(a, layout[0]) @ stored(b, layout[1]), layout[2]) + d

    return getattr(ops, f"bmm_{layout}_add")(), reference, *shapes


def gemm_case(steps, finish, residuals=0):
    def reference(a, b, bias, *others):
        return finish(F.linear(a, b, bias), *others)

    return getattr(ops, f"gemm_rcr_bias_{steps}")(), reference, A, B, BIAS, *[D] * residuals


def permute_case(shape, layout, factors, order):
    operator = ops.gemm_rcr_bias_permute(shape, layout)
    return operator, lambda *x: F.linear(*x).view(factors).permute(order), A, B, BIAS


ENDINGS = {"relu": F.relu, "gelu": F.gelu, "fast_gelu": fast_gelu, "swish": F.silu, "hardswish": F.hardswish}

PRODUCTS = {
    **{f"bmm_{layout}": bmm_case(layout) for layout in map("".join, itertools.product("rc", repeat=3))},
    **{f"gemm_{name}": gemm_case(name, function) for name, function in ENDINGS.items()},
    "gemm_softmax": gemm_case("softmax", lambda y: y.softmax(-1)),
    "gemm_add_add_relu": gemm_case("add_add_relu", lambda y, d, e: (y + d + e).relu(), 2),
    "gemm_mul_add": gemm_case("mul_add", lambda y, d, e: y * d + e, 2),
    "gemm_sigmoid_mul_tanh": gemm_case("sigmoid_mul_tanh", lambda y, d: (y.sigmoid() * d).tanh(), 1),
    "gemm_rrr": (ops.gemm_rrr_small_nk(), torch.matmul, X, (8, 3)),
    "20314": permute_case((4, 3, 2), "20314", (3, 4, 3, 2, 4), (2, 0, 3, 1, 4)),
    "m3n2": permute_case((2, 3, 4), "m3n2", (2, 2, 3, 4, 6), (2, 0, 3, 1, 4)),
    "0213": permute_case((4, 2), "0213", (3, 4, 2, 12), (0, 2, 1, 3)),
    "elup1": (
        ops.gemm_rcr_permute_elup1((4, 2), "0213"),
        lambda a, b: F.elu(a @ b.T).view(3, 4, 2, 12).transpose(1, 2) + 1,
        *(A, B),
    ),
    "bmm_permute": (ops.bmm_rcr_permute((3,)), lambda a, b: (a @ b.mT)[None].transpose(1, 2), X, (3, 5, 8)),
    "bmm_n1": (lambda a, b: ops.bmm_rcr_n1()(a, b, 0.5), lambda a, b: a @ b.mT / 2, X, (3, 1, 8)),
    "bmm_k1": (ops.bmm_rrr_k1_tanh(), lambda a, b: (a @ b).tanh(), (3, 4, 1), (3, 1, 8)),
    "perm021fc_ccr": (
        ops.perm021fc_ccr_bias_permute(),
        lambda a, b, c: (a.mT @ b.mT + c).mT,
        X,
        (1, 5, 4),
        (5,),
    ),
    "perm021fc_crc": (ops.perm021fc_crc_bias(), lambda w, x, c: x.mT @ w + c, (1, 4, 5), X, (5,)),
    "perm102": (
        ops.perm102_bmm_rcr_bias(),
        lambda a, b, c: torch.einsum("mbk,bnk->mbn", a, b) + c,
        *(X, (4, 5, 8), (4, 5)),
    ),
    "group": (
        lambda *x: ops.group_gemm_rcr_bias_relu()([x[:3], x[3:]]),
        lambda *x: [F.linear(*x[:3]).relu(), F.linear(*x[3:]).relu()],
        *(A, B, BIAS, (5, 16), (8, 16), ROW),
    ),
    "group_joined": (
        lambda a, b, c: ops.group_gemm_rcr()([[a, b], [a, c]], output_stride_dim=1),
        lambda a, b, c: a @ torch.cat([b, c]).T,
        *(A, B, A),
    ),
    "dual_silu": (ops.dual_gemm_rcr_silu(), lambda a, b, c: F.silu(a @ b.T) * (a @ c.T), A, B, B),
    "dual_div": (ops.dual_bmm_rrr_div(), lambda a, b, c: (a @ b) / (a @ c), POSITIVE, (3, 8, 4), POSITIVE.mT),
}

FILTER, WIDE = (16, 3, 3, 8), (16,)

IMAGES = {
    "conv2d": (
        ops.conv2d((2, 1), (0, 2), 2),
        nhwc(lambda x, w: F.conv2d(x, w, None, (2, 1), (0, 2), 2)),
        IMAGE,
        FILTER,
    ),
    "conv2d_add": (
        ops.conv2d_bias_add_hardswish(1, 1),
        nhwc(lambda x, w, b, r: F.hardswish(F.conv2d(x, w, b, 1, 1) + r)),
        *(IMAGE, FILTER, WIDE, (2, 6, 7, 16)),
    ),
    "few_channels": (
        ops.conv2d_bias_relu_few_channels(2, 1),
        nhwc(lambda x, w, b: F.conv2d(x, w[:, :5], b, 2, 1).relu()),
        *((2, 6, 7, 5), FILTER, WIDE),
    ),
    "depthwise": (
        ops.conv2d_depthwise_bias(1, 1, group=8),
        nhwc(lambda *x: F.conv2d(*x, padding=1, groups=8)),
        *(IMAGE, (8, 3, 3, 1), ROW),
    ),
    "transposed": (
        ops.transposed_conv2d_bias_relu(2, 1),
        nhwc(lambda *x: F.conv_transpose2d(*x, 2, 1).relu()),
        *(IMAGE, (8, 3, 3, 16), WIDE),
    ),
    "conv3d": (
        ops.conv3d_bias((1, 2, 2), 1),
        nhwc(lambda *x: F.conv3d(*x, (1, 2, 2), 1)),
        VIDEO,
        (16, 3, 3, 3, 8),
        WIDE,
    ),
    "depthwise3d": (
        ops.depthwise_conv3d(1, 1, group=8, bias=True),
        nhwc(lambda *x: F.conv3d(*x, padding=1, groups=8)),
        *(VIDEO, (8, 3, 3, 3, 1), ROW),
    ),
    "max_pool2d": (ops.max_pool2d(3, 2, 1), nhwc(lambda x: F.max_pool2d(x, 3, 2, 1)), IMAGE),
    "avg_pool2d": (ops.avg_pool2d(3, 2, 1), nhwc(lambda x: F.avg_pool2d(x, 3, 2, 1)), IMAGE),
    "bilinear": (
        ops.upsampling2d(2.5, "bilinear"),
        nhwc(lambda x: F.interpolate(x, None, 2.5, "bilinear")),
        IMAGE,
    ),
    "nearest_add": (
        ops.upsampling2d_add(2, "nearest"),
        nhwc(lambda x, r: F.interpolate(x, None, 2.0) + r),
        *(IMAGE, (2, 12, 14, 8)),
    ),
}


def norm(x, *affine):
    return F.layer_norm(x, x.shape[-1:], *affine)


NORMS = {
    "layernorm": (lambda *x: ops.layernorm()(*x, eps=0.1), lambda *x: norm(*x, 0.1), X, ROW, ROW),
    "layernorm_2d": (ops.layernorm([4, 8]), lambda x: F.layer_norm(x, (4, 8)), X),
    "batch_layernorm": (
        ops.batch_layernorm_sigmoid_mul(),
        lambda x, g, b: x * (norm(x) * g[:, None] + b[:, None]).sigmoid(),
        *(X, (3, 8), (3, 8)),
    ),
    "group_layernorm": (
        lambda x, y, g, b: ops.group_layernorm_sigmoid_mul()([x, y], [g, None], [b, None]),
        lambda x, y, g, b: [x * norm(x, g, b).sigmoid(), y * norm(y).sigmoid()],
        *(X, (3, 4, 5), ROW, ROW),
    ),
    "group_norm": (
        ops.group_norm_swish(2, 8),
        nhwc(lambda x, *w: F.silu(F.group_norm(x, 2, *w))),
        IMAGE,
        ROW,
        ROW,
    ),
    "softmax": (lambda x: ops.softmax()(x, 1), lambda x: x.softmax(1), X),
    "sum": (ops.reduce_sum([0, 2], True), lambda x: x.sum((0, 2), True), X),
    "mean": (ops.reduce_mean(1, dtype="float32"), lambda x: x.float().mean(1), X),
    "max": (ops.reduce_max(-1), lambda x: x.amax(-1), X),
    "min": (ops.reduce_min(0), lambda x: x.amin(0), X),
    "var": (ops.var(1, unbiased=False), lambda x: x.var(1, correction=0), X),
    "vector_norm": (ops.vector_norm(dim=2, keepdim=True), lambda x: x.norm(dim=2, keepdim=True), X),
    "argmax": (ops.argmax(2), lambda x: x.argmax(2), X),
}

OFFSETS, LENGTHS = torch.tensor([0, 3, 3, 8], dtype=torch.int32), [3, 0, 5]
HEADS = (3, 2, 6, 16)
sdpa = F.scaled_dot_product_attention


def packed_attention(x, offsets):
    parts = [each.permute(1, 2, 0, 3) for each in x.split(LENGTHS) if len(each)]
    return torch.cat([sdpa(*part, is_causal=True).transpose(0, 1) for part in parts])


def attention_within(q, k, v, keys, queries):
    y = sdpa(q, k, v, (torch.arange(6) < keys)[:, None, None]).transpose(1, 2)
    return y * (torch.arange(6) < queries)[..., None, None]


def back_to_back(q, k, v, bias, length, keep):
    q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
    return (keep(F.silu(q @ k.mT * 0.25 + bias) * 2 / length) @ v).transpose(-3, -2)


B2B = {"epilogue_math_name": "SiLu", "alpha0": 0.25, "alpha1": 2, "alpha1_divide_by_seq_len": True}

ATTENTION = {
    "flash": (ops.flash_attention(3, 0, 6, True), packed_attention, (8, 3, 2, 16), OFFSETS),
    "mem_eff": (
        ops.mem_eff_attention(True),
        lambda *x: sdpa(*x, is_causal=True).transpose(1, 2),
        *[HEADS] * 3,
    ),
    "mem_eff_lengths": (
        ops.mem_eff_attention(False, 0, True, True),
        attention_within,
        *(HEADS, HEADS, HEADS, torch.tensor([[6], [1], [4]]).int(), torch.tensor([[2], [6], [0]]).int()),
    ),
    "bmm_softmax_bmm": (ops.bmm_softmax_bmm(0.3), lambda *x: sdpa(*x, scale=0.3), X, X, X),
    "bmm_softmax_bmm_permute": (
        ops.bmm_softmax_bmm_permute((3,), 0.3, True),
        lambda *x: sdpa(*x, scale=0.3, is_causal=True)[None].transpose(1, 2),
        *(X, X, X),
    ),
    "classic_b2b": (
        ops.classic_b2b_bmm(CausalType.LOWER_LEFT_EMPTY, **B2B),
        lambda q, k, v, bias: (F.silu(q @ k.mT * 0.25 + bias) / 2).triu() @ v,
        *(X, X, X, (3, 4, 4)),
    ),
    "fmha_b2b": (
        ops.fmha_style_b2b_bmm(CausalType.UPPER_RIGHT_EMPTY, **B2B),
        lambda *x: back_to_back(*x, 2, torch.tril),
        *(HEADS, HEADS, HEADS, (1, 6, 2, 2)),
    ),
}


def jagged(x, *offsets, longest=(6,)):
    batch, rows = IntVar([1, 8]), IntVar([0, 12])
    for source in x if isinstance(x, list) else [x]:
        source.shape()[0] = rows
    return ops.make_jagged(batch, [JaggedDim(0, each) for each in longest])(x, offsets)


def padded(x, value=0.0, lengths=LENGTHS, longest=6):
    return torch.stack(
        [F.pad(y, [0, 0] * (y.dim() - 1) + [0, longest - len(y)], value=value) for y in x.split(lengths)]
    )


def packed(x):
    return torch.cat([each[:length] for each, length in zip(x, LENGTHS, strict=True)])


JAGGED = {
    "to_padded": (
        lambda *x: ops.jagged_to_padded_dense(-1)(ops.tanh(jagged(*x))),
        lambda x, _: padded(x.tanh(), -1),
        *((8, 4), OFFSETS),
    ),
    "two_levels": (
        lambda *x: ops.jagged_to_padded_dense()(jagged(*x, longest=(2, 6))),
        lambda x, *_: padded(padded(x), 0, [1, 2], 2),
        *((8, 4), torch.tensor([0, 1, 3]).int(), OFFSETS),
    ),
    "from_padded": (
        lambda x, offsets: ops.padded_dense_to_jagged(IntVar([8, 8]))(x, [offsets]),
        lambda x, _: packed(x),
        *((3, 6, 4), OFFSETS),
    ),
    "with_dense": (
        lambda x, offsets, a, b: jagged(x, offsets) * a + b,
        lambda x, _, a, b: packed(padded(x) * a + b),
        *((8, 4), OFFSETS, (3, 1, 4), (6, 1)),
    ),
    "offsets": (ops.jagged_lengths_to_offsets(), lambda _: OFFSETS, OFFSETS.diff()),
    "presences": (
        lambda x: ops.jagged_lengths_to_presences()(x, 6),
        lambda x: torch.arange(6) < x[:, None],
        OFFSETS.diff(),
    ),
    "vector_product": (
        lambda v, *x: ops.batched_dense_vec_jagged_2d_mul()(v, jagged(*x)),
        lambda v, x, _: torch.einsum("bhn,bnhd->bhd", v, padded(x)),
        *((3, 2, 6), (8, 2, 4), OFFSETS),
    ),
    "grouped_b2b": (
        lambda q, k, v, offsets, bias: ops.grouped_fmha_style_b2b_bmm(CausalType.NO_CAUSAL, **B2B)(
            *jagged([q, k, v], offsets), bias
        ),
        lambda q, k, v, _, bias: packed(back_to_back(*map(padded, (q, k, v)), bias, 6, lambda x: x)),
        *((8, 2, 16), (8, 2, 16), (8, 2, 16), OFFSETS, (3, 1, 6, 6)),
    ),
}

CORNERS = indices(20, 2, 30, 2, 2)
BOXES = torch.cat([CORNERS, CORNERS + 2 + indices(20, 2, 30, 2, 2)], -1).half()  # images, boxes, classes
SCORES = (torch.randperm(120, generator=RANDOM) / 128).view(2, 30, 2).half()
ROIS = torch.tensor([[1, 0, 2, 9, 11], [0, 3, 1, 6, 4.5], [-1, 0, 0, 4, 4]]).half()
LARGE_ROIS = torch.tensor(
    [[0, 9, 20, 90, 99], [0, 0, 0, 130, 140], [0, 9, 9, 300, 260], [0, 5, 0, 600, 500]]
).half()


def kept_pixel_boxes(boxes, scores):
    return torchvision.ops.nms(boxes.float() + torch.tensor([0, 0, 1, 1]), scores.float(), 0.31)


def filled(x, rows):
    return torch.cat([x, x.new_zeros(rows, *x.shape[1:])])[:rows]


def proposals(boxes, scores):
    scores = scores.masked_fill((boxes[..., 2:] - boxes[..., :2]).amin(-1) < 4, -torch.inf)
    best = [(each[order], values) for each, values, order in zip(boxes, *scores.topk(15), strict=True)]
    return torch.stack([filled(each[kept_pixel_boxes(each, values)], 18) for each, values in best])


def detections(boxes, scores):
    images = []
    for each, values in zip(boxes.flatten(1, 2), scores.flatten(1), strict=True):
        classes = torch.arange(60) % 2
        kept = torchvision.ops.batched_nms(each.float(), values.float(), classes, 0.31)
        kept = kept[values[kept] > 0][:50]
        images.append([torch.tensor([len(kept)]), *(filled(x[kept], 50) for x in (each, values, classes))])
    return [torch.stack(each) for each in zip(*images, strict=True)]


def aligned(x, rois, scale):
    return (
        torchvision.ops.roi_align(x.movedim(-1, 1).double(), rois.double(), 2, scale, 2, True)
        .movedim(1, -1)
        .to(x)
    )


DETECTION = {
    "nms": (ops.nms(15, 18, 0.31, 4), proposals, BOXES[:, :, 0], SCORES[:, :, 0]),
    "efficient_nms": (ops.efficient_nms(60, 50, 0.31), detections, BOXES, SCORES),
    "batched_nms": (
        ops.batched_nms(0.31, 9),
        lambda x: torch.zeros(30).long().index_fill(0, kept_pixel_boxes(x, -torch.arange(30))[:9], 1),
        BOXES[0, :, 0],
    ),
    "roi_align": (
        ops.roi_align(3, 2, 2, 0.5, False, True),
        lambda x, r: filled(aligned(x, r[:2], 0.5), 3),
        IMAGE,
        ROIS,
    ),
    "multi_level": (
        ops.multi_level_roi_align(4, 2, 2, 1.0, False, True, (512, 512)),
        lambda *x: torch.cat([aligned(x[i], x[4][i : i + 1].clamp(0, 512), 1 / (16 << i)) for i in range(4)]),
        *((1, 32 >> i, 32 >> i, 8) for i in range(4)),
        LARGE_ROIS,
    ),
}

FAMILIES = {
    "elementwise": ELEMENTWISE,
    "views": VIEWS,
    "products": PRODUCTS,
    "images": IMAGES,
    "norms": NORMS,
    "attention": ATTENTION,
    "jagged": JAGGED,
    "detection": DETECTION,
}
