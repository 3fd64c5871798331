"""What the PyTorch front end takes, how calls map to it, and what it refuses."""

import collections
import dataclasses
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.export import Dim, export
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

import ingot
from accuracy import Function, assert_matches, randomize

NEWER_EXPORT = pytest.mark.skipif(torch.__version__ < "2.12", reason="torch.export 2.11 cannot trace it")
CPU = {"target": "cpu"}
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    value: torch.Tensor


torch.export.register_dataclass(Scores, serialized_type_name="test_import.Scores")


def compile_function(function, *inputs, axes=None, **options):
    shapes = axes and {"args": (axes,) * len(inputs)}
    return ingot.compile(Function(function), inputs, dynamic_shapes=shapes, target="cpu", **options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


class Scaled(nn.Module):
    def forward(self, x, extras, scale=1.0, *, bias=None, mode="sum"):
        y = (x + extras["a"] - extras["b"][1]) * scale
        return y if bias is None else y + bias


@pytest.fixture(scope="module")
def scaled():
    x, extras = torch.randn(3), {"a": torch.randn(3), "b": [None, torch.randn(3)]}
    return ingot.compile(Scaled(), (x, extras, 2.0), {"bias": x}, target="cpu"), x, extras


def test_inputs_are_named_after_parameters(scaled):
    model, _, _ = scaled
    assert [port.name for port in model.inputs] == ["x", "extras.a", "extras.b_1", "bias"]


def test_arguments_come_by_position_or_name(scaled):
    model, x, extras = scaled
    bias = torch.randn(3)  # the example had x here, and the two must not have become one input
    expected = Scaled()(x, extras, 2.0, bias=bias)
    assert_same(model(x, extras, 2.0, bias=bias), expected)
    assert_same(model(bias=bias, scale=2.0, extras=dict(reversed(extras.items())), x=x, mode="sum"), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, e: m(x, e, 3.0, bias=x), "'scale' is 3.0, but the model was compiled for 2.0"),
        (lambda m, x, e: m(x, e, bias=x), "'scale' is left at its default, 1.0"),
        (lambda m, x, e: m(x, e, 2.0), "'bias' is missing"),
        (lambda m, x, e: m(x, e, 2.0, x), "takes 3 arguments by position"),
        (lambda m, x, e: m(x, e, 2.0, bias=x, x=x), "'x' is given twice"),
        (lambda m, x, e: m(x, e, 2.0, bias=x, mode="max"), "'mode' is 'max'"),
        (lambda m, x, e: m(x, e, 2.0, bias=x, other=1), "no argument 'other'"),
        (lambda m, x, e: m(x, {"a": x}, 2.0, bias=x), "'extras' must be a mapping with the keys"),
        (lambda m, x, e: m(x, {"a": x, "b": [x, x]}, 2.0, bias=x), "is a Tensor, but .* compiled for None"),
    ],
)
def test_calls_that_differ_from_the_trace_are_refused(scaled, call, message):
    with pytest.raises(ingot.InputError, match=message):
        call(*scaled)


def test_results_keep_their_structure(tmp_path):
    def results(x):
        return {"pair": Pair(x - 1, x), "list": [x * 2, None, 3], "top": x.max(0), "scores": Scores(x + 1)}

    x = torch.randn(4, 2)
    compile_function(results, x).save(tmp_path / "m.ingot")
    actual, expected = ingot.load(tmp_path / "m.ingot")(x), results(x)
    assert [type(value) for value in actual.values()] == [type(value) for value in expected.values()]
    assert_same(actual.pop("scores").value, expected.pop("scores").value)
    assert_same(actual, expected)


def test_model_output_with_and_without_transformers(tmp_path):
    config = hf.BertConfig(
        vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    bert, ids = hf.BertModel(config).eval(), torch.tensor([[1, 2, 3]])
    model = ingot.compile(bert, (ids,), target="cpu")
    assert type(model(ids)) is type(bert(ids))
    assert [port.name for port in model.outputs] == ["last_hidden_state", "pooler_output"]
    model.save(tmp_path / "m.ingot")
    script = """
import sys, numpy, ingot
out = ingot.load(sys.argv[1])(input_ids=numpy.array([[1, 2, 3]]))
assert out.pooler_output is out["pooler_output"] is out[1] and out[0].shape == (1, 3, 8)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.ingot"], check=True)


def test_weights_are_copied_and_tied_names_are_aliases():
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))
    module[2].weight = module[0].weight
    x = torch.randn(2, 4)
    model, before = ingot.compile(module, (x,), target="cpu"), module(x)
    nn.init.normal_(module[0].weight)
    assert_same(model(x), before)
    model.set_weights({"2.weight": module[0].weight})
    assert_same(model(x), module(x))


def test_meta_weights_are_set_later():
    with torch.device("meta"):
        model = ingot.compile(nn.Linear(4, 3), (torch.empty(2, 4),), target="cpu")
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    with pytest.raises(ingot.WeightError, match="'bias'"):
        model(x)
    model.set_weights(module.state_dict())
    assert_same(model(x), module(x))


def test_buffers_outside_the_state_dict_are_always_saved(tmp_path):
    module = nn.Linear(4, 3)
    module.register_buffer("offset", torch.randn(3), persistent=False)
    module.register_forward_hook(lambda self, _, y: y + self.offset)
    x = torch.randn(2, 4)
    ingot.compile(module, (x,), target="cpu").save(tmp_path / "m.ingot", weights=False)
    model = ingot.load(tmp_path / "m.ingot")
    model.set_weights(module.state_dict())
    assert_same(model(x), module(x))


def test_channels_last_example_sets_the_expected_order():
    x = torch.randn(1, 3, 4, 5)
    for example, noted in [(x, False), (x.to(memory_format=torch.channels_last), True)]:
        model = compile_function(torch.relu, example, axes={0: Dim("batch", min=1, max=4)})
        assert ("order=[0, 2, 3, 1]" in model.graph_text) == noted
        assert_same(model(x), x.relu())


def test_dimensions_keep_their_names_and_dims_narrows_them():
    axes = {0: Dim("batch"), 1: 2 * Dim("half", min=1, max=20) + 1}
    model = compile_function(lambda x: x[:, 1:].sum(0), torch.randn(1, 3), axes=axes, dims={"batch": (1, 8)})
    assert model.dims == {"batch": (1, 8), "half": (1, 20)}
    assert model.inputs[0].shape == ("batch", "2*half + 1")
    for x in (torch.randn(1, 3), torch.randn(8, 41)):
        assert_same(model(x), x[:, 1:].sum(0))


@pytest.mark.parametrize("hint", [Dim.AUTO, Dim.DYNAMIC], ids=["auto", "dynamic"])
def test_unnamed_dimensions_are_named_after_their_input(hint):
    with pytest.raises(ingot.CompileError, match=r"no upper bound.*dims=\{'input_0'"):
        ingot.compile(nn.ReLU(), (torch.randn(3, 2),), dynamic_shapes=({0: hint},), target="cpu")
    options = {"dynamic_shapes": ({0: hint},), "dims": {"input_0": (1, 9)}}
    assert_matches(
        nn.ReLU(), (torch.randn(3, 2),), torch.float32, CPU, more_inputs=[(torch.randn(1, 2),)], **options
    )


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"batch": (1, 99)}, "can only narrow"),
        ({"bach": (1, 4)}, r"\['bach'\].*\['batch'\]"),
        ({"batch": (4, 1)}, "0 <= min <= max"),
        ({"batch": 4}, r"give \(min, max\)"),
    ],
)
def test_bad_dims_are_refused(dims, message):
    with pytest.raises(ingot.CompileError, match=message):
        compile_function(torch.relu, torch.randn(2), axes={0: Dim("batch", max=8)}, dims=dims)


def test_exported_program_and_file(tmp_path):
    module = randomize(
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.GroupNorm(2, 4))
    )
    program = export(module, (torch.randn(2, 3, 8, 8),), dynamic_shapes=({0: Dim("batch", min=1, max=8)},))
    torch.export.save(program, tmp_path / "m.pt2")
    assert ingot.compile(program, dims={"batch": (1, 5)}, target="cpu").dims == {"batch": (1, 5)}
    for source in (program, program.run_decompositions(), tmp_path / "m.pt2"):
        model = ingot.compile(source, target="cpu")
        for x in (torch.randn(1, 3, 8, 8), torch.randn(8, 3, 8, 8)):
            assert_same(model(input=x), module(x))


class Divisible(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] % 8 == 0 else x * 3


@pytest.mark.parametrize("form", ["module", "guards", "assertions", "file"])
def test_a_branch_on_a_size_is_checked_on_each_call(form, tmp_path):
    example, named = (torch.ones(16),), ({0: Dim("x_0", min=2, max=64)},)
    if form == "module":
        model = ingot.compile(Divisible(), example, dynamic_shapes=named, target="cpu")
    else:
        deferred = form == "assertions"
        shapes = named if deferred else ({0: Dim.DYNAMIC},)
        source = export(
            Divisible(), example, dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=deferred
        )
        if form == "file":
            torch.export.save(source, tmp_path / "m.pt2")
            source = tmp_path / "m.pt2"
        model = ingot.compile(source, dims={"x_0": (2, 64)}, target="cpu")
    assert_same(model(torch.ones(40)), torch.full((40,), 2.0))
    with pytest.raises(ingot.InputError, match=r"x_0 is 41.*x_0 % 8.*an example like this"):
        model(torch.ones(41))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.squeeze(0),
        lambda x: x[1],
        lambda x: x[:2] * x[:2].shape[0],
        lambda x: x * max(x.shape[0], 2),
        lambda x: x + 1 if x.shape == (1, 3) else x,
        lambda x: x + torch.tensor([1.0, 2, 3] if x.shape[0] > 1 else [4.0, 5, 6]),
        lambda x: (x, None) if x.shape[0] > 1 else (x, 1),
        lambda x: x.view(-1, 2) if x.numel() % 2 == 0 else x,
        lambda x: F.max_pool2d(x[None, None], 2, 2, 1, ceil_mode=True),
        lambda x: torch.einsum("ab,cb->ac", x, x).squeeze(),
        lambda x: F.pad(x, (0, int(-x.shape[0] % 2))),
        lambda x: sum(x for _ in range(1 + x.shape[0] % 2)),
        lambda x: x * [2.0, 3.0][x.shape[0] % 2],
        pytest.param(lambda x: x * {True: 2.0, False: 3.0}[x.shape[0] % 2 == 0], marks=NEWER_EXPORT),
        lambda x: x * float(x.shape[0] % 2),
        lambda x: x + int(1 // x.shape[0]),
        lambda x: x.sum(x.shape[0] % 2),
        lambda x: x * (2 if guard_or_false(x.shape[0] == 1) else 3),
        lambda x: x * (2 if statically_known_true(x.shape[0] > 1) else 3),
        lambda x: x * x.shape[0] ** -0.5 * (x.shape[0] / 3) ** 0.5,
    ],
)
def test_every_size_is_right_or_refused(function):
    model = compile_function(function, torch.randn(4, 3), axes={0: Dim("n", min=1, max=7)})
    served = []
    for n in range(1, 8):
        x = torch.randn(n, 3)
        try:
            actual = model(x)
        except ingot.InputError:
            continue
        assert_same(actual, function(x))
        served.append(n)
    assert {4, 6} <= set(served)


@pytest.mark.parametrize(
    "freeze", [lambda n: int(n**0.5), pytest.param(lambda n: float(n / 2), marks=NEWER_EXPORT)]
)
def test_a_frozen_size_that_no_guard_can_check_is_refused(freeze):
    with pytest.raises(ingot.CompileError, match=r"cannot check.*static"):
        compile_function(lambda x: x * freeze(x.shape[0]), torch.ones(16), axes={0: Dim("n", min=2, max=64)})


@pytest.mark.parametrize(("holds", "bad"), [(lambda n: n % 8 == 0, 13), (lambda n: n > 1, 1)])
def test_what_the_module_asserts_of_sizes_is_checked_on_each_call(holds, bad):
    def function(x):
        torch._check(holds(x.shape[0]))
        return x * 2

    model = compile_function(function, torch.ones(16), axes={0: Dim("n", min=1, max=64)})
    assert_same(model(torch.ones(24)), torch.full((24,), 2.0))
    with pytest.raises(ingot.InputError, match=f"n is {bad}"):
        model(torch.ones(bad))


@pytest.mark.parametrize("function", [lambda x: x * 2 if x.shape[0] == 1 else x * 3, torch.squeeze])
def test_a_branch_on_a_size_of_one_asks_for_a_static_model(function):
    x = torch.ones(1, 3)
    with pytest.raises(ingot.InputError, match=r"b is 1.*a separate model for this size, with b static"):
        compile_function(function, x, axes={0: Dim("b", min=1, max=4)})(x)
    assert_same(compile_function(function, x)(x), function(x))


def test_branches_that_make_no_difference_need_no_guard():
    def function(x):
        row = x[:1].flip(1)
        if x.shape[0] != 1:
            row = row.expand(x.shape[0], -1)
        return torch.cat([x, row], 1) * (2 if x.shape[1] > 1 or x.dim() == 2 else 3)

    axes = {0: Dim("n", min=1, max=4), 1: Dim("m", min=1, max=4)}
    model = compile_function(function, torch.randn(1, 1), axes=axes)
    for shape in [(1, 1), (1, 3), (4, 1), (2, 2)]:
        x = torch.randn(shape)
        assert_same(model(x), function(x))


def test_writes_through_views_are_seen():
    def function(x):
        y = x * 2
        row, same = y[0], F.dropout(y, training=False)
        y.add_(1)
        row.mul_(3)
        return y, row + 0, same

    assert_matches(function, (torch.randn(3, 4),), torch.float32, CPU)


def test_regions_without_gradients_or_autocast_are_inlined():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y = x.cos()
        with torch.enable_grad():
            return y * x

    assert_matches(function, (torch.randn(3, 4),), torch.float32, CPU)


def test_the_callers_autocast_changes_nothing():
    module, x = nn.Linear(4, 4), torch.randn(3, 4)
    with torch.autocast("cpu"):
        model = ingot.compile(module, (x,), **CPU)
    torch.testing.assert_close(model(x), module(x))


@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}, {"proj_size": 2}])
def test_an_lstm_gives_its_final_states_in_their_own_shape(options):
    module, x = nn.LSTM(4, 4, **options).requires_grad_(False), torch.randn(3, 2, 4)
    assert_same(ingot.compile(module, (x,), target="cpu")(x), module(x))


def test_one_error_lists_every_missing_operator():
    layers = collections.OrderedDict(
        noise=Function(lambda x: x + torch.rand_like(x)),
        special=Function(lambda x: x.erfinv().erfinv()),
        inverse=Function(torch.linalg.matrix_exp),
    )
    with pytest.raises(ingot.CompileError) as refusal:
        ingot.compile(nn.Sequential(layers), (torch.randn(1, 2, 3, 3),), target="cpu")
    for part in [
        "cannot import 3 operators",
        "aten.rand_like (layer 'noise'",
        "aten.erfinv (layer 'special', ",
        "and 1 more",
        "aten.linalg_matrix_exp (layer 'inverse'",
    ]:
        assert part in str(refusal.value)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.Dropout()), r"layer '0'.*\.eval\(\)"),
        (nn.Sequential(nn.BatchNorm1d(4)), r"\.eval\(\)"),
        (nn.ReLU(inplace=True), "never writes to its inputs"),
        (Function(lambda x: x[0].repeat_interleave(x[1].long())), "pass output_size"),
        (Function(lambda x: x * x.sum().item()), "cannot import"),
        (
            Function(lambda x: x if x.sum() > 0 else -x),
            r"cannot trace Function.*data \(test_import.py.*where",
        ),
        (
            Function(lambda x: F.adaptive_max_pool2d(x[None], 1, return_indices=True)),
            "result 1 is not supported",
        ),
        (Function(lambda x: x.to(torch.complex64)), "complex64"),
        (Function(lambda x: x + torch.rand(4)), "aten.rand"),
        (Function(lambda x: F.one_hot(x.long())), "pass num_classes"),
        (Function(lambda x: None), "returns no tensor"),
        (nn.Bilinear(4, 4, 4), "missing a required argument"),
        (torch.relu, "pass an nn.Module"),
    ],
)
def test_refusals_give_the_reason(module, message):
    with pytest.raises(ingot.CompileError, match=message):
        ingot.compile(module, (torch.randn(3, 4),), target="cpu")


def test_an_encoder_with_a_mask_must_be_told_whether_it_is_causal():
    module = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8), 1, enable_nested_tensor=False).eval()
    inputs = torch.randn(5, 2, 8), nn.Transformer.generate_square_subsequent_mask(5)
    with pytest.raises(ingot.CompileError, match=r"tensor's data \(transformer.py.*pass is_causal"):
        ingot.compile(module, inputs, target="cpu")
    model = ingot.compile(module, inputs, {"is_causal": True}, target="cpu")
    assert_same(model(*inputs, is_causal=True), module(*inputs))


def test_unreadable_files_are_refused(tmp_path):
    with pytest.raises(ingot.FileError, match="no such file"):
        ingot.compile(tmp_path / "m.pt2", target="cpu")
    (tmp_path / "m.pt2").write_text("not a program")
    with pytest.raises(ingot.FileError, match=r"torch\.export\.save"):
        ingot.compile(tmp_path / "m.pt2", target="cpu")


@NEWER_EXPORT
def test_one_graph_serves_both_sides_of_a_branch_where_they_agree():
    def function(x):
        padded = x if x.shape[0] % 4 == 0 else F.pad(x, (0, -x.shape[0] % 4))
        return padded.view(-1, 4).sum(1) * (2 if x.shape[0] % 11 else 3)

    for example in (16, 17):
        shapes = {"args": ({0: Dim("n", min=8, max=44)},)}
        model = ingot.compile(Function(function), (torch.ones(example),), dynamic_shapes=shapes, target="cpu")
        for n in (8, 9, 15, 28):
            assert torch.equal(model(torch.arange(n) * 1.0), function(torch.arange(n) * 1.0))
        for n in (11, 44):
            with pytest.raises(ingot.InputError, match="traced only for"):
                model(torch.ones(n))


def test_a_size_may_be_a_rounded_quotient():
    def function(x):
        return x.new_ones(math.ceil(x.shape[0] / 3)), x.new_ones(math.floor(x.shape[0] / 3))

    shapes = {"args": ({0: Dim("n", min=8, max=44)},)}
    model = ingot.compile(Function(function), (torch.ones(16),), dynamic_shapes=shapes, target="cpu")
    assert [[len(y) for y in model(torch.ones(n))] for n in (9, 10, 11)] == [[3, 3], [4, 3], [4, 3]]


def test_a_dimension_may_be_a_formula_of_others():
    module, args = Function(lambda x, half: x[::2] + half), (torch.ones(9), torch.ones(5))
    shapes = {"args": ({0: Dim("n", min=3, max=40)}, {0: Dim("half", min=2, max=20)})}
    model = ingot.compile(module, args, dynamic_shapes=shapes, dims={"half": "(n + 1) // 2"}, target="cpu")
    assert model.dims == {"n": (3, 40)}
    assert model(torch.arange(6.0), torch.ones(3)).tolist() == [1, 3, 5]
    with pytest.raises(ingot.InputError, match="is 4, but must be 3"):
        model(torch.ones(6), torch.ones(4))
    with pytest.raises(ingot.CompileError, match=r"dims\['half'\] is 'm // 2'.* which are \['n'\]"):
        ingot.compile(module, args, dynamic_shapes=shapes, dims={"half": "m // 2"}, target="cpu")


def test_a_square_example_does_not_tie_the_sides():
    sides = {2: Dim("height", min=8, max=16), 3: Dim("width", min=8, max=16)}
    options = {"dynamic_shapes": (sides,), "more_inputs": [(torch.randn(1, 4, 12, 8),)]}
    function = lambda x: F.softshrink(x).transpose(2, 3)  # noqa: E731
    assert_matches(function, (torch.randn(1, 4, 16, 16),), torch.float32, {"target": "cpu"}, **options)


def test_branches_that_differ_in_the_sign_of_zero_stay_apart():
    module = Function(lambda x: x / torch.tensor([0.0, 0.0] if x.shape[0] % 2 else [-0.0, -0.0]))
    model = ingot.compile(
        module, (torch.ones(5, 2),), dynamic_shapes={"args": ({0: Dim("n", max=9)},)}, target="cpu"
    )
    with pytest.raises(ingot.InputError, match="traced only for"):
        model(torch.ones(4, 2))


@pytest.mark.parametrize("form", ["nested", "flat", "tuple"])
def test_dynamic_shapes_of_collected_keywords(form):
    class Collects(nn.Module):
        def forward(self, x, **others):
            return x * others["y"] + others["shift"]

    axes, module = {0: Dim("n", max=9)}, Collects()
    others = {"shift": None, "y": axes}
    shapes = {"nested": {"x": axes, "others": others}, "flat": {"x": axes} | others, "tuple": (axes, others)}
    kwargs = {"shift": 2, "y": torch.ones(3)}
    model = ingot.compile(module, (torch.ones(3),), kwargs, dynamic_shapes=shapes[form], target="cpu")
    x = torch.arange(7.0)
    assert torch.equal(model(x, shift=2, y=x), x * x + 2)
    assert "forward" not in vars(module)
    with pytest.raises(ingot.CompileError, match=r"give '\*\*others' a dict with the keys \['shift', 'y'\]"):
        ingot.compile(module, (torch.ones(3),), kwargs, dynamic_shapes=(axes, axes), target="cpu")
