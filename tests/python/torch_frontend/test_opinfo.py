"""PyTorch's OpInfo samples: those in supported operators pass, or are refused for a listed reason."""

import random

import pytest
import torch

from backends import BACKENDS, HOPPER, on
from opinfo import OPERATORS, Tally, samples_of

pytestmark = pytest.mark.filterwarnings("ignore")  # the samples use deprecated forms on purpose

TYPES = [torch.float32, torch.float16, torch.int64, torch.bool]
SHARDS = 8  # for pytest-xdist to spread


def judge(tally):
    print(tally)
    assert not tally.wrong, "\n".join(tally.wrong)
    assert tally.passed


@pytest.mark.parametrize("backend", [BACKENDS[0], *HOPPER])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_some_samples(dtype, backend):
    generator, count = random.Random(str(dtype)), 4 if backend["device"] == "emulator" else 24
    chosen = []
    for name in generator.sample(sorted(OPERATORS), len(OPERATORS)):
        chosen += samples_of(
            OPERATORS[name], dtype, lambda every: generator.sample(every, min(len(every), 2))
        )
        if len(chosen) >= count:
            break
    judge(Tally().add(chosen, backend))


@pytest.mark.full
@pytest.mark.parametrize("backend", [BACKENDS[0], on("gpu", "sm_90")])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_sample(shard, dtype, backend):
    samples = [
        sample
        for op in OPERATORS.values()
        for sample in samples_of(op, dtype, lambda every: every[shard::SHARDS])
    ]
    judge(Tally().add(samples, backend))
