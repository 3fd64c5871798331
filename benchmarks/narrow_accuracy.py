"""What 8 and 4 bits cost pretrained models, on inputs that they were not calibrated on."""

from __future__ import annotations

import argparse
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from report import table

import ingot

sys.path.append(str(Path(__file__).parents[1] / "tests/python/support"))
from accuracy import relative_error
from narrow_models import simulated

Rows = Iterator[tuple[str, str, str]]  # the option, the measure and its value
PRECISIONS = ("fp8", "int8")
_PHOTOGRAPHS = ("rocket", "immunohistochemistry", "astronaut", "chelsea", "coffee", "hubble_deep_field")


def _prose() -> list[str]:
    """The sentences of Python's language reference."""
    found = re.findall(r"[A-Z][a-z][a-zA-Z ,;’()-]{50,220}\.", " ".join(" ".join(topics.values()).split()))  # noqa: RUF001
    return list(dict.fromkeys(found))


def _news() -> list[str]:
    """Made up, and full of names."""
    people = (
        "Ada Lovelace",
        "Nelson Mandela",
        "Marie Curie",
        "Haruki Murakami",
        "Frida Kahlo",
        "Alan Turing",
    )
    places = ("Lisbon", "New Zealand", "Nairobi", "the Rocky Mountains", "South Korea")
    bodies = ("the United Nations", "Siemens", "Oxford University", "the Red Cross")
    forms = (
        "{0} wrote to {2} after a long stay in {1}.",
        "A report by {2} on {1} quotes {0} twice.",
        "In {1}, friends of {0} asked {2} for help with a French translation.",
    )
    return [form.format(*names) for *names, form in itertools.product(people, places, bodies, forms)]


def _text_model(
    name: str, auto: Any, texts: list[str], target: str | None
) -> Iterator[tuple[str, Any, Any, Any]]:
    """Each option, with the model's results and PyTorch's on the last texts, and their mask."""
    tokenizer, module = transformers.AutoTokenizer.from_pretrained(name), auto.from_pretrained(name).eval()
    *calibration, tried = (
        dict(tokenizer(part, padding=True, truncation=True, max_length=64, return_tensors="pt"))
        for part in (texts[:32], texts[32:64], texts[-128:])
    )
    exact = module(**tried)[0]
    for precision, batches in itertools.product(PRECISIONS, (calibration, None)):
        options = {"precision": precision, "calibration": batches, "target": target, "kwargs": tried}
        model = ingot.transformers.compile(module, batch=128, tokens=64, check=False, **options)
        yield (
            f"{precision}, {'calibrated' if batches else 'by row'}",
            model(**tried)[0],
            exact,
            tried["attention_mask"],
        )


def minilm(target: str | None) -> Rows:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    for option, got, exact, mask in _text_model(name, transformers.AutoModel, _prose(), target):
        cosines = F.cosine_similarity(*((x * mask[..., None]).sum(1) for x in (got, exact)))
        yield option, "Mean cosine to fp32", f"{cosines.mean():.4f}"


def ner(target: str | None) -> Rows:
    texts = [text for pair in zip(_news()[::2], _prose(), strict=False) for text in pair]
    auto = transformers.AutoModelForTokenClassification
    for option, got, exact, mask in _text_model("dslim/bert-base-NER", auto, texts, target):
        yield option, "Tags kept", f"{(got.argmax(-1) == exact.argmax(-1))[mask.bool()].float().mean():.2%}"


def smollm2(target: str | None) -> Rows:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(_prose()), return_tensors="pt").input_ids
    parts = ids[:, :4096].split(512, 1)

    def perplexity(model: Any) -> float:
        losses = [F.cross_entropy(model(input_ids=x, use_cache=False)[0][0, :-1], x[0, 1:]) for x in parts]
        return float(torch.stack(losses).mean().exp())

    exact, kwargs = perplexity(module), {"input_ids": parts[0], "use_cache": False}
    for option, kind in (
        *(("precision", x) for x in PRECISIONS),
        *(("weight_precision", x) for x in (*PRECISIONS, "int4")),
    ):
        model = ingot.compile(module, kwargs=kwargs, target=target, check=False, **{option: kind})
        title = f"{kind}, by row" if option == "precision" else f"{kind} weights"
        yield title, "Perplexity", f"{perplexity(model) / exact - 1:+.1%}"


def _image_model(module: Any, wide: tuple[str, ...], target: str | None) -> Rows:
    import skimage.data

    def crops(name: str) -> torch.Tensor:
        image = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 255
        image = F.interpolate(image, (288, 288), mode="bilinear", antialias=True)
        parts = torch.cat([image[..., y : y + 224, x : x + 224] for y in (0, 64) for x in (0, 64)])
        return (parts - 0.45) / 0.25

    calibration = [(crops(name),) for name in _PHOTOGRAPHS[:3]]
    tried = [crops(name) for name in _PHOTOGRAPHS[3:]]
    exact = torch.cat([module(x) for x in tried])
    for precision in PRECISIONS:
        options = {"precision": precision, "calibration": calibration}
        models = (
            ingot.compile(module, (tried[0],), target=target, check=False, **options),
            simulated(module, wide=wide, **options),
        )
        ours, theirs = (relative_error(torch.cat([model(x) for x in tried]), exact) for model in models)
        yield f"{precision}, calibrated", "Error of the logits / simulated", f"{ours:.3f} / {theirs:.3f}"


def resnet50(target: str | None) -> Rows:
    import timm

    return _image_model(
        timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), ("conv1", "fc"), target
    )


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> Any:
        return self.model(images).logits


def vit(target: str | None) -> Rows:
    module = _Logits(
        transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    )
    wide = tuple(name for name, _ in module.named_modules() if name.endswith(("projection", "classifier")))
    return _image_model(module.eval(), wide, target)


MODELS: dict[str, tuple[str, Callable[[str | None], Rows]]] = {
    "minilm": ("MiniLM-L6", minilm),
    "ner": ("bert-base-NER", ner),
    "smollm2": ("SmolLM2-135M", smollm2),
    "resnet50": ("ResNet-50", resnet50),
    "vit": ("ViT-B/16", vit),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("--target", help="by default the best for this machine")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}")
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    rows = []
    for title, measure in (MODELS[name] for name in options.names or MODELS):
        for row in measure(options.target):
            rows.append(dict(zip(("Model", "Types", "Measure", "Value"), (title, *row), strict=True)))
            print(title, *row, sep="  ", file=sys.stderr)
    print(*table(rows), sep="\n")


if __name__ == "__main__":
    main()
