"""The Python interface: kinds of tensor, options and errors."""

import inspect
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import ingot
from ingot._runtime import structure
from small_graphs import affine, affine_graph, place, rows


@pytest.fixture
def model(backend):
    return ingot.compile(affine_graph(), **backend)


class Foreign:
    """A tensor of some other library."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def python(code, **options):
    support = os.path.dirname(inspect.getfile(rows))
    prelude = f"import sys; sys.path.insert(0, {support!r}); import ingot, small_graphs\n"
    return subprocess.run([sys.executable, "-c", prelude + code], check=True, **options)


def test_outputs_are_of_the_kind_of_the_inputs(model):
    x = rows(3)
    x.flags.writeable = False
    y, total = model(x)
    assert type(y) is np.ndarray
    assert_array_equal(y, affine(x))
    assert_array_equal(total, x.sum(1))

    for tensor in (torch.tensor(x), place(torch.tensor(x), model).requires_grad_()):
        y, _ = model(tensor)
        assert (type(y), y.device, y.requires_grad) == (torch.Tensor, tensor.device, False)
        assert_array_equal(y.cpu(), affine(x))

        y, _ = model(Foreign(tensor.detach()))
        assert (type(y), y.shape, y.dtype, y.device) == (ingot.Tensor, (3, 4), "float32", str(tensor.device))
        assert_array_equal(torch.from_dlpack(y).cpu(), affine(x))


def test_a_type_that_numpy_lacks_comes_back_as_a_tensor():
    graph = ingot.Graph()
    graph.output("y", graph.cast(graph.input("x", "float32", []), "bfloat16"))
    y = ingot.compile(graph, target="cpu")(np.float32(1.5))
    assert torch.from_dlpack(y).dtype == torch.bfloat16
    assert torch.from_dlpack(y).item() == 1.5


def test_run_is_flat_by_name_or_position(model):
    x = rows(2)
    assert_array_equal(model.run([x])[0], affine(x))
    assert list(model.run({"x": x})) == ["y", "total"]

    y = np.zeros((2, 4), np.float32)
    outputs = model.run({"x": x}, out={"y": y})
    assert outputs["y"] is y
    assert_array_equal(y, affine(x))
    assert_array_equal(outputs["total"], x.sum(1))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (rows(2), {}, "as a list or as a dict by name, not as a ndarray"),
        ({"z": rows(2)}, {}, r"inputs are \['x'\], but \['z'\] were given"),
        ([rows(2), rows(2)], {}, "but 2 were given"),
        ([[1.0] * 8], {}, "input 'x' is a list"),
        ([None], {}, "input 'x' is a NoneType"),
        ([rows(2).astype(np.complex64)], {}, "input 'x' has a type that Ingot does not support"),
        ([torch.ones(2, 8).to_sparse()], {}, "input 'x' is not a dense tensor"),
        ([torch.ones(2, 8, device="meta")], {}, "input 'x' is not a dense tensor"),
        (
            [rows(2)],
            {"out": {"y": np.zeros((3, 4), np.float32)}},
            r"\[3, 4\], but these inputs give \[2, 4\]",
        ),
        ([rows(2)], {"out": {"total": np.zeros(2)}}, "output 'total' has type float64"),
        ([rows(2)], {"out": {"total": torch.zeros(1).expand(2)}}, "is broadcast"),
        ([rows(2)], {"out": {"total": np.frombuffer(bytes(8), np.float32)}}, "not a writable tensor"),
        ([rows(2)], {"stream": "main"}, "pass a torch.cuda.Stream"),
    ],
)
def test_run_refuses(inputs, options, message):
    with pytest.raises(ingot.InputError, match=message):
        ingot.compile(affine_graph(), target="cpu").run(inputs, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "gfx1100"}, ingot.CompileError, "target 'gfx1100' is unknown; use one of cpu, "),
        ({"target": "h100"}, ingot.CompileError, "target 'h100' is unknown"),
        ({"precision": "fp4"}, ingot.CompileError, "precision 'fp4' is unknown"),
        ({"dims": {"batch": (1, 2)}}, ingot.CompileError, "declares its own dimensions"),
        (
            {"target": "sm_80", "device": "hip:0"},
            ingot.DeviceError,
            "for sm_80 .* hip:0 names a GPU of AMD's",
        ),
        (
            {"target": "gfx942", "device": "cuda"},
            ingot.DeviceError,
            "MI300, but cuda:0 names a GPU of NVIDIA's",
        ),
        ({"device": "cuda:x"}, ingot.DeviceError, "device 'cuda:x' is unknown"),
        ({"target": "sm_90", "device": "cpu"}, ingot.DeviceError, "compile it for the target 'cpu'"),
        ({"target": "cpu", "device": "emulator"}, ingot.DeviceError, "compile it for a GPU target"),
    ],
)
def test_compile_refuses(options, error, message):
    with pytest.raises(error, match=message):
        ingot.compile(affine_graph(), **{"target": None if "device" in options else "cpu", **options})


def test_without_a_gpu_a_model_compiles_and_says_why_it_cannot_run(tmp_path):
    code = f"""
assert ingot.compile(small_graphs.affine_graph()).target == "cpu"
ingot.compile(small_graphs.affine_graph(), target="sm_90").save({str(tmp_path / "m.ingot")!r})
model = ingot.load({str(tmp_path / "m.ingot")!r})
assert model.device is None and model.kernels
try:
    model(small_graphs.rows(1))
except ingot.DeviceError as error:
    print(error)
assert "torch" not in sys.modules
"""
    message = python(
        code, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    ).stdout
    assert "the model is for sm_90, but" in message
    assert "NVIDIA driver" in message
    assert "compile for the target 'cpu'" in message


def test_a_model_describes_itself(model):
    assert [(port.name, port.dtype, port.shape) for port in model.inputs] == [("x", "float32", ("batch", 8))]
    assert [port.shape for port in model.outputs] == [("batch", 4), ("batch",)]
    assert model.dims == {"batch": (0, 6)}
    assert "matmul" in model.graph_text
    if model.target == "cpu":
        assert model.kernels == []
        return
    assert {kernel.layers for kernel in model.kernels} == {("fc",), ("total",)}
    assert len({kernel.source for kernel in model.kernels}) == len(set(model.kernels)) == 2
    assert [kernel.config["Index"] for kernel in model.kernels] == ["u32", "u32"]
    assert model.memory.arena >= model.memory.peak_live >= 6 * 8 * 4
    assert model.memory.weights >= 36 * 4


def test_threads_share_a_model(model):
    def is_right(i):
        x = rows(i % 7) + i
        return np.array_equal(model(x)[0], affine(x))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(200)))


def test_progress_shows_on_a_terminal_only():
    code = "ingot.compile(small_graphs.affine_graph(), target='sm_90', device='emulator')"
    assert python(code, capture_output=True).stderr == b""
    reader, terminal = pty.openpty()
    try:
        python(code, stderr=terminal, env=os.environ | {"TERM": "xterm"})
        assert b"0:00:0" in os.read(reader, 1 << 16)
    finally:
        os.close(reader)
        os.close(terminal)


def test_each_call_gets_an_output_object_of_its_own():
    from transformers.modeling_outputs import BaseModelOutput

    tree = structure.describe(BaseModelOutput(structure.Port(0)), "", {})
    signature = structure.Signature(structure.to_metadata([], {}, {}, tree), [], ["y"])
    tensors = [torch.zeros(1) for _ in range(3)]
    for x, result in zip(tensors, [signature.unflatten([x], None) for x in tensors], strict=True):
        assert type(result) is BaseModelOutput
        assert result.last_hidden_state is result["last_hidden_state"] is result[0] is x
        assert list(result) == ["last_hidden_state"]
        assert vars(result) == vars(BaseModelOutput(x))
