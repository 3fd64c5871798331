"""Small inputs of the kinds that have broken other compilers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.export import Dim

import ingot
from accuracy import Function, assert_matches, randomize
from backends import home_of

HALF = torch.float16


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def quick_backend(backend):
    """For tests of many kernels, which the emulator would take long to build."""
    if backend["device"] == "emulator":
        pytest.skip("too many kernels for the emulator")
    return backend


def clip(**sizes):
    config = hf.CLIPTextConfig(vocab_size=99, bos_token_id=1, eos_token_id=2, num_hidden_layers=1, **sizes)
    return randomize(hf.CLIPTextModel(config))


def tokens(batch):
    return (torch.randint(0, 99, (batch, 77)),)


@pytest.mark.emulates("gfx942")
def test_rows_that_are_a_multiple_of_the_batch(backend):
    if backend["device"] == "emulator" and backend["target"] != "gfx942":
        pytest.skip("one emulated GPU is enough")
    module = clip(hidden_size=64, intermediate_size=128, num_attention_heads=2)
    shapes = ({0: Dim("batch", min=1, max=8)},)
    more = [tokens(batch) for batch in range(2, 9)]
    assert_matches(module, tokens(1), HALF, backend, dynamic_shapes=shapes, more_inputs=more)


def test_wide_text_encoder_fits_shared_memory(quick_backend):
    module = clip(hidden_size=1024, intermediate_size=4096, num_attention_heads=16)
    assert_matches(module, tokens(2), HALF, quick_backend)


def test_file_for_a_gpu_is_refused_elsewhere_by_name(tmp_path):
    ingot.compile(nn.ReLU(), (torch.randn(8),), target="sm_90").save(tmp_path / "m.ingot")
    with pytest.raises(ingot.Error, match="sm_90"):
        ingot.load(tmp_path / "m.ingot", device="cpu")


def test_weight_mistakes_are_listed_and_change_nothing(backend, tmp_path):
    module, x = nn.Linear(8, 4), torch.randn(2, 8)
    ingot.compile(module, (x,), **backend).save(tmp_path / "m.ingot", weights=False)
    model = ingot.load(tmp_path / "m.ingot", device=backend["device"])
    with pytest.raises(ingot.WeightError, match=r"'weight' .*\[4, 8\].*'bias' .*\[4\].*set_weights"):
        model(x)
    model.set_weights(module.state_dict())
    before = model(x)
    with pytest.raises(ingot.WeightError) as refusal:
        model.set_weights({"bias": torch.zeros(4), "weight": torch.zeros(8, 4), "bais": torch.zeros(4)})
    for part in ["[4, 8]", "[8, 4]", "'bais'", "'bias'"]:
        assert part in str(refusal.value)
    assert torch.equal(model(x), before)


class PaddedByConcatenation(nn.Module):
    def __init__(self, axes):
        super().__init__()
        self.axes, self.convolution = axes, nn.Conv2d(8, 8, 3, stride=2)

    def forward(self, x):
        for axis in self.axes:
            x = torch.cat([x, torch.zeros_like(x.narrow(axis, 0, 1))], axis)
        return self.convolution(x)


@pytest.mark.parametrize("axes", [(3, 2), (2, 3)])
def test_padding_by_two_concatenations(axes, backend):
    first, *more = [(torch.randn(1, 8, 4, 8),) for _ in range(3)]
    assert_matches(PaddedByConcatenation(axes), first, HALF, backend, more_inputs=more)


def test_maximum_of_a_negative_row(backend):
    x = torch.randn(4, 33)
    x[2] = -x[2].abs() - 1
    assert_matches(lambda x: x / x.amax(-1, keepdim=True), (x,), HALF, backend, operator=True)


@pytest.mark.parametrize(
    "convolution",
    [(256, 256, 3, 1, 1, 1, 256), (3, 32, 7, 4, 3), (9, 16, 3)],
    ids=["depthwise", "three_channels", "nine_channels"],
)
def test_convolution_of_awkward_channels(convolution, quick_backend):
    module, x = nn.Conv2d(*convolution), torch.randn(2, convolution[0], 19, 22)
    model = assert_matches(module, (x,), HALF, quick_backend, operator=True)
    model.set_weights(module.state_dict())  # as the checkpoint has them, whatever padding the kernel wants


def test_convolution_of_a_permuted_dynamic_batch(quick_backend):
    module = nn.Sequential(Function(lambda x: x.permute(1, 3, 0, 2)), nn.Conv2d(8, 16, 3, padding=1))
    first, *more = [(torch.randn(6, batch, 7, 8),) for batch in (2, 1, 5)]
    shapes = ({1: Dim("batch", min=1, max=5)},)
    assert_matches(module, first, HALF, quick_backend, dynamic_shapes=shapes, more_inputs=more)


@pytest.mark.parametrize(("dtype", "mean", "deviation"), [(HALF, 1000, 4), (torch.float32, 100, 0.01)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm(96),
        lambda: nn.GroupNorm(4, 16),
        lambda: nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 32)),
    ],
    ids=["layer", "group", "before_matmul"],
)
def test_norm_far_from_zero(make, dtype, mean, deviation, quick_backend):
    x = torch.randn(3, 16, 96) * deviation + mean
    assert_matches(randomize(make()), (x,), dtype, quick_backend, operator=True)


def test_empty_tensors(backend):
    assert_matches(lambda x: x.permute(2, 0, 1), (torch.randn(0, 4, 8),), HALF, backend)
    parts = [torch.randn(2, rows, 4) for rows in (0, 3, 2)]
    assert_matches(lambda *parts: torch.cat(parts, 1), parts, HALF, backend)


def test_sums_over_nothing(quick_backend):
    def sums(a, b):
        return a @ b, a.sum(1), (a > 0).any(1), (a > 0).all(1), a.softmax(1)

    assert_matches(sums, (torch.randn(3, 0), torch.randn(0, 8)), HALF, quick_backend)


def test_batch_of_zero(quick_backend):
    module = nn.Sequential(
        nn.Conv2d(8, 8, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, 8), nn.LayerNorm(8)
    )
    first, *more = [(torch.randn(batch, 8, 6, 6),) for batch in (2, 0, 1)]
    shapes = ({0: Dim("batch", min=0, max=4)},)
    assert_matches(randomize(module), first, HALF, quick_backend, dynamic_shapes=shapes, more_inputs=more)


def test_misaligned_and_transposed_inputs(backend):
    x = torch.randn(16, 64).half()
    model = assert_matches(nn.Linear(64, 32), (x,), HALF, backend)
    expected = model(x)
    on_gpu = ":" in backend["device"] and torch.cuda.is_available()
    for device in ["cpu", home_of(backend["device"])] if on_gpu else ["cpu"]:
        shifted = torch.empty(x.numel() + 1, dtype=HALF, device=device)[1:].view_as(x).copy_(x)
        assert shifted.data_ptr() % 4 == 2
        assert torch.equal(model(shifted).cpu(), expected)
        assert torch.equal(model(x.to(device).T.contiguous().T).cpu(), expected)


class Sum(nn.Module):
    def forward(self, left, right):
        return left + right


def test_inputs_that_do_not_fit(backend):
    def ones(batch, dtype=np.float32):
        return np.ones((batch, 4), dtype)

    axes = {0: Dim("batch", min=1, max=8)}
    examples = (torch.ones(1, 4), torch.ones(1, 4))
    fixed = ingot.compile(Sum(), examples, **backend)
    dynamic = ingot.compile(Sum(), examples, dynamic_shapes=(axes, axes), **backend)
    for model, inputs, message in [
        (fixed, (ones(3), ones(3)), r"'left'.*dimension 0.* 3.* 1"),
        (dynamic, (ones(9), ones(9)), r"'left'.*dimension 0 \(batch\) is 9.*1 to 8"),
        (dynamic, (ones(2), ones(3)), r"'right'.*dimension 0 \(batch\) is 3.*2"),
        (dynamic, (ones(2), ones(2, np.int32)), r"'right'.*int32.*float32"),
    ]:
        with pytest.raises(ingot.InputError, match=message):
            model(*inputs)


@pytest.mark.parametrize("bad", [10, -1, 2**40])
def test_token_outside_the_table(bad, backend):
    module, ids = nn.Sequential(), torch.tensor([[1, 9, 0]])
    module.add_module("words", nn.Embedding(10, 16))
    model = ingot.compile(module, (ids,), **backend)
    with pytest.raises(ingot.InputError, match="words"):
        model(torch.tensor([[1, bad, 0]]))
    assert torch.equal(model(ids), module(ids))


class FoldedAndStacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16))
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        x = self.stem(x).flatten(2).mT[:, None]
        return F.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x))


def test_weights_set_back_give_the_same_bits(quick_backend):
    a, b = randomize(FoldedAndStacked(), 1).half(), randomize(FoldedAndStacked(), 2).half()
    x = torch.randn(2, 8, 6, 6).half()
    model = ingot.compile(a, (x,), **quick_backend)
    first = model(x)
    model.set_weights(b.state_dict())
    assert torch.equal(model(x), ingot.compile(b, (x,), **quick_backend)(x))
    assert not torch.equal(model(x), first)
    model.set_weights(a.state_dict())
    assert torch.equal(model(x), first)


@pytest.mark.parametrize("example", [1, 2])
def test_branch_on_a_batch_of_one_is_never_the_wrong_one(example):
    module = Function(lambda x: x * 2 if x.shape[0] == 1 else x * 3)
    shapes = {"args": ({0: Dim("batch", min=1, max=4)},)}
    model = ingot.compile(module, (torch.ones(example, 3),), dynamic_shapes=shapes, target="cpu")
    for batch in (2, 3, 4):
        assert torch.equal(model(torch.ones(batch, 3)), torch.full((batch, 3), 3.0))
    with pytest.raises(ingot.InputError, match="batch != 1"):
        model(torch.ones(1, 3))


def test_example_of_batch_one_serves_every_batch(backend):
    module = nn.Sequential(nn.Flatten(), nn.Linear(24, 8))
    first, *more = [(torch.randn(batch, 4, 6),) for batch in (1, 2, 7)]
    shapes = ({0: Dim("batch", min=1, max=7)},)
    assert_matches(module, first, HALF, backend, dynamic_shapes=shapes, more_inputs=more)
