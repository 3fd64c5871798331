"""Reads a module's examples and `dynamic_shapes`, and makes the tensors that it is traced on."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from keyword import iskeyword
from typing import Any

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from .._runtime.errors import CompileError, InputError
from .._runtime.strides import Order, order_of, strides_for
from .._runtime.tensors import is_nested, jagged_axis, same_sequences
from .nodes import example_of


def axis_specs(value: Any, spec: Any) -> Iterator[tuple[torch.Tensor, dict[int, Any]]]:
    """Each tensor in `value`, with what its part of `dynamic_shapes` says of its axes."""
    if not isinstance(spec, (Mapping, list, tuple)):
        return
    if isinstance(value, torch.Tensor):
        pairs = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
        yield value, {axis: dim for axis, dim in pairs if isinstance(axis, int) and 0 <= axis < value.dim()}
    elif isinstance(value, Mapping) and isinstance(spec, Mapping):
        for key, item in value.items():
            # The names that **kwargs collects may be listed at the top.
            yield from axis_specs(item, spec.get(key, spec if isinstance(item, Mapping) else None))
    else:
        items = pytree.tree_leaves(value, is_leaf=lambda item: item is not value)
        for item, item_spec in zip(items, spec, strict=False):
            if item is not value:
                yield from axis_specs(item, item_spec)


def example_size(size: int, dim: Any) -> int:
    """A trace takes an example's 0 or 1 for a constant, so dynamic sizes are traced at 2 or more."""
    if not isinstance(dim, Dim):
        return max(size, 2) if getattr(dim, "type", None) == Dim.DYNAMIC.type else size
    root = getattr(dim, "root", dim)
    if root.max < 2 or size < dim.min:
        return size
    return max(size, int(dim.fn(2)) if hasattr(dim, "fn") else 2)


def smallest_size(size: int, dim: Any) -> int:
    """The least above 0 that an axis may have, whose example has this size."""
    if not isinstance(dim, Dim):
        return size if dim is None or dim == Dim.STATIC or isinstance(dim, int) else min(size, 2)
    least = max(getattr(dim, "root", dim).min, 1)
    return int(dim.fn(least) if hasattr(dim, "fn") else least)


def memory_order(tensor: torch.Tensor) -> Order:
    return order_of(*([example_of(each) for each in sizes] for sizes in (tensor.shape, tensor.stride())))


def laid_out(tensor: torch.Tensor, shape: Sequence[int], order: Order) -> torch.Tensor:
    return tensor.new_empty_strided(shape, strides_for(shape, order))


def stand_in(tensor: torch.Tensor, shape: Sequence[int], keeps_strides: bool) -> torch.Tensor:
    if keeps_strides:
        is_same = list(shape) == list(tensor.shape)
        return (
            tensor.new_empty_strided(shape, tensor.stride())
            if is_same
            else laid_out(tensor, shape, memory_order(tensor))
        )
    return torch.empty_permuted(shape, stored_order(tensor), dtype=tensor.dtype, device=tensor.device)


def stored_order(tensor: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost. Only channels-last counts: other orders are likely accidents."""
    axes = list(range(tensor.dim()))
    if tensor.dim() not in (4, 5):
        return axes
    _, channel, *sides = (example_of(stride) or 0 for stride in tensor.stride())
    return [0, *axes[2:], 1] if channel == 1 < sides[-1] and sides == sorted(sides, reverse=True) else axes


def as_dynamic_shapes(leaves: Sequence[Any], dims: Sequence[Mapping[int, Any]]) -> Any:
    dynamic_shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for leaf, axes in zip(leaves, dims, strict=True):
        if isinstance(leaf, torch.Tensor):
            dynamic_shapes[leaf] = axes
    return dynamic_shapes


def name_keywords(module: torch.nn.Module, bound: inspect.BoundArguments, shapes: Any) -> Any:
    """PyTorch 2.11 takes no `dynamic_shapes` for a call in which **kwargs collects something. So `forward`
    gets a signature that names those arguments, until `preserved` ends. Gives the `dynamic_shapes` for it."""
    parameters = list(bound.signature.parameters.values())
    last = parameters.pop() if parameters else None
    names = bound.arguments.get(last.name, {}) if last and last.kind == last.VAR_KEYWORD else {}
    if (
        shapes is None
        or not last
        or not names
        or not all(x.isidentifier() and not iskeyword(x) for x in names)
    ):
        return shapes
    if isinstance(shapes, (list, tuple)) and len(shapes) == len(bound.arguments):
        shapes = dict(zip(bound.arguments, shapes, strict=True))
    if isinstance(shapes, Mapping) and last.name in shapes:
        inner = shapes[last.name] or dict.fromkeys(names)
        if not isinstance(inner, dict) or inner.keys() != names.keys():
            raise CompileError(f"dynamic_shapes must give '**{last.name}' a dict with the keys {list(names)}")
        shapes = {name: spec for name, spec in shapes.items() if name != last.name} | inner
    forward = module.forward
    named: Any = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))
    collected = [inspect.Parameter(name, last.KEYWORD_ONLY) for name in names]
    named.__signature__ = bound.signature.replace(parameters=parameters + collected)
    module.forward = named
    return shapes


@dataclasses.dataclass(frozen=True)
class Jagged:
    """Nested tensors among the examples. The module is traced on padded ones, and a pass packs the graph."""

    axes: dict[int, int]  # by flat position among the inputs
    name: str  # of the jagged dimension
    offsets_type: torch.dtype


def pad_examples(leaves: list[Any], specs: list[dict[int, Any]], dims: Mapping[str, Any]) -> Jagged | None:
    """Replaces the nested tensors in `leaves`, and gives their entries of `specs` the same two `Dim`s."""
    try:
        axes = {i: jagged_axis(f"input {i}", x) for i, x in enumerate(leaves) if is_nested(x)}
    except InputError as error:
        raise CompileError(str(error)) from None
    if not axes:
        return None
    first = leaves[min(axes)]
    if not all(same_sequences(first, leaves[i]) for i in axes):
        raise CompileError(
            "the nested tensors have different offsets, and a model has one jagged dimension; take values "
            "and offsets as separate inputs, and pass them to ingot.attention"
        )
    given = next((dim for i, axis in axes.items() if isinstance(dim := specs[i].get(axis), Dim)), None)
    name = given.__name__ if given else "jagged"
    longest = given.max if given else max(first.offsets().diff().tolist(), default=0)
    match dims.get(name):
        case (int(), int(most)):
            longest = min(most, longest) if given else most
    # PyTorch takes a jagged size to be at least 2 in comparisons, whatever the sequences' lengths.
    length = Dim(name, min=2, max=max(longest, 3) if longest < 2**62 else None)
    batch = next((specs[i][0] for i in axes if specs[i].get(0)), None)
    for i, axis in axes.items():
        shape = [2 if at == axis else size for at, size in enumerate(leaves[i].shape)]
        leaves[i] = torch.empty(shape, dtype=leaves[i].dtype, device=leaves[i].device)
        specs[i] = {**specs[i], 0: batch, axis: length}
    return Jagged(axes, name, first.offsets().dtype)
