"""Unmodified models from transformers, timm and torchvision, across their dynamic ranges."""

import os
import pathlib

import pytest
import timm
import torch
import torchvision
import transformers as hf
from torch.export import Dim

import ingot
from accuracy import FLOATS, assert_matches, randomize
from backends import home_of

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def text(shapes, *, vocabulary, masked=True):
    """Options for a text model: an example, the ranges, and calls at these (batch, length) pairs."""
    calls = []
    for batch, length in shapes:
        call = {"input_ids": torch.randint(0, vocabulary, (batch, length))}
        if masked:
            lengths = torch.randint(1, length + 1, (batch, 1))
            lengths[0] = length
            call["attention_mask"] = (torch.arange(length) < lengths).long()
        calls.append(call)
    batches, lengths = zip(*shapes, strict=True)
    axes = {0: Dim("batch", min=min(batches), max=max(batches))}
    if len(set(lengths)) > 1:
        axes[1] = Dim("seq", min=min(lengths), max=max(lengths))
    return (), {"kwargs": calls[0], "more_inputs": calls[1:], "dynamic_shapes": dict.fromkeys(calls[0], axes)}


def images(shapes):
    """The same for an image model, at these (batch, height, width)."""
    calls = [(torch.randn(batch, 3, height, width),) for batch, height, width in shapes]
    axes = {
        axis: Dim(name, min=min(sizes), max=max(sizes))
        for axis, name, sizes in zip(
            (0, 2, 3), ("batch", "height", "width"), zip(*shapes, strict=True), strict=True
        )
        if len(set(sizes)) > 1
    }
    return calls[0], {"more_inputs": calls[1:], "dynamic_shapes": (axes,)}


SMALL_MODELS = {
    "bert": lambda: (
        hf.BertModel(hf.BertConfig(vocab_size=99, **SMALL)),
        text([(2, 9), (1, 1), (5, 70), (3, 33)], vocabulary=99),
    ),
    "clip_text": lambda: (
        hf.CLIPTextModel(hf.CLIPTextConfig(vocab_size=99, bos_token_id=1, eos_token_id=2, **SMALL)),
        text([(1, 77), (4, 77)], vocabulary=99, masked=False),
    ),
    "gpt2": lambda: (
        hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=99, n_embd=64, n_layer=2, n_head=2, use_cache=False)),
        text([(2, 9), (1, 1), (3, 70)], vocabulary=99, masked=False),
    ),
    "gpt2_padded": lambda: (
        hf.GPT2Model(hf.GPT2Config(vocab_size=99, n_embd=64, n_layer=1, n_head=2, use_cache=False)),
        text([(2, 9), (1, 1), (3, 70)], vocabulary=99),
    ),
    "vit": lambda: (
        timm.create_model("vit_tiny_patch16_224", img_size=48, depth=2, num_classes=10),
        images([(1, 48, 48), (5, 48, 48)]),
    ),
    "resnet_timm": lambda: (
        timm.create_model("resnet14t", num_classes=100, channels=(32, 32, 64, 64)),
        images([(1, 64, 64), (3, 64, 64)]),
    ),
    "resnet_torchvision": lambda: (
        torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=10),
        images([(2, 40, 48), (1, 33, 33), (3, 70, 57)]),
    ),
}


@pytest.mark.emulates("gfx942")
@pytest.mark.parametrize("dtype", FLOATS, ids=["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", SMALL_MODELS)
def test_small_model(name, dtype, backend, pytestconfig):
    emulated = ["bert", "resnet_torchvision"]
    if backend["device"] == "emulator" and (name not in emulated or dtype != torch.float16):
        pytest.skip("the emulator takes two models")
    is_second = (name, backend["target"]) in [("bert", "sm_80"), ("resnet_torchvision", "sm_90")]
    if backend["device"] == "emulator" and is_second and not pytestconfig.getoption("--full"):
        pytest.skip("long: run with --full")
    if backend["device"] == "cpu" and dtype == torch.bfloat16 and name not in ("bert", "resnet_timm"):
        pytest.skip("on the CPU, bf16 differs from fp16 only in its rounding")
    module, (args, options) = SMALL_MODELS[name]()
    assert_matches(randomize(module), args, dtype, backend, **options)


def test_a_bert_layer_is_five_launches_and_the_arena_is_tight():
    def compiled(layers):
        module = hf.BertModel(hf.BertConfig(vocab_size=99, **SMALL | {"num_hidden_layers": layers}))
        return ingot.compile(module.eval().half(), (torch.randint(0, 99, (2, 16)),), target="sm_90")

    one, two = compiled(1), compiled(2)
    assert len(two.kernels) - len(one.kernels) == 5
    assert two.memory.arena <= 1.2 * two.memory.peak_live


def local_copy(name):
    """INGOT_TEST_MODELS may name a folder with a copy of each model, under the last part of its name."""
    folder = os.environ.get("INGOT_TEST_MODELS")
    return folder and pathlib.Path(folder, name.rpartition("/")[2])


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return hf.AutoModel.from_pretrained(local_copy(name) or name, dtype=torch.float32)


def resnet50():
    name = "timm/resnet50.a1_in1k"
    folder = local_copy(name)
    source = {"checkpoint_path": str(folder / "model.safetensors")} if folder else {"pretrained": True}
    return timm.create_model(name.removeprefix("timm/"), **source)


FULL_MODELS = {
    "minilm": lambda: (minilm(), text([(4, 24), (1, 2), (16, 256), (7, 131)], vocabulary=30000)),
    "resnet50": lambda: (resnet50(), images([(1, 224, 224), (8, 224, 224), (3, 224, 224)])),
    "bert_base": lambda: (
        randomize(hf.BertModel(hf.BertConfig())),
        text([(2, 128), (1, 2), (4, 512), (3, 77)], vocabulary=30000),
    ),
    "vit_base": lambda: (
        randomize(timm.create_model("vit_base_patch16_224")),
        images([(1, 224, 224), (8, 224, 224), (3, 224, 224)]),
    ),
    "clip_text": lambda: (
        randomize(
            hf.CLIPTextModel(
                hf.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
            )
        ),
        text([(1, 77), (8, 77), (3, 77)], vocabulary=49408, masked=False),
    ),
    "gpt2": lambda: (
        randomize(hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False))),
        text([(2, 64), (1, 2), (2, 1024), (1, 333)], vocabulary=50257, masked=False),
    ),
}


@pytest.mark.full
@pytest.mark.parametrize("name", FULL_MODELS)
def test_full_model(name, backend):
    if backend["device"] == "emulator":
        pytest.skip("too large for the emulator")
    module, (args, options) = FULL_MODELS[name]()
    on_gpu = backend["device"] != "cpu"
    where = home_of(backend["device"]) if on_gpu and torch.cuda.is_available() else None
    assert_matches(
        module, args, torch.float16 if on_gpu else torch.float32, backend, reference_device=where, **options
    )
