"""The kernels for 8-bit activations and narrow weights, against `cpu` and the accuracy rule."""

import functools

import pytest
import torch
from torch import nn
from torch.export import Dim

from accuracy import relative_error
from backends import AMPERE, CDNA, HOPPER
from harness import UNTIMED, work_of
from ingot._compile import compile_with
from narrow_models import Encoder, Gated, ResNet, Sandwich, assert_rounds_well


def types(*usual, ampere=True):
    """Each backend with its types. The emulator takes those that are not `usual` only with --full."""

    def marks(each, kind):
        return [pytest.mark.full] * (f"{each.values[0]['target']}-{kind}" not in usual)

    return [
        pytest.param(each.values[0], kind, id=f"{each.id}-{kind}", marks=each.marks or marks(each, kind))
        for backends, kinds in ((HOPPER, ("fp8", "int8")), (AMPERE * ampere, ("int8",)))
        for each in backends
        for kind in kinds
    ]


def check(module, x, backend, options, closeness, more=(), choose=lambda names: 0, **compiling):
    """Flipped roundings keep two evaluations apart, the more so the more layers follow."""
    model = compile_with(module, (x,), choose=choose, **backend, **options, **compiling)
    reference = compile_with(module, (x,), target="cpu", **options, **compiling)
    for each in (x, *more):
        got = model(each)
        assert_rounds_well(got, module, (each,), **options)
        assert relative_error(got, reference(each).double()) < closeness
    return model


def second_launches(backend):
    """The tiled kernels may split k, and add up the parts in another launch."""
    return set() if backend["target"] == "sm_90" else {"add"}


def calibrated(kind, x):
    return {"precision": kind, "calibration": [(torch.randn_like(x),) for _ in range(3)] + [(x,)]}


@pytest.mark.parametrize(("backend", "precision"), types("sm_90-fp8"))
@pytest.mark.parametrize("kind", ["post", "pre", "gated"])
def test_fixed_scales_cost_an_encoder_no_launch(backend, precision, kind):
    x = torch.randn(2, 70, 128).half()
    model = check(Encoder(kind), x, backend, calibrated(precision, x), 0.03)
    assert set(work_of(model)) - second_launches(backend) <= {
        "norm",
        "rms",
        "matmul",
        "attention",
        "projected",
    }


@pytest.mark.parametrize(("backend", "precision"), types())
def test_the_parts_of_a_concatenation_are_stored_narrow(backend, precision):
    x = torch.randn(2, 70, 128).half()
    model = check(Encoder("parallel"), x, backend, calibrated(precision, x), 0.03)
    assert not {"pointwise", "copy"} & set(work_of(model))


@pytest.mark.parametrize(("backend", "precision"), types("sm_90-int8"))
@pytest.mark.parametrize("kind", ["post", "gated"])
def test_scales_by_row(backend, precision, kind):
    x, options = torch.randn(2, 70, 128).bfloat16(), {"precision": precision}
    more = [torch.randn(1, 3, 128).bfloat16(), x * torch.logspace(-3, 3, 70).bfloat16()[:, None]]
    ranges = ({0: Dim("batch", max=2), 1: Dim("tokens", max=70)},)
    check(Encoder(kind, dtype=torch.bfloat16), x, backend, options, 0.03, more, dynamic_shapes=ranges)


@pytest.mark.parametrize(("backend", "precision"), types("sm_90-fp8", "sm_80-int8"))
def test_a_row_is_scaled_and_rounded_in_one_launch(backend, precision):
    module = Sandwich(nn.Sequential(nn.Linear(96, 4128), nn.GELU(), nn.Linear(4128, 768)), 96, 768)
    model = check(module, torch.randn(21, 96).half(), backend, {"precision": precision}, 0.01)
    work = [x for x in work_of(model) if x not in second_launches(backend)]
    assert work == ["rms", "matmul", "round", "matmul", "rms"]


@pytest.mark.parametrize(("backend", "precision"), types("sm_90-int8"))
def test_residuals_of_convolutions_are_narrow(backend, precision):
    x = torch.randn(2, 3, 24, 20).half()
    model = check(ResNet(), x, backend, calibrated(precision, x), 0.05)
    wide = [line for line in model.graph_text.splitlines() if "float16[" in line and "convolution(" in line]
    assert len(wide) == 3, "the first, the last, and the one before it"
    assert model.graph_text.count("convolution(") == 11, "the shortcut has joined the layer that adds it"


@pytest.mark.parametrize(("backend", "precision"), types(ampere=False))
def test_large_batches_of_narrow_convolutions(backend, precision):
    x = torch.randn(2, 3, 48, 44).half()
    ranges, more = ({0: Dim("batch", max=512)},), [torch.randn(125, 3, 48, 44).half()]
    model = check(ResNet(width=256), x, backend, calibrated(precision, x), 0.05, more, dynamic_shapes=ranges)
    names = " ".join(kernel.name for kernel in model.kernels)
    assert names.count("halo") >= 4
    assert "chained" in names


@pytest.mark.parametrize(("backend", "precision"), types("sm_90-int8", ampere=False))
def test_two_layers_back_to_back(backend, precision):
    module = Sandwich(nn.Sequential(nn.Linear(96, 192), nn.ReLU(), nn.Linear(192, 72)), 96, 72)
    x = torch.randn(16400, 96).half()
    model = check(module, x, backend, {"precision": precision, "calibration": [(x,)]}, 0.01)
    assert work_of(model) == ["rms", "chained", "rms"]


@pytest.mark.parametrize(("backend", "precision"), types("sm_90-fp8"))
@pytest.mark.parametrize(("heads", "tokens"), [(4, 40), (2, 300), (8, 40), (2, 20)])
def test_attention_stores_8_bits(backend, precision, heads, tokens):
    """Heads of 16, and few queries, take a launch for that. So the layer after them must be wide."""
    x = torch.randn(1, tokens, 128).half()
    check(Encoder("pre", heads=heads), x, backend, calibrated(precision, x), 0.03)


@pytest.mark.parametrize(("backend", "precision"), types("sm_90-int8", "sm_80-int8"))
@pytest.mark.parametrize("gated", [False, True])
def test_tile_shapes_that_store_8_bits(backend, precision, gated):
    first = Gated(544, 224) if gated else nn.Sequential(nn.Linear(544, 224), nn.ReLU())
    module, x = Sandwich(nn.Sequential(first, nn.Linear(224, 80)), 544, 80), torch.randn(140, 544).half()
    options, offered = calibrated(precision, x), []
    expected = compile_with(module, (x,), target="cpu", **options)(x).double()

    def choose(part, names):
        offered.extend(names)
        return next((i for i, name in enumerate(names) if part in name), 0)

    parts = ["64x32", "128x64", "128x256", "split2"] if backend["target"] == "sm_90" else ["128x128", "32x32"]
    for part in parts:
        model = compile_with(module, (x,), choose=functools.partial(choose, part), **backend, **options)
        assert any(part in name for name in offered)
        assert relative_error(model(x), expected) < 0.01, part


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("kind", ["int8", "fp8", "int4"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [(1, 2208, 300, torch.bfloat16), (7, 576, 2200, torch.float16), (37, 4224, 80, torch.bfloat16)],
    ids=str,
)
def test_narrow_weights_are_unpacked_in_registers(backend, kind, rows, depth, columns, dtype):
    module = Sandwich(
        Gated(depth, columns) if rows == 7 else nn.Linear(depth, columns), depth, columns, dtype
    )
    model = check(module, torch.randn(rows, depth).to(dtype), backend, {"weight_precision": kind}, 0.008)
    assert work_of(model) == ["rms", "streamed", "rms"][rows < 16 :]
    assert model.memory.weights < sum(x.numel() for x in module.parameters()) * (
        0.8 if kind == "int4" else 1.2
    )


@pytest.mark.parametrize("backend", [*HOPPER, *AMPERE, *CDNA])
@pytest.mark.parametrize("kind", ["int8", "fp8", "int4"])
def test_many_rows_widen_the_weights_first(backend, kind):
    module, ranges = Sandwich(Gated(160, 72), 160, 72), ({0: Dim("rows", max=100)},)
    more = [torch.randn(rows, 160).half() for rows in (1, 16, 17, 64, 65)]
    options = {"weight_precision": kind}
    model = check(module, torch.randn(100, 160).half(), backend, options, 0.002, more, dynamic_shapes=ranges)
    assert "dequantize" in " ".join(work_of(model))


@pytest.mark.gpu("sm_80")
def test_calibration_takes_batches_on_the_gpu():
    module, x = Encoder("pre"), torch.randn(2, 70, 128).half()
    options = {"precision": "int8", "target": "sm_80", "shortlist": 0}
    expected = compile_with(module, (x,), calibration=[x], **options)(x)
    model = compile_with(module.cuda(), (x.cuda(),), calibration=[x.cuda()], **options)
    assert torch.equal(model(x), expected)


def test_narrow_kernels_spill_nothing():
    x = torch.randn(8, 200, 256).half()
    for kind in ("fp8", "int8"):
        options = {"precision": kind, "calibration": [x[:1]], "dynamic_shapes": ({0: Dim("batch", max=8)},)}
        model = compile_with(Encoder("gated", 256, 4), (x,), **UNTIMED, **options)
        assert not any(kernel.spilled_bytes for kernel in model.kernels)
