"""Compiles an ONNX sentence embedding model from Hugging Face, and ranks sentences against a query.

python examples/rank_sentences.py ["a query" ["a sentence" ...]]
"""

import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnx.reference import ReferenceEvaluator
from tokenizers import Tokenizer

import ingot

NAME = "Xenova/all-MiniLM-L6-v2"
FILE = Path("minilm.ingot")
MAX_BATCH, MAX_LENGTH = 64, 256

QUERY = "How do I make my neural network run faster?"
SENTENCES = [
    "The cat slept on the windowsill all afternoon.",
    "Fusing GPU kernels cuts the time that a deep learning model needs for inference.",
    "Knead the dough, then let it rise for an hour.",
    "Half precision speeds up matrix multiplication.",
    "She trained for months to run a faster marathon.",
]


def pooled(tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The mean over each sentence's real tokens, as a unit vector."""
    sums = (tokens * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    query, sentences = sys.argv[1] if len(sys.argv) > 1 else QUERY, sys.argv[2:] or SENTENCES
    source = hf_hub_download(NAME, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_LENGTH)

    def tokenize(texts: list[str]) -> dict[str, np.ndarray]:
        batch = tokenizer.encode_batch(texts)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {name: np.array([getattr(text, field) for text in batch]) for name, field in fields.items()}

    def compile_for(target: str | None, precision: str | None) -> ingot.Model:
        dims = {"batch_size": (1, MAX_BATCH), "sequence_length": (2, MAX_LENGTH)}
        start = time.perf_counter()
        model = ingot.compile(source, dims=dims, target=target, precision=precision)
        launches = f", {len(model.kernels)} kernel launches" if model.kernels else ""
        print(f"Compiled for {model.target} in {time.perf_counter() - start:.1f} s{launches}")
        return model

    print(f"{NAME}, for 1 to {MAX_BATCH} sentences of up to {MAX_LENGTH} tokens")
    model = compile_for("sm_90", "fp16")
    model.save(FILE)
    print(f"Wrote {FILE} ({FILE.stat().st_size / 1e6:.0f} MB)")
    if model.device is None:
        model = compile_for(None, None)
        print(
            f"This machine has no sm_90 GPU, so the model runs on {model.device.replace('cpu', 'the CPU')}."
        )

    # One compiled model takes both shapes.
    inputs, asked = tokenize(sentences), tokenize([query])
    embeddings = pooled(model(**inputs), inputs["attention_mask"])
    scores = embeddings @ pooled(model(**asked), asked["attention_mask"])[0]
    print(f"\nQuery: {query}")
    for score, sentence in sorted(zip(scores.tolist(), sentences, strict=True), reverse=True):
        print(f"  {score:6.3f}  {sentence}")
    (expected,) = ReferenceEvaluator(source).run(None, inputs)
    difference = np.abs(embeddings - pooled(expected, inputs["attention_mask"])).max()
    print(f"\nRan on {model.device}; the largest difference from ONNX's reference is {difference:.1e}.")


if __name__ == "__main__":
    main()
