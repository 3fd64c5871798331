"""A function of inputs and weights as a test of the compiler."""

import functools
import math

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from accuracy import assert_accurate, converted
from ingot._compile import compile_with
from ingot._runtime.model import plan_of

CPU = {"target": "cpu"}
UNTIMED = {"target": "sm_90", "choose": lambda names: 0}  # for tests that only look at the kernels


def randn(*shape):
    return torch.randn(shape)


class WithWeights(nn.Module):
    def __init__(self, function, weights):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(nn.Parameter(weight, requires_grad=False) for weight in weights)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


class Case:
    def __init__(self, function, inputs, weights=(), dtype=torch.float16, dynamic=None):
        self.function, self.dtype = function, dtype
        self.inputs, self.weights = converted((tuple(inputs), tuple(weights)), dtype)
        self.dynamic_shapes = dynamic and {"inputs": tuple(dynamic)}

    def compile(self, backend, **options):
        module = WithWeights(self.function, self.weights)
        return compile_with(module, self.inputs, dynamic_shapes=self.dynamic_shapes, **backend, **options)

    def references(self, inputs):
        """PyTorch's result in the type under test, and in fp64."""
        arguments = (*inputs, *self.weights)
        return self.function(*arguments), self.function(*converted(arguments, torch.float64))

    def check(self, backend, candidate=None, uses=None, more=(), **options):
        """`uses` is a part of a kernel's name. Without a `candidate`, the cost model chooses."""
        choose = (lambda names: names.index(candidate)) if candidate else (lambda names: 0)
        model = self.compile(backend, choose=choose, **options)
        if uses := uses or candidate:
            assert any(f"_{uses}" in kernel.name for kernel in model.kernels), model.kernels
        for inputs in (self.inputs, *(converted(tuple(others), self.dtype) for others in more)):
            assert_accurate(model(*inputs), *self.references(inputs), operator=True)
        return model

    def check_every_candidate(self, backend):
        """Returns how many there are."""
        references, names, failures = self.references(self.inputs), [None], {}
        accurate = []  # most candidates give the same bits, and judging a large result takes a second

        def choose(index, offered):
            names[:] = max(names, offered, key=len)
            return min(index, len(offered) - 1)

        for index, _ in enumerate(names):
            model = self.compile(backend, choose=functools.partial(choose, index))
            result = model(*self.inputs)
            bits = [leaf.contiguous().flatten().view(torch.uint8) for leaf in tree_leaves(result)]
            if any(all(map(torch.equal, bits, known)) for known in accurate):
                continue
            try:
                assert_accurate(result, *references, operator=True)
                accurate.append(bits)
            except AssertionError as error:
                failures[names[index]] = str(error)
        assert not failures
        return len(names)


def launches_of(model):
    """The kernels' names, without their prefix, in the order of a run at the largest sizes."""
    return [each["name"].removeprefix("ingot_") for each in plan_of(model).launches_at({})]


def work_of(model):
    """The first word of each launch, such as "matmul"."""
    return [name.split("_")[0] for name in launches_of(model)]


def weight(*shape):
    return randn(*shape) / math.sqrt(math.prod(shape[1:]))
