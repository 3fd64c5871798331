"""Every kernel family against PyTorch, on awkward shapes and views, under each kind of candidate."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from accuracy import relative_error
from backends import AMPERE, CDNA, GPUS, HOPPER
from harness import Case, randn
from kernel_cases import attention, convolution, linear

pytestmark = pytest.mark.emulates("gfx942", "gfx90a")
HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(params=HOPPER)
def hopper(request):
    return request.param


@pytest.fixture(params=AMPERE)
def ampere(request):
    return request.param


@pytest.fixture(params=CDNA)
def cdna(request):
    return request.param


@pytest.fixture(params=HOPPER + AMPERE + CDNA)
def either(request):
    return request.param


@pytest.mark.parametrize(
    ("candidate", "shape"),
    [
        ("64x32_paired", (77, 72, 200)),
        ("64x64_split4", (77, 136, 840)),
        ("128x96_split8", (130, 104, 1100)),
        ("128x256", (200, 264, 130)),
        ("256x64", (300, 72, 70)),
        ("128x32_multicast2x1", (1100, 264, 200)),
        ("64x64_pingpong", (8600, 136, 72)),
        ("128x64_pingpong_multicast2x1", (17000, 72, 200)),
    ],
)
def test_each_kind_of_matmul(hopper, candidate, shape):
    linear(*shape).check(hopper, candidate)


@pytest.mark.parametrize("rows", [8000, 16384, 65536])
def test_without_a_gpu_the_table_chooses(rows):
    lines = (Path(__file__).parents[3] / "src/tune/tables/sm_90.txt").read_text().splitlines()
    table = dict(line.split("; ") for line in lines[1:])
    case = Case(F.linear, [randn(rows, 384)], [randn(1152, 384), randn(1152)])
    (kernel,) = case.compile({"target": "sm_90"}, shortlist=0).kernels
    assert kernel.name == "ingot_matmul_" + table[f"matmul 16-bit 1x{max(rows, 8192)}x1152x384"]


@pytest.mark.parametrize(("candidate", "depth"), [("128x256_split2", 640), ("128x160_split4", 1288)])
def test_partial_sums_that_land_in_the_ring(hopper, candidate, depth):
    (kernel,) = linear(130, 264, depth).check(hopper, candidate).kernels
    assert kernel.config["ring_reuse"] == "RingReuse::PartialSums"


@pytest.mark.parametrize(
    "candidate",
    ["128x256_warps8_depth64", "128x128_warps4_depth128", "256x64_warps4_depth64", "32x32_warps4_depth128"],
)
def test_each_kind_of_mma_matmul(ampere, candidate):
    linear(270, 264, 330).check(ampere, candidate)


@pytest.mark.parametrize(
    "candidate",
    ["256x256_warps8_depth64", "128x128_warps4_depth128", "256x64_warps4_depth64", "32x32_warps4_depth128"],
)
def test_each_kind_of_mfma_matmul(cdna, candidate):
    linear(270, 264, 330).check(cdna, candidate)


@pytest.mark.parametrize(
    ("channels", "filters", "candidate"),
    [(56, 24, "128x32_warps4_depth128"), (8, 10, "64x16_warps4_depth128"), (64, 40, "64x64_split4")],
)
def test_each_kind_of_grouped_convolution(hopper, channels, filters, candidate):
    convolution(2, 2 * channels, 9, 8, 2 * filters, 3, padding=1, groups=2).check(hopper, candidate)


@pytest.mark.parametrize(
    "make",
    [
        lambda: linear(200, 328, 1096),
        lambda: linear(9000, 776, 328, dtype=torch.bfloat16),
        lambda: Case(lambda x, w: F.linear(x, w), [randn(9000, 264)], [randn(520, 264)]),
        lambda: Case(lambda a, b: a @ b, [randn(9, 300, 520), randn(9, 520, 264)]),
        lambda: convolution(1, 136, 15, 13, 136, 3, padding=1),
        lambda: convolution(25, 72, 57, 55, 200, 3, padding=1, stride=2),
        lambda: convolution(3, 192, 15, 13, 120, 3, padding=1, groups=3),
        lambda: convolution(3, 120, 15, 13, 80, 3, padding=1, groups=5),
        lambda: linear(300, 328, 203, dtype=torch.float32),
        lambda: attention(2, 3, 150, 170, 40, dtype=torch.float32),
        lambda: attention(3, 5, 300, 450, 64),
        lambda: attention(2, 3, 333, 333, 128, is_causal=True, dtype=torch.bfloat16),
        lambda: attention(
            2, 3, 200, 270, 32, mask=torch.arange(270) < torch.tensor([70, 270]).view(2, 1, 1, 1)
        ),
    ],
    ids=[
        "few rows",
        "many rows",
        "no epilogue",
        "batched",
        "image",
        "images",
        "groups",
        "narrow groups",
        "fp32",
        "fp32 attention",
        "attention",
        "causal",
        "padded",
    ],
)
@pytest.mark.parametrize("gpu", GPUS)
def test_every_candidate(make, gpu):
    assert make().check_every_candidate(gpu) > 3


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 7), (5, 3, 7), (33, 50, 129), (130, 1001, 64)])
def test_matmul_of_unaligned_sizes(either, shape):
    case = linear(*shape, dtype=torch.bfloat16 if shape[0] == 33 else torch.float16)
    case.check(either, uses="pointwise" if shape[2] == 1 else "matmul_")


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: a @ b, [(2, 3, 50, 72), (2, 3, 72, 88)]),
        (lambda a, b: a @ b.transpose(-1, -2) * 0.5, [(2, 3, 50, 40), (1, 3, 21, 40)]),
        (lambda a, b: (a.transpose(1, 2) @ b).transpose(0, 1).flatten(1), [(3, 24, 50), (3, 24, 16)]),
        (lambda a, b, row: (a[:, 8:] @ b[:, ::2]) * row, [(40, 72), (64, 48), (40, 1)]),
    ],
    ids=["transposed", "broadcast", "permuted result", "slices"],
)
def test_matmul_through_views(either, function, shapes):
    Case(function, [randn(*shape) for shape in shapes]).check(either, uses="matmul_")


@pytest.mark.parametrize(("shape", "dtype"), [((70, 45, 100), torch.float64), ((2, 3, 70000), torch.float32)])
def test_plain_matmul(either, shape, dtype):
    linear(*shape, dtype=dtype).check(either, uses="plain_matmul")


def test_integer_matmul_is_exact(either):
    a, b = torch.randint(-(2**20), 2**20, (2, 19, 33)), torch.randint(-(2**20), 2**20, (2, 33, 21))
    Case(lambda a, b: a @ b + 1, [a, b]).check(either, uses="plain_matmul")


def test_matmul_chooses_by_size_range(either):
    rows = Dim("rows", min=0, max=600)
    case = linear(9, 72, 520, dynamic=[{0: rows}, {0: rows}])
    case.check(either, more=[[randn(m, 520), randn(m, 72)] for m in (0, 1, 128, 129, 600)])


@pytest.mark.parametrize(
    ("shape", "window", "uses"),
    [
        ((2, 64, 9, 11, 40, 3), {"padding": 1}, "convolution_"),
        (
            (1, 72, 13, 10, 24, (3, 2)),
            {"stride": (2, 1), "padding": (2, 0), "dilation": (2, 3)},
            "convolution_",
        ),
        ((3, 64, 7, 7, 64, 1), {"stride": 2}, "convolution_"),
        ((2, 35, 6, 5, 13, 3), {"padding": 1}, "convolution_"),
        ((2, 24, 8, 9, 16, 3), {}, "convolution_"),
        ((2, 3, 31, 29, 32, 7), {"stride": 2, "padding": 3}, "convolution_"),
        ((2, 3, 33, 32, 48, 8), {"stride": 8}, "matmul_"),
        ((2, 40, 5, 5, 24, 1), {}, "matmul_"),
        ((1, 32, 30, 30, 16, 2), {"stride": 9}, "plain_convolution"),
        ((2, 24, 7, 6, 32, 3), {"groups": 2, "padding": 1}, "plain_convolution"),
        ((2, 72, 7, 6, 30, 3), {"groups": 3, "padding": 1}, "convolution_32x32_warps"),
        ((2, 128, 9, 6, 80, 3), {"groups": 2, "padding": 1, "stride": 2}, "convolution_"),
        ((2, 12, 7, 6, 12, 3), {"groups": 3, "padding": 1}, "small_groups"),
        ((2, 16, 7, 6, 16, 3), {"groups": 16, "padding": 1}, "depthwise"),
        ((2, 6, 7, 6, 9, 3), {"groups": 3}, "small_groups"),
        ((1, 4, 2, 60, 4, 2), {"groups": 4, "dilation": (1, 49)}, "direct_convolution"),
    ],
    ids=str,
)
def test_convolution(either, shape, window, uses):
    convolution(*shape, **window).check(either, uses=uses)


@pytest.mark.parametrize("channels", [4, 16, 64])
def test_an_infinity_stays_in_its_group(either, channels):
    case = convolution(1, 2 * channels, 5, 5, 2 * channels, 3, groups=2)
    model, image = case.compile(either), case.inputs[0].clone()
    expected = model(image)
    image[:, channels:] = math.inf
    assert torch.equal(model(image)[:, :channels], expected[:, :channels])


def test_an_inner_size_may_be_zero(either):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v), q @ k.mT @ v

    keys = {2: Dim("keys", min=0, max=40)}
    case = Case(
        function, [randn(1, 2, 9, 16), randn(1, 2, 5, 16), randn(1, 2, 5, 16)], dynamic=[{}, keys, keys]
    )
    model = case.check(either)
    assert not any("plain" in kernel.name for kernel in model.kernels)
    empty = randn(1, 2, 0, 16).half()
    assert all(result.eq(0).all() for result in model(case.inputs[0], empty, empty))


def test_fp32_is_ieee_by_default(backend):
    case = Case(F.linear, [randn(512, 512)], [randn(512, 512), randn(512)], dtype=torch.float32)
    assert relative_error(case.compile(backend)(*case.inputs), case.references(case.inputs)[1]) < 1e-6


def test_convolution_split_along_taps(hopper):
    convolution(1, 136, 7, 7, 64, 3, padding=1).check(hopper, "64x32_split4")


@pytest.mark.parametrize(("dtype", "uses"), [(torch.float32, "convolution_"), (torch.float64, "plain_")])
def test_convolution_in_wide_types(either, dtype, uses):
    convolution(2, 5, 9, 8, 12, 3, dtype, stride=2, padding=1).check(either, uses=uses)


def test_convolution_of_dynamic_images(either):
    case = Case(
        lambda x, w, v: F.conv2d(F.conv2d(x, w, stride=2, padding=3).relu(), v, padding=1),
        [randn(2, 3, 16, 16)],
        [randn(32, 3, 7, 7) / 12, randn(8, 32, 3, 3) / 17],
        dynamic=[{0: Dim("n", max=2), 2: Dim("h", min=8, max=20), 3: Dim("w", min=8, max=20)}],
    )
    case.check(either, more=[[randn(1, 3, 9, 20)], [randn(2, 3, 19, 8)]])


@pytest.mark.parametrize(
    ("candidate", "shape", "options"),
    [
        ("64x64_resident4", (1, 2, 70, 300, 64), {}),
        ("128x64_resident2", (1, 1, 330, 330, 64), {"is_causal": True}),
        ("192x80_resident1", (1, 2, 197, 197, 32), {"dtype": torch.bfloat16}),
        ("64x128_resident2", (2, 1, 5, 1, 40, 24), {}),
        ("128x64_resident1", (1, 1, 100, 130, 160), {"scale": -0.1}),
        ("64x64_resident1", (1, 1, 90, 70, 20, 256), {"is_causal": True}),
    ],
    ids=str,
)
def test_attention(hopper, candidate, shape, options):
    attention(*shape, **options).check(hopper, candidate)


@pytest.mark.parametrize(
    ("candidate", "shape", "options"),
    [
        ("128x64", (1, 2, 150, 150, 64), {"is_causal": True}),
        ("64x32", (2, 1, 70, 100, 40, 24), {"dtype": torch.bfloat16}),
        ("32x16", (1, 1, 5, 37, 256), {"scale": -0.1}),
    ],
    ids=str,
)
def test_mma_attention(ampere, candidate, shape, options):
    attention(*shape, **options).check(ampere, candidate)


@pytest.mark.parametrize(
    ("candidate", "shape", "options"),
    [
        ("128x64", (1, 2, 150, 150, 64), {"is_causal": True}),
        ("64x32", (2, 1, 70, 100, 40, 24), {"dtype": torch.bfloat16}),
        ("32x16", (1, 1, 5, 37, 80), {"scale": -0.1}),
        ("64x16", (1, 1, 20, 37, 512), {}),
        ("64x16", (1, 1, 20, 37, 256), {"dtype": torch.float32}),
    ],
    ids=str,
)
def test_mfma_attention(cdna, candidate, shape, options):
    attention(*shape, **options).check(cdna, candidate)


def test_only_gfx90a_takes_subnormal_halves_as_zero(cdna):
    case = Case(F.linear, [torch.full((16, 32), 2.0**-20)], [torch.full((16, 32), 2.0**10)])
    assert case.compile(cdna)(*case.inputs).eq(0 if cdna["target"] == "gfx90a" else 2.0**-5).all()


def test_attention_with_odd_heads(either):
    attention(2, 2, 35, 67, 13).check(either, uses="attention_")


@pytest.mark.parametrize(
    ("precision", "least", "most"), [(None, 0, 1e-6), ("tf32x3", 0, 2e-6), ("tf32", 1e-4, 1e-3)]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: Case(F.linear, [randn(67, 515)], [randn(45, 515)], dtype=torch.float32),
        lambda: convolution(2, 21, 9, 8, 12, 3, torch.float32, stride=2, padding=1),
        lambda: attention(1, 2, 35, 67, 20, dtype=torch.float32, is_causal=True),
    ],
    ids=["matmul", "convolution", "attention"],
)
def test_fp32_uses_tensor_cores_only_when_asked(either, make, precision, least, most):
    case = make()
    model = case.compile(either, precision=precision, choose=lambda names: 0)
    if either["target"].startswith("gfx"):  # its matrix cores are exact
        least, most = 0, 1e-6
    else:
        used = {kernel.config.get("arithmetic") for kernel in model.kernels}
        assert ("Arithmetic::Ieee" in used) == (precision is None)
    assert least <= relative_error(model(*case.inputs), case.references(case.inputs)[1]) < most


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("kind", ["padding", "bias", "empty rows", "lowest"])
def test_attention_masks(either, kind, dtype):
    visible = torch.arange(150) < torch.tensor([33, 150]).view(2, 1, 1, 1)
    masks = {
        "padding": visible,
        "bias": randn(1, 2, 70, 150),
        "empty rows": visible & (torch.arange(70) % 5 != 0).view(70, 1),
        "lowest": torch.where(torch.arange(150) < 128, torch.finfo(dtype).min, 0.0).view(1, 150),
    }
    attention(2, 2, 70, 150, 32, mask=masks[kind], dtype=dtype).check(either, uses="attention")


def test_a_bias_with_its_heads_innermost_is_laid_out_by_keys(hopper):
    def function(x, bias):
        return F.scaled_dot_product_attention(x, x, x, bias.permute(2, 0, 1))

    stages = {}
    model = Case(function, [randn(2, 3, 37, 32)], [randn(37, 37, 3)]).check(hopper, dump=stages.__setitem__)
    assert len(model.kernels) == 1 and "prepare copy" in stages["tune.steps"]
    assert model.memory.weights == -(-2 * 3 * 37 * 40 // 256) * 256  # rows of keys, padded to 16 bytes


def test_attention_on_stacked_and_grouped_heads(either):
    def function(x):
        q, k, v = (part.unflatten(2, (-1, 16)).transpose(1, 2) for part in x.split([64, 32, 32], 2))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2)

    assert len(Case(function, [randn(2, 37, 128)]).check(either).kernels) == 1


@pytest.mark.parametrize(("dtype", "sizes"), [(torch.float32, (260, 300)), (torch.float16, (520, 13))])
def test_plain_attention(either, dtype, sizes):
    attention(2, 2, 35, 67, *sizes, dtype=dtype, is_causal=True).check(either, uses="plain_attention")


@pytest.mark.parametrize("shape", [(3, 1), (37, 77), (1100, 384), (5, 1536), (2, 20000)], ids=str)
def test_layer_norm(either, shape):
    weights = [randn(shape[1]), randn(shape[1])]
    Case(lambda x, w, b: F.layer_norm(x, w.shape, w, b), [randn(*shape) + 3], weights).check(either)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: F.rms_norm(x, (40,), eps=1e-6), torch.bfloat16),
        (lambda x: F.silu(F.group_norm(x, 3)), torch.float16),
        (lambda x: x.softmax(-1), torch.float16),
        (lambda x: x.softmax(1), torch.float32),
        (lambda x: x.log_softmax(2), torch.float32),
        (lambda x: x.mean((2, 3)), torch.float16),
        (lambda x: x.sum((0, 2)) * 2, torch.float16),
        (lambda x: x.sum(), torch.float32),
        (lambda x: (x.amax(1), x.amin(-1)), torch.bfloat16),
        (lambda x: (x.round().argmax(-1), x.round().argmin(1)), torch.float16),
        (lambda x: (x.cumsum(-1), (x > 0).cumsum(1)), torch.float32),
        (lambda x: F.max_pool2d(x, 3, 2, 1), torch.float16),
        (lambda x: F.avg_pool2d(x, (2, 3), 2, 1, count_include_pad=False), torch.float32),
        (lambda x: (F.pad(x, (1, 2, 0, 3), value=2), F.pad(x, (0, 0, 1, 1)) * 2), torch.float16),
        (
            lambda x: torch.cat(
                [
                    x.tanh(),
                    x.flip(3)[:, :2],
                    x.sigmoid().transpose(2, 1)[:, :, :7].sum(2, True).transpose(2, 1),
                ],
                1,
            ),
            torch.float16,
        ),
        (lambda x: x.permute(3, 1, 0, 2).reshape(24, -1)[1::3] + torch.arange(140), torch.float32),
    ],
    ids=[
        "rms",
        "group",
        "softmax",
        "softmax across",
        "log softmax",
        "mean",
        "sum across",
        "sum all",
        "extremes",
        "positions",
        "scans",
        "max pool",
        "average pool",
        "pad",
        "concatenation",
        "views",
    ],
)
def test_rows_windows_and_views(either, function, dtype):
    Case(function, [randn(2, 6, 7, 40)], dtype=dtype).check(either)


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((2, 72, 196), (0, 2, 1), torch.float16),
        ((3, 49, 17), (0, 2, 1), torch.bfloat16),
        ((2, 5, 6, 20), (0, 3, 1, 2), torch.float32),
        ((18, 2, 3, 16), (2, 3, 1, 0), torch.int64),
        ((24, 40), (1, 0), torch.uint8),
    ],
)
def test_transposing_copies_are_exact(hopper, shape, order, dtype):
    x = (randn(*shape) * 50).abs().to(dtype)
    model = Case(lambda x: x.permute(order), [x], dtype=dtype).compile(hopper)
    assert [kernel.name for kernel in model.kernels] == ["ingot_copy_transposed"]
    assert torch.equal(model(x), x.permute(order))


def test_a_chain_transposes_any_operand_at_any_size(hopper):
    def function(x, y, bias):
        z = x - y[:, :, 1:].mT * bias
        return torch.cat([z, x], 2), (z > 0) ^ (y[:, :, :-1].mT > 0)

    def inputs(rows):
        return randn(2, rows, 24), randn(2, 24, rows + 1)

    rows = Dim("rows", min=1, max=70)
    case = Case(function, inputs(33), [randn(24)], torch.float32, dynamic=[{1: rows}, {2: rows + 1}])
    case.check(hopper, uses="pointwise_transposed", more=[inputs(1), inputs(70)])


@pytest.mark.parametrize("dtype", HALVES)
def test_quick_functions_round_like_exact_ones(either, dtype):
    x = torch.linspace(-12, 12, 8192).to(dtype)
    functions = [F.gelu, torch.tanh, torch.sigmoid, lambda x: torch.exp(x - 2)]
    case = Case(lambda x: torch.stack([function(x) for function in functions]), [x], dtype=dtype)
    exact = torch.stack([function(x.double()) for function in functions])
    torch.testing.assert_close(
        case.compile(either)(x).double(), exact, rtol=0.6 * torch.finfo(dtype).eps, atol=1e-7
    )


@pytest.mark.parametrize("function", [torch.acos, lambda ratio: (1 - ratio).sqrt(), torch.atanh])
def test_equal_halves_have_a_quotient_of_one(either, function):
    Case(lambda x, y: function(x / y), [torch.arange(1.0, 200), torch.arange(1.0, 200)]).check(either)


def test_integer_arithmetic_is_exact(either):
    def function(a, b):
        small = a.to(torch.uint8) * 77 + b.to(torch.uint8)
        return torch.stack([a // b, a % b, torch.fmod(a, b), a.abs() ** 2, (~a & b) | 1, small.long()])

    Case(function, [torch.randint(-50, 50, (300,)), torch.randint(0, 9, (300,)) * 2 - 9]).check(either)


def test_gather(either):
    def function(ids, rows, table):
        return F.embedding(ids, table) + 1, table[rows, ids[0] % 24]

    inputs = [torch.randint(0, 50, (3, 9)), torch.randint(-50, 50, (4, 1))]
    Case(function, inputs, [randn(50, 24)]).check(either, uses="gather")


@pytest.mark.gpu("sm_80")
def test_indices_past_32_bits():
    x = torch.zeros(2**31 + 64, dtype=torch.uint8, device="cuda")
    x[-1] = 5
    result = Case(lambda x: x + 1, [x]).compile({})(x)
    assert (result[-1].item(), result[:-1].min().item(), result[:-1].max().item()) == (6, 1, 1)


@pytest.mark.parametrize("gpu", GPUS)
def test_kernels_with_64_bit_indices(gpu):
    def function(x, w, filter):
        y = F.layer_norm(F.linear(x, w) + x, (64,))
        z = F.conv2d(F.scaled_dot_product_attention(y, y, y).permute(0, 3, 1, 2), filter, padding=1)
        return z.mean((2, 3))

    weights = [randn(64, 64) / 8, randn(8, 64, 3, 3) / 24]
    case = Case(function, [randn(3, 4, 40, 64)], weights, dynamic=[{0: Dim("batch", min=1, max=110000)}])
    assert any(kernel.config["Index"] == "u64" for kernel in case.check(gpu).kernels)
