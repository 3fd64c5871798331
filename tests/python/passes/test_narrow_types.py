"""8 and 4 bits: the options, calibration, weights, files, the tools and the integrations."""

import json
import logging
import math

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import ingot
from accuracy import assert_accurate, randomize, relative_error
from backends import HOPPER
from generators import prompts, tiny
from harness import Case, work_of
from ingot._compile import compile_with
from narrow_models import Encoder, ResNet, Sandwich, assert_rounds_well, simulated
from tiny_transformers import bert

X = torch.randn(2, 30, 128, generator=torch.Generator().manual_seed(1))
F8 = torch.float8_e4m3fn


def narrow_layers(model):
    """The first layer of each product of 8 bits."""
    lines = [line for line in model.graph_text.splitlines() if " = matmul(" in line]
    narrow = {x.split(":")[0] for x in model.graph_text.splitlines() if ": fixed8" in x or ": float8" in x}
    return [x.split("# ")[1].split(",")[0] for x in lines if x.split("matmul(")[1].split(",")[0] in narrow]


def encoder(kind="post"):
    return Encoder(kind, dtype=torch.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8", "target": "sm_80"}, "sm_80 cannot multiply in fp8; use precision 'int8'"),
        ({"precision": "int8", "target": "gfx942"}, "use precision 'bf16', or the target sm_90 or sm_80"),
        ({"weight_precision": "int3"}, "'int3' is unknown"),
        ({"precision": "fp8", "weight_precision": "int4"}, "leave out weight_precision"),
        ({"precision": "fp16", "calibration": [X]}, "give precision 'fp8' or 'int8' with it"),
        ({"keep_16bit": "block.up"}, "keep_16bit exempts"),
        ({"precision": "fp8", "keep_16bit": "block.upp"}, "keep_16bit names 'block.upp'"),
        ({"precision": "fp8", "calibration": []}, "calibration is empty"),
        ({"precision": "fp8", "calibration": 3}, "give a list of batches"),
        ({"precision": "fp8", "calibration": [X, X[:1]]}, "batch 1 of calibration: input 'x'"),
        ({"precision": "int8", "calibration": [X, X * math.inf, X]}, "layer 'block.q'.* not finite"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(ingot.CompileError, match=message):
        compile_with(encoder(), (X,), **{"target": "cpu", **options})


def test_convolutions_ask_for_calibration():
    with pytest.raises(ingot.CompileError, match=r"layer 'blocks.0.body.0.0'.* as `calibration`"):
        compile_with(ResNet(), (torch.randn(1, 3, 24, 24).half(),), target="cpu", precision="int8")


def test_a_model_without_a_narrow_layer_says_so(caplog):
    with caplog.at_level(logging.WARNING, "ingot"):
        ingot.compile(nn.Linear(128, 128), (X,), target="cpu", precision="fp8")
    assert "no layer of this model uses fp8" in caplog.text


def test_each_form_of_batch_calibrates_alike():
    module, batches = encoder(), [X * 3, X.flip(2)]
    forms = [batches, [(x,) for x in batches], ({"x": x} for x in batches), [[x.numpy()] for x in batches]]
    first, *others = (
        ingot.compile(module, (X,), target="cpu", precision="int8", calibration=x)(X) for x in forms
    )
    assert first.dtype == torch.float32
    assert all(torch.equal(first, each) for each in others)


def test_kept_layers_and_the_last_stay_wide():
    options = {"target": "cpu", "precision": "fp8", "calibration": X}
    assert narrow_layers(compile_with(encoder(), (X,), **options)) == [
        f"block.{x}" for x in ("q", "out", "up", "down")
    ]
    assert narrow_layers(compile_with(encoder(), (X,), keep_16bit=["v", "*.up"], **options)) == [
        "block.out",
        "block.down",
    ]


def test_a_few_large_channels_leave_int8_its_levels():
    module = Sandwich(nn.Linear(128, 128), 128, 128, torch.float32)
    with torch.no_grad():
        module.start.weight[:2] *= 100
        module.layer.weight[:, :2] /= 100
    model = compile_with(module, (X,), target="cpu", precision="int8", calibration=[X])
    assert relative_error(model(X), module(X)) < 0.06  # one scale for the tensor gives over 0.4


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize(
    "options",
    [{"precision": "int8", "calibration": [(X,)]}, {"weight_precision": "int4"}],
    ids=["int8", "int4"],
)
def test_new_weights_are_rounded_again_and_a_file_keeps_the_scales(backend, options, tmp_path):
    module = Sandwich(nn.Linear(128, 128), 128, 128, torch.float32)
    compile_with(module, (X,), choose=lambda _: 0, **backend, **options).save(
        tmp_path / "model.ingot", weights=False
    )
    model = ingot.load(tmp_path / "model.ingot", backend["device"])
    for _ in range(2):
        module.layer.reset_parameters()
        model.set_weights(module.state_dict())
        assert_rounds_well(model(X), module, (X,), **options, floor=0.008)


def test_verify_gives_each_layers_share_and_what_was_clipped(cli):
    module = encoder()
    torch.export.save(torch.export.export(module, (X,)), "model.pt2")
    np.savez("quiet.npz", x=X[:, :1].expand_as(X).numpy())
    np.savez("tried.npz", x=X.numpy())
    flags = "model.pt2 --target cpu --precision int8 --input tried.npz"
    report = json.loads(cli(f"verify {flags} --calibration quiet.npz tried.npz --json"))
    assert {x["layer"] for x in report["roundings"]} == {f"block.{x}" for x in ("q", "out", "up", "down")}
    assert all(x["clipped"] < x["values"] / 1000 for x in report["roundings"])
    assert math.hypot(*(x["error"] for x in report["roundings"])) == pytest.approx(
        report["outputs"][0]["error"], rel=0.4
    )

    cli("compile model.pt2 --target cpu --precision int8 --calibration quiet.npz")
    text = cli("verify model.ingot --source model.pt2 --input tried.npz --tolerance 0.02", 3)
    assert "beyond the calibrated range" in text
    advice = text.partition("Try: ")[2].strip()
    assert "Every output is within" in cli(
        f"verify {flags} --calibration quiet.npz --tolerance 0.02 {advice}"
    )


def test_verify_compares_narrow_weights_with_the_wide_ones(cli):
    torch.export.save(torch.export.export(encoder(), (X,)), "model.pt2")
    cli("compile model.pt2 --target cpu --weight-precision int4")
    report = json.loads(cli("verify model.ingot --json"))
    assert report["ok"] and report["outputs"][0]["error"] > 0.01
    assert report["roundings"][-1]["layer"] == "last", "which has 8 bits"


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("options", [{"weight_precision": "int8"}, {"precision": "fp8"}], ids=["int8", "fp8"])
def test_entry_points_share_one_narrow_copy(backend, options):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2, "vocab_size": 1024}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=True)
    module = randomize(transformers.LlamaForCausalLM(config)).half()
    model, ids = (
        ingot.transformers.compile(module, batch=1, tokens=80, **backend, **options),
        torch.arange(3, 73)[None],
    )
    model.entry("prefill")(ids[:, :-1], torch.ones(1, 69, dtype=torch.long))
    exact, theirs = (
        x(ids).logits[:, -1] for x in (module.float(), simulated(module, **options, wide=("lm_head",)))
    )
    assert relative_error(model.entry("decode")(ids[:, -1:]), exact) < 1.25 * relative_error(theirs, exact)
    assert work_of(model.entry("decode")).count("streamed") == 9
    table = 1024 * 256 * ("precision" in options)  # which is then the last layer's, in 16 bits
    assert model.memory.weights < 1.1 * sum(x.numel() for x in module.parameters()) + table


def test_an_fp32_model_generates_under_a_narrow_precision():
    module = tiny("llama")
    ids = prompts(module)["input_ids"][:1, -4:]
    model = ingot.transformers.compile(module, batch=1, tokens=16, target="cpu", precision="int8")
    assert {x.dtype for x in model.state if "cache" in x.name} == {"bfloat16"}
    assert model.generate(ids, max_new_tokens=3, min_new_tokens=3).shape == (1, 7)
    with pytest.raises(ingot.CompileError, match="leave out calibration"):
        ingot.transformers.compile(module, target="cpu", precision="int8", calibration=[{"input_ids": ids}])


def wide_bert():
    return bert(hidden_size=128, intermediate_size=768)


def sentences(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(5, 12, mask.shape), "attention_mask": mask}


def test_an_accelerated_encoder_is_calibrated_on_calls():
    module, tried = wide_bert(), sentences(9, 14, 3)
    exact = module(**tried).last_hidden_state
    ingot.transformers.accelerate(
        module, 4, 16, target="cpu", precision="fp8", calibration=[sentences(5, 12), sentences(16)]
    )
    assert 0.008 < relative_error(module(**tried).last_hidden_state, exact) < 0.1


@pytest.mark.parametrize("backend", HOPPER)
def test_rows_are_scaled_without_their_padding(backend):
    module, tried = wide_bert().half(), sentences(9, 14, 3)
    shapes = {name: {0: Dim("batch", max=3)} for name in tried}
    options = {"kwargs": tried, "dynamic_shapes": shapes, "precision": "int8", "remove_padding": True}
    got = compile_with(module, choose=lambda _: 0, **backend, **options)(**tried).last_hidden_state
    exact, theirs = (
        x(**tried).last_hidden_state * tried["attention_mask"][..., None]
        for x in (module.float(), simulated(module, "int8"))
    )
    assert 0.005 < relative_error(got, exact) < 1.25 * relative_error(theirs, exact)


def test_the_backend_of_torch_compile_takes_narrow_types():
    module = encoder()
    with torch.no_grad():
        got = torch.compile(module, backend="ingot", options={"weight_precision": "int4"})(X)
    assert_rounds_well(got, module, (X,), weight_precision="int4")
    assert relative_error(got, module(X)) > 0.01


def test_casts_to_fp8_round_and_saturate_as_pytorch_does(backend):
    every = torch.arange(256, dtype=torch.uint8).view(F8).float().nan_to_num(0).sort().values
    x = torch.cat([every, (every[1:] + every[:-1]) / 2, every * 1.001, torch.tensor([math.nan, 1e-5])])
    case = Case(lambda x: (x.to(F8), x.to(F8).float() * 2), [x], dtype=torch.float32)
    stored, widened = case.compile(backend)(x)
    torch.testing.assert_close(stored.float(), x.to(F8).float(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(widened, x.to(F8).float() * 2, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_scaled_product_of_fp8_is_imported_as_one(backend, precision):
    class Product(nn.Module):
        def forward(self, a, b, rows, columns):
            return torch._scaled_mm(a, b.T, rows, columns, out_dtype=torch.bfloat16)

    inputs = torch.randn(70, 160).to(F8), torch.randn(48, 160).to(F8), torch.rand(70, 1), torch.rand(1, 48)
    model = compile_with(Product(), inputs, precision=precision, choose=lambda _: 0, **backend)
    exact = inputs[0].double() @ inputs[1].double().T * inputs[2] * inputs[3]
    assert_accurate(model(*inputs), exact.bfloat16(), exact, operator=True)
    assert backend["target"] != "sm_90" or [x.config["Element"] for x in model.kernels] == ["f8"]
