"""set_weights, on weights that the compiler folds, stacks and ties."""

import copy
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_array_equal
from torch import nn

import ingot
from small_graphs import affine, affine_graph, affine_weights, place, rows


class Folded(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.q, self.k, self.v, self.tied = (nn.Linear(8, 8) for _ in range(4))
        self.tied.weight = self.v.weight
        self.register_buffer("offset", torch.arange(8.0), persistent=False)
        for tensor in (self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1.5)
        self.eval()

    def forward(self, x):
        x = self.norm(self.conv(x)).relu().flatten(2).transpose(1, 2)
        return self.tied(self.q(x) * self.k(x) + self.v(x)) + self.offset


IMAGE = torch.linspace(-1, 1, 150).view(2, 3, 5, 5)


def assert_computes(model, module):
    torch.testing.assert_close(model(IMAGE), module(IMAGE).detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_there_and_back_again_gives_the_same_bits(backend, precision):
    a, b = Folded(0), Folded(1)
    model = ingot.compile(a, (IMAGE,), precision=precision, **backend)
    first = model(IMAGE)
    model.set_weights({name: place(tensor, model) for name, tensor in b.state_dict().items()})
    assert torch.equal(model(IMAGE), ingot.compile(b, (IMAGE,), precision=precision, **backend)(IMAGE))
    assert not torch.equal(model(IMAGE), first)
    model.set_weights(a.state_dict())
    assert torch.equal(model(IMAGE), first)


def test_each_weight_can_be_set_alone(backend):
    module = Folded(0)
    model = ingot.compile(module, (IMAGE,), **backend)
    for name, tensor in Folded(1).state_dict().items():
        module.load_state_dict({name: tensor}, strict=False)
        model.set_weights({name: tensor})
        assert_computes(model, module)


def test_the_model_keeps_its_own_copy(backend):
    module = Folded(0)
    model, original = ingot.compile(module, (IMAGE,), **backend), copy.deepcopy(module)
    model.set_weights({"q.weight": module.q.weight})
    for tensor in module.state_dict().values():
        tensor.zero_()
    model.set_weights({"norm.bias": original.norm.bias, "k.weight": original.k.weight})
    assert_computes(model, original)


def test_weights_from_the_device_are_kept_for_later_updates_and_files(backend, tmp_path):
    module = Folded(1)
    model = ingot.compile(Folded(0), (IMAGE,), **backend)
    given = {name: place(tensor.clone(), model) for name, tensor in module.state_dict().items()}
    given["q.weight"] = given["q.weight"].t().contiguous().t()
    given["k.weight"] = given["k.weight"].double()
    module.q.bias.data = module.q.bias.detach().half().float()
    given["q.bias"] = given["q.bias"].half()
    model.set_weights(given)
    for tensor in given.values():
        tensor.zero_()
    model.set_weights({"norm.bias": place(module.norm.bias, model), "v.bias": module.v.bias})
    assert_computes(model, module)
    model.save(tmp_path / "m.ingot")
    assert_computes(ingot.load(tmp_path / "m.ingot", device=backend["device"]), module)


@pytest.mark.gpu
def test_an_update_waits_for_the_stream_that_makes_its_tensors():
    layer, x = nn.Linear(64, 64).cuda(), torch.ones(1, 64, device="cuda")
    model, weight = ingot.compile(layer, (x,)), torch.zeros(64, 64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        model.set_weights({"weight": weight.fill_(2)})
    torch.testing.assert_close(model(x)[0], layer.bias.detach() + 128)


@pytest.mark.gpu
def test_a_capture_may_follow_an_update_from_the_gpu():
    """The model's copy of the weight moves to the host meanwhile."""
    layer, ids = nn.Embedding(1 << 16, 512, device="cuda"), torch.tensor([3, 60000], device="cuda")
    model, weight = ingot.compile(layer, (ids,)), torch.randn(1 << 16, 512, device="cuda")
    graph = torch.cuda.CUDAGraph()
    model.set_weights({"weight": weight})
    with torch.cuda.graph(graph):
        result = model(ids)
        time.sleep(0.5)
    graph.replay()
    assert torch.equal(result, weight[ids])


def test_a_bad_update_lists_every_problem_and_changes_nothing(backend):
    module = Folded(0)
    model = ingot.compile(module, (IMAGE,), **backend)
    update = {
        "q.bias": torch.zeros(8),
        "q.weight": torch.zeros(8, 9),
        "k.wieght": torch.zeros(8, 8),
        "k.bias": torch.zeros(8, dtype=torch.int64),
        "v.weight": torch.zeros(8, 8),
        "tied.weight": torch.ones(8, 8),
        "offset": torch.zeros(8),
    }
    with pytest.raises(ingot.WeightError) as caught:
        model.set_weights(update)
    for problem in (
        "'q.weight' has shape [8, 9], but the model needs [8, 8]",
        "'k.wieght' is unknown (the nearest name is 'k.weight')",
        "'k.bias' has type int64, but the model needs float32",
        "'tied.weight' and 'v.weight' are tied, but their values differ",
        "'offset' was fixed at compile time",
    ):
        assert problem in str(caught.value)
    for not_weights in ({"q.bias": [0.0] * 8}, {"q.bias": torch.zeros(8, device="meta")}, {0: IMAGE}, module):
        with pytest.raises(ingot.WeightError):
            model.set_weights(not_weights)
    assert_computes(model, module)


def test_a_file_without_weights_keeps_its_constants(backend, tmp_path):
    ingot.compile(Folded(0), (IMAGE,), **backend).save(tmp_path / "m.ingot", weights=False)
    model, module = ingot.load(tmp_path / "m.ingot", device=backend["device"]), Folded(1)
    safetensors.torch.save_model(module, tmp_path / "weights.safetensors")
    model.set_weights(tmp_path / "weights.safetensors")
    (tmp_path / "weights.safetensors").write_bytes(b"")
    model.set_weights({"norm.bias": module.norm.bias})
    assert_computes(model, module)


def test_unset_weights_are_listed_until_all_are_set(backend, tmp_path):
    ingot.compile(affine_graph(), **backend).save(tmp_path / "m.ingot", weights=False)
    model, weights = ingot.load(tmp_path / "m.ingot", device=backend["device"]), affine_weights(1)
    message = r"^2 weights are not set: 'fc.weight' \[4, 8\], 'fc.bias' \[4\]; pass them to set_weights$"
    with pytest.raises(ingot.WeightError, match=message):
        model(rows(1))
    model.set_weights({"fc.bias": weights["fc.bias"]})
    with pytest.raises(ingot.WeightError, match=r"1 weight is not set: 'fc.weight' \[4, 8\]"):
        model(rows(1))
    model.set_weights({"fc.weight": np.asfortranarray(weights["fc.weight"])})
    assert_array_equal(model(rows(2))[0], affine(rows(2), weights))


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("declared", FLOATS)
def test_floats_are_converted_as_pytorch_converts_them(declared, tmp_path):
    ties = torch.tensor(
        [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 2**-25, 3 * 2**-25, 65519, 65520, -torch.inf, -0.0]
    )
    values = torch.cat([ties, torch.linspace(-95, 85, 4000).exp()])
    graph = ingot.Graph()
    graph.output("w", graph.weight("w", torch.zeros(len(values), dtype=declared)))
    model = ingot.compile(graph, target="cpu")
    for given in FLOATS:
        model.set_weights({"w": values.to(given)})
        model.save(tmp_path / "m.ingot")
        saved = safetensors.torch.load_file(tmp_path / "m.ingot")["w"]
        assert torch.equal(saved.view(torch.uint8), values.to(given).to(declared).view(torch.uint8))


class Viewing(nn.Module):
    def __init__(self, view, as_buffer=False):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 4).t())
        if as_buffer:
            self.register_buffer("view", view(self.weight.detach()), persistent=False)
        else:
            self.view = view(self.weight.detach())

    def forward(self, x):
        return self.view * x


@pytest.mark.parametrize("as_buffer", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda w: w,
        lambda w: w.t(),
        lambda w: w[1:, 1::2],
        lambda w: w[3, 5],
        lambda w: w.diagonal(1),
        lambda w: w.t().view(2, 3, 4).permute(2, 0, 1)[1:],
        lambda w: w[2, :, None].expand(6, 3),
    ],
)
def test_a_view_of_a_weight_follows_it(view, as_buffer):
    module, other, x = Viewing(view, as_buffer), Viewing(view), torch.randn(1)
    model = ingot.compile(module, (x,), target="cpu")
    assert model(x).equal(module(x))
    model.set_weights(other.state_dict())
    assert model(x).equal(other(x))


def test_a_view_of_a_meta_weight_follows_it():
    with torch.device("meta"):
        model = ingot.compile(Viewing(torch.t, as_buffer=True), (torch.empty(1),), target="cpu")
    module, x = Viewing(torch.t), torch.randn(1)
    model.set_weights(module.state_dict())
    assert model(x).equal(module(x))


@pytest.mark.parametrize("view", [lambda w: w.view(torch.int32), lambda w: w.unfold(0, 3, 1)])
def test_other_sharing_with_a_weight_is_refused(view):
    with pytest.raises(ingot.CompileError, match=r"'view' shares memory with the weight 'weight'.*clone"):
        ingot.compile(Viewing(view), (torch.randn(1),), target="cpu")
