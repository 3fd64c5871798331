"""Every family of pipelines through the same one line, and what only some of them have."""

import pathlib
import runpy
import sys

import diffusers
import PIL.Image
import pytest
import torch

import families
from accuracy import assert_accurate
from backends import BACKENDS, on
from drawing import accelerated, assert_same, images
from families import FAMILIES
from ingot._runtime.model import plan_of
from ingot.diffusers import accelerate
from pipelines import twin

EXAMPLES = pathlib.Path(__file__).parents[3] / "examples"

ALL = FAMILIES | families.PARTLY_COMPILED

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Already found a `peft_config`")


def sizes(name, height, width, frames=5):
    family = ALL[name]
    return {"height": height, "width": width, **family.arguments} | (
        {"num_frames": frames} if family.is_video else {}
    )


def both(name, said, **options):
    """Tests that keep to these ranges share the compiled parts through the cache."""
    torch.manual_seed(0)
    plain = ALL[name].build()
    ranges = {"height": (32, 96), "width": (32, 96), "frames": (5, 9) if ALL[name].is_video else None}
    return accelerated(plain, said, **ranges | options), plain


@pytest.mark.parametrize("backend", [BACKENDS[0], on("gpu", "sm_90")])
@pytest.mark.parametrize("name", FAMILIES)
def test_one_compile_serves_the_ranges(name, backend, said, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # for the layers outside the parts
    fast, plain = both(name, said, **backend, precision=None if backend["target"] == "cpu" else "fp32")
    assert_same(fast, plain, **sizes(name, 32, 64))
    assert_same(fast, plain, prompt="a big dog", **sizes(name, 64, 32, frames=7))
    assert said() == []
    denoiser = fast.components.get("transformer") or fast.unet
    assert all(each.is_used for part in (denoiser, fast.vae.decoder) for each in part.forward.compiled[:1])
    assert denoiser.forward.compiled and fast.vae.decoder.forward.compiled


@pytest.mark.parametrize("name", ["lumina2", pytest.param("mochi", marks=pytest.mark.full)])
def test_a_transformer_whose_sizes_depend_on_the_mask_stays_in_pytorch(name, said):
    plain = ALL[name].build()
    fast = accelerate(twin(plain), (32, 96), (32, 96), frames=5 if ALL[name].is_video else None, target="cpu")
    assert_same(fast, plain, **sizes(name, 32, 64))
    (message,) = (each for each in said() if not each.startswith("compiling"))
    assert message.startswith("Ingot leaves transformer to PyTorch")
    assert_same(fast, plain, **sizes(name, 64, 32))
    assert said() == [] and fast.text_encoder.forward.compiled and fast.vae.decoder.forward.compiled


@pytest.mark.parametrize("backend", [BACKENDS[0], on("gpu", "sm_90")])
def test_a_transformer_in_bf16_keeps_its_layers_in_fp32(backend, said):
    exact = families.wan()
    own = twin(exact)
    families.as_loaded(own.transformer, torch.bfloat16)
    fast = accelerated(own, said, height=32, width=32, frames=1, **backend)
    options = sizes("wan", 32, 32, frames=1)
    results = [images(pipe, **options) for pipe in (fast, own, exact)]
    assert_accurate(*(x.bfloat16() for x in results[:2]), results[2])
    assert said() == [] and fast.transformer.dtype == torch.bfloat16
    types = {
        name: dtype for (name,), dtype, _ in plan_of(fast.transformer.forward.compiled[0].models[-1]).weights
    }
    assert (types["blocks.0.scale_shift_table"], types["proj_out.weight"]) == ("float32", "bfloat16")


def test_a_step_cache_leaves_the_transformer_to_pytorch_for_as_long(said):
    fast, plain = both("flux", said)
    for pipe in (fast, plain):
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1.0))
    cached = assert_same(fast, plain, steps=4, **sizes("flux", 32, 32))
    (message,) = said()
    assert message.startswith("Ingot leaves transformer to PyTorch: the forward of 'transformer_blocks.0'")
    fast.transformer.disable_cache(), plain.transformer.disable_cache()
    assert not torch.equal(assert_same(fast, plain, steps=4, **sizes("flux", 32, 32)), cached)
    assert fast.transformer.forward.compiled and said() == []


@pytest.mark.parametrize("name", ["flux", pytest.param("wan", marks=pytest.mark.full)])
def test_tiles_take_one_more_compile_at_most(name, said):
    fast, plain = both(name, said)
    tiles = {
        f"tile_sample_{what}_{side}": n
        for what, n in (("min", 48), ("stride", 40))
        for side in ("height", "width")
    }
    for pipe in (fast, plain):
        pipe.vae.enable_tiling(**tiles if name == "wan" else {})
        vars(pipe.vae).update(tile_sample_min_size=48, tile_latent_min_size=24)
    assert_same(fast, plain, **sizes(name, 64, 48))
    assert set(said()) <= {"compiling vae.decoder"}
    assert_same(fast, plain, **sizes(name, 32, 80))
    assert said() == []


@pytest.mark.full
def test_prompts_of_different_lengths_bring_a_mask(said):
    fast, plain = both("qwen-image", said, batch=2)
    options = sizes("qwen-image", 32, 32) | {"negative_prompt": ["blur", "dark"]}
    assert_same(fast, plain, prompt=["a cat", "a big dog"], **options)
    assert set(said()) <= {"compiling transformer"}
    assert_same(fast, plain, prompt=["a horse in the rain", "a cow"], **options | {"width": 64})
    assert said() == []


@pytest.mark.full
def test_a_video_from_an_image(said, monkeypatch):
    monkeypatch.setattr("diffusers.pipelines.wan.pipeline_wan_i2v.basic_clean", str)  # which needs ftfy
    torch.manual_seed(0)
    plain = families.wan_from_image()
    fast = accelerated(plain, said, height=(32, 64), width=32, frames=(5, 9))
    picture = PIL.Image.effect_noise((32, 32), 50).convert("RGB")
    assert_same(fast, plain, image=picture, **sizes("wan", 32, 32))
    assert fast.image_encoder.forward.compiled and fast.vae.encoder.forward.compiled
    assert_same(fast, plain, image=picture, **sizes("wan", 48, 32, frames=9))
    assert said() == []


@pytest.mark.full
def test_a_transformers_controlnet_and_its_scale(said):
    parts = families.flux().components
    config = parts["transformer"].config
    torch.manual_seed(0)
    controlnet = diffusers.FluxControlNetModel.from_config(config)
    plain = families.assembled(diffusers.FluxControlNetPipeline, **parts, controlnet=controlnet)
    fast = accelerated(plain, said, height=(32, 64), width=(32, 64))
    assert_same(fast, plain, control_image=torch.rand(1, 3, 32, 48), height=32, width=48)
    assert all(each.startswith("compiling") for each in said()) and fast.controlnet.forward.compiled
    assert_same(
        fast,
        plain,
        control_image=torch.rand(1, 3, 64, 36),
        height=64,
        width=36,
        controlnet_conditioning_scale=0.4,
    )
    assert said() == []


def run_example(name, pipe, options, monkeypatch):
    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", lambda *_, **__: pipe)
    monkeypatch.setattr(sys, "argv", ["", "model", "a cat", "--steps=2", *options])
    runpy.run_path(EXAMPLES / name, run_name="__main__")


def test_the_example_draws_a_picture(tmp_path, monkeypatch, said):
    run_example("text_to_image.py", FAMILIES["sd"].build(), [f"--out={tmp_path}/cat.png"], monkeypatch)
    assert PIL.Image.open(tmp_path / "cat.png").size == (16, 16)
    assert not any("leaves" in message for message in said())


def test_the_example_writes_a_video(tmp_path, monkeypatch, said):
    run_example(
        "text_to_video.py",
        families.ltx(),
        ["--height=32", "--width=32", "--frames=5", f"--out={tmp_path}/cat.gif"],
        monkeypatch,
    )
    video = PIL.Image.open(tmp_path / "cat.gif")
    assert (video.size, video.n_frames) == ((32, 32), 5)
    assert not any("leaves" in message for message in said())
