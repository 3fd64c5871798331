"""Work that a GPU finishes after the call has returned: other streams, captures and late faults."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import torch

import ingot
from ingot._runtime.model import report_faults_at_end
from small_graphs import affine, affine_graph, rows

DELAY = 200_000_000  # cycles, about a tenth of a second


@pytest.fixture(scope="module")
def model():
    compiled = ingot.compile(affine_graph(), target="sm_90", device="cuda:0")
    compiled(torch.zeros(4, 8, device="cuda"))  # builds what a first call would wait for
    return compiled


@pytest.mark.gpu
@pytest.mark.parametrize("as_handle", [False, True])
def test_another_stream_waits_for_the_current_one(model, as_handle):
    source, side = torch.from_numpy(rows(4)).cuda(), torch.cuda.Stream()
    x, y = torch.zeros_like(source), torch.zeros(4, 4, device="cuda")
    torch.cuda.synchronize()
    torch.cuda._sleep(DELAY)
    x.copy_(source), y.fill_(-1)
    model.run([x], out={"y": y}, stream=side.cuda_stream if as_handle else side)
    torch.cuda.synchronize()
    np.testing.assert_array_equal(y.cpu(), affine(rows(4)))


@pytest.mark.gpu
@pytest.mark.parametrize("as_handle", [False, True])
def test_an_input_is_not_reused_while_another_stream_reads_it(model, as_handle):
    x, side = torch.from_numpy(rows(4)).cuda(), torch.cuda.Stream()
    address = x.data_ptr()
    with torch.cuda.stream(side):
        torch.empty(1, device="cuda")  # the stream's first allocation could wait for the GPU
        torch.cuda._sleep(DELAY)
    y, _ = model.run([x], stream=side.cuda_stream if as_handle else side)
    del x
    others = [torch.full((4, 8), -1.0, device="cuda") for _ in range(8)]
    assert side.query() or address not in [each.data_ptr() for each in others]
    torch.cuda.synchronize()
    np.testing.assert_array_equal(y.cpu(), affine(rows(4)))


@pytest.mark.gpu
def test_a_captured_graph_outlives_its_model():
    model, graph = ingot.compile(affine_graph(), target="sm_90", device="cuda:0"), torch.cuda.CUDAGraph()
    x = torch.zeros(4, 8, device="cuda")
    with torch.cuda.graph(graph):
        y, _ = model(x)
    del model
    gc.collect()
    # It would take the place of the first one's weights and kernels.
    other = ingot.compile(affine_graph(), target="sm_90", device="cuda:0")
    other.set_weights({"fc.bias": np.full(4, 99, np.float32)})
    x.copy_(torch.from_numpy(rows(4)))
    graph.replay()
    np.testing.assert_array_equal(y.cpu(), affine(rows(4)))


LATE_FAULT = """
import torch, ingot
table, ids = torch.nn.Embedding(10, 4).cuda().requires_grad_(False), torch.tensor([1, 2], device="cuda")
model = {}
model(ids)
model(ids + 97).cpu()
{}
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "end"),
    [
        ("ingot.compile(table, (ids,))", "del model; import gc, os; gc.collect(); os._exit(0)"),
        ("torch.compile(table, backend='ingot')", ""),
    ],
    ids=["deleted", "exit"],
)
def test_a_fault_is_reported_though_no_call_follows(make, end):
    done = subprocess.run(
        [sys.executable, "-c", LATE_FAULT.format(make, end)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("InputError: in an earlier call") == 1


def test_a_dying_model_hands_its_fault_to_python(monkeypatch):
    class Faulty:
        def synchronize(self):
            raise ingot.InputError("in an earlier call")

    reports, model = [], Faulty()
    monkeypatch.setattr(sys, "unraisablehook", reports.append)
    report_faults_at_end(model, Faulty())
    assert not reports
    del model
    assert [report.exc_type for report in reports] == [ingot.InputError]
