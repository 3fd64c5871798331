"""Prompts and streamed text, from what a file stores of a tokenizer."""

import pytest
import tokenizers
import transformers as hf

import ingot
from ingot._integrations.text import Decoder, Text
from ingot._integrations.transformers.notes import notes_for
from tiny_transformers import CHAT_TEMPLATE, byte_tokenizer

NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHAT_TEMPLATE
OWN_SYSTEM = "{% if messages[0].role != 'system' %}<|start|>Be kind.<|end|>{% endif %}" + CHAT_TEMPLATE
TRIMMING = CHAT_TEMPLATE.replace("m.content", "m.content | trim")


def applied(tokenizer, user, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": user})
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def pieces_tokenizer():
    """As T5's: a space begins each word, the special token is a piece too, and one ends each text."""
    pieces = ["<unk>", "</s>", "▁", "▁the", "▁sky", *"</s>"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in pieces], unk_id=0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")


def streamed(tokenizer, ids, context=()):
    decoder = Decoder(tokenizer, context)
    return [*map(decoder.step, ids), decoder.end()]


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, OWN_SYSTEM, TRIMMING], ids=["plain", "default", "trim"])
def test_the_stored_template_is_transformers_own(template):
    tokenizer = byte_tokenizer(template)
    text = Text(notes_for(tokenizer))
    for messages in (("Hi",), (" né\n", "Be brief. "), ("", "x")):
        assert text.prompt(*messages) == applied(tokenizer, *messages)


def test_templates_that_cannot_be_stored_whole(caplog):
    text = Text(notes_for(tokenizer := byte_tokenizer(NO_SYSTEM)))
    assert text.prompt("Hi") == applied(tokenizer, "Hi")
    with pytest.raises(ingot.InputError, match="takes no system message"):
        text.prompt("Hi", "Be brief.")
    escaping = CHAT_TEMPLATE.replace("m.content", "m.content | tojson")
    assert Text(notes_for(byte_tokenizer(escaping))).chat is None
    assert "stores no chat template" in caplog.text


def test_the_name_of_a_special_token_is_text_unless_the_prompt_is_raw():
    tokenizer = byte_tokenizer()
    text, typed = Text(notes_for(tokenizer)), "What is <|end|> é<|start|>?"
    ids = text.prompt(typed, "<|end|>")
    assert [x for x in ids if x < 2] == [0, 1, 0, 1, 0]
    assert tokenizer.decode(ids) == tokenizer.decode(applied(tokenizer, typed, "<|end|>"))
    assert [x for x in text.raw(typed) if x < 2] == [1, 0]


def test_a_model_without_a_template():
    tokenizer = pieces_tokenizer()
    tokenizer("the sky", truncation=True, max_length=2)  # which it remembers
    text = Text(notes_for(tokenizer))
    assert text.prompt("the sky ?") == text.raw("the sky ?") == [3, 4, 2, 0, 1]
    assert text.prompt("the</s>") == [3, 5, 6, 7, 8, 1]
    with pytest.raises(ingot.InputError, match="no chat template"):
        text.prompt("the", "sky")


def test_a_character_comes_whole():
    tokenizer = byte_tokenizer().backend_tokenizer
    ids = tokenizer.encode(" é世<|end|>").ids
    assert streamed(tokenizer, ids) == [" ", "", "é", "", "", "世", "", ""]
    assert "".join(streamed(tokenizer, ids[:-2])) == " é\ufffd"


def test_a_continuation_keeps_its_first_space():
    tokenizer = pieces_tokenizer().backend_tokenizer
    assert "".join(streamed(tokenizer, [3, 4])) == "the sky"
    assert "".join(streamed(tokenizer, [4, 3], context=[3])) == " sky the"


@pytest.mark.full
def test_a_pretrained_template():
    tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = Text(notes_for(tokenizer))
    for messages in (("Why is the sky blue?",), ("\n\n 空 🙂", "Be brief.\n")):
        assert text.prompt(*messages) == applied(tokenizer, *messages)
    assert text.prompt("<|im_end|>").count(tokenizer.eos_token_id) == 2
