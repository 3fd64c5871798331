"""Models written in AITemplate's API, each with a function that takes its constants from PyTorch's."""

import torch

import ingot.aitemplate

ingot.aitemplate.install()

from aitemplate.compiler import compile_model, ops  # noqa: E402
from aitemplate.frontend import IntVar, Tensor, nn  # noqa: E402
from aitemplate.testing import detect_target  # noqa: E402


def build(outputs, folder, backend, constants=None, **options):
    """Marks a tensor or several as the outputs, and compiles them."""
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    for i, y in enumerate(outputs):
        y._attrs["name"], y._attrs["is_output"] = f"y{i}", True
    return compile_model(outputs, detect_target(**backend), folder, "model", constants=constants, **options)


def run(model, inputs):
    """On outputs of the largest shape, filled with something that no test expects."""
    ports = model.ingot_model.outputs
    device = next(iter(inputs.values() if isinstance(inputs, dict) else inputs)).device
    outputs = [
        torch.full(model.get_output_maximum_shape(i), 77, device=device).to(getattr(torch, port.dtype))
        for i, port in enumerate(ports)
    ]
    return list(model.run_with_tensors(inputs, outputs).values())


class BertLayer(nn.Module):
    def __init__(self, config, batch, length):
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.attention = nn.MultiheadAttention(
            width, batch, length, config.num_attention_heads, qkv_bias=True
        )
        self.first_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.up = nn.Linear(width, inner, specialization="gelu")
        self.down = nn.Linear(inner, width, specialization="add")
        self.second_norm = nn.LayerNorm(width, config.layer_norm_eps)

    def forward(self, x):
        x = self.first_norm(self.attention(x, x))
        return self.second_norm(self.down(self.up(x), x))


class Bert(nn.Module):
    INPUTS = ("input_ids", "token_type_ids", "position_ids")

    def __init__(self, config, batch, length):
        super().__init__()
        sizes = (config.vocab_size, config.max_position_embeddings, config.type_vocab_size)
        self.embeddings = nn.BertEmbeddings(config.hidden_size, *sizes, config.layer_norm_eps, 0.0)
        self.layers = nn.Sequential(
            *(BertLayer(config, batch, length) for _ in range(config.num_hidden_layers))
        )

    def forward(self, *ids):
        return self.layers(self.embeddings(*ids))


class TorchBert(torch.nn.Module):
    """Transformers' embeddings and encoder, with the inputs and output of `Bert`."""

    def __init__(self, embeddings, encoder):
        super().__init__()
        self.embeddings, self.encoder = embeddings, encoder

    def forward(self, input_ids, token_type_ids, position_ids):
        return self.encoder(self.embeddings(input_ids, token_type_ids, position_ids)).last_hidden_state


def compile_bert(source, batch, length, folder, backend):
    """From a `TorchBert`. Its constants are set after compiling."""
    bert = Bert(source.encoder.config, batch, length)
    bert.name_parameter_tensor()
    ids = [Tensor([batch, length], name, dtype="int64", is_input=True) for name in Bert.INPUTS]
    model = build(bert(*ids), folder, backend)

    constants = {
        f"embeddings_{name.replace('.', '_')}": x for name, x in source.embeddings.named_parameters()
    }
    for i, layer in enumerate(source.encoder.layer):
        heads, joined = layer.attention.self, layer.attention.output
        parts = {
            "attention_qkv": [heads.query, heads.key, heads.value],
            "attention_proj": [joined.dense],
            "first_norm": [joined.LayerNorm],
            "up": [layer.intermediate.dense],
            "down": [layer.output.dense],
            "second_norm": [layer.output.LayerNorm],
        }
        for name, modules in parts.items():
            for role in ("weight", "bias"):
                constants[f"layers_{i}_{name}_{role}"] = torch.cat([getattr(each, role) for each in modules])
        constants[f"layers_{i}_attention_cu_length"] = torch.arange(batch + 1, dtype=torch.int32) * length
    if model.ingot_model.device:
        model.set_many_constants_with_tensors(constants)
    return model


def bert_inputs(config, batch, length):
    words, types = (
        torch.randint(size, (batch, length)) for size in (config.vocab_size, config.type_vocab_size)
    )
    return words, types, torch.arange(length).repeat(batch, 1)


def channels_last(x):
    return x.movedim(1, -1).contiguous()


def constants_of(module):
    """By AITemplate's names, with filters as [out, height, width, in]."""
    named = module.named_parameters()
    return {name.replace(".", "_"): channels_last(x) if x.dim() > 2 else x for name, x in named}


class BasicBlock(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1 = nn.Conv2dBiasRelu(before, after, 3, stride, 1)
        self.conv2 = nn.Conv2dBiasAddRelu(after, after, 3, 1, 1)
        self.downsample = nn.Conv2dBias(before, after, 1, stride) if before != after else nn.Identity()

    def forward(self, x):
        return self.conv2(self.conv1(x), self.downsample(x))


class ResNet(nn.Module):
    """With one block in each stage, and batch norm folded into the filters."""

    def __init__(self, widths, classes):
        super().__init__()
        self.stem = nn.Conv2dBiasReluFewChannels(3, widths[0], 7, 2, 3)
        self.pool = nn.MaxPool2d(3, 2, 1)
        pairs = zip([widths[0], *widths], widths, strict=False)
        self.stages = nn.Sequential(*(BasicBlock(a, b, 1 if a == b else 2) for a, b in pairs))
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, x):
        x = self.stages(self.pool(self.stem(x)))
        return self.fc(ops.flatten(1)(ops.avg_pool2d(x.shape()[1].value(), 1, 0)(x)))


def compile_resnet(source, batch, side, folder, backend):
    """From timm's ResNet of basic blocks."""
    blocks = [stage[0] for stage in (source.layer1, source.layer2, source.layer3, source.layer4)]
    pairs = {"stem": (source.conv1, source.bn1)}
    for i, block in enumerate(blocks):
        pairs |= {
            f"stages_{i}_conv1": (block.conv1, block.bn1),
            f"stages_{i}_conv2": (block.conv2, block.bn2),
        }
        pairs |= {f"stages_{i}_downsample": block.downsample} if block.downsample else {}
    folded = torch.nn.ModuleDict(
        {name: torch.nn.utils.fuse_conv_bn_eval(*pair) for name, pair in pairs.items()}
    )
    constants = constants_of(folded) | {"fc_weight": source.fc.weight, "fc_bias": source.fc.bias}
    constants["stem_weight"] = torch.nn.functional.pad(constants["stem_weight"], (0, 1))

    resnet = ResNet([block.conv2.out_channels for block in blocks], source.fc.out_features)
    resnet.name_parameter_tensor()
    return build(resnet(Tensor([batch, side, side, 3], "images", is_input=True)), folder, backend, constants)


class ClipLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, length = config.hidden_size, config.max_position_embeddings
        self.layer_norm1, self.layer_norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.self_attn = nn.CrossAttention(
            width, length, length, config.num_attention_heads, True, causal=True
        )
        up = nn.Linear(width, config.intermediate_size)
        self.mlp = nn.ModuleDict({"fc1": up, "fc2": nn.Linear(config.intermediate_size, width, True, "add")})

    def forward(self, x):
        y = self.layer_norm1(x)
        x = self.self_attn(y, y, y, x)
        y = self.mlp["fc1"](self.layer_norm2(x))
        return self.mlp["fc2"](y * ops.sigmoid(1.702 * y), x)


class ClipText(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.token_embedding = nn.Embedding([config.vocab_size, config.hidden_size], "float16")
        self.position_embedding = nn.Embedding(
            [config.max_position_embeddings, config.hidden_size], "float16"
        )
        self.layers = nn.ModuleList(ClipLayer(config) for _ in range(config.num_hidden_layers))
        self.final_layer_norm = nn.LayerNorm(config.hidden_size)

    def forward(self, ids):
        batch, length = ops.size()(ids)
        x = ops.batch_gather()(self.token_embedding.tensor(), ops.reshape()(ids, [batch * length]))
        x = ops.reshape()(x, [batch, length, -1]) + self.position_embedding.tensor()
        for layer in self.layers:
            x = layer(x)
        return self.final_layer_norm(x)


def compile_clip(source, largest_batch, folder, backend):
    """From Transformers' CLIPTextModel."""
    renamed = {"text_model_": "", "embeddings_": "", "encoder_": "", "out_proj": "proj"}
    renamed |= {f"{letter}_proj": f"proj_{letter}" for letter in "qkv"}
    constants = constants_of(source)
    for old, new in renamed.items():
        constants = {name.replace(old, new): x for name, x in constants.items()}
    clip = ClipText(source.config)
    clip.name_parameter_tensor()
    shape = [IntVar([1, largest_batch], "batch"), source.config.max_position_embeddings]
    return build(clip(Tensor(shape, "ids", dtype="int64", is_input=True)), folder, backend, constants)


class UNetBlock(nn.Module):
    """A residual block with a time embedding, cross-attention to a text, GEGLU, and upsampling."""

    def __init__(self, width, text_width, heads, groups):
        super().__init__()
        self.norm1, self.norm2 = (nn.GroupNorm(groups, width, 1e-3, use_swish=True) for _ in range(2))
        self.conv1, self.conv2, self.last = (nn.Conv2dBias(width, width, 3, 1, 1) for _ in range(3))
        self.time, self.norm3 = nn.Linear(width, width), nn.LayerNorm(width)
        self.q, self.k, self.v = (
            nn.Linear(size, width, bias=False) for size in (width, text_width, text_width)
        )
        self.out, self.down = (nn.Linear(size, width, specialization="add") for size in (width, 2 * width))
        self.gate, self.up = (nn.Linear(width, 2 * width, specialization=step) for step in ("gelu", "mul"))
        self.heads = heads

    def forward(self, x, time, text):
        batch, height, width, channels = x.shape()

        def in_heads(y):
            return ops.permute0213()(ops.reshape()(y, [batch, -1, self.heads, channels / self.heads]))

        y = self.conv1(self.norm1(x)) + ops.reshape()(self.time(ops.silu(time)), [batch, 1, 1, channels])
        x = ops.reshape()(x + self.conv2(self.norm2(y)), [batch, height * width, channels])
        y = ops.mem_eff_attention(causal=False)(
            *map(in_heads, (self.q(self.norm3(x)), self.k(text), self.v(text)))
        )
        x = self.out(ops.flatten(2)(y), x)
        x = ops.reshape()(self.down(self.up(x, self.gate(x)), x), [batch, height, width, channels])
        return self.last(ops.upsampling2d(2, "nearest")(x))


class TorchUNetBlock(torch.nn.Module):
    """It takes and gives channels-last images too."""

    def __init__(self, width, text_width, heads, groups):
        super().__init__()
        layers = torch.nn
        self.norm1, self.norm2 = (layers.GroupNorm(groups, width, 1e-3) for _ in range(2))
        self.conv1, self.conv2, self.last = (layers.Conv2d(width, width, 3, 1, 1) for _ in range(3))
        self.time, self.norm3 = layers.Linear(width, width), layers.LayerNorm(width)
        self.q, self.k, self.v = (
            layers.Linear(size, width, False) for size in (width, text_width, text_width)
        )
        self.out, self.down = (layers.Linear(size, width) for size in (width, 2 * width))
        self.gate, self.up = (layers.Linear(width, 2 * width) for _ in range(2))
        self.heads = heads

    def forward(self, image, time, text):
        F = torch.nn.functional
        x = image.movedim(-1, 1)
        y = self.conv1(F.silu(self.norm1(x))) + self.time(F.silu(time))[:, :, None, None]
        x = (x + self.conv2(F.silu(self.norm2(y)))).flatten(2).mT
        operands = (self.q(self.norm3(x)), self.k(text), self.v(text))
        y = F.scaled_dot_product_attention(
            *(y.unflatten(2, (self.heads, -1)).transpose(1, 2) for y in operands)
        )
        x = x + self.out(y.transpose(1, 2).flatten(2))
        x = (x + self.down(self.up(x) * F.gelu(self.gate(x)))).view(image.shape).movedim(-1, 1)
        return self.last(F.interpolate(x, scale_factor=2.0)).movedim(1, -1)
