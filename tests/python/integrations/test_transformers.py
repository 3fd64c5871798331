"""ingot.transformers, on models that do not generate and on calls without a cache."""

import copy
import gc
import json
import logging
import pickle
import weakref

import pytest
import torch
import transformers as hf

import ingot
from accuracy import randomize
from backends import HOPPER, home_of
from harness import CPU
from ingot._integrations.modules import weights
from ingot._runtime.model import plan_of
from ingot.transformers import accelerate
from tiny_transformers import SMALL, bert, llama, text, word_tokenizer

SENTENCES = ["why is the sky blue", "grass", "the grass is green"]


@pytest.fixture
def compiles(caplog):
    """Gives the number of compiles since it was last asked."""
    caplog.set_level(logging.INFO, "ingot")

    def count():
        found = sum(x.name == "ingot" and x.message.startswith("compiling") for x in caplog.records)
        caplog.clear()
        return found

    return count


def pair(module, **options):
    """An accelerated copy of the module, and the module."""
    return accelerate(copy.deepcopy(module), **CPU | options), module


def assert_same(fast, plain, *args, **kwargs):
    """The second call takes a shorter way."""
    with torch.no_grad():
        expected = plain(*args, **kwargs)
    for _ in range(2):
        got = fast(*args, **kwargs)
        assert type(got) is type(expected)
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def typed(batch, tokens, **others):
    return text(batch, tokens, token_type_ids=torch.randint(2, (batch, tokens)), **others)


def images(batch, height, width):
    return {"pixel_values": torch.randn(batch, 3, height, width)}


def clip():
    words = SMALL | {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.CLIPConfig(text_config=words, vision_config=SMALL | {"image_size": 16, "patch_size": 8})
    return randomize(hf.CLIPModel(config))


def roberta():
    config = hf.RobertaConfig(vocab_size=99, type_vocab_size=1, max_position_embeddings=22, **SMALL)
    return randomize(hf.RobertaForMaskedLM(config))


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return randomize(hf.ResNetForImageClassification(config))


def t5():
    config = hf.T5Config(vocab_size=99, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    return randomize(hf.T5Model(config))


def whisper():
    heads = {"encoder_attention_heads": 2, "encoder_layers": 1, "encoder_ffn_dim": 32}
    config = hf.WhisperConfig(d_model=32, max_source_positions=20, num_mel_bins=8, **heads)
    return randomize(hf.WhisperForAudioClassification(config))


def answers(batch, tokens, decoder_tokens):
    return text(batch, tokens, decoder_input_ids=torch.randint(99, (batch, decoder_tokens)), use_cache=False)


FAMILIES = {
    "roberta": lambda: (roberta(), [text(2, 9), text(1, 1), text(11, 20)]),
    "llama_base": lambda: (llama(hf.LlamaModel), [text(2, 9, use_cache=False)]),
    "t5": lambda: (t5(), [answers(2, 9, 9), answers(1, 3, 1), answers(9, 5, 7)]),
    "whisper": lambda: (whisper(), [{"input_features": torch.randn(3, 8, 40)}]),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_usual_calls_are_compiled_at_once(name, compiles):
    module, calls = FAMILIES[name]()
    fast, plain = pair(module)
    assert compiles()
    for call in calls:
        assert_same(fast, plain, **call)
    assert not compiles()


@pytest.mark.full
def test_sound_of_any_length():
    layers = {
        "conv_dim": [8, 8],
        "conv_kernel": [10, 3],
        "conv_stride": [40, 8],
        "num_conv_pos_embeddings": 4,
    }
    config = hf.Wav2Vec2Config(num_conv_pos_embedding_groups=2, **layers, **SMALL)
    fast, plain = pair(randomize(hf.Wav2Vec2ForCTC(config)))
    assert_same(fast, plain, torch.randn(3, 2001))
    with pytest.raises(ingot.InputError, match=r"samples is 800, .* dims={'samples': \(800, 480000\)}"):
        fast(torch.randn(1, 800))


def test_each_form_of_call_is_compiled_once(compiles):
    fast, plain = pair(bert(hf.BertForSequenceClassification))
    assert compiles() == 1
    call = typed(2, 5)
    assert_same(fast, plain, *call.values())
    assert_same(fast, plain, **call, return_dict=True, output_hidden_states=False, position_ids=None)
    assert not compiles()
    for batch, tokens in ((2, 2), (1, 7), (3, 40)):
        labels = torch.randint(2, (batch,))
        assert_same(fast, plain, **text(batch, tokens, labels=labels))
    assert_same(fast, plain, **text(9, 3, output_hidden_states=True, return_dict=False))
    assert compiles() == 2
    with pytest.raises(ingot.InputError, match=r"batch is 9, but .* 1 to 8; .* batch=\(1, 9\)"):
        fast(**text(9, 4, labels=torch.randint(2, (9,))))  # slices cannot give the loss
    with pytest.raises(TypeError, match="multiple values"):
        fast(call["input_ids"], **call)
    with pytest.raises(ingot.InputError, match="'past_key_values' holds a DynamicCache"):
        fast(**call, past_key_values=hf.DynamicCache())


def test_an_axis_that_varies_becomes_dynamic(compiles):
    fast, plain = pair(resnet(), kwargs=images(2, 32, 32))
    assert_same(fast, plain, **images(1, 48, 40))
    assert compiles() == 2
    assert_same(fast, plain, **images(9, 56, 24))
    assert not compiles()


def test_a_model_whose_inputs_cannot_be_guessed_is_compiled_at_its_first_call():
    fast, plain = pair(bert(hf.BertForMultipleChoice))
    for shape in ((2, 4, 4), (1, 4, 9)):
        assert_same(fast, plain, torch.randint(99, shape))
    with pytest.raises(ingot.CompileError, match="cannot tell the inputs of BertForMultipleChoice"):
        ingot.transformers.compile(plain, **CPU)


def test_clip_has_two_batches_and_its_halves_work_alone(compiles):
    fast, plain = pair(clip())
    for texts, count in ((3, 1), (11, 9)):
        assert_same(fast, plain, **text(texts, 5), **images(count, 16, 16))
    assert compiles() == 1
    assert_same(fast.get_image_features, plain.get_image_features, **images(9, 16, 16))


def test_ranges():
    fast, plain = pair(bert(), batch=1, tokens=(2, 16))
    with pytest.raises(
        ingot.InputError, match=r"'input_ids': tokens is 17, but .* 2 to 16; .*tokens=\(2, 17\)"
    ):
        fast(**typed(1, 17))
    assert_same(fast, plain, **typed(3, 16))
    assert accelerate(fast, tokens=2048, **CPU) is fast
    assert_same(fast, plain, **typed(2, 40))
    with pytest.raises(ingot.InputError, match="has only 40 positions, so truncate"):
        fast(**typed(1, 41))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": (4, 2)}, r"batch is \(4, 2\); give \(min, max\)"),
        ({"tokens": (50, 60)}, "tokens starts at 50, but the model has only 40 positions"),
        ({"dims": {"seq": 8}}, "no dimension 'seq'"),
        ({"batch": 2, "dims": {"batch": 4}}, "batch is given twice"),
        ({"batch": 2, "kwargs": text(3, 4)}, "kwargs is no call .* batch is 3"),
        ({"precision": "fp16", "keep_fp32": ["absent"]}, "keep_fp32 names 'absent'"),
    ],
)
def test_wrong_options_leave_the_model_as_it_was(options, message):
    module = bert()
    with pytest.raises(ingot.CompileError, match=message):
        accelerate(module, **CPU, **options)
    assert "forward" not in vars(module)


def test_changes_to_the_model_are_followed(compiles, tmp_path):
    fast, plain = pair(bert(hf.BertForMaskedLM))
    call = typed(2, 6)
    assert_same(fast, plain, **call)
    compiles()
    plain.load_state_dict(bert(hf.BertForMaskedLM).state_dict())
    fast.load_state_dict(plain.state_dict())
    assert_same(fast, plain, **call)
    for each in (fast, plain):
        each.bert.embeddings.LayerNorm.weight.data.mul_(2)
    assert_same(fast, plain, **call)
    fast.save_pretrained(tmp_path)
    assert_same(fast, hf.BertForMaskedLM.from_pretrained(tmp_path), **call)
    assert not compiles()
    for each in (fast, plain):
        torch.manual_seed(0)
        each.resize_token_embeddings(120, mean_resizing=False)
    call["input_ids"][0, 0] = 110
    assert_same(fast, plain, **call)
    assert compiles() == 1


def test_lora_is_merged_without_a_compile(compiles):
    peft = pytest.importorskip("peft")
    fast, plain = pair(bert())
    compiles()
    for each in (fast, plain):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["query"], init_lora_weights=False), each)
    assert_same(fast, plain, **typed(2, 6))
    assert not compiles()


def test_the_host_has_one_copy_of_the_weights():
    module, call = bert(), typed(2, 6)
    earlier = module(**call)  # its graph holds the parameters
    accelerated = accelerate(module, **CPU)._apply.__self__
    [(_, model)] = accelerated.methods["forward"].models
    copied = [x for x, _ in accelerated._watch._lent]
    assert not any(isinstance(x, torch.nn.Parameter) for x in copied) and earlier.pooler_output.requires_grad
    borrowed = {x.untyped_storage()._cdata for x in gc.get_objects() if type(x) is weights._Loan}
    assert all(x.untyped_storage()._cdata in borrowed for x in module.parameters())
    gone = weakref.ref(model)
    del module, accelerated, model
    gc.collect()
    assert gone() is None


def test_what_cannot_work_is_refused_with_a_remedy():
    fast, plain = pair(bert())
    call = typed(2, 6)
    assert not fast(**call).pooler_output.requires_grad
    with pytest.raises(ingot.CompileError, match=r"training mode.*call eval\(\)"):
        fast.train()(**call)
    fast.eval()
    with pytest.raises(ingot.InputError, match="needs gradients"):
        fast(inputs_embeds=torch.randn(1, 3, 32, requires_grad=True))
    with pytest.raises(ingot.CompileError, match="convert it before accelerate"):
        fast.half()
    for duplicate in (copy.deepcopy, pickle.dumps):
        with pytest.raises(ingot.FileError, match="copy it before accelerate"):
            duplicate(fast)
    with fast.pooler.register_forward_hook(lambda *_: None), pytest.raises(ingot.CompileError, match="hook"):
        fast(**call)
    seen = []
    fast.register_forward_hook(lambda *_: seen.append(1))
    assert_same(fast, plain, **call)
    assert len(seen) == 2
    with pytest.raises(ingot.CompileError, match="a Linear is not a model of transformers"):
        accelerate(torch.nn.Linear(2, 2))


def test_the_device_is_what_the_user_chose_and_the_weights_stay_on_the_host(tmp_path):
    fast, plain = pair(bert())
    assert fast.to("meta") is fast and fast.device.type == "meta"  # the one other device of any machine
    assert isinstance(fast, hf.BertModel) and all(x.is_cpu for x in fast.state_dict().values())
    assert_same(fast, plain, **typed(2, 6))
    fast.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["BertModel"]


def test_a_pipeline(compiles):
    fast, plain = pair(bert(hf.BertForSequenceClassification))
    compiles()
    got, expected = (
        hf.pipeline("text-classification", model=each, tokenizer=word_tokenizer(), device="cpu")(SENTENCES)
        for each in (fast, plain)
    )
    assert [x["score"] for x in got] == pytest.approx([x["score"] for x in expected], abs=1e-5)
    assert not compiles()


def test_sentence_transformers(tmp_path, compiles):
    library = pytest.importorskip("sentence_transformers")
    bert().save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device="cpu")
    expected = model.encode(SENTENCES * 20, batch_size=50)
    assert accelerate(model, **CPU) is model and compiles() == 1
    assert model.encode(SENTENCES * 20, batch_size=50) == pytest.approx(expected, abs=1e-4)
    assert not compiles()


def test_a_decoder_generates_with_its_current_weights_and_runs_without_its_cache():
    fast, plain = pair(llama())
    prompt = text(1, 2, attention_mask=torch.ones(1, 2, dtype=torch.int64), max_new_tokens=6)
    assert_same(fast.generate, plain.generate, **prompt)
    assert_same(fast, plain, **text(2, 9, use_cache=False))
    plain.load_state_dict(llama().state_dict())
    fast.load_state_dict(plain.state_dict())
    assert_same(fast.generate, plain.generate, **prompt)
    assert_same(accelerate(fast, tokens=8, **CPU).generate, plain.generate, **prompt)


def test_compile_gives_a_model_to_save(tmp_path):
    plain, call = bert(hf.BertForSequenceClassification), typed(3, 7)
    plain.save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    ingot.transformers.compile(tmp_path, batch=4, **CPU).save(tmp_path / "m.ingot")
    model = ingot.load(tmp_path / "m.ingot")
    assert model.dims == {"batch": (1, 4), "tokens": (1, 40)}
    assert json.loads(plan_of(model).metadata["tokenizer"])["model"]["vocab"]["sky"] == 6
    assert_same(model, plain, **call)


def test_a_compiled_module_has_weights_of_its_own():
    fast, plain = pair(llama(hf.LlamaModel, use_cache=False), check=False)
    model = ingot.transformers.compile(fast, check=False, **CPU)
    fast.norm.weight.data.zero_()
    assert "tokenizer" not in plan_of(model).metadata
    assert_same(model, plain, **text(2, 5))


@pytest.mark.parametrize("backend", HOPPER)
def test_on_a_gpu_target(backend):
    home = home_of(backend["device"])
    fast, plain = pair(bert().to(home), batch=2, tokens=8, **backend)
    call = {name: x.to(home) for name, x in typed(3, 5).items()}
    assert_same(fast, plain, **call)
    plain.load_state_dict(bert().state_dict())
    fast.load_state_dict(plain.state_dict())
    assert_same(fast, plain, **call)


@pytest.mark.gpu
def test_the_weights_leave_the_gpu(tmp_path):
    plain = bert(hf.BertForSequenceClassification, vocab_size=500_000)
    fast = copy.deepcopy(plain).cuda()
    before, size = torch.cuda.memory_allocated(), sum(x.nbytes for x in plain.parameters())
    accelerate(fast)
    gc.collect()
    # The check may have left cuBLAS's workspace behind.
    torch._C._cuda_clearCublasWorkspaces()
    assert fast.to("cuda").device == torch.device("cuda:0")
    assert torch.cuda.memory_allocated() <= before - size
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert_same(fast, plain, **typed(2, 6))  # inputs on the host give results there
    call = {name: x.cuda() for name, x in text(2, 6).items()}
    assert_same(fast, plain.cuda(), **call)
    got, expected = (
        hf.pipeline("text-classification", model=each, tokenizer=word_tokenizer())(SENTENCES)
        for each in (fast, plain)
    )
    assert [x["score"] for x in got] == pytest.approx([x["score"] for x in expected], abs=1e-4)
    fast.save_pretrained(tmp_path)
    assert_same(fast, hf.BertForSequenceClassification.from_pretrained(tmp_path).cuda(), **call)


@pytest.mark.gpu
def test_gpu_inputs_for_a_model_on_the_cpu_target():
    fast, plain = pair(bert().cuda())
    assert_same(fast, plain, **{name: x.cuda() for name, x in typed(2, 6).items()})


@pytest.mark.full
def test_pretrained_sentence_transformers():
    library = pytest.importorskip("sentence_transformers")
    encoder = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    expected = encoder.encode(SENTENCES)
    assert accelerate(encoder).encode(SENTENCES) == pytest.approx(expected, abs=1e-4)
    ranker, pairs = (
        library.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2"),
        [SENTENCES[:2], SENTENCES[1:]],
    )
    expected = ranker.predict(pairs)
    assert accelerate(ranker).predict(pairs) == pytest.approx(expected, abs=1e-3)


@pytest.mark.full
def test_a_pretrained_pipeline():
    pipe = hf.pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    expected = pipe(SENTENCES)
    accelerate(pipe.model)
    assert [x["score"] for x in pipe(SENTENCES)] == pytest.approx([x["score"] for x in expected], abs=1e-4)
