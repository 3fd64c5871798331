"""Norms, softmax and reductions."""

from collections.abc import Callable, Sequence
from typing import Any

from ._dims import as_dim
from ._elementwise import cast
from ._errors import Refused
from ._images import channels_first, channels_last
from ._operator import OPERATORS, define, operator
from ._tensor import Tensor, aten
from ._views import reshape, unsqueeze


def layer_norm(
    x: Tensor, gamma: Any = None, beta: Any = None, normalized_shape: Any = None, eps: float = 1e-5
) -> Tensor:
    if (shape := normalized_shape) is None:
        shape = x.shape()[-1:] if gamma is None else gamma.shape()
    dims = [as_dim(size) for size in (shape if isinstance(shape, (list, tuple)) else [shape])]
    if x.shape()[-len(dims) :] != dims:
        raise Refused(f"normalized_shape is {dims}, but the input is {x.shape()}")
    return aten("layer_norm", x, normalized_shape=dims, weight=gamma, bias=beta, eps=eps)


def _gated(x: Tensor, normalized: Tensor) -> Tensor:
    return x * aten("sigmoid", normalized)


def _batch(
    x: Tensor, gamma: Any = None, beta: Any = None, normalized_shape: Any = None, eps: float = 1e-5
) -> Tensor:
    """Each of the batch has a scale and shift of its own."""
    y = layer_norm(x, None, None, normalized_shape, eps)
    y = y if gamma is None else y * unsqueeze(gamma, dim=1)
    return _gated(x, y if beta is None else y + unsqueeze(beta, dim=1))


def _group(
    inputs: Sequence[Tensor], gammas: Any, betas: Any, normalized_shapes: Any = None, eps: float = 1e-5
) -> list[Tensor]:
    groups = zip(inputs, gammas, betas, normalized_shapes or [None] * len(inputs), strict=True)
    return [layer_norm(x, gamma, beta, shape, eps) for x, gamma, beta, shape in groups]


def _gated_group(inputs: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    return list(map(_gated, inputs, _group(inputs, *args, **kwargs)))


def _define_layer_norm(name: str, function: Callable[..., Any], shape_parameter: str) -> None:
    """The constructor and the call both take the normalized shape, and the call's comes first."""
    define(name, function)

    class LayerNorm(OPERATORS[name]):  # type: ignore[misc,valid-type]
        def __init__(self, normalized_shape: Any = None) -> None:
            super().__init__()
            self._shape = normalized_shape

        def _get_op_attributes(self) -> dict[str, Any]:
            return {"normalized_shape": self._shape}

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if len(args) > 3:
                args = (*args[:3], self._shape if args[3] is None else args[3], *args[4:])
            elif kwargs.get(shape_parameter) is None:
                kwargs[shape_parameter] = self._shape
            return super().__call__(*args, **kwargs)

    LayerNorm.__name__ = name
    OPERATORS[name] = LayerNorm


_define_layer_norm("layernorm", layer_norm, "normalized_shape")
_define_layer_norm("batch_layernorm_sigmoid_mul", _batch, "normalized_shape")
_define_layer_norm("group_layernorm", _group, "normalized_shapes")
_define_layer_norm("group_layernorm_sigmoid_mul", _gated_group, "normalized_shapes")


def _group_norm(activation: str) -> Callable[..., Tensor]:
    def run(
        x: Tensor,
        gamma: Any = None,
        beta: Any = None,
        normalized_shape: Any = None,
        eps: float = 1e-5,
        *,
        num_groups: int,
        num_channels: int,
    ) -> Tensor:
        if isinstance(normalized_shape, float):  # callers commonly pass epsilon in its place
            eps = normalized_shape
        elif normalized_shape is not None:
            raise Refused(f"normalized_shape={normalized_shape} has no meaning here; leave it out")
        if x._size(-1) != num_channels:
            raise Refused(f"num_channels is {num_channels}, but the input is {x.shape()}")
        y = aten("group_norm", channels_first(x), num_groups=num_groups, weight=gamma, bias=beta, eps=eps)
        return aten(activation, channels_last(y))

    return run


define("group_norm", _group_norm("alias"))
define("group_norm_swish", _group_norm("silu"))


@operator
def bert_embeddings(
    input_ids: Tensor,
    token_type_ids: Tensor,
    position_ids: Tensor,
    word_embeddings: Tensor,
    token_type_embeddings: Tensor,
    position_embeddings: Tensor,
    gamma: Tensor,
    beta: Tensor,
    eps: float = 1e-5,
) -> Tensor:
    words = aten("embedding", word_embeddings, indices=input_ids)
    types = aten("embedding", token_type_embeddings, indices=token_type_ids)
    places = aten("embedding", position_embeddings, indices=position_ids)
    return layer_norm(words + types + places, gamma, beta, None, eps)


@operator
def softmax(x: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return reshape(softmax(reshape(x, [-1]), 0), x.shape())
    return aten("softmax", x, dim=dim)


def _typed(x: Tensor, dtype: str | None) -> Tensor:
    return x if dtype is None else cast(x, dtype)


def _reduction(name: str) -> Callable[..., Tensor]:
    def run(x: Tensor, *, dim: Any, keepdim: bool = False, dtype: str | None = None) -> Tensor:
        # PyTorch would widen a sum of integers.
        return cast(aten(name, _typed(x, dtype), dim=dim, keepdim=bool(keepdim)), dtype or x.dtype())

    return run


for _name, _aten in {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}.items():
    define(f"reduce_{_name}", _reduction(_aten))


@operator
def var(x: Tensor, *, dim: Any, unbiased: bool, keepdim: bool = False, dtype: str | None = None) -> Tensor:
    return aten("var", _typed(x, dtype), dim=dim, correction=int(unbiased), keepdim=bool(keepdim))


@operator
def vector_norm(
    x: Tensor, *, ord_kind: Any = 2, dim: Any = None, keepdim: bool = False, dtype: str | None = None
) -> Tensor:
    return aten("linalg_vector_norm", _typed(x, dtype), float(ord_kind), dim=dim, keepdim=bool(keepdim))


@operator
def argmax(x: Tensor, *, dim: int = 0) -> Tensor:
    if dim not in (-1, x._rank() - 1):
        raise Refused(f"dim={dim} is ambiguous, as AITemplate takes the last axis whatever it says; give -1")
    return aten("argmax", x, dim=-1)
