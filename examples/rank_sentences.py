"""Compiles a sentence embedding model from Hugging Face, and ranks sentences against a query.

python examples/rank_sentences.py ["a query" ["a sentence" ...]]
"""

import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import ingot

NAME = "sentence-transformers/all-MiniLM-L6-v2"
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


class Embedder(torch.nn.Module):
    """The encoder, then the mean over each sentence's real tokens, as a unit vector."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1)
        return F.normalize((tokens * mask).sum(1) / mask.sum(1))


def main() -> None:
    query, sentences = sys.argv[1] if len(sys.argv) > 1 else QUERY, sys.argv[2:] or SENTENCES
    tokenizer, embedder = AutoTokenizer.from_pretrained(NAME), Embedder().eval()

    def tokenize(texts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=MAX_LENGTH, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    def compile_for(target: str | None, precision: str | None) -> ingot.Model:
        axes = {0: Dim("batch", min=1, max=MAX_BATCH), 1: Dim("seq", min=2, max=MAX_LENGTH)}
        start = time.perf_counter()
        model = ingot.compile(
            embedder, tokenize(SENTENCES), dynamic_shapes=(axes, axes), target=target, precision=precision
        )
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
    inputs = tokenize(sentences)
    embeddings = model(*inputs)
    scores = embeddings @ model(*tokenize([query]))[0]
    print(f"\nQuery: {query}")
    for score, sentence in sorted(zip(scores.tolist(), sentences, strict=True), reverse=True):
        print(f"  {score:6.3f}  {sentence}")
    with torch.no_grad():
        difference = (embeddings - embedder(*inputs)).abs().max()
    print(f"\nRan on {model.device}; the largest difference from PyTorch is {difference:.1e}.")


if __name__ == "__main__":
    main()
