"""What test_serve.py runs in a network namespace: `python serve_scenarios.py NAME FOLDER`."""

import contextlib
import http.client
import ipaddress
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
import tritonclient.http as triton
from serving import SERVE, raise_loopback, server
from tritonclient.utils import InferenceServerException

import ingot

TABLE = np.random.default_rng(0).standard_normal((50, 8), np.float32)


def saved_model(folder):
    graph = ingot.Graph()
    batch = graph.dim("batch", 1, 16)
    ids = graph.input("ids", "int64", [batch, graph.dim("seq", 1, 8)])
    scale = graph.input("scale", "bfloat16", [batch, 1])
    graph.set_layer("words")
    words = graph.embedding(ids, graph.weight("table", TABLE))
    is_word = graph.cast(graph.cast(graph.reshape(ids, [*ids.shape, 1]), "bool"), "float32")  # 0 is padding
    total = graph.sum(graph.mul(words, is_word), [1])
    graph.output("y", graph.mul(total, graph.cast(scale, "float32")))
    graph.output("half", graph.cast(scale, "float16"))
    graph.output("twice", graph.mul(scale, 2))
    ingot.compile(graph, target="cpu").save(folder / "bag.ingot")
    return folder / "bag.ingot"


def connect(url="127.0.0.1:8000"):
    return triton.InferenceServerClient(url, connection_timeout=240, network_timeout=240)


def ask(client, random, name="bag", *, length=None, faulty=False, binary=True, **options):
    """Checks one answer, and gives how many requests shared its run."""
    ids = random.integers(1, 50, (random.integers(1, 3), length or random.integers(1, 9)))
    ids[-1, -1] += 50 * faulty
    scale = random.integers(1, 9, (len(ids), 1)).astype(ml_dtypes.bfloat16)
    inputs = [
        triton.InferInput("scale", list(scale.shape), "BF16").set_data_from_numpy(scale),
        triton.InferInput("ids", list(ids.shape), "INT64").set_data_from_numpy(ids, binary_data=binary),
    ]
    wanted = None if binary else [triton.InferRequestedOutput("y", binary_data=False)]
    result = client.infer(name, inputs, outputs=wanted, request_id=(own := str(random.random())), **options)
    assert result.get_response()["id"] == own
    np.testing.assert_allclose(result.as_numpy("y"), TABLE[ids].sum(1) * scale.astype("f"), atol=1e-4)
    if binary:
        np.testing.assert_array_equal(result.as_numpy("half"), scale.astype(np.float16), strict=True)
        np.testing.assert_array_equal(result.as_numpy("twice"), scale + scale, strict=True)
    else:
        assert result.as_numpy("half") is None
    return result.get_response()["parameters"]["batched_requests"]


def others():
    """The namespace has no processes but this one and the server's."""
    found = []
    for process in psutil.process_iter(["status", "cmdline"]):
        if process.pid != os.getpid() and process.info["status"] != psutil.STATUS_ZOMBIE:
            found.append((process, " ".join(process.info["cmdline"] or [])))
    return found


def replicas(kind="Replica"):
    return [process for process, title in others() if re.match(rf"ray::ServeReplica:bag:{kind}\b", title)]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def check_sockets():
    listening = [x for x in psutil.net_connections() if x.status == psutil.CONN_LISTEN]
    assert any(x.laddr == ("127.0.0.1", 8000) for x in listening)
    exposed = [
        x for x in listening if not ipaddress.ip_address(x.laddr.ip.removeprefix("::ffff:")).is_loopback
    ]
    assert not exposed


def attempts_to_leave():
    """The namespace has no route out, and the kernel counts who asks for one."""
    names, values = Path("/proc/net/snmp").read_text().splitlines()[:2]
    return int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])


def check_limits():
    for body in (bytes(2 << 20), iter([bytes(1 << 16)] * 32)):  # the second goes in chunks
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", 8000, timeout=120)) as connection:
            connection.request("POST", "/v2/models/bag/infer", body)
            response = connection.getresponse()
            assert response.status == 413 and b"limit of 1048576 bytes" in response.read()


def check_clients_while_a_replica_dies():
    """Each client has a length of its own, so those that share a run are padded."""
    mates, done = [], threading.Event()

    def client(seed):
        random = np.random.default_rng(seed)
        with connect() as connection:
            while not done.is_set():
                if seed == 0:
                    with pytest.raises(InferenceServerException, match=r"\[400\].*words"):
                        ask(connection, random, faulty=True)
                else:
                    mates.append(ask(connection, random, length=seed, binary=seed % 2 == 0))

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, seed) for seed in range(8)]

        def until(condition):
            wait_until(lambda: condition() or any(x.done() for x in clients))

        try:
            until(lambda: len(mates) > 50 and max(mates) > 1)
            victim, _ = replicas()
            victim.kill()
            enough = len(mates) + 100
            until(lambda: len(mates) > enough)
        finally:
            done.set()
        for x in clients:
            x.result()
    wait_until(lambda: len(set(replicas()) - {victim}) == 2)


def local(folder):
    flags = ["--replicas", 2, "--max-body-mb", 1, "--batch-wait-ms", 20, "--timeout", 200]
    with server(saved_model(folder), *flags) as (process, printed), connect() as client:
        assert "batching up to 16 rows along 'batch', padded along 'seq'" in printed
        assert "Ray is at 127.0.0.1:" in printed
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("bag", "1")
        assert not client.is_model_ready("other")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data", "model_configuration"]
        config = client.get_model_config("bag")
        assert (config["max_batch_size"], config["input"][0]["dims"]) == (16, [-1])
        assert client.get_model_metadata("bag")["inputs"][1] == {
            "name": "scale",
            "datatype": "BF16",
            "shape": [-1, 1],
        }
        for algorithm in (None, "gzip", "deflate"):
            ask(client, np.random.default_rng(0), request_compression_algorithm=algorithm)
        check_sockets()
        check_limits()
        check_clients_while_a_replica_dies()
        process.terminate()
        assert process.wait(120) == 0
        assert not others()


def joined(folder):
    """A second model joins the first one's cluster and leaves it; the first loses its only replica."""
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex())
    path, random = saved_model(folder), np.random.default_rng(0)
    with server(path) as (process, printed), connect() as client:
        joining = [str(path), "--address", re.search(r"Ray is at (\S+)", printed)[1]]
        with server(*joining, "--name", "second", "--prefix", "/b"), connect("127.0.0.1:8000/b") as second:
            ask(second, random, "second")
        for flags, cause in [
            ([], "already serves an application 'bag'"),
            (["--name", "c", "--prefix", "/c", "--weights", __file__], "cannot serve .*serve_scenarios.py"),
        ]:
            failed = subprocess.run([*SERVE, *joining, *flags], capture_output=True, text=True, timeout=240)
            assert failed.returncode == 1 and re.search(cause, failed.stderr.splitlines()[-1]), failed.stderr
        (victim,) = replicas()
        victim.kill()
        ask(client, random)
        os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C does
        assert process.wait(120) == 0
        assert not others()


def example(folder):
    script = Path(__file__).parents[3] / "examples" / "embed_dataset.py"
    subprocess.run(
        [sys.executable, script, folder / "texts.txt", folder / "out", "--model", folder], check=True
    )


if __name__ == "__main__":
    raise_loopback()
    {"local": local, "joined": joined, "example": example}[sys.argv[1]](Path(sys.argv[2]))
    assert attempts_to_leave() == 0
