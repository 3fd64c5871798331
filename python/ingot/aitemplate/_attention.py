"""Attention, and the back-to-back products that have another function in place of its softmax."""

import enum
from collections.abc import Callable
from typing import Any

from ._elementwise import ACTIVATIONS
from ._errors import Refused, refuse_options
from ._jagged import jagged_dim, to_dense, to_jagged
from ._operator import define, operator
from ._products import permuted, product
from ._tensor import Tensor, aten, aten_results
from ._views import arange, narrow, reshape, transpose

__all__ = ["CausalType"]


class CausalType(enum.Enum):
    NO_CAUSAL = 0
    UPPER_RIGHT_EMPTY = 1
    LOWER_LEFT_EMPTY = 2


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, **options: Any) -> Tensor:
    """With the options of `ingot.attention`."""
    return aten(
        "ingot.attention", q=q, k=k, v=v, before=-1, after=0 if causal else -1, block_size=0, **options
    )


@operator
def flash_attention(
    x: Tensor, cu_seqlens: Tensor, *, batch_size: int, dropout: float, max_seq_len: int, causal: bool
) -> Tensor:
    """From [tokens, 3, heads, size] to [tokens, heads, size]."""
    refuse_options("attention", dropout=dropout)
    if x._rank() != 4 or x._size(1) != 3:
        raise Refused(f"the input is {x.shape()}; give [tokens, 3, heads, size]")
    q, k, v = aten_results("unbind", x, dim=1)
    return attend(q, k, v, causal, offsets=narrow(cu_seqlens, 0, 0, batch_size + 1), max_length=max_seq_len)


@operator
def mem_eff_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths_kv: Tensor | None = None,
    lengths_q: Tensor | None = None,
    *,
    causal: bool,
    dropout: float = 0,
    variable_seq_length_kv: bool = False,
    variable_seq_length_q: bool = False,
    use_grouped_fmha: bool = False,
) -> Tensor:
    """From [batch, heads, length, size] to [batch, length, heads, size]. Rows past `lengths_q` are zero."""
    refuse_options("attention", dropout=dropout)
    if (variable_seq_length_kv, variable_seq_length_q) != (lengths_kv is not None, lengths_q is not None):
        raise Refused("lengths_kv goes with variable_seq_length_kv, and lengths_q with variable_seq_length_q")

    def within(positions: Tensor, lengths: Tensor) -> Tensor:
        return aten("lt", positions, reshape(lengths, [-1, 1, 1, 1]))

    mask = None if lengths_kv is None else within(arange(k._size(2)), lengths_kv)
    y = transpose(attend(q, k, v, causal, mask=mask), 1, 2)
    return y if lengths_q is None else aten("where", within(arange(q._size(2), 2), lengths_q), y, 0)


@operator
def bmm_softmax_bmm(a: Tensor, b: Tensor, b1: Tensor, *, scale: float = 1.0) -> Tensor:
    return attend(a, b, b1, scale=scale)


@operator
def bmm_softmax_bmm_permute(
    a: Tensor,
    b: Tensor,
    b1: Tensor,
    *,
    shape: Any,
    scale: float = 1.0,
    causal: bool = False,
    layout: str = "0213",
) -> Tensor:
    return permuted(attend(a, b, b1, causal, scale=scale), shape, layout)


_EPILOGUES: dict[str, Callable[..., Tensor]] = {
    "Identity": lambda x: x,
    "FastGelu": ACTIVATIONS["fast_gelu"],
    **{name: ACTIVATIONS[name.lower()] for name in ("ReLu", "Sigmoid", "Tanh", "SiLu", "Gelu", "HardSwish")},
}


def _back_to_back(is_jagged: bool) -> Callable[..., Tensor]:
    def run(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None = None,
        *,
        causal_type: CausalType,
        epilogue_math_name: str,
        alpha0: float,
        alpha1: float,
        alpha1_divide_by_seq_len: bool = False,
    ) -> Tensor:
        """mask(alpha1 * f(alpha0 * q k' + bias)) v, on [batch, length, (heads,) size]."""
        if epilogue_math_name not in _EPILOGUES:
            raise Refused(
                f"epilogue_math_name is {epilogue_math_name!r}; give one of {', '.join(_EPILOGUES)}"
            )
        rows = jagged_dim(q) if is_jagged else None
        if rows:  # the padding of v is zero, so padded keys add nothing
            q, k, v = to_dense(q), to_dense(k), to_dense(v)
        length = q._size(1)
        q, k, v = (transpose(x, 1, -2) for x in (q, k, v))
        scores = product("bmm", "rcr", q, k) * alpha0
        weights = _EPILOGUES[epilogue_math_name](scores if bias is None else scores + bias) * alpha1
        if alpha1_divide_by_seq_len:
            weights = aten("div", weights, length)
        if causal_type != CausalType.NO_CAUSAL:
            weights = aten(
                "tril" if causal_type == CausalType.UPPER_RIGHT_EMPTY else "triu", weights, diagonal=0
            )
        y = transpose(product("bmm", "rrr", weights, v), 1, -2)
        return to_jagged(y, rows) if rows else y

    return run


for _style in ("classic", "fmha_style"):
    define(f"{_style}_b2b_bmm", _back_to_back(False))
    define(f"grouped_{_style}_b2b_bmm", _back_to_back(True))
