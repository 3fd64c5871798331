"""Quantised ONNX models. Most scales are powers of 2, so that ONNX's reference is exact, ties and all."""

import json
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ingot
from backends import AMPERE, CDNA, LONG_ON_HOPPER
from harness import UNTIMED, work_of
from ingot._compile import compile_with

CPU = pytest.param({"target": "cpu"}, id="cpu")
OTHERS = [pytest.param(*x.values, id=x.id, marks=[*x.marks, pytest.mark.full]) for x in (AMPERE[0], CDNA[0])]
BACKENDS = [CPU, *LONG_ON_HOPPER, *OTHERS, AMPERE[1], CDNA[1]]
S8, U8, F8 = np.int8, np.uint8, ml_dtypes.float8_e4m3fn


class Builder:
    """Each method adds nodes, and gives the name of their result. The model's input is `x`."""

    def __init__(self, *shape, dtype=np.float32):
        self.random, self.nodes, self.tensors = np.random.default_rng(0), [], []
        self.shape, self.dtype = shape, np.dtype(dtype)

    def __call__(self, op, *inputs, outputs=1, **attributes):
        names = [f"{op}{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, list(map(self.named, inputs)), names, **attributes))
        return names if outputs > 1 else names[0]

    def named(self, x):
        if x is None or isinstance(x, str):
            return x or ""
        self.tensors.append(numpy_helper.from_array(np.asarray(x), f"w{len(self.tensors)}"))
        return self.tensors[-1].name

    def integers(self, dtype, *shape):
        limits = ml_dtypes.iinfo(dtype)
        return self.random.integers(limits.min, limits.max + 1, shape).astype(dtype)

    def scales(self, *shape, around=-9):
        return (2.0 ** self.random.integers(around - 1, around + 1, shape)).astype(np.float32)

    def rounded(self, x, scale, zero):
        options = self.named(np.float32(scale)), self.named(zero)
        return self("DequantizeLinear", self("QuantizeLinear", x, *options), *options)

    def weights(self, dtype, *shape, axis=0, zero=0):
        """By channel, unless `axis` is None. A `zero` of None is one for each channel."""
        each = () if axis is None else (shape[axis],)
        zeros = self.integers(dtype, *each) if zero is None else np.full(each, zero, dtype)
        return self("DequantizeLinear", self.integers(dtype, *shape), self.scales(*each), zeros, axis=axis)

    def model(self, output):
        x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(self.dtype), self.shape)
        graph = helper.make_graph(self.nodes, "g", [x], [onnx.ValueInfoProto(name=output)], self.tensors)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])

    def input(self, **sizes):
        shape = [sizes.get(each, each) for each in self.shape]
        if self.dtype.kind in "iu":
            return self.integers(self.dtype, *shape)
        return self.random.standard_normal(shape).astype(self.dtype)


def expected_of(source, x):
    return ReferenceEvaluator(source).run(None, {"x": x})[0]


def assert_exact(model, source, x):
    expected = expected_of(source, x)
    assert len(np.unique(expected)) > 20, "the test's scales leave nothing to compare"
    np.testing.assert_array_equal(np.from_dlpack(model(x)), expected, strict=True)


def error_of(actual, exact):
    return np.linalg.norm(np.asarray(actual, float) - exact) / np.linalg.norm(exact)


def operands_of(graph_text):
    """For each product that the input reaches, the type of its left operand."""
    types, varies, found = {}, set(), []
    for name, dtype, op, rest in re.findall(r"(%\d+): (\w+)\[.*?\] = (\w*)(.*)", graph_text):
        types[name], operands = dtype, re.findall(r"%\d+", rest)
        if op == "input" or varies.intersection(operands):
            varies.add(name)
            found += [types[operands[0]]] if op in ("matmul", "convolution") else []
    return found


def mlp(point, kind=S8, **weights):
    b = Builder("n", 64)
    hidden = b("MatMul", b.rounded("x", 2**-5, point), b.weights(kind, 64, 48, **{"axis": 1} | weights))
    hidden = b.rounded(b("Relu", hidden), 2**-6, point)
    bias = b("DequantizeLinear", b.integers(S8, 10).astype(np.int32), np.float32(2**-8))
    last = b("Gemm", hidden, b.weights(kind, 10, 48, **weights), bias, transB=1)
    return b, b.model(b.rounded(last, 2**-6, point))


MLPS = {
    "symmetric": lambda: mlp(S8(0)),
    "odd zero point": lambda: mlp(S8(-37), axis=None),
    "unsigned": lambda: mlp(U8(3), U8, zero=128),
    "zero points in the weights": lambda: mlp(U8(101), U8, zero=None),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MLPS)
def test_linear_layers_multiply_their_levels(name, backend):
    b, source = MLPS[name]()
    model = ingot.compile(source, dims={"n": (1, 40)}, **backend)
    assert operands_of(model.graph_text) == ["float16" if "gfx" in backend["target"] else "fixed8"] * 2
    assert_exact(model, source, b.input(n=37))


def cnn(side=12, kind=S8, zero=0):
    b = Builder(2, 3, side, side)

    def layer(x, filters, channels, size, **attributes):
        weights = b.weights(kind, filters, channels, size, size, zero=zero)
        return b("Conv", x, weights, b.scales(filters, around=-1), **attributes)

    x = b.rounded(layer(b.rounded("x", 2**-5, U8(120)), 32, 3, 3, pads=[1] * 4), 2**-6, U8(0))
    x = b.rounded(b("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 2**-6, U8(0))
    y = b.rounded(layer(x, 32, 32, 3, pads=[2, 1, 2, 3], dilations=[2, 2]), 2**-3, U8(131))
    x = b.rounded(b("Add", x, y), 2**-3, U8(77))
    x = b.rounded(layer(x, 32, 32, 1), 2**-2, S8(5))
    x = b.rounded(layer(x, 32, 1, 3, pads=[1] * 4, group=32), 2**-3, S8(-9))
    return b, b.model(layer(x, 16, 32, 3, auto_pad="SAME_UPPER" if side == 12 else None, strides=[2, 2]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("side", "kind", "zero"), [(12, S8, 0), (12, U8, None), ("side", S8, 0)])
def test_convolutions_pad_with_the_zero_point(side, kind, zero, backend):
    b, source = cnn(side, kind, zero)
    model = ingot.compile(source, dims={"side": (8, 16)} if side == "side" else {}, **backend)
    dense = "float16" if "gfx" in backend["target"] else "fixed8"
    assert operands_of(model.graph_text) == ["float16", dense, dense, "float16", dense]
    assert_exact(model, source, b.input(side=11))


def test_q_and_dq_cost_no_launch_and_store_nothing_wide():
    model = compile_with(cnn()[1], **UNTIMED)
    assert len(model.kernels) == 8, "six layers, the rounding of the input, and the output's layout"
    stored = re.findall(r": (\w+)\[2, .*?\] = (?:convolution|pool)", model.graph_text)
    assert stored == ["fixed8", "fixed8", "fixed8", "float16", "fixed8", "float32"]


def test_a_projected_shortcut_is_stored_in_8_bits():
    b = Builder("n", 32, 6, 6)
    x = b.rounded("x", 2**-5, U8(120))
    paths = [b.rounded(b("Conv", x, b.weights(S8, 32, 32, 1, 1)), 2**-4, U8(zero)) for zero in (99, 140)]
    source = b.model(b.rounded(b("Add", *paths), 2**-4, U8(0)))
    model = ingot.compile(source, dims={"n": (1, 4)}, target="cpu")
    assert re.findall(r": (\w+)\[n, .*?\] = convolution", model.graph_text) == ["fixed8", "float32"]
    assert_exact(model, source, b.input(n=2))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_precision_rounds_no_level(precision):
    b, source = cnn()
    assert_exact(ingot.compile(source, target="cpu", precision=precision), source, b.input())


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_activations_multiply_exactly_in_halves(backend):
    b = Builder(3, 20, 32)
    keys = b("Transpose", b.rounded("x", 2**-4, S8(-20)), perm=[0, 2, 1])
    source = b.model(b("MatMul", b.rounded("x", 2**-5, U8(140)), keys))
    model = ingot.compile(source, **backend)
    assert operands_of(model.graph_text) == ["float16"]
    assert_exact(model, source, b.input())


@pytest.mark.parametrize("along_the_sum", ["input", "weights"])
def test_scales_along_the_sum_stay_inside_it(along_the_sum):
    b = Builder(9, 64)
    scale = b.scales(64, around=-4) if along_the_sum == "input" else 2**-5
    x = b.rounded("x", scale, np.zeros(np.shape(scale), S8))
    source = b.model(b("MatMul", x, b.weights(S8, 64, 32, axis=0 if along_the_sum == "weights" else 1)))
    model = ingot.compile(source, target="cpu")
    assert operands_of(model.graph_text) == ["float32"]
    assert_exact(model, source, b.input())


def test_a_second_rounding_with_other_steps_stays():
    b = Builder(400)
    x = b.rounded(b.rounded(b.rounded("x", 2**-6, S8(0)), 2**-6, S8(50)), 2**-5, S8(50))
    source = b.model(x)
    assert_exact(ingot.compile(source, target="cpu"), source, b.input())


def test_a_doubled_image_does_not_add_up_levels():
    b = Builder(2, 32, 16, 16)
    doubling = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    x = b("Resize", b.rounded("x", 2**-5, S8(0)), None, np.float32([1, 1, 2, 2]), **doubling)
    source = b.model(b("Conv", x, b.weights(S8, 4, 32, 3, 3), pads=[1] * 4))
    assert_exact(ingot.compile(source, target="cpu"), source, b.input())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger"])
def test_integer_sums_are_exact_past_the_digits_of_fp32(op, backend):
    b = Builder(*((5, 2080) if op == "MatMulInteger" else (1, 240, 5, 5)), dtype=U8)
    weights = b.integers(U8, *((2080, 24) if op == "MatMulInteger" else (24, 240, 3, 3))) | 0xF0
    source = b.model(b(op, "x", weights, U8(7), U8(2), **{"pads": [1] * 4} if op == "ConvInteger" else {}))
    model, x = ingot.compile(source, **backend), b.input() | 0xF0
    assert operands_of(model.graph_text) == (["int32"] if "gfx" in backend["target"] else ["fixed8"] * 3)
    assert expected_of(source, x).max() > 2**26
    assert_exact(model, source, x)


@pytest.mark.parametrize("backend", BACKENDS)
def test_qlinear_operators(backend):
    b, one = Builder(2, 32, 6, 8, dtype=U8), np.float32(1)
    filters = b.integers(S8, 32, 32, 3, 3), b.scales(32), np.zeros(32, S8)
    bias = b.integers(np.int16, 32).astype(np.int32)
    x = b("QLinearConv", "x", one, U8(90), *filters, 8 * one, U8(100), bias, pads=[1] * 4)
    x = b("Reshape", x, np.int64([64, 48]))
    source = b.model(
        b("QLinearMatMul", x, one, U8(100), b.integers(U8, 48, 24), one / 512, U8(120), one, S8(4))
    )
    model = ingot.compile(source, **backend)
    assert operands_of(model.graph_text) == ["int32" if "gfx" in backend["target"] else "fixed8"] * 2
    assert_exact(model, source, b.input())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger"])
def test_dynamic_quantisation_takes_one_product(op, backend):
    b = Builder(*((7, 2048) if op == "MatMulInteger" else (1, 128, "side", 6)))
    x, scale, zero = b("DynamicQuantizeLinear", "x", outputs=3)
    weights = b.integers(S8, *((2048, 24) if op == "MatMulInteger" else (24, 128, 3, 3)))
    sums = b(op, x, weights, zero, S8(0), **{"pads": [1] * 4} if op == "ConvInteger" else {})
    source = b.model(b("Mul", b("Cast", sums, to=onnx.TensorProto.FLOAT), scale))
    model = ingot.compile(source, dims={"side": (4, 9)} if op == "ConvInteger" else {}, **backend)
    assert operands_of(model.graph_text) == ["float16" if "gfx" in backend["target"] else "fixed8"]
    x = b.input(side=5) + 1
    assert error_of(np.from_dlpack(model(x)), expected_of(source, x)) < 1e-5


def test_weights_can_be_set_but_for_zero_points_that_are_all_alike():
    b, source = mlp(U8(101))
    model = ingot.compile(source, dims={"n": (1, 40)}, target="cpu")
    levels, _, zeros = (x for x in source.graph.initializer if 48 in x.dims[-1:] and x.dims[0] != 10)
    new = b.integers(S8, 64, 48)
    model.set_weights({levels.name: new})
    levels.raw_data = new.tobytes()
    assert_exact(model, source, b.input(n=30))
    with pytest.raises(ingot.WeightError, match="fixed at compile time"):
        model.set_weights({zeros.name: np.ones(48, S8)})


def test_verify_keeps_the_models_own_roundings(cli):
    onnx.save(cnn()[1], "model.onnx")
    assert json.loads(cli("verify model.onnx --target cpu --json"))["outputs"][0]["error"] == 0


def weight_only(dtype, block=0, zeros=False, is_gemm=False, depth=128):
    b = Builder(5, depth)
    shape = (24, depth) if is_gemm else (depth, 24)
    each = [-(-size // block) if size == depth else size for size in shape] if block else [24]
    levels = b.random.standard_normal(shape).astype(F8) if dtype == F8 else b.integers(dtype, *shape)
    scales = b.random.uniform(0.01, 0.02, each).astype(np.float32)
    options = {"axis": shape.index(depth if block else 24), "block_size": block}
    weights = b("DequantizeLinear", levels, scales, b.integers(dtype, *each) if zeros else None, **options)
    return b, b.model(b("Gemm", "x", weights, transB=1) if is_gemm else b("MatMul", "x", weights))


WEIGHTS = {
    "int8": ({"dtype": S8}, True),
    "int8 in blocks": ({"dtype": S8, "block": 32, "is_gemm": True}, True),
    "fp8": ({"dtype": F8}, True),
    "int4": ({"dtype": ml_dtypes.int4, "block": 32}, True),
    "int4 with zero points": ({"dtype": ml_dtypes.int4, "block": 64, "zeros": True, "is_gemm": True}, True),
    "uint4": ({"dtype": ml_dtypes.uint4, "block": 32, "zeros": True}, True),
    "uint4 by channel": ({"dtype": ml_dtypes.uint4}, True),
    "uint8": ({"dtype": U8, "zeros": True}, False),
    "short blocks": ({"dtype": ml_dtypes.int4, "block": 16}, False),
    "a partial block": ({"dtype": ml_dtypes.int4, "block": 32, "depth": 75, "zeros": True}, False),
}


@pytest.mark.parametrize("backend", [CPU, *LONG_ON_HOPPER])
@pytest.mark.parametrize("name", WEIGHTS)
def test_dequantised_weights_stay_narrow(name, backend):
    options, is_narrow = WEIGHTS[name]
    b, source = weight_only(**options)
    model, x = ingot.compile(source, **backend), b.input()
    assert ("is_deferred" in model.graph_text) == is_narrow
    assert error_of(np.from_dlpack(model(x)), expected_of(source, x)) < 1e-5


def test_4_bits_stay_packed_as_external_data_and_as_weights(tmp_path):
    b, source = weight_only(ml_dtypes.int4, 32)
    x = b.input()
    expected = expected_of(source, x)
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    model = ingot.compile(tmp_path / "m.onnx", target="cpu")
    assert error_of(model(x), expected) < 1e-5
    model.set_weights({"w0": np.zeros(128 * 24 // 2, U8)})
    assert not model(x).any()


@pytest.mark.parametrize("backend", [CPU, *LONG_ON_HOPPER])
def test_activations_in_fp8_saturate(backend):
    b = Builder(400)
    cast = b("Cast", b("Mul", "x", np.float32(300)), to=onnx.TensorProto.FLOAT8E4M3FN)
    source = b.model(b("Add", b.rounded("x", 2**-8, F8(0)), b("Cast", cast, to=onnx.TensorProto.FLOAT)))
    assert_exact(ingot.compile(source, **backend), source, b.input())


def packed(levels, bits):
    """Along the last axis, the lowest bits first."""
    count = 8 // bits
    whole = np.pad(levels, [(0, 0), (0, -levels.shape[1] % count)]).reshape(len(levels), -1, count)
    return (whole << bits * np.arange(count)).sum(-1).astype(U8)


def nbits(bits=4, zeros=None, depth=96, block=32, shuffles=False, dtype=np.float32, **attributes):
    """The builder, the model, and its weights and bias in fp64."""
    b, blocks = Builder(2, 3, depth, dtype=dtype), -(-depth // block)
    levels = b.random.integers(0, 2**bits, (40, blocks * block))
    scales, bias = b.random.uniform(-0.02, 0.02, (40, blocks)).astype(dtype), b.scales(40).astype(dtype)
    points, given = np.full((40, blocks), 2 ** (bits - 1)), None
    if zeros == "packed":
        given = packed(points := b.random.integers(0, 2**bits, points.shape), bits).ravel()
    elif zeros == "float":
        given = points = b.random.uniform(-1, 2**bits + 1, points.shape).astype(dtype)
    groups = (b.random.permutation(depth) if shuffles else np.arange(depth)).astype(np.int32) // block
    inputs = packed(levels, bits).reshape(40, blocks, -1), scales, given, groups if shuffles else None, bias
    attributes = {"K": depth, "N": 40, "bits": bits, "block_size": block} | attributes
    y = b("MatMulNBits", "x", *inputs, domain="com.microsoft", **attributes)
    return b, b.model(y), (levels[:, :depth] - points[:, groups].astype(float)) * scales[:, groups], bias


NBITS = {
    "4": ({"accuracy_level": 4}, True),
    "4 with packed zero points": ({"zeros": "packed"}, True),
    "4 with float zero points": ({"zeros": "float"}, True),
    "2": ({"bits": 2, "zeros": "packed"}, True),
    "8": ({"bits": 8}, True),
    "8 with zero points": ({"bits": 8, "zeros": "packed"}, True),
    "8 in short blocks": ({"bits": 8, "zeros": "float", "block": 16}, False),
    "a partial block": ({"depth": 80, "zeros": "float"}, False),
    "g_idx": ({"shuffles": True, "zeros": "packed"}, False),
    "g_idx in 8 bits": ({"shuffles": True, "bits": 8}, False),
}


@pytest.mark.parametrize("name", NBITS)
def test_matmul_nbits(name):
    options, is_narrow = NBITS[name]
    b, source, weights, bias = nbits(**options)
    model, x = ingot.compile(source, target="cpu"), b.input()
    assert ("is_deferred" in model.graph_text) == is_narrow
    assert error_of(model(x), x @ weights.T + bias) < 1e-5


@pytest.mark.parametrize("backend", [CPU, *LONG_ON_HOPPER])
@pytest.mark.parametrize(("bits", "zeros"), [(4, "packed"), (4, "float"), (8, "packed")])
@pytest.mark.parametrize(
    ("dtype", "precision"), [(np.float16, None), (np.float32, "fp16"), (np.float32, "bf16")]
)
def test_matmul_nbits_in_halves_unpacks_in_registers(dtype, precision, bits, zeros, backend):
    b, source, weights, bias = nbits(bits, zeros, depth=256, dtype=dtype)
    model, x = ingot.compile(source, precision=precision, **backend), b.input()
    assert "dequantize" not in work_of(model)

    def half(array):
        return array.astype(ml_dtypes.bfloat16 if precision == "bf16" else np.float16).astype(float)

    exact = x @ weights.T + bias
    limit = 1.5 * error_of(half(half(x) @ half(weights).T + half(bias)), exact) + 1e-4
    assert error_of(np.from_dlpack(model(x)), exact) < limit


def test_a_narrow_weight_that_does_not_fit_fp16_is_reported():
    b = Builder(5, 64)
    source = b.model(b("MatMul", "x", b("DequantizeLinear", b.integers(S8, 64, 8), np.float32(1000))))
    with pytest.raises(ingot.Error, match="does not fit float16"):
        ingot.compile(source, target="cpu", precision="fp16")(b.input() / 1000)


def refused(op, *inputs, **attributes):
    b = Builder(8)
    return b.model(b(op, "x", *inputs, **attributes))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nbits(weight_prepacked=1)[1], "weight_prepacked is 1"),
        (nbits(block=24)[1], "block_size is 24"),
        (nbits(N=41)[1], "cannot import MatMulNBits"),
        (nbits(layout=1)[1], "the attribute 'layout' is not supported"),
        (refused("MatMulBnb4", domain="com.microsoft"), "com.microsoft::MatMulBnb4"),
        (refused("QuantizeLinear", np.float32(1), ml_dtypes.int4(0)), "the type int4 is not supported here"),
        (refused("QuantizeLinear", np.float32(1), F8(0), saturate=0), "saturate is 0"),
        (refused("QuantizeLinear", np.float32(1), ml_dtypes.float8_e5m2(0)), "float8e5m2 is not supported"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_read_is_named(source, message):
    with pytest.raises(ingot.CompileError, match=message):
        ingot.compile(source, target="cpu")
