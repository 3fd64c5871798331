"""ingot.diffusers.accelerate on tiny pipelines, against the same pipelines in PyTorch."""

import gc
import logging
import pathlib
import runpy
import sys
import types
import weakref

import diffusers
import numpy as np
import peft
import PIL.Image
import pytest
import torch
import transformers
from torch.export import Dim

import ingot
import pipelines
from accuracy import assert_accurate, assert_matches, randomize
from backends import BACKENDS, CDNA, GPUS, HOPPER, home_of, on
from harness import CPU, UNTIMED
from ingot._compile import compile_with
from ingot._integrations.diffusers.library import Library
from ingot._integrations.modules.architecture import describe
from ingot._integrations.modules.watch import Watch
from ingot.diffusers import accelerate
from pipelines import stable_diffusion, twin
from small_graphs import affine_graph

EXAMPLES = pathlib.Path(__file__).parents[3] / "examples"

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Already found a `peft_config`")


def images(pipe, prompt="a cat", steps=2, **arguments):
    generator = torch.Generator().manual_seed(0)
    return pipe(prompt, num_inference_steps=steps, generator=generator, output_type="pt", **arguments).images


def assert_same(fast, plain, **arguments):
    exact = images(plain, **arguments)
    assert_accurate(images(fast, **arguments), exact, exact)
    return exact


@pytest.fixture
def said(caplog):
    """Returns what Ingot has logged since the last time."""
    caplog.set_level(logging.INFO, "ingot")

    def take():
        messages = [record.getMessage() for record in caplog.records if record.name == "ingot"]
        caplog.clear()
        return messages

    return take


def accelerated(plain, said, **options):
    fast = accelerate(twin(plain), **{"target": "cpu"} | options)
    assert all(message.startswith("compiling") for message in said())
    return fast


def test_one_build_serves_every_size_task_and_checkpoint(said):
    ranges = {"height": (8, 40), "width": (8, 48), "batch": (1, 3), "target": "cpu"}
    plain = stable_diffusion()
    fast = accelerated(plain, said, **ranges)
    assert type(fast.unet) is type(plain.unet) and set(fast.unet.state_dict()) == set(plain.unet.state_dict())
    assert_same(fast, plain, height=8, width=48, guidance_scale=1.0)
    assert_same(fast, plain, height=40, width=16, num_images_per_prompt=3)
    long = {"prompt_embeds": torch.randn(1, 231, 16), "negative_prompt_embeds": torch.randn(1, 231, 16)}
    assert_same(fast, plain, prompt=None, **long)

    picture, mask = torch.rand(1, 3, 22, 34), torch.rand(1, 1, 24, 32).round()
    both = [diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe) for pipe in (fast, plain)]
    assert_same(*both, image=picture)
    both = [diffusers.StableDiffusionInpaintPipeline.from_pipe(pipe) for pipe in (fast, plain)]
    assert_same(*both, image=picture, mask_image=mask, height=24, width=32)

    with pytest.raises(ingot.InputError, match=r"height is 48, .* 8 to 40; .* again with height=\(8, 48\)"):
        images(fast, height=48, width=16)
    with pytest.raises(ingot.InputError, match=r"again with batch=\(1, 4\)"):
        images(fast, num_images_per_prompt=4)

    other = stable_diffusion(seed=1)
    assert_same(accelerate(twin(other), **ranges), other)
    assert said() == []


def ip_adapter(pipe):
    torch.manual_seed(1)
    shapes = {"proj.weight": (4 * pipelines.WIDTH, 12), "proj.bias": (4 * pipelines.WIDTH,)}
    shapes |= {"norm.weight": (pipelines.WIDTH,), "norm.bias": (pipelines.WIDTH,)}
    layers = {f"1.to_{x}_ip.weight": torch.randn(32, pipelines.WIDTH) for x in "kv"}
    state = {"image_proj": {name: torch.randn(shape) for name, shape in shapes.items()}, "ip_adapter": layers}
    pipe.unet._load_ip_adapter_weights(state)


@pytest.mark.parametrize("loads_first", [True, False])
@pytest.mark.full
def test_an_ip_adapters_scale_needs_no_compile(loads_first, said):
    plain = stable_diffusion()
    if loads_first:
        ip_adapter(plain)
    fast = accelerated(plain, said)
    if not loads_first:
        ip_adapter(plain), ip_adapter(fast)
    arguments = {"ip_adapter_image_embeds": [torch.randn(2, 1, 12)]}
    seen = [assert_same(fast, plain, **arguments)]
    assert all(message.startswith("compiling") for message in said())
    (model,) = fast.unet.forward.models
    for scale in (0.3, 0, {"mid": -0.7}, 2):
        fast.set_ip_adapter_scale(scale), plain.set_ip_adapter_scale(scale)
        exact = assert_same(fast, plain, **arguments)
        assert all((exact - each).abs().max() > 1e-3 for each in seen)
        seen.append(exact)
    assert fast.unet.forward.models == [model] and said() == []
    fast.unload_ip_adapter(), plain.unload_ip_adapter()
    assert_same(fast, plain)


def test_the_cache_of_parts_is_not_used_under_a_custom_rule(said, monkeypatch):
    library = Library("cpu", None, None, torch.device("cpu"))

    def compiles():
        library.model("part", "rules", lambda target, _: ingot.compile(affine_graph(), target=target))
        return bool(said())

    compiles()
    assert not compiles()
    monkeypatch.setitem(ingot.custom._rules, "aten::silu", lambda x: ingot.custom.Pointwise("x0", [x]))
    assert compiles() and compiles()


def test_pytorch_still_moves_a_module_through_the_method_that_a_part_replaces():
    layer, calls = torch.nn.Linear(2, 2), []
    vars(layer)["_apply"] = lambda function, recurse=True: calls.append(function) or layer
    layer.to(torch.float64).half().cpu()
    torch.nn.Sequential(layer).half()
    assert len(calls) == 4 and layer.weight.dtype == torch.float32


def test_a_write_is_seen_through_any_container():
    layer = torch.nn.Linear(2, 2)
    layer.nested = ({"sizes": [1, [2]]}, types.SimpleNamespace(gain=1.0))
    layer.table, layer.array, layer.flags = [torch.ones(2)], np.ones(2), {"a"}
    layer.config = diffusers.configuration_utils.FrozenDict(center=False)
    layer.text = transformers.CLIPTextConfig()
    for write in (
        lambda: layer.nested[0]["sizes"][1].append(3),
        lambda: layer.nested[0]["sizes"].reverse(),
        lambda: layer.nested[0].update(other=1),
        lambda: setattr(layer.nested[1], "gain", 2.0),
        lambda: layer.table[0].data.mul_(2),
        lambda: layer.array.fill(3),
        lambda: layer.flags.add("b"),
        lambda: setattr(layer.config, "center", True),
        lambda: setattr(layer.text, "eos_token_id", 2),
    ):
        described, watch = describe(layer), Watch(layer)
        assert watch.is_current()
        write()
        assert not watch.is_current() and describe(layer) != described


def test_a_write_is_seen_though_another_watch_saw_it_first():
    layer = torch.nn.Linear(2, 2)
    watch = Watch(layer)
    assert watch.is_current()
    Watch(torch.nn.Linear(2, 2))
    assert watch.is_current()
    layer.weight.data.add_(1)
    assert Watch(layer).is_current() and not watch.is_current()


@pytest.mark.parametrize("lend", [torch.Tensor.detach, lambda x: x.requires_grad_(False)])
def test_only_a_lent_weight_is_watched_by_value(lend):
    layer = torch.nn.Linear(2, 2)
    state, alias = layer.state_dict(), np.from_dlpack(lend(layer.weight))
    watch = Watch(layer)
    assert watch.is_current() and [id(x) for x, _ in watch._lent] == [id(layer.weight)]
    alias += 1
    assert not watch.is_current() and state["weight"][0, 0] == alias[0, 0]


def test_writes_through_an_earlier_dlpack_alias_reach_the_parts(said):
    plain = stable_diffusion()
    fast = accelerated(plain, said)
    aliases = [np.from_dlpack(pipe.unet.conv_out.bias.detach()) for pipe in (fast, plain)]
    before = assert_same(fast, plain)
    for _ in range(2):
        for alias in aliases:
            alias += 0.5
        before, earlier = assert_same(fast, plain), before
        assert (before - earlier).abs().max() > 1e-3


@pytest.mark.full
def test_a_changed_configuration_and_training_mode_reach_the_parts(said):
    plain = stable_diffusion(dropout=0.5)
    fast = accelerated(plain, said)
    before = assert_same(fast, plain)
    fast.unet.config.center_input_sample = plain.unet.config.center_input_sample = True
    assert (assert_same(fast, plain) - before).abs().max() > 1e-3
    fast.unet.train(), plain.unet.train()
    torch.testing.assert_close(
        *((torch.manual_seed(0), images(pipe))[1] for pipe in (fast, plain)), atol=1e-4, rtol=0
    )
    assert "in training mode, with dropout" in said()[-1]
    with pytest.raises(ingot.FileError, match="cannot be pickled or deep-copied"):
        twin(fast)


def lora(pipe, seed, **options):
    """A state dict for every kind of layer that an adapter may be on."""
    torch.manual_seed(seed)
    targets = {"unet": ["to_q", "to_v", "proj", "conv1", "conv_in"], "text_encoder": ["q_proj", "fc1"]}
    state = {}
    for name, layers in targets.items():
        model = getattr(twin(pipe), name)
        config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=layers, init_lora_weights=False, **options)
        model.add_adapter(config)
        adapter = peft.get_peft_model_state_dict(model)
        state |= {f"{name}.{key}": x.detach() * 0.9 for key, x in adapter.items()}
    return state


def test_lora_needs_no_compile(said):
    plain = stable_diffusion()
    first, second = lora(plain, 1), lora(plain, 2)
    fast = accelerated(plain, said)
    original = images(fast)
    seen, models = [original], [*fast.unet.forward.models, *fast.text_encoder.forward.models]

    def after(change, is_new=True, **arguments):
        change(fast), change(plain)
        exact = assert_same(fast, plain, **arguments)
        assert not is_new or all((exact - each).abs().max() > 1e-3 for each in seen)
        seen.append(exact)

    after(lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="first"))
    after(lambda pipe: None, cross_attention_kwargs={"scale": 0.5})
    up = {pipe: pipe.unet.conv_in.lora_B["first"] for pipe in (fast, plain)}
    after(lambda pipe: up[pipe].weight.data.mul_(2))
    after(lambda pipe: setattr(up[pipe], "weight", torch.nn.Parameter(-up[pipe].weight)))
    after(lambda pipe: pipe.load_lora_weights(dict(second), adapter_name="second"))
    after(lambda pipe: pipe.set_adapters(["first", "second"], [0.3, 0.8]))
    after(lambda pipe: pipe.disable_lora(), is_new=False)
    after(lambda pipe: (pipe.enable_lora(), pipe.delete_adapters("first")))
    after(lambda pipe: pipe.unload_lora_weights(), is_new=False)
    assert torch.equal(images(fast), original)
    after(lambda pipe: (pipe.load_lora_weights(dict(first)), pipe.fuse_lora(lora_scale=0.7)))
    after(lambda pipe: pipe.unload_lora_weights(), is_new=False)
    after(lambda pipe: pipe.unet.conv_out.weight.data.mul_(2))
    kept = {pipe: pipe.unet.conv_out.weight.data for pipe in (fast, plain)}
    after(lambda pipe: setattr(pipe.unet.conv_out.weight, "data", kept[pipe] * 3))
    after(lambda pipe: setattr(pipe.unet.conv_out.weight, "data", kept[pipe]), is_new=False)
    after(lambda pipe: setattr(pipe.unet.conv_out.weight, "data", kept[pipe].mT))
    assert [*fast.unet.forward.models, *fast.text_encoder.forward.models] == models


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(
    ("config", "is_merged"),
    [
        (
            peft.LoraConfig(r=2, target_modules=["to_k", "conv2"], init_lora_weights=False, use_dora=True),
            True,
        ),
        (peft.OFTConfig(oft_block_size=4, target_modules=["to_k"], init_weights=False), True),
        (peft.LoraConfig(r=2, target_modules=["to_k"], init_lora_weights=False, lora_bias=True), False),
    ],
    ids=["dora", "oft", "bias"],
)
def test_a_pipeline_that_has_an_adapter_already(config, is_merged):
    plain = stable_diffusion()
    plain.unet.add_adapter(config)
    fast = accelerate(twin(plain), target="cpu")
    assert_same(fast, plain)
    assert bool(fast.unet.forward.models) == is_merged
    fast.unet.disable_adapters(), plain.unet.disable_adapters()
    assert_same(fast, plain)
    assert fast.unet.forward.models


@pytest.mark.parametrize("backend", [BACKENDS[0], on("gpu", "sm_90")])
def test_every_kind_of_adapter_is_merged_where_the_pipeline_runs(backend, said):
    plain = stable_diffusion()
    fast = accelerated(plain, said, **backend)
    on_layers = {"r": 2, "target_modules": ["to_k", "conv2"]}
    kinds = {
        "lora": peft.LoraConfig(**on_layers, init_lora_weights=False),
        "dora": peft.LoraConfig(**on_layers, init_lora_weights=False, use_dora=True),
        "loha": peft.LoHaConfig(**on_layers, init_weights=False),
        "lokr": peft.LoKrConfig(**on_layers, init_weights=False),
        "oft": peft.OFTConfig(oft_block_size=4, target_modules=["to_v"], init_weights=False),
    }
    without = images(plain)
    for name, config in kinds.items():
        for pipe in (fast, plain):
            torch.manual_seed(1)
            pipe.unet.add_adapter(config, name)
        exact = images(plain)
        assert (exact - without).abs().max() > 1e-3, name
        assert_accurate(images(fast).cpu(), exact, exact)
        assert fast.unet.forward.models and said() == []
        fast.unload_lora_weights(), plain.unload_lora_weights()


def test_adapters_of_two_kinds_on_one_layer_go_to_pytorch(said):
    plain = stable_diffusion()
    fast, on_layers = accelerated(plain, said), {"r": 2, "target_modules": ["to_v", "conv2"]}
    for pipe in (fast, plain):
        torch.manual_seed(1)
        pipe.unet.add_adapter(peft.LoraConfig(**on_layers, init_lora_weights=False), "inner")
        pipe.unet.add_adapter(peft.LoHaConfig(**on_layers, init_weights=False), "outer")
        pipe.unet.set_adapter("inner")
    assert_same(fast, plain)
    (message,) = said()
    assert "has adapters of two kinds" in message


def test_an_idle_adapter_is_not_read(said):
    plain = stable_diffusion()
    plain.load_lora_weights(lora(plain, 1), adapter_name="used")
    fast = accelerated(plain, said)
    config = peft.LoraConfig(r=2, target_modules=["to_v"])
    peft.inject_adapter_in_model(config, fast.unet, "idle", low_cpu_mem_usage=True)  # it has no values yet
    fast.unet.set_adapter("used")
    assert_same(fast, plain, cross_attention_kwargs={"scale": 0.5})
    assert said() == []


def test_a_pipeline_that_is_dropped_frees_its_models(said):
    fast = accelerated(stable_diffusion(), said)
    model = weakref.ref(fast.unet.forward.models[0][1])
    del fast
    gc.collect()
    assert model() is None


def test_autocast_changes_nothing_inside_a_part(said):
    plain, latents = stable_diffusion(), torch.randn(1, 4, 8, 8).bfloat16()
    with torch.autocast("cpu"):
        actual = accelerated(plain, said).vae.decoder(latents)
    exact = plain.vae.decoder(latents.float())
    assert_accurate(actual, exact, exact)
    assert said() == []


@pytest.mark.full
def test_controlnets(said):
    plain = stable_diffusion(diffusers.StableDiffusionControlNetPipeline, controlnets=2)
    fast = accelerated(plain, said, height=(8, 24), width=16)
    for height, scales in [(24, [0.5, 1.3]), (8, [1.0, 0.0])]:
        pictures = list(torch.rand(2, 1, 3, height, 16))
        assert_same(fast, plain, image=pictures, controlnet_conditioning_scale=scales)
    assert said() == []
    assert_same(fast, plain, image=pictures, guess_mode=True)
    assert not any("leaves" in message for message in said())


def test_what_cannot_be_compiled_stays_in_pytorch_for_as_long(said):
    plain = stable_diffusion()
    fast = accelerated(plain, said)
    for pipe in (fast, plain):
        pipe.enable_freeu(s1=0.9, s2=0.2, b1=1.2, b2=1.4)
        pipe.vae.decoder.conv_out.register_forward_hook(lambda module, args, output: -output)
    assert_same(fast, plain)
    unet, decoder = (message for message in said() if not message.startswith("compiling"))
    assert unet.startswith("Ingot leaves unet to PyTorch") and "fft" in unet
    assert decoder.startswith("Ingot leaves vae.decoder to PyTorch: 'conv_out' runs")
    fast.disable_freeu(), plain.disable_freeu()
    assert_same(fast, plain)
    assert fast.unet.forward.models and not any("leaves" in message for message in said())


def test_a_damaged_cache_is_compiled_again(said, tmp_path, monkeypatch):
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path))
    plain = stable_diffusion()
    accelerated(plain, said)
    smallest = min((tmp_path / "parts").iterdir(), key=lambda path: path.stat().st_size)
    smallest.write_bytes(smallest.read_bytes()[:-9])
    assert_same(accelerate(twin(plain), target="cpu"), plain)
    assert said() == ["compiling text_encoder"]


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param({"target": "cpu"}, id="cpu"),
        pytest.param(*HOPPER[0].values, id="emulator", marks=pytest.mark.full),
        CDNA[0],
        *GPUS,
    ],
)
def test_sdxl_in_fp16_with_a_vae_that_would_overflow(backend, said):
    exact = pipelines.stable_diffusion_xl()
    exact.vae.decoder.conv_in.weight.data *= 3e4
    own = twin(exact, torch.float16)
    fast = accelerated(own, said, **backend)
    steps = 2 if backend.get("device") == "emulator" else 20
    latents = torch.randn(1, 4, 8, 8)
    results = [images(pipe, steps=steps, latents=latents.to(pipe.unet.dtype)) for pipe in (fast, own, exact)]
    assert_accurate(*(x.half() for x in results[:2]), results[2])
    assert said() == [] and fast.vae.dtype == torch.float16
    assert fast.device.type == torch.device(home_of(backend.get("device", ""))).type
    assert fast.unet.conv_out.weight.device.type == "cpu"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"height": (32, 16)}, r"height is \(32, 16\); give \(min, max\)"),
        ({"width": 17}, "in multiples of 2 pixels"),
        ({"batch": 0}, "batch is 0"),
        ({"precision": "fp4"}, "precision 'fp4' is unknown"),
    ],
)
def test_mistaken_options_change_nothing(options, message):
    pipe = stable_diffusion()
    with pytest.raises(ingot.CompileError, match=message):
        accelerate(pipe, **options)
    assert "forward" not in vars(pipe.unet)


def test_one_unet_build_takes_latents_of_any_sides():
    """Traced at multiples of 8, where diffusers upsamples in another way than elsewhere."""

    def call(*sides):
        tensors = {"sample": torch.randn(1, 4, *sides), "encoder_hidden_states": torch.randn(1, 7, 16)}
        return tensors | {"timestep": torch.tensor(500), "return_dict": False}

    unet = pipelines.unet(levels=4, block_out_channels=[8] * 4, mid_block_type=None)
    sides = {2: Dim("height", min=32, max=128), 3: Dim("width", min=32, max=160)}
    options = {"dynamic_shapes": dict.fromkeys(call(1, 1)) | {"sample": sides}, "kwargs": call(64, 64)}
    assert_matches(
        unet, (), torch.float32, {"target": "cpu"}, more_inputs=[call(64, 65), call(105, 147)], **options
    )


def full_controlnet(side):
    module = diffusers.ControlNetModel(cross_attention_dim=768)
    return module, pipelines.unet_inputs("1.5", 2, side) | {
        "controlnet_cond": torch.rand(2, 3, 8 * side, 8 * side)
    }


FULL_PARTS = {
    **{
        f"unet {name}": lambda side, name=name: (
            pipelines.full_unet(name),
            pipelines.unet_inputs(name, 2, side),
        )
        for name in pipelines.FULL_UNETS
    },
    "controlnet": full_controlnet,
    "decoder": lambda side: (pipelines.full_vae().decoder, {"sample": torch.randn(1, 4, side, side)}),
    "encoder": lambda side: (pipelines.full_vae().encoder, {"sample": torch.randn(1, 3, 8 * side, 8 * side)}),
}


@pytest.mark.full
@pytest.mark.parametrize("backend", [BACKENDS[0], on("gpu", "sm_90")])
@pytest.mark.parametrize("name", FULL_PARTS)
def test_full_size(name, backend):
    on_gpu = backend["device"] != "cpu"
    if name == "unet xl" and not on_gpu:
        pytest.skip("its copies take 40 GB")
    with torch.device(backend["device"]):
        module, kwargs = FULL_PARTS[name](64 if on_gpu else 16)
    kwargs |= {"return_dict": False} if "timestep" in kwargs else {}
    dtype = torch.float16 if on_gpu else torch.float32
    assert_matches(randomize(module), (), dtype, backend, kwargs=kwargs, reference_device=backend["device"])


def test_the_example_draws_a_picture(tmp_path, monkeypatch, said):
    stable_diffusion().save_pretrained(tmp_path)
    out = tmp_path / "cat.png"
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "a cat", "--steps", "2", "--out", str(out)])
    runpy.run_path(EXAMPLES / "text_to_image.py", run_name="__main__")
    assert PIL.Image.open(out).size == (16, 16)
    assert not any("leaves" in message for message in said())


def test_esrgan_takes_any_size_and_copies_only_its_result():
    module = randomize(runpy.run_path(EXAMPLES / "esrgan.py")["RRDBNet"](blocks=1))
    options = {"dynamic_shapes": ({2: Dim("height", max=32), 3: Dim("width", max=32)},)}
    args = (torch.rand(1, 3, 9, 7),)
    assert_matches(module, args, torch.float32, CPU, more_inputs=[(torch.rand(1, 3, 1, 20),)], **options)
    kernels = compile_with(module, args, precision="fp16", **UNTIMED, **options).kernels
    assert [kernel for kernel in kernels if kernel.name == "ingot_copy"] == kernels[-1:]


@pytest.mark.full
def test_a_range_from_one_pixel_at_the_bottom_to_a_batch_that_diffusers_branches_on(said):
    plain = stable_diffusion(levels=3, mid_block_type=None)
    fast = accelerated(plain, said, height=(8, 40), width=8, batch=(1, 33))
    assert_same(fast, plain, height=8, width=8, guidance_scale=1.0)
    assert_same(fast, plain, height=24, width=8, num_images_per_prompt=33)
