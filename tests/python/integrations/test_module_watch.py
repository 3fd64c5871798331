"""Changes to a module that the integrations must notice."""

import types

import diffusers
import numpy as np
import pytest
import torch
import transformers

from ingot._integrations.modules.architecture import describe
from ingot._integrations.modules.watch import Watch


def test_pytorch_still_moves_a_module_through_the_method_that_a_part_replaces():
    layer, calls = torch.nn.Linear(2, 2), []
    vars(layer)["_apply"] = lambda function, recurse=True: calls.append(function) or layer
    layer.to(torch.float64).half().cpu()
    torch.nn.Sequential(layer).half()
    assert len(calls) == 4 and layer.weight.dtype == torch.float32


def test_a_write_is_seen_through_any_container():
    layer = torch.nn.Linear(2, 2)
    layer.nested = ({"sizes": [1, [2]]}, types.SimpleNamespace(gain=1.0))
    layer.table, layer.array, layer.flags = [torch.ones(2)], np.ones(2), {"a"}
    layer.config = diffusers.configuration_utils.FrozenDict(center=False)
    layer.text = transformers.CLIPTextConfig()
    for write in (
        lambda: layer.nested[0]["sizes"][1].append(3),
        lambda: layer.nested[0]["sizes"].reverse(),
        lambda: layer.nested[0].update(other=1),
        lambda: setattr(layer.nested[1], "gain", 2.0),
        lambda: layer.table[0].data.mul_(2),
        lambda: layer.array.fill(3),
        lambda: layer.flags.add("b"),
        lambda: setattr(layer.config, "center", True),
        lambda: setattr(layer.text, "eos_token_id", 2),
    ):
        described, watch = describe(layer), Watch(layer)
        assert watch.is_current()
        write()
        assert not watch.is_current() and describe(layer) != described


def test_a_write_is_seen_though_another_watch_saw_it_first():
    layer = torch.nn.Linear(2, 2)
    watch = Watch(layer)
    assert watch.is_current()
    Watch(torch.nn.Linear(2, 2))
    assert watch.is_current()
    layer.weight.data.add_(1)
    assert Watch(layer).is_current() and not watch.is_current()


@pytest.mark.parametrize("lend", [torch.Tensor.detach, lambda x: x.requires_grad_(False)])
def test_only_a_lent_weight_is_watched_by_value(lend):
    layer = torch.nn.Linear(2, 2)
    state, alias = layer.state_dict(), np.from_dlpack(lend(layer.weight))
    watch = Watch(layer)
    assert watch.is_current() and [id(x) for x, _ in watch._lent] == [id(layer.weight)]
    alias += 1
    assert not watch.is_current() and state["weight"][0, 0] == alias[0, 0]
