"""Tiny random models of transformers, with tokenizers that need no download."""

import tokenizers
import torch
import transformers as hf

from accuracy import randomize

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "sky", "is", "blue", "why", "grass", "green"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def bert(kind=hf.BertModel, **changes):
    settings = SMALL | {"vocab_size": 99, "max_position_embeddings": 40, "initializer_range": 0.2}
    return randomize(kind(hf.BertConfig(**settings | changes)))


def llama(kind=hf.LlamaForCausalLM, **changes):
    settings = SMALL | {"vocab_size": 258, "max_position_embeddings": 64, "initializer_range": 0.2}
    return randomize(kind(hf.LlamaConfig(**settings | {"bos_token_id": 0, "eos_token_id": 1} | changes)))


def word_tokenizer():
    return hf.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}, model_max_length=40)


def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    """A token for each byte, after two special ones."""
    levels = tokenizers.pre_tokenizers.ByteLevel
    pieces = ["<|start|>", "<|end|>", *sorted(levels.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = levels(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|start|>", eos_token="<|end|>", chat_template=chat_template
    )


def text(batch, tokens, **others):
    """The last row is padded."""
    ids = torch.randint(3, 99, (batch, tokens))
    mask = torch.ones_like(ids)
    mask[-1, (tokens + 1) // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask, **others}
