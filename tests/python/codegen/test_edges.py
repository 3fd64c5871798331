"""A run gives the same bits in any order that respects its edges."""

import json
import random
import struct

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.numpy import save_file
from torch.export import Dim

import ingot
from backends import GPUS, on
from harness import Case, randn
from ingot._runtime.model import plan_of

EMULATED = [on("emulator", "sm_90"), on("emulator", "sm_80")]


def xxh64(data):
    """Of 32 bytes or more."""
    p1, p2, p3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9
    p4, p5, wrap = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5, 1 << 64

    def rotated(x, bits):
        return (x % wrap << bits | x % wrap >> 64 - bits) % wrap

    def mix(lane, word):
        return rotated(lane + word * p2, 31) * p1 % wrap

    def words(code, multiple):
        nonlocal data
        end = len(data) // multiple * multiple
        taken, data = data[:end], data[end:]
        return [word for (word,) in struct.iter_unpack(code, taken)]

    length, lanes = len(data), [p1 + p2, p2, 0, -p1]
    for i, word in enumerate(words("<Q", 32)):
        lanes[i % 4] = mix(lanes[i % 4], word)
    total = sum(map(rotated, lanes, (1, 7, 12, 18)))
    for lane in lanes:
        total = (total ^ mix(0, lane)) * p1 + p4
    total += length
    for word in words("<Q", 8):
        total = rotated(total ^ mix(0, word), 27) * p1 + p4
    for word in words("<I", 4):
        total = rotated(total ^ word * p1, 23) * p2 + p3
    for byte in data:
        total = rotated(total ^ byte * p5, 11) * p1
    for bits, factor in ((33, p2), (29, p3), (32, 1)):
        total %= wrap
        total = (total ^ total >> bits) * factor
    return f"{total:016x}"


def edges(run, index):
    return {edge["launch"] for edge in run[index]["after"]}


def flow_of_data(run, index):
    """Too few: nothing keeps a launch from overwriting memory that another still needs."""
    return {i for i in range(index) if set(run[i]["writes"]) & set(run[index]["reads"])}


def reordered(model, path, pick, needs=edges):
    """`pick` takes the next of the launches that are ready. Skipped ones keep a place, so edges pass them."""
    model.save(path)
    with safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    (plan,) = json.loads(metadata["ingot.plans"])
    run, order = plan["run"], []
    waiting = {i: needs(run, i) for i in range(len(run))}
    while waiting:
        order.append(pick([i for i, earlier in waiting.items() if earlier <= set(order)]))
        del waiting[order[-1]]
    plan["run"] = [
        {**run[i], "after": [{"launch": order.index(x), "dependent": False} for x in needs(run, i)]}
        for i in order
    ]
    metadata["ingot.plans"] = json.dumps([plan])
    metadata["ingot.checksum"] = xxh64((metadata["ingot.plans"] + metadata["ingot.checksums"]).encode())
    save_file(tensors, path, metadata)
    return ingot.load(path, "emulator")


def branches(x, first, second, third):
    """Of unlike lengths and kinds, so that few share a launch. Some write parts of one concatenation."""
    for _ in range(2):
        heads = F.linear(x, first).unflatten(-1, (2, 32)).transpose(0, 1)[None]
        attended = F.scaled_dot_product_attention(heads, heads, heads)[0].transpose(0, 1).flatten(1)
        normed = F.linear(F.layer_norm(F.linear(x, second), (64,)), first).softmax(-1)
        summed = x.cumsum(-1).sort(-1).values.softmax(0)
        x = F.linear(torch.cat([attended, normed, summed], 1), third) + x
    return x, x.cumsum(0).amax(1), summed.sum(0)


def branchy(**options):
    weights = [randn(64, 64) / 8, randn(64, 64) / 8, randn(64, 192) / 14]
    return Case(branches, [randn(40, 64)], weights, **options)


def bits(model, x):
    return [result.numpy().tobytes() for result in model(x)]


def launches(model, sizes):
    return [(launch["layers"], launch["writes"]) for launch in plan_of(model).launches_at(sizes)]


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("emulated", EMULATED)
def test_any_order_that_respects_the_edges_gives_the_same_bits(emulated, is_dynamic, tmp_path):
    model = branchy(dynamic=[{0: Dim("rows", min=2, max=1100)}] if is_dynamic else None).check(emulated)
    buffers = plan_of(model).arena_buffers.values()
    assert sum(size for _, size in buffers) > 2 * model.memory.arena
    calls = [({"rows": rows}, randn(rows, 64).half()) for rows in ((3, 40, 130) if is_dynamic else (40,))]
    expected = [bits(model, x) for _, x in calls]
    for pick in (max, random.Random(0).choice, random.Random(1).choice):
        other = reordered(model, tmp_path / "m.ingot", pick)
        assert [bits(other, x) for _, x in calls] == expected
        assert all(launches(other, sizes) != launches(model, sizes) for sizes, _ in calls)
    active = [launch["index"] for launch in plan_of(model).launches_at(calls[0][0])]
    assert (len(active) <= max(active)) == is_dynamic  # so some launches are skipped


def test_the_flow_of_data_alone_is_too_little(tmp_path):
    case = branchy()
    model = case.check({"target": "sm_90", "device": "emulator"})
    assert bits(reordered(model, tmp_path / "m.ingot", max, flow_of_data), *case.inputs) != bits(
        model, *case.inputs
    )


@pytest.mark.parametrize("gpu", GPUS)
def test_a_graph_with_branches_gives_the_bits_of_one_launch_after_another(gpu):
    model = branchy(dynamic=[{0: Dim("rows", min=2, max=1100)}]).check(gpu)
    for rows in (3, 130, 1100):
        x = randn(rows, 64).half()
        first = bits(model, x)  # a shape gets its graph once it has come again
        assert all(bits(model, x) == first for _ in range(300))
