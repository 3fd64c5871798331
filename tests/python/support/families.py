"""The smallest pipeline of each family, with seeded random weights. Tracing takes most of a test's time."""

import dataclasses
import string
from collections.abc import Callable

import diffusers
import tokenizers
import torch
import transformers

import pipelines
from accuracy import randomize
from pipelines import WIDTH

HEADS = {"num_attention_heads": 2, "attention_head_dim": 8}


def letters():
    """A tokenizer with one token for each letter."""
    vocabulary = {word: i for i, word in enumerate(["<pad>", "</s>", "<unk>", *string.ascii_lowercase, " "])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", model_max_length=2048
    )


def t5(kind=transformers.T5EncoderModel):
    sizes = {"vocab_size": 32, "d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return kind(kind.config_class(**sizes, feed_forward_proj="gated-gelu"))


LANGUAGE_MODEL = {
    "vocab_size": 32,
    "bos_token_id": 1,
    "eos_token_id": 1,
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def gemma():
    return transformers.Gemma2Model(transformers.Gemma2Config(**LANGUAGE_MODEL, head_dim=8))


def flow():
    return diffusers.FlowMatchEulerDiscreteScheduler()


def vae():
    return pipelines.vae(shift_factor=0.1)


def assembled(kind, **parts):
    for part in parts.values():
        if isinstance(part, torch.nn.Module):
            randomize(part)
    pipe = kind(**parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def as_loaded(model, dtype):
    """As `from_pretrained` gives it, with the layers that it keeps in fp32."""
    kept = set(model._keep_in_fp32_modules or ())
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        if x.is_floating_point():
            x.data = x.data.to(torch.float32 if kept & set(name.split(".")) else dtype)
    return model


def flux(**changes):
    config = {
        "in_channels": 16,
        "num_layers": 1,
        "num_single_layers": 1,
        "axes_dims_rope": (2, 2, 4),
        **HEADS,
    }
    config |= {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH, "guidance_embeds": True}
    return assembled(
        diffusers.FluxPipeline,
        transformer=diffusers.FluxTransformer2DModel(**config | changes),
        text_encoder=pipelines.text_encoder(),
        tokenizer=pipelines.tokenizer(),
        text_encoder_2=t5(),
        tokenizer_2=letters(),
        vae=vae(),
        scheduler=flow(),
    )


def sd3():
    sizes = {
        "joint_attention_dim": 2 * WIDTH,
        "caption_projection_dim": 16,
        "pooled_projection_dim": 2 * WIDTH,
    }
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8, in_channels=4, out_channels=4, num_layers=1, pos_embed_max_size=32, **HEADS, **sizes
    )
    clip = transformers.CLIPTextModelWithProjection
    return assembled(
        diffusers.StableDiffusion3Pipeline,
        transformer=transformer,
        text_encoder=pipelines.text_encoder(clip),
        tokenizer=pipelines.tokenizer(),
        text_encoder_2=pipelines.text_encoder(clip),
        tokenizer_2=pipelines.tokenizer(),
        text_encoder_3=None,
        tokenizer_3=None,
        vae=vae(),
        scheduler=flow(),
    )


def pixart():
    """Its own size, for which it has a branch and a stored table, is outside the tests' ranges."""
    sizes = {"sample_size": 2, "num_layers": 1, "cross_attention_dim": 16, "caption_channels": WIDTH}
    return assembled(
        diffusers.PixArtSigmaPipeline,
        transformer=diffusers.PixArtTransformer2DModel(**sizes, **HEADS, use_additional_conditions=False),
        text_encoder=t5(),
        tokenizer=letters(),
        vae=vae(),
        scheduler=diffusers.DDIMScheduler(),
    )


def sana():
    sizes = {
        "in_channels": 4,
        "out_channels": 4,
        "num_layers": 1,
        "sample_size": 2,
        "caption_channels": WIDTH,
    }
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": 16}
    halves = {
        f"{half}_{name}": value
        for half in ("encoder", "decoder")
        for name, value in {
            "block_types": ("ResBlock", "EfficientViTBlock"),
            "block_out_channels": (8, 8),
            "layers_per_block": (0, 1),
            "qkv_multiscales": ((), (5,)),
        }.items()
    }
    return assembled(
        diffusers.SanaPipeline,
        transformer=diffusers.SanaTransformer2DModel(**sizes, **cross, **HEADS),
        text_encoder=gemma(),
        tokenizer=letters(),
        vae=diffusers.AutoencoderDC(
            latent_channels=4, attention_head_dim=2, upsample_block_type="interpolate", **halves
        ),
        scheduler=flow(),
    )


def causal_vae(kind, **changes):
    statistics = {"latents_mean": [0.1] * 4, "latents_std": [1.5] * 4}
    return kind(base_dim=4, z_dim=4, dim_mult=[1, 1], num_res_blocks=0, **statistics, **changes)


def qwen_image():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": WIDTH,
    }
    config = transformers.Qwen2_5_VLConfig(
        text_config=LANGUAGE_MODEL | {"rope_parameters": rope}, vision_config=vision
    )
    sizes = {"in_channels": 16, "out_channels": 4, "num_layers": 1, "joint_attention_dim": WIDTH}
    return assembled(
        diffusers.QwenImagePipeline,
        transformer=diffusers.QwenImageTransformer2DModel(**sizes, **HEADS, axes_dims_rope=(2, 2, 4)),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=letters(),
        vae=causal_vae(diffusers.AutoencoderKLQwenImage, temperal_downsample=[False]),
        scheduler=flow(),
    )


def wan(kind=diffusers.WanPipeline, changes=(), **parts):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": WIDTH, "freq_dim": 16, "ffn_dim": 32}
    scales = {"scale_factor_temporal": 2, "scale_factor_spatial": 2}
    return assembled(
        kind,
        transformer=diffusers.WanTransformer3DModel(
            **sizes | dict(changes), **HEADS, num_layers=1, rope_max_seq_len=32
        ),
        text_encoder=t5(transformers.UMT5EncoderModel),
        tokenizer=letters(),
        vae=causal_vae(diffusers.AutoencoderKLWan, temperal_downsample=[True], **scales),
        scheduler=flow(),
        **parts,
    )


def wan_from_image():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return wan(
        diffusers.WanImageToVideoPipeline,
        {"in_channels": 10, "image_dim": 16, "added_kv_proj_dim": 16},
        image_encoder=transformers.CLIPVisionModel(
            transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
        ),
        image_processor=transformers.CLIPImageProcessor(crop_size=8, size=8),
    )


def ltx():
    sizes = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 16, "caption_channels": WIDTH}
    halves = {"block_out_channels": (8,), "layers_per_block": (1, 1), "spatio_temporal_scaling": (True,)}
    autoencoder = diffusers.AutoencoderKLLTXVideo(
        latent_channels=4,
        patch_size=1,
        down_block_types=("LTXVideoDownBlock3D",),
        **halves,
        **{f"decoder_{name}": value for name, value in halves.items()},
    )
    return assembled(
        diffusers.LTXPipeline,
        transformer=diffusers.LTXVideoTransformer3DModel(**sizes, **HEADS, num_layers=1),
        text_encoder=t5(),
        tokenizer=letters(),
        vae=autoencoder,
        scheduler=flow(),
    )


def auraflow():
    sizes = {"num_mmdit_layers": 1, "num_single_dit_layers": 0, "joint_attention_dim": WIDTH}
    return assembled(
        diffusers.AuraFlowPipeline,
        transformer=diffusers.AuraFlowTransformer2DModel(**sizes, **HEADS, caption_projection_dim=16),
        text_encoder=t5(transformers.UMT5EncoderModel),
        tokenizer=letters(),
        vae=vae(),
        scheduler=flow(),
    )


def chroma():
    sizes = {"in_channels": 16, "num_layers": 0, "num_single_layers": 1, "joint_attention_dim": WIDTH}
    approximator = {"approximator_hidden_dim": 16, "approximator_layers": 1}
    return assembled(
        diffusers.ChromaPipeline,
        transformer=diffusers.ChromaTransformer2DModel(
            **sizes, **HEADS, **approximator, axes_dims_rope=(2, 2, 4)
        ),
        text_encoder=t5(),
        tokenizer=letters(),
        vae=vae(),
        scheduler=flow(),
    )


def mochi():
    sizes = {"in_channels": 12, "pooled_projection_dim": 16, "text_embed_dim": WIDTH, "time_embed_dim": 4}
    autoencoder = diffusers.AutoencoderKLMochi(
        encoder_block_out_channels=(32, 32),
        decoder_block_out_channels=(32, 32),
        layers_per_block=(0, 0, 1),
        temporal_expansions=(2,),
        spatial_expansions=(2,),
        add_attention_block=(False,) * 3,
    )
    transformer = diffusers.MochiTransformer3DModel(**sizes, **HEADS, num_layers=1)
    torch.nn.init.normal_(transformer.pos_frequencies)
    return assembled(
        diffusers.MochiPipeline,
        transformer=transformer,
        text_encoder=t5(),
        tokenizer=letters(),
        vae=autoencoder,
        scheduler=flow(),
    )


def cogvideox():
    sizes = {
        "in_channels": 4,
        "out_channels": 4,
        "time_embed_dim": 4,
        "text_embed_dim": WIDTH,
        "num_layers": 1,
    }
    own = {"sample_width": 8, "sample_height": 8, "sample_frames": 9, "temporal_compression_ratio": 2}
    autoencoder = diffusers.AutoencoderKLCogVideoX(
        down_block_types=("CogVideoXDownBlock3D",) * 2,
        up_block_types=("CogVideoXUpBlock3D",) * 2,
        block_out_channels=(4, 4),
        latent_channels=4,
        layers_per_block=0,
        norm_num_groups=2,
        temporal_compression_ratio=2,
    )
    return assembled(
        diffusers.CogVideoXPipeline,
        transformer=diffusers.CogVideoXTransformer3DModel(
            **sizes,
            **own,
            num_attention_heads=1,
            attention_head_dim=16,
            use_rotary_positional_embeddings=True,
        ),
        text_encoder=t5(),
        tokenizer=letters(),
        vae=autoencoder,
        scheduler=diffusers.CogVideoXDDIMScheduler(),
    )


def lumina2():
    sizes = {"in_channels": 4, "hidden_size": 16, "num_layers": 1, "num_refiner_layers": 0, "multiple_of": 16}
    heads = {"num_attention_heads": 2, "num_kv_heads": 1, "axes_dim_rope": (4, 2, 2)}
    return assembled(
        diffusers.Lumina2Pipeline,
        transformer=diffusers.Lumina2Transformer2DModel(**sizes, **heads, cap_feat_dim=WIDTH),
        text_encoder=gemma(),
        tokenizer=letters(),
        vae=vae(),
        scheduler=flow(),
    )


@dataclasses.dataclass(frozen=True)
class Family:
    build: Callable
    arguments: dict = dataclasses.field(default_factory=dict)  # of every call
    is_video: bool = False


UNBINNED = {"use_resolution_binning": False, "clean_caption": False}
FAMILIES = {
    "sd": Family(pipelines.stable_diffusion),
    "sdxl": Family(pipelines.stable_diffusion_xl),
    "flux": Family(flux),
    "sd3": Family(sd3),
    "pixart": Family(pixart, UNBINNED),
    "sana": Family(sana, UNBINNED),
    "qwen-image": Family(qwen_image, {"negative_prompt": "blur"}),
    "wan": Family(wan, is_video=True),
    "ltx": Family(ltx, is_video=True),
    "auraflow": Family(auraflow),
    "chroma": Family(chroma),
    "cogvideox": Family(cogvideox, is_video=True),
}
# Their transformers read the length of each prompt out of its mask.
PARTLY_COMPILED = {"lumina2": Family(lumina2), "mochi": Family(mochi, is_video=True)}
