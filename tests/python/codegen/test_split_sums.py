"""Split-k on the kernels that have no clusters: one launch stores partial sums, and a second adds them."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from backends import AMPERE, GPUS
from harness import UNTIMED, Case, randn, weight, work_of
from ingot._runtime.model import plan_of

pytestmark = pytest.mark.emulates("gfx942")


def layer(rows=21, depth=4100, width=37, **options):
    def function(x, w, bias):
        return F.linear(x, w, bias).relu() + x[:, :width]

    return Case(function, [randn(rows, depth)], [weight(width, depth), randn(width)], **options)


def convolution():
    def function(x, w):
        return F.conv2d(x, w, padding=1, groups=2).permute(0, 2, 3, 1)

    return Case(
        function, [randn(1, 1040, 5, 4).to(memory_format=torch.channels_last)], [weight(48, 520, 3, 3)]
    )


CASES = {"fp32": lambda: layer(dtype=torch.float32), "groups": convolution}


@pytest.mark.parametrize("name", CASES)
def test_two_launches(name, backend):
    model = CASES[name]().check(backend)
    assert backend["target"] == "cpu" or work_of(model)[-1] == "add"


@pytest.mark.parametrize("backend", AMPERE)
def test_only_the_ranges_of_few_rows_are_split(backend):
    made = layer(depth=4096, dynamic=[{0: Dim("rows", min=1, max=65536)}])
    model = made.check(backend, more=[[randn(64, 4096)]])
    assert len(plan_of(model).launches_at({"rows": 64})) == 2
    assert work_of(model) == ["matmul"]


@pytest.mark.parametrize("sizes", [(21, 256, 37), (2048, 2048, 1024)], ids=["short k", "many tiles"])
def test_near_misses(sizes):
    assert work_of(layer(*sizes).compile(UNTIMED | {"target": "sm_80"})) == ["matmul"]


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("name", CASES)
def test_every_candidate(name, gpu):
    assert CASES[name]().check_every_candidate(gpu) > 1
