"""Models that went through PyTorch's two exporters, against PyTorch."""

import collections

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn

import ingot
from accuracy import assert_accurate, randomize
from backends import HOPPER

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters' own

EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "vocab_size": 99}


class Encoder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


class Decoder(nn.Module):
    """What U-Nets and segmentation heads are made of."""

    def __init__(self):
        super().__init__()
        self.down, self.norm = nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.GroupNorm(2, 8)
        self.up = nn.ConvTranspose2d(8, 4, 3, stride=2, padding=1, output_padding=1)

    def forward(self, x):
        y = self.up(F.silu(self.norm(self.down(F.pad(x, (1, 2, 0, 1), mode="reflect")))))
        y = F.interpolate(F.interpolate(y, scale_factor=2), size=x.shape[2:], mode="bilinear")
        y = F.interpolate(y, scale_factor=0.5, mode="bicubic", recompute_scale_factor=True)
        gate, value = F.avg_pool2d(y, 3, 1, 1, count_include_pad=False).chunk(2, 1)
        return (gate.sigmoid() * value).flip(3)[:, :, 1:]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(99, 8)
        self.lstm = nn.LSTM(8, 6, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(12, 5, batch_first=True)

    def forward(self, ids, mask):
        states = self.gru(self.lstm(self.table(ids))[0])[0]
        return torch.einsum("bsd,bs->bd", states, mask.float()).topk(2).values


def text(*shapes):
    calls = []
    for batch, length in shapes:
        lengths = torch.randint(1, length + 1, (batch, 1))
        calls.append((torch.randint(99, (batch, length)), (torch.arange(length) < lengths).long()))
    return calls, {0: "batch", 1: "seq"}


def images(*shapes):
    return [(torch.randn(batch, 3, *sides),) for batch, *sides in shapes], {
        0: "batch",
        2: "height",
        3: "width",
    }


def bert(layers, **options):
    config = hf.BertConfig(num_hidden_layers=layers, **SMALL, **options)
    return Encoder(hf.BertModel(config, add_pooling_layer=False))


MODELS = {
    "bert": lambda: (bert(1), text((2, 9), (1, 1), (5, 70))),
    "decoder": lambda: (Decoder(), images((2, 12, 10), (1, 7, 9), (3, 20, 31))),
    "tagger": lambda: (Tagger(), text((2, 5), (1, 5), (4, 5))),
    "bert_eager": lambda: (bert(2, attn_implementation="eager"), text((2, 9), (1, 1), (5, 70))),
    "llama": lambda: (
        Encoder(
            hf.LlamaModel(
                hf.LlamaConfig(num_hidden_layers=1, num_key_value_heads=1, use_cache=False, **SMALL)
            )
        ),
        text((2, 9), (1, 2), (3, 40)),
    ),
    "t5": lambda: (
        Encoder(
            hf.T5EncoderModel(
                hf.T5Config(vocab_size=99, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
            )
        ),
        text((2, 9), (1, 1), (3, 40)),
    ),
    "resnet": lambda: (
        torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=10),
        images((2, 40, 48), (1, 33, 33), (3, 70, 57)),
    ),
    "convnext": lambda: (timm.create_model("test_convnext"), images((2, 64, 64), (1, 64, 64))),
    "mobilenet": lambda: (timm.create_model("mobilenetv3_small_050"), images((2, 64, 64), (1, 64, 64))),
    "vit": lambda: (timm.create_model("test_vit", img_size=32, depth=1), images((2, 32, 32), (1, 32, 32))),
}
QUICK = ["bert", "decoder", "tagger"]


def export(module, calls, names, dynamo, path):
    """Axes on which the calls differ are dynamic. Returns their ranges."""
    sizes = {axis: [call[0].shape[axis] for call in calls] for axis in names}
    axes = {axis: name for axis, name in names.items() if len(set(sizes[axis])) > 1}
    inputs = [f"input_{i}" for i in range(len(calls[0]))]
    if dynamo:
        options = {"dynamic_shapes": (axes,) * len(inputs), "verbose": False}
    else:
        options = {"dynamic_axes": dict.fromkeys(inputs, axes), "opset_version": 17}
    torch.onnx.export(module, calls[0], path, input_names=inputs, dynamo=dynamo, **options)
    return {name: (min(sizes[axis]), max(sizes[axis])) for axis, name in axes.items()}


def assert_same(model, module, calls):
    for call in calls:
        with torch.no_grad():
            expected = module(*call)
        assert_accurate(model(*call), expected, expected)


def launches(model):
    """By family, such as "matmul"."""
    return collections.Counter(kernel.summary.split(",")[0].split(" + ")[0] for kernel in model.kernels)


def assert_launches_as_from_pytorch(module, calls, names, dims, path):
    axes = {
        axis: torch.export.Dim(name, min=dims[name][0], max=dims[name][1])
        for axis, name in names.items()
        if name in dims
    }
    options = {"target": "sm_90", "precision": "fp16"}
    direct = ingot.compile(module, calls[0], dynamic_shapes=(axes,) * len(calls[0]), **options)
    assert launches(ingot.compile(path, dims=dims, **options)) == launches(direct)


@EXPORTERS
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in MODELS]
)
def test_model(name, dynamo, tmp_path):
    module, (calls, names) = MODELS[name]()
    path = tmp_path / "model.onnx"
    dims = export(randomize(module), calls, names, dynamo, path)
    assert_same(ingot.compile(path, dims=dims, target="cpu"), module, calls)
    if name == "bert":
        assert_launches_as_from_pytorch(module, calls, names, dims, path)


@pytest.mark.parametrize("backend", HOPPER)
@pytest.mark.parametrize("name", ["bert", "decoder"])
def test_kernels(name, backend, tmp_path):
    module, (calls, names) = MODELS[name]()
    dims = export(randomize(module), calls, names, False, tmp_path / "model.onnx")
    assert_same(ingot.compile(tmp_path / "model.onnx", dims=dims, **backend), module, calls)


@pytest.mark.full
@EXPORTERS
@pytest.mark.parametrize("name", ["bert_base", "resnet50"])
def test_full_size_models_launch_as_from_pytorch(name, dynamo, tmp_path):
    if name == "resnet50":
        module, (calls, names) = (
            torchvision.models.resnet50(),
            images((2, 224, 224), (1, 224, 224), (8, 224, 224)),
        )
    else:
        module = Encoder(hf.BertModel(hf.BertConfig(), add_pooling_layer=False))
        calls, names = text((2, 9), (1, 1), (8, 384))
    dims = export(randomize(module), calls, names, dynamo, tmp_path / "model.onnx")
    assert_launches_as_from_pytorch(module, calls, names, dims, tmp_path / "model.onnx")
