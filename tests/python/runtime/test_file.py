"""Saving and loading. tests/cpp/test_plan.cpp damages files byte by byte."""

import copy
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import ingot
from backends import BACKENDS, HOPPER
from small_graphs import affine, affine_graph, affine_weights, rows

FIXTURES = Path(__file__).parents[2] / "fixtures"
WITH_STATE = [folder for folder in sorted(FIXTURES.glob("format*")) if folder.name != "format1"]


def test_a_loaded_model_is_the_saved_one(backend, tmp_path):
    path, weights = tmp_path / "m.ingot", affine_weights(1)
    model = ingot.compile(affine_graph(), **backend)
    model.set_weights(weights)
    model.save(path)
    first = path.read_bytes()
    loaded = ingot.load(path, device=backend["device"])
    for field in ("target", "device", "inputs", "outputs", "dims", "kernels", "memory", "graph_text"):
        assert getattr(loaded, field) == getattr(model, field)
    loaded.save(path)
    assert path.read_bytes() == first
    path.unlink()
    assert_array_equal(loaded(rows(3))[0], affine(rows(3), weights))


@pytest.mark.emulates("gfx942")
@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format*")), ids=lambda folder: folder.name)
def test_stored_files_still_run(folder, backend):
    model = ingot.load(folder / f"{backend['target']}.ingot", backend["device"])
    stored = np.load(folder / "pytorch.npz")
    for batch in (3, 1):
        results = model(stored["ids"][:batch], image=stored["image"][:batch])
        for name in ("tags", "features"):
            expected = stored[name][:batch]
            assert_allclose(results[name], expected, atol=3e-3 * np.abs(expected).max())
    with pytest.raises(ingot.InputError, match="'words'"):
        model(stored["ids"] + 24, stored["image"])
    model.set_weights({"head.weight": np.zeros((24, 64), np.float32), "head.bias": np.ones(24, np.float32)})
    assert_array_equal(model(stored["ids"], stored["image"])["tags"], 1)


@pytest.mark.parametrize("backend", [BACKENDS[0], *HOPPER])
@pytest.mark.parametrize("folder", WITH_STATE, ids=lambda folder: folder.name)
def test_stored_files_still_keep_state(folder, backend):
    model = ingot.load(folder / f"stream_{backend['target']}.ingot", backend["device"])
    stored = np.load(folder / "stream.npz")
    for _ in range(2):
        assert_allclose([model(x) for x in stored["inputs"]], stored["outputs"], atol=1e-5)
        model.reset()


@pytest.mark.parametrize("backend", [BACKENDS[0], *HOPPER])
@pytest.mark.parametrize("folder", WITH_STATE, ids=lambda folder: folder.name)
def test_stored_files_still_generate(folder, backend):
    model = ingot.load(folder / f"generator_{backend['target']}.ingot", backend["device"])
    stored = np.load(folder / "generator.npz")
    sequences, mask, expected = stored["sequences"], stored["mask"], stored["logits"]
    prompt = sequences[:, :4]
    # Each of these takes another entry to choose its tokens, and leaves only the likeliest.
    for settings in ({}, {"do_sample": True, "top_k": 1}, {"do_sample": True, "top_k": 0, "top_p": 0.0}):
        assert_array_equal(model.generate(prompt, attention_mask=mask, **settings), sequences)
    model.reset()
    logits = [model.entry("prefill")(prompt, mask), model.entry("decode")(sequences[:, 4:5])]
    assert_allclose(logits, expected[:2], atol=5e-3 * np.abs(expected).max())


@pytest.mark.parametrize("backend", BACKENDS[:3])
def test_a_model_is_unaffected_by_what_happens_to_its_files(backend, tmp_path):
    path, checkpoint, weights = tmp_path / "m.ingot", tmp_path / "w.safetensors", affine_weights()
    other = ingot.compile(affine_graph(), **backend)
    other.save(path)
    model = ingot.load(path, backend["device"])
    other.set_weights(affine_weights(1))
    other.save(tmp_path / "other.ingot")
    for contents in ((tmp_path / "other.ingot").read_bytes(), b""):
        path.write_bytes(contents)  # in place, as cp does
        assert_array_equal(model(rows(2))[0], affine(rows(2), weights))
        weights["fc.bias"] += 1
        safetensors.numpy.save_file({"fc.bias": weights["fc.bias"]}, checkpoint)
        model.set_weights(checkpoint)
        checkpoint.write_bytes(b"")
        model.save(tmp_path / "copy.ingot")
        for each in (model, ingot.load(tmp_path / "copy.ingot", backend["device"])):
            assert_array_equal(each(rows(2))[0], affine(rows(2), weights))


def test_saving_keeps_modes_owners_and_links(tmp_path):
    model, real = ingot.compile(affine_graph(), target="cpu"), tmp_path / "store" / ("m" * 249 + ".ingot")
    real.parent.mkdir()
    (tmp_path / "latest").symlink_to(real.relative_to(tmp_path))
    (link := tmp_path / "store" / "link").symlink_to("../latest")
    model.save(link)  # while it dangles
    owner = (12345, 54321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for mode in (0o600, 0o664):
        real.write_bytes(b"old")
        os.chown(real, *owner)
        real.chmod(mode)
        model.save(link)
        status = real.stat()
        assert (status.st_mode & 0o777, status.st_uid, status.st_gid) == (mode, *owner)
        assert link.is_symlink() and (tmp_path / "latest").is_symlink()
        assert_array_equal(ingot.load(real)(rows(1))[0], affine(rows(1)))
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ingot.FileError, match="Too many levels of symbolic links"):
        model.save(tmp_path / "loop")


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_write_protected_file_is_not_replaced(tmp_path):
    (path := tmp_path / "m.ingot").write_bytes(b"old")
    path.chmod(0o444)
    with pytest.raises(ingot.FileError, match="Permission denied"):
        ingot.compile(affine_graph(), target="cpu").save(path)
    assert path.read_bytes() == b"old"


def test_pickling_says_what_to_do():
    model = ingot.compile(affine_graph(), target="cpu")
    for action in (pickle.dumps, copy.deepcopy):
        with pytest.raises(ingot.FileError, match=r"model\.save\(path\), and call ingot\.load"):
            action(model)
    assert_array_equal(copy.copy(model)(rows(1))[0], affine(rows(1)))


def test_it_is_a_safetensors_file(tmp_path):
    ingot.compile(affine_graph(), target="sm_90", device="emulator").save(tmp_path / "m.ingot")
    with safetensors.safe_open(tmp_path / "m.ingot", "numpy") as file:
        assert_array_equal(file.get_tensor("fc.weight"), affine_weights()["fc.weight"])
        assert file.metadata()["ingot.format"] == "2"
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


KILLED_WHILE_SAVING = """
import resource, signal, sys, ingot
model = ingot.load(sys.argv[1])
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
model.save(sys.argv[2])
"""


def test_a_killed_save_leaves_the_old_file(tmp_path):
    (path := tmp_path / "m.ingot").write_bytes(b"old")
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, FIXTURES / "format1/cpu.ingot", path]
    assert subprocess.run(command).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == b"old"
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:  # this file system has no unnamed files, so a .partial one stays
        return
    assert list(tmp_path.iterdir()) == [path]
