"""Sorting, scattering and their kin, against PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ingot
from accuracy import Function, assert_matches
from harness import randn

torch.manual_seed(0)

x, source = randn(4, 6, 8), randn(4, 9, 8)
where = torch.randint(0, 6, (4, 9, 8))
rows, columns = torch.tensor([3, -1, 0, 0]), torch.tensor([[1], [-2], [5]])
ties = torch.randint(-3, 3, (5, 37)).float()
special = torch.tensor([[math.nan, 1.0, -math.inf, -0.0, math.inf, 0.0, math.nan, -2.0]])
tokens, starts = torch.randint(0, 9, (14,)), torch.tensor([0, 3, 3, 10])
REDUCTIONS = ["sum", "prod", "mean", "amin", "amax"]


def assigned(x, rows, columns):
    x = x.clone()
    x[rows[:3:2], :, columns] = x[0, :, 0]
    x[x > 1] = 7
    x[:, columns[:, 0]] += 1
    return x


ROWS = {
    "sort": (lambda x: [x.sort(stable=True, dim=d, descending=d == 0) for d in (0, 1)], ties),
    "sort_special": (lambda x: [x.sort(stable=True, descending=d) for d in (False, True)], special),
    "sort_integers": (lambda i: [i.argsort(stable=True), (i > 2).sort(stable=True, dim=1)], where),
    "topk": (lambda x: [x.topk(3), x.topk(2, 1, largest=False), x.topk(0), x.kthvalue(2, 1)], x),
    "running_extremes": (lambda x, s: [x.cummax(1), x.cummin(0), s.cummax(1)], ties, special),
    "search": (
        lambda x: [
            torch.searchsorted(x.sort()[0], x[:, :5], right=True),
            torch.bucketize(x, torch.arange(-2.0, 3.0)),
        ],
        ties,
    ),
    "scatter": (
        lambda x, i, s: [x.scatter(1, i, s), x.scatter(1, i[:2, :3, :5], 2.5), x.scatter_add(1, i, s)],
        *(x, where, source),
    ),
    "scatter_rows": (lambda x, i, s: x.scatter_add(1, i[:, :, :1].expand_as(s), s), x, where, source),
    "scatter_reduce": (
        lambda x, i, s: (
            [x.scatter_reduce(1, i, s, kind, include_self=False) for kind in REDUCTIONS]
            + [x.scatter_reduce(1, i, s, "mean")]
        ),
        *(x, where, source),
    ),
    "index_add": (
        lambda x, i, s: [x.index_add(1, i, s, alpha=2), x.index_fill(1, i[:2], 3)],
        *(x, where[0, :, 0], source),
    ),
    "index_put": (assigned, x, rows, columns),
    "accumulate": (lambda x, i: x.index_put((i,), x[:, :1], accumulate=True), x, rows),
    "masked_scatter": (lambda x, s: x.masked_scatter(x[0] > 0, s), x, source),
    "windows": (lambda x: [x.unfold(1, 3, 2), x.unfold(2, 4, 4), x.diagonal(1, 2, 0), x.diagonal(-9)], x),
    "bags": (
        lambda w, i, o: (
            [F.embedding_bag(i, w, o, mode=m, padding_idx=2) for m in ("sum", "mean", "max")]
            + [F.embedding_bag(i, w, o, mode="sum", per_sample_weights=w.flatten()[:14])]
        ),
        *(randn(9, 8), tokens, starts),
    ),
    "repeats": (lambda x, n: x.repeat_interleave(n, 0, output_size=6), x, torch.tensor([2, 0, 3, 1])),
}


@pytest.mark.parametrize("name", ROWS)
def test_operators(name, backend):
    if backend == {"target": "sm_80", "device": "emulator"}:
        pytest.skip("both targets render the same source")
    function, *inputs = ROWS[name]
    assert_matches(function, inputs, torch.float32, backend, operator=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_types(dtype, backend):
    def function(x, i, s):
        return x.scatter_add(1, i[:, :, :1].expand_as(s), s).relu(), x.sort(stable=True)

    assert_matches(function, (x, where, source), dtype, backend, operator=True)


def test_weights_are_sorted_when_they_are_set(backend):
    class Ranked(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(randn(3000))

        def forward(self, x):
            return x + self.weight.sort()[0]

    model = assert_matches(Ranked(), (randn(3000),), torch.float32, backend)
    assert len(model.kernels) <= 1


@pytest.mark.parametrize("bad", [-1, 6])
def test_scatter_reports_an_index_out_of_range(bad, backend):
    model = ingot.compile(Function(lambda x, i: x.scatter(1, i, 1.0)), (x, where), **backend)
    with pytest.raises(ingot.InputError, match="index"):
        model(x, where.where(where != 2, bad))
        model.synchronize()
    assert model(x, where).equal(x.scatter(1, where, 1.0))


def whole(*shape):
    """Sums of these are exact, so their order cannot matter."""
    return torch.randint(-4, 5, shape).half()


FEW_UPDATES = {
    "index_add": (
        lambda x, i, s: x.index_add(0, i, s),
        whole(70, 24),
        torch.randint(70, (300,)),
        whole(300, 24),
    ),
    "index_copy": (
        lambda x, i, s: x.index_copy(0, i, s),
        whole(9, 520),
        torch.randperm(9)[:5],
        whole(5, 520),
    ),
    "scatter": (lambda x, i, s: x.scatter(1, i, s), whole(3, 264), torch.randint(264, (3, 70)), whole(3, 70)),
    "scatter_add": (
        lambda x, i, s: x.scatter_add(1, i, s),
        whole(2, 37),
        torch.randint(3, (2, 290)),
        whole(2, 290),
    ),
    "index_put": (
        lambda x, i, s: x.index_put((i[0], i[1]), s, accumulate=True),
        *(whole(5, 7, 3), torch.randint(-5, 5, (2, 40), dtype=torch.int32), whole(40, 3)),
    ),
}


@pytest.mark.parametrize("name", FEW_UPDATES)
def test_few_updates_take_one_launch(name, backend):
    function, *inputs = FEW_UPDATES[name]
    model = ingot.compile(Function(function), tuple(inputs), **backend)
    assert len(model.kernels) <= 1
    assert model(*inputs).equal(function(*inputs))


def test_few_updates_of_dynamic_sizes(backend):
    def function(x, i, s):
        return x.index_add(0, i, s), x.long().index_add(0, i, s.long())

    calls = [(whole(r, 8), torch.randint(r, (n,)), whole(n, 8)) for r, n in ((40, 50), (2, 600), (90, 0))]
    count = Dim("n", min=0, max=600)
    dynamic = (({0: Dim("rows", min=2, max=90)}, {0: count}, {0: count}),)
    model = ingot.compile(Function(function), calls[0], dynamic_shapes=dynamic, **backend)
    for inputs in calls:
        torch.testing.assert_close(model(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("bad", [-6, 5, 1 << 32])
def test_index_put_checks_each_side(bad, backend):
    """Some of these would make a row that is in range."""
    function, x, index, updates = FEW_UPDATES["index_put"]
    index = torch.full((2, 40), 2)
    model = ingot.compile(Function(function), (x[:, :5], index, updates), **backend)
    index[1, 33] = bad
    out = torch.zeros(5, 5, 3).half()
    with pytest.raises(ingot.InputError, match="out of range"):
        model.run([x[:, :5], index, updates], out=[out])
    assert backend["target"] == "cpu" or out.isnan().all()
