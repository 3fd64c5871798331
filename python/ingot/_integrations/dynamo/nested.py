"""Sends `scaled_dot_product_attention` on jagged nested tensors to the packed form of `ingot.attention`.

A backend comes too late for that. PyTorch picks a kernel while Dynamo is still tracing, and where no fused
one fits, it splits the tensors by their offsets, which breaks the graph. So its function is wrapped.
"""

from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch.nested._internal import sdpa
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets

from ..._runtime.arguments import OPEN
from ..._runtime.tensors import is_nested, values_of
from ..._torch.operators import call_operator


def _is_traced_for_ingot() -> bool:
    if torch.compiler.is_dynamo_compiling():  # it is reading this very code, after a graph break
        return False
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    return translator is not None and getattr(translator.output.compiler_fn, "__name__", None) == "ingot"


def _is_packed(x: Any) -> bool:
    """Whether it is [batch, heads, jagged, size], with no gaps between its sequences."""
    return is_nested(x) and x.dim() == 4 and x._ragged_idx == 2 and x.lengths() is None


def _packed_attention(q: Any, k: Any, v: Any, is_causal: bool, scale: float | None) -> Any:
    arguments = {
        **{name: values_of(name, x) for name, x in zip("qkv", (q, k, v), strict=True)},
        "before": OPEN,
        "after": 0 if is_causal else OPEN,
        "from_end": False,
        "mask": None,
        "bias": None,
        "scale": scale,
        "softcap": None,
        "layout": None,
        "block_size": 0,
        "offsets": q.offsets(),
        "kv_offsets": None if k.shape[2] == q.shape[2] else k.offsets(),
        "max_length": None,
    }
    values = call_operator("attention", arguments, None)
    # The public function for this refuses to be traced.
    return nested_view_from_values_offsets(  # type: ignore[no-untyped-call]
        values, q.offsets(), 1, q._maybe_min_seqlen, q._maybe_max_seqlen
    ).transpose(1, 2)


def attention(
    original: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    operands = query, key, value
    if (
        _is_traced_for_ingot()
        and all(map(_is_packed, operands))
        and query.shape[0] == key.shape[0] == value.shape[0]
        and attn_mask is None
        and not dropout_p
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in operands))
    ):
        q, k, v, _ = sdpa._autocast(*operands, None)
        return _packed_attention(q, k, v, is_causal, scale)
    return original(*operands, attn_mask, dropout_p, is_causal, scale, enable_gqa)
