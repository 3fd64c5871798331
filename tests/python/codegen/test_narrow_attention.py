"""Long attention in 8 bits."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from accuracy import relative_error
from backends import GPUS, HOPPER, LONG_ON_HOPPER
from harness import UNTIMED, WithWeights, work_of
from ingot._compile import compile_with
from narrow_models import Encoder, assert_rounds_well, by_rows

CPU = {"target": "cpu"}


def compiled(inputs, backend, function=F.scaled_dot_product_attention, longest=4096, **options):
    queries, keys = Dim("queries", max=longest), Dim("keys", min=1, max=longest)
    ranges = {"inputs": ({2: queries}, {2: keys}, {2: keys})}
    module = WithWeights(function, ())
    return compile_with(module, inputs, dynamic_shapes=ranges, precision="fp8", **backend, **options)


def operands(queries, keys, size=128, dtype=torch.float16, heads=2):
    """Keys and values have large means, as real ones do."""
    q, k, v = (torch.randn(1, heads, rows, size) for rows in (queries, keys, keys))
    return tuple(x.to(dtype) for x in (q * 2, k + 5 * torch.randn(size), v + torch.randn(size)))


def simulated(q, k, v):
    q, k, v = (x.float() for x in (q, k, v))
    keys = k - k.mean(2, keepdim=True)
    tiles = [by_rows(x.flatten(2), "int8").view_as(x) for x in keys.split(128, 2)]
    weights = (by_rows(q, "int8") @ torch.cat(tiles, 2).mT / math.sqrt(q.shape[-1])).softmax(-1)
    values = [by_rows(x.flatten(2), "fp8").view_as(x) for x in v.split(128, 2)]
    return by_rows(weights, "fp8") @ torch.cat(values, 2)


def assert_meets_the_rule(got, inputs):
    exact = F.scaled_dot_product_attention(*(x.float() for x in inputs))
    limit = 1.25 * relative_error(simulated(*inputs), exact) + relative_error(exact.to(got.dtype), exact)
    assert relative_error(got, exact) <= limit


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize(("size", "dtype"), [(128, torch.float16), (104, torch.bfloat16)], ids=str)
def test_it_rounds_as_the_cpu_does(backend, size, dtype):
    inputs = operands(200, 700, size, dtype)
    model, reference = compiled(inputs, backend), compiled(inputs, CPU)
    assert work_of(model) == ["round", "narrow"]
    for each in (inputs, operands(70, 128, size, dtype), operands(130, 5, size, dtype)):
        assert_meets_the_rule(model(*each), each)
        assert relative_error(model(*each), reference(*each).double()) < 0.01


@pytest.mark.parametrize("backend", HOPPER)
def test_tiles_of_very_different_sizes(backend):
    q, k, v = inputs = operands(20, 600)
    model = compiled(inputs, backend)
    v[:, :, 128:256], v[:, :, 256:384], v[:, :, 512:] = 0, v[:, :, 256:384] * 1000, 0
    k[:, 1, 130] = 4 * q[:, 1, 0]
    assert_meets_the_rule(model(*inputs), inputs)
    k[0, 0, 599, 3] = q[0, 1, 7, 0] = math.nan
    assert model(*inputs).isnan().any(-1)[0].tolist() == [[True] * 20, [i == 7 for i in range(20)]]


@pytest.mark.parametrize("gpu", GPUS[:1])
@pytest.mark.parametrize("groups", ["192", "128"])
def test_small_weights_of_a_long_sequence_count(gpu, groups):
    q, k, v = operands(300, 40000)
    inputs = (q / 20, k, v)
    model = compiled(
        inputs, gpu, longest=65536, choose=lambda names: names.index(groups) if groups in names else 0
    )
    exact = F.scaled_dot_product_attention(*(x.float() for x in inputs))
    assert relative_error(model(*inputs), exact) < 0.003


@pytest.mark.parametrize("backend", LONG_ON_HOPPER)
def test_it_stores_8_bits_in_a_model(backend):
    module, x = Encoder("pre", heads=1), torch.randn(1, 150, 128).half()
    options = {"precision": "fp8", "calibration": [(x,)]}
    ranges = ({1: Dim("tokens", max=4096)},)
    model = compile_with(module, (x,), dynamic_shapes=ranges, choose=lambda names: 0, **backend, **options)
    assert "narrow" in work_of(model)
    assert_rounds_well(model(x), module, (x,), **options)


def test_what_stays_in_16_bits():
    def causal(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    inputs = operands(8, 9)
    for model in (
        compiled(inputs, CPU, longest=2048),
        compiled(operands(8, 9, 96), CPU),
        compiled(inputs, CPU, causal),
    ):
        assert "is_narrow" not in model.graph_text
    assert "is_narrow" in compiled(inputs, UNTIMED).graph_text
