"""Where the tuner spends its effort."""

import json

import pytest
import safetensors
import torch
import torch.nn.functional as F
from torch.export import Dim

import ingot
from accuracy import assert_accurate
from backends import HOPPER, LONG_ON_HOPPER
from harness import UNTIMED, Case, WithWeights, randn
from ingot._compile import compile_with
from ingot._tools.contents import launches_of

SEAL_BYTES = 16  # a cache entry starts with its checksum


def names_at(model, **sizes):
    return [launch["name"] for launch in launches_of(model, sizes)]


def layer(x, first, second):
    heads = F.linear(x, first).unflatten(-1, (-1, 80)).transpose(1, 2)
    return F.linear(F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2), second)


@pytest.mark.parametrize(("batch", "length"), [(1, 20), (3, 57), (5, 140)])
def test_a_range_has_the_kernels_of_a_static_model_at_its_example(batch, length):
    parts = layer, [randn(batch, length, 512)], [randn(1280, 512), randn(512, 1280)]
    axes = {0: Dim("batch", min=1, max=8), 1: Dim("length", min=2, max=200)}
    dynamic = Case(*parts, dynamic=[axes]).compile(UNTIMED)
    assert names_at(dynamic, batch=batch, length=length) == names_at(Case(*parts).compile(UNTIMED))


def test_the_example_of_an_exported_program_with_a_derived_size():
    case = Case(F.linear, [randn(2 * 68 + 1, 512)], [randn(2048, 512)])
    shapes = {"inputs": ({0: 2 * Dim("half", min=2, max=500) + 1},)}
    program = torch.export.export(WithWeights(F.linear, case.weights), case.inputs, dynamic_shapes=shapes)
    model = compile_with(program, **UNTIMED)
    (name,) = model.dims
    assert names_at(model, **{name: 68}) == names_at(case.compile(UNTIMED)) != names_at(model, **{name: 69})


@pytest.mark.parametrize("example", [1, 2, 21, 22, 43, 50])
def test_each_size_of_a_range_has_one_kernel(example):
    case = Case(F.linear, [randn(example, 3, 64)], [randn(64, 64)], dynamic=[{0: Dim("n", min=1, max=50)}])
    model = case.compile(UNTIMED)
    assert {len(names_at(model, n=n)) for n in range(1, 51)} == {1}


def tile_at(model, **sizes):
    (name,) = names_at(model, **sizes)
    return name.split("_")[2]


def long_linear(rows, dynamic=None):
    return Case(F.linear, [randn(*rows, 3072)], [randn(768, 3072)], dynamic=dynamic)


def test_a_range_is_cut_where_other_tiles_are_much_better():
    axes = {0: Dim("batch", min=1, max=64), 1: Dim("length", min=2, max=128)}
    model = long_linear((64, 128), [axes]).compile(UNTIMED)
    for batch, length in [(5, 128), (12, 128), (36, 128)]:
        static = long_linear((batch, length)).compile(UNTIMED)
        assert tile_at(model, batch=batch, length=length) == tile_at(static)
    assert {len(names_at(model, batch=b, length=n)) for b in range(1, 65) for n in (2, 63, 64, 65, 128)} == {
        1
    }


@pytest.mark.parametrize("hopper", HOPPER)
def test_both_sides_of_each_further_cut(hopper):
    def block(x, first, second):
        x = x + F.linear(x, first)
        return F.linear(F.layer_norm(x, x.shape[-1:]), second)

    weights = [randn(512, 512) / 23, randn(1536, 512) / 23]
    case = Case(block, [randn(512, 512)], weights, dynamic=[{0: Dim("n", min=257, max=512)}])
    model = case.check(hopper, more=[[randn(n, 512)] for n in (257, 320, 321, 384, 385, 448, 449)])
    assert names_at(model, n=257) != names_at(model, n=512)
    for n in range(257, 513, 32):
        assert launches_of(model, {"n": n})[-1]["operations"] == 2 * n * 512 * 1536


@pytest.mark.parametrize("backend", HOPPER)
def test_ranges_share_kernels_and_launches(backend, tmp_path):
    def block(x, first, second):
        return F.linear(F.linear(x, first).relu(), second)

    weights = [randn(128, 64) / 8, randn(64, 128) / 11]
    case = Case(block, [randn(1100, 64)], weights, dynamic=[{0: Dim("n", min=1, max=1100)}])
    model = case.compile(backend, shortlist=0)
    runs = [tuple(names_at(model, n=n)) for n in range(1, 1101)]
    assert {len(run) for run in runs} == {2}
    model.save(tmp_path / "m.ingot")
    with safetensors.safe_open(tmp_path / "m.ingot", "numpy") as file:
        (plan,) = json.loads(file.metadata()["ingot.plans"])
    # Each layer has a range for about every doubling, but one launch for each kernel.
    kernels = [launch["kernel"] for launch in plan["run"]]
    assert len(kernels) == len(set(kernels)) <= 4
    cuts = {n for n in range(1, 1100) if runs[n - 1] != runs[n]} | {2**i for i in range(11)}
    for n in sorted({*cuts, *(n + 1 for n in cuts), 1100}):
        inputs = [case.inputs[0][:n]]
        assert_accurate(model(*inputs), *case.references(inputs))


@pytest.mark.parametrize("backend", LONG_ON_HOPPER)
def test_a_further_cut_is_tuned_beside_dimensions_that_its_matmul_lacks(backend):
    def function(x, z, w):
        return F.linear(x[:, 0], w), z + 1

    axes = [{0: Dim("n", min=2, max=100), 1: Dim("s", min=2, max=9)}, {0: Dim("t", min=2, max=9)}]
    case = Case(function, [randn(100, 3, 64), randn(5, 8)], [randn(4352, 64) / 8], dynamic=axes)
    assert names_at(untimed := case.compile(UNTIMED), n=64) != names_at(untimed, n=100)
    model = case.compile(backend, shortlist=2)
    inputs = case.inputs[0][:64], case.inputs[1]
    assert_accurate(model(*inputs), *case.references(inputs), operator=True)


def test_an_example_outside_the_range_is_passed_over():
    case = Case(F.linear, [randn(300, 64)], [randn(64, 64)], dynamic=[{0: Dim("n", min=1, max=400)}])
    module = WithWeights(F.linear, case.weights)
    model = ingot.compile(
        module, case.inputs, dynamic_shapes=case.dynamic_shapes, dims={"n": (1, 9)}, device="emulator"
    )
    x = case.inputs[0][:9]
    assert_accurate(model(x), *case.references([x]), operator=True)


@pytest.mark.parametrize("in_the_matmul", [False, True])
@pytest.mark.parametrize("backend", HOPPER)
def test_a_sample_at_which_a_size_would_divide_by_zero(backend, in_the_matmul):
    def function(x, z, w):
        a, b = x.shape[0], z.shape[0]
        torch._check(a >= b)
        z = z[: b // (a // b)]
        return (F.linear(z, w), x + 1) if in_the_matmul else (F.linear(x, w), z + 1)

    axes = [{0: Dim("a", min=2, max=260)}, {0: Dim("b", min=2, max=100)}]
    case = Case(function, [randn(40, 64), randn(10, 64)], [randn(64, 64) / 8], dynamic=axes)
    model = case.compile(backend, shortlist=2)
    assert_accurate(model(*case.inputs), *case.references(case.inputs), operator=True)


@pytest.mark.parametrize("backend", HOPPER)
def test_a_problem_that_repeats_gets_more_candidates(backend, tmp_path, monkeypatch):
    def function(x, once, often):
        x = F.linear(x, once)
        for _ in range(24):
            x = F.linear(x, often)
        return x

    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path))
    case = Case(function, [randn(70, 128)], [randn(64, 128) / 11, torch.eye(64).roll(1, 0)])
    model = case.compile(backend, shortlist=3)
    assert_accurate(model(*case.inputs), *case.references(case.inputs), operator=True)
    records = [path.read_text()[SEAL_BYTES:].splitlines() for path in tmp_path.glob("choices/*")]
    entrants = {problem.split(";")[0]: len(times) for problem, *times in records}
    assert entrants == {"matmul 16-bit 1x128x64x128": 2, "matmul 16-bit 1x128x64x64": 3}
