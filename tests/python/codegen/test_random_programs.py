"""Properties of random programs. `--programs N` tries more of them."""

import itertools
import json
import struct

import pytest
import torch
from torch.export import Dim

import ingot
from accuracy import converted
from backends import BACKENDS
from ingot._compile import compile_with
from random_programs import LARGEST, Program

# Far more than rounding, which ten steps compound, and far less than any misplaced element.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
PROGRAMS = {"cpu": 120, "emulator": 4, "gpu": 160}
FIRST_SEEDS = {"sm_80": 10000, "gfx942": 20000, "gfx90a": 30000}
ONCE_FAILED = {"emulator-sm_80": [10138]}  # an empty view that starts past its buffer

pytestmark = pytest.mark.emulates("gfx942")


def pytest_generate_tests(metafunc):
    requested = metafunc.config.getoption("--programs")
    cases = []
    for backend in BACKENDS:
        count = requested or PROGRAMS[backend.id.split("-")[0]]
        first = FIRST_SEEDS.get(backend.values[0]["target"], 0)
        seeds = [*range(first, first + count), *ONCE_FAILED.get(backend.id, [])]
        cases += [
            pytest.param(*backend.values, seed, marks=backend.marks, id=f"{backend.id}-{seed}")
            for seed in seeds
        ]
    metafunc.parametrize(("backend", "seed"), cases)


def assert_close(results, expected, tolerance):
    for result, want in zip(results, expected, strict=True):
        scale = 1 + (want.abs().max().item() if want.numel() else 0)
        torch.testing.assert_close(result.double(), want.double(), rtol=0, atol=tolerance * scale)


def assert_live_buffers_are_apart(path):
    with open(path, "rb") as file:
        header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
    (plan,) = json.loads(header["__metadata__"]["ingot.plans"])
    ports = [[port["buffer"] for port in plan[side]] for side in ("inputs", "outputs")]
    for storage, before, launches, after in [
        ("arena", ports[0], plan["run"], ports[1]),
        ("scratch", [], plan["prepare"], []),
    ]:
        uses = {}
        for time, touched in enumerate(
            [before, *(each["reads"] + each["writes"] for each in launches), after]
        ):
            for index in touched:
                uses.setdefault(index, []).append(time)
        spans = [
            (plan["buffers"][i], times)
            for i, times in uses.items()
            if plan["buffers"][i]["storage"] == storage
        ]
        for (a, a_times), (b, b_times) in itertools.combinations(spans, 2):
            if a_times[0] <= b_times[-1] and b_times[0] <= a_times[-1]:
                assert a["offset"] + a["bytes"] <= b["offset"] or b["offset"] + b["bytes"] <= a["offset"]


def test_every_stage_agrees(backend, seed, tmp_path):
    program = Program(seed)
    exact = [program(*call) for call in program.calls]
    dtype = program.dtype
    program, calls = program.to(dtype), converted(program.calls, dtype)
    dynamic_shapes = None
    if program.least is not None:
        size = Dim("n", min=program.least, max=LARGEST)
        dynamic_shapes = {"inputs": tuple({axis: size} for axis in program.dynamic_axes)}

    def compiled(**options):
        return compile_with(program, calls[0], dynamic_shapes=dynamic_shapes, **options)

    try:
        unoptimised = compiled(target="cpu", optimize=False)
    except ingot.CompileError as error:
        if "Constraints violated" in str(error):
            pytest.skip("torch.export cannot trace this program over the whole range")
        raise
    model = compiled(**backend, choose=lambda names: seed % len(names))
    for call, want in zip(calls, exact, strict=True):
        reference = unoptimised(*call)
        assert_close(reference, want, TOLERANCES[dtype])
        assert_close(model(*call), reference, TOLERANCES[dtype])
    if model.target != "cpu":
        model.save(tmp_path / "model.ingot")
        assert_live_buffers_are_apart(tmp_path / "model.ingot")
