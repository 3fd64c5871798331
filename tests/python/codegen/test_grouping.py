"""Small steps that do not depend on each other share a launch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ingot
from backends import AMPERE, CDNA, HOPPER, on
from harness import UNTIMED, Case, randn
from ingot._compile import compile_with


def matrix(*shape):
    return randn(*shape) / math.sqrt(math.prod(shape[1:]))


def names(model):
    return [kernel.name.removeprefix("ingot_") for kernel in model.kernels]


def linears(rows, sizes, **options):
    """Layers on slices of one input, which write into one concatenation."""

    def function(x, *weights):
        slices = x.split([k for _, k in sizes], 1)
        return torch.cat([F.linear(own, w).relu() for own, w in zip(slices, weights, strict=True)], 1)

    return Case(function, [randn(rows, sum(k for _, k in sizes))], [matrix(*s) for s in sizes], **options)


def towers(rows, widths, **options):
    def function(x, *weights):
        results = []
        for own, first, second in zip(x.chunk(len(widths), 1), weights[::2], weights[1::2], strict=True):
            hidden = F.linear(own, first)
            results.append(F.linear(F.layer_norm(hidden, hidden.shape[1:]).relu(), second))
        return torch.cat(results, 1)

    weights = [w for width in widths for w in (matrix(width, 16), matrix(8, width))]
    return Case(function, [randn(rows, 16 * len(widths))], weights, **options)


@pytest.mark.parametrize("device", HOPPER + AMPERE + CDNA)
def test_matmuls_of_different_shapes_share_a_launch(device):
    model = linears(70, [(24, 16), (136, 200), (24, 16)]).check(device)
    assert names(model) == ["grouped_matmul"]
    assert model.kernels[0].summary == "group: 3 x matmul + max"
    # Equal parts share their code.
    assert {name.split(".")[0] for name in model.kernels[0].config} == {"kind0", "kind1"}


@pytest.mark.parametrize("gpu", [on("gpu", "sm_90"), on("gpu", "sm_80")])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [77, 3000])
def test_every_candidate_of_a_group_with_long_parameters(gpu, dtype, rows):
    case = linears(rows, [(8 + 24 * i, 16 + 8 * i) for i in range(6)] * 3, dtype=dtype)
    assert "grouped_matmul" in names(case.check(gpu))
    case.check_every_candidate(gpu)


@pytest.mark.parametrize("gpu", [on("gpu", "sm_90"), on("gpu", "sm_80")])
def test_groups_are_timed(gpu):
    case = towers(300, [32, 200, 72, 128])
    model = case.compile(gpu)
    assert len(model.kernels) == 3
    torch.testing.assert_close(
        model(*case.inputs), case.function(*case.inputs, *case.weights), atol=0.02, rtol=0.02
    )


def test_towers_go_abreast_over_a_dynamic_batch(backend):
    case = towers(5, [16, 72], dynamic=[{0: Dim("batch", max=200)}])
    model = case.check(backend, more=[(randn(rows, 32),) for rows in (0, 1, 131)])
    if backend["target"] != "cpu":
        assert names(model) == ["grouped_matmul", "grouped_norm", "grouped_matmul"]


def test_each_range_of_sizes_has_its_own_groups():
    case = linears(5, [(256, 256), (512, 256)], dynamic=[{0: Dim("batch", min=1, max=4096)}])
    assert names(linears(64, [(256, 256), (512, 256)]).compile(UNTIMED)) == ["grouped_matmul"]
    assert len(case.compile(UNTIMED).kernels) == 2


@pytest.mark.parametrize("hopper", HOPPER)
def test_convolutions_share_a_launch(hopper):
    def function(x, narrow, wide):
        branches = F.conv2d(x, narrow).relu(), F.conv2d(x, wide, padding=1).relu()
        return torch.cat(branches, 1).permute(0, 2, 3, 1)

    x = randn(1, 64, 9, 7).to(memory_format=torch.channels_last)
    (name,) = names(Case(function, [x], [matrix(8, 64, 1, 1), matrix(24, 64, 3, 3)]).check(hopper))
    assert name.startswith("grouped_convolution")


def test_light_kernels_mix_whatever_their_blocks(backend):
    def function(ids, x, y, table):
        # The wide norm needs a barrier, and has fewer threads than the launch.
        return table[ids], F.layer_norm(y, y.shape[1:]), x.softmax(1), x.sum(1), x.T.contiguous(), x * 2

    inputs = [torch.randint(50, (700,)), randn(33, 20), randn(3, 1024)]
    model = Case(function, inputs, [randn(50, 8)]).check(backend)
    assert len(model.kernels) == (backend["target"] != "cpu")


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, 8, mode="sum") for rows in (10, 20, 30))

    def forward(self, ids):
        return torch.cat([bag(ids[:, i]) for i, bag in enumerate(self.bags)], 1)


@pytest.mark.parametrize("hopper", HOPPER)
def test_a_group_names_its_layers_and_the_one_at_fault(hopper):
    module, ids = Tables(), torch.randint(10, (6, 3, 4))
    model = compile_with(module, (ids,), **hopper)
    torch.testing.assert_close(model(ids), module(ids))
    assert {frozenset(kernel.layers) for kernel in model.kernels} == {
        frozenset({"bags.0", "bags.1", "bags.2"})
    }
    ids[2, 1, 3] = 20
    with pytest.raises(ingot.InputError, match=r"bags\.1.*out of range"):
        model(ids)


def test_a_better_kernel_is_not_given_up():
    assert all("_split" in name for name in names(linears(64, [(64, 16384), (128, 16384)]).compile(UNTIMED)))


def test_large_branches_stay_in_their_order():
    def function(x):
        return sum((x * i).cumsum(1).amax(0) for i in range(2, 8))

    x = torch.empty(4096, 4096)
    assert Case(function, [x]).compile(UNTIMED).memory.arena < 4.1 * x.numel() * 2


def test_columns_are_gathered_into_a_matmul_without_copies(backend):
    def function(x, z, rows, columns, w):
        return F.linear(torch.cat([x.relu(), z[:, rows, columns]], 1), w)

    inputs = [randn(9, 8), randn(9, 6, 6), *torch.tril_indices(6, 6, -1)]
    model = Case(function, inputs, [matrix(16, 23)]).check(backend)
    assert len(model.kernels) == (0 if backend["target"] == "cpu" else 2)
