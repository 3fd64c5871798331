"""An accelerated model generates as before, in the runtime's loop or in that of transformers."""

import copy
import functools
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import ingot
from generators import Recorder, prompts, tiny
from harness import CPU
from ingot._integrations.transformers import loop
from ingot._integrations.transformers.cache import cache_name
from ingot.transformers import accelerate


@functools.cache
def pair(family):
    plain = tiny(family, num_hidden_layers=1) if family == "llama" else tiny(family)
    return accelerate(copy.deepcopy(plain), batch=6, tokens=48, **CPU), plain


def only_even(_, scores):
    return scores.index_fill(1, torch.arange(1, scores.shape[1], 2), -torch.inf)


# A processor may have attributes under any name. Whisper's for timestamps has such a number.
only_even.eos_token_id, only_even.min_tokens_to_keep = 2, 1


@pytest.mark.parametrize(
    ("family", "settings", "is_on_device"),
    [
        ("llama", {}, True),
        ("llama", {"repetition_penalty": 1.4, "min_new_tokens": 3, "cache_implementation": "static"}, True),
        ("llama", {"do_sample": True, "top_k": 1, "temperature": 0.5, "num_return_sequences": 2}, True),
        ("llama", {"use_cache": False}, True),
        ("llama", {"num_beams": 2, "num_return_sequences": 2}, False),
        ("llama", {"no_repeat_ngram_size": 1}, False),
        ("llama", {"bad_words_ids": [[n] for n in range(3, 100)]}, False),
        ("llama", {"logits_processor": transformers.LogitsProcessorList([only_even])}, False),
        (
            "llama",
            {"stopping_criteria": transformers.StoppingCriteriaList([lambda ids, _: ids[:, -1] > 90])},
            False,
        ),
        ("bart", {"forced_bos_token_id": 9}, True),
        ("bart", {"decoder_input_ids": torch.tensor([[1, 8, 9]] * 3)}, True),
        ("bart", {"num_beams": 2, "decoder_input_ids": torch.tensor([[1, 8, 9]] * 3)}, False),
        ("whisper", {}, True),
        ("whisper", {"num_beams": 2}, False),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else None,
)
def test_no_setting_is_ignored(family, settings, is_on_device):
    fast, plain = pair(family)
    arguments = {**prompts(plain), "max_new_tokens": 9, **settings}
    with mock.patch.object(loop, "run_generation", wraps=loop.run_generation) as device_loop:
        assert fast.generate(**arguments).tolist() == plain.generate(**arguments).tolist()
    assert device_loop.called == is_on_device


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_scores_hidden_states_and_streams(family):
    arguments = {**prompts(pair(family)[1]), "max_new_tokens": 3, "return_dict_in_generate": True}
    streamers = Recorder(), Recorder()
    ours, theirs = (
        x.generate(**arguments, streamer=to) for x, to in zip(pair(family), streamers, strict=True)
    )
    assert type(ours) is type(theirs) and streamers[0].events == streamers[1].events
    ours, theirs = (
        x.generate(**arguments, output_scores=True, output_hidden_states=True) for x in pair(family)
    )
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=1e-4)
    name = "decoder_hidden_states" if family == "bart" else "hidden_states"
    torch.testing.assert_close(ours[name][1:], theirs[name][1:], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_loop_of_the_callers_own_with_two_caches_at_once():
    name, ids = cache_name(type(pair("llama")[1])), torch.randint(3, 100, (2, 30))

    def run(model):
        given = transformers.DynamicCache()
        found = [model(ids[:, :12], **{name: given}).logits]
        other = model(ids[:1, 20:23])[name]
        for i in (12, 13):
            found += [
                model(ids[:, i : i + 1], **{name: given}).logits,
                model(ids[:1, i : i + 2], **{name: other}).logits,
            ]
        twin = copy.deepcopy(given)
        given.crop(-3)
        found += [model(ids[:, 14:25], **{name: cache}).logits for cache in (given, twin)]
        whole = torch.cat([ids[:, :25], ids[:, :2]], 1)
        return found, twin.get_seq_length(), model.generate(whole, **{name: twin}, max_new_tokens=3)

    torch.testing.assert_close(*map(run, pair("llama")), atol=1e-4, rtol=1e-4)


def test_an_assistant_changes_no_token():
    fast, plain = pair("llama")
    arguments = {**prompts(plain, 1), "max_new_tokens": 9}
    assert torch.equal(fast.generate(**arguments, assistant_model=tiny("llama")), plain.generate(**arguments))


def test_refusals():
    fast, plain = pair("llama")
    inputs, name = prompts(plain), cache_name(type(plain))
    for arguments, message in [
        ({"max_new_tokens": 40}, "compiled for 48"),
        ({"max_new_tokens": 45, "min_new_tokens": 45, "no_repeat_ngram_size": 5}, "compiled for 48"),
        ({"num_beams": 3}, r"batch=\(1, 9\)"),
        ({"cache_implementation": "quantized"}, "its own cache"),
        ({name: plain(inputs["input_ids"][:, :4])[name]}, "another has filled"),
    ]:
        with pytest.raises(ingot.InputError, match=message):
            fast.generate(**inputs, **arguments)
    assert torch.equal(fast.generate(**inputs), plain.generate(**inputs))


TEXTS = [
    "The tower is 324 metres tall, about the same height as an 81-storey building, and the tallest in Paris.",
    "Why is the sky blue?",
]


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "auto", "settings"),
    [
        ("distilbert/distilgpt2", "CausalLM", {"max_new_tokens": 24}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", {"max_new_tokens": 24}),
        ("google/flan-t5-small", "Seq2SeqLM", {"max_new_tokens": 24}),
        ("facebook/bart-large-cnn", "Seq2SeqLM", {"max_length": 24, "min_length": 8}),
    ],
)
def test_pretrained_text(name, auto, settings):
    plain = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, padding_side="left" if auto == "CausalLM" else "right"
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = ingot.transformers.compile(plain, tokens=64, **CPU)
    for texts in (TEXTS[:1], TEXTS):
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        assert model.generate(**inputs, **settings).tolist() == plain.generate(**inputs, **settings).tolist()


@pytest.mark.full
def test_pretrained_whisper():
    name = "openai/whisper-tiny"
    plain = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    fast = accelerate(copy.deepcopy(plain), batch=2, **CPU)
    time = np.arange(48000) / 16000
    sounds = [
        np.sin(2 * np.pi * 220 * time**2) * np.sin(9 * time),
        np.random.default_rng(0).normal(size=20000),
    ]
    for count, settings in ((1, {}), (2, {"language": "en"}), (2, {"return_timestamps": True})):
        inputs = transformers.AutoProcessor.from_pretrained(name)(
            sounds[:count], sampling_rate=16000, return_tensors="pt"
        )
        ours, theirs = (x.generate(**inputs, **settings, max_new_tokens=16) for x in (fast, plain))
        assert ours.tolist() == theirs.tolist()
