"""The attention layers of `nn`. All reach Ingot's attention, and dropout does nothing, as in inference."""

from typing import Any

from ._attention import attend
from ._dims import static
from ._errors import Refused, refuse_options
from ._nn_layers import Linear
from ._nn_module import Module, Parameter
from ._operator import OPERATORS, operator_class
from ._tensor import Tensor, aten_results
from ._views import concatenate, flatten, narrow, reshape, transpose


def _attend_by_token(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, scale: float | None = None, bias: Any = None
) -> Tensor:
    """From [batch, length, heads, size] to [batch, length, heads * size]."""
    if (
        bias is not None and bias._rank() == 3 and bias._size(0) != 1
    ):  # it has the batch and heads as one axis
        bias = reshape(bias, [q._size(0), q._size(2), *bias.shape()[1:]])
    q, k, v = (transpose(x, 1, 2) for x in (q, k, v))
    return flatten(transpose(attend(q, k, v, causal, scale=scale, bias=bias), 1, 2), start_dim=2)


_attention = operator_class("attention", _attend_by_token)()


def vanilla_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, attn_mask: Tensor | None = None
) -> Any:
    return _attention(q, k, v, scale=scale, bias=attn_mask)


class ScaledDotProductAttention(Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        return OPERATORS["mem_eff_attention"](causal=False)(q, k, v)


class FlashAttention(Module):
    def __init__(
        self,
        batch_size: int,
        max_seq_len: int,
        dropout: float = 0,
        causal: bool = False,
        dtype: str = "float16",
    ) -> None:
        self.cu_length = Parameter([batch_size + 1], "int32")
        self.op = OPERATORS["flash_attention"](batch_size, dropout, max_seq_len, causal)

    def forward(self, x: Tensor) -> Any:
        return self.op(x, self.cu_length.tensor())


class _Heads(Module):
    def _set_up(self, dim: int, num_heads: int, has_residual: bool, causal: bool) -> None:
        if dim % num_heads:
            raise Refused(f"{type(self).__name__}: dim={dim} is not a multiple of num_heads={num_heads}")
        self.dim, self.num_heads, self.has_residual, self.causal = dim, num_heads, has_residual, causal

    def _projection(self, dtype: str) -> Any:
        return Linear(self.dim, self.dim, specialization="add" if self.has_residual else None, dtype=dtype)

    def _in_heads(self, x: Tensor, *parts: int) -> Tensor:
        return reshape(x, [x._size(0), -1, *parts, self.num_heads, self.dim // self.num_heads])

    def _project(self, x: Tensor, residual: tuple[Tensor, ...]) -> Any:
        # AITemplate ignores a residual that the layer was not made for.
        return self.proj(x, *residual) if self.has_residual else self.proj(x)


class MultiheadAttention(_Heads):
    """Self-attention on [batch, length, dim]. The last `mask_seq` tokens take `output_mask` in its place."""

    def __init__(
        self,
        dim: int,
        batch_size: int,
        seq_len: int,
        num_heads: int = 8,
        qkv_bias: bool = False,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        has_residual: bool = True,
        causal: bool = False,
        mask_seq: int = 0,
        use_mem_eff: bool = False,
        dtype: str = "float16",
    ) -> None:
        self._set_up(dim, num_heads, has_residual, causal)
        self.mask_seq, self.seq_len = mask_seq, seq_len
        self.cu_length = Parameter([batch_size + 1], "int32")
        if mask_seq:
            self.output_mask = Parameter([mask_seq, num_heads, dim // num_heads], dtype)
        # Where AITemplate would not use FlashAttention, the layer has a bias whatever `qkv_bias` says.
        suits_flash = dim // num_heads in (8, 16, 32, 64, 128) and (seq_len < 512 or batch_size > 2)
        self.use_flash = not use_mem_eff and (suits_flash or seq_len % 2 == 1)
        self.qkv = Linear(dim, 3 * dim, bias=qkv_bias or not self.use_flash, dtype=dtype)
        self.proj = self._projection(dtype)

    def forward(self, x: Tensor, *residual: Tensor) -> Any:
        qkv, offsets = self._in_heads(self.qkv(x), 3), self.cu_length.tensor()
        sequences = static(offsets._size(0)) - 1
        if self.mask_seq:
            tokens = narrow(flatten(qkv, end_dim=1), 0, 0, -self.mask_seq)
            packed = OPERATORS["flash_attention"](sequences, 0, self.seq_len, self.causal)(tokens, offsets)
            y = reshape(concatenate([packed, self.output_mask.tensor()]), x.shape())
        else:
            # Dense attention is faster. It does not read the offsets, so they are checked when they are set.
            offsets._attrs["assumed"] = [i * x._size(1).upper_bound() for i in range(sequences + 1)]
            y = _attention(*aten_results("unbind", qkv, dim=2), self.causal)
            y._sources.append(offsets)
        return self._project(y, residual)


class VanillaMultiheadAttention(_Heads):
    """If it is causal, `attn_mask` is what makes it so."""

    def __init__(
        self,
        dim: int,
        batch_size: int = -1,
        seq_len: int = -1,
        num_heads: int = 8,
        qkv_bias: bool = False,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        has_residual: bool = True,
        causal: bool = False,
        attn_mask: Tensor | None = None,
        mask_seq: int = 0,
    ) -> None:
        refuse_options("VanillaMultiheadAttention", mask_seq=mask_seq)
        if causal != (attn_mask is not None):
            raise Refused(
                "VanillaMultiheadAttention: causal and attn_mask go together; give both, or neither"
            )
        self._set_up(dim, num_heads, has_residual, causal)
        self.attn_mask = attn_mask
        self.qkv = Linear(dim, 3 * dim, bias=qkv_bias)
        self.proj = self._projection("float16")

    def forward(self, x: Tensor, *residual: Tensor) -> Any:
        q, k, v = aten_results("unbind", self._in_heads(self.qkv(x), 3), dim=2)
        return self._project(vanilla_attention(q, k, v, attn_mask=self.attn_mask), residual)


class CrossAttention(_Heads):
    """The lengths come from the operands, and may be dynamic."""

    def __init__(
        self,
        dim: int,
        seq_len: Any,
        seq_len_kv: Any,
        num_heads: int,
        qkv_bias: bool = False,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        has_residual: bool = True,
        causal: bool = False,
        dtype: str = "float16",
    ) -> None:
        self._set_up(dim, num_heads, has_residual, causal)
        self.proj_q, self.proj_k, self.proj_v = (Linear(dim, dim, qkv_bias, dtype=dtype) for _ in range(3))
        self.proj = self._projection(dtype)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *residual: Tensor) -> Any:
        heads = map(self._in_heads, (self.proj_q(q), self.proj_k(k), self.proj_v(v)))
        return self._project(_attention(*heads, self.causal), residual)


class VanillaCrossAttention(CrossAttention):
    pass
