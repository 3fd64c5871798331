"""Whole models in AITemplate's API, held to the accuracy rule."""

import copy

import pytest
import timm
import torch
import transformers

import aitemplate_models as models
import ingot
from accuracy import assert_accurate, converted, randomize
from backends import on

CPU = pytest.param({"device": "cpu"}, id="cpu")
GPUS = [on("gpu", "sm_90"), on("gpu", "sm_80")]
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}


@torch.no_grad()
def check(model, source, inputs, forward=lambda module, *inputs: module(*inputs), names=()):
    halves = converted(inputs, torch.float16)
    own, exact = (
        forward(copy.deepcopy(source).half(), *halves),
        forward(source, *converted(halves, torch.float32)),
    )
    assert_accurate(
        models.run(model, dict(zip(names, halves, strict=True)) if names else list(halves))[0], own, exact
    )


def small_bert():
    bert = randomize(transformers.BertModel(transformers.BertConfig(vocab_size=100, **SIZES)))
    return models.TorchBert(bert.embeddings, bert.encoder)


@pytest.mark.parametrize("backend", [CPU, on("emulator", "sm_90"), *GPUS])
def test_bert(backend, tmp_path):
    source = small_bert()
    model = models.compile_bert(source, 2, 24, tmp_path, backend)
    check(model, source, models.bert_inputs(source.encoder.config, 2, 24))

    if backend["device"] == "emulator":
        inputs = models.bert_inputs(source.encoder.config, 2, 24)
        imported = ingot.compile(source.half(), inputs, **backend)
        launches = [
            [(each.name, each.summary) for each in side.kernels] for side in (model.ingot_model, imported)
        ]
        assert launches[0] == launches[1]


@pytest.mark.parametrize("backend", [CPU, *GPUS])
def test_resnet(backend, tmp_path):
    source = timm.models.ResNet(timm.models.resnet.BasicBlock, (1, 1, 1, 1), 10, channels=(64, 16, 24, 32))
    model = models.compile_resnet(randomize(source), 2, 64, tmp_path, backend)
    check(model, source, (torch.randn(2, 64, 64, 3),), lambda module, x: module(x.movedim(-1, 1)))


@pytest.mark.parametrize("backend", [CPU, *GPUS])
def test_clip_with_a_dynamic_batch(backend, tmp_path):
    ids = {"bos_token_id": 0, "eos_token_id": 1}
    config = transformers.CLIPTextConfig(vocab_size=100, max_position_embeddings=13, **ids, **SIZES)
    source = randomize(transformers.CLIPTextModel(config))
    model = models.compile_clip(source, 4, tmp_path, backend)
    assert model.get_output_maximum_shape(0) == [4, 13, 64]
    for batch in (1, 3, 4):
        check(
            model, source, (torch.randint(100, (batch, 13)),), lambda module, x: module(x).last_hidden_state
        )


@pytest.mark.parametrize("backend", [CPU, *GPUS])
def test_unet_block_with_dynamic_sides(backend, tmp_path):
    sizes = (32, 24, 2, 4)
    source, block = randomize(models.TorchUNetBlock(*sizes)), models.UNetBlock(*sizes)
    block.name_parameter_tensor()
    shapes = ([2, models.IntVar([4, 16], "height"), models.IntVar([4, 16], "width"), 32], [2, 32], [2, 7, 24])
    names = ("image", "time", "text")
    y = block(*(models.Tensor(shape, name, is_input=True) for shape, name in zip(shapes, names, strict=True)))
    model = models.build(y, tmp_path, backend, models.constants_of(source))
    for height, width in [(4, 6), (16, 9)]:
        inputs = (torch.randn(2, height, width, 32), torch.randn(2, 32), torch.randn(2, 7, 24))
        check(model, source, inputs, names=names)
