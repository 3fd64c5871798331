"""Large kernels start at the end of a tensor that the one before them wrote last."""

import json
import re

import pytest
import torch.nn.functional as F
from safetensors import safe_open
from torch.export import Dim

from backends import AMPERE, CDNA, HOPPER
from harness import UNTIMED, Case, randn


def chain(before, **options):
    def function(x, w):
        for _ in range(before):
            x = F.linear(x, w).relu()
        heads = x.unflatten(-1, (-1, 40)).transpose(1, 2)
        x = F.linear(F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2), w)
        return F.layer_norm(x, (80,))

    return Case(function, [randn(7, 151, 80)], [randn(80, 80) / 9], **options)


def going_backwards(model, path):
    """The kinds of kernel that do, at any size."""
    model.save(path)
    kinds = set()
    with safe_open(path, "numpy") as file:
        (plan,) = json.loads(file.metadata()["ingot.plans"])
        for launch in plan["run"]:
            kernel = plan["kernels"][launch["kernel"]]
            field = re.search(
                rb"backwards\(\) const { return s(\d+)", file.get_tensor(kernel["source"]).tobytes()
            )
            integers = [each["value"] for each in launch["arguments"] if each["kind"] == "integer"]
            if field and int(integers[int(field[1])]):
                kinds.add(kernel["name"].split("_")[1])
    return kinds


@pytest.mark.parametrize(("before", "kinds"), [(1, {"attention", "norm"}), (2, {"matmul"})])
@pytest.mark.parametrize("hopper", HOPPER)
def test_large_tensors_are_read_from_their_newer_end(hopper, before, kinds, tmp_path):
    model = chain(before, dynamic=[{0: Dim("batch", min=7, max=400)}]).check(hopper)
    assert going_backwards(model, tmp_path / "model.ingot") == kinds


@pytest.mark.parametrize("backend", AMPERE + CDNA)
def test_the_norm_turns_on_other_targets_too(backend, tmp_path):
    model = chain(1, dynamic=[{0: Dim("batch", min=7, max=400)}]).check(backend)
    assert going_backwards(model, tmp_path / "model.ingot") == {"norm"}


def test_small_tensors_stay_in_the_cache_anyway(tmp_path):
    assert not going_backwards(chain(2).compile(UNTIMED), tmp_path / "model.ingot")
