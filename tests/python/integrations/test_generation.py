"""Stock models of transformers generate what they do in PyTorch, through the runtime's loop."""

import concurrent.futures
import copy
import functools
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import ingot
from accuracy import assert_accurate, converted
from backends import AMPERE, BACKENDS, HOPPER
from generators import DECODERS, PAIRS, Recorder, prompts, tiny
from harness import CPU, work_of
from ingot._integrations.transformers import steps

ROOT = Path(__file__).parents[3]
PREFIX = Path(ingot._core.__file__).parent
LONG = (
    "gemma2",
    "gpt_neox",
    "gptj",
    "opt",
    "olmo2",
    "cohere",
    "marian",
    "qwen2",
    "gemma",
    "phi3",
    "gpt_bigcode",
    "stablelm",
    "starcoder2",
    "granite",
    "mt5",
    "mbart",
    "pegasus",
)


@functools.cache
def compiled(family, target="cpu", device="cpu"):
    module = tiny(family)
    return module, ingot.transformers.compile(module, batch=4, tokens=48, target=target, device=device)


def assert_generates_alike(module, model, **arguments):
    assert model.generate(**arguments).tolist() == module.generate(**arguments).tolist()


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=[pytest.mark.full] * (x in LONG)) for x in (*DECODERS, *PAIRS)]
)
def test_greedy_tokens_equal_those_of_transformers(family):
    module, model = compiled(family)
    for batch in (1, 3):
        assert_generates_alike(module, model, **prompts(module, batch), max_new_tokens=14)
    # Every self-attention stops at the live length.
    assert [model.entry(name).graph_text.count("placed") for name in ("prefill", "decode")] == [2, 2]


def logits_of_steps(model, inputs, answer):
    """After the prompt, and after each token of the answer but its last."""
    model.reset()
    given = list(inputs.values())
    if model.generation.is_encoder_decoder:
        given = [answer[:, :1], torch.ones_like(answer[:, :1]), model.entry("encode")(*given), *given[1:]]
        answer = answer[:, 1:]
    found = [model.entry("prefill")(*given), *map(model.entry("decode"), answer[:, :-1].split(1, 1))]
    return torch.stack(found, 1)


@torch.no_grad()
def logits_in_pytorch(module, inputs, answer):
    inputs = converted(inputs, module.dtype)
    if module.config.is_encoder_decoder:
        return module(**inputs, decoder_input_ids=answer[:, :-1]).logits.float()
    ids = torch.cat([inputs["input_ids"], answer[:, :-1]], 1)
    mask = torch.cat([inputs["attention_mask"], torch.ones_like(answer[:, :-1])], 1)
    logits = module(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    return logits[:, -answer.shape[1] :].float()


def step_cases():
    """A GPU takes every family."""
    emulated = {"qwen3": HOPPER[0], "gpt2": HOPPER[0], "t5": HOPPER[0], "mistral": AMPERE[0]}
    cases = [
        *emulated.items(),
        *((family, HOPPER[1]) for family in (*DECODERS, *PAIRS)),
        ("llama", AMPERE[1]),
    ]
    return [pytest.param(family, *on.values, marks=on.marks, id=f"{family}-{on.id}") for family, on in cases]


@pytest.mark.parametrize(("family", "backend"), step_cases())
def test_each_step_meets_the_accuracy_rule(family, backend):
    own = tiny(family, torch.bfloat16)
    model = ingot.transformers.compile(own, batch=(2, 2), tokens=16, **backend)
    inputs, answer = prompts(own, 2, 6), torch.randint(3, 100, (2, 5))
    references = (logits_in_pytorch(x, inputs, answer) for x in (own, copy.deepcopy(own).float()))
    assert_accurate(logits_of_steps(model, inputs, answer), *references)
    if family in ("qwen3", "gpt2"):  # five a layer, then the logits; and the positions, and the length's copy
        assert len(work_of(model.entry("decode"))) == 5 * 2 + 3


@pytest.mark.parametrize("backend", HOPPER)
def test_entries_share_their_weights_and_a_precision_narrows_the_cache(backend):
    module = tiny("llama", num_hidden_layers=1, hidden_size=128, intermediate_size=512)
    model = ingot.transformers.compile(module, batch=1, tokens=16, precision="fp16", **backend)
    assert {port.dtype for port in model.state if ".cache." in port.name} == {"float16"}
    assert "decode" in work_of(model.entry("decode"))
    assert model.memory.weights < 0.65 * sum(x.nbytes for x in module.parameters())
    inputs, answer = prompts(module, 1, 6), torch.randint(3, 100, (1, 3))
    for each in (module, tiny("llama", num_hidden_layers=1, hidden_size=128, intermediate_size=512, seed=1)):
        model.set_weights(each.state_dict())
        references = (logits_in_pytorch(x, inputs, answer) for x in (copy.deepcopy(each).half(), each))
        ours, (own, exact) = logits_of_steps(model, inputs, answer), references
        assert (ours - exact).norm() <= 1.5 * (own - exact).norm() + 1e-4 * exact.norm()


def test_a_long_prompt_is_prefilled_in_chunks(monkeypatch):
    monkeypatch.setattr(steps, "_CHUNK_TOKENS", 1)
    module = tiny("mistral", num_hidden_layers=1, sliding_window=70)
    model = ingot.transformers.compile(module, batch=3, tokens=160, **CPU)
    assert model.entry("prefill").dims["chunk"] == (1, 64)
    inputs = prompts(module, 3, 129)
    inputs["attention_mask"][2, :100] = 0
    assert_generates_alike(module, model, **inputs, max_new_tokens=8)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"repetition_penalty": 1.7}),
        ("llama", {"suppress_tokens": list(range(3, 90)), "begin_suppress_tokens": list(range(90, 118))}),
        ("llama", {"eos_token_id": list(range(60, 90)), "pad_token_id": 1}),
        ("llama", {"eos_token_id": list(range(2, 90)), "min_new_tokens": 4}),
        ("llama", {"eos_token_id": list(range(2, 90)), "min_length": 12}),
        ("llama", {"max_new_tokens": None}),
        ("llama", {"max_new_tokens": None, "max_length": 13, "forced_eos_token_id": [9, 7]}),
        ("llama", {"do_sample": True, "top_k": 1, "repetition_penalty": 0.6}),
        ("llama", {"do_sample": True, "top_k": 0, "top_p": 0.0}),
        ("llama", {"attention_mask": None}),
        ("bart", {"forced_bos_token_id": 17, "begin_suppress_tokens": list(range(3, 110))}),
    ],
    ids=str,
)
def test_settings_mean_what_they_do_in_transformers(family, settings):
    module, model = compiled(family)
    arguments = {**prompts(module), "max_new_tokens": 12, **settings}
    assert_generates_alike(module, model, **{name: x for name, x in arguments.items() if x is not None})


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 0, "temperature": 1.5}, {"top_k": 7, "temperature": 3.0}, {"top_k": 80, "top_p": 0.6}],
    ids=str,
)
@pytest.mark.parametrize("backend", [BACKENDS[0], HOPPER[1]])
def test_samples_follow_the_distribution(settings, backend):
    module, model = compiled("llama", **backend)
    ids = prompts(module, 1)["input_ids"].expand(4, -1)
    arguments = {"input_ids": ids, "do_sample": True, "max_new_tokens": 1, **settings}
    scores = module.generate(**arguments, output_scores=True, return_dict_in_generate=True).scores
    chances, draws = scores[0][0].double().softmax(0), 300 if backend["target"] == "cpu" else 5000
    drawn = torch.cat([model.generate(**arguments, seed=seed)[:, -1] for seed in range(draws)])
    counts, expected = drawn.bincount(minlength=len(chances)).double(), chances * len(drawn)
    assert not counts[chances == 0].any()
    common = expected >= 5
    counts, expected = (torch.cat([x[common], x[~common].sum()[None] + 1]) for x in (counts, expected))
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(common.sum() / 2, chi_squared / 2) > 1e-3


@pytest.mark.parametrize("backend", HOPPER)
def test_the_device_draws_what_the_cpu_does(backend):
    (module, model), on_device = compiled("llama"), compiled("llama", **backend)[1]
    for settings in (
        {"top_k": 0},
        {"top_k": 20, "top_p": 0.9, "repetition_penalty": 2.0},
        {"top_k": 0, "top_p": 0.8},
    ):
        assert_generates_alike(
            model, on_device, **prompts(module, 2, 4), do_sample=True, seed=7, max_new_tokens=3, **settings
        )


def test_a_seed_repeats_a_sample_and_each_step_draws_anew():
    module, model = compiled("llama")
    sample = functools.partial(
        model.generate, **prompts(module), do_sample=True, temperature=1e6, top_k=0, eos_token_id=None
    )
    assert torch.equal(sample(seed=1), sample(seed=1)) and not torch.equal(sample(seed=1), sample(seed=2))
    assert all(len(row.unique()) > 12 for row in sample(seed=3)[:, -20:])
    first = (torch.manual_seed(4), sample())[1]
    assert not torch.equal(first, sample()) and torch.equal(first, (torch.manual_seed(4), sample())[1])


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_tokens_are_streamed(family):
    module, model = compiled(family)
    ours, theirs = Recorder(), Recorder()
    for generator, streamer in ((model, ours), (module, theirs)):
        generator.generate(**prompts(module), max_new_tokens=5, streamer=streamer)
    assert ours.events == theirs.events


def test_refusals_leave_the_model_usable():
    module, model = compiled("llama")
    inputs = prompts(module)
    ids = inputs["input_ids"]

    class Impatient(Recorder):
        def put(self, tokens):
            if tokens.dim() == 1:
                model.generate(ids)

    for arguments, message in [
        ({"input_ids": ids.repeat(1, 6)}, "prompt has 54 tokens, but the model was compiled for 48"),
        ({**inputs, "max_new_tokens": 40}, "9 tokens and max_new_tokens is 40, but .* 48"),
        ({**inputs, "max_length": 100, "eos_token_id": None}, "has not ended after 48 tokens"),
        ({"input_ids": ids.repeat(2, 1)}, "6 sequences, but .* 1 to 4"),
        ({"input_ids": ids + 1000}, "embed_tokens"),
        ({"input_ids": ids[0]}, r"\[batch, length\]"),
        ({"input_ids": ids, "attention_mask": inputs["attention_mask"].flip(1)}, "on the left"),
        ({**inputs, "do_sample": True, "temperature": 0}, "temperature is 0"),
        ({**inputs, "temperature": "hot"}, 'temperature cannot be "hot": type must be number'),
        ({**inputs, "streamer": Impatient()}, "generating already"),
    ]:
        with pytest.raises(ingot.InputError, match=message):
            model.generate(**arguments)
        assert_generates_alike(module, model, **inputs, max_new_tokens=3)
    assert model.generate(**inputs, max_new_tokens=39, eos_token_id=None).shape == (3, 48)
    with pytest.raises(ingot.InputError, match="batch is 1, but the model's state was written with 3"):
        model.entry("decode")(ids[:1, :1])


def test_logits_that_are_nan_give_no_token():
    module, model = compiled("gpt2")
    model.set_weights({"transformer.ln_f.bias": torch.full((64,), torch.nan)})
    with pytest.raises(ingot.InputError, match="NaN"):
        model.generate(**prompts(module))
    model.set_weights(module.state_dict())


@pytest.mark.parametrize("backend", [BACKENDS[0], HOPPER[1]])
def test_two_contexts_generate_at_once(backend):
    module, model = compiled("llama", **backend)
    jobs = [(model, prompts(module, 3, 9)), (model.new_context(), prompts(module, 2, 14))]
    alone = [context.generate(**inputs, max_new_tokens=30).tolist() for context, inputs in jobs]

    def repeat(context, inputs):
        return [context.generate(**inputs, max_new_tokens=30).tolist() for _ in range(5)]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(repeat, *zip(*jobs, strict=True))) == [[each] * 5 for each in alone]


@pytest.mark.parametrize("backend", [BACKENDS[0], *HOPPER])
def test_a_c_program_generates_from_a_file(backend, tmp_path):
    module, model = compiled("llama", **backend)
    model.save(tmp_path / "m.ingot")
    flags = [
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-pedantic",
        "-Werror",
        f"-I{ROOT / 'include'}",
        f"-L{PREFIX / 'lib'}",
    ]
    build = ["cc", ROOT / "examples/generate.c", *flags, "-lingot_runtime", f"-Wl,-rpath,{PREFIX / 'lib'}"]
    subprocess.run([*build, "-o", tmp_path / "generate"], check=True)
    command = [tmp_path / "generate", tmp_path / "m.ingot", backend["device"], "4", "5", "17", "33"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert (
        list(map(int, printed.split()))
        == module.generate(torch.tensor([[5, 17, 33]]), max_new_tokens=4)[0, 3:].tolist()
    )


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_a_loaded_file_has_beams_through_transformers(family, tmp_path):
    module, model = compiled(family)
    model.save(tmp_path / "m.ingot")
    arguments = {**prompts(module, 2), "num_beams": 2, "no_repeat_ngram_size": 2, "max_new_tokens": 8}
    loaded = ingot.load(tmp_path / "m.ingot")
    assert_generates_alike(module, loaded, **arguments)
    assert isinstance(loaded.generate(np.array([[5, 6]]), max_new_tokens=2), np.ndarray)
    with pytest.raises(ValueError, match="num_beam_s"):
        loaded.generate(**arguments, num_beam_s=2)


def test_a_model_with_another_kind_of_cache_is_refused():
    config = transformers.AutoConfig.for_model("mamba", vocab_size=50, hidden_size=16, num_hidden_layers=1)
    with pytest.raises(ingot.CompileError, match="only with a cache of keys and values"):
        ingot.transformers.compile(transformers.AutoModelForCausalLM.from_config(config).eval(), **CPU)
