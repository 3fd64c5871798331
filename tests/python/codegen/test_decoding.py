"""The kernels of a model with a cache: attention up to a length that the run gives, and streamed layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from accuracy import assert_accurate, converted, randomize
from backends import HOPPER
from harness import UNTIMED, launches_of, work_of
from ingot._compile import compile_with


class Cached(nn.Module):
    """The cache starts full of noise, which a wrong band would read."""

    def __init__(self, heads=4, key_heads=2, size=32, keys=40, start=0, batch=2, **options):
        super().__init__()
        self.options, self.group = options, heads // key_heads
        self.axis = 1 if options.get("rows_first") else 2
        for name, width in (("keys", size), ("values", options.get("value_size", size))):
            self.register_buffer(
                name, torch.randn(batch, key_heads, keys, width).transpose(2, self.axis).contiguous()
            )
        self.register_buffer("length", torch.tensor(start))
        self.register_buffer("visible", torch.rand(batch, 1, 1, keys) > 0.2)
        self.scale = nn.Parameter(torch.rand(size) + 0.5)

    def turned(self, x, places):
        if self.options.get("norm"):
            x = F.rms_norm(x, x.shape[-1:], self.scale, 1e-6)
        angles = (places[:, None] * torch.arange(x.shape[-1]).to(torch.float32) / 64).to(x.dtype)
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    def forward(self, q, k, v):
        places, keys = torch.arange(q.shape[2]) + self.length, torch.arange(self.keys.shape[self.axis])
        held = []
        for cache, new in ((self.keys, self.turned(k, places)), (self.values, v)):
            cache.index_copy_(self.axis, places, new.transpose(2, self.axis))
            held.append(cache.transpose(2, self.axis).repeat_interleave(self.group, 1))
        mask = keys <= places[:, None] + self.options.get("ahead", 0)
        if window := self.options.get("window"):
            mask = mask & (keys > places[:, None] - window)
        if self.options.get("padding"):
            mask = mask & self.visible
        if self.options.get("holes"):
            mask = mask | (keys % 7 == 0)
        self.length += q.shape[2]
        return F.scaled_dot_product_attention(self.turned(q, places), *held, mask)

    def inputs(self, count):
        k, v = (
            torch.randn_like(x.transpose(2, self.axis)[:, :, :count].contiguous())
            for x in (self.keys, self.values)
        )
        return torch.randn_like(k.repeat_interleave(self.group, 1)), k, v


def check(module, calls, backend, dtype=torch.float16, **options):
    own, exact = copy.deepcopy(module).to(dtype), copy.deepcopy(module).to(dtype).double()
    calls = converted(calls, dtype)
    model = compile_with(own, calls[0], **backend, **options)
    with torch.no_grad():
        for call in calls:
            assert_accurate(model(*call), own(*call), exact(*converted(call, torch.float64)), operator=True)
    return model


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"heads": 3, "key_heads": 1, "size": 64, "keys": 1100, "start": 1040, "batch": 1, "padding": True},
        {"heads": 2, "key_heads": 2, "size": 128, "keys": 300, "start": 255, "norm": True, "batch": 1},
        {"heads": 12, "key_heads": 1, "size": 80, "value_size": 24, "keys": 200, "start": 150, "window": 37},
        {"heads": 8, "key_heads": 1, "size": 256, "keys": 90, "start": 79, "rows_first": True, "batch": 1},
        {"heads": 36, "key_heads": 36, "size": 8, "keys": 300, "start": 297, "ahead": -3},
        {"start": 9, "ahead": 4, "padding": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", HOPPER)
def test_one_launch_turns_stores_and_attends(sizes, backend):
    module = Cached(**sizes)
    dtype = torch.bfloat16 if sizes.get("norm") else torch.float16
    model = check(module, [module.inputs(1) for _ in range(3)], backend, dtype)
    assert "placed" in model.graph_text
    assert work_of(model).count("decode") == 1 and not {"overwrite", "rms"} & set(work_of(model))


@pytest.mark.parametrize("sizes", [{"padding": True}, {"window": 50}], ids=str)
def test_chunks_of_queries_see_the_cache_up_to_their_place(sizes, backend):
    module, count = Cached(keys=200, batch=1, **sizes), {2: Dim("count", min=1, max=90)}
    calls = [module.inputs(n) for n in (70, 1, 90, 39)]
    assert "placed" in check(module, calls, backend, dynamic_shapes=[count] * 3).graph_text


def test_a_long_cache_is_split_where_there_are_no_clusters(backend):
    module = Cached(heads=2, key_heads=1, keys=1100, start=3, batch=1)
    model = check(module, [module.inputs(2), module.inputs(2)], backend)
    assert backend["target"] == "cpu" or "merge_attention" in launches_of(model)


@pytest.mark.parametrize("backend", HOPPER)
def test_a_mask_that_is_no_band_is_applied_whole(backend):
    module = Cached(start=5, holes=True)
    assert "placed" not in check(module, [module.inputs(1), module.inputs(1)], backend).graph_text


class Block(nn.Module):
    """The counter makes it a model with state, whose layers all stream."""

    def __init__(self, width, hidden, norm=nn.RMSNorm, gated=True, is_post=False):
        super().__init__()
        self.norm, self.is_post = norm(width, eps=1e-5), is_post
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width, bias=False)
        self.gate = nn.Linear(width, hidden, bias=False) if gated else None
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        normal = self.norm(x)
        hidden = self.up(normal) * F.silu(self.gate(normal)) if self.gate else F.gelu(self.up(normal))
        return self.down(hidden) + (normal if self.is_post else x)


@pytest.mark.parametrize(
    ("block", "rows"),
    [
        ((576, 1472), (1, 3)),
        ((128, 9024, nn.LayerNorm, False), (1, 16)),
        ((2112, 192, nn.LayerNorm, True, True), (7, 12, 17)),
    ],
    ids=["held", "rounds and spans", "wide norm"],
)
@pytest.mark.parametrize("backend", HOPPER)
def test_layers_stream_with_their_norm_and_gate(block, rows, backend):
    calls = [(torch.randn(count, block[0]) + 3,) for count in rows]
    check(randomize(Block(*block)), calls, backend, dynamic_shapes=[{0: Dim("rows", max=max(rows))}])


def test_a_block_takes_two_launches_and_the_counter_two():
    model = compile_with(Block(128, 256).half(), (torch.randn(4, 128).half(),), **UNTIMED)
    assert sorted(work_of(model)) == ["copy", "pointwise", "streamed", "streamed"]
