"""Real architectures with seeded random weights. A workload makes its tensors on PyTorch's default device."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from ranking import Ranking, ranking_inputs
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

sys.path.append(str(Path(__file__).parents[1] / "tests/python/support"))

Inputs = tuple[torch.Tensor, ...]


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    module: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]
    set: str  # speedups are summed up for each
    ranges: Any = None  # the dynamic shapes of a further model, for --dynamic
    # Ingot compiles these for a range of shapes, and the peer for the timed one alone.
    dynamic_shapes: Any = None
    remove_padding: bool = False  # the second input is then the mask, and only real tokens are compared


def resnet(depth: int) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(f"resnet{depth}")


def resnet50() -> nn.Module:
    return resnet(50)


def vit(size: str = "base") -> nn.Module:
    import timm

    return timm.create_model(f"vit_{size}_patch16_224")


def clip_text() -> nn.Module:
    from transformers import CLIPTextConfig, CLIPTextModel

    return CLIPTextModel(CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12))


def bert(**sizes: int) -> nn.Module:
    from transformers import BertConfig, BertModel

    return BertModel(BertConfig(**sizes))


def bert_encoder(**sizes: int) -> nn.Module:
    """Without the wrapper, whose all-true mask would take the peer off its fastest attention."""
    whole = bert(**sizes)
    return nn.Sequential(whole.embeddings, whole.encoder)


def minilm() -> nn.Module:
    return bert_encoder(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)


def bert_large() -> nn.Module:
    return bert_encoder(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16
    )


def distilbert() -> nn.Module:
    """Without the wrapper and its mask, as for BERT."""
    from transformers import DistilBertConfig, DistilBertModel

    whole = DistilBertModel(DistilBertConfig())
    return nn.Sequential(whole.embeddings, whole.transformer)


class UNet(nn.Module):
    """With flat inputs. The last two are SDXL's."""

    def __init__(self, version: str) -> None:
        from pipelines import full_unet

        super().__init__()
        self.unet = full_unet(version)

    def forward(
        self, sample: Any, timestep: Any, text: Any, text_embeds: Any = None, time_ids: Any = None
    ) -> Any:
        added = {"text_embeds": text_embeds, "time_ids": time_ids}
        return self.unet(sample, timestep, text, added_cond_kwargs=added, return_dict=False)[0]


def unet(title: str, version: str, side: int, set: str, **options: Any) -> Workload:
    def inputs() -> Inputs:
        from pipelines import unet_inputs

        return tuple(tree_leaves(unet_inputs(version, 2, side)))

    return Workload(title, lambda: UNet(version), inputs, set, **options)


def vae_decoder() -> nn.Module:
    from pipelines import full_vae

    vae = full_vae()
    return nn.Sequential(vae.post_quant_conv, vae.decoder)


def images(batch: int) -> Callable[[], Inputs]:
    return lambda: (torch.randn(batch, 3, 224, 224).to(memory_format=torch.channels_last),)


def tokens(batch: int, length: int) -> Callable[[], Inputs]:
    return lambda: (torch.randint(0, 30000, (batch, length)),)


def padded_tokens(batch: int, length: int, shortest: int) -> Callable[[], Inputs]:
    """With a mask, for lengths spread evenly from the shortest to the whole."""

    def make() -> Inputs:
        lengths = shortest + torch.randperm(batch)[:, None] * (length - shortest) // (batch - 1)
        return *tokens(batch, length)(), (torch.arange(length) < lengths).long()

    return make


_TEXT_AXES = {0: Dim("batch", min=1, max=64), 1: Dim("seq", min=2, max=384)}

_LATENT_AXES = {2: Dim("height", min=32, max=128), 3: Dim("width", min=32, max=128)}

_IMAGES = ({0: Dim("batch", min=1, max=128)},)
_TEXT = (_TEXT_AXES,)
_PROMPTS = ({0: _TEXT_AXES[0], 1: Dim("seq", min=2, max=77)},)

# The set "other" shows whether gains carry over, so tune nothing for it.
WORKLOADS = {
    "resnet50:1": Workload("ResNet-50, batch 1", resnet50, images(1), "latency", _IMAGES),
    "bert:1": Workload("BERT-base, 1 x 128", bert_encoder, tokens(1, 128), "latency", _TEXT),
    "vit:1": Workload("ViT-B/16, batch 1", vit, images(1), "latency", _IMAGES),
    "clip:1": Workload("CLIP text, 1 x 77", clip_text, tokens(1, 77), "latency", _PROMPTS),
    "clip:8": Workload("CLIP text, 8 x 77", clip_text, tokens(8, 77), "latency", _PROMPTS),
    "resnet50:128": Workload("ResNet-50, batch 128", resnet50, images(128), "throughput", _IMAGES),
    "bert:64": Workload("BERT-base, 64 x 384", bert_encoder, tokens(64, 384), "throughput", _TEXT),
    "vit:64": Workload("ViT-B/16, batch 64", vit, images(64), "throughput", _IMAGES),
    "minilm:64": Workload("MiniLM-L6, 64 x 128", minilm, tokens(64, 128), "throughput", _TEXT),
    "unet:2": unet("SD 1.5 UNet, 2 x 64 x 64", "1.5", 64, "throughput", ranges=(_LATENT_AXES, None, None)),
    "vae:1": Workload(
        "SD VAE decoder, 512 x 512",
        vae_decoder,
        lambda: (torch.randn(1, 4, 64, 64).to(memory_format=torch.channels_last),),
        "throughput",
    ),
    "bert-large:8": Workload("BERT-large, 8 x 256", bert_large, tokens(8, 256), "other", _TEXT),
    "distilbert:3": Workload("DistilBERT, 3 x 57", distilbert, tokens(3, 57), "other", _TEXT),
    "resnet18:16": Workload("ResNet-18, batch 16", lambda: resnet(18), images(16), "other", _IMAGES),
    "vit-small:5": Workload("ViT-S/16, batch 5", lambda: vit("small"), images(5), "other", _IMAGES),
    "ranking:256": Workload("Ranking, batch 256", Ranking, lambda: ranking_inputs(256), "ranking"),
    "ranking:2048": Workload("Ranking, batch 2048", Ranking, lambda: ranking_inputs(2048), "ranking"),
    "unet-dynamic:2": unet(
        "SD 1.5 UNet, 2 x 64 x 64, dynamic", "1.5", 64, "variants", dynamic_shapes=(_LATENT_AXES, None, None)
    ),
    "sdxl:2": unet("SDXL UNet, 2 x 128 x 128", "xl", 128, "variants"),
    "bert-padded:64": Workload(
        "BERT-base, 64 x 384, padded, dynamic",
        bert,
        padded_tokens(64, 384, 6),
        "variants",
        dynamic_shapes=(_TEXT_AXES, _TEXT_AXES),
    ),
    "bert-packed:64": Workload(
        "BERT-base, 64 x 16 to 512, padding removed",
        bert,
        padded_tokens(64, 512, 16),
        "variants",
        remove_padding=True,
    ),
}
