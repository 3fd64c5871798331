"""The calls that one model serves, and how a module is traced for them on flat tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from ..._compile import transcribe
from ..._core.graph import Graph
from ..._torch import patches
from .call import Call, is_size
from .complex_pairs import as_pairs
from .hoisting import Hoisting
from .survey import Axis, Shapes, Sizes


class _IntType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)

    def __call__(cls, *args: Any) -> Any:
        return args[0] if args and isinstance(args[0], torch.SymInt) else int(*args)


def _as_tensor(original: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(data, torch.SymInt) or args:
        return original(data, *args, **kwargs)
    return torch.full((), data, dtype=kwargs.get("dtype") or torch.int64, device=kwargs.get("device"))


@contextlib.contextmanager
def _sizes_kept_symbolic(module: nn.Module) -> Iterator[None]:
    """`int(length)` and `as_tensor(length)` would fix the text's length, so each prompt took a compile."""
    namespace = vars(sys.modules[type(module).__module__])
    namespace["int"] = _IntType("int", (int,), {})
    try:
        with patches.AS_TENSOR.applied(_as_tensor):
            yield
    finally:
        namespace.pop("int", None)


def _later_images(result: Any, source: int, destination: int) -> Any:
    """Moves the channels of all images but the first: they go on to another model, or to the next call."""
    leaves, structure = pytree.tree_flatten(result)
    moved = [x.movedim(source, destination) if getattr(x, "ndim", 0) > 3 else x for x in leaves[1:]]
    return pytree.tree_unflatten([*leaves[:1], *moved], structure) if moved else result


@dataclasses.dataclass(frozen=True)
class Form:
    """The inputs are an empty tensor as long as each integer that varies, the tensors, and the floats."""

    kind: tuple[Any, ...]
    shapes: Shapes
    example: Sizes  # which decides the side of each branch on sizes
    floats: tuple[float, ...] | None  # None if they are inputs
    fixed: tuple[int, ...] = ()  # as in `Survey`

    def has_constants_of(self, call: Call) -> bool:
        integers = zip(filter(is_size, call.leaves), self.shapes.sizes, strict=False)
        return (
            call.kind == self.kind
            and self.floats in (None, call.floats)
            and all(isinstance(size, Axis) or size == given for given, size in integers)
        )

    def positions(self, call: Call) -> list[int]:
        """For each input, the leaf that it is made of."""
        integers = zip((i for i, x in enumerate(call.leaves) if is_size(x)), self.shapes.sizes, strict=False)
        return [
            *(i for i, size in integers if isinstance(size, Axis)),
            *(i for i, x in enumerate(call.leaves) if isinstance(x, torch.Tensor)),
            *(i for i, x in enumerate(call.leaves) if type(x) is float and self.floats is None),
        ]

    def inputs(self, call: Call, device: torch.device) -> list[torch.Tensor]:
        def made(i: int) -> torch.Tensor:
            leaf = call.leaves[i]
            if is_size(leaf):
                return torch.empty(leaf, dtype=torch.uint8, device=device)
            if type(leaf) is float:  # filling, unlike copying from the host, does not wait for the GPU
                return torch.full((), leaf, dtype=torch.float32, device=device)
            tensor: torch.Tensor = leaf.detach().to(device)
            return (tensor.movedim(1, -1) if i in call.channels_last else tensor).contiguous()

        return list(map(made, self.positions(call)))

    @staticmethod
    def result(output: Any) -> tuple[Any, dict[str, Any]]:
        """What the module returns, and the arguments that it has written to."""
        returned, written = _later_images(output, -1, 1)
        return returned, written

    def _examples(self, call: Call, example: Sizes) -> tuple[list[torch.Tensor], list[dict[int, Any]]]:
        dims = {name: Dim(name, min=low, max=high) for name, (low, high) in self.shapes.ranges.items()}
        sizes = iter(zip(example, self.shapes.sizes, strict=True))
        axes = {i: [next(sizes)] for i, x in enumerate(call.leaves) if is_size(x)}
        for i, x in enumerate(call.leaves):
            own = [next(sizes) for _ in range(x.dim())] if isinstance(x, torch.Tensor) else axes.get(i, [])
            axes[i] = [own[0], *own[2:], own[1]] if i in call.channels_last else own

        @functools.cache
        def dim(axis: Axis) -> Any:
            root = dims[axis.dimension]
            scaled = root * axis.scale if axis.scale > 1 else root
            return scaled + axis.offset if axis.offset else scaled

        examples, dynamic = [], []
        for i in self.positions(call):
            leaf = call.leaves[i]
            dtype = torch.uint8 if is_size(leaf) else getattr(leaf, "dtype", torch.float32)
            examples.append(torch.empty([size for size, _ in axes[i]], dtype=dtype, device="cpu"))
            dynamic.append({at: dim(axis) for at, (_, axis) in enumerate(axes[i]) if isinstance(axis, Axis)})
        return examples, dynamic

    def trace(self, twin: nn.Module, call: Call, target: str) -> tuple[Sequence[Graph], dict[str, str]]:
        """The graph, after that of its hoisted work if there is any, and its metadata. Changes `twin`."""
        structure, positions = pytree.tree_structure(call.arguments), self.positions(call)

        def forward(inputs: list[torch.Tensor]) -> Any:
            leaves = list(call.leaves)
            for i, x in zip(positions, inputs, strict=True):
                if i in call.channels_last:
                    x = x.movedim(-1, 1).clone(memory_format=torch.contiguous_format)
                leaves[i] = x.shape[0] if is_size(leaves[i]) else x
            before, arguments = (pytree.tree_unflatten(leaves, structure) for _ in range(2))
            returned = type(twin).forward(twin, **arguments)
            written = {name: x for name, x in arguments.items() if not _is_same(x, before[name])}
            return _later_images((returned, written), 1, -1)

        vars(twin)["forward"] = forward
        examples, dynamic = self._examples(call, self.example)
        largest, _ = self._examples(call, self.shapes.largest())
        setups: list[Graph] = []
        kind = functools.partial(Hoisting, [positions.index(i) for i in self.fixed], largest, setups)
        # PyTorch would refuse a range over which the model branches. Ingot guards what the trace assumes.
        with as_pairs(twin), _sizes_kept_symbolic(twin), patches.CHECK_RANGES.applied(lambda *_, **__: None):
            graph, metadata, _ = transcribe(
                twin, (examples,), {}, (dynamic,), self.shapes.formulas, False, target, kind
            )
        return [*setups, graph], metadata


def _is_same(after: Any, before: Any) -> bool:
    (ours, structure), (theirs, earlier) = map(pytree.tree_flatten, (after, before))
    return structure == earlier and all(a is b for a, b in zip(ours, theirs, strict=True))
