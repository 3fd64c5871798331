"""Quantised checkpoints compile from their folders. compressed-tensors makes its own."""

import copy
import json

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import ingot
from accuracy import randomize, relative_error
from backends import LONG_ON_HOPPER
from harness import work_of

CPU = {"target": "cpu"}
IDS = torch.randint(3, 96, (2, 40), generator=torch.Generator().manual_seed(0))


def llama(dtype=torch.float16):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1, "vocab_size": 96}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True
    )
    return randomize(transformers.LlamaForCausalLM(config)).to(dtype)


def layers_of(module):
    return {name: x for name, x in module.model.named_modules(prefix="model") if isinstance(x, nn.Linear)}


def save(module, folder, quantization, replace):
    """`replace(layer)` gives its tensors in the checkpoint, and the weight that they stand for."""
    module.save_pretrained(folder)
    tensors, twin = safetensors.torch.load_file(folder / "model.safetensors"), copy.deepcopy(module).float()
    for name, layer in layers_of(twin).items():
        del tensors[f"{name}.weight"]
        own, layer.weight.data = replace(layer.weight.data.to(module.dtype))
        tensors |= {f"{name}.{key}": x.contiguous() for key, x in own.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return twin.float()


def compressed(preset, folder, dtype=torch.float16):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme(preset, ["Linear"])
    args, is_float = scheme.weights, scheme.weights.type == "float"
    form = (
        "float-quantized" if is_float else "int-quantized" if scheme.input_activations else "pack-quantized"
    )
    compressor = BaseCompressor.get_value_from_registry(form)

    def replace(weight):
        rows, columns = args.block_structure or (
            len(weight) if args.strategy == "tensor" else 1,
            args.group_size or weight.shape[1],
        )
        blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        given = {"weight": weight, "weight_scale": scale.reshape(1) if args.strategy == "tensor" else scale}
        own = compressor.compress(
            given | {"weight_zero_point": zero.reshape(given["weight_scale"].shape)}, scheme
        )
        return own, compressor.decompress(own, scheme)["weight"].float()

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=form, quantization_status="compressed", ignore=["lm_head"]
    )
    return save(llama(dtype), folder, json.loads(config.model_dump_json()), replace)


def words(levels, bits, order=None):
    """Along the last axis."""
    fields = levels.long().unflatten(-1, (-1, 32 // bits))
    return ((fields[..., order] if order else fields) << torch.arange(0, 32, bits)).sum(-1).int()


def grouped(weight, bits, symmetric, group_of):
    """Levels [in, out], zero points and scales [groups, out], and the weight that they give."""
    scales = (
        (torch.rand(group_of.max() + 1, len(weight)) + 0.5).mul(weight.float().std() * 6 / 2**bits).half()
    )
    zeros = 2 ** (bits - 1) + (0 if symmetric else 1) * torch.randint(-2, 3, scales.shape)
    levels = ((weight.T / scales[group_of]).round() + zeros[group_of]).clamp(0, 2**bits - 1)
    return levels, zeros, scales, ((levels - zeros[group_of]) * scales[group_of].float()).T


def gptq(folder, bits=4, sym=True, desc_act=False, checkpoint_format="gptq"):
    def replace(weight):
        group_of = (torch.randperm if desc_act else torch.arange)(weight.shape[1]) // 64
        levels, zeros, scales, result = grouped(weight, bits, sym, group_of)
        zeros = words(zeros - int(checkpoint_format == "gptq"), bits)
        return {
            "qweight": words(levels.T, bits).T,
            "qzeros": zeros,
            "scales": scales,
            "g_idx": group_of.int(),
        }, result

    settings = {"bits": bits, "sym": sym, "desc_act": desc_act, "checkpoint_format": checkpoint_format}
    return save(llama(), folder, {"quant_method": "gptq", "group_size": 64, **settings}, replace)


def awq(folder):
    def replace(weight):
        levels, zeros, scales, result = grouped(weight, 4, False, torch.arange(weight.shape[1]) // 128)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {
            "qweight": words(levels, 4, order),
            "qzeros": words(zeros, 4, order),
            "scales": scales,
        }, result

    return save(
        llama(), folder, {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}, replace
    )


def block_fp8(folder):
    def replace(weight):
        scales = (torch.rand(len(weight) // 128, weight.shape[1] // 128) + 1) * weight.abs().max() / 448
        spread = torch.kron(scales, torch.ones(128, 128))
        levels = (weight / spread).to(torch.float8_e4m3fn)
        return {"weight": levels, "weight_scale_inv": scales}, levels.float() * spread

    return save(
        llama(torch.bfloat16), folder, {"quant_method": "fp8", "weight_block_size": [128, 128]}, replace
    )


FORMATS = {
    **{
        name: lambda x, name=name: compressed(name, x)
        for name in ("W4A16", "W4A16_ASYM", "W8A16", "FP8_BLOCK")
    },
    "gptq": gptq,
    "gptq-reordered": lambda x: gptq(x, sym=False, desc_act=True),
    "gptq-v2-8": lambda x: gptq(x, 8, False, checkpoint_format="gptq_v2"),
    "awq": awq,
    "block-fp8": block_fp8,
}


def forward_of(folder, **options):
    kwargs = {"input_ids": IDS, "use_cache": False}
    return ingot.transformers.compile(folder, batch=(2, 2), tokens=(40, 40), kwargs=kwargs, **options)


@pytest.mark.parametrize("name", FORMATS)
def test_narrow_weights_give_the_checkpoints_own_values(name, tmp_path):
    twin = FORMATS[name](tmp_path)
    model = forward_of(tmp_path, **CPU)
    got = model(input_ids=IDS).logits
    assert relative_error(got, twin(IDS).logits) < (0.015 if got.dtype == torch.bfloat16 else 0.002)
    assert ("is_deferred=true" in model.graph_text) == (name != "gptq-v2-8")


@pytest.mark.parametrize(
    ("preset", "stored"), [("FP8", "float8"), ("FP8_DYNAMIC", "float8"), ("W8A8", "fixed8")]
)
def test_activations_are_narrow_where_the_checkpoint_has_them_so(preset, stored, tmp_path):
    twin = compressed(preset, tmp_path)
    model = forward_of(tmp_path, **CPU)
    assert relative_error(model(input_ids=IDS).logits, twin(IDS).logits) < (
        0.06 if stored == "float8" else 0.03
    )
    rounded = [line for line in model.graph_text.splitlines() if f": {stored}" in line and "[80, " in line]
    assert len(rounded) == 2, "after the norms; the other layers are too small to gain"


@pytest.mark.parametrize("backend", LONG_ON_HOPPER)
def test_a_checkpoint_generates_from_its_4_bits(backend, tmp_path):
    twin = awq(tmp_path)
    ingot.transformers.compile(tmp_path, batch=1, tokens=16, **backend).save(tmp_path / "model.ingot")
    model, prompt = ingot.load(tmp_path / "model.ingot", backend["device"]), IDS[:1, :3]
    model.entry("prefill")(prompt[:, :2], torch.ones(1, 2, dtype=torch.long))
    assert relative_error(model.entry("decode")(prompt[:, 2:]), twin(prompt).logits[:, -1]) < 0.003
    assert work_of(model.entry("decode")).count("streamed") == 5
    assert model.memory.weights < 0.7 * sum(x.numel() for x in twin.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with bitsandbytes"),
        ({"version": "gemv"}, r"awq \(4 bits, gemv layout\)"),
        ({"quant_method": "gptq", "version": None}, r"unpacks to \[\d+, \d+\], but"),
    ],
)
def test_what_cannot_be_read_is_named(change, message, tmp_path):
    awq(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ingot.Error, match=message):
        forward_of(tmp_path, **CPU)
