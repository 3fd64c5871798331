import json
import shlex

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnx import helper, numpy_helper

import ingot
from backends import AMPERE, HOPPER
from ingot._tools.values import compare
from small_graphs import affine_graph, affine_weights

WIDTH, DEPTH = 16, 5
X = np.random.default_rng(1).standard_normal((8, WIDTH), np.float32)


def layers(fault=None):
    """Weights and biases. The fault is in the third layer, and the fourth undoes it."""
    random = np.random.default_rng(0)
    weights = list(random.standard_normal((DEPTH, WIDTH, WIDTH), np.float32) / 3)
    biases = list(random.standard_normal((DEPTH, WIDTH), np.float32))
    if fault == "overflow":
        weights[2] *= 3e4
        weights[3] *= 1e-3
    if fault == "drift":  # beside 3000, fp16 counts in twos
        biases[2] += 3000
        biases[3] -= 3000 * weights[3].sum(1)
    return list(zip(weights, biases, strict=True))


def answer(fault):
    x = X.astype(np.float64)
    for weight, bias in layers(fault):
        x = np.maximum(x @ weight.T + bias, 0)
    return x


def save_onnx(fault=None):
    nodes, weights, value = [], [], "x"
    for i, (weight, bias) in enumerate(layers(fault)):
        weights += [numpy_helper.from_array(weight, f"w{i}"), numpy_helper.from_array(bias, f"b{i}")]
        nodes.append(helper.make_node("Gemm", [value, f"w{i}", f"b{i}"], [f"h{i}"], f"fc{i}", transB=1))
        nodes.append(helper.make_node("Relu", [f"h{i}"], [value := f"y{i}"], f"relu{i}"))
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, X.shape) for name in ("x", value))
    onnx.save(helper.make_model(helper.make_graph(nodes, "m", [x], [y], weights)), "m.onnx")
    np.save("x.npy", X)
    return "m.onnx"


def save_pt2(fault=None, dtype=torch.float32):
    module = torch.nn.Sequential()
    for i, (weight, bias) in enumerate(layers(fault)):
        module.add_module(f"fc{i}", linear := torch.nn.Linear(WIDTH, WIDTH))
        module.add_module(f"relu{i}", torch.nn.ReLU())
        linear.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    x = torch.tensor(X, dtype=dtype)
    torch.export.save(torch.export.export(module.to(dtype), (x,)), "m.pt2")
    np.save("x.npy", x)
    return "m.pt2"


def verify(cli, arguments, status=3):
    return json.loads(cli(f"verify {arguments} --json", status))


def error_with(cli, source, flags, fault):
    """Against NumPy, so that the cure does not rest on verify's own word."""
    cli(f"compile {source} --target cpu {flags} -o cured.ingot")
    cli("run cured.ingot -i x.npy -o y.npy")
    return np.linalg.norm(np.load("y.npy") - answer(fault)) / np.linalg.norm(answer(fault))


@pytest.mark.parametrize("save", [save_onnx, save_pt2])
@pytest.mark.parametrize(
    ("fault", "layer", "cure"),
    [("overflow", "fc2", "--keep-fp32 fc2 --keep-fp32 fc3"), ("drift", "fc3", "--keep-fp32 fc3")],
)
def test_the_advice_cures_a_planted_fault(cli, save, fault, layer, cure):
    source = save(fault)
    text = cli(f"verify {source} --target cpu --precision fp16 -i x.npy", 3)
    assert f"The first layer to {fault} is '{layer}'" in text
    flags = text.split("Compile with: ")[1].splitlines()[0]
    assert flags == f"--precision fp16 {cure}"
    if fault == "drift":
        assert error_with(cli, source, "--precision fp16", fault) > 0.1
    else:
        cli(f"compile {source} --target cpu --precision fp16")
        assert "layer 'fc2': a value does not fit float16" in cli("run m.ingot -i x.npy", 1)
    assert error_with(cli, source, flags, fault) < 3e-3
    assert "Every output is within 0.01" in cli(f"verify cured.ingot --source {source} -i x.npy")


@pytest.mark.parametrize("place", HOPPER)
def test_an_overflow_in_kernels(cli, place):
    where = f"--target sm_90 --device {place['device']}"
    report = verify(cli, f"{save_onnx('overflow')} {where} --precision fp16 -i x.npy")
    assert not report["ok"]
    assert report["outputs"][0]["not_finite"] > 0
    assert (report["finding"]["kind"], report["finding"]["layer"]) == ("overflow", "fc2")
    assert report["finding"]["fused_with"] == ["relu2"]
    assert report["finding"]["cure"]["confirmed"]


@pytest.mark.parametrize("place", AMPERE)
def test_a_drift_that_only_the_device_has(cli, place):
    where = f"--target sm_80 --device {place['device']}"
    finding = verify(cli, f"{save_onnx('drift')} {where} --precision tf32 -i x.npy")["finding"]
    assert (finding["kind"], finding["layer"]) == ("drift", "fc3")
    assert finding["cure"]["flags"] == ["--precision", "tf32x3"]


def test_a_sound_model(cli):
    source = save_onnx()
    for precision, low, high in [("fp32", 0, 1e-6), ("fp16", 1e-4, 2e-3), ("bf16", 2e-3, 2e-2)]:
        report = verify(cli, f"{source} --target cpu --precision {precision}", 0)
        assert report["ok"] and report["made_up_inputs"] and report["finding"] is None
        assert low <= report["outputs"][0]["error"] < high
    finding = verify(cli, f"{source} --target cpu --precision bf16 --tolerance 1e-5")["finding"]
    assert finding["layer"] == "fc0"
    assert error_with(cli, source, shlex.join(finding["cure"]["flags"]), None) < 1e-5


def test_a_file_alone(cli):
    source = save_onnx("overflow")
    cli(f"compile {source} --target cpu --precision fp16 --keep-fp32 fc0")
    report = verify(cli, "m.ingot -i x.npy")
    cure = report["finding"]["cure"]
    assert (report["reference"], report["finding"]["layer"], cure["confirmed"]) == ("file", "fc2", False)
    assert "fc0" in cure["keep_fp32"]
    assert error_with(cli, source, shlex.join(cure["flags"]), "overflow") < 3e-3


def test_a_model_that_is_fp16_itself(cli):
    source = save_pt2("overflow", torch.float16)
    cure = verify(cli, f"{source} --target cpu -i x.npy")["finding"]["cure"]
    assert error_with(cli, source, shlex.join(cure["flags"]), "overflow") < 5e-3


def test_replaced_and_missing_weights(cli):
    source = save_onnx()
    faulty = {f"w{i}": weight for i, (weight, _) in enumerate(layers("overflow")) if i in (2, 3)}
    safetensors.numpy.save_file(faulty, "w.safetensors")
    cli(f"compile {source} --target cpu --precision fp16 --no-weights")
    assert "pass them with --weights" in cli("verify m.ingot", 1)
    assert verify(cli, f"m.ingot --source {source}", 0)["ok"]
    finding = verify(cli, f"m.ingot --source {source} --weights w.safetensors -i x.npy")["finding"]
    assert (finding["layer"], finding["cure"]["confirmed"]) == ("fc2", True)

    model = ingot.compile(source, target="cpu")
    model.set_weights(faulty)
    model.save("m.ingot")
    assert "differ in 2 of their weights, first in 'w2'" in cli(f"verify m.ingot --source {source}", 3)
    assert verify(cli, f"m.ingot --source {source} --weights w.safetensors", 0)["ok"]
    assert verify(cli, "m.ingot", 0)["ok"]


class Masked(torch.nn.Module):
    """Its first overflow does no harm. Its second is in the last of two fused layers."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.first.bias.data[0] = -1e6
        self.register_buffer("gain", torch.full((WIDTH,), 1e6))

    def forward(self, x):
        x = torch.tanh(torch.cat([self.first(x), x]))
        return self.last(self.second(x) * self.gain)


def test_the_layer_to_blame(cli):
    torch.export.save(torch.export.export(Masked(), (torch.tensor(X),)), "m.pt2")
    finding = verify(cli, "m.pt2 --target cpu --precision fp16")["finding"]
    assert (finding["layer"], finding["fused_with"]) == ("mul", ["second"])
    assert "first" not in finding["cure"]["keep_fp32"]


def test_an_overflow_that_a_run_reports_fails_even_if_it_does_no_harm(cli):
    module = torch.nn.Sequential(torch.nn.Linear(WIDTH, 32), torch.nn.MaxPool1d(2), torch.nn.Linear(16, 4))
    module[0].bias.data[0] = -1e6
    torch.export.save(torch.export.export(module, (torch.tensor(X),)), "m.pt2")
    report = verify(cli, "m.pt2 --target cpu --precision fp16")
    assert report["outputs"][0]["ok"] and report["finding"]["layer"] == "0"
    assert report["finding"]["cure"]["confirmed"]


def test_the_cure_names_the_layer_in_every_block(cli):
    """Only the second block overflows on these inputs."""
    blocks = [torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))) for _ in range(3)]
    blocks[1][0].weight.data *= 1e3
    blocks[1][1].weight.data *= 1e3
    blocks[1][2].weight.data /= 1e4
    module = torch.nn.Sequential()
    module.blocks = torch.nn.Sequential(*blocks)
    torch.export.save(torch.export.export(module, (torch.tensor(X),)), "m.pt2")
    cure = verify(cli, "m.pt2 --target cpu --precision fp16")["finding"]["cure"]
    assert (cure["keep_fp32"], cure["confirmed"]) == (["blocks.*.1", "blocks.*.2"], True)


def test_sizes_that_depend_on_the_data(cli):
    class Positive(torch.nn.Module):
        def forward(self, x, weight):
            return (x @ weight)[x[:, 0] > 0] @ weight.T

    ingot.compile(Positive(), (torch.tensor(X), torch.eye(WIDTH)), target="cpu", precision="fp16").save(
        "m.ingot"
    )
    np.savez("x.npz", x=X, weight=np.eye(WIDTH, dtype=np.float32))
    assert verify(cli, "m.ingot -i x.npz", 0)["outputs"][0]["shape"] == [(X[:, 0] > 0).sum(), WIDTH]
    np.save("big.npy", 6e4 * np.eye(WIDTH, dtype=np.float32))
    assert verify(cli, "m.ingot -i x.npz -i weight=big.npy")["finding"]["layer"] == "matmul"


def test_nan_on_both_sides_is_no_agreement(cli):
    graph = ingot.Graph()
    graph.output("y", graph.log(graph.input("x", "float32", [2])))
    ingot.compile(graph, target="cpu").save("m.ingot")
    np.save("some.npy", np.array([-1, 1], np.float32))
    np.save("all.npy", np.array([-1, -1], np.float32))
    assert "1 values are NaN in both" in cli("verify m.ingot -i some.npy")
    assert "nothing to compare" in cli("verify m.ingot -i all.npy", 1)


def test_with_padding_removed(cli):
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(WIDTH, WIDTH)

        def forward(self, x, mask):
            x = self.fc(x)[:, None]
            return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None, None])[:, 0]

    x, mask = torch.tensor(X).view(2, 4, WIDTH), torch.arange(4) < torch.tensor([[4], [2]])
    torch.export.save(torch.export.export(Encoder(), (x, mask)), "m.pt2")
    np.savez("x.npz", x=x, mask=mask)
    arguments = "m.pt2 --target cpu --precision fp16 --remove-padding -i x.npz"
    assert verify(cli, arguments, 0)["outputs"][0]["error"] < 2e-3
    assert verify(cli, f"{arguments} --tolerance 1e-6")["finding"]["cure"]["confirmed"]


def test_requests_that_do_not_fit(cli):
    source = save_onnx()
    ingot.compile(affine_graph(), target="cpu").save("m.ingot")
    safetensors.numpy.save_file(affine_weights(1), "w.safetensors")
    assert verify(cli, "m.ingot --weights w.safetensors", 0)["inputs"] == {"x": [6, 8]}
    assert verify(cli, "m.ingot --dim batch=0", 0)["inputs"] == {"x": [0, 8]}
    assert "is compiled already" in cli("verify m.ingot --precision fp16", 1)
    assert "give --source" in cli("verify m.ingot --dim batch=1:4", 1)
    assert "leave out --source" in cli(f"verify {source} --source {source}", 1)
    assert "give the --source that it was compiled from" in cli(f"verify m.ingot --source {source}", 1)


@pytest.mark.parametrize(
    ("dtype", "got", "expected", "error"),
    [
        ("float32", [3, 5], [3, 4], 0.2),
        ("float32", [np.nan, -np.inf, 1], [np.nan, -np.inf, 1], 0),
        ("float32", [np.inf, 1], [-np.inf, 1], np.inf),
        ("float32", [0, 1], [np.nan, 1], np.inf),
        ("float32", [0.5], [0], 0.5),
        ("float32", [1], [1, 1], np.inf),
        ("int64", [2**60, 1, 2, 3], [2**60 + 1, 1, 2, 3], 0.25),
    ],
)
def test_errors(dtype, got, expected, error):
    assert compare("y", dtype, np.array(got, dtype), np.array(expected, dtype)).error == pytest.approx(error)
