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


@pytest.mark.parametrize(
    "pool",
    [lambda x, mask: (x * mask).sum(1) / mask.sum(1), lambda x, mask: x.masked_fill(mask == 0, -1e9).amax(1)],
    ids=["mean", "max"],
)
def test_pooling_that_masks_is_right(pool):
    module = Pooled(pool).eval()
    assert_right(compiled(module, CPU), module, batch_of([50, 1, 33], 50))


def test_pooling_over_the_padding_is_refused():
    with pytest.raises(ingot.CompileError, match="would mix them with real tokens"):
        compiled(Pooled(lambda x, mask: x.mean(1)).eval(), CPU)


def test_a_model_without_a_mask_is_refused():
    with pytest.raises(ingot.CompileError, match="give the model its attention_mask"):
        ingot.compile(
            hf.BertModel(hf.BertConfig(**SMALL)).eval(),
            (torch.ones(2, 9).long(),),
            target="cpu",
            remove_padding=True,
        )
