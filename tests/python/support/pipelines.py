"""Stable Diffusion's models and pipelines, tiny and at full size, with seeded random weights."""

import copy
import string

import diffusers
import torch
import transformers

from accuracy import randomize

WIDTH = 16  # of the text encoders


def tokenizer():
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    words = ["<|startoftext|>", *letters, "<|endoftext|>"]
    return transformers.CLIPTokenizer(
        vocab={word: i for i, word in enumerate(words)}, merges=[], model_max_length=77
    )


def text_encoder(kind=transformers.CLIPTextModel):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "projection_dim": WIDTH, "vocab_size": 54}
    ids = {"bos_token_id": 0, "eos_token_id": 53, "pad_token_id": 53}
    return randomize(
        kind(transformers.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **ids))
    )


def unet(levels=2, **changes):
    """Only its middle has attention, unless `changes` say otherwise: tracing takes most of a test's time."""
    config = {
        "sample_size": 8,
        "block_out_channels": [16] + [32] * (levels - 1),
        "down_block_types": ["DownBlock2D"] * levels,
        "up_block_types": ["UpBlock2D"] * levels,
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "cross_attention_dim": WIDTH,
        "attention_head_dim": 2,
    }
    return randomize(diffusers.UNet2DConditionModel(**config | changes))


def vae(**changes):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return randomize(
        diffusers.AutoencoderKL(block_out_channels=[8, 16], norm_num_groups=4, **blocks, **changes)
    )


def controlnet(unet):
    return randomize(diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8, 8)))


def _finished(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stable_diffusion(kind=diffusers.StableDiffusionPipeline, seed=0, controlnets=0, **unet_changes):
    torch.manual_seed(seed)
    parts = {
        "unet": unet(**unet_changes),
        "vae": vae(),
        "text_encoder": text_encoder(),
        "tokenizer": tokenizer(),
    }
    if controlnets:
        parts["controlnet"] = [controlnet(parts["unet"]) for _ in range(controlnets)]
    return _assembled(kind, parts)


def _assembled(kind, parts):
    scheduler = diffusers.DDIMScheduler(beta_schedule="scaled_linear", clip_sample=False, steps_offset=1)
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return _finished(kind(scheduler=scheduler, **parts, **unchecked))


def stable_diffusion_xl():
    torch.manual_seed(0)
    model = unet(
        cross_attention_dim=2 * WIDTH,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + WIDTH,
    )
    second = text_encoder(transformers.CLIPTextModelWithProjection)
    scheduler = diffusers.EulerDiscreteScheduler(beta_schedule="scaled_linear", timestep_spacing="leading")
    parts = vae(), text_encoder(), second, tokenizer(), tokenizer(), model, scheduler
    return _finished(diffusers.StableDiffusionXLPipeline(*parts, add_watermarker=False))


FULL_UNETS = {
    "1.5": {"sample_size": 64, "cross_attention_dim": 768},
    "2.1": {
        "cross_attention_dim": 1024,
        "attention_head_dim": [5, 10, 20, 20],
        "use_linear_projection": True,
    },
    "xl": {
        "block_out_channels": [320, 640, 1280],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        "transformer_layers_per_block": [1, 2, 10],
        "attention_head_dim": [5, 10, 20],
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
}


def full_unet(version):
    return diffusers.UNet2DConditionModel(**FULL_UNETS[version])


def unet_inputs(version, batch, side):
    config = FULL_UNETS[version]
    return {
        "sample": torch.randn(batch, 4, side, side).to(memory_format=torch.channels_last),
        "timestep": torch.full((batch,), 500),
        "encoder_hidden_states": torch.randn(batch, 77, config["cross_attention_dim"]),
    } | (
        {
            "added_cond_kwargs": {
                "text_embeds": torch.randn(batch, 1280),
                "time_ids": torch.full((batch, 6), 8.0 * side),
            }
        }
        if version == "xl"
        else {}
    )


def full_vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(block_out_channels=[128, 256, 512, 512], layers_per_block=2, **blocks)


def full_pipeline():
    torch.manual_seed(0)
    config = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    parts = {"unet": full_unet("1.5"), "vae": full_vae(), "text_encoder": transformers.CLIPTextModel(config)}
    parts = {name: randomize(part) for name, part in parts.items()}
    return _assembled(diffusers.StableDiffusionPipeline, parts | {"tokenizer": tokenizer()})


def twin(pipe, dtype=None):
    pipe = copy.deepcopy(pipe)
    return pipe.to(dtype=dtype, silence_dtype_warnings=True) if dtype else pipe
