"""`precision="fp16"` on checkpoints whose activations are known to be large. They come from Hugging Face."""

import io
import shutil
import subprocess
import wave

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.export import Dim

import ingot
from accuracy import assert_converted_accurate, relative_error

pytestmark = pytest.mark.full

SENTENCES = [
    "The train to Lyon leaves at seven.",
    "translate English to German: How old are you?",
    "summarize: The committee met on Tuesday and, after a long debate, put off the vote until spring.",
    "Why is the sky blue?",
    "Please call me back before noon tomorrow.",
    "Water boils at 100 degrees Celsius at sea level.",
    "She sells sea shells by the sea shore.",
    "Is the following review positive? I could not put the book down.",
    "Yes.",
    "The quick brown fox jumps over the lazy dog.",
    "Add two cups of flour, one egg and a pinch of salt, and stir until smooth.",
    "In 1969, two people walked on the Moon while a third waited in orbit.",
    "What is 17 times 23?",
    "My laptop will not start since I updated it last night, and the fan is very loud.",
    "Turn left at the second light, and then keep straight on for three miles.",
    "Shares fell by 4.5% after the company cut its forecast for the year.",
    "Write a short poem about rain.",
    "The patient has had a dry cough and a mild fever for three days.",
    "No, thank you; I have already eaten!",
    "Although the evidence was thin, the jury needed less than an hour to reach its verdict.",
]
TOKENS = {1: Dim("tokens", min=2, max=64)}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *args):
        return self.model(**dict(zip(self.names, args, strict=True)), use_cache=False)[0]


def assert_meets_the_rule(module, calls, shapes, greatest):
    module.eval().requires_grad_(False)
    model = ingot.compile(module, calls[0], dynamic_shapes={"args": shapes}, precision="fp16")
    errors = []
    for call in calls:
        result = model(*call)
        assert_converted_accurate(result, module, call, "fp16")
        errors.append(relative_error(result, module(*call)))
    print(f"errors on {len(errors)} inputs: {min(errors):.1e} to {max(errors):.1e}")
    assert max(errors) < greatest


def token_ids(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    return [tokenizer(sentence, return_tensors="pt").input_ids for sentence in SENTENCES]


@pytest.mark.parametrize("name", ["google/flan-t5-small", "google/flan-t5-base", "google-t5/t5-small"])
@pytest.mark.parametrize("part", ["encoder", "whole"])
def test_t5(name, part):
    model, ids = hf.T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32), token_ids(name)
    if part == "encoder":
        module, calls = FirstOutput(model.encoder, "input_ids"), [(x,) for x in ids]
    else:
        module = FirstOutput(model, "input_ids", "decoder_input_ids")
        calls = [(x, F.pad(x[:, :-1], (1, 0))) for x in ids]
    assert_meets_the_rule(module, calls, (TOKENS,) * len(calls[0]), 5e-3)


def test_gpt2():
    name = "openai-community/gpt2"
    module = FirstOutput(hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), "input_ids")
    assert_meets_the_rule(module, [(x,) for x in token_ids(name)], (TOKENS,), 5e-3)


def spoken(sentence):
    """At Whisper's 16 kHz."""
    sound = subprocess.run(["espeak-ng", "--stdout", sentence], capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(sound)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        places = np.arange(0, len(samples), file.getframerate() / 16000)
    return np.interp(places, np.arange(len(samples)), samples)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to speak the sentences")
def test_whisper():
    name = "openai/whisper-tiny"
    listen = hf.AutoFeatureExtractor.from_pretrained(name)
    sounds = [
        listen(spoken(each), sampling_rate=16000, return_tensors="pt").input_features for each in SENTENCES
    ]
    model = hf.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    module = FirstOutput(model, "input_features", "decoder_input_ids")
    assert_meets_the_rule(module, list(zip(sounds, token_ids(name), strict=True)), (None, TOKENS), 5e-3)
