"""Seeded random modules of views and writes in place, on strided and non-finite inputs, against PyTorch."""

import math
import random

import pytest
import torch
from torch import nn

import ingot

pytestmark = pytest.mark.filterwarnings("ignore:Use of .* on expanded tensors")

SHARDS = 2
# Each takes a tensor `a` of rank 2. Some give a view or a copy, as its strides allow.
VIEWS = [
    "a.t()",
    "a[1:]",
    "a[:, ::2]",
    "a[0][None]",
    "a.detach()",
    "a.data",
    "a.contiguous()",
    "a.t().contiguous()",
    "a.reshape(1, -1)",
    "a.reshape(a.shape[::-1])",
    "a.flatten()[:, None]",
    "a.ravel()[None]",
    "a.to(torch.float32)",
    "a.type_as(x)",
    "a[None, None].to(memory_format=torch.channels_last)[0, 0]",
    "a.chunk(2, 1)[-1]",
    "torch.nn.functional.dropout(a, training=False)",
]
# They are exact on small integers, so results must be equal.
COPIES = [
    "a + 1",
    "a * a[:1]",
    "a - b.sum()",
    "a.clone()",
    "a.relu()",
    "a.flip(0)",
    "a.cumsum(1)",
    "a.amax(0, True)",
    "a @ a.t()",
    "a.nan_to_num(3, 4, 5)",
    "torch.cat([a, a])",
    "torch.maximum(a, b.min())",
    "torch.where(a > 0, a, 2)",
    "torch.zeros_like(a)",
]
WRITES = [
    "a.mul_(2)",
    "a.mul_(0)",
    "a += b.max()",
    "a.neg_()",
    "a.relu_()",
    "a.zero_()",
    "a.clamp_(-2, 2)",
    "a[0] = 7",
    "a[:, -1] = math.inf",
    "a[a < 0] = math.nan",
    "a.masked_fill_(a.isnan(), 1)",
    "a.copy_(a.flip(1))",
    "a.index_add_(0, torch.tensor([0]), a[-1:] + 1)",
    "torch.add(a.flip(0), 1, out=a)",
]
LAYOUTS = [
    lambda x: x,
    lambda x: x.t().contiguous().t(),
    lambda x: x.repeat_interleave(2, 1)[:, ::2],
    lambda x: torch.cat([x, x], 1)[:, 1:5],
    lambda x: x[:1].expand_as(x),
]


class Program(nn.Module):
    def __init__(self, lines, results):
        super().__init__()
        self.text = "\n".join([*lines, f"results = [{', '.join(results)}]"])

    def forward(self, x):
        scope = {"x": x, "torch": torch, "math": math}
        exec(self.text, scope)
        return scope["results"]


def draw_input(generator, lay_out):
    values = [-3, -1, 0, 1, 2] * 4 + generator.choice([[], [math.inf], [math.nan], [math.inf, -math.inf]])
    return lay_out(torch.tensor(generator.choices(values, k=12), dtype=torch.float32).view(3, 4))


def run_eagerly(program, x):
    """None if PyTorch refuses, an operand is empty, or the program writes to its input."""
    try:
        version, results = x._version, program(x)
    except (RuntimeError, IndexError):
        return None
    return results if x._version == version and all(y.numel() for y in results) else None


def draw_program(generator, draw):
    lines, names = ["v0 = x + 1"], ["x", "v0"]
    while len(lines) < 10:
        kind = generator.choices([VIEWS, COPIES, WRITES], [5, 2, 3])[0]
        line = f"a, b = {generator.choice(names[-4:])}, {generator.choice(names)}; "
        new = [] if kind is WRITES else [f"v{len(lines)}"]
        line += "".join(f"{name} = " for name in new) + generator.choice(kind)
        # A write through .data leaves the version as it was, so the values are compared too.
        x = draw()
        before = x.clone()
        if run_eagerly(Program([*lines, line], names + new), x) and x.nan_to_num().equal(before.nan_to_num()):
            lines, names = [*lines, line], names + new
    return Program(lines, generator.sample(names[1:], min(3, len(names) - 1)))


@pytest.mark.parametrize("shard", range(SHARDS))
def test_results_are_those_of_pytorch(shard, request):
    count, refused = request.config.getoption("--programs") or 24, []
    for seed in range(shard, count, SHARDS):
        generator = random.Random(seed)
        own = generator.choice(LAYOUTS)
        program = draw_program(generator, lambda: draw_input(generator, own))  # noqa: B023
        try:
            model = ingot.compile(program, (draw_input(generator, own),), target="cpu", check=seed % 4 < 2)
        except ingot.CompileError as error:
            assert "never writes to its inputs" in str(error), f"seed {seed}:\n{program.text}"
            refused.append(seed)
            continue
        for lay_out in LAYOUTS:
            x = draw_input(generator, lay_out)
            try:
                actual = model(x)
            except ingot.InputError as error:
                assert lay_out is not own and "has the strides" in str(error)
                continue
            if expected := run_eagerly(program, x):
                note = f"seed {seed}, strides {x.stride()}:\n{program.text}"
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=note)
    assert len(refused) <= count / SHARDS / 10, refused
