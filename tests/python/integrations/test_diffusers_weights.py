"""Adapters and other changes to the weights of an accelerated pipeline."""

import numpy as np
import peft
import pytest
import torch

import families
import pipelines
from accuracy import assert_accurate, relative_error
from backends import BACKENDS, on
from drawing import accelerated, assert_same, images
from ingot.diffusers import accelerate
from pipelines import stable_diffusion, twin

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Already found a `peft_config`")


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
    (model,) = fast.unet.forward.compiled
    for scale in (0.3, 0, {"mid": -0.7}, 2):
        fast.set_ip_adapter_scale(scale), plain.set_ip_adapter_scale(scale)
        exact = assert_same(fast, plain, **arguments)
        assert all((exact - each).abs().max() > 1e-3 for each in seen)
        seen.append(exact)
    assert fast.unet.forward.compiled == [model] and said() == []
    fast.unload_ip_adapter(), plain.unload_ip_adapter()
    assert_same(fast, plain)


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
    seen, models = [original], [*fast.unet.forward.compiled, *fast.text_encoder.forward.compiled]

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
    assert [*fast.unet.forward.compiled, *fast.text_encoder.forward.compiled] == models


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
    assert bool(fast.unet.forward.compiled) == is_merged
    fast.unet.disable_adapters(), plain.unet.disable_adapters()
    assert_same(fast, plain)
    assert fast.unet.forward.compiled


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
        assert fast.unet.forward.compiled and said() == []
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


@pytest.mark.full
def test_a_transformer_takes_an_ip_adapter(said):
    plain, size = families.flux(), {"height": 16, "width": 16}
    fast = accelerated(plain, said, **size)
    shapes = {"proj.weight": (64, 12), "proj.bias": (64,), "norm.weight": (16,), "norm.bias": (16,)}
    layers = {
        f"0.to_{x}_ip.{name}": torch.randn(shape)
        for x in "kv"
        for name, shape in (("weight", (16, 16)), ("bias", 16))
    }
    state = {"image_proj": {name: torch.randn(shape) for name, shape in shapes.items()}, "ip_adapter": layers}
    embeds = {f"{side}ip_adapter_image_embeds": [torch.randn(1, 1, 12)] for side in ("", "negative_")}
    for pipe in (fast, plain):
        pipe.transformer._load_ip_adapter_weights(state)
    before = assert_same(fast, plain, **size, **embeds)
    fast.set_ip_adapter_scale(0.3), plain.set_ip_adapter_scale(0.3)
    assert (assert_same(fast, plain, **size, **embeds) - before).abs().max() > 1e-4
    assert fast.transformer.forward.compiled and set(said()) <= {"compiling transformer"}


@pytest.mark.full
def test_a_unet_needs_calibration_for_8_bits(said):
    plain = stable_diffusion(block_out_channels=[96, 96])
    fast = accelerate(twin(plain), target="cpu", precision="fp8")
    assert any(each.startswith("Ingot keeps unet in 16 bits: ") and "calibration" in each for each in said())
    accelerate(
        fast, target="cpu", precision="fp8", calibration=[{"prompt": "a cat", "num_inference_steps": 2}]
    )
    assert "float8_e4m3fn" in fast.unet.forward.compiled[0].models[-1].graph_text
    assert relative_error(images(fast), images(plain)) < 2**-4


def flux_lora(pipe, seed):
    torch.manual_seed(seed)
    model = twin(pipe).transformer
    layers = ["to_q", "to_v", "proj_mlp", "context_embedder"]  # the last is hoisted out of the steps
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=layers, init_lora_weights=False))
    return {f"transformer.{key}": x.detach() for key, x in peft.get_peft_model_state_dict(model).items()}


@pytest.mark.parametrize("backend", [BACKENDS[0], on("gpu", "sm_90")])
@pytest.mark.parametrize(
    "calibration",
    [None, ["a cat", {"prompt": "a dog", "num_inference_steps": 2}]],
    ids=["by row", "calibrated"],
)
def test_lora_swaps_in_fp8(calibration, backend, said):
    plain = families.flux(
        num_layers=0, num_attention_heads=12, attention_head_dim=32, axes_dims_rope=(8, 12, 12)
    )
    size = {"height": 16, "width": 16}
    fast = accelerated(plain, said, **size, tokens=16, precision="fp8", calibration=calibration, **backend)
    (compiled,) = fast.transformer.forward.compiled
    assert "float8_e4m3fn" in compiled.models[-1].graph_text
    assert ("calibration." in compiled.models[-1].graph_text) == bool(calibration)
    earlier, adapters = [], {seed: flux_lora(plain, seed) for seed in (1, 2)}
    for seed in (None, 1, 2):
        for pipe in (fast, plain) if seed else ():
            pipe.load_lora_weights(dict(adapters[seed]), adapter_name=f"a{seed}")
        actual, exact = (images(pipe, **size, max_sequence_length=16).cpu() for pipe in (fast, plain))
        # fp8 has 4 digits in binary. The tests of narrow types hold its layers to the accuracy rule.
        assert relative_error(actual, exact) < 2**-4
        assert all(relative_error(actual, exact) < relative_error(actual, each) / 4 for each in earlier)
        earlier.append(exact)
    assert fast.transformer.forward.compiled == [compiled] and said() == []
