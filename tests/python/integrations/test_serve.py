"""`ingot serve` as a program. Ray runs only in a network namespace that has nothing but loopback."""

import argparse
import ast
import importlib.util
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ingot
from ingot._integrations.serve import cluster, command

SCENARIOS = Path(__file__).parents[1] / "support/serve_scenarios.py"
BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


def need(*modules):
    for name in modules:
        if not importlib.util.find_spec(name):
            pytest.skip(f"needs {name}")


def play(scenario, folder):
    need("ray", "starlette", "psutil", "tritonclient", "geventhttpclient")
    isolated = runpy.run_path(str(BENCHMARKS / "serving.py"))["ISOLATED"]
    if not shutil.which(isolated[0]) or subprocess.run([*isolated, "true"]).returncode != 0:
        pytest.skip("needs a network namespace, which unshare cannot make here")
    path = os.pathsep.join([str(BENCHMARKS), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path}
    if environment.pop("PYTHONDONTWRITEBYTECODE", None):  # each of a dozen processes would compile Ray anew
        environment["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    result = subprocess.run(
        [*isolated, sys.executable, SCENARIOS, scenario, folder],
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr[-6000:]


def test_tritonclient_gets_right_answers_while_a_replica_dies(tmp_path):
    """In the same start: all sockets are on loopback, bodies have a limit, and SIGTERM leaves no process."""
    play("local", tmp_path)


@pytest.mark.full
def test_joining_a_cluster_and_ctrl_c(tmp_path):
    play("joined", tmp_path)


@pytest.mark.full
def test_the_example_embeds_a_data_set(tmp_path):
    need("pyarrow", "pandas", "tokenizers", "onnx")
    import onnx.parser
    import pyarrow.parquet
    import tokenizers

    table = np.random.default_rng(0).standard_normal((10, 4), np.float32)
    ids = "int64[batch_size, sequence_length]"
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        embed ({ids} input_ids, {ids} attention_mask, {ids} token_type_ids)
          => (float[batch_size, sequence_length, 4] tokens) {{ tokens = Gather(table, input_ids) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    (tmp_path / "onnx").mkdir()
    onnx.save(model, tmp_path / "onnx" / "model.onnx")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(10)}, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    texts = [" ".join(str(number)) for number in range(10, 210)]
    (tmp_path / "texts.txt").write_text("\n".join(texts))

    play("example", tmp_path)
    rows = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    assert sorted(row["text"] for row in rows) == sorted(texts)
    for row in rows:
        total = table[[int(word) for word in row["text"].split()]].sum(0)
        np.testing.assert_allclose(row["embedding"], total / np.linalg.norm(total), atol=1e-5)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """For failures that must come before Ray starts."""
    graph = ingot.Graph()
    graph.output("y", graph.relu(graph.input("x", "float32", [2])))
    ingot.compile(graph, target="cpu").save(tmp_path / "m.ingot")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "connected", lambda address: pytest.fail("it would start Ray"))
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return lambda *arguments: command.run(parser.parse_args(arguments))


def test_bad_files_and_names_are_refused(serve):
    Path("text.ingot").write_text("not a model")
    for arguments, cause in [
        (["absent.ingot"], "absent.ingot"),
        (["text.ingot"], "text.ingot"),
        (["m.ingot", "--weights", "absent.safetensors"], "absent.safetensors"),
        (["m.ingot", "--name", "a/b"], "give a --name"),
    ]:
        with pytest.raises(ingot.Error, match=cause):
            serve(*arguments)


@pytest.mark.parametrize("flag", ["--port=0", "--replicas=0", "--timeout=nan", "--max-queue=x", "--prefix=a"])
def test_bad_options_are_wrong_usage(serve, flag):
    with pytest.raises(SystemExit, match="2"):
        serve("m.ingot", flag)


def test_a_port_in_use_is_named(serve, monkeypatch):
    monkeypatch.setattr(cluster, "require_ray", lambda: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ingot.Error, match=f":{port}: Address already in use; give another --port"):
            serve("m.ingot", "--port", str(port))


def test_without_ray_the_extra_is_named(serve, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ingot.Error, match=r"ingot-compiler\[serve\]"):
        serve("m.ingot")


def test_the_command_imports_without_ray():
    check = "import sys, ingot._integrations.serve.command; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_replicas_fit_the_devices():
    free = {"CPU": 2.0, "GPU": 4.0}
    assert cluster.place("sm_90", None, free) == (4, {"num_cpus": 0, "num_gpus": 1})
    assert cluster.place("sm_90", 9, free) == (9, {"num_cpus": 0, "num_gpus": 0.3333})
    assert cluster.place("cpu", None, free) == (1, {"num_cpus": 1})
    with pytest.raises(ingot.DeviceError, match="for sm_80, but Ray finds no free GPU"):
        cluster.place("sm_80", 1, {"CPU": 2.0})


def test_ray_still_opens_the_port_of_a_replica_through_the_name_that_is_patched():
    """Ray is read, not imported: it takes its settings at import."""
    need("ray")
    source = Path(importlib.util.find_spec("ray").origin).with_name("serve") / "_private/replica.py"
    calls = [node for node in ast.walk(ast.parse(source.read_text())) if isinstance(node, ast.Call)]
    opening = [ast.unparse(call) for call in calls if re.search(r"add_\w*port", ast.unparse(call.func))]
    assert [call for call in opening if "[::]:0" in call] == [
        "add_port_to_grpc_server(self._server, '[::]:0')"
    ]
