"""Models written in AITemplate's API, each with a function that takes its constants from PyTorch's."""

import torch

import ingot.aitemplate

ingot.aitemplate.install()

from aitemplate.compiler import compile_model  # noqa: E402
from aitemplate.frontend import Tensor, nn  # noqa: E402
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
