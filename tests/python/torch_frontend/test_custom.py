"""Custom operators."""

import runpy
from pathlib import Path

import pytest
import torch

import ingot
from accuracy import Function, assert_matches
from backends import AMPERE, CDNA, HOPPER
from harness import CPU, UNTIMED, randn
from ingot._compile import compile_with
from ingot.custom import Kernel, Pointwise


@torch.library.custom_op("tests::pair", mutates_args=())
def pair(x: torch.Tensor, y: torch.Tensor, *, limit: int) -> tuple[torch.Tensor, torch.Tensor]:
    return x + y > limit, x.flip(0)


pair.register_fake(lambda x, y, *, limit: (x + y > limit, torch.empty_like(x)))


@pytest.fixture
def example():
    return runpy.run_path(str(Path(__file__).parents[3] / "examples/custom_operator.py"))


@pytest.fixture
def bind():
    return ingot.custom.operator("tests::pair")


def reversal(x, code="y[block_index()] = x0[y_shape[0] - 1 - block_index()];", **options):
    return Kernel(code, [x], x.shape, x.dtype, x.shape[0], **{"threads": 1, **options})


@pytest.mark.parametrize("backend", HOPPER + AMPERE + CDNA)
def test_the_example_fuses_and_runs_from_its_file(backend, example, tmp_path, monkeypatch):
    module, x = example["Roughness"](), randn(5, 64)
    shapes = ({0: torch.export.Dim("batch", min=1, max=32)},)
    model = assert_matches(
        module, (x,), torch.float16, backend, dynamic_shapes=shapes, more_inputs=[(x[:1],)]
    )
    assert [kernel.summary.split(",")[0] for kernel in model.kernels] == [
        "matmul + add + custom",
        "example::variation",
    ]
    model.save(tmp_path / "m.ingot")
    monkeypatch.setattr(ingot.custom, "_rules", {})
    assert ingot.load(tmp_path / "m.ingot", backend["device"])(x.half()).equal(model(x.half()))


@pytest.mark.parametrize("backend", HOPPER)
def test_several_results_views_and_a_conversion(backend, bind):
    bind(lambda x, y, limit: (Pointwise(f"x0 + x1 > {limit} // a comment", [x, y], "bool"), reversal(x)))

    def function(x, y):
        above, flipped = pair(x[::2] * 2, y, limit=1)
        return above, torch.stack([flipped, flipped], 1)

    inputs = torch.arange(-5.0, 5.0), torch.tensor([[0], [3]])
    model = ingot.compile(Function(function), inputs, precision="fp16", **backend)
    torch.testing.assert_close(model(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (lambda x: (Pointwise("x0 > 0", [x], "bool"), reversal(x)), CPU, "device='emulator'"),
        (
            lambda x: (Pointwise("undefined(x0)", [x], "bool"), reversal(x)),
            UNTIMED,
            '"undefined" is undefined',
        ),
        (lambda x: (Pointwise("x0", [x]), reversal(x)), UNTIMED, "PyTorch gives torch.bool"),
        (lambda x: (Pointwise("x0", [x], "bool"), reversal(x, threads=2000)), UNTIMED, "1 to 1024 threads"),
        (lambda x: Pointwise("x0", [x], "bool"), UNTIMED, "2 results"),
        (lambda x: x, UNTIMED, "not a Pointwise or a Kernel"),
        (lambda x: x.missing, UNTIMED, "the rule of tests::pair failed: AttributeError"),
    ],
)
def test_mistakes(rule, options, message, bind):
    bind(lambda x, y, limit: rule(x))
    with pytest.raises(ingot.CompileError, match=message):
        compile_with(Function(lambda x: pair(x, x, limit=0)), (randn(4),), **options)
