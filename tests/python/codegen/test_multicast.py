"""Blocks of a Hopper cluster that load their operands for each other."""

import pytest
import torch.nn.functional as F
from torch.export import Dim

from backends import HOPPER
from harness import Case, randn
from kernel_cases import convolution, linear

pytestmark = pytest.mark.parametrize("hopper", HOPPER)


@pytest.mark.parametrize(
    ("candidate", "shape"),
    [
        ("128x64_multicast1x2", (1100, 552, 200)),  # the last team has a tile without columns
        ("64x64_pingpong_multicast1x2", (4500, 232, 200)),
        ("64x32_multicast4x1", (500, 170, 520)),
        ("64x32_split2_multicast2x2", (250, 230, 1100)),
        ("128x64_split2_multicast1x4", (300, 500, 1000)),
        ("128x192_split2_multicast2x1", (500, 1100, 1000)),  # its partial sums land in the ring
    ],
)
def test_linear(hopper, candidate, shape):
    linear(*shape).check(hopper, candidate)


@pytest.mark.parametrize("candidate", ["64x32_multicast1x4", "64x32_split2_multicast2x2"])
def test_convolution(hopper, candidate):
    convolution(3, 72, 31, 29, 120, 3, padding=1, stride=2).check(hopper, candidate)


def test_groups_and_batches(hopper):
    convolution(3, 128, 15, 13, 240, 3, padding=1, groups=2).check(hopper, "64x32_multicast2x2")
    Case(lambda a, b: a @ b, [randn(5, 200, 520), randn(5, 520, 232)]).check(hopper, "64x64_multicast1x4")


def test_a_gate(hopper):
    case = Case(
        lambda x, a, b: F.silu(F.linear(x, a)) * F.linear(x, b),
        [randn(250, 1000)],
        [randn(232, 1000) / 32, randn(232, 1000) / 32],
    )
    case.check(hopper, "64x64_gated_split2_multicast2x2")


def test_fewer_rows_than_the_team_was_chosen_for(hopper):
    wanted, rows = "64x32_split2_multicast2x2", {0: Dim("rows", min=129, max=250)}
    case = linear(250, 230, 1100, dynamic=[rows, rows])
    case.check(hopper, wanted, more=[[randn(129, 1100), randn(129, 230)]])
