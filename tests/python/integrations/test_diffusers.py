"""ingot.diffusers.accelerate on tiny pipelines, against the same pipelines in PyTorch."""

import gc
import types
import weakref

import diffusers
import pytest
import torch

import ingot
import pipelines
from accuracy import assert_accurate
from backends import BACKENDS, CDNA, GPUS, HOPPER, home_of, on
from drawing import accelerated, assert_same, images
from ingot._integrations.diffusers.component import Component
from ingot._integrations.diffusers.library import Library
from ingot._integrations.diffusers.part import Part
from ingot._integrations.diffusers.survey import Axis, Survey
from ingot.diffusers import accelerate
from pipelines import stable_diffusion, twin
from small_graphs import affine_graph

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Already found a `peft_config`")


def test_one_build_serves_every_size_task_and_checkpoint(said):
    ranges = {"height": (8, 40), "width": (8, 48), "batch": (1, 3), "target": "cpu"}
    plain = stable_diffusion()
    fast = accelerated(plain, said, **ranges)
    assert type(fast.unet) is type(plain.unet) and set(fast.unet.state_dict()) == set(plain.unet.state_dict())
    assert_same(fast, plain, height=8, width=48, guidance_scale=1.0)
    assert_same(fast, plain, height=40, width=16, num_images_per_prompt=3)
    long = {"prompt_embeds": torch.randn(1, 231, 16), "negative_prompt_embeds": torch.randn(1, 231, 16)}
    assert_same(fast, plain, prompt=None, **long)
    with torch.inference_mode():
        assert_same(fast, plain, prompt=["a cat", "a dog"])

    picture, mask = torch.rand(1, 3, 24, 32), torch.rand(1, 1, 24, 32).round()
    both = [diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe) for pipe in (fast, plain)]
    assert said() == []
    assert_same(*both, image=picture)
    assert set(said()) <= {"compiling vae.encoder"}
    both = [diffusers.StableDiffusionInpaintPipeline.from_pipe(pipe) for pipe in (fast, plain)]
    assert_same(*both, image=picture, mask_image=mask, height=16, width=40)

    with pytest.raises(ingot.InputError, match=r"height is 48, .* 8 to 40; .* again with height=\(8, 48\)"):
        images(fast, height=48, width=16)
    with pytest.raises(ingot.InputError, match=r"again with batch=\(1, 4\)"):
        images(fast, num_images_per_prompt=4)

    other = stable_diffusion(seed=1)
    assert_same(accelerate(twin(other), **ranges), other)
    assert said() == []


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


def test_a_pipeline_that_is_dropped_frees_its_models(said):
    fast = accelerated(stable_diffusion(), said)
    model = weakref.ref(fast.unet.forward.compiled[0].models[-1])
    del fast
    gc.collect()
    assert model() is None


def test_a_call_that_no_trace_can_take_goes_to_pytorch_alone(said):
    plain = stable_diffusion()
    fast, ids = accelerated(plain, said), torch.arange(77)[None] % 54
    with torch.no_grad():
        assert torch.equal(fast.text_encoder(ids, note=object())[0], plain.text_encoder(ids)[0])
    assert said() == [
        "Ingot leaves text_encoder to PyTorch: no trace can take the object in its argument 'note'"
    ]
    assert_same(fast, plain)
    assert fast.text_encoder.forward.compiled and said() == []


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
    assert fast.unet.forward.compiled and not any("leaves" in message for message in said())


@pytest.mark.full
def test_a_damaged_cache_is_compiled_again(said, tmp_path, monkeypatch):
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path))
    plain = stable_diffusion()
    accelerated(plain, said)
    first = min((tmp_path / "parts").iterdir(), key=lambda path: path.stat().st_mtime)
    first.write_bytes(first.read_bytes()[:-9])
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
        ({"frames": 9}, "takes no num_frames"),
        ({"calibration": ["a cat"]}, "calibration is for precision='fp8'"),
        ({"precision": "fp8", "calibration": [torch.ones(1)]}, "must be a list of prompts"),
        ({"batch": 0}, "batch is 0"),
        ({"precision": "fp4"}, "precision 'fp4' is unknown"),
    ],
)
def test_mistaken_options_change_nothing(options, message):
    pipe = stable_diffusion()
    with pytest.raises(ingot.CompileError, match=message):
        accelerate(pipe, **options)
    assert "forward" not in vars(pipe.unet)


@pytest.mark.full
def test_a_range_from_one_pixel_at_the_bottom_to_a_batch_that_diffusers_branches_on(said):
    plain = stable_diffusion(levels=3, mid_block_type=None)
    fast = accelerated(plain, said, height=(8, 40), width=8, batch=(1, 33))
    assert_same(fast, plain, height=8, width=8, guidance_scale=1.0)
    assert_same(fast, plain, height=24, width=8, num_images_per_prompt=33)


def test_the_cache_of_parts_is_not_used_under_a_custom_rule(said, monkeypatch):
    def compiles():
        library = Library("cpu", None, None, torch.device("cpu"))
        library.models("part", "rules", lambda target, _: [ingot.compile(affine_graph(), target=target)])
        return bool(said())

    compiles()
    assert not compiles()
    monkeypatch.setitem(ingot.custom._rules, "aten::silu", lambda x: ingot.custom.Pointwise("x0", [x]))
    assert compiles() and compiles()


@pytest.mark.parametrize("backend", [BACKENDS[0], on("gpu", "sm_90")])
@pytest.mark.parametrize("offloads_first", [True, False])
def test_offloaded_parts_leave_the_device(offloads_first, backend, said):
    plain, home = stable_diffusion(), home_of(backend["device"])
    fast = twin(plain)
    steps = [lambda: fast.enable_model_cpu_offload(device=home), lambda: accelerate(fast, **backend)]
    for step in steps if offloads_first else steps[::-1]:
        step()
    said()
    parts = {
        "text": fast.text_encoder._old_forward,
        "unet": fast.unet._old_forward,
        "vae": fast.vae.decoder.forward,
    }

    def loaded():
        return {name for name, part in parts.items() if any(each.models for each in part.compiled)}

    def after_step(*arguments):
        # accelerate takes a model that is on the host to have left already.
        assert loaded() == ({"text", "unet"} if home == "cpu" else {"unet"})
        return {}

    for _ in range(2):
        assert loaded() == set()
        exact = images(plain)
        assert_accurate(images(fast, callback_on_step_end=after_step), exact, exact)
        for pipe in (fast, plain):
            pipe.unet.conv_out.weight.data.mul_(2)
    assert said() == [] and all(x.is_cpu for x in fast.unet.parameters())


def test_a_model_that_is_offloaded_by_layers_is_left_alone(said):
    plain = stable_diffusion()
    fast = twin(plain)
    fast.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    accelerate(fast, target="cpu")
    assert_same(fast, plain)
    messages = said()
    assert len(messages) == 3 and all("its layers are offloaded one by one" in each for each in messages)


def test_a_layer_that_pytorch_runs_comes_to_the_device():
    encoder = pipelines.text_encoder()
    component = Component(encoder, encoder, torch.device("meta"))
    Part("text_encoder", component, "", None)
    component.place()
    assert encoder.device.type == "meta" and sum(x.numel() for x in encoder.parameters() if x.is_meta) == 32
    mlp = next(layer for name, layer in encoder.named_modules() if name.endswith("mlp"))
    assert mlp(torch.empty(1, pipelines.WIDTH, device="meta")).is_meta and mlp.fc2.weight.is_meta
    assert encoder.get_input_embeddings().weight.is_cpu


def test_the_weights_are_not_copied(said):
    fast = accelerated(stable_diffusion(), said)
    images(fast)
    lent = fast.unet.forward._weights
    assert all(lent[name].data_ptr() == x.data_ptr() for name, x in fast.unet.state_dict().items())


def test_the_text_is_projected_once_and_again_when_it_changes(said):
    plain = stable_diffusion()
    fast = accelerated(plain, said)
    (compiled,) = fast.unet.forward.compiled
    setup, step = compiled.models
    assert "to_k.weight" in setup.graph_text and "attn2.to_k" not in step.graph_text
    runs, run = [], setup.run
    setup.run = lambda inputs: runs.append(1) or run(inputs)

    def change(pipe, step, timestep, tensors):
        if step == 1:
            tensors["prompt_embeds"].data.neg_()
        return tensors

    unchanged = assert_same(fast, plain, steps=4)
    assert len(runs) == 1
    options = {"callback_on_step_end": change, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    assert (assert_same(fast, plain, steps=4, **options) - unchanged).abs().max() > 1e-4
    assert len(runs) == 3


@pytest.mark.parametrize(
    ("calls", "sizes", "formulas"),
    [
        ([(8, 8, 64), (7, 8, 56), (8, 5, 40)], ["d0", "d1", "d2"], {"d2": "1 * d0 * d1"}),
        ([(8, 4, 64), (7, 4, 56), (5, 3, 40)], ["d0", "d1", Axis("d0", 8)], {"d1": "(1 * d0 + 1) // 2"}),
        ([(3, 77, 9), (3, 12, 2)], [3, "d0", "d1"], {}),
    ],
    ids=["product", "halving and multiple", "unrelated"],
)
def test_dimensions_follow_from_the_calls(calls, sizes, formulas):
    survey = Survey()
    for each in calls:
        survey.add(types.SimpleNamespace(sizes=each))
    shapes = survey.shapes()
    assert (
        shapes.sizes == [Axis(x) if isinstance(x, str) else x for x in sizes] and shapes.formulas == formulas
    )
