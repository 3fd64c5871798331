"""Exports a module, and finds out which of its branches depended on sizes.

torch.export's own guards will not do. By default they hide `if batch == 1`, since it assumes that no size is 1.
With `backed_size_oblivious` they show it, but among dozens that its stride computations raise, and these make
it refuse BERT with a dynamic batch. So the branches are recorded here as they are taken. What an operator
assumes of sizes is derived again when it is imported.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.utils import _pytree as pytree

from ._errors import CompileError

_MAX_BRANCHES_TRIED = 3  # each one doubles the number of traces
_SYMBOLIC = (torch.SymBool, torch.SymInt, torch.SymFloat)


@dataclasses.dataclass
class Branch:
    condition: SymNode
    taken: bool


@contextlib.contextmanager
def recorded_branches(forced: Mapping[str, bool] | None = None) -> Iterator[dict[str, Branch]]:
    """Collects each condition on sizes that traced code tests, by its text. Those in `forced` get that answer."""
    branches: dict[str, Branch] = {}
    decide: Any = SymNode.guard_bool

    def record(node: SymNode, file: str, line: int) -> bool:
        # Inside an operator the tracer is off, and nothing decided there reaches the graph.
        if get_proxy_mode() is None or not node.expr.free_symbols:
            return bool(decide(node, file, line))
        text = str(node.expr)
        taken = forced[text] if forced and text in forced else bool(decide(node, file, line))
        branches.setdefault(text, Branch(node, taken))
        return taken

    SymNode.guard_bool = record  # type: ignore[method-assign,assignment]
    try:
        yield branches
    finally:
        SymNode.guard_bool = decide  # type: ignore[method-assign]


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Whatever PyTorch or the user's own code raises becomes a CompileError."""
    try:
        yield
    except Exception as error:
        raise CompileError(f"cannot {action}: {type(error).__name__}: {error}") from error


def _axis_specs(value: Any, spec: Any) -> Iterator[tuple[torch.Tensor, dict[int, Any]]]:
    """Each tensor in `value`, with what its part of `dynamic_shapes` says of its axes."""
    if not isinstance(spec, (Mapping, list, tuple)):
        return
    if isinstance(value, torch.Tensor):
        pairs = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
        yield value, {axis: dim for axis, dim in pairs if isinstance(axis, int) and 0 <= axis < value.dim()}
    elif isinstance(value, Mapping) and isinstance(spec, Mapping):
        for key, item in value.items():
            # The names that **kwargs collects may be listed at the top.
            yield from _axis_specs(item, spec.get(key, spec if isinstance(item, Mapping) else None))
    else:
        items = pytree.tree_leaves(value, is_leaf=lambda item: item is not value)
        for item, item_spec in zip(items, spec, strict=False):
            if item is not value:
                yield from _axis_specs(item, item_spec)


def _example_size(size: int, dim: Any) -> int:
    """A trace takes an example's 0 or 1 for a constant, so dynamic sizes are traced at 2 or more."""
    if not isinstance(dim, Dim):
        return max(size, 2) if getattr(dim, "type", None) == Dim.DYNAMIC.type else size  # type: ignore[attr-defined]
    root = getattr(dim, "root", dim)
    if root.max < 2 or size < dim.min:
        return size
    return max(size, int(dim.fn(2)) if hasattr(dim, "fn") else 2)


def _stand_in(tensor: torch.Tensor, specs: Mapping[int, Any]) -> torch.Tensor:
    shape = [_example_size(size, specs.get(axis)) for axis, size in enumerate(tensor.shape)]
    return torch.empty_permuted(shape, stored_order(tensor), dtype=tensor.dtype, device=tensor.device)


def stored_order(tensor: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost. Only channels-last counts: any other order is likely an accident."""
    if tensor.dim() != 4:
        return list(range(tensor.dim()))
    # Reading hints, unlike comparing sizes, adds no guard.
    strides = [stride if isinstance(stride, int) else stride.node.hint or 0 for stride in tensor.stride()]
    return [0, 2, 3, 1] if strides[1] == 1 < strides[3] <= strides[2] else [0, 1, 2, 3]


def _same_program(a: ExportedProgram, b: ExportedProgram) -> bool:
    def same_constant(x: Any, y: Any) -> bool:
        return x is y or (not x.is_meta and x.dtype == y.dtype and torch.equal(x, y))

    def code(program: ExportedProgram) -> list[str]:
        return [module.code for module in program.graph_module.modules() if hasattr(module, "code")]

    return (
        code(a) == code(b)
        and a.graph_signature == b.graph_signature
        and a.call_spec == b.call_spec
        and all(same_constant(value, b.constants[name]) for name, value in a.constants.items())
    )


class Export:
    """A module's program, the branches that it took, and the `Dim`s of each flat input."""

    def __init__(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
    ) -> None:
        with explained(f"call {type(module).__name__}.forward with these example arguments"):
            self.signature = inspect.signature(module.forward)
            self.signature.bind(*args, **kwargs)
        with explained("read dynamic_shapes"):
            if hasattr(dynamic_shapes, "dynamic_shapes"):  # ShapesCollection or AdditionalInputs
                dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
            # One tensor given for two inputs would be traced as one input.
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            bound = dict(self.signature.bind(*args, **kwargs).arguments)
            specs = {id(tensor): axes for tensor, axes in _axis_specs(bound, dynamic_shapes)}
            self.dims = [specs.get(id(leaf), {}) for leaf in pytree.tree_leaves((args, kwargs))]
            self._examples = pytree.tree_map_only(
                torch.Tensor, lambda tensor: _stand_in(tensor, specs.get(id(tensor), {})), (args, kwargs)
            )
        self._module, self._dynamic_shapes = module, dynamic_shapes
        with explained(f"trace {type(module).__name__} with torch.export"):
            self.program, self.branches = self._trace()

    def _trace(self, forced: Mapping[str, bool] | None = None) -> tuple[ExportedProgram, dict[str, Branch]]:
        with torch.no_grad(), recorded_branches(forced) as branches:
            program = torch.export.export(
                self._module,
                *self._examples,
                dynamic_shapes=self._dynamic_shapes,
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        # These assertions are the guards that are not wanted.
        for node in program.graph.find_nodes(
            op="call_function", target=torch.ops.aten._assert_scalar.default
        ):
            program.graph.erase_node(node)
        for node in reversed(program.graph.nodes):
            if node.op == "call_function" and not node.users and isinstance(node.meta.get("val"), _SYMBOLIC):
                program.graph.erase_node(node)
        program.graph_module.recompile()
        return program, branches

    def _changes_nothing(self, flipped: Sequence[str]) -> bool:
        try:
            program, branches = self._trace({text: not self.branches[text].taken for text in flipped})
        except Exception:  # the other side is an assertion, or cannot be traced
            return False
        return branches.keys() <= self.branches.keys() and _same_program(self.program, program)

    def irrelevant(self, candidates: Sequence[str]) -> list[str]:
        """Those branches whose other side gives the same program, as transformers' `length > 1` does."""
        found: list[str] = []
        for text in candidates[:_MAX_BRANCHES_TRIED]:
            subsets = (others for n in range(len(found) + 1) for others in itertools.combinations(found, n))
            if all(self._changes_nothing([text, *others]) for others in subsets):
                found.append(text)
        return found
