"""`torch.compile(backend="ingot")`.

AOTAutograd turns Dynamo's graph into a functional one of ATen operators, and itself deals with mutated
inputs, autocast and tensor subclasses. That graph is cut into regions for Ingot; PyTorch runs the rest.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._export.utils import _special_op_to_preserve_cia
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..._runtime.tensors import is_nested
from ..._torch import patches
from ..._torch.lower import decompositions
from ..._torch.nodes import aten
from . import nested
from .options import Options, log
from .partition import partition
from .symbols import declared_bounds

# Dispatch would take these apart into whatever suits PyTorch's own kernels on that device.
_KEPT_WHOLE = (
    aten.adaptive_avg_pool2d.default,
    aten.linear.default,
    aten.matmul.default,
    aten.rms_norm.default,
    aten.scaled_dot_product_attention.default,
)

patches.JAGGED_ATTENTION.apply_for_good(nested.attention)


def _decompositions() -> dict[Any, Any]:
    # Decomposed, a random operator would draw other numbers than it does in eager mode.
    return {
        op: rule for op, rule in decompositions().items() if torch.Tag.nondeterministic_seeded not in op.tags
    }


@functools.cache
def _say_gradients_stay() -> None:
    log.warning(
        "Ingot has no backward pass, so graphs that need gradients run in PyTorch; "
        "for inference, call the model under torch.no_grad()"
    )


def _needs_gradients(module: GraphModule) -> bool:
    return any(
        getattr(value, "grad_fn", None) is not None
        for node in module.graph.nodes
        if node.op != "placeholder" or torch.is_grad_enabled()
        for value in pytree.tree_leaves(node.meta.get("example_value"))
    )


def backend(
    module: GraphModule, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, **_: Any
) -> Callable[..., Any]:
    """What the entry point names. It ignores `mode`, which is about Inductor."""
    chosen = Options.parse(options or {})
    if _needs_gradients(module):
        _say_gradients_stay()
        return module.forward
    declared = declared_bounds(module, examples)

    def compile_aten(graph: GraphModule, _: Sequence[Any]) -> Any:
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        graph = partition(graph, metadata.static_input_indices, declared, chosen)
        _LazyGraphModule.force_recompile(graph)  # or its `forward` would take five more frames in every call
        return make_boxed_func(graph.forward)

    # Other libraries' tensors may implement only the operators that dispatch leads to.
    is_foreign = any(not is_nested(x) and is_traceable_wrapper_subclass(x) for x in examples)
    kept = dict.fromkeys(() if is_foreign else _KEPT_WHOLE, _special_op_to_preserve_cia)
    with _override_composite_implicit_decomp(kept):
        return aot_autograd(fw_compiler=compile_aten, decompositions=_decompositions())(module, examples)
