"""The ONNX front end on graphs made for the purpose: sizes, weights, control flow, files and errors."""

import collections
import pathlib
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ingot
from ingot import _cli, _onnx

PAGE = pathlib.Path(__file__).parents[3] / "docs/onnx.md"


def parse(signature, body, opset=18, functions="", **initializers):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }} {functions}")
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in initializers.items()
    )
    return model


def on_cpu(source, **dims):
    return ingot.compile(source, dims=dims, target="cpu")


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def assert_as_reference(model, source, *inputs):
    feeds = dict(zip([port.name for port in model.inputs], inputs, strict=True))
    for actual, expected in zip(model.run(inputs), ReferenceEvaluator(source).run(None, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_the_sign_of_nan_is_nan():
    x = np.array([np.nan, -np.inf, 0, 2], np.float32)
    model = on_cpu(parse("(float[4] x) => (float[4] y)", "y = Sign(x)"))
    np.testing.assert_array_equal(model(x), [np.nan, -1, 0, 1])


def test_a_dynamic_zero_that_would_make_reshape_keep_a_size_is_refused():
    body = "n = Shape<start = 1>(x) rest = Constant<value_ints = [-1]>() s = Concat<axis = 0>(n, rest)"
    source = parse("(float[3, n] x) => (float[?, ?] y)", f"{body} y = Reshape(x, s)")
    model = on_cpu(source, n=(0, 4))
    assert_as_reference(model, source, normal(3, 2))
    with pytest.raises(ingot.InputError, match="Reshape would keep 3"):
        model(normal(3, 0))


NUMBERS = {"lowest": 1 - 2**63, "open": -1, "zero": 0, "one": 1, "two": 2, "five": 5}
CONSTANTS = "".join(f"{name} = Constant<value_ints = [{value}]>() " for name, value in NUMBERS.items())

# Each makes y of an x of [n, 6], by way of `size`, which is [n].
SIZE_CHAINS = {
    "reshape": "s = Concat<axis = 0>(size, open, two) y = Reshape(x, s)",
    "product": "s = Shape(x) all = ReduceProd(s) y = Reshape(x, all)",
    "expand": "s = Concat<axis = 0>(size, open, open) e = Equal(s, open) "
    "t = Where(e, one, s) y = Expand(x, t)",
    "range": "n = Squeeze(size) end = Squeeze(two) step = Squeeze(open) y = Range(n, end, step)",
    "towards_zero": "d = Sub(size, five) q = Div(d, two) m = Mod<fmod = 1>(d, two) "
    "both = Concat<axis = 0>(q, m) s = Abs(both) y = ConstantOfShape(s)",
    "backwards": "step = Neg(two) y = Slice(x, size, lowest, zero, step)",
    **{
        f"{op}_{factor}_{rounding}": f"f = Cast<to = 1>(size) c = Constant<value_float = {factor}>() "
        f"p = {op}(f, c) r = {rounding}(p) s = Cast<to = 7>(r) y = ConstantOfShape(s)"
        for op, factor, rounding in [("Mul", 0.5, "Ceil"), ("Mul", 0.7, "Floor"), ("Div", 3.0, "Ceil")]
    },
}


@pytest.mark.parametrize("name", SIZE_CHAINS)
def test_shape_arithmetic_becomes_sizes(name):
    source = parse("(float[n, 6] x) => (y)", CONSTANTS + "size = Shape<end = 1>(x) " + SIZE_CHAINS[name])
    model = on_cpu(source, n=(1, 40))
    for n in range(1, 41):
        assert_as_reference(model, source, normal(n, 6))


def test_a_size_that_is_not_arithmetic_is_refused_unless_static():
    body = "n = Shape(x) f = Cast<to = 1>(n) r = Sqrt(f) s = Cast<to = 7>(r) y = ConstantOfShape(s)"
    source = parse("(float[n] x) => (y)", body)
    with pytest.raises(
        ingot.CompileError, match=r"ConstantOfShape \(node 'y'\).*make the dimensions .* static"
    ):
        on_cpu(source, n=(1, 40))
    assert on_cpu(source, n=(17, 17))(normal(17)).shape == (4,)


def test_a_shape_from_an_input_is_refused():
    with pytest.raises(
        ingot.CompileError, match=r"Reshape \(node 'y'\).*input 's'; make that an initializer"
    ):
        on_cpu(parse("(float[6] x, int64[2] s) => (y)", "y = Reshape(x, s)"))


@pytest.mark.parametrize(
    "node",
    [
        'Conv<auto_pad = "SAME_LOWER", strides = [2, 3]>(x, w)',
        'MaxPool<auto_pad = "SAME_UPPER", strides = [2, 2], kernel_shape = [3, 3]>(x)',
        'AveragePool<auto_pad = "SAME_UPPER", strides = [2, 2], kernel_shape = [3, 3]>(x)',
        'Resize<mode = "linear", antialias = 1>(x, "", scales)',
        'Resize<nearest_mode = "ceil">(x, "", scales)',
        "Softmax<axis = 2>(x)",
    ],
)
def test_windows_over_dynamic_sides(node):
    scales = np.array([1, 1, 0.75, 1.5], np.float32)
    source = parse("(float[1, 2, h, w_] x) => (y)", f"y = {node}", 19, w=normal(4, 2, 3, 3), scales=scales)
    model = on_cpu(source, h=(4, 12), w_=(4, 12))
    for sides in [(4, 4), (7, 8), (12, 9)]:
        assert_as_reference(model, source, normal(1, 2, *sides))


def test_softmax_before_opset_13_spans_the_later_axes():
    x = normal(2, 3, 4)
    y = on_cpu(parse("(float[2, 3, 4] x) => (y)", "y = Softmax(x)", 11))(x)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum((1, 2), keepdims=True), rtol=1e-5)


@pytest.mark.parametrize("op, gates", [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_take_a_dynamic_length_and_sequence_lengths(op, gates):
    weights = {"w": normal(2, 4 * gates, 3), "r": normal(2, 4 * gates, 4), "b": normal(2, 8 * gates)}
    layer = f'y, h = {op}<direction = "bidirectional", hidden_size = 4>'
    whole = parse("(float[t, 2, 3] x) => (y, h)", f"{layer}(x, w, r, b)", **weights)
    model = on_cpu(whole, t=(1, 5))
    for length in (1, 3, 5):
        assert_as_reference(model, whole, normal(length, 2, 3))
    cut = on_cpu(parse("(float[5, 2, 3] x, int32[2] n) => (y, h)", f"{layer}(x, w, r, b, n)", **weights))
    x = normal(5, 2, 3)
    (y, h), (short_y, short_h) = cut(x, np.array([3, 5], np.int32)), model(x[:3])
    np.testing.assert_allclose(y[:, :, 0], np.pad(short_y[:, :, 0], [(0, 2), (0, 0), (0, 0)]), atol=1e-6)
    np.testing.assert_allclose(h[:, 0], short_h[:, 0], atol=1e-6)


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,jk,k", [(2, 3, 4), (4, 5), (5,)]),
        ("...ij,...jk->ki...", [(2, 1, 3, 4), (6, 4, 5)]),
        ("iji,kj->k", [(3, 4, 3), (2, 4)]),
        ("aB,c", [(2, 3), (4,)]),
    ],
)
def test_einsum(equation, shapes):
    names = [f"x{i}" for i in range(len(shapes))]
    ports = ", ".join(f"float{list(shape)} {name}" for name, shape in zip(names, shapes, strict=True))
    source = parse(f"({ports}) => (y)", f'y = Einsum<equation = "{equation}">({", ".join(names)})')
    inputs = [normal(*shape) for shape in shapes]
    np.testing.assert_allclose(on_cpu(source)(*inputs), np.einsum(equation, *inputs), atol=1e-5, strict=True)


def test_dimensions_may_be_unnamed_odd_or_sums():
    signature = '(float[past, ?] a, float["new tokens", ?] b, float[seq] c, float["past + seq"] d) => (y)'
    source = parse(signature, "y = Identity(d)")
    with pytest.raises(
        ingot.CompileError, match=r"\['past', 'a_1', 'new_tokens', 'b_1', 'seq'\] have no range"
    ):
        on_cpu(source)
    model = on_cpu(source, **dict.fromkeys(["past", "a_1", "new tokens", "b_1", "seq"], (0, 8)))
    assert model.outputs[0].shape == ("past + seq",)
    assert model(normal(2, 1), normal(4, 5), normal(3), normal(5)).shape == (5,)


def test_the_command_line_shows_the_flags_to_add(tmp_path, capsys):
    path = str(tmp_path / "m.onnx")
    onnx.save(parse("(float[batch, seq] x) => (y)", "y = Relu(x)"), path)
    assert _cli.main(["compile", path, "--dim", "seq=2:9"]) == 1
    assert "pass --dim batch=1:64 --dim seq=2:9 with your own limits" in capsys.readouterr().err
    assert _cli.main(["compile", path, "--target", "cpu", "--dim", "seq=2:9", "--dim", "batch=1:4"]) == 0
    assert ingot.load(tmp_path / "m.ingot").dims == {"batch": (1, 4), "seq": (2, 9)}


def test_it_needs_no_torch(tmp_path):
    onnx.save(parse("(float[2] x) => (y)", "y = Relu(x)"), tmp_path / "m.onnx")
    code = "import sys; sys.modules['torch'] = None; import ingot; ingot.compile('m.onnx', target='cpu')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_initializers_are_weights_unless_their_values_were_needed():
    weights = {
        "w": normal(3, 4),
        "b": normal(1),
        "shape": np.array([4, 2]),
        "half": np.array(0.5, np.float32),
    }
    body = "p = MatMul(x, w) q = Add(p, b) r = Reshape(q, shape) y = Mul(r, half)"
    model, x = on_cpu(parse("(float[2, 3] x) => (y)", body, **weights)), normal(2, 3)
    weights.update(w=weights["w"] * 2, b=weights["b"] + 1)
    model.set_weights(weights)
    assert_as_reference(model, parse("(float[2, 3] x) => (y)", body, **weights), x)
    for name in ("shape", "half"):
        with pytest.raises(ingot.WeightError, match=f"'{name}' was fixed at compile time"):
            model.set_weights({name: np.array(weights[name] * 2)})


def test_layers_are_named_after_nodes():
    source = parse("(float[2, 3] x) => (y)", '["/block/act"] r = Relu(x) y = Exp(r)')
    model = ingot.compile(source, target="sm_90", precision="fp16", keep_fp32=["/block"])
    assert [kernel.layers for kernel in model.kernels] == [("/block/act", "y")]


def test_an_if_on_data_takes_either_branch():
    branches = (
        "then_branch = a () => (p) { p = Gather(x, i) }, else_branch = b () => (q) { q = ReduceSum(x) }"
    )
    model = on_cpu(parse("(float[3] x, int64[1] i, bool c) => (y)", f"y = If<{branches}>(c)"))
    x = np.array([1, 2, 4], np.float32)
    assert model(x, np.array([1]), np.array(True)) == 2
    assert model(x, np.array([99]), np.array(False)) == 7  # the other branch's index is not a fault


def test_an_if_on_sizes_is_decided_at_import():
    branches = "then_branch = a () => (p) { p = Squeeze(x) }, else_branch = b () => (q) { q = Neg(x) }"
    source = parse("(float[n] x) => (y)", CONSTANTS + f"n = Shape(x) c = Equal(n, one) y = If<{branches}>(c)")
    assert on_cpu(source, n=(1, 1))(normal(1)).shape == ()
    model = on_cpu(source, n=(1, 8))
    assert_as_reference(model, source, normal(5))
    with pytest.raises(
        ingot.InputError, match=r"n is 1, .* the branch that it takes where n is 8 \(layer 'y'\)"
    ):
        model(normal(1))


def test_a_loop_is_unrolled_if_its_length_is_known():
    body = (
        "l (i, go, s) => (on, t, each) { on = Identity(go) row = Gather(x, i) t = Add(s, row) each = Neg(t) }"
    )
    source = parse(
        "(float[n, 2] x, float[2] z) => (y, all)",
        f'n = Shape<end = 1>(x) y, all = Loop<body = {body}>(n, "", z)',
    )
    x, z = normal(3, 2), normal(2)
    y, negated = on_cpu(source, n=(3, 3))(x, z)
    np.testing.assert_allclose(np.vstack([-negated, y]), (z + x.cumsum(0))[[0, 1, 2, 2]], atol=1e-6)
    with pytest.raises(
        ingot.CompileError, match=r"Loop \(node 'y'\): it is unrolled, but its trip count varies"
    ):
        on_cpu(source, n=(1, 3))


FUNCTION = '<domain: "local", opset_import: ["" : 18, "local" : 1]> Twice (a) => (b) {{ {} }}'


def test_local_functions_are_inlined():
    source = parse("(float[2] x) => (y)", "y = local.Twice(x)", functions=FUNCTION.format("b = Add(a, a)"))
    assert_as_reference(on_cpu(source), source, normal(2))
    source = parse(
        "(float[2] x) => (y)", "y = local.Twice(x)", functions=FUNCTION.format("b = local.Twice(a)")
    )
    with pytest.raises(ingot.FileError, match="its function 'Twice' calls itself"):
        on_cpu(source)


def test_one_error_lists_every_unsupported_operator():
    body = "[first] a = Det(x) b = Det(a) unused = Unique(x) [odd] c = local.Odd(b) y = RandomNormalLike(c)"
    with pytest.raises(ingot.CompileError) as caught:
        on_cpu(parse("(float[2, 2] x) => (y)", body))
    assert str(caught.value).splitlines()[:4] == [
        "the model has 3 operators that Ingot does not support:",
        "  Det (node 'first' and 1 more)",
        "  local::Odd (node 'odd')",
        "  RandomNormalLike (node 'y')",
    ]


@pytest.mark.parametrize(
    "node, opset, message",
    [
        ("Relu<slope = 2>(x)", 18, "the attribute 'slope' is not supported"),
        ("ReduceSum<axes = [0]>(x)", 18, "the attribute 'axes' is not supported"),
        ("Softmax<axis = 1.0>(x)", 18, "the attribute 'axis' must be of type INT"),
        ("Softmax<axis = 4294967296>(x)", 18, "there is no axis 4294967296"),
        ('Gelu<approximate = "fast">(x)', 20, "approximate is 'fast'; Ingot supports none, tanh"),
        ("ReduceMax<keepdims = 2>(x)", 18, "keepdims is 2; it must be 0 or 1"),
        ("MaxPool<kernel_shape = [2], strides = [0]>(x)", 18, r"strides is \[0\]"),
        ("MaxPool(x)", 18, "the attribute 'kernel_shape' is missing"),
        ("Relu(x, x)", 18, "it cannot have 2 inputs"),
        ("Cast<to = 12>(x)", 18, "the type uint32 is not supported"),
        ("BatchNormalization<training_mode = 1>(x, x, x, x, x)", 18, "training mode"),
        ("Clip<min = 0.0>(x)", 9, r"Clip of opset 9 \(node 'y'\)\nExport the model at an opset from 11"),
        ("Relu(x)", 999, "the model has opset 999"),
    ],
)
def test_what_is_not_understood_is_refused(node, opset, message):
    with pytest.raises(ingot.CompileError, match=message):
        on_cpu(parse("(float[1, 2, 4] x) => (y)", f"y = {node}", opset))


def test_nodes_may_be_out_of_order_but_not_in_a_cycle():
    assert on_cpu(parse("(float x) => (y)", "y = Neg(a) a = Abs(x)"))(np.float32(-2)) == -2
    for body, message in [
        ("a = Add(x, y) y = Neg(a)", "has a cycle: '[ay]' -> "),
        ("y = Add(x, y)", "has a cycle: 'y' -> 'y'"),
        ("y = Neg(lost)", "it reads 'lost'"),
        ("y = Neg(x) y = Abs(x)", "two of its nodes give 'y'"),
    ]:
        with pytest.raises(ingot.FileError, match=message):
            on_cpu(parse("(float x) => (y)", body))


def test_a_truncated_file_is_refused(tmp_path):
    whole = parse("(float[4] x) => (y)", "y = Add(x, w)", w=normal(4))
    del whole.opset_import[1:]
    data = whole.SerializeToString()
    for length in range(len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        with pytest.raises(ingot.FileError, match="truncated or not an ONNX model"):
            on_cpu(tmp_path / "m.onnx")
    whole.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(ingot.FileError, match="tensor 'w' is damaged"):
        on_cpu(whole)


@pytest.fixture
def external(tmp_path):
    """The path of a model whose weight is in w.bin beside it."""
    (tmp_path / "model").mkdir()
    source = parse("(float[4] x) => (y)", "y = Add(x, w)", w=normal(4))
    onnx.save(
        source, tmp_path / "model/m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0
    )
    return tmp_path / "model/m.onnx"


def test_external_data(external, tmp_path):
    np.testing.assert_array_equal(on_cpu(external)(normal(4)), 2 * normal(4))
    for name in ("m.onnx", "w.bin"):  # as Hugging Face's cache lays them out
        (tmp_path / "links").mkdir(exist_ok=True)
        (tmp_path / "links" / name).symlink_to(external.with_name(name))
    np.testing.assert_array_equal(on_cpu(tmp_path / "links/m.onnx")(normal(4)), 2 * normal(4))

    with pytest.raises(ingot.FileError, match="pass the model's path"):
        on_cpu(onnx.load(external, load_external_data=False))
    external.with_name("w.bin").write_bytes(b"short")
    with pytest.raises(ingot.FileError, match=r"'w\.bin', which is truncated: it has 5 bytes of 16"):
        on_cpu(external)
    external.with_name("w.bin").unlink()
    with pytest.raises(ingot.FileError, match=r"tensor 'w' is in 'w\.bin', which is missing"):
        on_cpu(external)


@pytest.mark.parametrize("location", ["../outside.bin", "{folder}/outside.bin", "link.bin"])
def test_external_data_stays_in_the_folder(external, tmp_path, location):
    external.with_name("w.bin").rename(tmp_path / "outside.bin")
    external.with_name("link.bin").symlink_to(tmp_path / "outside.bin")
    source = onnx.load(external, load_external_data=False)
    source.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    external.write_bytes(source.SerializeToString())
    with pytest.raises(ingot.FileError, match="outside the model's folder"):
        on_cpu(external)


def long_chain(count):
    """Gives back its input, through layers that each have a weight, a shape chain and views."""
    source = parse("(float[n, 4] v0) => (y)", f"y = Identity(v{count // 10})")
    for i in range(count // 10):
        source.graph.initializer.append(numpy_helper.from_array(np.full(4, i, np.float32), f"w{i}"))
        for op, inputs, output in [
            ("Add", "v# w#", "a#"),
            ("Shape", "a#", "s#"),
            ("Transpose", "a#", "t#"),
            ("Neg", "t#", "n#"),
            ("Transpose", "n#", "u#"),
            ("Abs", "s#", "z#"),
            ("Reshape", "u# z#", "r#"),
            ("Add", "r# w#", "b#"),
            ("Min", "b# v#", "m#"),
            ("Neg", "m#", f"v{i + 1}"),
        ]:
            names = inputs.replace("#", str(i)).split()
            source.graph.node.append(helper.make_node(op, names, [output.replace("#", str(i))]))
    return source


@pytest.mark.parametrize("count", [5_000, pytest.param(100_000, marks=pytest.mark.full)])
def test_a_long_graph_compiles(count):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    np.testing.assert_array_equal(on_cpu(long_chain(count), n=(1, 8))(x), x)


def operator_table():
    lines = ["| Operators | Attributes |", "|---|---|"]
    groups = collections.defaultdict(list)
    for name, attributes in _onnx.operators().items():
        groups[", ".join(f"`{each}`" for each in sorted(attributes)) or "None"].append(name)
    return "\n".join(
        lines + [f"| {', '.join(names)} | {attributes} |" for attributes, names in groups.items()]
    )


def test_the_manual_lists_the_operators():
    expected = f"These {len(_onnx.operators())} operators are supported.\n\n{operator_table()}\n"
    assert PAGE.read_text().endswith(expected), f"end {PAGE} with:\n{expected}"
