"""`precision="fp16"` and `"bf16"`: as safe as autocast, and never silent about an overflow."""

import re

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn

import ingot
from accuracy import Function, assert_converted_accurate, randomize
from backends import home_of
from harness import CPU, UNTIMED, Case, randn
from ingot._compile import compile_with

BOTH = pytest.mark.parametrize("precision", ["fp16", "bf16"])


def check(module, args, precision, backend=CPU, **options):
    model = compile_with(module, args, precision=precision, **backend, **options)
    assert_converted_accurate(model(*args), module, args, precision)
    return model


def remedy_in(error):
    return re.findall(r"'([^']*)'", re.search(r"add (.*) to keep_fp32", str(error))[1])


class Tabular(nn.Module):
    """Standardises raw features in some way, and then has a linear layer."""

    def __init__(self, mean, spread, prepare):
        super().__init__()
        self.norm, self.linear, self.prepare = nn.BatchNorm1d(16), nn.Linear(16, 8), prepare
        self.norm.running_mean.fill_(mean)
        self.norm.running_var.fill_(spread**2)
        self.table = nn.Embedding(32, 16, _weight=mean + spread * randn(32, 16))

    def forward(self, a, b, rows):
        return self.linear(self.prepare(self, a, b, rows))


RAW = {
    "joined": lambda m, a, b, rows: m.norm(torch.cat([a, b], 1)),
    "padded": lambda m, a, b, rows: m.norm(F.pad(a[None], (0, 8), mode="replicate")[0]),
    "gathered": lambda m, a, b, rows: m.norm(torch.cat([a, b], 1)[rows]),
    "pooled": lambda m, a, b, rows: m.norm(F.max_pool1d(torch.cat([a, b, b, a], 1), 2)),
    "resized": lambda m, a, b, rows: m.norm(F.interpolate(a[None], size=16, mode="linear")[0]),
    "looked up": lambda m, a, b, rows: m.norm(m.table(rows)),
    "differences": lambda m, a, b, rows: torch.cat([a, b, a[:, :1]], 1).diff() / m.norm.running_var.sqrt(),
    "layer norm": lambda m, a, b, rows: F.layer_norm(torch.cat([a, b], 1), [16]),
}


@pytest.mark.parametrize(("precision", "mean", "spread"), [("bf16", 2000, 5), ("fp16", 2e5, 500)])
@pytest.mark.parametrize("name", RAW)
def test_raw_inputs_stay_fp32_until_a_product(name, precision, mean, spread):
    args = (mean + spread * randn(32, 8), mean + spread * randn(32, 8), torch.randperm(32))
    check(Tabular(mean, spread, RAW[name]).eval(), args, precision)


@BOTH
@pytest.mark.parametrize("measure", ["box_iou", "generalized_box_iou", "distance_box_iou"])
def test_boxes_overlap(measure, precision):
    corners = torch.rand(2, 6, 2) * 100
    args = tuple(torch.cat([corners, corners + 400], -1))
    function = getattr(torchvision.ops, measure)
    model = compile_with(Function(function), args, precision=precision, **CPU)
    torch.testing.assert_close(model(*args), function(*args))


@BOTH
@pytest.mark.parametrize(
    "tail",
    [
        lambda y: (y + 2000).flip(1).diff(),
        lambda y: (y * 3).softmax(1).t().clamp(min=0).log().flip(0),
        lambda y: torch.cat([(y * 4).exp(), y], 1).roll(1, 1),
    ],
    ids=["offset", "probabilities", "exponential"],
)
def test_what_follows_the_last_product_stays_fp32(tail, precision):
    # The product is exact, so any error is a later rounding.
    x, w = torch.randint(-8, 9, (16, 32)).float(), torch.eye(32)
    case = Case(lambda x, w: tail(F.linear(x, w) / 1.01), [x], [w], dtype=torch.float32)
    torch.testing.assert_close(
        case.compile(CPU, precision=precision)(x), case.references([x])[0], atol=1e-3, rtol=1e-5
    )


@pytest.mark.parametrize(
    "other",
    [torch.log, lambda p: p.t().clamp(min=1e-30).log(), torch.reciprocal],
    ids=["log", "clamped log", "reciprocal"],
)
def test_a_tiny_probability_that_a_product_reads_is_kept_for_its_other_reader(other):
    def function(x, w):
        p = F.linear(x, w).softmax(1)
        return other(p), F.linear(p, w)

    x = torch.randint(-20, 21, (16, 32)).float()
    case = Case(function, [x], [torch.eye(32)], dtype=torch.float32)
    torch.testing.assert_close(case.compile(CPU, precision="fp16")(x)[0], case.references([x])[0][0])


class PreNorm(nn.Module):
    """Its stream starts at a product, and grows far past fp16's range."""

    def __init__(self, norm):
        super().__init__()
        self.first, self.norm = nn.Linear(64, 64), norm
        self.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
        for block in self.blocks:
            block.bias.data.fill_(3e4)
            block.weight.data *= 1e3

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + block(self.norm(x))
        return self.norm(x)


@pytest.mark.parametrize("norm", [nn.LayerNorm(64), nn.RMSNorm(64), nn.GroupNorm(2, 64)], ids=str)
def test_a_residual_stream_stays_fp32(norm):
    module, x = PreNorm(norm).requires_grad_(False), randn(8, 64)
    model = compile_with(module, (x,), precision="fp16", **CPU)
    assert (model(x) - module(x)).norm() < 1e-3 * module(x).norm()


def test_a_residual_stream_on_a_gpu(backend):
    module, x = PreNorm(nn.RMSNorm(64)).requires_grad_(False), randn(8, 64)
    model = compile_with(module, (x,), precision="fp16", **backend)
    assert (model(x) - module(x)).norm() < 1e-3 * module(x).norm()


def test_a_stream_that_norms_reset_is_narrow():
    config = hf.BertConfig(vocab_size=99, hidden_size=64, num_hidden_layers=2, num_attention_heads=2)
    module, ids = randomize(hf.BertForSequenceClassification(config)), torch.randint(99, (2, 40))
    model = check(module, (ids,), "fp16")
    assert not re.findall(r"float32\[80, \d+\] = (?:matmul|attention)", model.graph_text)


def test_a_residual_cnn_is_narrow():
    module, x = randomize(torchvision.models.resnet18()), randn(1, 3, 32, 32)
    assert not re.findall(r"float32\[.*\] = convolution", check(module, (x,), "fp16").graph_text)


def test_a_model_of_halves_is_unchanged():
    module, x = PreNorm(nn.LayerNorm(64)).half(), randn(8, 64).half()
    module._keep_in_fp32_modules = ["first"]
    plain, converted = (compile_with(module, (x,), precision=each, **UNTIMED) for each in (None, "fp16"))
    assert [kernel.source for kernel in plain.kernels] == [kernel.source for kernel in converted.kernels]


class Loud(nn.Module):
    """A block whose hidden values do not fit fp16 where its input is large."""

    def __init__(self, up, down):
        super().__init__()
        self.up, self.wo = up, down
        self.up.weight.data *= 1e3
        self.wo.weight.data /= 1e2

    def forward(self, x):
        return self.wo(self.up(x).relu()).tanh() * x


class Blocks(nn.Module):
    def __init__(self, make=lambda: nn.Linear(64, 64)):
        super().__init__()
        self.blocks = nn.Sequential(*(Loud(make(), make()) for _ in range(3)))
        self.requires_grad_(False)

    def forward(self, x):
        return self.blocks(x)


WRITERS = {
    "matmul": (lambda: nn.Linear(64, 64), (9, 64)),
    "odd matmul": (lambda: nn.Linear(13, 13), (9, 13)),
    "convolution": (lambda: nn.Conv2d(32, 32, 3, padding=1), (1, 32, 5, 5)),
    "depthwise": (lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8), (1, 8, 5, 5)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_an_overflow_names_its_layer_and_remedy(name, backend):
    make, shape = WRITERS[name]
    module, x = Blocks(make), randn(*shape).to(home_of(backend["device"]))
    model = compile_with(module, (x.cpu(),), precision="fp16", **backend)
    before = model(x)
    with pytest.raises(
        ingot.InputError, match=r"layer 'blocks.0.up': a value does not fit float16"
    ) as caught:
        model(x * 1000)
        model.synchronize()
    assert remedy_in(caught.value) == ["blocks.*.wo"]
    assert torch.equal(model(x), before)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(x * 1e3, w),
        lambda x, w: F.linear(F.linear(x, w) * F.linear(x, w.t() * 9), w),
        lambda x, w: F.layer_norm(F.linear(x, w * 999), [32]) @ w,
        lambda x, w: F.scaled_dot_product_attention(*F.linear(x, w * 999)[None].expand(3, 9, 32)[:, None]),
        lambda x, w: torch.cat([F.linear(x, w * 999)[:, :16], x[:, 16:]], 1) @ w,
        lambda x, w: (x.abs().cumsum(1) * 99) @ w,
    ],
    ids=["input", "gate", "norm", "attention", "concatenation", "scan"],
)
def test_following_the_remedies_ends_in_the_right_result(function):
    case, kept = Case(function, [randn(9, 32) * 100], [randn(32, 32)], dtype=torch.float32), []
    for _ in range(3):
        try:
            result = case.compile(CPU, precision="fp16", keep_fp32=kept)(*case.inputs)
            break
        except ingot.InputError as error:
            kept += remedy_in(error)
    expected = case.references(case.inputs)[0]
    assert kept and (result - expected).norm() < 2e-3 * expected.norm()


def test_infinities_and_the_largest_half_are_no_overflow(backend):
    x = torch.zeros(3, 64)
    x[0, 0], x[1, 0], x[2, 0] = 65519, torch.inf, torch.nan
    case = Case(lambda x, w: F.linear(F.linear(x, w).relu(), w), [x], [torch.eye(64)], dtype=torch.float32)
    result = case.compile(backend, precision="fp16")(x)
    assert result[0, 0] == 65504 and result[1:].isnan().all()


def test_rows_past_the_end_of_a_tile_are_no_overflow(backend):
    def function(x, w):
        return F.linear(100 / (F.linear(x, w) + 1e-3), w)

    case = Case(function, [1 + torch.rand(5, 40)], [torch.rand(40, 40)], dtype=torch.float32)
    result = case.compile(backend, precision="fp16")(*case.inputs)
    torch.testing.assert_close(result, case.references(case.inputs)[0], rtol=2e-3, atol=0)


def selected(x, w):
    return F.linear(x[x[:, 0] < 1e3], w)


def scaled_if_large(x, w):
    return torch.cond(x.abs().max() < 100, lambda x: F.linear(x, w), lambda x: F.linear(x / 1e8, w), (x,))


@pytest.mark.parametrize("function", [selected, scaled_if_large])
def test_values_that_the_module_leaves_out_are_no_overflow(function, backend):
    small, w = randn(6, 16), randn(8, 16)
    large = small.index_fill(0, torch.tensor([0, 3]), 1e9)
    model = compile_with(Function(function), (small, w), precision="fp16", **backend)
    for x in (small, large):
        torch.testing.assert_close(model(x, w), function(x, w), rtol=5e-3, atol=2e-2)


def test_a_weight_that_does_not_fit_is_refused(backend):
    module, x = nn.Sequential(nn.Linear(16, 16)).requires_grad_(False), randn(4, 16)
    model = compile_with(module, (x,), precision="fp16", **backend)
    before = model(x)
    with pytest.raises(ingot.WeightError, match=r"layer '0': a weight does not fit float16.*add '0' to keep"):
        model.set_weights({"0.weight": torch.full((16, 16), 1e5)})
    assert torch.equal(model(x), before)


def test_the_check_survives_saving(tmp_path):
    compile_with(Blocks(), (randn(2, 64),), precision="fp16", **CPU).save(tmp_path / "m.ingot")
    with pytest.raises(ingot.InputError, match="does not fit float16"):
        ingot.load(tmp_path / "m.ingot")(randn(2, 64) * 1000)


def fp32_products(model):
    found = re.findall(r"(%\d+): (\w+)\[.*= (?:matmul\((%\d+))?.*?(?:# ([\w.]+).*)?$", model.graph_text, re.M)
    types = {name: dtype for name, dtype, _, _ in found}
    return [layer for _, _, operand, layer in found if operand and types[operand] == "float32"]


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        ("wo", ["0.wo", "1.wo", "2.wo"]),
        ("blocks.*.wo", ["0.wo", "1.wo", "2.wo"]),
        ("blocks.[02].wo", ["0.wo", "2.wo"]),
        ("blocks.1", ["1.up", "1.wo"]),
        ("*.1.u?", ["1.up"]),
    ],
)
def test_keep_fp32_takes_names_and_globs(pattern, layers):
    model = compile_with(Blocks(), (randn(2, 64),), precision="fp16", keep_fp32=[pattern], **CPU)
    assert fp32_products(model) == [f"blocks.{layer}" for layer in layers]


@pytest.mark.parametrize("pattern", ["w", "1", "blocks.*.w", ""])
def test_a_part_of_a_name_or_a_bare_index_names_nothing(pattern):
    with pytest.raises(ingot.CompileError, match="no layer of that name"):
        compile_with(Blocks(), (randn(2, 64),), precision="fp16", keep_fp32=[pattern], **CPU)


@pytest.mark.parametrize(
    ("attribute", "precision", "count"),
    [
        ("_keep_in_fp32_modules", "fp16", 3),
        ("_keep_in_fp32_modules", "bf16", 0),
        ("_keep_in_fp32_modules_strict", "bf16", 3),
    ],
)
def test_a_models_own_list_is_honoured(attribute, precision, count):
    inner = Blocks()
    inner.unused = nn.Linear(2, 2)
    setattr(inner, attribute, ["wo", "unused", "absent"])
    model = compile_with(nn.Sequential(inner), (randn(2, 64),), precision=precision, **CPU)
    assert fp32_products(model) == [f"0.blocks.{i}.wo" for i in range(count)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: torch.nan_to_num(x * x),
        lambda x, w: torch.where((x * x).double().isinf(), 1, x),
        lambda x, w: torch.nan_to_num(-x * x, neginf=-1),
        lambda x, w: torch.nan_to_num(F.linear(x, w * 300)),
        lambda x, w: (x * x).isinf(),
        lambda x, w: (x * x).float().isfinite(),
        lambda x, w: torch.where((y := x * x).abs() < torch.inf, y, 0),
        lambda x, w: (x * 10).long(),
        lambda x, w: (x * 10).floor(),
        lambda x, w: (x * 10) % 1,
        lambda x, w: x * 3 == 0.2998046875,
    ],
)
def test_a_test_of_a_half_sees_it_rounded(function, backend):
    if backend == {"target": "sm_80", "device": "emulator"}:
        pytest.skip("expressions are the same on both targets")
    case = Case(function, [torch.tensor([[300, 0.1, -2, 0.7] * 4])], [torch.eye(16)])
    assert torch.equal(case.compile(backend)(*case.inputs), case.references(case.inputs)[0])
