"""All of attention's options together, drawn at random, against fp64. `--programs N` tries more."""

import random

import pytest
import torch

from accuracy import FLOATS
from attention_reference import check, offsets_of, packed_qkv, qkv
from backends import BACKENDS

DRAWS = {"cpu": 40, "emulator": 12, "gpu": 150}

pytestmark = [pytest.mark.emulates("gfx942"), pytest.mark.rotates]


def pytest_generate_tests(metafunc):
    requested = metafunc.config.getoption("--programs")
    cases = [
        pytest.param(*backend.values, f"{backend.id}-{i}", marks=backend.marks, id=f"{backend.id}-{i}")
        for backend in BACKENDS
        for i in range(requested or DRAWS[backend.id.split("-")[0]])
    ]
    metafunc.parametrize(("backend", "seed"), cases)


def draw_length(rng):
    return rng.choice([1, 16, 64, 128, 129, rng.randint(2, 70), rng.randint(70, 400), rng.randint(70, 400)])


def draw_operands(rng, batch, heads):
    """q, k and v, their offsets, and the most queries and keys of a sequence."""
    size = rng.choice([8, 13, 32, 40, 64, 64, 80, 128, 160, 264])
    sizes = size, rng.choice([size, size, 5, 24, 72, 272])
    options = {
        "kv_heads": rng.choice([heads, heads // 2 or 1, 1]),
        "dtype": rng.choice([*FLOATS, torch.float16]),
    }
    if rng.random() < 0.6:
        queries = draw_length(rng)
        keys = rng.choice([queries, draw_length(rng), rng.randint(1024, 1500) if queries < 70 else queries])
        operands = qkv(batch, heads, queries, keys, *sizes, **options)
        if rng.random() < 0.5:
            operands = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in operands]
        return operands, {}, (queries, keys)

    lengths = [[rng.choice([0, 1, 1, 1]) * draw_length(rng) for _ in range(batch)] for _ in range(2)]
    dtype, start = rng.choice([torch.int32, torch.int64]), rng.choice([0, 0, 3])
    offsets = {"offsets": offsets_of(lengths[0], dtype, start)}
    if rng.random() < 0.4:
        offsets["kv_offsets"] = offsets_of(lengths[1], dtype)
    else:
        lengths[1] = lengths[0]
    spare = start + rng.choice([1, 70] if start else [0, 0, 1])
    longest = [max(*side, 2) for side in lengths]
    if rng.random() < 0.5:
        offsets["max_length"] = max(longest) + rng.choice([0, 1, 1000])
    return packed_qkv(heads, *(sum(side) + spare for side in lengths), *sizes, **options), offsets, longest


def test_random_options(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(rng.getrandbits(32))
    batch, heads = rng.choice([1, 2, 3]), rng.choice([1, 2, 4])
    operands, options, (queries, keys) = draw_operands(rng, batch, heads)

    def broadcast_shape():
        return [rng.choice([1, size]) for size in (batch, heads, queries)] + [
            rng.choice([1, keys, keys, keys])
        ]

    def side():
        return rng.choice([None, 0, rng.randint(1, 200)])

    makers = {
        "causal": lambda: rng.choice([True, "bottom_right"]),
        "window": lambda: rng.choice([side(), (side(), side())]),
        "scale": lambda: rng.choice([0.05, 0.3, -0.1]),
        "softcap": lambda: rng.choice([1.0, 30.0]),
        "mask": lambda: torch.rand(broadcast_shape()) < rng.choice([0.05, 0.8]),
        "bias": lambda: torch.randn(broadcast_shape()).to(rng.choice([operands[0].dtype, torch.float32])),
        "block_size": lambda: rng.choice([16, 32, 48, 64, 128]),
    }
    options |= {name: make() for name, make in makers.items() if rng.random() < 0.35}
    if size := options.get("block_size"):
        shape = [*rng.choice([[], [heads]]), -(-queries // size), -(-keys // size)]
        options["layout"] = torch.rand(shape) < rng.choice([0.2, 0.7])
    constants = [name for name in ("mask", "bias", "layout") if name in options and rng.random() < 0.4]
    check(backend, *operands, constants=constants, choose=lambda names: rng.randrange(len(names)), **options)
