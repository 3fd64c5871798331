"""diffusers' models through ingot.compile, tiny and at full size."""

import pathlib
import runpy

import diffusers
import pytest
import torch
from torch.export import Dim

import pipelines
from accuracy import assert_matches, randomize
from backends import BACKENDS, on
from harness import CPU, UNTIMED
from ingot._compile import compile_with

EXAMPLES = pathlib.Path(__file__).parents[3] / "examples"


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


def test_esrgan_takes_any_size_and_copies_only_its_result():
    module = randomize(runpy.run_path(EXAMPLES / "esrgan.py")["RRDBNet"](blocks=1))
    options = {"dynamic_shapes": ({2: Dim("height", max=32), 3: Dim("width", max=32)},)}
    args = (torch.rand(1, 3, 9, 7),)
    assert_matches(module, args, torch.float32, CPU, more_inputs=[(torch.rand(1, 3, 1, 20),)], **options)
    kernels = compile_with(module, args, precision="fp16", **UNTIMED, **options).kernels
    assert [kernel for kernel in kernels if kernel.name == "ingot_copy"] == kernels[-1:]
