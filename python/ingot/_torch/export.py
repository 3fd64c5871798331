"""Exports a module, and finds out which of its branches depended on sizes.

torch.export's own guards will not do. By default it assumes that no size is 1, which hides `if batch == 1`.
With `backed_size_oblivious` that shows, but so do its own stride computations, and then it refuses BERT with
a dynamic batch. So the branches are recorded here as they are taken. What an operator assumes of sizes is
derived again when it is imported.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.export import Dim
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import IntTrueDiv, ToFloat

from .._runtime.errors import CompileError, Error
from . import patches
from .aliasing import deciding_views, inputs_behind, is_copy
from .examples import (
    as_dynamic_shapes,
    axis_specs,
    example_size,
    laid_out,
    name_keywords,
    pad_examples,
    smallest_size,
    stand_in,
)
from .nodes import SYMBOLIC, aten, graph_modules
from .replacing import replacements_as_writes
from .sizes import Sizes, python_text
from .snapshot import preserved
from .symbols import is_in_torch, sizes_as_integers
from .vision import whole_detection_operators
from .watch import Watch, stateful

_CACHE_REMEDY = "\nto generate, use ingot.transformers.compile; for one forward pass, pass use_cache=False"


@dataclasses.dataclass
class Branch:
    """The trace went on as if `node` had this value."""

    node: SymNode
    value: bool | int | float

    def condition(self) -> Any:
        if self.node.is_bool():
            return self.node.expr if self.value else ~self.node.expr
        return sympy.Eq(self.node.expr, self.value)

    def is_settled(self) -> bool:
        """Whether the bounds that tracing assumed leave it only one outcome."""
        assert self.node.shape_env is not None
        return bool(self.node.shape_env.bound_sympy(self.node.expr).is_singleton())


def conditions_of(branches: Sequence[Branch]) -> list[str]:
    """What holds on the sides that were taken, in Python's syntax."""
    return [python_text(condition) for condition in dict.fromkeys(map(Branch.condition, branches))]


def _is_wrapping() -> bool:
    """PyTorch 2.11 asks if each tensor that it wraps is empty. That sizes a storage, and decides nothing."""
    code = FunctionalTensor.__new__.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(sys._getframe()))


@contextlib.contextmanager
def recorded_branches() -> Iterator[list[Branch]]:
    """Collects what traced code learns of sizes, or asserts of them."""
    branches: list[Branch] = []

    def is_traced(node: SymNode) -> bool:
        # Inside an operator the tracer is off, and nothing decided there reaches the graph.
        return get_proxy_mode() is not None and bool(node.expr.free_symbols) and not _is_wrapping()

    def evaluated(evaluate: Any, shape_env: ShapeEnv, node: SymNode, *args: Any, **kwargs: Any) -> Any:
        traced, value = is_traced(node), evaluate(shape_env, node, *args, **kwargs)
        if traced:
            branches.append(Branch(node, node.pytype(value)))
        return value

    def expected(expect: Any, node: SymNode, file: str, line: int) -> Any:
        branch = Branch(node, True)
        # `size ** 0.5` asserts that a float is not negative, which no guard could express.
        if is_traced(node) and not (node.expr.has(ToFloat, IntTrueDiv) and branch.is_settled()):
            branches.append(branch)
        return expect(node, file, line)

    # PyTorch's proofs assume that no size is 1.
    def proved(prove: Any, condition: torch.SymBool) -> Any:
        value = prove(condition)
        if value is not None and is_traced(condition.node):
            branches.append(Branch(condition.node, value))
        return value

    with patches.applied({patches.EVALUATE: evaluated, patches.EXPECT: expected, patches.PROVE: proved}):
        yield branches


def _lstm_layer(original: Any, sequence: Any, initial: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """PyTorch 2.11 traces an LSTM's final states with an axis too many, which changes what `h[-1]` is."""
    outputs, final = original(sequence, initial, *args, **kwargs)
    return outputs, tuple(state.reshape_as(like) for state, like in zip(final, initial, strict=True))


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    # The caller's autocast would change the types of results, with no casts in the graph to account for it.
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    with without_autocast(), patches.LSTM_LAYER.applied(_lstm_layer):
        yield


def _min_max(original: Any, *args: Any, real_callable: Any, tensor_callable: Any, **kwargs: Any) -> Any:
    """Python's `max` and `min` would branch on three sizes, and compare floats that no guard can."""
    kinds = set(map(type, args))
    is_symbolic = torch.SymFloat in kinds or (torch.SymInt in kinds and len(args) > 2)
    if kwargs or not is_symbolic or not kinds <= {torch.SymFloat, torch.SymInt, float, int}:
        return original(*args, real_callable=real_callable, tensor_callable=tensor_callable, **kwargs)
    return functools.reduce(torch.sym_max if tensor_callable is torch.maximum else torch.sym_min, args)


def _trace_quietly(original: Any, *args: Any, **kwargs: Any) -> Any:
    """On a branch that depends on data, PyTorch would print all that it has traced, and bury the error."""
    try:
        return original(*args, **kwargs)
    except Exception as error:
        vars(error).pop("partial_fx_graph", None)
        raise


def _is_tracer(file: str) -> bool:
    """Whether it lies between a model's line and an error in tracing it."""
    return Path(file).is_relative_to(Path(__file__).parents[1]) or is_in_torch(file)


def _reason(error: Exception) -> str:
    if isinstance(error, symbolic_shapes.GuardOnDataDependentSymNode):
        # PyTorch's own text is a page on debugging its tracer. It stays in the exception's cause.
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((each for each in reversed(frames) if not _is_tracer(each.filename)), frames[-1])
        return (
            f"a branch or a size depends on a tensor's data ({Path(frame.filename).name}:{frame.lineno}, in "
            f"{frame.name}); use torch.where or torch.cond for a branch, or torch._check to say which side a "
            "size takes; for one_hot, pass num_classes; for "
            "nn.Transformer and its parts with a mask, pass is_causal, src_is_causal or tgt_is_causal"
        )
    if changed := re.search(r"Constant (\S+) is mutated", str(error)):
        return str(stateful([changed[1]]))
    remedy = _CACHE_REMEDY if "cache_utils" in str(error) else ""
    return f"{type(error).__name__}: {error}{remedy}"


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Whatever PyTorch or the user's own code raises becomes a CompileError."""
    try:
        yield
    except Error as error:
        raise CompileError(f"cannot {action}: {error}") from error
    except Exception as error:
        raise CompileError(f"cannot {action}: {_reason(error)}") from error


def _tidy(module: torch.fx.GraphModule) -> None:
    graph = module.graph
    # These assertions are PyTorch's guards, deferred so that it does not refuse the model over them.
    # Those that the module's own code made were recorded as branches.
    for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        graph.erase_node(node)
    for node in reversed(graph.nodes):
        # The trace holds the type that `promote_types` gave. The node alone would cost a decomposition.
        is_inert = isinstance(node.meta.get("val"), SYMBOLIC) or node.target is aten.promote_types.default
        if node.op == "call_function" and not node.users and is_inert:
            graph.erase_node(node)
    module.recompile()


class Export:
    """A module's program, the conditions that its branches need, and the `Dim`s of each flat input.

    Without `keeps_strides` it is traced on dense tensors, whatever the examples are.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        dynamic_shapes: Any,
        bounds: Mapping[str, Any],
        keeps_strides: bool = False,
    ) -> None:
        self.module, self._keeps_strides = module, keeps_strides
        with explained(f"call {type(module).__name__}.forward with these example arguments"):
            self.signature = inspect.signature(module.forward)
            self.signature.bind(*args, **kwargs)
        with explained("read the examples and dynamic_shapes"):
            if hasattr(dynamic_shapes, "dynamic_shapes"):  # ShapesCollection or AdditionalInputs
                dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
            # One tensor given for two inputs would be traced as one input.
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            bound = self.signature.bind(*args, **kwargs)
            kinds = {each.kind: name for name, each in self.signature.parameters.items()}
            self.collected = bound.arguments.get(kinds.get(inspect.Parameter.VAR_KEYWORD, ""), {})
            specs = {id(tensor): axes for tensor, axes in axis_specs(dict(bound.arguments), dynamic_shapes)}
            self._leaves, self.structure = pytree.tree_flatten((args, kwargs))
            self.dims = [specs.get(id(leaf), {}) for leaf in self._leaves]
            self.jagged = pad_examples(self._leaves, self.dims, bounds)
            self.examples = list(self._leaves)
            for i, (leaf, dims) in enumerate(zip(self._leaves, self.dims, strict=True)):
                if isinstance(leaf, torch.Tensor):
                    shape = [example_size(size, dims.get(axis)) for axis, size in enumerate(leaf.shape)]
                    self._leaves[i] = stand_in(leaf, shape, keeps_strides)
        action = f"trace {type(module).__name__} with torch.export"
        if self.jagged:
            action += ", which sees nested tensors as padded ones, without values() or offsets()"
            dynamic_shapes = as_dynamic_shapes(self._leaves, self.dims)
        self.watch = Watch(module, marks_views=not keeps_strides)
        with (
            explained(action),
            preserved(module) as snapshot,
            replacements_as_writes(module),
            self.watch.installed(),
            sizes_as_integers(snapshot.namespaces.values() if any(self.dims) else ()) as comparisons,
            warnings.catch_warnings(),
            tracing(),
            patches.applied({patches.MIN_MAX: _min_max, patches.TRACE: _trace_quietly}),
            whole_detection_operators(),
            recorded_branches() as branches,
        ):
            self.watch.branches = branches
            dynamic_shapes = name_keywords(module, bound, dynamic_shapes)
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            self.program = torch.export.export(
                module,
                *pytree.tree_unflatten(self._leaves, self.structure),
                dynamic_shapes=dynamic_shapes,
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        for each in graph_modules(self.program.graph_module):
            _tidy(each)
        views = list(deciding_views(self.program))
        self.has_deciding_views = bool(views)
        self.strided_inputs = inputs_behind(self.program, views)  # whose strides make a difference
        # Where an axis has one element, what was a copy may be a view.
        sizes = [
            size for view in views if is_copy(view) for size in view.all_input_nodes[0].meta["val"].shape
        ]
        implied = [sympy.Ne(size.node.expr, 1) for size in sizes if isinstance(size, torch.SymInt)]
        implied += [each.condition() for each in comparisons]
        expressions = [*map(Branch.condition, branches), *(each for each in implied if each.free_symbols)]
        self._expressions = {python_text(each): each for each in dict.fromkeys(expressions)}
        self.conditions = list(self._expressions)
        self.formulas = {name: value for name, value in bounds.items() if isinstance(value, str)}

    def holds(self, condition: str, sizes: Sizes) -> bool:
        """Whether one of the conditions holds all over the ranges of `sizes`."""
        expression = self._expressions.get(condition)
        return sizes.always_holds(condition) or (expression is not None and sizes.bounds_show(expression))

    def specialized(self, shapes: Mapping[int, Sequence[Any]]) -> Export:
        """Traces again. `shapes` has each flat tensor input's; the axes that are ints in it become static."""
        leaves, dims = list(self._leaves), list(self.dims)
        for i, shape in shapes.items():
            fixed = {axis: size for axis, size in enumerate(shape) if isinstance(size, int)}
            leaves[i] = stand_in(
                leaves[i],
                [fixed.get(axis, size) for axis, size in enumerate(leaves[i].shape)],
                self._keeps_strides,
            )
            dims[i] = {axis: dim for axis, dim in dims[i].items() if axis not in fixed}
        return self._again(leaves, dims)

    def resized(self, shapes: Mapping[int, Sequence[Any]]) -> Export:
        """Traces again, with examples of these shapes."""
        leaves = [
            stand_in(x, shapes[i], self._keeps_strides) if i in shapes else x
            for i, x in enumerate(self._leaves)
        ]
        return self._again(leaves, self.dims)

    def through(self, caller: torch.nn.Module, leaves: Sequence[Any] | None = None) -> Export:
        """Traces another module, which takes the flat inputs as a list. It may assume anything of sizes."""
        leaves = list(leaves or self._leaves)
        dims = [
            {
                axis: Dim.AUTO
                for axis, dim in axes.items()
                if dim and dim != Dim.STATIC and not isinstance(dim, int)
            }
            for axes in self.dims
        ]
        return Export(caller, (leaves,), {}, as_dynamic_shapes(leaves, dims), {}, keeps_strides=True)

    def _tensors(self) -> dict[int, torch.Tensor]:
        return {i: leaf for i, leaf in enumerate(self._leaves) if isinstance(leaf, torch.Tensor)}

    def smallest_shapes(self) -> dict[int, list[int]]:
        """By flat position. Empty if the examples are that small already."""
        tensors = self._tensors()
        shapes = {
            i: [smallest_size(size, self.dims[i].get(axis)) for axis, size in enumerate(x.shape)]
            for i, x in tensors.items()
        }
        return shapes if any(shapes[i] != list(x.shape) for i, x in tensors.items()) else {}

    def other_layouts(self) -> Iterator[list[Any]]:
        """The flat inputs: contiguous, with their axes reversed, and with gaps."""
        for direction, spacing in ((-1, "dense"), (1, "dense"), (-1, "apart")):
            changed = {
                i: laid_out(x, x.shape, [(axis, spacing) for axis in range(x.dim())[::direction]])
                for i, x in self._tensors().items()
            }
            if any(x.stride() != self._leaves[i].stride() for i, x in changed.items()):
                yield [changed.get(i, leaf) for i, leaf in enumerate(self._leaves)]

    def _again(self, leaves: Sequence[Any], dims: Sequence[Mapping[int, Any]]) -> Export:
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        export = Export(
            self.module, args, kwargs, as_dynamic_shapes(leaves, dims), self.formulas, self._keeps_strides
        )
        export.jagged = self.jagged
        return export
