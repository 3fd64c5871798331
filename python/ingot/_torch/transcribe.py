"""Transcribes a PyTorch program into a graph. What each operator means is decided in C++."""

import contextlib
import inspect
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, TensorArgument
from torch.fx import Node
from torch.utils import _pytree as pytree

from .. import custom
from .._core import graph as core
from .._runtime import structure
from .._runtime.errors import CompileError, Error
from .._runtime.tensors import lend, type_name
from .examples import Jagged, stored_order
from .export import Export
from .lower import FLOAT_ARITHMETIC, IGNORED, custom_name, layer_of, place_of
from .nodes import aten, branch_of, bytes_of, is_size
from .sizes import Sizes, UnsupportedSizeError, condition_text
from .state import held_tensors, user_outputs, written_buffers
from .views import as_view


def _with_ports(arguments: Sequence[Any], spec: Any, role: str) -> Any:
    """A program's inputs or outputs in their own structure, with a Port for each tensor."""
    leaves: list[Any] = []
    for argument in arguments:
        if isinstance(argument, TensorArgument):
            leaves.append(structure.Port(sum(isinstance(leaf, structure.Port) for leaf in leaves)))
        elif isinstance(argument, ConstantArgument):
            leaves.append(argument.value)
        else:
            raise CompileError(
                f"{role} '{argument.name}' is neither a tensor nor a constant; make it a tensor"
            )
    try:
        return pytree.tree_unflatten(leaves, spec)
    except Exception as error:  # a registered container's own code
        raise CompileError(
            f"the model's {role}s must be tensors in tuples, lists, dicts or dataclasses"
        ) from error


def _swapped(shape: Sequence[Any], axis: int) -> list[Any]:
    sizes = list(shape)
    sizes[1], sizes[axis] = sizes[axis], sizes[1]
    return sizes


def _parameters(program: ExportedProgram, signature: inspect.Signature | None, count: int) -> list[str]:
    """The names of the parameters that may come by position, at least `count` of them."""
    if signature is None:
        top = program.module_call_graph[0].signature
        names = list((top and top.forward_arg_names) or ())[:count]
    else:
        names = [
            name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD
        ]
    return names + [f"args_{i}" for i in range(count - len(names))]


class OperatorTranscriber:
    """Transcribes ATen nodes, once `values` holds the tensors that they start from."""

    def __init__(
        self, nodes: Iterable[Node], ranges: Mapping[Any, Any], dims: Mapping[str, Any] | None
    ) -> None:
        self.graph = core.Graph()
        self.sizes = Sizes(self.graph, ranges, dims)
        self.nodes = {node.name: node for node in nodes}
        self.values: dict[str, Any] = {}  # by node name
        self._keeps_assertions = False

    def _add_input(self, name: str, dtype: torch.dtype, shape: list[Any], order: list[int]) -> core.Value:
        try:
            return core.add_input(self.graph, name, type_name(dtype), shape, order)
        except CompileError as error:
            raise CompileError(f"input '{name}': {error}") from None

    def _add_weight(
        self, names: list[str], tensor: torch.Tensor, swappable: bool, with_value: bool
    ) -> core.Value:
        try:
            core.DType(dtype := type_name(tensor.dtype))
            copied = with_value and not tensor.is_meta
            value = lend(tensor.detach().cpu(), 0) if copied else None
            return core.add_weight(self.graph, names, dtype, tensor.shape, swappable, value)
        except (Error, RuntimeError) as error:
            raise CompileError(f"weight '{names[0]}': {error}") from None

    def add_operators(self, *, keep_assertions: bool) -> None:
        self._keeps_assertions = keep_assertions
        self._add_nodes(self.nodes.values())

    def _add_nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op != "call_function" or is_size(node) or node.target in IGNORED:
                continue
            if node.target is aten._assert_scalar.default:
                if self._keeps_assertions and isinstance(node.args[0], Node):
                    self.sizes.guard(condition_text(node.args[0].meta["val"]))
                continue
            try:
                self.values[node.name] = self._call(node)
            except CompileError as error:
                reason = str(error).removeprefix(f"layer '{layer_of(node)}': ")
                name = str(node.all_input_nodes[0].target if node.target is operator.getitem else node.target)
                raise CompileError(
                    f"cannot import {name.removesuffix('.default')} ({place_of(node)}): {reason}"
                ) from None

    def _call(self, node: Node) -> Any:
        expected: Any = node.meta.get("val")  # an assertion from a decomposition has none
        if node.target is operator.getitem:
            results, index = self._argument(node.args)
            if results[index] is None and node.users:
                raise CompileError(f"its result {index} is not supported; use only the first")
            return results[index] and self._conform(results[index], expected, node)
        if node.target is torch.ops.higher_order.cond:
            return self._either(node, *node.args)
        if node.target in FLOAT_ARITHMETIC:
            operands = [
                self._aten(aten.scalar_tensor.default, node, [x], {}) for x in self._argument(node.args)
            ]
            return self._aten(FLOAT_ARITHMETIC[node.target], node, operands, {})
        kwargs = {name: self._argument(value) for name, value in node.kwargs.items()}
        result = self._aten(node.target, node, self._argument(node.args), kwargs)
        count = 1 if isinstance(expected, torch.Tensor) else len(expected or ())
        if custom_name(node.target) and count != (len(result) if isinstance(result, list) else 1):
            raise CompileError(f"it has {count} results, but its rule gives another number")
        return self._conform(result, expected, node) if isinstance(expected, torch.Tensor) else result

    def _either(self, node: Node, condition: Any, then: Any, otherwise: Any, operands: Any) -> Any:
        outer, given = self.values, self._argument(operands)

        def branch(attribute: Any) -> Any:
            module = branch_of(attribute)
            names = [each.name for each in module.graph.find_nodes(op="placeholder")]
            self.values = dict(zip(names, given, strict=True))
            self._add_nodes(module.graph.nodes)
            results = self._argument(module.graph.output_node().args[0])
            self.values = outer
            return results

        if isinstance(condition, Node) and not is_size(condition):
            taken = self._argument(condition)
        else:
            truth = self.sizes.truth(condition.meta["val"] if isinstance(condition, Node) else condition)
            taken = core.add_aten(self.graph, "aten.scalar_tensor.default", {"s": truth}, layer_of(node))
        tensors = [each for each in given if isinstance(each, core.Value)]
        return core.add_conditional(
            self.graph, taken, lambda: branch(then), lambda: branch(otherwise), tensors, layer_of(node)
        )

    def _aten(self, target: Any, node: Node, args: list[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments = {
            parameter.name: args[i] if i < len(args) else kwargs.get(parameter.name, parameter.default_value)
            for i, parameter in enumerate(target._schema.arguments)
        }
        if name := custom_name(target):
            by_name = {
                each.name: arguments.pop(each.name) for each in target._schema.arguments if each.kwarg_only
            }
            return custom._apply(self.graph, name, list(arguments.values()), by_name, layer_of(node))
        if "dtype" in arguments and "device" in arguments:
            # A factory's default type is a setting of the process, so it is read off the result.
            result = node.meta["val"]
            arguments["dtype"] = self._argument(
                result.dtype if isinstance(result, torch.Tensor) else torch.float32
            )
        if "upsample" in str(target):  # PyTorch's kernels for it differ between devices
            arguments["on_cpu"] = node.meta["val"].device.type == "cpu"
        return core.add_aten(self.graph, str(target), arguments, layer_of(node))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Node):
            return self._argument(value.meta["val"]) if is_size(value) else self.values[value.name]
        if isinstance(value, (list, tuple)):
            return [self._argument(item) for item in value]
        if isinstance(value, torch.SymInt):
            return self.sizes.size(value)
        if isinstance(value, torch.dtype):
            return core.DType(type_name(value))
        return None if isinstance(value, (torch.device, torch.layout, torch.memory_format)) else value

    def _conform(self, value: core.Value, expected: torch.Tensor, node: Node) -> core.Value:
        """The traced code saw PyTorch's sizes, so the graph is right only where they are Ingot's too."""
        if value.dtype != type_name(expected.dtype) or len(value.shape) != expected.dim():
            raise CompileError(
                f"PyTorch gives {expected.dtype}{list(expected.shape)}, but Ingot would give {value}"
            )
        shape = list(value.shape)
        for axis, size in enumerate(expected.shape):
            self.sizes.learn(size, shape[axis])
            # A size that cannot be transcribed is refused where the program reads it.
            with contextlib.suppress(UnsupportedSizeError):
                shape[axis] = self.sizes.size(size)
        return core.conform(self.graph, value, shape, layer_of(node))


class Transcriber(OperatorTranscriber):
    """Transcribes a whole program. Add its inputs, weights, operators and outputs, in that order."""

    def __init__(self, program: ExportedProgram, dims: Mapping[str, Any] | None) -> None:
        super().__init__(program.graph.nodes, program.range_constraints, dims)
        self.program = program
        self.input_shapes: dict[int, Sequence[int | core.Size]] = {}  # by flat position
        self.jagged: tuple[core.Size, int] | None = None  # the dimension, and the port of its offsets
        self._states: dict[str, core.Value] = {}

    def add_inputs(self, export: Export | None) -> tuple[list[str], dict[str, structure.Tree]]:
        specs = self.program.graph_signature.input_specs
        flat = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
        args, kwargs = _with_ports(flat, self.program.call_spec.in_spec, "input")
        positional = _parameters(self.program, export.signature if export else None, len(args))
        named = {**dict(zip(positional, args, strict=False)), **kwargs}
        names: dict[int, str] = {}
        trees = {name: structure.describe(value, name, names) for name, value in named.items()}
        jagged = export.jagged if export else None
        packed: dict[int, tuple[int, core.Value]] = {}  # by flat position: the port, and the values
        for i, (path, leaf) in enumerate(pytree.tree_leaves_with_path(named)):
            if not isinstance(leaf, structure.Port):
                continue
            # How guards refer to it: by parameter, among *args, or by flat position.
            keys = pytree.keystr(path)
            sources = [keys, re.sub(r"^\['args_(\d+)'\]", r"['args'][\1]", keys), f"['flat_args'][{i}]"]
            node, name = self.nodes[flat[i].name], names[leaf.index]
            shape = self._declare_shape(node, name, sources, export.dims[i] if export else {})
            if jagged and i in jagged.axes:
                batch, _, *rest = _swapped(shape, jagged.axes[i])
                total = self.sizes.declare_total(f"{jagged.name}_total", batch, jagged.name)
                packed[i] = leaf.index, self._add_input(name, node.meta["val"].dtype, [total, *rest], [])
            else:
                example = node.meta["val"]
                value = self._add_input(name, example.dtype, shape, stored_order(example))
                self.values[node.name] = self._conform(value, example, node)
                shape = list(self.values[node.name].shape)
            self.input_shapes[i] = shape
        if jagged:
            self._add_offsets(
                jagged, packed, [self.nodes.get(argument.name) for argument in flat], names, trees
            )
        self.sizes.check_all_bounds_used()
        return positional, trees

    def _declare_shape(self, node: Node, name: str, sources: list[str], dims: Mapping[int, Any]) -> list[Any]:
        identifier = re.sub(r"\W", "_", name, flags=re.ASCII)
        return [
            self.sizes.declare_axis(
                size,
                dims.get(axis),
                f"{identifier}_{axis}",
                [f"L{source}.size()[{axis}]" for source in sources],
            )
            for axis, size in enumerate(node.meta["val"].shape)
        ]

    def _add_offsets(
        self,
        jagged: Jagged,
        packed: Mapping[int, tuple[int, core.Value]],
        nodes: Sequence[Any],
        names: Mapping[int, str],
        trees: Mapping[str, structure.Tree],
    ) -> None:
        """Adds the last input, and gives the program padded stand-ins for the packed ones."""
        first = min(packed)
        batch, length, *_ = _swapped(self.input_shapes[first], jagged.axes[first])
        offsets = self._add_input(f"{names[packed[first][0]]}.offsets", jagged.offsets_type, [batch + 1], [])
        self.jagged = length, len(names)
        for i, (port, values) in packed.items():
            padded = core.add_jagged(self.graph, values, offsets, length)
            value = self._aten(aten.transpose.int, nodes[i], [padded, 1, jagged.axes[i]], {})
            self.values[nodes[i].name] = self._conform(value, nodes[i].meta["val"], nodes[i])
            self.input_shapes[i] = self.values[nodes[i].name].shape
            structure.mark_jagged(trees.values(), port, len(names), jagged.axes[i])

    def set_examples(self, leaves: Sequence[Any]) -> None:
        """Has the tuner favour the sizes of these flat inputs."""
        for i, leaf in enumerate(leaves):
            for size, value in zip(self.input_shapes.get(i, ()), getattr(leaf, "shape", ()), strict=False):
                if isinstance(size, core.Size) and isinstance(value, int):
                    core.set_example(self.graph, size, value)

    def add_weights(self, *, with_values: bool) -> None:
        state, constants = self.program.state_dict, self.program.constants
        tied: dict[Any, list[str]] = {}
        for name, tensor in state.items():
            if isinstance(tensor, torch.Tensor):
                place = (
                    tensor.data_ptr() or id(tensor),
                    tensor.device,
                    tensor.dtype,
                    tensor.shape,
                    tensor.stride(),
                )
                tied.setdefault(place, []).append(name)
        weights: dict[str | None, core.Value] = {}
        for names in tied.values():
            weights.update(dict.fromkeys(names, self._add_weight(names, state[names[0]], True, with_values)))
        settable = {names[0]: state[names[0]] for names in tied.values()}
        for name in written_buffers(self.program):
            weights[name] = self._states[name] = self._add_state(name, weights.get(name))
        for spec in self.program.graph_signature.input_specs:
            if spec.kind == InputKind.USER_INPUT or not self.nodes[spec.arg.name].users:
                continue
            if spec.target not in weights:
                constant = constants.get(spec.target or "")
                if not isinstance(constant, torch.Tensor):
                    raise CompileError(
                        f"the model uses '{spec.target or spec.arg.name}', which is not a tensor"
                    )
                if view := as_view(str(spec.target), constant, settable):
                    value = weights[view[0]]
                    for target, args in view[1]:
                        value = self._aten(target, self.nodes[spec.arg.name], [value, *args], {})
                else:
                    # One without a value has to be given later, like a weight.
                    value = self._add_weight([str(spec.target)], constant, constant.is_meta, True)
                weights[spec.target] = value
            self.values[spec.arg.name] = weights[spec.target]

    def _add_state(self, name: str, first: core.Value | None) -> core.Value:
        """A buffer outside the state dict cannot be set, so its zeros, as in a cache, need not be stored."""
        buffer = held_tensors(self.program)[name]
        if first is None and not buffer.is_meta and bytes_of(buffer).any():
            first = self._add_weight([name], buffer, False, True)
        return core.add_state(self.graph, f"state.{name}", type_name(buffer.dtype), buffer.shape, first)

    def add_outputs(self) -> structure.Tree:
        for name, node in written_buffers(self.program).items():
            core.update_state(self.graph, self._states[name], self.values[node])
        flat = [spec.arg for spec in user_outputs(self.program, self.program.graph_signature.output_specs)]
        names: dict[int, str] = {}
        tree = structure.describe(_with_ports(flat, self.program.call_spec.out_spec, "output"), "", names)
        tensors = [argument for argument in flat if isinstance(argument, TensorArgument)]
        if not tensors:
            raise CompileError("the model returns no tensor, so there is nothing to compile")
        for i, argument in enumerate(tensors):
            value = self.values[argument.name]
            if self.jagged and self.jagged[0] in value.shape[1:]:
                axis = value.shape.index(self.jagged[0], 1)
                value = self._aten(aten.transpose.int, self.nodes[argument.name], [value, 1, axis], {})
                structure.mark_jagged([tree], i, self.jagged[1], axis)
            self.graph.output(names.get(i) or "output", value)
        return tree
