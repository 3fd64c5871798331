"""`ingot generate`: what it asks of a model, and what it prints."""

import io
import json
import subprocess
import sys
import types
from unittest import mock

import numpy as np
import pytest

import ingot
from ingot._cli import main
from ingot._compile import compile_with
from ingot._integrations.transformers.notes import notes_for
from small_graphs import affine_graph
from tiny_transformers import byte_tokenizer, llama

ANSWER = " né\x1b 世"


@pytest.fixture
def scripted(cli):
    """m.ingot gives a known answer, whatever it is asked. This is its `generate`."""
    tokenizer = byte_tokenizer()
    compile_with(affine_graph(), target="cpu", notes=notes_for(tokenizer)).save("m.ingot")

    def generate(input_ids, max_new_tokens, streamer=None, **_):
        answer = np.array([tokenizer.encode(f"{ANSWER}<|end|>")[:max_new_tokens]])
        if streamer:
            for part in (input_ids, *answer.T):
                streamer.put(part)
            streamer.end()
        return np.concatenate([input_ids, answer], axis=1)

    facts = types.SimpleNamespace(tokens=64, is_encoder_decoder=False, input_name="input_ids", lacking=[])
    script = mock.Mock(side_effect=generate, facts=facts)
    script.prompt = lambda: tokenizer.decode(script.call_args.args[0][0])
    with mock.patch.multiple(ingot.Model, generate=script, generation=facts):
        yield script


def test_from_a_folder_to_an_answer_without_pytorch(cli):
    module, tokenizer = llama(), byte_tokenizer()
    for each in (module, tokenizer):
        each.save_pretrained("chat")
    cli("compile chat --target cpu")
    messages = [{"role": "user", "content": "Why?"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = module.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
    absent = "import sys; sys.modules.update(torch=None, transformers=None, jinja2=None)"
    program = f"{absent}; from ingot._cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "generate", "chat.ingot", "Why?", "-n", "12", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert report["text"] == tokenizer.decode(ids, skip_special_tokens=True)


def test_the_answer_goes_to_stdout_and_the_speed_to_stderr(scripted, capsys):
    assert main(["generate", "m.ingot", "--system", "Hm", "Hi"]) == 0
    out, err = capsys.readouterr()
    assert out == ANSWER + "\n" and err.startswith("10 tokens in ") and err.endswith(" tokens/s\n")
    assert scripted.prompt() == "<|start|>system\nHm<|end|>\n<|start|>user\nHi<|end|>\n<|start|>assistant\n"
    with mock.patch("sys.stdout.isatty", return_value=True):
        assert main(["generate", "m.ingot", "Hi", "-n", "5"]) == 0
    out, err = capsys.readouterr()
    assert out == " né\\x1b\n" and err.endswith("stopped at the limit of 5\n")


def test_a_raw_prompt_from_stdin(scripted, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("<|start|>é\n"))
    report = json.loads(cli("generate m.ingot --raw --json"))
    assert scripted.prompt() == "<|start|>é"
    assert (report["text"], report["prompt_tokens"], report["new_tokens"]) == (ANSWER, 3, 10)


def test_beams_are_not_streamed(scripted, cli):
    scripted.facts.lacking = ["num_beams"]
    assert cli("generate m.ingot Hi") == ANSWER + "\n"
    assert scripted.call_args.kwargs["streamer"] is None


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("", {}),
        ("--top-k 0 --seed 0", {"do_sample": True, "top_k": 0, "seed": 0}),
        ("--temperature 0.5 --top-p 0.9", {"do_sample": True, "temperature": 0.5, "top_p": 0.9}),
        ("--temperature 0 --repetition-penalty 1.5", {"do_sample": False, "repetition_penalty": 1.5}),
    ],
)
def test_only_the_settings_that_are_given_are_passed(flags, settings, scripted, cli):
    cli(f"generate m.ingot Hi --raw {flags}")
    assert scripted.call_args.kwargs == settings | {"max_new_tokens": 62, "streamer": mock.ANY}


def test_mistakes(scripted, cli):
    said = cli("generate m.ingot Hi --raw -n 63", 1)
    assert "the prompt has 2 tokens and the answer up to 63" in said and "--dim tokens=1:65" in said
    assert "the prompt has 64 tokens, but" in cli(f"generate m.ingot {'a' * 64} --raw", 1)
    assert "the prompt is empty" in cli("generate m.ingot ''", 1)
    assert "not UTF-8" in cli("generate m.ingot \udcff", 1)
    for flags in ("--top-p 2", "--temperature -1", "--seed x", "--raw --system Hm"):
        with pytest.raises(SystemExit, match="2"):
            cli(f"generate m.ingot Hi {flags}")
    ingot.compile(affine_graph(), target="cpu").save("bare.ingot")
    assert "'bare.ingot' holds no tokenizer" in cli("generate bare.ingot Hi", 1)
    scripted.facts.input_name = "input_features"
    assert "takes input_features, not text" in cli("generate m.ingot Hi", 1)
    with mock.patch.object(ingot.Model, "generation", None):
        assert "not a model that generates" in cli("generate m.ingot Hi", 1)
    assert not scripted.called
