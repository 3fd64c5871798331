"""Less usual calls of a model that generates give what they do in PyTorch, or are refused."""

import copy
import functools
from unittest import mock

import pytest
import torch
import transformers

import ingot
from generators import Recorder, prompts, tiny
from harness import CPU
from ingot._integrations.transformers import loop, steps
from ingot._integrations.transformers.cache import cache_name
from ingot.transformers import accelerate
from tiny_transformers import byte_tokenizer

CACHE = cache_name(transformers.LlamaForCausalLM)
SIZES = {"batch": 4, "tokens": 32, **CPU}
assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@functools.cache
def pair(family):
    changes = {"vocab_size": 258} if family == "llama" else {"encoder_layers": 1, "decoder_layers": 1}
    plain = tiny(family, **changes).requires_grad_(False)
    return accelerate(copy.deepcopy(plain), **SIZES), plain


@functools.cache
def file():
    return ingot.transformers.compile(pair("llama")[1], **SIZES)


@pytest.mark.parametrize("beams", [1, 2])
def test_stop_strings(beams):
    (fast, plain), tokenizer = pair("llama"), byte_tokenizer()
    arguments = {**prompts(plain, 1), "max_new_tokens": 12, "num_beams": beams, "tokenizer": tokenizer}
    whole = plain.generate(**arguments)
    stop = next(text for text in map(tokenizer.decode, whole[0, 9:]) if text.isascii())
    stopped = plain.generate(**arguments, stop_strings=[stop])
    assert not torch.equal(stopped, whole)
    for model in (fast, file()):
        with mock.patch.object(loop, "run_generation", wraps=loop.run_generation) as device_loop:
            assert torch.equal(model.generate(**arguments), whole)
        assert device_loop.called == (beams == 1)
        assert torch.equal(model.generate(**arguments, stop_strings=[stop]), stopped)


def test_whisper_counts_positions_past_the_padding_of_its_prompt():
    fast, plain = pair("whisper")
    ids = torch.tensor([[7, 40, 50, 60, 1, 9], [0, 0, 0, 0, 1, 9]])
    arguments = {"decoder_input_ids": ids, "decoder_attention_mask": (ids != 0).long(), "max_new_tokens": 8}
    arguments |= prompts(plain, 2)
    assert torch.equal(fast.generate(**arguments), plain.generate(**arguments))
    assert_close(
        *(
            x.generate(**arguments, return_dict_in_generate=True, output_logits=True).logits
            for x in (fast, plain)
        )
    )


@pytest.mark.parametrize("family", ["llama", "bart", pytest.param("whisper", marks=pytest.mark.full)])
@pytest.mark.parametrize("settings", [{}, {"no_repeat_ngram_size": 2}], ids=["runtime", "transformers"])
def test_the_returned_cache_continues(family, settings):
    def continued(model):
        inputs = prompts(model, 2)
        result = model.generate(**inputs, **settings, max_new_tokens=4, return_dict_in_generate=True)
        last, length = result.sequences[:, -1:], result[CACHE].get_seq_length()
        if family == "llama":
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
            inputs = {"input_ids": last, "attention_mask": mask, "position_ids": mask.sum(1, True) - 1}
        else:
            inputs["decoder_input_ids"] = last
        return length, model(**inputs, **{CACHE: result[CACHE]}).logits

    assert_close(*map(continued, pair(family)))


def test_a_cache_of_other_sequences_than_those_returned_is_refused():
    class Shortening(transformers.LlamaForCausalLM):
        def generate(self, *args, **kwargs):
            result = super().generate(*args, **kwargs)
            return type(result)(result.sequences[:, :-2])

    module = tiny("llama", num_hidden_layers=1)
    module.__class__ = Shortening
    accelerate(module, batch=1, tokens=16, **CPU)
    result = module.generate(**prompts(module, 1), max_new_tokens=4, return_dict_in_generate=True)
    with pytest.raises(ingot.InputError, match="cannot be continued"):
        module(result.sequences[:, -1:], **{CACHE: result[CACHE]})


def test_hooks_on_the_model_run_at_each_token():
    def favour(_, args, result):
        result.logits[..., 7] = 1e4

    def shift(_, args, kwargs):
        return args, kwargs | {"input_ids": kwargs["input_ids"] + 1}

    def hooked(model):
        arguments = {**prompts(model), "max_new_tokens": 4}
        with model.register_forward_hook(favour):
            favoured = model.generate(**arguments)
        with model.register_forward_pre_hook(shift, with_kwargs=True):
            return favoured, model.generate(**arguments)

    assert_close(*map(hooked, pair("llama")))


def test_a_mask_may_hide_the_last_cached_tokens_and_no_others():
    ids = torch.randint(3, 100, (2, 6))

    def masked(model, hidden, length=7):
        mask = torch.ones(2, length, dtype=torch.long)
        mask[1, hidden] = 0
        positions = mask[:, :7].sum(1, True) - 1
        return model(ids[:, :1], mask, positions, **{CACHE: model(ids)[CACHE]}).logits

    fast, plain = pair("llama")
    assert_close(masked(fast, [4, 5]), masked(plain, [4, 5]))
    assert_close(masked(fast, [7, 8], 9), masked(plain, [7, 8], 9))
    with pytest.raises(ingot.InputError, match="hides other cached tokens"):
        masked(fast, [1, 2])
    with pytest.raises(ingot.InputError, match="must cover 6 cached and 1 new"):
        masked(fast, [], 1)
    cache = fast(**prompts(plain, 2), logits_to_keep=1, position_ids=torch.tensor([range(9), range(-3, 6)]))[
        CACHE
    ]
    with pytest.raises(ingot.InputError, match="hides other cached tokens"):
        fast(ids[:, :1], **{CACHE: cache})


def test_the_mask_of_a_cached_source_cannot_change():
    fast, plain = pair("bart")
    inputs = {**prompts(plain, 2), "decoder_input_ids": torch.ones(2, 1, dtype=torch.long)}
    inputs[CACHE] = fast(**inputs)[CACHE]
    with pytest.raises(ingot.InputError, match="not the one that the cache was filled with"):
        fast(**inputs | {"attention_mask": torch.ones(2, 9)})


class Calling(Recorder):
    """A streamer that makes a call at each token, which must be refused."""

    def __init__(self, call):
        super().__init__()
        self._call = call

    def put(self, tokens):
        if tokens.dim() == 1:
            with pytest.raises(ingot.InputError, match="generating already"):
                self._call()


def test_a_call_from_a_streamer_is_refused_and_disturbs_nothing():
    fast, plain = pair("llama")
    arguments, ids = {**prompts(plain), "max_new_tokens": 6}, torch.tensor([[5, 6]])
    for model, call, settings in [
        (fast, lambda: fast(ids), {}),
        (fast, lambda: fast.generate(ids, max_new_tokens=2), {}),
        (file(), lambda: file().generate(ids, max_new_tokens=2, num_beams=2), {}),
        (file(), lambda: file().generate(ids, max_new_tokens=2), {"no_repeat_ngram_size": 2}),
    ]:
        expected = plain.generate(**arguments, **settings)
        assert torch.equal(model.generate(**arguments, **settings, streamer=Calling(call)), expected)
    assert_close(fast(ids).logits, plain(ids).logits)


def test_the_prompt_by_name_or_absent_or_embedded():
    fast, plain = pair("llama")
    ids = prompts(plain, 1)["input_ids"]
    for arguments in ({"inputs": ids}, {"inputs": ids, "num_beams": 2}, {"num_beams": 2}):
        assert torch.equal(*(x.generate(**arguments, max_new_tokens=3) for x in (file(), plain)))
    for model in (fast, file()):
        with pytest.raises(ingot.InputError, match="no inputs_embeds"):
            model.generate(inputs_embeds=plain.get_input_embeddings()(ids), max_new_tokens=3)


def neo(dtype):
    """Its local mask is cut out by the number of keys."""
    sizes = {"hidden_size": 32, "num_heads": 4, "num_layers": 2, "vocab_size": 50, "initializer_range": 0.2}
    config = transformers.GPTNeoConfig(**sizes, attention_types=[[["global", "local"], 1]], window_size=47)
    torch.manual_seed(0)
    return transformers.GPTNeoForCausalLM(config).to(dtype).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_mask_that_a_static_cache_shifts_is_refused_without_a_device(dtype):
    with pytest.raises(ingot.CompileError, match=r"static cache of 48 tokens.* window's size"):
        ingot.transformers.compile(neo(dtype), batch=1, tokens=48, target="sm_90")


@pytest.mark.parametrize("family", ["gemma2", "t5", "whisper"])
@pytest.mark.full
def test_rounding_is_not_taken_for_a_wrong_mask(family):
    module = tiny(family, torch.bfloat16)
    steps.check_static_cache(module, steps.Probe.run(module, 32, (1, 32)), 32, (1, 32))


def test_longrope_generates_up_to_its_switch():
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    plain = tiny("phi3", num_hidden_layers=1, original_max_position_embeddings=16, rope_parameters=rope)
    with pytest.raises(ingot.CompileError, match="tokens=16 or fewer"):
        ingot.transformers.compile(plain, tokens=17, **CPU)
    fast, inputs = accelerate(copy.deepcopy(plain), batch=(3, 3), tokens=16, **CPU), prompts(plain)
    assert torch.equal(*(x.generate(**inputs, max_new_tokens=7) for x in (fast, plain)))
    for positions in (torch.arange(9), torch.arange(20, 29), torch.arange(9)):
        arguments = {"input_ids": inputs["input_ids"], "position_ids": positions.repeat(3, 1)}
        assert_close(*(x(**arguments, use_cache=False).logits for x in (fast, plain)))
