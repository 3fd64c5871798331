"""The sweep's models: one of each family in timm and transformers, with random weights and example inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Inputs = dict[str, torch.Tensor]

TIMM = """
    beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny coatnet_nano_rw_224 convit_tiny convmixer_768_32
    convnext_tiny convnextv2_atto crossvit_tiny_240 cspdarknet53 davit_tiny deit_tiny_distilled_patch16_224
    densenet121 dla34 dpn68 eca_nfnet_l0 edgenext_xx_small efficientformerv2_s0 efficientnet_b0
    efficientvit_b0 eva02_tiny_patch14_224 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny ghostnet_100
    gmlp_s16_224 halonet26t hgnetv2_b0 hiera_tiny_224 hrnet_w18_small inception_next_tiny inception_v3
    legacy_xception levit_128s mambaout_femto maxvit_nano_rw_256 mixer_b16_224 mixnet_s mobilenetv2_100
    mobilenetv3_large_100 mobilenetv4_conv_small mobilevit_xxs mvitv2_tiny nest_tiny pit_ti_224 poolformer_s12
    pvt_v2_b0 regnety_008 repvgg_a0 repvit_m0_9 res2net50_26w_4s resnest14d resnet50 resnetv2_50x1_bit
    rexnet_100 seresnext26d_32x4d skresnet18 swin_tiny_patch4_window7_224 swinv2_tiny_window8_256
    tf_efficientnetv2_b0 tiny_vit_5m_224 twins_svt_small vgg11_bn vit_small_patch16_224 volo_d1_224
    xcit_nano_12_p16_224
""".split()  # noqa: SIM905


def _text(config: Any, batch: int, length: int) -> Inputs:
    mask = torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]
    return {"input_ids": torch.randint(5, 1000, (batch, length)), "attention_mask": mask.long()}


def _decoder(batch: int, length: int) -> Inputs:
    return {"decoder_input_ids": torch.randint(5, 1000, (batch, length // 2))}


def _translation(config: Any, batch: int, length: int) -> Inputs:
    return _text(config, batch, length) | _decoder(batch, length)


def _spectrogram(config: Any, batch: int, length: int) -> Inputs:
    features = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": features} | _decoder(batch, length)


def _waveform(config: Any, batch: int, length: int) -> Inputs:
    return {"input_values": torch.randn(batch, 320 * length)}


def _image(config: Any, batch: int, length: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def _captioned_image(config: Any, batch: int, length: int) -> Inputs:
    return _text(config, batch, min(length, 64)) | _image(config, batch, length)


# The defaults of these decoders have billions of parameters.
_DECODER = {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 12,
    "vocab_size": 32000,
    "pad_token_id": 0,
}
_GROUPED = _DECODER | {"num_key_value_heads": 4, "head_dim": 64}
_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}

# By model type: the inputs, and what differs from the default configuration.
TRANSFORMERS: dict[str, tuple[Callable[[Any, int, int], Inputs], dict[str, Any]]] = {
    "albert": (_text, _BASE | {"intermediate_size": 3072}),
    "bart": (_translation, {"encoder_layers": 6, "decoder_layers": 6}),
    "bert": (_text, {}),
    "bloom": (_text, _BASE | {"vocab_size": 32000}),
    "clip": (_captioned_image, {}),
    "convbert": (_text, {}),
    "deberta-v2": (
        _text,
        _DECODER | {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]},
    ),
    "dinov2": (_image, {}),
    "distilbert": (_text, {}),
    "electra": (_text, {}),
    "falcon": (_text, _BASE),
    "gemma2": (_text, _GROUPED | {"sliding_window": 16}),
    "gpt2": (_text, {}),
    "gpt_neox": (_text, _DECODER),
    "gptj": (_text, _BASE | {"rotary_dim": 32}),
    "llama": (_text, _GROUPED),
    "mistral": (_text, _GROUPED | {"sliding_window": 16}),
    "mobilebert": (_text, {}),
    "modernbert": (_text, {}),
    "mpnet": (_text, {}),
    "opt": (_text, {}),
    "phi": (_text, _DECODER),
    "qwen3": (_text, _GROUPED),
    "roberta": (_text, {}),
    "segformer": (_image, {}),
    "siglip": (_captioned_image, {}),
    "t5": (_translation, {}),
    "wav2vec2": (_waveform, {}),
    "whisper": (_spectrogram, {}),
    "yolos": (_image, {}),
}

NAMES = [f"timm/{name}" for name in TIMM] + [f"transformers/{name}" for name in TRANSFORMERS]

_DEPTHS = ("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers")


def _from_timm(name: str, small: bool) -> tuple[nn.Module, Inputs]:
    import timm

    module = timm.create_model(name)
    for path, layer in module.named_modules():
        if isinstance(layer, nn.Linear) and path.startswith("head"):
            layer.reset_parameters()  # some start near zero, which would hide every error before them
    config = module.pretrained_cfg
    shape = config["input_size"]
    if small and not config.get("fixed_input_size"):
        shape = config.get("min_input_size") or (3, 96, 96)
    return module, {"x": torch.randn(2 if small else 16, *shape).to(memory_format=torch.channels_last)}


def _from_transformers(kind: str, small: bool) -> tuple[nn.Module, Inputs]:
    import transformers

    inputs, changes = TRANSFORMERS[kind]
    configure = functools.partial(transformers.AutoConfig.for_model, kind, use_cache=False, **changes)
    config = configure()
    if small:
        config = configure(**{key: 2 for key in _DEPTHS if hasattr(config, key)})
        for part in config.sub_configs:
            getattr(config, part).num_hidden_layers = 2
    return transformers.AutoModel.from_config(config), inputs(config, *((2, 24) if small else (8, 128)))


def build(name: str, small: bool) -> tuple[nn.Module, Inputs]:
    """A small one has smaller inputs and, if it is from transformers, two layers."""
    library, _, model = name.partition("/")
    return (_from_timm if library == "timm" else _from_transformers)(model, small)
