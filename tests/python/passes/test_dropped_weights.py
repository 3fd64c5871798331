"""`drop_wide_weights`: files that hold only the narrow form of the weights that are rounded."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import ingot
from accuracy import randomize
from backends import LONG_ON_HOPPER
from ingot._compile import compile_with
from narrow_models import Encoder, ResNet
from tiny_transformers import bert

CPU = pytest.param({"target": "cpu", "device": "cpu"}, id="cpu")
X = torch.randn(2, 30, 128, generator=torch.Generator().manual_seed(1))
ROWS = X.reshape(30, 256).half()


def weight_bytes(path):
    tensors = safetensors.torch.load_file(path)
    return sum(x.nbytes for name, x in tensors.items() if not name.startswith("ingot/"))


def bytes_of(module):
    return sum(x.nbytes for x in module.parameters())


@pytest.mark.parametrize("backend", [CPU, *LONG_ON_HOPPER])
@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"weight_precision": "int8"}, 0.53),
        ({"weight_precision": "int4"}, 0.3),
        ({"precision": "fp8"}, 0.53),
        ({"precision": "int8", "calibration": [ROWS]}, 0.55),
    ],
    ids=["int8 weights", "int4 weights", "fp8", "int8"],
)
def test_the_file_is_smaller_and_gives_the_same_results(options, share, backend, tmp_path):
    layers = nn.LayerNorm(256), nn.Linear(256, 512), nn.LayerNorm(512), nn.Linear(512, 256), nn.LayerNorm(256)
    module, x, path = randomize(nn.Sequential(*layers)).half(), ROWS, tmp_path / "m.ingot"
    model = ingot.compile(module, (x,), drop_wide_weights=True, check=False, **options, **backend)
    model.save(path)
    assert weight_bytes(path) < share * bytes_of(module)
    assert torch.equal(ingot.load(path, backend["device"])(x), model(x))
    if backend["target"] == "cpu":  # a GPU's prepare plan may contract the arithmetic of the scales
        assert torch.equal(model(x), ingot.compile(module, (x,), check=False, **options, **backend)(x))


def test_only_what_was_rounded_cannot_be_set():
    module, options = Encoder("post", dtype=torch.float32), {"target": "cpu", "weight_precision": "int8"}
    model, whole = (compile_with(module, (X,), drop_wide_weights=x, **options) for x in (True, False))
    with pytest.raises(ingot.WeightError, match=r"'block\.up\.weight': .* compiled with drop_wide_weights"):
        model.set_weights({"block.up.weight": module.block.up.weight})
    before = model(X)
    for each in (model, whole):
        each.set_weights({"block.up.bias": module.block.up.bias + 1})
    assert torch.equal(model(X), whole(X)) and not torch.equal(model(X), before)
    with pytest.raises(ingot.CompileError, match="but it has no value"):
        compile_with(module, (X,), drop_wide_weights=True, with_weights=False, **options)
    with pytest.raises(ingot.CompileError, match="drop_wide_weights keeps only the narrow form"):
        compile_with(module, (X,), drop_wide_weights=True, target="cpu")


def test_a_batch_norm_goes_with_the_filters_that_it_is_folded_into(tmp_path):
    module, x = ResNet().float(), torch.randn(2, 3, 16, 16)
    options = {"target": "cpu", "precision": "int8", "calibration": [x]}
    model, whole = (compile_with(module, (x,), drop_wide_weights=each, **options) for each in (True, False))
    assert torch.equal(model(x), whole(x))
    model.save(tmp_path / "m.ingot")
    gone = module.state_dict().keys() - safetensors.torch.load_file(tmp_path / "m.ingot").keys()
    assert any(name.endswith("running_var") for name in gone)
    assert not any(name.endswith("running_mean") for name in gone)


@pytest.mark.parametrize("backend", [CPU, *LONG_ON_HOPPER])
def test_entry_points_share_the_narrow_form(backend, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 512}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    module, path = randomize(transformers.LlamaForCausalLM(config)).half(), tmp_path / "m.ingot"
    options = {"batch": 1, "tokens": 16, "weight_precision": "int8", "check": False, **backend}
    ingot.transformers.compile(module, drop_wide_weights=True, **options).save(path)
    assert weight_bytes(path) < 0.6 * bytes_of(module)
    ids = torch.arange(3, 9)[None]
    logits = []
    for model in (ingot.load(path, backend["device"]), ingot.transformers.compile(module, **options)):
        model.entry("prefill")(ids, torch.ones_like(ids))
        logits.append(model.entry("decode")(ids[:, :1]))
    assert torch.equal(*logits)


@pytest.mark.full
def test_entry_points_share_four_bits_of_transposed_weights(tmp_path):
    config = transformers.GPT2Config(n_embd=256, n_layer=1, n_head=2, vocab_size=64, n_positions=16)
    module, path = transformers.GPT2LMHeadModel(config).eval().half(), tmp_path / "m.ingot"
    options = {"batch": 1, "tokens": 16, "weight_precision": "int4", "check": False, "target": "cpu"}
    ingot.transformers.compile(module, drop_wide_weights=True, **options).save(path)
    assert weight_bytes(path) < 0.35 * bytes_of(module)


@pytest.mark.full
def test_an_encoder_of_transformers():
    module, ids = bert(hidden_size=128, intermediate_size=256), torch.arange(3, 9)[None]
    options = {"batch": 1, "tokens": 16, "weight_precision": "fp8", "check": False, "target": "cpu"}
    model, whole = (ingot.transformers.compile(module, drop_wide_weights=x, **options) for x in (True, False))
    inputs = {each.name: ids if each.name == "input_ids" else torch.ones_like(ids) for each in model.inputs}
    assert ".weight.narrow." in model.graph_text
    assert torch.equal(model(**inputs)["last_hidden_state"], whole(**inputs)["last_hidden_state"])


def test_the_command_line(cli):
    module = Encoder("post", dtype=torch.float32)
    torch.export.save(torch.export.export(module, (X,)), "model.pt2")
    assert "--drop-wide-weights keeps" in cli("compile model.pt2 --target cpu --drop-wide-weights", 1)
    cli("compile model.pt2 --target cpu --weight-precision int8 --drop-wide-weights")
    assert weight_bytes("model.ingot") < 0.3 * bytes_of(module)
    assert json.loads(cli("verify model.ingot --json"))["ok"]
    report = json.loads(cli("verify model.ingot --source model.pt2 --json"))
    assert report["ok"] and report["outputs"][0]["error"] > 0.001
