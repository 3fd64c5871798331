"""Sizes and branches that depend on the data."""

import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import ingot
from accuracy import Function, assert_matches
from harness import CPU, randn


def assigned(x):
    y = x.clone()
    y[x > 0] = x[x > 0].flip(0)
    return y


def routed(x):
    rows = (x[:, 0] > 0).nonzero()[:, 0]
    return torch.zeros_like(x).index_add(0, rows, F.layer_norm(x[rows], (6,)) * 2)


def picked(x):
    return x[x[:, 0] > 0]


SELECTIONS = {
    "nonzero": lambda x: [(x > 0).nonzero(), torch.where(x > 0), x.masked_select(x[:1] > 0)],
    "reductions": lambda x: [x[x > 0].sum(), picked(x).mean(0), picked(x).prod(0), picked(x).amax(1)],
    "the_count_as_a_number": lambda x: x * picked(x).shape[0] + 1,
    "views": lambda x: [picked(x).flatten(), picked(x).t().flatten(), picked(x)[:3, 1:], picked(x)[1::2]],
    "joined": lambda x: [torch.cat([picked(x), x, x[x[:, 1] > 0]]), F.pad(picked(x), (1, 0, 2, 1), value=3)],
    "along_the_rows": lambda x: [picked(x).softmax(0), picked(x).cumsum(0), picked(x).t() @ picked(x)],
    "sorted": lambda x: [x[x > 0].sort(), x[x > 0].sort(descending=True)[0]],
    "twice": lambda x: picked(x)[picked(x) < 0.5],
    "assigned": assigned,
    "routed": routed,
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selections(name, backend):
    """With some, none and all of the elements selected."""
    if backend == {"target": "sm_80", "device": "emulator"}:
        pytest.skip("they need no kernel that only this target has")
    more = [(-randn(9, 6).abs(),), (randn(12, 6).abs(),), (randn(1, 6),)]
    shapes = ({0: Dim.AUTO(min=1, max=12)},)
    assert_matches(
        SELECTIONS[name], (randn(9, 6),), torch.float32, backend, dynamic_shapes=shapes, more_inputs=more
    )


def test_what_a_selection_must_satisfy_is_checked_in_the_run(backend):
    model = ingot.compile(Function(lambda x: x[x > 0].max()), (randn(5),), **backend)
    with pytest.raises(ingot.InputError, match=r"this data gives.*found_0 >= 1 for its max"):
        model(-torch.ones(5))
        model.synchronize()
    assert model(torch.tensor([-5.0, 1.0, 3.0, -1.0, 2.0])) == 3


def test_an_index_past_the_selected_elements_is_reported(backend):
    x = torch.tensor([1.0, -1.0, 2.0, -2.0])
    model = ingot.compile(Function(lambda x, i: x[x > 0][i]), (x, torch.tensor([0])), **backend)
    assert model(x, torch.tensor([-1])) == 2
    with pytest.raises(ingot.InputError, match="index"):
        model(x, torch.tensor([2]))
        model.synchronize()


def test_a_window_along_selected_elements_is_refused():
    module = Function(lambda x: F.avg_pool1d(F.pad(x[x > 0][None], (2, 2)), 3))
    with pytest.raises(ingot.CompileError, match="depends on"):
        ingot.compile(module, (randn(9),), **CPU)


def test_such_outputs_in_every_way_of_calling(tmp_path):
    x = torch.tensor([[1.0, -1.0, 2.0], [3.0, 4.0, -5.0]], dtype=torch.bfloat16)
    ingot.compile(Function(lambda x: (x[:, x[0] > 0], x + 1)), (x,), **CPU).save(tmp_path / "m.ingot")
    model = ingot.load(tmp_path / "m.ingot")
    assert [port.shape for port in model.outputs] == [(2, "<=3"), (2, 3)]
    room = torch.zeros_like(x)
    first, _ = model.run([x], out=[room, None])
    assert first.tolist() == [[1, 2], [3, -5]] and first.data_ptr() == room.data_ptr()
    neutral, _ = model(ingot.Tensor(x, "bfloat16", x.shape))
    assert torch.from_dlpack(neutral).equal(first)
    assert ingot.compile(Function(torch.nonzero), (x[0].float(),), **CPU)(np.float32([0, 1, 1])).tolist() == [
        [1],
        [2],
    ]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.then, self.otherwise = nn.Linear(6, 4), nn.Linear(6, 4)

    def forward(self, x):
        def inner(x):
            return torch.cond(
                x.shape[0] > 3, lambda x: self.then(x).relu(), lambda x: self.then(x).sin(), (x,)
            )

        return torch.cond(x.sum() > 0, inner, lambda x: F.softshrink(self.otherwise(x)), (x,))


def test_cond_on_data_and_on_sizes(backend):
    more = [(sign * randn(n, 6).abs(),) for n in (2, 7) for sign in (1, -1)]
    shapes = ({0: Dim("n", min=2, max=8)},)
    assert_matches(
        Branching(), (randn(5, 6),), torch.float32, backend, dynamic_shapes=shapes, more_inputs=more
    )


def test_the_branch_that_is_not_taken_does_not_fault(backend):
    def guarded(x, i):
        return torch.cond(i.max() < 4, lambda x, i: x[i], lambda x, i: x[:2] * 0, (x, i))

    x = torch.arange(1.0, 5.0)
    model = ingot.compile(Function(guarded), (x, torch.tensor([0, 1])), **backend)
    assert model(x, torch.tensor([1, 9])).tolist() == [0, 0]
    assert model(x, torch.tensor([1, 3])).tolist() == [2, 4]
    with pytest.raises(ingot.InputError, match="index"):
        model(x, torch.tensor([1, -9]))
        model.synchronize()


def test_what_a_branch_needs_of_a_selection_holds_only_where_it_is_taken(backend):
    def guarded(x):
        return torch.cond((x > 0).any(), lambda x: x[x > 0].min(), lambda x: x.sum(), (x,))

    assert_matches(guarded, (randn(9),), torch.float32, backend, more_inputs=[(-torch.ones(9),)])


def test_branches_of_different_shapes_are_refused():
    module = Function(lambda x: torch.cond(x.sum() > 0, lambda x: x[:2] + 1, lambda x: x + 1, (x,)))
    with pytest.raises(ingot.CompileError, match=r"float32\[2\] on one branch and float32\[5\]"):
        ingot.compile(module, (randn(5),), **CPU)


def test_a_python_branch_on_data_gets_its_line_and_the_remedy():
    with pytest.raises(ingot.CompileError, match=r"test_data_dependence.py:\d+.*torch\.cond"):
        ingot.compile(Function(lambda x: x if x.sum() > 0 else -x), (randn(5),), **CPU)


def test_the_line_of_a_branch_is_found_under_a_folder_named_torch(tmp_path):
    source = tmp_path / "torch/model.py"
    source.parent.mkdir()
    source.write_text("def function(x):\n    return x if x.sum() > 0 else -x\n")
    with pytest.raises(ingot.CompileError, match=r"model\.py:2, in function"):
        ingot.compile(Function(runpy.run_path(source)["function"]), (randn(3),), target="cpu")
