"""Small questions about the nodes of a traced program."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

aten = torch.ops.aten
SYMBOLIC = (torch.SymBool, torch.SymInt, torch.SymFloat)


def is_size(node: Node) -> bool:
    """An integer or a boolean that sizes alone decide. Its expression says all that there is to know."""
    reads_data = node.target in (aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default)
    return isinstance(node.meta.get("val"), (torch.SymInt, torch.SymBool, int)) and not reads_data


def example_of(size: Any) -> Any:
    """Its value at the examples; None if the data decides it. Unlike `int(size)`, this is no branch."""
    return size if isinstance(size, int) else size.node.hint


def graph_modules(module: torch.nn.Module) -> list[torch.fx.GraphModule]:
    """The branches of torch.cond too."""
    return [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]


def nodes_of(module: torch.nn.Module) -> Iterator[Node]:
    return (node for each in graph_modules(module) for node in each.graph.nodes)


def layers_of(node: Node) -> list[str]:
    """The paths of the modules that it is in, from the outermost."""
    return [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def branch_of(attribute: Any) -> torch.fx.GraphModule:
    """What an argument of torch.cond names."""
    module: torch.fx.GraphModule = attribute.graph.owning_module.get_submodule(attribute.target)
    return module


def named_arguments(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
    return {**{each.name: value for each, value in zip(parameters, args, strict=False)}, **kwargs}


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten().contiguous().view(torch.uint8)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
