"""Tensors that are not plain memory work or are refused, wherever Ingot takes one."""

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor

import ingot
from small_graphs import affine, affine_graph, affine_weights, rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def model():
    return ingot.compile(affine_graph(), target="cpu")


def freed(x):
    x.untyped_storage().resize_(0)
    return x


def sharded(x):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        return DTensor.from_local(x, init_device_mesh("cpu", (1,)), [Shard(0)], run_check=False)
    finally:
        torch.distributed.destroy_process_group()


# Each gets a tensor that starts at its storage, and one that is a slice.
UNREADABLE = {
    "dtensor": (sharded, r"DTensor.*full_tensor\(\)"),
    "wrapper": (lambda x: TwoTensor(x, x), "TwoTensor"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x), "FakeTensor"),
    "meta": (lambda x: x.to("meta"), "meta device|neither on the host"),
    "sparse": (torch.Tensor.to_sparse, r"to_dense\(\)"),
    "csr": (torch.Tensor.to_sparse_csr, r"to_dense\(\)"),
    "mkldnn": (torch.Tensor.to_mkldnn, r"to_dense\(\)"),
    "quantised": (lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.qint8), r"dequantize\(\)"),
    "nested": (lambda x: torch.nested.as_nested_tensor(list(x)), "nested"),
    "conjugate": (lambda x: x.cfloat().conj(), "type|conj"),
    "zero": (
        lambda x: torch._efficientzerotensor((9, x.shape[1]))[x.storage_offset() > 0 :][:4],
        "no (memory|data)",
    ),
    "freed": (freed, "no (memory|data)"),
    "functional": (torch._to_functional_tensor, "no (memory|data)"),
    "batched": (lambda x: torch._C._functorch._add_batch_dim(x[None], 0, 1), "no memory"),
}


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_tensor_without_plain_memory_is_refused(model, kind, start):
    change, reason = UNREADABLE[kind]
    x, y = (change(torch.ones(5, width)[start : start + 4]) for width in (8, 4))
    with pytest.raises(ingot.InputError, match=f"input 'x'.*({reason})"):
        model(x)
    with pytest.raises(ingot.InputError, match=f"output 'y'.*({reason})"):
        model.run([torch.ones(4, 8)], out={"y": y})
    with pytest.raises(ingot.WeightError, match=rf"'fc\.weight'.*({reason})"):
        model.set_weights({"fc.weight": x})
    with pytest.raises(ingot.Error, match=reason):
        ingot.Graph().weight("w", x)
    assert_array_equal(model(rows(2))[0], affine(rows(2)))


@pytest.mark.parametrize("kind", ["wrapper", "sparse", "nested", "freed"])
def test_attention_refuses_them_too(kind):
    x = UNREADABLE[kind][0](torch.ones(3, 1, 4, 8)[1:])
    with pytest.raises(ingot.InputError):
        ingot.attention(x, x, x, device="cpu")


def test_subclasses_and_views_with_memory_work(model):
    class Tagged(torch.Tensor):
        pass

    x = torch.from_numpy(rows(3))
    for each in (x.as_subclass(Tagged), torch.nn.Parameter(x), torch._neg_view(-x)):
        assert_array_equal(model(each[1:])[0], affine(x[1:]))
    records = np.zeros((3, 8), [("tag", "u1"), ("value", "<f4")])
    records["value"] = rows(3)
    for each in (rows(3).astype(">f4"), records["value"]):
        assert_array_equal(model(each)[0], affine(rows(3)))


def test_an_output_that_would_be_copied_is_refused(model):
    for y in (torch._neg_view(torch.ones(2, 4)), np.ones((2, 4), ">f4"), np.float32(0)):
        with pytest.raises(ingot.InputError, match="output 'y' cannot be written in place"):
            model.run([rows(2)], out={"y": y})


def test_numpys_bfloat16():
    x, weight = rows(4).astype(ml_dtypes.bfloat16), affine_weights()["fc.weight"].astype(ml_dtypes.bfloat16)
    graph, y = ingot.Graph(), np.zeros((8, 4), ml_dtypes.bfloat16).T
    graph.output("y", graph.add(graph.input("x", "bfloat16", [4, 8]), graph.weight("w", weight)))
    model = ingot.compile(graph, target="cpu")
    model.run([x[::-1]], out=[y])
    assert_array_equal(y, x[::-1] + weight)
    model.set_weights({"w": x})
    model.run([x], out=[y])
    assert_array_equal(y, x + x)
