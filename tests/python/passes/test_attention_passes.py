"""Attention that is written out becomes the kernel, and its masks become bands and layouts."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from attention_reference import assert_attends, check, qkv
from harness import CPU, UNTIMED, Case, randn

LOWEST = torch.finfo(torch.float32).min


def kernel_of(case):
    """The model's one attention kernel, once its graph has been checked on the CPU."""
    case.check(CPU)
    kernels = case.compile(UNTIMED).kernels
    assert not any(word in kernel.summary for kernel in kernels for word in ("matmul", "softmax"))
    (kernel,) = [kernel for kernel in kernels if kernel.summary.startswith("attention")]
    return kernel


def in_three_axes(q, k, v, mask):
    scores = torch.bmm(q.flatten(0, 1) * 0.25, k.flatten(0, 1).mT).view(2, 3, 20, 30)
    scores = scores.masked_fill(~mask, -1e4).view(6, 20, 30)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


SPELLINGS = {
    "plain": lambda q, k, v, mask: (q @ k.mT).softmax(-1) @ v,
    "scale, mask": lambda q, k, v, mask: (q @ k.mT / 4).masked_fill(~mask, -math.inf).softmax(-1) @ v,
    "mask, scale": lambda q, k, v, mask: ((q @ k.mT).masked_fill(~mask, -1e9) * 0.25).softmax(-1) @ v,
    "bias, scale": lambda q, k, v, mask: ((q @ k.mT + mask * 3.0) / 4).softmax(-1) @ v,
    "scaled operands": lambda q, k, v, mask: ((q * 0.5) @ (k.mT * 0.5) + ~mask * LOWEST).softmax(-1) @ v,
    "soft cap": lambda q, k, v, mask: (5 * torch.tanh(q @ k.mT / 20)).where(mask, -1e4).softmax(-1) @ v,
    "einsum": lambda q, k, v, mask: torch.einsum(
        "bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v
    ),
    "dropout": lambda q, k, v, mask: F.dropout((q @ k.mT).softmax(-1), training=False) @ v,
    "three axes": in_three_axes,
    "baddbmm": lambda q, k, v, mask: (
        torch.baddbmm(k[0, :, None, :, 0], q[0], k[0].mT, alpha=0.3).softmax(-1) @ v[0]
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_is_recognized(name):
    inputs = [randn(2, 3, 20, 16), randn(2, 3, 30, 16), randn(2, 3, 30, 8), randn(2, 1, 1, 30) > -1]
    assert "plain" not in kernel_of(Case(SPELLINGS[name], inputs, dtype=torch.float32)).name


def test_a_softmax_in_fp32_is_recognized(backend):
    def function(q, k, v):
        return (
            F.softmax(q @ k.mT * 0.2, -1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ v
        )

    assert "= normalize" not in Case(function, qkv(2, 2, 70, 90, 32)).check(backend).graph_text


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
        lambda q, k, v: ((scores := q @ k.mT) + scores.mT).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
    ],
    ids=["over queries", "weights are returned", "scores are reused", "transposed"],
)
def test_what_only_looks_like_attention_stays_right(function):
    Case(function, qkv(2, 2, 20, 20, 8), dtype=torch.float32).check(CPU)


def test_a_finite_fill_keeps_its_meaning_in_a_row_that_is_all_masked():
    mask = torch.tensor([[True], [False], [True]]).expand(3, 9)
    kernel_of(Case(SPELLINGS["mask, scale"], [*qkv(1, 1, 3, 9, 8), mask], dtype=torch.float32))


@pytest.mark.parametrize(
    ("shows", "fill", "band"),
    [
        (lambda i, j: j <= i, LOWEST, ["-1", "0", "false"]),
        (lambda i, j: (i - j).abs() < 4, -math.inf, ["3", "3", "false"]),
        (lambda i, j: (j <= i + 10) & (j > i + 4), -math.inf, ["5", "0", "true"]),
        (lambda i, j: torch.ones(20, 30).tril() != 0, -math.inf, ["-1", "0", "false"]),
        (lambda i, j: j <= i, -5.0, ["-1", "-1", "false"]),
        (lambda i, j: j < i, LOWEST, ["-1", "-1", "false"]),
    ],
)
def test_masks_of_coordinates_become_bands(shows, fill, band):
    def function(q, k, v):
        return (q @ k.mT).where(shows(torch.arange(20)[:, None], torch.arange(30)), fill).softmax(-1) @ v

    kernel = kernel_of(Case(function, qkv(1, 2, 20, 30, 8), dtype=torch.float32))
    assert [kernel.config[name] for name in ("before", "after", "from_end")] == band


def test_a_constant_mask_becomes_a_layout_that_follows_its_weight(backend):
    operands, at = qkv(1, 2, 500, 500, 32), torch.arange(500)
    model, _ = check(backend, *operands, mask=at[:, None] // 150 == at // 150, constants=["mask"])
    assert "block_size=64" in model.graph_text
    other = (at[:, None] + at) % 300 < 100
    model.set_weights({"mask": other})
    assert_attends(model(*operands, {}), *operands, mask=other)


def test_a_corner_of_a_constant_mask_serves_a_dynamic_length(backend):
    def function(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask[: x.shape[2], : x.shape[2]] > 0)

    mask = torch.block_diag(torch.ones(200, 200), torch.ones(312, 312)).tril()
    case = Case(function, [randn(1, 2, 300, 16)], [mask], dynamic=[{2: Dim("length", max=512)}])
    model = case.check(backend, more=[[randn(1, 2, length, 16)] for length in (2, 512)])
    assert "block_size=64" in model.graph_text
