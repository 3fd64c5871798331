"""Tiny models that generate, with seeded random weights."""

import torch
import transformers

VOCABULARY = 120
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_COMMON = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
_LLAMA = {**_COMMON, "intermediate_size": 128, "num_key_value_heads": 2}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_BART = {
    "d_model": 64,
    **{f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in
       {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()},
    "decoder_start_token_id": 1,
}  # fmt: skip
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}

DECODERS = {
    "llama": _LLAMA,
    "gpt2": _COMMON,
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 32},
    "mistral": {**_LLAMA, "sliding_window": 6},
    "gemma": {**_LLAMA, "head_dim": 16, "num_key_value_heads": 1},
    "gemma2": {**_LLAMA, **_WINDOWS, "head_dim": 16},
    "gemma3_text": {**_LLAMA, **_WINDOWS, "head_dim": 16},
    "phi": _LLAMA,
    "phi3": _LLAMA,
    "gpt_neox": {**_COMMON, "intermediate_size": 128},
    "gptj": {**_COMMON, "rotary_dim": 8},
    "gpt_bigcode": _COMMON,
    "opt": {**_COMMON, "ffn_dim": 128, "word_embed_proj_dim": 64},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "falcon": _COMMON,
    "olmo2": _LLAMA,
    "stablelm": _LLAMA,
    "starcoder2": _LLAMA,
    "granite": _LLAMA,
    "cohere": _LLAMA,
}
PAIRS = {
    "t5": _T5,
    "mt5": _T5,
    "bart": {**_BART, "max_position_embeddings": 256},
    "mbart": {**_BART, "max_position_embeddings": 256},
    "marian": {**_BART, "max_position_embeddings": 256},
    "pegasus": {**_BART, "max_position_embeddings": 256},
    "whisper": {**_BART, "num_mel_bins": 16, "max_source_positions": 24, "max_target_positions": 64,
                "begin_suppress_tokens": [2, 5]},
}  # fmt: skip


def tiny(family, dtype=torch.float32, seed=0, **changes):
    """Its weights are large enough for the next token to depend on all those before it."""
    sizes = {**_TOKENS, **(DECODERS.get(family) or PAIRS[family]), **changes}
    config = transformers.AutoConfig.for_model(family, **sizes)
    auto = transformers.AutoModelForCausalLM if family in DECODERS else transformers.AutoModelForSeq2SeqLM
    torch.manual_seed(seed)
    module = (transformers.AutoModelForSpeechSeq2Seq if family == "whisper" else auto).from_config(config)
    with torch.no_grad():
        for weight in module.parameters():
            if weight.dim() == 1:
                weight += torch.randn_like(weight) * 0.1
            elif "t5" not in family:
                weight.normal_(std=1.5 * config.hidden_size**-0.5)
    return module.to(dtype).eval()


def prompts(module, batch=3, length=9):
    """The arguments of `generate`. All rows but the first are padded, on the side that the model needs."""
    generator = torch.Generator().manual_seed(1)
    if module.main_input_name == "input_features":
        shape = batch, module.config.num_mel_bins, 2 * module.config.max_source_positions
        return {"input_features": torch.randn(shape, generator=generator).to(module.dtype)}
    mask = (torch.arange(length) >= 3 * torch.arange(batch)[:, None] % length).long()
    mask = mask.flip(1) if module.config.is_encoder_decoder else mask
    ids = torch.randint(3, module.config.vocab_size, (batch, length), generator=generator)
    return {"input_ids": ids * mask, "attention_mask": mask}


class Recorder:
    """A streamer."""

    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")
