"""`remove_padding`: real positions are as without it, and padded ones are zero."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim

import ingot
from accuracy import assert_accurate, randomize
from harness import CPU, UNTIMED
from ingot._compile import compile_with

SMALL = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
AXES = {0: Dim("batch", min=1, max=6), 1: Dim("seq", min=2, max=200)}


def batch_of(lengths, padded):
    mask = (torch.arange(padded) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(5, 99, mask.shape), "attention_mask": mask}


def compiled(module, backend, dynamic=True):
    example = batch_of([9, 4], 9)
    shapes = dict.fromkeys(example, AXES) if dynamic else None
    return compile_with(module, (), example, dynamic_shapes=shapes, remove_padding=True, **backend)


def assert_right(model, module, call):
    def zeroed(result):
        mask = call["attention_mask"].bool()[..., None]
        return [x.where(mask, 0) if x.dim() == 3 else x for x in result.values()]

    with torch.no_grad():
        references = zeroed(module(**call)), zeroed(copy.deepcopy(module).float()(**call))
    result = model(**call)
    assert_accurate(list(result.values()), *references)
    assert not any(x[call["attention_mask"] == 0].any() for x in result.values() if x.dim() == 3)


def test_bert(backend):
    module = randomize(hf.BertModel(hf.BertConfig(**SMALL))).half()
    model = compiled(module, backend)
    holes = batch_of([40, 40], 40)
    holes["attention_mask"][1, 5:20] = 0
    for call in (batch_of([200, 1, 70, 129], 200), batch_of([2], 2), batch_of([3] * 6, 150), holes):
        assert_right(model, module, call)


def test_positions_that_are_looked_up_by_the_tokens_are_checked_up_to_the_count(backend):
    module = randomize(hf.RobertaModel(hf.RobertaConfig(**SMALL | {"num_hidden_layers": 1}))).half()
    assert_right(compiled(module, backend), module, batch_of([9, 2, 4], 9))


def test_rows_that_are_all_padding_are_zero(backend):
    if backend == {"target": "sm_80", "device": "emulator"}:
        pytest.skip("the kernels that write the zeros are the same on both targets")
    module = randomize(hf.BertModel(hf.BertConfig(**SMALL), add_pooling_layer=False)).half()
    model = compiled(module, backend, dynamic=False)
    assert_right(model, module, batch_of([0, 5], 9))
    assert not model(**batch_of([0, 0], 9)).last_hidden_state.any()


ENCODERS = {
    "eager bert": lambda: hf.BertModel(hf.BertConfig(**SMALL, attn_implementation="eager")),
    "classifier": lambda: hf.BertForSequenceClassification(hf.BertConfig(**SMALL)),
    "masked lm": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)),
    "roberta": lambda: hf.RobertaModel(hf.RobertaConfig(**SMALL)),
    "distilbert": lambda: hf.DistilBertModel(hf.DistilBertConfig(**SMALL, hidden_dim=96)),
    "electra": lambda: hf.ElectraModel(hf.ElectraConfig(**SMALL, embedding_size=32)),
    "mpnet": lambda: hf.MPNetModel(hf.MPNetConfig(**SMALL)),
    "modernbert": lambda: hf.ModernBertModel(
        hf.ModernBertConfig(
            **SMALL,
            pad_token_id=0,
            local_attention=16,
            bos_token_id=1,
            eos_token_id=2,
            cls_token_id=1,
            sep_token_id=2,
        )
    ),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders(name):
    module = randomize(ENCODERS[name]())
    model = compiled(module, CPU)
    assert_right(model, module, batch_of([50, 1, 33], 50))
    assert any("matmul" in line and "real_tokens" in line for line in model.graph_text.splitlines())


def test_no_layer_of_bert_sees_padding():
    model = compiled(hf.BertModel(hf.BertConfig(**SMALL), add_pooling_layer=False).eval().half(), UNTIMED)
    heavy = [
        line
        for line in model.graph_text.splitlines()
        if any(f"= {op}" in line for op in ("matmul", "attention", "normalize"))
    ]
    assert len(heavy) == 15 and all("real_tokens" in line for line in heavy)


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.bert, self.pool = randomize(hf.BertModel(hf.BertConfig(**SMALL))), pool

    def forward(self, input_ids, attention_mask):
        return {"pooled": self.pool(self.bert(input_ids, attention_mask)[0], attention_mask[..., None])}


def lowered(x, mask):
    return x + (1 - mask) * -1e4


def last_real(x, mask):
    return x[torch.arange(x.shape[0]), mask.sum((1, 2)) - 1]


RIGHT = {
    "mean": lambda x, mask: (x * mask).sum(1) / mask.sum(1),
    "max": lambda x, mask: x.masked_fill(mask == 0, -1e9).amax(1),
    "max of a sum": lambda x, mask: lowered(x, mask).amax(1),
    "logsumexp": lambda x, mask: lowered(x, mask).logsumexp(1),
    "softmax": lambda x, mask: (lowered(x[..., :1], mask).softmax(1) * x).sum(1),
    "mean of unit vectors": lambda x, mask: (x / x.norm(dim=2, keepdim=True) * mask).sum(1),
    "max of unit vectors": lambda x, mask: lowered(x / x.norm(dim=2, keepdim=True), mask).amax(1),
    "sum of logarithms": lambda x, mask: (x.square().sum(2, True).log() * mask).sum(1),
    "first": lambda x, mask: x[:, 0],
    "last real": last_real,
    "gathered": lambda x, mask: x.gather(1, (mask.sum(1, True) // 2).expand(-1, 1, 64))[:, 0],
}


@pytest.mark.parametrize("name", RIGHT)
def test_pooling_that_leaves_out_the_padding_is_right(name):
    module = Pooled(RIGHT[name]).eval()
    assert_right(compiled(module, CPU), module, batch_of([50, 1, 33], 50))


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(64, 4, batch_first=True, bidirectional=True)

    def forward(self, x, mask):
        return super().forward(x)[0][:, 0]


MIXING = {
    "mean": lambda x, mask: x.mean(1),
    "recurrence": Recurrent(),
    "reordered batch": lambda x, mask: x[mask.sum((1, 2)).argsort()].mean(1),
    "reordered tokens": lambda x, mask: x[:, torch.arange(9).roll(1)].mean(1),
    "windows": lambda x, mask: x.unfold(1, 2, 1).amax((1, 3)),
    "a sum of low values": lambda x, mask: lowered(x, mask).sum(1),
    "a low value taken off again": lambda x, mask: (lowered(x, mask) + (1 - mask) * 1e4).mean(1),
    "a norm of low values": lambda x, mask: nn.functional.layer_norm(lowered(x, mask), [64]).mean(1),
    "the least of low values": lambda x, mask: lowered(x, mask).amin(1),
}


@pytest.mark.parametrize("lengths", [[5], [9, 4]], ids=["one", "two"])
@pytest.mark.parametrize("name", MIXING)
def test_reading_the_padding_is_refused(name, lengths):
    module = Pooled(MIXING[name]).eval()
    with pytest.raises(ingot.CompileError, match="would mix them with real tokens"):
        compile_with(module, (), batch_of(lengths, 9), remove_padding=True, **CPU)


@pytest.mark.parametrize("name", ["first", "last real"])
def test_picking_a_padded_token_is_a_fault(name, backend):
    if backend["device"] == "emulator" and (name != "first" or backend["target"] != "sm_90"):
        pytest.skip("the emulator takes long to build BERT")
    module, call = Pooled(RIGHT[name]).eval().half(), batch_of([9, 4], 9)
    model = compiled(module, backend, dynamic=False)
    assert_right(model, module, call)
    with pytest.raises(ingot.InputError, match="reads a token that is padding"):
        model(call["input_ids"], call["attention_mask"].flip(1))
    with pytest.raises(ingot.InputError, match="'attention_mask' must hold only 0 and 1"):
        model(
            call["input_ids"],
            call["attention_mask"] + (torch.arange(9) == 0) * 2 - (torch.arange(9) == 1) * 2,
        )


def test_a_model_without_a_mask_is_refused():
    with pytest.raises(ingot.CompileError, match="give the model its attention_mask"):
        ingot.compile(
            hf.BertModel(hf.BertConfig(**SMALL)).eval(),
            (torch.ones(2, 9).long(),),
            target="cpu",
            remove_padding=True,
        )
