"""The routes, bodies and limits of `ingot serve`, without Ray."""

import asyncio
import gzip
import json
import zlib

import numpy as np
import pytest

import ingot
from ingot._integrations.serve.batching import plan_batching
from ingot._integrations.serve.gateway import Gateway, Limits
from ingot._integrations.serve.protocol import DATATYPES, Refusal, configuration, decode, numpy_type
from ingot._integrations.serve.source import Source
from ingot._runtime.model import Port
from serve_replicas import Replicas

INFER, JSON_LENGTH, LIMIT = "/v2/models/m/infer", "Inference-Header-Content-Length", 200_000


class Server:
    """Its model gives back x as y, and twice over as z."""

    def __init__(self, folder, dtype="float32", seconds=600):
        graph = ingot.Graph()
        x = graph.input("x", dtype, [graph.dim("batch", 0, 4), 2])
        graph.output("y", x)
        graph.output("z", graph.concat([x, x], 1))
        ingot.compile(graph, target="cpu").save(folder / "m.ingot")
        source = Source.read(folder / "m.ingot")
        self.replicas, self.chunks_read = Replicas(source), 0
        self.gateway = Gateway("m", source, plan_batching(source), Limits(LIMIT, 2, seconds), self.replicas)

    async def send(self, path, body=None, headers=(), *, ends=True):
        chunks = [body[i : i + 50_000] for i in range(0, len(body), 50_000)] if body else [b""]

        async def receive():
            if not chunks:
                await asyncio.Future()
            self.chunks_read += 1
            return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks) or not ends}

        fields = [(name.encode(), str(value).encode()) for name, value in dict(headers).items()]
        scope = {"path": path, "method": "GET" if body is None else "POST", "headers": fields}
        return await self.gateway.respond(scope, receive)

    def __call__(self, *arguments, **options):
        """The status, the JSON and the binary data."""
        response = asyncio.run(self.send(*arguments, **options))
        end = int(response.headers.get(JSON_LENGTH.lower(), len(response.body)))
        return response.status, json.loads(response.body[:end]), response.body[end:]


@pytest.fixture
def server(tmp_path):
    return Server(tmp_path)


def message(x=(), **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2.5]} | dict(x)
    return json.dumps({"inputs": [tensor]} | fields).encode()


def binary(data, x=(), **fields):
    head = message({"data": None, "parameters": {"binary_data_size": len(data)}} | dict(x), **fields)
    return head + data, {JSON_LENGTH: len(head)}


def test_health_and_metadata(server):
    assert server("/v2")[1]["extensions"] == ["binary_tensor_data", "model_configuration"]
    assert server("/v2/models/m/versions/1")[1]["outputs"][1] == {
        "name": "z",
        "datatype": "FP32",
        "shape": [-1, 4],
    }
    checks = ["/v2/health/live", "/v2/health/ready", "/v2/models/m/ready"]
    assert [server(path)[0] for path in checks] == [200, 200, 200]
    server.replicas.is_stuck = True
    assert [server(path)[0] for path in checks] == [200, 400, 400]
    assert [server(path)[0] for path in ("/", "/v2/models/n", "/v2/models/m/versions/2")] == [404] * 3
    assert server(INFER)[0] == server("/v2", b"{}")[0] == 405


def test_the_configuration_is_tritons(server):
    status, config, _ = server("/v2/models/m/versions/1/config")
    assert (status, config["name"], config["max_batch_size"]) == (
        200,
        "m",
        4,
    ) and "dynamic_batching" in config
    assert [(x["name"], x["data_type"], x["dims"]) for x in config["input"] + config["output"]] == [
        ("x", "TYPE_FP32", [2]),
        ("y", "TYPE_FP32", [2]),
        ("z", "TYPE_FP32", [4]),
    ]
    # Triton's batch leads every tensor. Without one, shapes are whole.
    ports = [Port("x", "int64", ("batch", "seq")), Port("s", "float32", (3, 2))]
    config = configuration(ports, ports[:1], "batch", 8)
    assert (config["max_batch_size"], [x["dims"] for x in config["input"]]) == (0, [[-1, -1], [3, 2]])


def test_a_raw_binary_request(server):
    x = np.float32([[1, 2], [3, 4]])
    status, answer, rest = server(INFER, x.tobytes(), {JSON_LENGTH: 0})
    assert (status, [y["shape"] for y in answer["outputs"]]) == (200, [[2, 2], [2, 4]])
    assert rest == x.tobytes() + np.hstack([x, x]).tobytes()

    def shape_of(*shapes):
        return decode(bytes(24), 0, [Port("x", "int32", shape) for shape in shapes], []).inputs[0].shape

    assert [shape_of(x) for x in [(2, 3), (2, "n"), ("batch", "n", 2)]] == [(2, 3), (2, 3), (1, 3, 2)]
    for shapes, cause in [
        ([(2, 2)], "24 bytes, but input 'x' needs 16"),
        ([("n", 4)], "needs a multiple of 16"),
        ([("batch", "h", "w")], "cannot give the sizes"),
        ([(6,), (6,)], "gives one input"),
    ]:
        with pytest.raises(Refusal, match=cause):
            shape_of(*shapes)


@pytest.mark.parametrize("dtype", DATATYPES)
def test_each_type_goes_both_ways(tmp_path, dtype):
    server, kind = Server(tmp_path, dtype), numpy_type(dtype)
    if "int" in dtype:
        x = np.array([[np.iinfo(kind).min, np.iinfo(kind).max], [0, 1]], kind)
    else:
        x = np.array([[0, -1.3], [np.inf, 1e-3]]).astype(kind)
    tensor = {"datatype": DATATYPES[dtype], "shape": [2, 2]}
    for data in (x.tolist(), x.ravel().tolist()):
        body = message(tensor | {"data": data}, parameters={"binary_data_output": True})
        assert server(INFER, body)[::2] == (200, x.tobytes() + np.hstack([x, x]).tobytes())
    status, answer, rest = server(INFER, *binary(x.tobytes(), tensor))
    assert (status, rest) == (200, b"")
    assert answer["outputs"][0] == tensor | {"name": "y", "data": x.ravel().tolist()}


def test_requested_outputs_and_the_id(server):
    wanted = [{"name": "z"}, {"name": "y", "parameters": {"binary_data": False}}]
    _, answer, rest = server(INFER, message(id="é", outputs=wanted, parameters={"binary_data_output": True}))
    assert (answer["id"], answer["model_name"]) == ("é", "m")
    assert [(x["name"], x.get("data")) for x in answer["outputs"]] == [("z", None), ("y", [1, 2.5])]
    assert rest == np.float32([1, 2.5, 1, 2.5]).tobytes()
    (empty,) = server(INFER, message({"shape": [0, 2], "data": []}, outputs=wanted[:1]))[1]["outputs"]
    assert (empty["shape"], empty["data"]) == ([0, 4], [])


BAD = {
    "not valid JSON": (b"{",),
    "needs the header Inference-Header": (binary(b"\xff" * 8)[0],),
    "the request is not valid": (b"[" * 100_000,),
    "must be a JSON object": (b"[]",),
    "lacks 'inputs'": (b"{}",),
    "lacks the inputs ['x']": (message(inputs=[]),),
    "an input must be": (message(inputs=[3]),),
    "no input 'w'; its inputs are ['x']": (message({"name": "w"}),),
    "no output 'w'": (message(outputs=[{"name": "w"}]),),
    "'y' is named twice": (message(outputs=[{"name": "y"}] * 2),),
    "'id' must be a string": (message(id=3),),
    "'classification'": (message(outputs=[{"name": "y", "parameters": {"classification": 2}}]),),
    "'FP16', but the model takes FP32": (message({"datatype": "FP16"}),),
    "takes ['batch', 2]": (message({"shape": [1] * 99}),),
    "shape [-1, -2]": (message({"shape": [-1, -2]}),),
    "shape [True, 2]": (message({"shape": [True, 2]}),),
    "no tensor has the shape [0, ": (message({"shape": [0, 2**70], "data": []}),),
    "2199023255552 elements, but 'data' 2": (message({"shape": [2**40, 2]}),),
    "nested, but not in the shape": (message({"data": [[1], [2]]}),),
    "'1' is not of the type FP32": (message({"data": ["1", 2]}),),
    "1e+60 does not fit FP32": (message({"data": [1e60, 2]}),),
    "compiled for 0 to 4": (message({"shape": [5, 2], "data": [0] * 10}),),
    "is 8 bytes, but 'binary_data_size' is 4": binary(bytes(4)),
    "has only 4 left": binary(bytes(4), {"parameters": {"binary_data_size": 8}}),
    "1 bytes that no input": binary(bytes(9), {"parameters": {"binary_data_size": 8}}),
    "both 'data' and": binary(bytes(8), {"data": [1, 2]}),
    "is 999, but the body has": (message(), {JSON_LENGTH: 999}),
    "must be a count of bytes": (message(), {JSON_LENGTH: -1}),
    "not valid gzip": (message(), {"Content-Encoding": "gzip"}),
    "not one whole deflate": (zlib.compress(message())[:-2], {"Content-Encoding": "deflate"}),
}


def test_a_bad_request_is_told_its_cause(server):
    for cause, request in BAD.items():
        status, answer, _ = server(INFER, *request)
        assert status == 400 and cause in answer["error"], (cause, answer)
    assert server(INFER, message())[0] == 200


@pytest.mark.parametrize(
    ("dtype", "value"), [("uint8", -1), ("int8", 128), ("int64", 2**63), ("int32", 1.5), ("float16", 1e5)]
)
def test_no_value_is_silently_changed(tmp_path, dtype, value):
    status, answer, _ = Server(tmp_path, dtype)(
        INFER, message({"datatype": DATATYPES[dtype], "data": [0, value]})
    )
    assert status == 400 and f"input 'x': {value}" in answer["error"]


def test_a_bool_is_0_or_1(tmp_path):
    assert "not 2" in Server(tmp_path, "bool")(INFER, *binary(b"\1\2", {"datatype": "BOOL"}))[1]["error"]


def test_the_size_of_a_body_is_limited(server):
    assert server(INFER, b"", {"Content-Length": LIMIT + 1})[0] == 413
    assert server(INFER, message(), {"Content-Encoding": "br"})[0] == 415
    assert server.chunks_read == 0
    assert server(INFER, bytes(10 * LIMIT))[0] == 413
    assert server.chunks_read == 5
    for size, status in ((LIMIT, 200), (LIMIT + 1, 413)):
        assert server(INFER, message().ljust(size))[0] == status
        assert server(INFER, gzip.compress(message().ljust(size)), {"Content-Encoding": "gzip"})[0] == status


def test_a_full_queue_refuses_at_once_and_recovers(server):
    async def overload():
        server.replicas.is_stuck = True
        taken = [asyncio.create_task(server.send(INFER, message())) for _ in range(2)]
        await asyncio.sleep(0)
        refused, live = await server.send(INFER, message()), await server.send("/v2/health/live")
        assert b"--max-queue" in refused.body and "retry-after" in refused.headers
        server.replicas.is_stuck = False
        return [refused, live, *await asyncio.gather(*taken), await server.send(INFER, message())]

    assert [response.status for response in asyncio.run(overload())] == [503, 200, 200, 200, 200]


def test_a_stalled_client_or_replica_gives_up_its_place(tmp_path):
    server = Server(tmp_path, seconds=0.1)
    assert [server(INFER, message(), ends=False)[0] for _ in range(3)] == [408] * 3
    server.replicas.is_stuck = True
    assert server(INFER, message())[0] in (504, 408)  # on a busy machine the body too may be late
