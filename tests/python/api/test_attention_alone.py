"""`ingot.attention` outside a compiled model: its arguments, its cache, BlockMask and PyTorch's tracers."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

import ingot
from accuracy import converted
from attention_reference import Attend, assert_attends, offsets_of, packed_qkv, qkv, visible
from ingot._runtime import eager
from ingot._runtime.arguments import OPEN, Band
from ingot._torch import block_mask

DEVICES = ["cpu", "emulator", pytest.param("cuda:0", marks=pytest.mark.gpu("sm_80"))]


@pytest.fixture
def compiled(monkeypatch):
    """The models that are compiled during the test, which starts with none."""
    models, build = [], eager.build

    def record(*args, **kwargs):
        models.append(build(*args, **kwargs))
        return models[-1]

    monkeypatch.setattr(eager, "build", record)
    for cache in (eager._history, eager._calls, eager._repeats, eager._models):
        cache.clear()
    return models


def check(q, k, v, device="cpu", **options):
    assert_attends(
        ingot.attention(q, k, v, device=device, **options), *(x.cpu() for x in (q, k, v)), **options
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_stacked_qkv_is_read_in_place(device, compiled):
    stacked = torch.randn(2, 70, 3, 4, 32).half().to(device if "cuda" in device else "cpu")
    check(*stacked.permute(2, 0, 3, 1, 4), device, causal=True)
    assert len(compiled[0].kernels) == (device != "cpu")


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, 3:20],
        lambda x: x[:, 1:3, :, 8:],
        lambda x: x[:, :, ::2],
        lambda x: x[..., ::2],
        lambda x: x[1:, :, 23:],
        lambda x: x[:1].expand(3, -1, -1, -1),
        lambda x: x[:, :, :, :1].expand(-1, -1, -1, 8),
        lambda x: x.mT,
        lambda x: x.as_strided((2, 4, 24, 16), (50, 7, 1, 1), 5),
    ],
)
def test_any_strides(view):
    check(*map(view, qkv(2, 4, 24, 24, 16, dtype=torch.float32)))


@pytest.fixture
def checked(compiled, monkeypatch):
    """The calls that were not recognised as repeats."""
    calls, run = [], eager.run
    monkeypatch.setattr(eager, "run", lambda *args: calls.append(args) or run(*args))
    return calls


@pytest.mark.parametrize("device", DEVICES)
def test_a_repeated_call_reads_its_own_tensors(device, checked):
    def fresh(*shape):
        return torch.randn(shape).half().to(device if "cuda" in device else "cpu")

    first = fresh(2, 2, 20, 16)
    check(first, first, first, device, causal=True)
    check(*fresh(3, 2, 2, 20, 16), device, causal=True)
    for _ in range(2):
        check(*fresh(2, 20, 3, 2, 16).permute(2, 0, 3, 1, 4), device)
    for _ in range(2):
        operands, mask = fresh(3, 2, 2, 20, 16), fresh(20, 20) > 0
        assert_attends(ingot.attention(*operands, mask=mask, device=device), *operands.cpu(), mask=mask.cpu())
    assert len(checked) == 3


def test_calls_that_differ_in_anything_are_not_repeats(checked):
    q, k, v = qkv(1, 2, 8, 8, 8, dtype=torch.float32)
    variants = [{}, {"causal": True}, {"causal": "bottom_right"}, {"scale": 0.5}, {"scale": 2.0}]
    variants += [{"softcap": 0.5}, {"window": 1}, {"window": (1, None)}, {"window": (None, 1)}]
    for options in variants * 2:
        check(q, k, v, **options)
    assert len(checked) == len(variants)
    for other in (v.mT, v[..., :4], v[..., 4:], torch._neg_view(v)):
        check(q, k, other)
    for options in ({"causal": 1}, {"window": True}, {"window": 1.0}):
        with pytest.raises(ingot.InputError):
            check(q, k, v, **options)


@pytest.mark.parametrize("start", [0, 1])
def test_a_repeat_without_memory_is_refused(start):
    q, k, v = (x[start : start + 1] for x in qkv(2, 1, 4, 4, 8, dtype=torch.float32))
    check(q, k, v)
    v.untyped_storage().resize_(0)
    with pytest.raises(ingot.InputError, match="no memory"):
        ingot.attention(q, k, v, device="cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_a_repeat_checks_new_offsets(device, checked):
    home = device if "cuda" in device else "cpu"
    operands = converted(packed_qkv(2, 9, 9, 16), torch.float16, home)
    for lengths in ([4, 5], [2, 7]):
        offsets = offsets_of(lengths)
        result = ingot.attention(*operands, offsets=offsets.to(home), device=device)
        assert_attends(result, *(x.cpu() for x in operands), offsets=offsets)
    with pytest.raises(ingot.InputError, match="offsets"):
        ingot.attention(*operands, offsets=offsets.flip(0).to(home), device=device)
    assert len(checked) == 1


def test_numpy_in_and_out():
    q, k, v = packed_qkv(2, 9, 9, 8, dtype=torch.float32)
    result = ingot.attention(q.numpy(), k.numpy(), v.numpy(), offsets=[0, 4, 9], device="cpu")
    assert isinstance(result, np.ndarray)
    assert_attends(torch.from_numpy(result), q, k, v, offsets=offsets_of([4, 5]))


def test_a_growing_cache_of_keys_compiles_only_now_and_then(compiled):
    q, k, v = qkv(1, 2, 1, 128, 16)
    for length in [*range(40, 129), 40]:
        check(q, k[:, :, :length], v[:, :, :length], causal="bottom_right")
    assert len(compiled) <= 6


def test_new_batches_and_lengths_share_a_model(compiled):
    for batch in range(2, 12):
        lengths = torch.randint(1, 9, (batch,)).tolist()
        total = 100 + batch
        check(*packed_qkv(2, total, total, 8), offsets=offsets_of(lengths), max_length=max(lengths) + 2)
    assert len(compiled) <= 6


def test_the_cache_is_bounded(compiled, monkeypatch):
    monkeypatch.setattr(eager, "_MOST_MODELS", 5)
    for scale in [*range(1, 9), 1]:
        check(*qkv(1, 1, 3, 3, 4), scale=scale / 8)
    assert len(eager._models) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": "top"}, "False, True or 'bottom_right'"),
        ({"window": -1}, "window is -1"),
        ({"window": (1, 2, 3)}, r"pair \(before, after\)"),
        ({"softcap": 0}, "give a positive number"),
        ({"scale": "big"}, "give a float"),
        ({"mask": torch.zeros(40)}, "pass floats as the bias"),
        ({"bias": torch.ones(40, dtype=torch.bool)}, "pass booleans as the mask"),
        ({"mask": torch.ones(7, dtype=torch.bool)}, r"\[7\], which does not broadcast to \[1, 4, 40, 40\]"),
        ({"layout": np.ones((3, 3), bool)}, "go together"),
        ({"layout": np.ones((3, 3), bool), "block_size": 20}, "multiple of 16"),
        ({"layout": np.ones((2, 2), bool), "block_size": 16}, "make 3 x 3 blocks of 16"),
        ({"max_length": 5}, "give offsets too"),
        ({"offsets": [0, 1]}, r"must be \[tokens, heads, size\]"),
        ({"k": torch.zeros(1, 3, 40, 8).half()}, "4 heads of queries cannot share 3"),
        ({"k": torch.zeros(1, 4, 40, 8)}, "floats of one type"),
        ({"k": torch.zeros(1, 4, 40, 9).half()}, "head sizes must agree"),
        ({"v": torch.zeros(1, 4, 41, 8).half()}, "lengths must agree"),
        ({"v": None}, "v is a NoneType"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ingot.InputError, match=message):
        ingot.attention(**{**dict(zip("qkv", qkv(1, 4, 40, 40, 8), strict=True)), **options}, device="cpu")


def test_a_backward_pass_is_refused():
    q, k, v = qkv(1, 1, 4, 4, 8, dtype=torch.float32)
    with torch.no_grad():
        ingot.attention(q.requires_grad_(), k, v, device="cpu")
    result = ingot.attention(q, k, v, device="cpu")
    assert_attends(result.detach(), q.detach(), k, v)
    with pytest.raises(RuntimeError, match=r"ingot\.attention"):
        result.sum().backward()


def test_pytorch_traces_it_as_one_operator(tmp_path):
    operands, options = qkv(2, 2, 9, 12, 8), {"causal": "bottom_right", "window": 3, "softcap": 4.0}
    module = Attend({**options, "device": "cpu"}, ())
    assert_attends(
        torch.compile(module, backend="aot_eager", fullgraph=True)(*operands, {}), *operands, **options
    )
    torch.export.save(torch.export.export(module, (*operands, {})), tmp_path / "attend.pt2")
    assert_attends(ingot.compile(tmp_path / "attend.pt2", target="cpu")(*operands, {}), *operands, **options)


DOCUMENTS = torch.arange(300) // 70
MASK_FUNCTIONS = {
    "causal": (lambda b, h, i, j: i >= j, Band(OPEN, 0)),
    "sliding": (lambda b, h, i, j: (i >= j) & (i - j <= 50), Band(50, 0)),
    "whole blocks": (lambda b, h, i, j: (i // 64 + j // 64) % 2 == 0, Band()),
    "documents": (lambda b, h, i, j: DOCUMENTS[i] == DOCUMENTS[j], None),
    "by head": (lambda b, h, i, j: j <= i + 5 * h + b, None),
}


@pytest.mark.parametrize("name", MASK_FUNCTIONS)
def test_block_masks(name):
    function, band = MASK_FUNCTIONS[name]
    q, k, v = qkv(2, 2, 300, 300, 8)
    source = create_block_mask(function, 2, 2, 300, 300, "cpu", BLOCK_SIZE=64)
    expected = create_mask(function, 2, 2, 300, 300, "cpu")
    assert_attends(ingot.attention(q, k, v, layout=source, device="cpu"), q, k, v, mask=expected)
    translation = block_mask.translate(source, q, k, Band())
    assert (translation.band, translation.mask is None) == (band or Band(), band is not None)
    model = ingot.compile(Attend({"layout": source}, ()), (q, k, v, {}), target="cpu")
    assert_attends(model(q, k, v, {}), q, k, v, mask=expected)


def test_a_block_mask_from_tables_with_oblong_blocks():
    counts, indices = torch.tensor([[[1, 2]]]), torch.tensor([[[[2, 0, 0, 0], [3, 0, 0, 0]]]])
    source = BlockMask.from_kv_blocks(
        counts.int(), indices.int(), BLOCK_SIZE=(64, 32), seq_lengths=(100, 128)
    )
    layout = torch.tensor([[0, 0, 1, 0]] * 2 + [[1, 0, 0, 1]] * 2).bool()
    operands = qkv(1, 2, 100, 128, 8)
    result = ingot.attention(*operands, layout=source, causal=True, device="cpu")
    assert_attends(result, *operands, mask=visible(100, 128, True, layout=layout, block_size=32))


def test_a_block_mask_follows_the_tensors_that_its_function_reads():
    limit, operands = torch.tensor(40), qkv(1, 1, 64, 64, 8)
    source = create_block_mask(lambda b, h, i, j: j < limit, None, None, 64, 64, "cpu")
    for value in (40, 9):
        limit.fill_(value)
        result = ingot.attention(*operands, layout=source, device="cpu")
        assert_attends(result, *operands, mask=torch.arange(64) < value)


def test_block_masks_that_cannot_be_honoured(monkeypatch):
    def refuses(message, length=64, size=32):
        source = create_block_mask(lambda b, h, i, j: (i + j) % 2 == 0, 1, 1, 64, 64, "cpu", BLOCK_SIZE=size)
        with pytest.raises(ingot.InputError, match=message):
            ingot.attention(*qkv(1, 1, length, length, 8), layout=source, device="cpu")

    refuses("make it for their lengths", length=50)
    refuses("use multiples of 16", size=8)
    monkeypatch.setattr(block_mask, "_MOST_ELEMENTS", 1000)
    refuses("neither causal nor a window")


@pytest.mark.gpu("sm_80")
def test_a_captured_call_reads_new_offsets():
    operands, offsets = converted(
        (packed_qkv(2, 300, 300, 64), offsets_of([100, 200])), torch.float16, "cuda"
    )
    ingot.attention(*operands, offsets=offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ingot.attention(*operands, offsets=offsets)
    offsets[1] = 250
    graph.replay()
    assert_attends(result, *(x.cpu() for x in operands), offsets=offsets)
