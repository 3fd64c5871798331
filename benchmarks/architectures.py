"""The sweep's models: one of each family, with random weights and example inputs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

Inputs = dict[str, Any]

TIMM = """
    beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny coatnet_nano_rw_224 convit_tiny convmixer_768_32
    convnext_tiny convnextv2_atto crossvit_tiny_240 cspdarknet53 davit_tiny deit_tiny_distilled_patch16_224
    densenet121 dla34 dpn68 eca_nfnet_l0 edgenext_xx_small efficientformerv2_s0 efficientnet_b0
    efficientvit_b0 eva02_tiny_patch14_224 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny ghostnet_100 gmlp_s16_224
    halonet26t hgnetv2_b0 hiera_tiny_224 hrnet_w18_small inception_next_tiny inception_v3 legacy_xception
    levit_128s mambaout_femto maxvit_nano_rw_256 mixer_b16_224 mixnet_s mobilenetv2_100 mobilenetv3_large_100
    mobilenetv4_conv_small mobilevit_xxs mvitv2_tiny nest_tiny pit_ti_224 poolformer_s12 pvt_v2_b0 regnety_008
    repvgg_a0 repvit_m0_9 res2net50_26w_4s resnest14d resnet50 resnetv2_50x1_bit resnext50_32x4d rexnet_100
    seresnext26d_32x4d skresnet18 swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 tf_efficientnetv2_b0
    tiny_vit_5m_224 twins_svt_small vgg11_bn vit_small_patch16_224 volo_d1_224 xcit_nano_12_p16_224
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


def _mel_frames(config: Any, batch: int, length: int) -> Inputs:
    return {"input_values": torch.randn(batch, config.max_length, config.num_mel_bins)}


def _image(config: Any, batch: int, length: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


def _scene(config: Any, batch: int, length: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 2 * length, 2 * length)}


def _video(config: Any, batch: int, length: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, config.num_frames, 3, 224, 224)}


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
    "audio-spectrogram-transformer": (_mel_frames, {}),
    "bart": (_translation, {"encoder_layers": 6, "decoder_layers": 6}),
    "bert": (_text, {}),
    "bloom": (_text, _BASE | {"vocab_size": 32000}),
    "clip": (_captioned_image, {}),
    "convbert": (_text, {}),
    "deberta-v2": (
        _text,
        _DECODER | {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]},
    ),
    "detr": (_scene, {}),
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
    "segformer": (_scene, {}),
    "siglip": (_captioned_image, {}),
    "t5": (_translation, {}),
    "videomae": (_video, {}),
    "wav2vec2": (_waveform, {}),
    "whisper": (_spectrogram, {}),
    "yolos": (_image, {}),
}

# By name: the large batch, and the shape of one example. These segment images and classify videos.
TORCHVISION = {
    "deeplabv3_resnet50": (8, (3, 512, 512)),
    "lraspp_mobilenet_v3_large": (8, (3, 512, 512)),
    "r2plus1d_18": (8, (3, 16, 112, 112)),
    "r3d_18": (8, (3, 16, 112, 112)),
}

_DEPTHS = ("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers")


@dataclasses.dataclass(frozen=True)
class Architecture:
    module: nn.Module
    inputs: Callable[[int], Inputs]  # for a batch
    large_batch: int


def _from_timm(name: str, small: bool) -> Architecture:
    import timm

    module = timm.create_model(name)
    for path, layer in module.named_modules():
        if isinstance(layer, nn.Linear) and path.startswith("head"):
            layer.reset_parameters()  # some start near zero, which would hide every error before them
    config = module.pretrained_cfg
    shape = config["input_size"]
    if small and not config.get("fixed_input_size"):
        shape = config.get("min_input_size") or (3, 96, 96)
    return Architecture(module, lambda batch: {"x": torch.randn(batch, *shape)}, 64)


def _from_transformers(kind: str, small: bool) -> Architecture:
    import transformers

    inputs, changes = TRANSFORMERS[kind]
    configure = functools.partial(transformers.AutoConfig.for_model, kind, use_cache=False, **changes)
    config = configure()
    if small:
        config = configure(**{key: 2 for key in _DEPTHS if hasattr(config, key)})
        for part in config.sub_configs:
            getattr(config, part).num_hidden_layers = 2
    module = transformers.AutoModel.from_config(config)
    return Architecture(module, lambda batch: inputs(config, batch, 32 if small else 256), 16)


def _from_torchvision(name: str, small: bool) -> Architecture:
    import torchvision

    large_batch, (channels, *sides) = TORCHVISION[name]
    segments = len(sides) == 2
    module = torchvision.models.get_model(name, **({"weights_backbone": None} if segments else {}))
    shape = (channels, *(side // 4 if small else side for side in sides))
    key = "input" if name.startswith("lraspp") else "x"
    return Architecture(module, lambda batch: {key: torch.randn(batch, *shape)}, large_batch)


def _flux(name: str, small: bool) -> Architecture:
    """Six of its blocks, on an image of 1024 x 1024 pixels."""
    import diffusers

    heads, side, words = (2, 8, 16) if small else (24, 64, 512)
    module = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4, num_attention_heads=heads)

    def inputs(batch: int) -> Inputs:
        places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(side))] * 2)
        return {
            "hidden_states": torch.randn(batch, side * side, 64),
            "encoder_hidden_states": torch.randn(batch, words, 4096),
            "pooled_projections": torch.randn(batch, 768),
            "timestep": torch.full((batch,), 0.5),
            "img_ids": places,
            "txt_ids": torch.zeros(words, 3),
            "return_dict": False,
        }

    return Architecture(module, inputs, 2)


class UNet3d(nn.Module):
    """As nnU-Net builds one, with instance norm."""

    def __init__(self, channels: int = 1, widths: Sequence[int] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(
                nn.Conv3d(inputs, outputs, 3, stride, 1),
                nn.InstanceNorm3d(outputs, affine=True),
                nn.LeakyReLU(),
                nn.Conv3d(outputs, outputs, 3, 1, 1),
                nn.InstanceNorm3d(outputs, affine=True),
                nn.LeakyReLU(),
            )

        pairs = list(itertools.pairwise(widths))
        self.first, self.last = block(channels, widths[0]), nn.Conv3d(widths[0], 4, 1)
        self.down = nn.ModuleList(block(narrow, wide, 2) for narrow, wide in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in reversed(pairs))
        self.merge = nn.ModuleList(block(2 * narrow, narrow) for narrow, _ in reversed(pairs))

    def forward(self, x: torch.Tensor) -> Any:
        skipped = [self.first(x)]
        for down in self.down:
            skipped.append(down(skipped[-1]))
        x = skipped.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skipped.pop()], 1))
        return self.last(x)


def _unet3d(name: str, small: bool) -> Architecture:
    return Architecture(UNet3d(), lambda batch: {"x": torch.randn(batch, 1, *[16 if small else 96] * 3)}, 4)


_BUILDERS = {
    **{f"timm/{name}": _from_timm for name in TIMM},
    **{f"transformers/{name}": _from_transformers for name in TRANSFORMERS},
    **{f"torchvision/{name}": _from_torchvision for name in TORCHVISION},
    "diffusers/flux": _flux,
    "medical/unet3d": _unet3d,
}
NAMES = list(_BUILDERS)

# Ingot's fusions were worked out on these. A draw from the others shows whether the gains carry over.
_STUDIED = """
    convnext_tiny densenet121 efficientnet_b0 inception_v3 levit_128s maxvit_nano_rw_256 mixer_b16_224
    mobilenetv3_large_100 mobilevit_xxs regnety_008 resnet50 resnext50_32x4d swin_tiny_patch4_window7_224
    vgg11_bn vit_small_patch16_224 bert clip deberta-v2 detr gpt2 llama modernbert qwen3 segformer t5 videomae
    wav2vec2 whisper deeplabv3_resnet50 r3d_18 flux unet3d
""".split()  # noqa: SIM905
STUDIED = [name for name in NAMES if name.partition("/")[2] in _STUDIED]


def build(name: str, small: bool) -> Architecture:
    """A small one has smaller inputs and, if it is from transformers, two layers."""
    return _BUILDERS[name](name.partition("/")[2], small)
