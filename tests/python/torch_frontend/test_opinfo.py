"""PyTorch's OpInfo samples: those in supported operators pass, or are refused for a listed reason."""

import random
from operator import itemgetter

import pytest
import torch

from backends import BACKENDS, HOPPER, on
from opinfo import OPERATORS, Tally, samples_of

pytestmark = pytest.mark.filterwarnings("ignore")  # the samples use deprecated forms on purpose

TYPES = [torch.float32, torch.float16, torch.int64, torch.bool]
SHARDS = 32  # for pytest-xdist to spread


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
@pytest.mark.rotates(most=6)
@pytest.mark.parametrize("backend", [BACKENDS[0], on("gpu", "sm_90")])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_sample(shard, dtype, backend):
    samples = []
    for i, op in enumerate(OPERATORS.values()):
        # Each starts elsewhere, or the first shards would get all the operators that have few samples.
        samples += samples_of(op, dtype, itemgetter(slice((shard + i) % SHARDS, None, SHARDS)))
    judge(Tally().add(samples, backend))
