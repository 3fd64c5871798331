"""Runs a traced program in PyTorch, and finds out how far rounding could move its results."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from .lower import custom_name
from .nodes import aten, branch_of, example_of, is_size, named_arguments, nodes_of, tensors_in
from .state import held_tensors, user_outputs

# The least change in an operand may change the result by a whole step, or decide a tie.
_STEPPED = re.compile(
    r"(aten\.(eq|ne|lt|le|gt|ge|sign|sgn|floor|ceil|round|trunc|floor_divide|fmod|remainder|atan2|arctan2"
    r"|threshold|softplus|nan_to_num|grid_sampler\w*|_?upsample_nearest\w*)_?|torchvision\.\w+)\.|aten\.div_?\.\w+_mode"
)
_RANKED = re.compile(r"aten\.(topk|kthvalue|sort|argsort|argm..|cumm..|m(ax|in)\.dim|\w+_with_indices)\b")
# Their formulas cancel, so their error is absolute where the result is small, as for gelu(-4).
_CANCELLING = re.compile(
    r"aten\.(gelu|[cs]?elu|mish|hardsigmoid|hardswish|tanh|erfc|lgamma|sin|cos|log\w*|_log_softmax)_?\."
)
_SCATTERED = re.compile(r"aten\.(scatter|(_unsafe_)?index_put)_?\.")


def _types(node: Node) -> list[torch.dtype]:
    return [tensor.dtype for tensor in tensors_in(node.meta.get("val"))]


def is_unspecified(node: Node) -> bool:
    """Whether two right runs may differ at will: by the order of writes, or by a custom operator's stub."""
    if _SCATTERED.match(str(node.target)):
        named = named_arguments(node, node.args, dict(node.kwargs))
        indices = [each for each in pytree.tree_leaves([named.get("index"), named.get("indices")]) if each]
        writes_one_value = "value" in named or named.get("accumulate")
        return not writes_one_value and any(_types(each) != [torch.bool] for each in indices)
    return custom_name(node.target) is not None


def is_discontinuous(node: Node) -> bool:
    name = str(node.target)
    if node.target is torch.ops.higher_order.cond:
        return any(is_discontinuous(each) for side in node.args[1:3] for each in nodes_of(branch_of(side)))
    reads_floats = any(dtype.is_floating_point for each in node.all_input_nodes for dtype in _types(each))
    gives_integers = any(not dtype.is_floating_point for dtype in _types(node))
    stepped = reads_floats and (gives_integers or bool(_STEPPED.match(name)))
    return stepped or bool(_RANKED.match(name)) or is_unspecified(node)


def downstream(program: ExportedProgram, is_source: Callable[[Node], bool]) -> set[Node]:
    found: set[Node] = set()
    for node in program.graph.nodes:
        if is_size(node) and example_of(node.meta["val"]) is not None:
            continue  # the inputs' shapes decide it
        if not found.isdisjoint(node.all_input_nodes) or (node.op == "call_function" and is_source(node)):
            found.add(node)
    return found


def _index_ranges(named: dict[str, Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each tensor of indices among an operator's arguments, with its least value and its end."""
    x, indices = named.get("self"), named.get("indices")
    if isinstance(indices, torch.Tensor) and "weight" in named:
        yield indices, 0, len(named["weight"])
        if "offsets" in named:
            yield named["offsets"].diff(prepend=indices.new_zeros(1)), 0, indices.numel() + 1
            yield named["offsets"], 0, indices.numel() + 1
    elif isinstance(indices, (list, tuple)) and x is not None:
        axis = 0
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -x.shape[axis], x.shape[axis]
            axis += index.dim() if is_mask else 1
    elif isinstance(named.get("index"), torch.Tensor) and x is not None:
        yield named["index"], 0, x.shape[named["dim"]] if x.dim() else 1
    elif "num_classes" in named and x is not None:
        yield x, 0, named["num_classes"]
    elif "source" in named and "mask" in named and x is not None:
        yield named["mask"].expand_as(x).sum(), 0, named["source"].numel() + 1
    elif isinstance(named.get("repeats"), torch.Tensor) and (total := named.get("output_size")) is not None:
        yield named["repeats"], 0, total + 1
        yield named["repeats"].sum(), total if named["repeats"].numel() > 1 else 0, total + 1


class Replay(torch.fx.Interpreter):
    """One run. `observe` sees each node's result."""

    def __init__(self, program: ExportedProgram, observe: Callable[[Node, Any], None] | None = None) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self._program, self._observe = program, observe

    def outputs(self, leaves: Sequence[Any]) -> list[Any]:
        given, held = iter(leaves), held_tensors(self._program)
        specs = self._program.graph_signature.input_specs
        inputs = [
            next(given) if spec.kind == InputKind.USER_INPUT else held[spec.target or ""] for spec in specs
        ]
        return user_outputs(self._program, self.run(*inputs, enable_io_processing=False))

    def run_node(self, n: Node) -> Any:
        result = (
            self._call(n, *self.fetch_args_kwargs_from_env(n))
            if n.op == "call_function"
            else super().run_node(n)
        )
        if self._observe:
            self._observe(n, result)
        return result

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        function: Any = node.target
        # On a GPU, PyTorch asserts these on the device, which would end the caller's CUDA context.
        if function in (aten._assert_async.msg, aten._assert_async.default):
            args = (args[0].cpu(), *args[1:])
        for indices, low, end in _index_ranges(named_arguments(node, args, kwargs)):
            if ((indices < low) | (indices >= end)).any():
                raise IndexError(f"an index of {node.name} is out of range")
        if function is torch.ops.higher_order.cond:  # which would compile its branches
            return args[1 if args[0] else 2](*args[3])
        return function(*args, **kwargs)


class PerturbedReplay(Replay):
    """A run in which each operand is off by a few roundings to `coarsest`.

    Trials 2n and 2n + 1 err in opposite directions, so one of them crosses a threshold that is that near.
    """

    def __init__(self, program: ExportedProgram, coarsest: torch.dtype, trial: int) -> None:
        super().__init__(program)
        self._coarsest, self._trial = coarsest, trial
        self._generators: dict[torch.device, torch.Generator] = {}

    def _noise(self, x: torch.Tensor) -> torch.Tensor:
        if x.device not in self._generators:
            self._generators[x.device] = torch.Generator(x.device).manual_seed(self._trial // 2)
        wide = torch.promote_types(x.dtype, torch.float32)
        noise = torch.randn(x.shape, generator=self._generators[x.device], dtype=wide, device=x.device)
        return noise * (torch.finfo(self._coarsest).eps * (-2 if self._trial % 2 else 2))

    def _perturbed(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x
        moved = x * (1 + self._noise(x))
        if self._coarsest == torch.float16:  # where small values lose their digits
            moved = torch.where(moved.abs() < 1, moved.half().to(moved.dtype), moved)
        limits = torch.finfo(x.dtype)
        moved = torch.where(x.isfinite(), moved.clamp(limits.min, limits.max), x)
        return torch.empty_like(x).copy_(moved)

    def _call(self, node: Node, args: Any, kwargs: Any) -> Any:
        schema = getattr(node.target, "_schema", None)
        is_view = schema is None or (not schema.is_mutable and any(x.alias_info for x in schema.returns))
        if not is_view:
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._perturbed, (args, kwargs))
        result = super()._call(node, args, kwargs)
        if _CANCELLING.match(str(node.target)) and result.is_floating_point():
            result = result.add_(self._noise(result))
        return result
