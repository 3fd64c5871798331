import json
from pathlib import Path

import numpy as np
import pytest
import torch

import ingot
from backends import HOPPER
from ingot._runtime.model import plan_of
from ingot._tools.roofline import peaks_of, rates_of
from small_graphs import affine_graph


def work(source, *args, sizes=None, **options):
    """Of each launch: its operations and its bytes."""
    model = ingot.compile(source, *args, target="sm_90", **options)
    return [(launch["operations"], launch["bytes"]) for launch in plan_of(model).launches_at(sizes or {})]


def half_weight(graph, name, *shape):
    return graph.unset_weight(name, "float16", shape)


def test_work_of_a_matmul_and_a_reduction():
    assert work(affine_graph(), sizes={"batch": 3}) == [
        (2 * 3 * 4 * 8, 4 * (3 * 8 + 4 * 8 + 4 + 3 * 4)),
        (0, 4 * (3 * 8 + 3)),
    ]


def test_work_of_a_group_counts_a_shared_input_once():
    graph = ingot.Graph()
    x = graph.input("x", "float16", [graph.dim("n", 1, 16), 64])
    for name in "ab":
        graph.output(name, graph.relu(graph.linear(x, half_weight(graph, f"w{name}", 32, 64))))
    assert work(graph, sizes={"n": 5}) == [(2 * 2 * 5 * 32 * 64, 2 * (5 * 64 + 2 * 32 * 64 + 2 * 5 * 32))]


def test_work_of_a_gated_matmul():
    graph = ingot.Graph()
    x = graph.input("x", "float16", [16, 64])
    up, gate = (graph.linear(x, half_weight(graph, name, 128, 64)) for name in ("up", "gate"))
    graph.output("y", graph.mul(up, graph.gelu(gate)))
    assert work(graph) == [(2 * 2 * 16 * 128 * 64, 2 * (16 * 64 + 2 * 128 * 64 + 16 * 128))]


@pytest.mark.parametrize(("window", "groups", "pixels_read"), [(1, 1, 4 * 4), (3, 64, 8 * 8)])
def test_work_of_a_strided_convolution(window, groups, pixels_read):
    module = torch.nn.Conv2d(64, 64, window, 2, window // 2, groups=groups, bias=False).half()
    x = torch.randn(2, 64, 8, 8).half().to(memory_format=torch.channels_last)
    depth = window * window * 64 // groups
    expected = 2 * (2 * 4 * 4 * 64) * depth, 2 * (2 * pixels_read * 64 + 64 * depth + 2 * 4 * 4 * 64)
    assert work(module, (x,))[0] == expected


@pytest.mark.parametrize(("causal", "pairs"), [(False, 10 * 10), (True, 10 * 11 // 2)])
def test_work_of_attention(causal, pairs):
    graph = ingot.Graph()
    shape = [2, 3, graph.dim("n", 2, 64), 64]
    q, k, v = (graph.input(name, "float16", shape) for name in "qkv")
    graph.output("y", graph.attention(q, k, v, causal=causal))
    assert work(graph, sizes={"n": 10}) == [(2 * 3 * pairs * 2 * (64 + 64), 2 * 4 * (2 * 3 * 10 * 64))]


def test_work_of_a_sliding_window():
    class Sliding(torch.nn.Module):
        def forward(self, x):
            return ingot.attention(x, x, x, window=(4, 0))

    pairs = 1 + 2 + 3 + 4 + 16 * 5
    assert work(Sliding(), (torch.randn(1, 2, 20, 64).half(),)) == [
        (2 * pairs * 2 * 128, 2 * 2 * (2 * 20 * 64))
    ]


def test_attention_that_splits_its_keys_counts_its_products_once():
    graph = ingot.Graph()
    q, k, v = (
        graph.input(name, "float16", [1, 2, n, 64]) for name, n in [("q", 1), ("k", 2048), ("v", 2048)]
    )
    graph.output("y", graph.attention(q, k, v))
    assert [operations for operations, _ in work(graph)] == [2 * 2048 * 2 * (64 + 64), 0]


def test_a_gather_reads_only_its_rows():
    graph = ingot.Graph()
    graph.output(
        "y", graph.embedding(graph.input("ids", "int64", [5]), half_weight(graph, "table", 1000, 16))
    )
    assert work(graph) == [(0, 5 * 8 + 2 * 2 * 5 * 16)]


@pytest.mark.parametrize(
    ("target", "precision", "arithmetic"),
    [
        ("sm_90", "fp16", "half"),
        ("sm_80", "bf16", "half"),
        ("sm_90", "tf32", "tf32"),
        ("sm_90", "tf32x3", "tf32x3"),
        ("sm_90", None, "fp32"),
    ],
)
def test_arithmetic(target, precision, arithmetic):
    model = ingot.compile(affine_graph(), target=target, precision=precision)
    launches = plan_of(model).launches_at({})
    assert [each["arithmetic"] for each in launches if "matmul" in each["summary"]] == [arithmetic]
    assert all(each["arithmetic"] is None for each in launches if not each["operations"])


def test_roofline():
    def share(gpu, operations, traffic, arithmetic="fp32", config=None, **given):
        launch = {"operations": operations, "bytes": traffic, "microseconds": 1000, "arithmetic": arithmetic}
        rates = rates_of({**launch, "config": config or {"counted": "false"}}, peaks_of(gpu, **given), True)
        return rates["roofline"] and pytest.approx(rates["roofline"]), rates["bound"]

    h100, half = "NVIDIA H100 80GB HBM3", "half"
    launch = {"operations": 6e9, "bytes": 8e6, "microseconds": 2000, "arithmetic": half, "config": {}}
    rates = rates_of(launch, peaks_of("other"), False)
    assert (rates["tflops"], rates["gbps"]) == (3, 4)
    assert share(h100, 494.7e9, 1e6, half) == (0.5, "compute")
    assert share(h100, 33.45e9, 1e6) == (0.5, "compute")
    assert share(h100, 33.45e9, 3.35e9 / 4, half) == (0.25, "memory")
    assert share(h100, 1e9, 1e6, tflops=4) == (0.25, "compute")
    assert share(h100, 1e9, 1e6, config={"counted": "true"}) == (None, None)
    assert share(h100, 1e9, 1e6, config={"kind0.counted": "false", "kind1.counted": "true"}) == (None, None)
    assert share(f"{h100} MIG 1g.10gb", 1e9, 1e6) == (None, None)
    assert share("other", 1e9, 1e9, gbps=2000) == (None, None)
    assert share("other", 0, 1e9, gbps=2000) == (0.5, "memory")


@pytest.mark.parametrize("removes_padding", [False, True])
def test_rates_in_a_file_without_arithmetic_or_config(removes_padding):
    model = ingot.load(Path(__file__).parents[2] / "fixtures/format1/sm_90.ingot", "emulator")
    assert not any(kernel.config for kernel in model.kernels)

    def known(launch, **counts):
        rates = rates_of({**launch, **counts, "microseconds": 1}, peaks_of("NVIDIA H200"), removes_padding)
        return {name for name, rate in rates.items() if rate is not None}

    launch = plan_of(model).launches_at({})[-1]
    assert known(launch) == set()  # this file has no counts either, but later ones of its format do
    assert known(launch, bytes=8) == (set() if removes_padding else {"gbps", "roofline", "bound"})
    assert known(launch, bytes=8, operations=8) == (set() if removes_padding else {"gbps", "tflops"})


@pytest.mark.parametrize("place", HOPPER)
def test_profile(cli, place):
    ingot.compile(affine_graph(), **place).save("m.ingot")
    command = f"profile m.ingot --device {place['device']} --runs 3"
    peaks = "--peak-tflops 2 --peak-gbps 1000"
    report = json.loads(cli(f"{command} --dim batch=3 {peaks} --trace t.json --json"))
    fc, total = report["launches"]
    assert (report["sizes"], fc["layers"], total["layers"]) == ({"batch": 3}, ["fc"], ["total"])
    assert (fc["operations"], total["bytes"]) == (2 * 3 * 4 * 8, 4 * (3 * 8 + 3))
    assert (report["peaks"]["gbps"], report["peaks"]["tflops"]["fp32"]) == (1000, 2)
    assert report["microseconds"] == fc["microseconds"] + total["microseconds"] > 0
    for launch in (fc, total):  # one that hides behind its neighbour may take no time
        assert (launch["roofline"] is None) == (launch["microseconds"] <= 0)
    events = [event for event in json.loads(Path("t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [(event["name"], event["ts"], event["dur"]) for event in events] == [
        ("fc", 0, fc["microseconds"]),
        ("total", fc["microseconds"], total["microseconds"]),
    ]

    np.save("x.npy", np.ones((2, 8), np.float32))
    text = cli(f"{command} -i x.npy")
    assert "x [2, 8]" in text and "fc: matmul + add" in text and "total: sum" in text
    assert cli(f"{command} --top 1").count(", [batch, 8]") == 1
    assert json.loads(cli(f"{command} --dim batch=0 --json"))["launches"] == []
    assert "cannot write 'none/t.json'" in cli(f"{command} --trace none/t.json", 1)


def test_a_cpu_model_has_no_profile(cli):
    ingot.compile(affine_graph(), target="cpu").save("m.ingot")
    assert "no kernels to profile; compile it with --target" in cli("profile m.ingot", 1)
