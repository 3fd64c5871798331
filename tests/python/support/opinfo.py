"""Runs the samples of PyTorch's own operator tests through Ingot."""

import contextlib
import dataclasses
import re

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import ingot
from accuracy import assert_accurate, converted
from ingot._compile import compile_with
from ingot._core.graph import supports_aten
from ingot._torch.lower import decompositions

# Importing them would forbid every later change to torch.backends.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db

# Their results are uninitialised or lie outside their operands, or only a GPU has them.
_NO_REFERENCE = re.compile(r"(new_)?empty|resize|as_strided|jiterator")
OPERATORS = {op.full_name: op for op in op_db if not _NO_REFERENCE.match(op.name)}

# Any other refusal is lost coverage. They are listed by operator and reason, as each release changes samples.
_EXPECTED_REFUSALS = {
    r".*(batch|instance)_norm.*": "training mode",
    r".*dropout.*|.*multi_head_attention_forward": "training mode",
    r".*scaled_dot_product_attention": "attention has dropout",
    r"_?native_\w+_norm\w*|.*adaptive_max_pool.d|.*flash_attention_for_cpu": "its result . is not supported",
    r".*\.batch_norm": "no axis 1 in a tensor of 1 dimensions",
    r"cdouble|cfloat|chalf": "type 'complex",
    r"repeat_interleave": "pass output_size",
    r".*one_hot": "pass num_classes",
    r".*(avg_pool.d|local_response_norm)": "needs floats, not int64",
}

_BATCH = 48  # samples to a model, since tracing costs more than compiling
# The rule for halves compares two rounding errors, which for a handful of elements is a matter of luck.
# Where one draw's error can dwarf the rest, as in a sharp softmax, a miss is judged again on many more.
_HALF_DRAWS, _MORE_HALF_DRAWS = 32, 1024
_OPEN_TIES = ("topk", "kthvalue")  # PyTorch does not say which of two equal elements they pick


def _joined(draws):
    return [torch.cat([x.flatten() for x in outputs]) for outputs in zip(*draws, strict=True)]


class Sample(nn.Module):
    """One call of an operator, as a module that takes the call's tensors."""

    def __init__(self, op, sample):
        super().__init__()
        self.op, self.text = op, f"{op.full_name}: {sample.summary()}"
        if op.name in _OPEN_TIES:
            sample.input = torch.randperm(sample.input.numel()).view_as(sample.input).to(sample.input.dtype)
        if op.name in ("sort", "argsort") and not sample.args:  # on some processors, long sorts reorder ties
            sample.kwargs.setdefault("stable", True)
        # Flattened, a torch.Size would come back as a tuple.
        call = (sample.input, *sample.args), sample.kwargs
        self.leaves, self.structure = pytree.tree_flatten(call, lambda x: isinstance(x, torch.Size))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.leaves = [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]

    def forward(self, tensors, wide=None):
        """`wide` replaces a narrower floating-point type among the arguments."""
        given = iter(tensors)
        leaves = [next(given) if leaf is torch.Tensor else leaf for leaf in self.leaves]
        leaves = [
            wide if wide and (leaf is torch.float16 or leaf is torch.float32) else leaf for leaf in leaves
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return [x for x in pytree.tree_leaves(self.op(*args, **kwargs)) if isinstance(x, torch.Tensor)]

    def redrawn(self):
        return [x * (1 - torch.rand(()).item() / 4) if x.is_floating_point() else x for x in self.tensors]

    def check(self, draws, results):
        """Holds the results for several draws of the tensors to the rule together."""
        own = exact = [self([x.clone() for x in draw]) for draw in draws]
        with contextlib.suppress(RuntimeError):  # it has no fp64 kernel
            exact = [self(converted(draw, torch.float64), torch.float64) for draw in draws]
        assert [[x.shape for x in each] for each in results] == [[x.shape for x in each] for each in own]
        for ours, theirs, truth in zip(*map(_joined, (results, own, exact)), strict=True):
            # Where PyTorch's own type overflows, there is no error to measure.
            with contextlib.suppress(AssertionError):
                torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
                continue
            assert_accurate(ours, theirs, truth, operator=True)


class Samples(nn.ModuleList):
    def forward(self, tensors, anchor):
        """A model without an input would return NumPy arrays."""
        return [sample(each) for sample, each in zip(self, tensors, strict=True)]


@dataclasses.dataclass
class Tally:
    passed: int = 0
    refused: list[str] = dataclasses.field(default_factory=list)
    wrong: list[str] = dataclasses.field(default_factory=list)

    def run(self, samples, backend, half_draws=_HALF_DRAWS):
        """A model that is refused is halved until the samples to blame stand alone."""
        draws, anchor = [[sample.tensors for sample in samples]], torch.zeros(1)
        if any(x.dtype == torch.float16 for x in pytree.tree_leaves(draws)):
            draws += [[sample.redrawn() for sample in samples] for _ in range(half_draws - 1)]
        try:
            model = compile_with(Samples(samples), (draws[0], anchor), **backend, choose=lambda names: 0)
            results = [model(draw, anchor) for draw in draws]
        except (ingot.CompileError, ingot.InputError) as error:
            if len(samples) == 1:
                is_expected = any(
                    re.fullmatch(name, samples[0].op.full_name) and re.search(reason, str(error))
                    for name, reason in _EXPECTED_REFUSALS.items()
                )
                (self.refused if is_expected else self.wrong).append(f"{samples[0].text}: {error}")
            else:
                self.run(samples[: len(samples) // 2], backend)
                self.run(samples[len(samples) // 2 :], backend)
            return
        for i, sample in enumerate(samples):
            try:
                sample.check([draw[i] for draw in draws], [result[i] for result in results])
                self.passed += 1
            except AssertionError as error:
                if len(draws) == _HALF_DRAWS:
                    self.run([sample], backend, _MORE_HALF_DRAWS)
                else:
                    self.wrong.append(f"{sample.text}: {error}")

    def add(self, samples, backend):
        for start in range(0, len(samples), _BATCH):
            self.run(samples[start : start + _BATCH], backend)
        return self

    def __str__(self):
        return f"{self.passed} passed, {len(self.refused)} refused, {len(self.wrong)} wrong"


class _Coverage(TorchDispatchMode):
    """Sees whether the importer has a row for each ATen operator of a call, or for each of its parts."""

    rules = dict(decompositions().items())  # noqa: RUF012
    is_complete = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not supports_aten(str(op)):
            if op in self.rules:
                with self:
                    if (result := self.rules[op](*args, **kwargs or {})) is not NotImplemented:
                        return result
            self.is_complete = False
        return op(*args, **kwargs or {})


def _is_supported(sample):
    with torch.inference_mode():  # where operators reach the mode whole
        tensors = [x.clone() for x in sample.tensors]
        with _Coverage() as coverage:
            results = sample(tensors)
    return coverage.is_complete and bool(results)


def samples_of(op, dtype, pick=list):
    """Of those that `pick` takes from the list of all, the ones that use only supported operators."""
    if not op.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(0)
    picked = pick(list(op.sample_inputs("cpu", dtype, set_seed=False)))
    return list(filter(_is_supported, (Sample(op, sample) for sample in picked)))
