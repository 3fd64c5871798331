"""Dense and block-sparse attention on every backend."""

import math

import numpy as np
import pytest
import torch
from torch.export import Dim

import ingot
from accuracy import FLOATS
from attention_reference import Attend, assert_attends, check, qkv, visible
from harness import UNTIMED
from ingot import layouts
from ingot._compile import compile_with


def kernels_of(model):
    return " ".join(kernel.name for kernel in model.kernels)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (70, 300, {"causal": "bottom_right", "window": 100}),
        (300, 70, {"causal": "bottom_right"}),
        (400, 150, {"window": (20, 3), "softcap": 2.0, "scale": 0.5}),
        (70, 200, {"window": (0, None), "scale": -0.2}),
    ],
    ids=str,
)
def test_bands(backend, queries, keys, options):
    check(backend, *qkv(1, 4, queries, keys, 32, 48, kv_heads=2), **options)


@pytest.mark.parametrize(("size", "value_size"), [(512, 512), (24, 300)])
def test_wide_heads_run_on_tiles(backend, size, value_size):
    model, _ = check(backend, *qkv(1, 1, 70, 100, size, value_size), causal=True)
    assert "plain" not in kernels_of(model)


@pytest.mark.parametrize("options", [{}, {"causal": "bottom_right", "window": 300, "softcap": 5.0}], ids=str)
def test_few_queries_split_the_keys(backend, options):
    model, _ = check(backend, *qkv(2, 4, 3, 1500, 40, kv_heads=2), **options)
    assert backend["target"] == "cpu" or "merge_attention" in kernels_of(model)


def test_one_model_splits_only_where_it_pays(backend):
    queries, keys = Dim("queries", min=1, max=100), Dim("keys", min=1, max=3000)
    options = {"causal": "bottom_right"}
    model = compile_with(
        Attend(options, ()),
        (*qkv(1, 2, 4, 9, 32), {}),
        dynamic_shapes=({2: queries}, {2: keys}, {2: keys}, {}),
        choose=lambda names: 0,
        **backend,
    )
    for lengths in [(1, 1), (1, 3000), (32, 1024), (65, 1100), (100, 1023)]:
        operands = qkv(1, 2, *lengths, 32)
        assert_attends(model(*operands, {}), *operands, **options)


@pytest.mark.parametrize(("length", "block_size"), [(65, 16), (384, 32), (768, 128), (1000, 64)])
def test_sparse_equals_dense_under_the_same_mask(backend, length, block_size):
    operands = qkv(1, 2, length, length, 32)
    layout = layouts.local(length, block_size, 0) | layouts.random(length, block_size, 1, heads=2)
    _, sparse = check(backend, *operands, layout=torch.tensor(layout), block_size=block_size)
    _, dense = check(backend, *operands, mask=visible(length, length, layout=layout, block_size=block_size))
    torch.testing.assert_close(sparse, dense, rtol=2e-3, atol=1e-3)


def test_sparse_with_causal_and_padding(backend):
    layout = layouts.strided(300, 48, 2) | layouts.global_blocks(300, 48)
    layout[3] = False
    padding = torch.arange(300) < torch.tensor([300, 111]).view(2, 1, 1, 1)
    _, result = check(
        backend, *qkv(2, 1, 300, 300, 64), layout=layout, block_size=48, causal=True, mask=padding
    )
    assert not result[:, :, 144:192].any()


def test_hidden_blocks_are_not_read(backend):
    q, k, v = qkv(1, 1, 256, 1536, 32)
    layout = torch.tensor([[True] + [False] * 10 + [True]] * 2)
    model, result = check(backend, q, k, v, layout=layout, block_size=128)
    if backend["target"] != "cpu":
        k[:, :, 256:1280] = v[:, :, 256:1280] = math.nan
        assert torch.equal(model(q, k, v, {"layout": layout}), result)


@pytest.mark.parametrize("dtype", FLOATS)
def test_empty_rows_are_zero_and_the_lowest_bias_gives_no_nan(backend, dtype):
    mask, bias = torch.ones(441, 441, dtype=torch.bool), torch.zeros(441, dtype=dtype)
    mask[4:8], bias[:128] = False, torch.finfo(dtype).min
    _, result = check(backend, *qkv(1, 1, 441, 441, 16, dtype=dtype), mask=mask, bias=bias)
    assert not result[:, :, 4:8].any() and result.isfinite().all()


def test_memory_is_linear_in_the_length():
    def arena(length):
        operands = [torch.empty(1, 2, length, 64, dtype=torch.float16)] * 3
        tensors = {"mask": torch.empty(length, dtype=torch.bool)}
        module = Attend({"causal": True, "window": 4096}, ())
        return compile_with(module, (*(x.clone() for x in operands), tensors), **UNTIMED).memory.arena

    assert arena(128 * 1024) <= 8 * arena(16 * 1024)


def test_layout_helpers():
    def rows(layout):
        return ["".join(".#"[int(x)] for x in row) for row in layout]

    assert rows(layouts.local(50, 16)) == ["##..", "###.", ".###", "..##"]
    assert rows(layouts.global_blocks(64, 16, [-1])) == ["...#", "...#", "...#", "####"]
    assert rows(layouts.strided(64, 16, 2)) == ["#.#.", ".#.#", "#.#.", ".#.#"]
    drawn = layouts.random(1000, 32, 3, heads=2, seed=7)
    assert drawn.shape == (2, 32, 32) and (drawn.sum(-1) == 3).all() and (drawn[0] != drawn[1]).any()
    assert np.array_equal(drawn, layouts.random(1000, 32, 3, heads=2, seed=7))
    with pytest.raises(ingot.InputError, match="some of the 4 blocks"):
        layouts.global_blocks(64, 16, [4])


@pytest.mark.parametrize(("batch", "heads", "size"), [(1, 5, 16), (7, 5, 512)], ids=str)
def test_causal_heads_that_take_turns_all_run(backend, batch, heads, size):
    """L2 holds all the heads of the first case. The second has two sections, of 18 and 17."""
    check(backend, *qkv(batch, heads, 260, 260, size), causal=True)


@pytest.mark.parametrize("causal", [False, True])
def test_padding_is_looked_for_once_a_tile(backend, causal):
    """One sequence is whole, one ends early, and one lacks a single key."""
    padding = torch.ones(3, 1, 1, 300, dtype=torch.bool)
    padding[1, ..., 170:] = padding[2, ..., 159] = False
    model, _ = check(backend, *qkv(3, 2, 300, 300, 32), mask=padding, causal=causal)
    assert backend["target"] == "cpu" or any("hides_keys = true" in each.source for each in model.kernels)
