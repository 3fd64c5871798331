"""Products of floats: by multiply-add, and on Hopper's wgmma under tf32 and tf32x3."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import ingot
from accuracy import relative_error
from backends import AMPERE, GPUS, HOPPER
from harness import Case, randn


def case(function, inputs, weights, **options):
    scaled = [weight / math.sqrt(weight[0].numel()) for weight in weights]
    return Case(function, inputs, scaled, dtype=torch.float32, **options)


def gated(x, up, gate):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def convolution(x, weight, **options):
    return F.conv2d(x, weight, **options).relu()


CASES = {
    "residual": lambda: case(
        lambda x, r, w, b: F.linear(x, w, b) + r,
        [randn(150, 200), randn(150, 72)],
        [randn(72, 200), randn(72)],
    ),
    "short": lambda: case(F.linear, [randn(70, 12)], [randn(45, 12)]),
    "gated": lambda: case(gated, [randn(70, 100)], [randn(64, 100), randn(64, 100)]),
    "batched": lambda: case(torch.matmul, [randn(3, 70, 44), randn(3, 44, 52)], []),
    "normed": lambda: case(
        lambda x, w, v: F.linear(F.layer_norm(F.linear(x, w), [128]), v),
        [randn(70, 64)],
        [randn(128, 64), randn(64, 128)],
    ),
    "convolution": lambda: case(
        lambda x, w: convolution(x, w, stride=2, padding=1), [randn(2, 40, 9, 8)], [randn(24, 40, 3, 3)]
    ),
    "stem": lambda: case(
        lambda x, w: convolution(x, w, stride=2, padding=3), [randn(2, 3, 20, 18)], [randn(32, 3, 7, 7)]
    ),
    "groups": lambda: case(
        lambda x, w: convolution(x, w, groups=2), [randn(2, 128, 6, 7)], [randn(128, 64, 3, 3)]
    ),
    "volume": lambda: case(F.conv3d, [randn(1, 40, 4, 5, 6)], [randn(24, 40, 3, 3, 3)]),
}


def error_of(made, model, inputs=None):
    inputs = inputs or made.inputs
    return relative_error(model(*inputs), made.references(inputs)[1])


def compile_on_wgmma(made, backend, choose=lambda names: 0, precision="tf32"):
    model = made.compile(backend, precision=precision, choose=choose)
    assert any(kernel.config.get("Element") == "float" for kernel in model.kernels), model.kernels
    return model


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("name", CASES)
def test_products(name, backend):
    made = CASES[name]()
    assert 1e-4 < error_of(made, compile_on_wgmma(made, backend)) < 1e-3


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("name", CASES)
def test_split_products(name, backend):
    made = CASES[name]()
    assert error_of(made, compile_on_wgmma(made, backend, precision="tf32x3")) < 2e-6


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("candidate", ["128x128", "128x64_split2", "64x32"])
def test_a_long_split_sum_of_one_sign_does_not_drift(candidate, backend):
    made = case(F.linear, [torch.rand(130, 2048) + 1], [torch.rand(128, 2048) + 1])
    model = compile_on_wgmma(made, backend, lambda names: names.index(candidate), "tf32x3")
    assert error_of(made, model) < 2e-6


@pytest.mark.parametrize("backend", HOPPER + AMPERE)
@pytest.mark.parametrize("name", CASES)
def test_ieee_products(name, backend):
    CASES[name]().check(backend)


@pytest.mark.parametrize("backend", HOPPER + AMPERE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_an_ieee_product_stored_in_another_type(dtype, backend):
    made = case(lambda x, w: F.linear(x, w).to(dtype), [randn(40, 16)], [randn(48, 16)])
    torch.testing.assert_close(
        made.compile(backend)(*made.inputs), made.references(made.inputs)[0], rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize("backend", HOPPER)
def test_each_tile_of_the_ieee_kernel(backend):
    assert CASES["residual"]().check_every_candidate(backend) > 10


@pytest.mark.parametrize("backend", HOPPER)
def test_operands_are_rounded_and_not_truncated(backend):
    # Truncating positive operands would make every sum too small, by 7e-4.
    made = case(F.linear, [torch.rand(64, 512) + 1], [torch.rand(64, 512) + 1])
    assert error_of(made, compile_on_wgmma(made, backend)) < 5e-5


@pytest.mark.parametrize("backend", HOPPER)
def test_an_infinity_stays_in_its_row(backend):
    made = case(F.linear, [randn(64, 40)], [torch.rand(32, 40) + 1])
    x = made.inputs[0].clone()
    x[3, 5], x[7, 39] = math.inf, math.nan
    result = compile_on_wgmma(made, backend)(x)
    torch.testing.assert_close(result, made.references((x,))[0], rtol=0, atol=1e-2, equal_nan=True)


@pytest.mark.parametrize("backend", HOPPER)
def test_dynamic_rows_survive_saving(backend, tmp_path):
    made = case(
        F.linear, [torch.rand(9, 96)], [torch.rand(48, 96)], dynamic=[{0: Dim("rows", min=1, max=300)}]
    )
    compile_on_wgmma(made, backend).save(tmp_path / "linear.ingot")
    model = ingot.load(tmp_path / "linear.ingot", backend["device"])
    assert max(error_of(made, model, (torch.rand(rows, 96),)) for rows in (1, 300)) < 1.5e-4


@pytest.mark.parametrize("gpu", GPUS[:1])
@pytest.mark.parametrize("name", ["residual", "gated", "convolution"])
@pytest.mark.parametrize(("precision", "limit"), [("tf32", 1e-3), ("tf32x3", 2e-6)])
def test_every_candidate(name, precision, limit, gpu):
    made, names = CASES[name](), [None]
    for index, _ in enumerate(names):

        def choose(offered, index=index):
            names[:] = max(names, offered, key=len)
            return min(index, len(offered) - 1)

        assert error_of(made, compile_on_wgmma(made, gpu, choose, precision)) < limit, names[index]
    assert len(names) > 3


@pytest.mark.parametrize(
    ("rows", "target", "precision", "is_said"),
    [
        (2048, "sm_90", None, True),
        (2048, "sm_90", "fp32", False),
        (64, "sm_90", None, False),
        (2048, "cpu", None, False),
    ],
)
def test_a_large_fp32_model_is_told_of_precision(rows, target, precision, is_said, caplog):
    case(F.linear, [randn(rows, 512)], [randn(512, 512)]).compile(
        {"target": target}, precision=precision, shortlist=0
    )
    assert sum("precision='fp16'" in message for message in caplog.messages) == is_said


def test_halves_off_the_tensor_cores_are_not_told_of_precision(caplog):
    depthwise = Case(lambda x, w: F.conv2d(x, w, groups=64), [randn(16, 64, 128, 128)], [randn(64, 1, 7, 7)])
    depthwise.compile({"target": "sm_90"}, shortlist=0)
    assert "precision=" not in caplog.text


def test_a_model_that_mixes_types_is_not_told_of_precision(caplog):
    def mixed(x, w):
        return F.linear(F.linear(x, w).half(), w.half())

    case(mixed, [randn(2048, 512)], [randn(512, 512)]).compile({"target": "sm_90"}, shortlist=0)
    assert "precision=" not in caplog.text
