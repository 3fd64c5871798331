"""AITemplate's Model, dimensions, modules, imports and errors."""

import copy
import importlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import ingot
from aitemplate_models import IntVar, Tensor, build, compile_model, detect_target, nn, ops, run
from backends import home_of, on

# isort: split
from aitemplate.compiler import Model
from aitemplate.compiler.base import _TorchConstantTensorData
from aitemplate.frontend import JaggedDim
from aitemplate.testing import benchmark_pt, jagged_utils, profile, test_utils
from aitemplate.utils import shape_utils

CPU = {"device": "cpu"}
BACKENDS = [pytest.param(CPU, id="cpu"), on("gpu", "sm_90")]


def given(*shape, name="x", dtype="float16"):
    return Tensor(shape, name, dtype=dtype, is_input=True)


def affine(folder, backend=CPU, **options):
    """x * (2 * scale) + shift, for up to 8 rows."""
    x = given(IntVar([1, 8], "batch"), 4)
    return build(x * (Tensor([4], "scale") * 2) + Tensor([4], "shift"), folder, backend, **options)


def filled(value, *shape, device="cpu"):
    return torch.full(shape or (4,), value, dtype=torch.float16, device=device)


@pytest.mark.parametrize("backend", BACKENDS)
def test_outputs_fill_the_start_of_the_callers_memory(backend, tmp_path):
    x = given(2, IntVar([1, 5], "length"))
    model = build([x + 1, ops.identity()(x)], tmp_path, backend, num_runtimes=2)
    assert model.get_input_name_to_index_map() == {"x": 0}
    assert model.get_output_name_to_index_map() == {"y0": 0, "y1": 1}
    assert model.get_output_maximum_shape("y1") == model.get_output_maximum_shape(0) == [2, 5]
    device = home_of(backend["device"])
    for length in (3, 5, 1):
        values, out = (
            torch.randn(2, length).half().to(device),
            {name: filled(9, 2, 5, device=device) for name in ("y1", "y0")},
        )
        results = model.run_with_tensors({"x": values}, out)
        assert torch.equal(results["y0"], values + 1) and torch.equal(results["y1"], values)
        assert out["y1"].flatten().tolist() == values.flatten().tolist() + [9] * (10 - 2 * length)


@pytest.mark.parametrize("backend", BACKENDS)
def test_constants(backend, tmp_path):
    device = home_of(backend["device"])
    model, x = (
        affine(tmp_path, backend, constants={"shift": filled(1), "unused": None}),
        filled(1, 2, 4, device=device),
    )

    def result():
        return run(model, [x])[0].unique().item()

    assert model.get_constant_names() == ["scale"]
    assert sorted(model.get_constant_names(unbound_constants_only=False)) == ["scale", "shift"]
    assert model.get_constant_folding_input_names(unbound_constants_only=False) == ["scale"]
    with pytest.raises(ingot.WeightError, match=r"scale.*set_constant_with_tensor"):
        result()
    model.set_constant_with_tensor("scale", filled(3, 2, 2, device=device))
    assert result() == 7
    model.set_many_constants_with_tensors({"scale": filled(1), "shift": filled(0).float()})
    model.fold_constants()
    assert result() == 2

    model.set_double_buffer_constant_with_tensor("scale", later := filled(5, device=device))
    later.zero_()
    model.set_many_double_buffer_constants_with_tensors({"shift": filled(-1)})
    model.fold_constants(double_buffer=True)
    assert result() == 2
    model.swap_constants()
    assert result() == 9
    with pytest.raises(ingot.WeightError, match="keeps no old constants"):
        model.swap_constants()

    for name, tensor, message in [
        ("other", filled(1), "no constants named"),
        ("scale", filled(1).int(), "float16, but got int32"),
        ("scale", filled(1, 5), r"is \[4\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model.set_many_constants_with_tensors({"shift": filled(0), name: tensor})
    assert result() == 9


@pytest.mark.parametrize("backend", BACKENDS)
def test_benchmark_and_profile(backend, tmp_path):
    model = affine(tmp_path, backend, constants={"scale": filled(1), "shift": filled(1)})
    x, y = (filled(1, rows, 4, device=home_of(backend["device"])) for rows in (3, 8))
    mean, deviation, outputs = model.benchmark_with_tensors([x], [y], count=2, repeat=2, graph_mode=True)
    assert mean > 0 and deviation >= 0 and torch.equal(outputs["y0"], x * 3)
    model.profile_with_tensors([x], [y], 2, tmp_path / "profile.json")
    [launch] = json.loads((tmp_path / "profile.json").read_text()).values()
    assert launch["ms_per_iter"] >= 0
    with pytest.raises(ingot.Error, match="num_threads=2"):
        model.benchmark_with_tensors([x], [y], num_threads=2)


def test_bad_calls(tmp_path):
    with affine(tmp_path, constants={"scale": filled(1), "shift": filled(1)}) as model:
        x = filled(1, 3, 4)
        for inputs, outputs, message in [
            ([filled(1, 9, 4)], [filled(0, 9, 4)], "batch"),
            ({"z": x}, [x.clone()], "inputs are"),
            ([x], [filled(0, 2, 4)], "at least as many elements"),
            ([x], [filled(0, 4, 8).T], "contiguous"),
            ([x], [x.float()], "float32"),
            ([x], [None], "is a NoneType"),
        ]:
            with pytest.raises(ingot.InputError, match=message) as caught:
                model.run_with_tensors(inputs, outputs)
            assert isinstance(caught.value, RuntimeError)
        with pytest.raises(ingot.InputError, match="'z' is none"):
            model.get_output_maximum_shape("z")
    with pytest.raises(ingot.InputError, match="closed"):
        model.run_with_tensors([x], [x.clone()])


def test_a_script_reopens_a_model_by_its_path(tmp_path):
    affine(tmp_path, constants={"shift": filled(1)})
    (tmp_path / "neighbour.py").write_text("SCALE = 3.0")
    (tmp_path / "script.py").write_text(
        "import sys, numpy, neighbour\n"
        "from aitemplate.compiler import Model\n"
        "model, y = Model(sys.argv[1], num_runtimes=2), numpy.zeros((8, 4), 'float16')\n"
        "model.set_constant_with_tensor(*model.get_constant_names(), numpy.full(4, neighbour.SCALE))\n"
        "y = model.run_with_tensors([numpy.ones((1, 4), 'float16')], [y])['y0']\n"
        "print(__name__, y.tolist(), 'torch' in sys.modules)"
    )
    command = [sys.executable, "-m", "ingot.aitemplate", tmp_path / "script.py", tmp_path / "model/test.so"]
    assert subprocess.check_output(command, text=True) == "__main__ [[7.0, 7.0, 7.0, 7.0]] False\n"
    assert "usage" in subprocess.run(command[:3], capture_output=True, text=True).stderr


def test_a_script_has_the_layer_in_its_children_and_its_own_folder_for_the_current_one(tmp_path):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, os, sys\n"
        "from aitemplate.frontend import IntImm\n"
        "def child(): print(IntImm(3).value(), os.getcwd() in sys.path)\n"
        "if __name__ == '__main__': multiprocessing.get_context('spawn').Process(target=child).start()"
    )
    (elsewhere := tmp_path / "elsewhere").mkdir()
    command = [sys.executable, "-m", "ingot.aitemplate", tmp_path / "script.py"]
    assert subprocess.check_output(command, text=True, cwd=elsewhere) == "3 False\n"


def bound(value, name=None):
    constant = Tensor([2], name)
    constant._bind_data(_TorchConstantTensorData(filled(value, 2)))
    return constant


def test_unnamed_constants_stay_apart_across_models(tmp_path):
    x, a, b = given(2), bound(3), bound(100)
    build(x * a, tmp_path, CPU), build(x * b, tmp_path, CPU)
    assert run(build((x + b) * a + bound(7), tmp_path, CPU), [filled(1, 2)])[0].tolist() == [310, 310]


def test_sizes_as_numbers(tmp_path):
    x, table = given(IntVar([1, 3000], "n"), dtype="float32"), given(5000, name="table", dtype="float32")
    n, tenth = ops.size()(x, 0), Tensor([], dtype="float32", value=0.1)
    outputs = [x * -n, x * (n - 3000), x * (n * 1.0), x / ops.sqrt(n), x * (2 * tenth)]
    model = build([*outputs, ops.dynamic_slice()(table, [-n], [None])], tmp_path, CPU)
    ones, numbers = torch.ones(2049), torch.arange(5000.0)
    wanted = [ones * factor for factor in (-2049, -951, 2049, 2049**-0.5, 0.2)]
    torch.testing.assert_close(run(model, {"x": ones, "table": numbers}), [*wanted, numbers[-2049:]])


def test_dimensions_are_equal_by_name_or_symbolic_value(tmp_path):
    a, b = IntVar([1, 4], "a.b"), IntVar([1, 4], "a_b")
    x, same = copy.deepcopy(given(a, b)), IntVar([1, 4], symbolic_value=b.symbolic_value())
    assert (
        run(build(x + ops.full()([same], 1), tmp_path, CPU), [filled(1, 2, 3)])[0].tolist() == [[2] * 3] * 2
    )


def test_another_file_is_refused(tmp_path):
    graph = ingot.Graph()
    graph.output("y", graph.relu(graph.input("x", "float16", [2])))
    ingot.compile(graph, target="cpu").save(tmp_path / "test.so")
    with pytest.raises(ingot.FileError, match="does not come from compile_model"):
        Model(tmp_path / "test.so")


def test_names_are_read_when_compiling(tmp_path):
    x, offset = Tensor([2]), Tensor([2])
    y = x - offset
    x._attrs.update(name="late", is_input=True)
    offset._attrs["name"] = "offset"
    model = build(y, tmp_path, CPU, {"offset": np.ones(2, "float16")})
    assert run(model, {"late": filled(3, 2)})[0].tolist() == [2, 2]


def test_an_input_and_a_strided_constant_as_outputs(tmp_path):
    table = torch.randn(3, 2).half().T
    model = build([given(2), Tensor([2, 3], "table")], tmp_path, CPU, {"y1": table})
    torch.testing.assert_close(run(model, [filled(3, 2)]), [filled(3, 2), table])


def test_inputs_are_numbered_by_the_deepest_operand_first(tmp_path):
    a, b, c = (given(2, name=name) for name in "abc")
    assert list(build(a - (b - c), tmp_path, CPU).get_input_name_to_index_map()) == ["b", "c", "a"]


def test_symbolic_sizes(tmp_path):
    batch, length = IntVar([1, 2, 4], "batch"), IntVar([2, 6])
    x = given(batch, length, 6)
    rows, columns, width = ops.size()(x)
    flat = ops.reshape()(x, [rows * columns * 2, width / 2])
    assert flat.shape() == [2 * length * batch, 3] and flat._attrs["shape"][0]._attrs["values"] == [4, 48]
    assert ops.reshape()(flat, [-1, length, 6]).shape()[0] == IntVar([1, 4], "batch")
    assert ops.tanh(x).shape()[0] is batch and ops.concatenate()([x, x], 1).shape()[1] == length + length

    named = ops.reshape()(x, [halves := IntVar([4, 48]), 3])
    wide = ops.expand()(ops.reduce_max([1, 2], True)(x), [-1, columns - 1, 2])
    picked = ops.masked_select()(x, ops.gt()(x, 0))
    model = build([flat, named + ops.full()([halves, 1], 1), wide, picked * 2], tmp_path, CPU)
    values = torch.randn(3, 5, 6).half()
    wanted = [
        values.view(-1, 3),
        values.view(-1, 3) + 1,
        values.amax((1, 2), True).expand(3, 4, 2),
        values[values > 0] * 2,
    ]
    torch.testing.assert_close(run(model, [values]), wanted, rtol=0, atol=0)


def test_dynamic_jagged_tensors(tmp_path):
    batch = IntVar([1, 4], "batch")
    offsets = given(IntVar([2, 5]), name="offsets", dtype="int32")
    x = ops.make_jagged(batch, [JaggedDim(1, 3)])(given(IntVar([0, 12], "rows"), 2), [offsets])
    x = ops.make_jagged(batch, [JaggedDim(0, 2)])(x, [offsets])
    y = x + given(batch, 1, 2, name="dense")
    assert y.is_jagged() and ops.gemm_rcr()(y, Tensor([4, 2])).is_jagged()
    model = build(padded := ops.jagged_to_padded_dense()(y), tmp_path, CPU)
    assert padded.shape() == [batch, 3, 2]

    def call(starts, sequences=2):
        values = torch.arange(8).view(4, 2).half()
        return run(
            model, {"x": values, "offsets": torch.tensor(starts).int(), "dense": filled(1, sequences, 1, 2)}
        )

    assert call([0, 1, 4])[0].flatten().tolist() == [1, 2, 0, 0, 0, 0, 3, 4, 5, 6, 7, 8]
    for starts, sequences in [([0, 1, 3], 2), ([0, 1, 1, 4], 3), ([0, 4], 1), ([0, 1, 4], 3)]:
        with pytest.raises(ingot.InputError, match=r"offsets|batch"):
            call(starts, sequences)


def test_attention_refuses_offsets_that_it_would_not_follow(tmp_path):
    layer = nn.MultiheadAttention(16, 2, 4, 2, has_residual=False)
    layer.name_parameter_tensor()
    model = build(layer(given(2, 4, 16)), tmp_path, CPU)
    model.set_constant_with_tensor("cu_length", torch.tensor([0, 4, 8]).int())
    with pytest.raises(ingot.WeightError, match="equal length"):
        model.set_constant_with_tensor("cu_length", torch.tensor([0, 3, 8]).int())


def test_modules():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Sequential(nn.Identity(), shared := nn.Linear(2, 2, bias=False))])
            self.blocks.append(nn.ModuleDict({"again": shared, "table": nn.Embedding([3, 2], "float16")}))
            self.gain = nn.Parameter([2], "float16")

    net = Net()
    net.name_parameter_tensor()
    assert [name for name, _ in net.named_parameters()] == [
        "gain",
        "blocks.0.1.weight",
        "blocks.1.table.weight",
    ]
    assert net.blocks[-1].table.tensor()._attrs["name"] == "blocks_1_table_weight"
    assert net.get_submodule("blocks.0.1") is net.blocks[1]["again"] is net.blocks[0][1:][0]
    assert len(net.blocks) == 2 and list(net.blocks[1].keys()) == ["again", "table"]


def with_attribute(operator, **attributes):
    operator._attrs.update(attributes)
    return operator


X = given(2, 4, 4)
REFUSED = {
    "dropout=0.1": lambda _: ops.mem_eff_attention(False, 0.1)(X, X, X),
    "position_sensitive": lambda _: ops.roi_align(1, 2, 2, 1.0, True, False)(X, X),
    "mode is 'cubic'": lambda _: ops.upsampling2d(2, "cubic")(given(1, 2, 2, 4)),
    "dim=0 is ambiguous": lambda _: ops.argmax()(X),
    "affine=False": lambda _: nn.GroupNorm(2, 4, affine=False),
    "layout='10'": lambda _: ops.gemm_rcr_permute((2,), "10")(X, given(4, 4)),
    "gemm_rcr_bias_add: it takes 4 tensors": lambda _: ops.gemm_rcr_bias_add()(X, X, X),
    "gemm_rcr: .*5": lambda _: ops.gemm_rcr()(X, given(4, 5)),
    "pad its last axis to 4": lambda _: ops.conv2d_bias_few_channels(1, 0)(
        *[given(1, 2, 2, 3)] * 2, given(1)
    ),
    "_attrs.'beta'": lambda _: with_attribute(ops.bmm_rrr(), beta=2)(X, X),
    "check_nan_and_inf": lambda _: Tensor([2], check_nan_and_inf=True),
    "type 'half' is unknown": lambda _: Tensor([2], dtype="half"),
    "custom operator": lambda _: type("mine", (ops.Operator,), {})(),
    "cannot honour use_magic": lambda _: detect_target(use_fp16_acc=True, use_magic=True),
    "use ops.reshape": lambda _: -with_attribute(-X, shape=given(4, 2, 4).shape()),
    "cannot be an input": lambda _: -with_attribute(-X, is_input=True),
    r"squeeze cannot take .*'dim': 5": lambda _: ops.squeeze(5)(X),
    "broadcast|operand of 'add'": lambda _: ops.gemm_rcr_add()(X, given(4, 4), given(4, 8)),
    "give .batch, height": lambda _: ops.upsampling2d(2, "nearest")(given(2, 2)),
    "one dynamic first dimension": lambda _: ops.make_jagged(2, [JaggedDim(0, 2)])(X, [given(3)]),
    "could be packed or padded": lambda _: (
        ops.padded_dense_to_jagged(IntVar([4, 4]))(X, [given(3, dtype="int32")]) + given(4, 4)
    ),
    "'x' is an input": lambda folder: build(-X, folder, CPU, {"x": filled(1)}),
    "have data of their own": lambda folder: build(bound(1, "w") + bound(2, "w"), folder, CPU),
    "debug_settings": lambda folder: build(-X, folder, CPU, debug_settings=object()),
    "is_output'. is not set": lambda folder: compile_model(-X, detect_target(), folder, "model"),
    "several inputs are named 'x'": lambda folder: build(X + given(4), folder, CPU),
    "determines the dimension n": lambda folder: build(ops.full()([IntVar([1, 2], "n")], 0), folder, CPU),
    "constant 'w'.*must be static": lambda folder: build(-Tensor([IntVar([1, 2])], "w"), folder, CPU),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message, tmp_path):
    with pytest.raises(ingot.CompileError, match=message):
        REFUSED[message](tmp_path)


@pytest.mark.parametrize(
    "code",
    [
        "import aitemplate.backend",
        "from aitemplate.compiler import transform",
        "from aitemplate.compiler.ops import gemm_rcr_magic",
        "from aitemplate.compiler.ops.common.epilogue import Magic",
        "from aitemplate.frontend.nn.conv2d import Magic",
        "from aitemplate.utils import graph_utils",
        "ops.gemm_rcx",
        "ops.common.magic",
        "nn.Proposal",
        "nn.Linear(2, 2, specialization='magic')",
        "X.src_ops()",
    ],
)
def test_a_missing_name_says_so(code):
    with pytest.raises((ImportError, AttributeError), match="Ingot's AITemplate layer lacks"):
        exec(code)


def test_a_missing_attribute_says_so():
    with pytest.raises(KeyError, match=r"lacks.*src_ops"):
        X._attrs["src_ops"]


def test_deep_paths():
    ingot.aitemplate.install()
    for path, name in [
        ("ops.softmax.softmax", "softmax"),
        ("ops.gemm_universal.gemm_rcr_bias", "gemm_rcr_bias"),
        ("ops.vision_ops.nms.efficient_nms", "efficient_nms"),
        ("public", "FuncEnum"),
    ]:
        assert getattr(importlib.import_module(f"aitemplate.compiler.{path}"), name) is getattr(ops, name)
    assert isinstance(ops.softmax, type) and ops.common.epilogue.FuncEnum is ops.FuncEnum


def test_installing_is_needed_and_comes_first(monkeypatch):
    code = "import importlib.util, ingot.aitemplate; print(importlib.util.find_spec('aitemplate'))"
    assert "ingot" not in subprocess.check_output([sys.executable, "-c", code], text=True)
    monkeypatch.setitem(sys.modules, "aitemplate", json)
    with pytest.raises(ingot.Error, match="imported already"):
        ingot.aitemplate.install()


def test_helpers():
    assert (
        detect_target().target == (ingot._core.resolve_target("", "", ""))
        and detect_target().name() == "cuda"
    )
    batch = shape_utils.gen_int_var_min_max([4, 1, 2], "batch")
    assert batch._attrs["values"] == [1, 4] and shape_utils.gen_int_var([3, 3]).value() == 3
    shape = given(batch, 1, 5).shape()
    assert shape_utils.get_broadcast_max_shape(shape, given(3, 1).shape()) == (True, [batch, 3, 5])
    assert shape_utils.get_broadcast_max_shape(shape, given(3).shape()) == (False, None)
    assert test_utils.get_shape(shape, {"batch": 2}) == [2, 1, 5]
    assert test_utils.get_random_torch_tensor([2], "float").dtype == torch.float32
    cases = {test_utils.TestEnv.CUDA_SM80: [1], test_utils.TestEnv.ROCM: [2]}
    assert test_utils.filter_test_cases_by_params(cases)["input"] == [1]
    with test_utils.env_variables(PATH=None, SOME_SETTING=1):
        assert "PATH" not in os.environ and os.environ["SOME_SETTING"] == "1"
    assert "PATH" in os.environ and "SOME_SETTING" not in os.environ
    assert benchmark_pt.benchmark_torch_function(2, torch.ones, 3) > 0

    offsets, values = [torch.tensor([0, 1, 1, 3])], torch.tensor([[1.0], [2.0], [3.0]])
    dense = jagged_utils.jagged_to_dense(values, offsets, [3, 2, 1], -1)
    assert dense.flatten().tolist() == [1, -1, -1, -1, 2, 3]
    assert torch.equal(jagged_utils.dense_to_jagged(dense, offsets), values)


@pytest.mark.gpu
def test_profile_callable():
    x = torch.ones(1 << 20, device="cuda")
    busy, spans = profile.profile_callable(lambda: x.sin().cos(), torch.empty_like(x), 2)
    assert len(busy) == 2 and all(0 < a <= b + 1 for a, b in zip(busy, spans, strict=True))
