"""`ingot compile` on the name or folder of a Hugging Face model."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf

import ingot
from tiny_transformers import SMALL, bert, word_tokenizer


def test_a_folder(cli):
    module = bert(hf.BertForTokenClassification)
    module.save_pretrained("models/tagger-1.5")
    word_tokenizer().save_pretrained("models/tagger-1.5")
    assert "wrote tagger-1.5.ingot" in cli("compile models/tagger-1.5/ --target cpu --dim tokens=2:16")
    model, inputs = ingot.load("tagger-1.5.ingot"), word_tokenizer()(["the sky"], return_tensors="pt")
    assert model.dims == {"batch": (1, 8), "tokens": (2, 16)}
    assert model(**inputs).logits == pytest.approx(module(**inputs).logits.detach(), abs=1e-4)


def test_a_gpu_target_needs_no_gpu(cli):
    bert().save_pretrained("m")
    cli("compile m --target sm_80 --precision fp16 --remove-padding --dim batch=1:2 --dim tokens=8:8")
    report = json.loads(cli("inspect m.ingot --json"))
    assert report["target"] == "sm_80" and report["options"]["remove_padding"]


def test_images_have_the_size_that_the_preprocessor_gives(cli):
    hf.Dinov2Model(hf.Dinov2Config(image_size=32, patch_size=8, **SMALL)).save_pretrained("dino")
    settings = {
        "do_center_crop": True,
        "crop_size": {"height": 16, "width": 24},
        "size": {"shortest_edge": 40},
    }
    Path("dino/preprocessor_config.json").write_text(json.dumps(settings))
    cli("compile dino -o m.ingot --target cpu --dim batch=1:1")
    assert [port.shape for port in ingot.load("m.ingot").inputs] == [(1, 3, 16, 24)]


def test_mistakes(cli):
    absent = OSError("nobody/nothing is not a valid model identifier\nand a page of advice")
    with mock.patch("ingot._integrations.transformers.loading.cached_file", side_effect=absent) as asked:
        for path in ("typo.onnx", "typo.pt2", "./typo", "a/b/c", "typo.safetensors"):
            assert f"cannot read '{path}'" in cli(f"compile {path} --target cpu", 1)
        assert not asked.called
        said = cli("compile nobody/nothing --target cpu", 1)
    assert "no file or folder 'nobody/nothing', and Hugging Face gave no model" in said
    assert "advice" not in said
    Path("m").mkdir()
    assert "the folder 'm' has no config.json" in cli("compile m --target cpu", 1)
    Path("m/config.json").write_text('{"model_type": "unheard-of"}')
    assert "cannot read the configuration of 'm'" in cli("compile m --target cpu", 1)
    bert().save_pretrained("m")
    assert "no dimension 'seq'" in cli("compile m --target cpu --dim seq=1:8", 1)
    assert "batch is (8, 4); give MIN:MAX" in cli("compile m --target cpu --dim batch=8:4", 1)
    for name in ("config.json", "model.safetensors"):
        assert "would replace" in cli(f"compile m -o m/{name} --target cpu", 1)
    Path("m/model.safetensors").write_bytes(b"cut short")
    assert "cannot load the weights of 'm'" in cli("compile m --target cpu", 1)


@pytest.mark.full
def test_a_name(cli):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    cli(f"compile {name} --target cpu")
    inputs = hf.AutoTokenizer.from_pretrained(name)(["Why is the sky blue?"], return_tensors="pt")
    np.savez("inputs.npz", **{key: x.numpy() for key, x in inputs.items()})
    cli("run all-MiniLM-L6-v2.ingot -i inputs.npz -o outputs.npz")
    with torch.no_grad():
        expected = hf.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    assert np.load("outputs.npz")["last_hidden_state"] == pytest.approx(expected.numpy(), abs=1e-4)
