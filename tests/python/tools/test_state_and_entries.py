"""The commands that look at a file, on one with state and on one with several entry points."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ingot
from backends import BACKENDS, HOPPER, LONG_ON_HOPPER
from generators import tiny
from harness import CPU

CPU_AND_HOPPER = [BACKENDS[0], *HOPPER]


class Log(nn.Module):
    """Each call takes one more row, and changes what the next returns."""

    def __init__(self, rows=3):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("rows", torch.randn(rows, 8))
        self.register_buffer("length", torch.zeros(1, dtype=torch.long), persistent=False)

    def forward(self, x):
        self.rows.index_copy_(0, self.length, self.linear(x))
        self.length += 1
        return self.rows.sum(0)


class Total(nn.Module):
    """Only what the first call stores makes the second overflow."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.up.weight.data, self.down.weight.data = 500 * torch.eye(8), 1e-3 * torch.eye(8)
        self.register_buffer("total", torch.ones(1, 8))

    def forward(self, x):
        y = self.down(self.up(self.total).relu())
        self.total += 200 + x
        return y


def save_log(backend, dtype=torch.float32, rows=3):
    module, x = Log(rows).to(dtype).eval(), torch.randn(1, 8, dtype=dtype)
    ingot.compile(module, (x,), check=False, **backend).save("m.ingot")
    np.save("x.npy", x)
    return module, x


@functools.cache
def generator(family, target, device="cpu"):
    layers = {"num_hidden_layers": 1} if family == "llama" else {"num_layers": 1}
    batch = 2 if target == "cpu" else (2, 2)
    options = {"target": target, "device": device, "precision": "fp16"}
    return ingot.transformers.compile(tiny(family, **layers), batch=batch, tokens=8, **options)


def report(cli, command, status=0):
    return json.loads(cli(f"{command} --json", status))


def test_run_starts_from_the_first_values(cli):
    module, x = save_log(CPU)
    expected = module(x).tolist()
    for _ in range(2):
        assert report(cli, "run m.ingot -i x.npy")["outputs"][0]["values"] == pytest.approx(
            expected, abs=1e-5
        )


@pytest.mark.parametrize("backend", CPU_AND_HOPPER)
@pytest.mark.parametrize(("dtype", "rows", "calls"), [(torch.float32, 1, 1), (torch.float16, 3, 2)], ids=str)
def test_verify_calls_twice_where_the_state_has_room(dtype, rows, calls, backend, cli):
    save_log(backend, dtype, rows)
    found = report(cli, f"verify m.ingot --device {backend['device']}")
    assert found["ok"] and found["calls"] == calls


def test_verify_finds_and_cures_what_only_the_second_call_shows(cli):
    torch.export.save(torch.export.export(Total(), (torch.randn(1, 8),)), "m.pt2")
    assert report(cli, "verify m.pt2 --target cpu")["ok"]
    found = report(cli, "verify m.pt2 --target cpu --precision fp16", 3)
    assert (found["calls"], found["finding"]["kind"], found["finding"]["layer"]) == (2, "overflow", "up")
    assert found["finding"]["cure"]["confirmed"]


@pytest.mark.parametrize("backend", CPU_AND_HOPPER)
def test_timing_does_not_use_up_the_state(backend, cli):
    save_log(backend)
    file = f"m.ingot --device {backend['device']}"
    assert report(cli, f"bench {file} --runs 3")["back_to_back_ms"] > 0
    assert "does not last for 5 calls" in cli(f"bench {file} --runs 5")
    assert "leave it out" in cli(f"bench {file} --prompt-tokens 3", 1)
    assert backend["target"] == "cpu" or report(cli, f"profile {file} --runs 1")["launches"]


def test_inspect_shows_the_state(cli):
    save_log({"target": "sm_90"})
    text = cli("inspect m.ingot")
    assert "state.rows: float32 [3, 8]" in text and "512 bytes of state" in text and "entry" not in text


@pytest.mark.parametrize(("family", "first"), [("llama", "prefill"), ("t5", "encode")])
def test_each_command_reaches_the_entries(family, first, cli):
    generator(family, **CPU).save("m.ingot")
    found = report(cli, "inspect m.ingot")
    assert (found["entry"], found["entries"][0], found["options"]["precision"]) == ("decode", first, "fp16")
    assert found["weights"] and found["weights"] == report(cli, f"inspect m.ingot --entry {first}")["weights"]
    assert "it has " + first in cli("inspect m.ingot --entry absent", 1)
    assert "ingot generate" in cli("run m.ingot", 1)

    for name in found["entries"]:
        assert report(cli, f"bench m.ingot --entry {name} --runs 9")["entry"] == name
    np.save("ids.npy", np.array([[5]]))
    assert "after a prompt of 7 tokens" in cli("bench m.ingot -i ids.npy --prompt-tokens 7")
    assert "room for 7" in cli("bench m.ingot --prompt-tokens 8", 1)

    assert report(cli, "verify m.ingot")["entry"] == first
    assert report(cli, "verify m.ingot --entry prefill --dim chunk=4")["calls"] == 2
    assert "no output" in cli("verify m.ingot --entry reorder", 1)
    assert "in call 2, after a prompt of 4 tokens" in cli("verify m.ingot --entry decode")


@pytest.mark.parametrize("backend", LONG_ON_HOPPER)
def test_decoding_is_verified_and_profiled_on_the_device(backend, cli):
    generator("llama", **backend).save("m.ingot")
    file = f"m.ingot --device {backend['device']}"
    assert report(cli, f"verify {file} --entry decode")["calls"] == 2
    assert report(cli, f"verify {file} --entry decode --tolerance 1e-6", 3)["finding"]["kind"] == "drift"
    for options, entry in (("--prompt-tokens 7", "decode"), ("--entry prefill", "prefill")):
        Path("p.json").write_text(cli(f"profile {file} {options} --runs 1 --json"))
        assert json.loads(Path("p.json").read_text())["entry"] == entry
        cli("inspect m.ingot --html --profile p.json")
        assert f'"entry":"{entry}"' in Path("m.html").read_text()


def test_a_dump_replaces_one_of_several_entries(cli):
    Path("passes").mkdir()
    Path("passes/123-decode-lower.steps.txt").touch()
    torch.export.save(torch.export.export(Total(), (torch.randn(1, 8),)), "m.pt2")
    cli("compile m.pt2 --target cpu --dump-passes passes")
    assert not list(Path("passes").glob("123-*"))
