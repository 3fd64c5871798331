"""The names that Ingot replaces in PyTorch and torchvision. These tests fail when one changes upstream."""

import builtins
import concurrent.futures
import inspect
import pkgutil
import re
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, ShapeEnv, statically_known_true
from torch.utils import _pytree as pytree

import ingot
from harness import WithWeights
from ingot._torch import patches

ALL = [x for x in pytree.tree_leaves(vars(patches).copy()) if isinstance(x, patches.Patch)]
# The leading parameters that a replacement names. The others pass their arguments on, or take none.
PARAMETERS = {
    patches.EVALUATE: "self sym_node",
    patches.EXPECT: "self file line",
    patches.PROVE: "x",
    patches.MIN_MAX: "args real_callable tensor_callable kwargs",
    patches.SAME_METADATA: "a",
    patches.LSTM_LAYER: "inp hidden",
    patches.JAGGED_ATTENTION: "query key value attn_mask dropout_p is_causal scale enable_gqa",
    patches.MULTISCALE_ROI_ALIGN: "x_filtered boxes output_size sampling_ratio scales mapper",
    **dict.fromkeys(patches.BATCHED_NMS, "boxes scores idxs iou_threshold"),
}


def name_of(patch):
    return f"{patch.owner}.{patch.name}"


def current(patch):
    if patch.owner.startswith("torchvision"):
        pytest.importorskip("torchvision")
    if patch.owner.startswith(("torch._C", "torch.cuda")) and not torch.cuda._is_compiled():
        pytest.skip("this PyTorch has no GPU support")
    return vars(pkgutil.resolve_name(patch.owner))[patch.name]


def compiled(function, *inputs, **options):
    """The first axis of each input is dynamic."""
    inputs = inputs or (torch.randn(4, 4),)
    shapes = {"inputs": ({0: Dim("n", min=2, max=9)},) * len(inputs)}
    return ingot.compile(WithWeights(function, ()), inputs, dynamic_shapes=shapes, target="cpu", **options)


def asks_about_sizes():
    def function(x):
        n = x.shape[0]
        torch._check(n < 100)
        statically_known_true(n > 1)
        answers = [n == 1, n != 1, n < 1, n <= 1, n > 1, n >= 1, bool(n), bool(n % 2)]
        return x * max(n, 1) * min(n, 1) * len([*answers, repr(n)])

    compiled(function)


def decomposes():
    if torch.__version__ < "2.16":
        pytest.skip("this PyTorch may not compare an output with its base")
    compiled(lambda x: F.softshrink(x).T)


def has_an_lstm():
    ingot.compile(nn.LSTM(4, 4).requires_grad_(False), (torch.randn(3, 2, 4),), target="cpu")


def has_its_ranges_checked():
    function, complaints = lambda x: x + 1 if x.shape[0] > 2 else x, []

    def lenient(check, *args, **kwargs):
        with pytest.raises(ConstraintViolationError) as raised:
            check(*args, **kwargs)
        complaints.append(str(raised.value))

    with patches.CHECK_RANGES.applied(lenient):
        shapes = {"inputs": ({0: Dim("n", max=9)},)}
        torch.export.export(WithWeights(function, ()), (torch.ones(4),), dynamic_shapes=shapes)
    assert re.search(r"^  - .*satisfy the generated guard 3 <= ", complaints[0], re.MULTILINE)


def makes_tensors():
    with patches.AS_TENSOR.applied(lambda original, data: original([data])):
        assert torch.as_tensor(1).shape == (1,)
    with patches.VIEW_AS_COMPLEX.applied(lambda _, real: real):
        assert not torch.view_as_complex(torch.ones(2)).is_complex()


def asks_about_gpus():
    if torch.cuda.is_initialized():
        pytest.skip("the driver has been started")
    compiled(lambda x: x + torch.cuda.is_current_stream_capturing())


def detects():
    from torchvision import ops

    def function(boxes, scores, classes):
        by_name = torch.cat([suppress(boxes, scores, classes, 0.5) for suppress in imported])
        return (
            by_name,
            ops.batched_nms(boxes, scores, classes, 0.5),
            ops.boxes.batched_nms(boxes, scores, classes, 0.5),
        )

    imported, pool = [ops.batched_nms], ops.MultiScaleRoIAlign(["a", "b"], 3, 2)
    for count in 4, 2000:  # torchvision chooses its method by their number
        inputs = torch.rand(count, 4), torch.rand(count), torch.zeros(count, dtype=torch.int64)
        ingot.compile(WithWeights(function, ()), inputs, target="cpu", check=False)
    module = WithWeights(lambda a, b, boxes: pool({"a": a, "b": b}, [boxes], [(16, 16)]), ())
    inputs = torch.randn(1, 2, 8, 8), torch.randn(1, 2, 4, 4), torch.rand(3, 4)
    ingot.compile(module, inputs, target="cpu", check=False)


SCENARIOS = {
    asks_about_sizes: [
        *(patches.EVALUATE, patches.EXPECT, patches.PROVE, patches.MIN_MAX, patches.TRACE),
        *patches.SYMINT.values(),
    ],
    decomposes: [patches.SAME_METADATA],
    has_an_lstm: [patches.LSTM_LAYER],
    has_its_ranges_checked: [patches.CHECK_RANGES],
    makes_tensors: [patches.AS_TENSOR, patches.VIEW_AS_COMPLEX],
    asks_about_gpus: [patches.USES_NVML, patches.COUNT_GPUS, patches.SET_DEVICE_GUARD, patches.IS_CAPTURING],
    detects: [*patches.BATCHED_NMS, patches.MULTISCALE_ROI_ALIGN],
}


def test_the_greatest_of_three_sizes_is_no_branch():
    model = compiled(lambda x: x * max(x.shape[0], 5, 0))
    assert [model(torch.ones(n, 4))[0, 0].item() for n in (2, 9)] == [5, 9]


def test_every_patch_has_a_test():
    assert {patch for used in SCENARIOS.values() for patch in used} | {patches.JAGGED_ATTENTION} == set(ALL)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_upstream_still_calls_what_is_patched(scenario, monkeypatch):
    originals, missed = {patch: current(patch) for patch in SCENARIOS[scenario]}, set(SCENARIOS[scenario])

    def spy(patch, variable):
        def get(default):
            if (replacement := variable.get(default)) is not default:
                missed.discard(patch)
            return replacement

        return types.SimpleNamespace(get=get, set=variable.set, reset=variable.reset)

    for patch in originals:
        monkeypatch.setattr(patch, "_replacement", spy(patch, patch._replacement))
    scenario()
    assert not list(map(name_of, missed))
    assert all(current(patch) is original for patch, original in originals.items())


def test_nested_tensors_still_reach_the_patched_attention(monkeypatch):
    calls, owner = [], pkgutil.resolve_name(patches.JAGGED_ATTENTION.owner)
    monkeypatch.setattr(owner, patches.JAGGED_ATTENTION.name, lambda q, *_, **__: calls.append(q) or q)
    x = torch.nested.nested_tensor([torch.randn(2, 1, 8)], layout=torch.jagged).transpose(1, 2)
    F.scaled_dot_product_attention(x, x, x)
    assert len(calls) == 1


@pytest.mark.parametrize("patch", PARAMETERS, ids=name_of)
def test_upstream_still_has_the_same_parameters(patch):
    expected = PARAMETERS[patch].split()
    assert list(inspect.signature(current(patch)).parameters)[: len(expected)] == expected


def test_the_larger_of_two_floats_from_sizes_is_no_branch():
    def function(x):
        n = x.shape[0]
        return x * max([n / 4, 5 / n]) + min(n / 2, 2.5, 12 / n)

    model = compiled(function)
    for x in torch.randn(2, 4), torch.randn(9, 4):
        torch.testing.assert_close(model(x), function(x))


def test_max_and_min_keep_their_meaning_in_a_branch_of_cond():
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y * max(y.shape[0], 3) + min(y.shape[0], 5), torch.cos, (x,))

    model = compiled(function, torch.rand(4, 4))
    torch.testing.assert_close(model(torch.ones(2, 4)), torch.full((2, 4), 5.0))
    torch.testing.assert_close(model(torch.ones(7, 4)), torch.full((7, 4), 12.0))


def test_a_branch_on_data_prints_no_graph(capfd):
    function = lambda x: x + 1 if x.sum().item() > 0 else x  # noqa: E731
    with pytest.raises(ingot.CompileError, match="depends on a tensor's data"):
        compiled(function)
    assert "def forward" not in capfd.readouterr().err
    with pytest.raises(RuntimeError, match="data-dependent"):
        torch.export.export(WithWeights(function, ()), (torch.ones(2),))
    assert "def forward" in capfd.readouterr().err


def test_threads_may_leave_a_patch_in_any_order():
    patch, entered, may_leave = patches.LSTM_LAYER, threading.Event(), threading.Event()
    original = current(patch)

    def second():
        with patch.applied(lambda _: "second"):
            entered.set()
            assert may_leave.wait(60)
            return current(patch)()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        with patch.applied(lambda _: "first"):
            answer = pool.submit(second)
            assert entered.wait(60) and current(patch)() == "first"
        may_leave.set()
        assert answer.result() == "second"
    assert current(patch) is original


def test_another_thread_gets_the_originals_during_a_trace():
    ops = pytest.importorskip("torchvision.ops")
    boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 2], [5, 5, 6, 6]])
    scores, classes = torch.tensor([1.0, 3, 2]), torch.zeros(3, dtype=torch.int64)
    environment, layer = ShapeEnv(), nn.ReLU()

    def elsewhere():
        assert max(scores) == 3 and layer(scores).equal(scores)
        size = environment.create_unbacked_symint()
        return ops.batched_nms(boxes, scores, classes, 0.5).tolist(), type(repr(size))

    def function(x):
        assert pool.submit(elsewhere).result() == ([1, 2], str)
        return x + 1

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(int).result()  # a thread that starts later may copy the context
        model = compiled(function, check=False)
    assert model(torch.zeros(2, 4)).eq(1).all()


def test_threads_compile_at_once():
    shared = nn.Sequential(nn.Linear(4, 4), nn.Softshrink()).eval()
    before = builtins.max, nn.Module.__call__, current(patches.EVALUATE)
    steps, start, x = (2, 3, 4, 5), threading.Barrier(4), torch.randn(7, 4)

    def work(step):
        start.wait()
        module = nn.Sequential(shared, WithWeights(lambda x: x + 1 if x.shape[0] % step else x - 1, ()))
        return ingot.compile(module, (x,), dynamic_shapes=({0: Dim("n", min=2, max=9)},), target="cpu")

    with concurrent.futures.ThreadPoolExecutor(len(steps)) as pool:
        models = list(pool.map(work, steps))
    assert (builtins.max, nn.Module.__call__, current(patches.EVALUATE)) == before
    # Each model guards its own branch, and no other's.
    for step, model in zip(steps, models, strict=True):
        for x in (torch.randn(size, 4) for size in range(2, 10)):
            if len(x) % step:
                torch.testing.assert_close(model(x), shared(x) + 1)
            else:
                with pytest.raises(ingot.InputError):
                    model(x)


def test_a_thread_that_holds_the_lock_can_compile_and_check():
    """As a backend of torch.compile does."""
    x = torch.randn(3, 4)
    with patches.tracer_lock():
        torch.testing.assert_close(compiled(torch.sin)(x), x.sin())
