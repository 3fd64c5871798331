"""Padding, interleaving and upsampling that need no launch of their own."""

import pytest
import torch
import torch.nn.functional as F

from backends import HOPPER
from harness import CPU, UNTIMED, Case, randn, work_of


def padded(amounts, value=0.0, **options):
    def function(x, w):
        convolve = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[x.dim()]
        return convolve(F.pad(x, amounts, value=value), w, **options)

    return function


@pytest.mark.parametrize(
    ("function", "sides", "is_absorbed"),
    [
        (padded((2, 0)), (9,), True),
        (padded((0, 1, 0, 1), stride=2, padding=(1, 0)), (6, 7), True),
        (padded((1, 1, 1, 1, 2, 0)), (2, 4, 5), True),
        (padded((1, 1, 1, 1), value=2.0), (6, 7), False),
        (padded((0, 0, 0, 0, 16, 0)), (3, 4, 5), False),
        (padded((200, 0)), (9,), False),
    ],
)
def test_zeros_around_an_input_become_its_padding(function, sides, is_absorbed):
    case = Case(function, [randn(2, 32, *sides)], [randn(8, 32, *[3] * len(sides)) / 10])
    assert (" = pad(" not in case.check(CPU).graph_text) == is_absorbed


@pytest.mark.parametrize("backend", HOPPER)
def test_interleaved_pairs_take_one_launch(backend):
    def rotate(x, angles):
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        out = torch.empty_like(x)
        out[..., 0::2] = even * angles[..., 0::2] - odd * angles[..., 1::2]
        out[..., 1::2] = even * angles[..., 1::2] + odd * angles[..., 0::2]
        return out

    assert work_of(Case(rotate, [randn(5, 3, 32), randn(5, 1, 32)]).check(backend)) == ["pointwise"]


@pytest.mark.parametrize(("size", "start"), [(9, 2), (9, 4), (10, 0), (10, 1)])
def test_a_strided_assignment_leaves_the_rest(size, start):
    def assign(x):
        y = x.clone()
        y[:, start::3] = x[:, start::3] * 2
        return y

    Case(assign, [randn(2, size, 3)]).check(CPU)


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("is_shared", [False, True])
def test_norms_rotate_their_parts_of_a_joint_sequence(backend, is_shared):
    def joint(text, image, cos, sin, first, second):
        x = torch.cat([F.rms_norm(text, (64,), first, 1e-6), F.rms_norm(image, (64,), second, 1e-6)], 1)
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        rotated = x * cos + torch.stack([-odd, even], -1).flatten(3) * sin
        return (rotated, x[:, 1:].sum(1)) if is_shared else rotated

    inputs = [randn(2, 5, 3, 64), randn(2, 9, 3, 64), randn(14, 1, 64), randn(14, 1, 64)]
    case = Case(joint, inputs, [randn(64), randn(64)])
    model = case.compile(UNTIMED) if is_shared else case.check(backend)
    assert any("pointwise" in kernel.name for kernel in model.kernels) == is_shared


def test_an_upsampling_between_casts_folds_into_its_convolution():
    def function(x, w):
        return F.conv2d(
            F.interpolate(x.float(), scale_factor=2.0, mode="nearest-exact").type_as(x), w, padding=1
        )

    case = Case(function, [randn(1, 64, 24, 24)], [randn(64, 64, 3, 3) / 24])
    case.check(CPU)
    assert "[1, 48, 48, 64] = convolution" not in case.compile(UNTIMED).graph_text
