"""The files that commands read and write: checkpoints, odd names and types, and outputs that are inputs."""

import json
import os
import resource
import shutil
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import ingot
from ingot._integrations.serve.source import Source
from small_graphs import affine, affine_graph, affine_weights, rows

NEW = affine_weights(1)
SHARDS = {"fc.weight": "model-00001-of-00002.safetensors", "fc.bias": "model-00002-of-00002.safetensors"}


@pytest.fixture(autouse=True)
def _files(cli):
    """m.ingot, x.npy, m.onnx with m.data, and NEW as a sharded checkpoint."""
    ingot.compile(affine_graph(), target="cpu").save("m.ingot")
    np.save("x.npy", rows(2))
    source = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]>m (float[batch, 8] x) => (float[batch, 8] y) {y = Mul(x, w)}'
    )
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.full(8, 2, np.float32), "w"))
    onnx.save(source, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    os.mkdir("shards")
    for name, shard in SHARDS.items():
        safetensors.numpy.save_file({name: NEW[name]}, f"shards/{shard}")
    Path("shards/model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": SHARDS}))


def result(cli, arguments):
    return json.loads(cli(f"run m.ingot {arguments} --json"))["outputs"][0]["values"]


def test_every_way_to_give_a_sharded_checkpoint(cli):
    files = [f"shards/{shard}" for shard in SHARDS.values()]
    safetensors.numpy.save_file(affine_weights(2), "base.safetensors")
    shutil.copytree("shards", "bare", ignore=shutil.ignore_patterns("*.json"))
    safetensors.numpy.save_file({"other": np.ones(1)}, "shards/optimizer.safetensors")
    ingot.load("m.ingot").save("m.ingot", weights=False)
    for paths in (
        files,
        ["shards"],
        ["shards/model.safetensors.index.json"],
        ["bare/"],
        ["base.safetensors", "bare"],
    ):
        flags = " ".join(f"--weights {path}" for path in paths)
        assert_array_equal(result(cli, f"-i x.npy {flags}"), affine(rows(2), NEW))
        assert_array_equal(Source.read("m.ingot", paths).load()(rows(2))[0], affine(rows(2), NEW))
        assert "Every output is within" in cli(f"verify m.ingot {flags}")


def test_a_checkpoint_with_a_fault_sets_nothing():
    model, last = ingot.load("m.ingot"), Path("shards", SHARDS["fc.bias"])
    source = Source.read("m.ingot", ["shards"])

    def refused(path, message):
        with pytest.raises(ingot.Error, match=message):
            model.set_weights(path)
        assert_array_equal(model(rows(2))[0], affine(rows(2)))

    safetensors.numpy.save_file({"fc.bias": NEW["fc.bias"] + 1}, last)
    with pytest.raises(ingot.FileError, match="not the file that the server started with"):
        source.load()
    safetensors.numpy.save_file({"fc.bias": np.ones(5, np.float32)}, last)
    refused("shards", r"'fc\.bias' has shape \[5\]")
    safetensors.numpy.save_file({"fc.weight": NEW["fc.weight"]}, last)
    refused("shards", r"lacks the tensor 'fc\.bias'")
    Path("shards/model.safetensors.index.json").rename("shards/config.json")
    refused("shards", r"both .* hold 'fc\.weight'")
    last.unlink()
    refused("shards", "only 1 of the 2 shards")
    refused(".", r"holds no \.safetensors file")
    Path("config.json").write_text("{}")
    refused("config.json", "as a checkpoint's index")
    Path("config.json").write_text("{,}")
    refused("config.json", "not valid JSON, at byte 2")
    np.savez("weights.npz", **NEW)
    refused("weights.npz", "it is a zip archive")


@pytest.mark.parametrize(
    "command",
    [
        "compile m.onnx --dim batch=1:4 -o m.onnx",
        "compile m.onnx --dim batch=1:4 -o m.data",
        "compile m.onnx --dim batch=1:4 -o hard",
        "run m.ingot -i x.npy -o m.ingot",
        "run m.ingot -i x.npy -o shards/../soft",
        "run m.ingot -i x.npy -o m.onnx",
        "run m.ingot -i x=x.npy -o ./x.npy",
        f"run m.ingot -i x.npy --weights shards -o shards/{SHARDS['fc.bias']}",
        "profile m.ingot -i x.npy --trace x.npy",
        "profile m.ingot --weights shards --trace shards/model.safetensors.index.json",
        "inspect m.ingot --html soft",
        "inspect m.ingot --profile x.npy --html x.npy",
    ],
)
def test_an_output_never_replaces_an_input(cli, command):
    os.link("m.onnx", "hard")
    os.symlink("m.ingot", "soft")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert "would replace" in cli(command, 1)
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("run m.ingot -i x.npy -o", "y.npz"),
        ("run m.ingot -i x.npy -o", "y.safetensors"),
        ("inspect m.ingot --html", "page.html"),
    ],
)
def test_an_output_is_whole_and_keeps_its_mode_and_link(cli, command, name):
    (real := Path("real")).write_bytes(b"old")
    real.chmod(0o600)
    os.symlink(real, name)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        complaint = cli(f"{command} {name}", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in complaint and real.read_bytes() == b"old"
    cli(f"{command} {name}")
    assert os.path.islink(name) and real.stat().st_size > 50 and real.stat().st_mode & 0o777 == 0o600
    cli(f"{command} {os.devnull}")


def test_suffixes_in_capitals(cli):
    os.rename("m.onnx", "M.ONNX")
    with open("X.NPZ", "wb") as file:
        np.savez(file, x=rows(2))
    cli("compile M.ONNX --dim batch=1:4 --target cpu")
    cli("run M.ingot -i X.NPZ -o Y.NPY")
    cli("run M.ingot -i Y.NPY -o Z.SafeTensors")
    assert_array_equal(np.load("Y.NPY"), 2 * rows(2))
    assert_array_equal(safetensors.numpy.load_file("Z.SafeTensors")["y"], 4 * rows(2))
    assert "Every output is within" in cli("verify M.ONNX -i X.NPZ --target cpu")


def test_paths_with_an_equals_sign(cli):
    for folder in ("lr=0.1", "x=1"):
        os.mkdir(folder)
        np.savez(f"{folder}/x.npz", x=rows(3))
        for text in (f"./{folder}/x.npz", f"{folder}/x.npz", f"x={folder}/x.npz"):
            assert_array_equal(result(cli, f"-i {text}"), affine(rows(3)))
    assert "'./lr=0.2/x.npz'" in cli("run m.ingot -i ./lr=0.2/x.npz", 1)
    assert "['y'] were given" in cli("run m.ingot -i y=x.npy", 1)


def test_other_byte_orders_layouts_and_headers(cli):
    np.save("big.npy", np.asfortranarray(rows(2).astype(">f4")))
    np.savez_compressed("big.npz", x=rows(2).astype(">f4"))
    for name, tensors in {"x": {"x": rows(2)}, "w": NEW}.items():
        whole = safetensors.numpy.save(tensors)
        end = 8 + int.from_bytes(whole[:8], "little")
        header = json.dumps({"__metadata__": None, **json.loads(whole[8:end])}).encode()
        Path(f"{name}.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + whole[end:])
    for path in ("big.npy", "big.npz", "x.safetensors"):
        assert_array_equal(result(cli, f"-i {path} --weights w.safetensors"), affine(rows(2), NEW))


def test_numpys_bfloat16(cli):
    graph = ingot.Graph()
    x = graph.input("x", "bfloat16", [2, 8])
    graph.output("y", graph.add(x, x))
    ingot.compile(graph, target="cpu").save("m.ingot")
    np.save("x.npy", rows(2).astype(ml_dtypes.bfloat16))
    np.savez("x.npz", x=rows(2).astype(ml_dtypes.bfloat16))
    for path in ("x.npy", "x.npz"):
        assert_array_equal(result(cli, f"-i {path}"), 2 * rows(2))


def test_a_file_of_the_wrong_kind_gets_one_line(cli):
    import torch

    layer = torch.nn.Linear(2, 2)
    torch.save(layer.state_dict(), "weights.pth")
    with zipfile.ZipFile("script.pt", "w") as archive:
        archive.writestr("script/data.pkl", b""), archive.writestr("script/constants.pkl", b"")
    shutil.copy("x.npy", "damaged.pt2")
    for command, advice in {
        "compile weights.pth": "weights but no graph; load it into its module",
        f"compile shards/{SHARDS['fc.bias']}": "weights but no graph",
        "compile script.pt": "it is TorchScript",
        "compile m.ingot": "it is compiled already",
        "compile damaged.pt2": "copy it again",
        "verify m.ingot --source weights.pth": "weights but no graph",
        "run m.ingot -i x.npy --weights weights.pth": "as from torch.save",
        **{
            f"{name} m.onnx": "first run: ingot compile m.onnx"
            for name in ("run", "bench", "profile", "inspect")
        },
    }.items():
        (line,) = cli(command, 1).splitlines()
        assert advice in line, command


def test_verify_takes_a_sources_bounds_from_the_call(cli):
    for arguments, batch in {"-i x.npy": 2, "-i x=x.npy": 2, "--dim batch=5": 5}.items():
        report = json.loads(cli(f"verify m.onnx --target cpu {arguments} --json"))
        assert report["ok"] and report["inputs"] == {"x": [batch, 8]}
    assert "--dim batch=1:64" in cli("verify m.onnx --target cpu", 1)
