"""Saving and loading. tests/cpp/test_plan.cpp damages files byte by byte."""

import json
import resource

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_array_equal

import ingot
from small_graphs import affine, affine_graph, affine_weights, rows


def test_a_loaded_model_is_the_saved_one(backend, tmp_path):
    path, weights = tmp_path / "m.ingot", affine_weights(1)
    model = ingot.compile(affine_graph(), **backend)
    model.set_weights(weights)
    model.save(path)
    first = path.read_bytes()
    loaded = ingot.load(path, device=backend["device"])
    for field in ("target", "device", "inputs", "outputs", "dims", "kernels", "memory", "graph_text"):
        assert getattr(loaded, field) == getattr(model, field)
    loaded.save(path)  # over the file that it has mapped
    assert path.read_bytes() == first
    path.unlink()
    assert_array_equal(loaded(rows(3))[0], affine(rows(3), weights))


def test_it_is_a_safetensors_file(tmp_path):
    ingot.compile(affine_graph(), target="sm_90", device="emulator").save(tmp_path / "m.ingot")
    with safetensors.safe_open(tmp_path / "m.ingot", "numpy") as file:
        assert_array_equal(file.get_tensor("fc.weight"), affine_weights()["fc.weight"])
        assert file.metadata()["ingot.format"] == "1"
        (plan,) = json.loads(file.metadata()["ingot.plans"])
        assert plan["target"] == "sm_90"
        assert all(file.get_tensor(k["binary"]).tobytes().startswith(b"\x7fELF") for k in plan["kernels"])


def test_what_is_no_model_is_refused(tmp_path):
    ingot.compile(affine_graph(), target="cpu").save(tmp_path / "m.ingot")
    whole = (tmp_path / "m.ingot").read_bytes()
    weight = affine_weights()["fc.weight"].tobytes()
    contents = {
        b"": "it has only 0 bytes",
        b"PK\3\4" * 100: "not in the safetensors format",
        whole[:-1]: "cut short",
        whole.replace(weight, weight[::-1]): r"tensor 'fc\.weight' is damaged",
        safetensors.numpy.save({"w": np.ones(1)}): "no compiled model; if these are weights, pass the path",
    }
    for content, message in contents.items():
        (tmp_path / "bad.ingot").write_bytes(content)
        with pytest.raises(ingot.FileError, match=rf"bad\.ingot': .*{message}"):
            ingot.load(tmp_path / "bad.ingot")
    for path, message in {
        tmp_path / "none": "No such file",
        tmp_path: "not a regular file",
        3: "a path",
    }.items():
        with pytest.raises(ingot.FileError, match=message):
            ingot.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path):
    model, path = ingot.compile(affine_graph(), target="cpu"), tmp_path / "m.ingot"
    with pytest.raises(ingot.FileError, match="No such file or directory"):
        model.save(tmp_path / "missing" / "m.ingot")
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(ingot.FileError, match="File too large"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("m.ingot", b"old")]
