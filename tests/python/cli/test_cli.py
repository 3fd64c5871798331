import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from numpy.testing import assert_allclose, assert_array_equal

import ingot
from small_graphs import affine, affine_graph, affine_weights, rows


def test_compile_then_run(cli, backend):
    module, x = torch.nn.Linear(8, 4), torch.randn(5, 8)
    torch.export.save(
        torch.export.export(module, (x[:2],), dynamic_shapes=({0: torch.export.Dim("n")},)), "m.pt2"
    )
    np.save("x.npy", x)
    options = f"--target {backend['target']} --device {backend['device']} --precision fp16 --dim input_0=2:6"
    assert f"wrote m.ingot for {backend['target']}" in cli(f"compile m.pt2 {options}")
    assert "float32 [5, 4]" in cli(f"run m.ingot -i input=x.npy -o out.npz --device {backend['device']}")
    (y,) = np.load("out.npz").values()
    assert_allclose(y, module(x).detach(), atol=1e-2)

    cli(f"compile m.pt2 {options} --no-weights -o bare.ingot")
    assert "2 weights are not set" in cli(f"run bare.ingot -i input=x.npy --device {backend['device']}", 1)


def test_run_prints_and_takes_other_weights(cli):
    ingot.compile(affine_graph(), target="cpu").save("m.ingot")
    np.save("x.npy", rows(2))
    assert "total: float32 [2]\n[28. 92.]" in cli("run m.ingot -i x=x.npy")
    safetensors.numpy.save_file(affine_weights(1), "other.safetensors")
    cli("run m.ingot -i x=x.npy --weights other.safetensors -o out.npz")
    assert_array_equal(np.load("out.npz")["y"], affine(rows(2), affine_weights(1)))


def test_bfloat16_in_files(cli):
    graph = ingot.Graph()
    graph.output("y", graph.mul(graph.input("x", "bfloat16", [2]), 2))
    ingot.compile(graph, target="cpu").save("m.ingot")
    np.save("x.npy", [1.5, 1.001])
    assert "[3. 2.]" in cli("run m.ingot -i x=x.npy")
    assert "latency" in cli("bench m.ingot --runs 1")
    safetensors.torch.save_file({"x": (x := torch.randn(2).bfloat16())}, "x.safetensors")
    cli("run m.ingot -i x.safetensors -o y.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file("y.safetensors"), {"y": x * 2}, atol=0, rtol=0)
    cli("run m.ingot -i x.safetensors -o y.npy")
    assert_array_equal(np.load("y.npy"), x.float() * 2, strict=True)


@pytest.fixture
def difference(cli):
    graph = ingot.Graph()
    a, b = (graph.input(name, "int64", [2]) for name in "ab")
    graph.output("file", graph.sub(a, b))
    graph.output("less", graph.less(a, b))
    ingot.compile(graph, target="cpu").save("m.ingot")
    np.save("one.npy", [1, 1])
    np.savez("both.npz", a=[5, 0], b=[2, 3])
    safetensors.numpy.save_file({"a": np.array([9, 2]), "b": np.array([4, 4])}, "both.safetensors")


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ("-i both.npz", [3, -3]),
        ("-i both.safetensors", [5, -2]),
        ("-i both.npz -i b=one.npy", [4, -1]),
        ("-i a=both.safetensors -i b=both.npz", [7, -1]),
    ],
)
def test_tensor_files(cli, difference, inputs, expected):
    for path, load in [("out.npz", np.load), ("out.safetensors", safetensors.numpy.load_file)]:
        cli(f"run m.ingot {inputs} -o {path}")
        assert {name: x.tolist() for name, x in load(path).items()} == {
            "file": expected,
            "less": [False, True],
        }
    assert "b [2]" in cli(f"bench m.ingot {inputs} --runs 1")


def test_tensor_files_that_do_not_fit(cli, difference, tmp_path):
    assert "pass --input NAME=one.npy" in cli("run m.ingot -i one.npy", 1)
    assert "no tensor 'c'; it has ['a', 'b']" in cli("run m.ingot -i c=both.npz", 1)
    assert "outputs are ['file', 'less']" in cli("run m.ingot -i both.npz -o out.npy", 1)
    np.savez("objects.npz", a=np.array([{}]))
    assert "cannot read inputs from 'objects.npz'" in cli("run m.ingot -i objects.npz", 1)
    for name in ("both.npz", "both.safetensors"):
        assert f"cannot write 'none/{name}'" in cli(f"run m.ingot -i {name} -o none/{name}", 1)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
        assert f"cannot read inputs from '{name}'" in cli(f"run m.ingot -i {name}", 1)


def test_bench(cli, backend):
    ingot.compile(affine_graph(), **backend).save("m.ingot")
    np.save("x.npy", rows(1))
    command = f"bench m.ingot --device {backend['device']} --runs 3"
    assert "x [6, 8]" in cli(command)
    assert "x [1, 8]" in cli(f"{command} -i x=x.npy")
    assert "the median of 3" in cli(f"{command} --dim batch=2")
    assert "batch is 7, but the model was compiled for 0 to 6" in cli(f"{command} --dim batch=7", 1)
    assert "no dimension 'seq'" in cli(f"{command} --dim seq=7", 1)


def test_bench_with_sizes_that_depend_on_data(cli):
    class Positive(torch.nn.Module):
        def forward(self, x):
            return x[x > 0]

    ingot.compile(Positive(), (torch.randn(8),), target="cpu").save("m.ingot")
    assert "the median of 2" in cli("bench m.ingot --runs 2")


def test_made_up_inputs_that_cannot_be_ask_for_sizes(cli):
    graph = ingot.Graph()
    graph.output("y", graph.relu(graph.input("x", "float32", [graph.dim(name, 1, 2**24) for name in "ab"])))
    ingot.compile(graph, target="cpu").save("m.ingot")
    assert "choose sizes with --dim NAME=SIZE" in cli("bench m.ingot", 1)


def test_inspect(cli):
    model = ingot.compile(affine_graph(), target="sm_90", device="emulator")
    model.save("m.ingot")
    overview = cli("inspect m.ingot")
    for fact in ("sm_90", "batch: 0 to 6", "x: float32 [batch, 8]", "2 tensors, 36 elements", "fc: matmul"):
        assert fact in overview
    assert all(kernel.source in cli("inspect m.ingot --source") for kernel in model.kernels)
    assert cli("inspect m.ingot --source 2") == f"// Launch 2\n{model.kernels[1].source}\n"
    assert "has 2 launches" in cli("inspect m.ingot --source 3", 1)
    assert model.graph_text in cli("inspect m.ingot --graph")


def test_doctor(cli):
    report = cli("doctor")
    assert "NVRTC" in report
    assert "runs and is right" in report
    report = json.loads(cli("doctor --json"))
    assert report["works"]
    assert report["checks"]["cpu"] == {"ok": True, "text": "a small model compiles, runs and is right"}


def test_reports_as_json(cli):
    model = ingot.compile(affine_graph(), target="sm_90", device="emulator")
    model.save("m.ingot")
    contents = json.loads(cli("inspect m.ingot --json"))
    assert contents["dims"] == {"batch": [0, 6]}
    assert contents["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 8]}]
    assert contents["memory"]["arena"] == model.memory.arena
    assert [launch["layers"] for launch in contents["launches"]] == [["fc"], ["total"]]
    assert json.loads(cli("inspect m.ingot --graph --json")) == {"graph": model.graph_text}
    (source,) = json.loads(cli("inspect m.ingot --source 2 --json"))["sources"]
    assert source == {"launches": [2], "source": model.kernels[1].source}

    ingot.compile(affine_graph(), target="cpu").save("m.ingot")
    timing = json.loads(cli("bench m.ingot --runs 3 --dim batch=2 --json"))
    assert timing["inputs"] == {"x": [2, 8]}
    assert 0 < timing["latency_ms"]["min"] <= timing["latency_ms"]["median"] <= timing["latency_ms"]["max"]
    np.save("x.npy", rows(2) + np.float32([[0], [np.inf]]))
    _, total = json.loads(cli("run m.ingot -i x.npy --json"))["outputs"]
    assert total == {"name": "total", "dtype": "float32", "shape": [2], "values": [28, None]}


def test_dump_passes(cli, tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU())
    torch.export.save(torch.export.export(module, (torch.randn(5, 8),)), "m.pt2")
    command = "compile m.pt2 --target cpu --dump-passes a/b"
    report = json.loads(cli(f"{command} --precision fp16 --json"))
    assert report["bytes"] == (tmp_path / report["file"]).stat().st_size
    files = sorted((tmp_path / "a/b").iterdir())
    stages = [file.name[3:].removesuffix(".graph.txt") for file in files]
    texts = [file.read_text() for file in files]
    assert stages[0] == "import"
    assert stages[["float16" in text for text in texts].index(True)] == "convert_precision"
    assert stages[[" then " in text for text in texts].index(True)] == "fuse_epilogues"
    assert texts[-1] == ingot.load("m.ingot").graph_text

    (tmp_path / "a/b/00-notes.txt").touch()
    cli(command)
    names = sorted(file.name[3:].removesuffix(".graph.txt") for file in (tmp_path / "a/b").iterdir())
    only_for_fp16 = {"convert_precision", "check_overflow"}
    assert names == sorted([stage for stage in stages if stage not in only_for_fp16] + ["notes.txt"])
    assert "cannot dump passes into 'm.pt2'" in cli("compile m.pt2 --target cpu --dump-passes m.pt2", 1)


def test_dump_passes_writes_the_steps_after_each_of_their_passes(cli, tmp_path):
    layers = torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 8)
    torch.export.save(torch.export.export(torch.nn.Sequential(*layers), (torch.randn(5, 64),)), "m.pt2")
    cli("compile m.pt2 --target sm_90 --precision fp16 --dump-passes d")
    files = sorted((tmp_path / "d").iterdir())
    steps = {x.name[3:].removesuffix(".steps.txt"): x.read_text() for x in files if ".steps." in x.name}
    assert list(steps) == [
        *("lower", "fuse_gates", "fold_norms", "fuse_squeeze_excite", "fuse_row_statistics"),
        *(
            "fuse_norm_inputs",
            "fuse_quantizers",
            "store_cell_moments",
            "fuse_pools",
            "chain_matmuls",
            "fuse_cache_steps",
            "share_key_heads",
        ),
        *(
            "stream_weights",
            "fuse_prologues",
            "split_keys",
            "split_ranges",
            "project_attention",
            "group_steps",
        ),
        *("refine_ranges", "split_sums", "commit_states", "prefetch_weights", "alternate_directions", "tune"),
    ]
    assert all(".graph." in file.name for file in files[: -len(steps)])
    assert next(name for name, text in steps.items() if "\n  norm (" not in text) == "fold_norms"
    assert next(name for name, text in steps.items() if "candidates" in text) == "split_ranges"
    assert steps["tune"].count("\nrun ") == len(ingot.load("m.ingot").kernels)


def test_failures_are_one_line(cli):
    ingot.compile(affine_graph(), target="cpu").save("m.ingot")
    assert cli("run none.ingot", 1) == "ingot: cannot read 'none.ingot': No such file or directory\n"
    assert "inputs are ['x']" in cli("run m.ingot", 1)
    assert "cannot read input 'x' from 'm.ingot'" in cli("run m.ingot -i x=m.ingot", 1)
    assert "would replace the model 'm.ingot'" in cli("profile m.ingot --trace m.ingot", 1)
    assert "'.'" in cli("compile . --target cpu", 1)
    assert "none.pt2" in cli("compile none.pt2 --target cpu", 1)
    assert "cannot read 'm.onnx': No such file" in cli("compile m.onnx --target cpu", 1)


def test_remedies_name_flags(cli):
    shapes = ({0: torch.export.Dim("n", min=4)},)
    program = torch.export.export(torch.nn.Linear(8, 4), (torch.randn(5, 8),), dynamic_shapes=shapes)
    torch.export.save(program, "m.pt2")
    command = "compile m.pt2 --target cpu"
    assert "pass --dim input_0=1:64 with" in cli(command, 1)
    assert "--dim can only narrow" in cli(f"{command} --dim input_0=1:8", 1)
    assert "--dim input_0 is (8, 4); give MIN:MAX" in cli(f"{command} --dim input_0=8:4", 1)
    command += " --dim input_0=4:8"
    assert "--dim names ['n']" in cli(f"{command} --dim n=4:8", 1)
    assert "give --precision fp16" in cli(f"{command} --keep-fp32 a", 1)
    assert "--keep-fp32 names 'a'" in cli(f"{command} --keep-fp32 a --precision fp16", 1)
    cli(f"{command} --no-weights")
    assert "pass them with --weights" in cli("bench m.ingot", 1)


def test_usage_errors():
    command = [sys.executable, "-m", "ingot", "compile", "m.pt2", "--dim", "batch"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "'batch' should look like NAME=MIN:MAX" in result.stderr
