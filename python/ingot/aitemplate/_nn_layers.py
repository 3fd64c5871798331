"""The layers of `nn`, but for attention. Their attributes' names are those of their constants."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ._elementwise import ACTIVATIONS
from ._errors import MissingName, Refused, lacks, refuse_options
from ._fused import find_operator
from ._images import channels_first, channels_last, convolve, pooling
from ._nn_module import Module, Parameter
from ._operator import OPERATORS, operator_class
from ._tensor import Tensor, aten

EXPORTS: dict[str, Any] = {}  # the layers that are made from tables


def _operator_named(name: str) -> Any:
    found = find_operator(name)
    if found is None:
        raise MissingName(lacks(f"ops.{name}"))
    return found


class _Layer(Module):
    """Calls `op` on its first operand, its own parameters, and then any other operands."""

    op: Callable[..., Any]

    def forward(self, x: Tensor, *others: Any) -> Any:
        return self.op(x, *(parameter.tensor() for parameter in self.parameters(recurse=False)), *others)


class _Affine(_Layer):
    def _add_parameters(self, shape: Sequence[Any], outputs: Any, dtype: str) -> None:
        self.weight = Parameter(shape, dtype)
        if outputs is not None:
            self.bias = Parameter([outputs], dtype)

    def forward(self, x: Tensor, *others: Any) -> Any:
        # By name, since a subclass may have further parameters.
        own = [vars(self)[name].tensor() for name in ("weight", "bias") if vars(self).get(name)]
        return self.op(x, *own, *others)


class Linear(_Affine):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        bias: bool = True,
        specialization: str | None = None,
        dtype: str = "float16",
        **kwargs: Any,
    ) -> None:
        self.in_channels, self.use_bias = in_channels, bias
        self._add_parameters([out_channels, in_channels], out_channels if bias else None, dtype)
        self.op = _operator_named(
            "_".join(filter(None, ["gemm_rcr", "bias" if bias else None, specialization]))
        )(**kwargs)


def _sides(size: Any, count: int) -> list[int]:
    return list(size) if isinstance(size, (list, tuple)) else [size] * count


def _define_convolution(name: str) -> None:
    """`Conv2dBiasAddRelu` is a layer around `conv2d_bias_add_relu`."""
    words = re.sub(r"(?<=.)(?=[A-Z])", "_", name.replace("ConvTranspose", "TransposedConv")).lower()

    class Convolution(_Affine):
        def __init__(
            self,
            in_channels: int,
            out_channels: int,
            kernel_size: Any,
            stride: Any = 1,
            padding: Any = 0,
            dilation: Any = 1,
            groups: int = 1,
            dtype: str = "float16",
        ) -> None:
            first, last = (in_channels, out_channels) if "Transpose" in name else (out_channels, in_channels)
            shape = [first, *_sides(kernel_size, 2), last // groups]
            self._add_parameters(shape, out_channels if "Bias" in name else None, dtype)
            self.op = _operator_named(words)(stride, padding, dilation, groups)

    class OnFewChannels(_Affine):
        def __init__(
            self,
            in_channels: int,
            out_channels: int,
            kernel_size: Any,
            stride: Any,
            padding: Any = 0,
            dilation: Any = 1,
            auto_padding: bool = True,
            dtype: str = "float16",
        ) -> None:
            if auto_padding:
                in_channels = 4 if in_channels <= 4 else max(in_channels, 8)
            self._add_parameters([out_channels, *_sides(kernel_size, 2), in_channels], out_channels, dtype)
            self.op = _operator_named(words)(stride, padding, dilation, auto_padding)

    EXPORTS[name] = type(name, (OnFewChannels if name.endswith("FewChannels") else Convolution,), {})


for _ending in (
    *("", "Bias", "BiasRelu", "BiasSigmoid", "BiasHardswish", "BiasAddRelu", "BiasAddHardswish"),
    *("BiasFewChannels", "BiasReluFewChannels", "BiasHardswishFewChannels", "Depthwise", "DepthwiseBias"),
):
    _define_convolution(f"Conv2d{_ending}")
_define_convolution("ConvTranspose2dBias")
_define_convolution("ConvTranspose2dBiasRelu")


class Conv3d(_Affine):
    _SIDES = 3

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        dtype: str = "float16",
        bias: bool = False,
    ) -> None:
        sides = self._SIDES
        shape = [out_channels, *_sides(kernel_size, sides), in_channels // groups]
        self._add_parameters(shape, out_channels if bias else None, dtype)
        self.op = operator_class(
            f"conv{sides}d", lambda x, w, b=None: convolve(x, w, b, sides, stride, padding, dilation, groups)
        )()


class Conv1d(Conv3d):
    _SIDES = 1

    def __init__(self, *args: Any, name: str = "conv1d", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for role, parameter in self.named_parameters():
            parameter.tensor()._attrs["name"] = f"{name}_{role}"


class LayerNorm(_Affine):
    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, dtype: str = "float16", **ignored: Any
    ) -> None:
        self.eps, self.dim = eps, _sides(normalized_shape, 1)
        self.weight, self.bias = Parameter(self.dim, dtype), Parameter(self.dim, dtype)
        self.op = OPERATORS["layernorm"]()

    def forward(self, x: Tensor) -> Any:
        return super().forward(x, self.dim, self.eps)


class GroupNorm(_Affine):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        dtype: str = "float16",
        use_swish: bool = False,
        **ignored: Any,
    ) -> None:
        if not affine:
            raise Refused("GroupNorm: affine=False is ambiguous, as AITemplate scales and shifts regardless")
        self.eps = eps
        self._add_parameters([num_channels], num_channels, dtype)
        self.op = OPERATORS["group_norm_swish" if use_swish else "group_norm"](num_groups, num_channels)

    def forward(self, x: Tensor) -> Any:
        return super().forward(x, None, self.eps)


class _BatchNorm(Module):
    """On the last axis, or with `permute_input_output` on the second."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        dtype: str = "float16",
        permute_input_output: bool = False,
        **ignored: Any,
    ) -> None:
        self.eps, self.permute_input_output = eps, permute_input_output
        for name in ("weight", "bias", "running_mean", "running_var"):
            setattr(self, name, Parameter([num_features], dtype))
        self.num_batches_tracked = Parameter([], dtype, value=0)

    def forward(self, x: Tensor) -> Tensor:
        own = {name: vars(self)[name].tensor() for name in ("weight", "bias", "running_mean", "running_var")}
        if self.permute_input_output:
            return aten("batch_norm", x, **own, eps=self.eps)
        return channels_last(aten("batch_norm", channels_first(x), **own, eps=self.eps))


for _name in ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d"):
    EXPORTS[_name] = type(_name, (_BatchNorm,), {})


class Embedding(Module):
    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self.weight = Parameter(shape, dtype)

    def tensor(self) -> Tensor:
        return self.weight.tensor()


class BertEmbeddings(Module):
    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        max_position_embeddings: int,
        type_vocab_size: int,
        layer_norm_eps: float,
        hidden_dropout_prob: float,
        dtype: str = "float16",
    ) -> None:
        self.word_embeddings = Embedding([vocab_size, hidden_size], dtype)
        self.position_embeddings = Embedding([max_position_embeddings, hidden_size], dtype)
        self.token_type_embeddings = Embedding([type_vocab_size, hidden_size], dtype)
        self.LayerNorm = LayerNorm(hidden_size, layer_norm_eps, dtype)

    def forward(self, input_ids: Tensor, token_type_ids: Tensor, position_ids: Tensor) -> Any:
        norm = self.LayerNorm
        tables = (self.word_embeddings, self.token_type_embeddings, self.position_embeddings)
        own = [*(table.weight for table in tables), norm.weight, norm.bias]
        ids = (input_ids, token_type_ids, position_ids)
        return OPERATORS["bert_embeddings"]()(*ids, *(each.tensor() for each in own), norm.eps)


class DualGemm(_Layer):
    def __init__(
        self, in_channels: int, out_channels: int, fast_gelu: bool = True, dtype: str = "float16"
    ) -> None:
        self.w1, self.w2 = (Parameter([out_channels, in_channels], dtype) for _ in range(2))
        self.op = _operator_named("dual_gemm_rcr_fast_gelu" if fast_gelu else "dual_gemm_rcr_silu")()


class T5DenseGatedGeluDense(_Layer):
    def __init__(self, in_channels: int, out_channels: int, dtype: str = "float16") -> None:
        self.wi_0_weight, self.wi_1_weight = (Parameter([out_channels, in_channels], dtype) for _ in range(2))
        self.wo = Linear(out_channels, in_channels, bias=False, dtype=dtype)
        self.op = _operator_named("dual_gemm_rcr_fast_gelu")()

    def forward(self, x: Tensor) -> Any:
        return self.wo(super().forward(x))


def _gelu(approximate: str = "none") -> Any:
    refuse_options("GELU", approximate=approximate not in ("none", "tanh") and approximate)
    return operator_class("gelu", ACTIVATIONS["fast_gelu" if approximate == "tanh" else "gelu"])()


def _pool(name: str) -> Callable[..., Any]:
    operator = operator_class(name, pooling(name))
    return lambda kernel_size, stride=None, padding=0: operator(kernel_size, stride, padding)


def _multi_level(*args: Any, **kwargs: Any) -> Any:
    operator = OPERATORS["multi_level_roi_align"](*args, **kwargs)
    return lambda x, *others: operator(*(x if isinstance(x, (list, tuple)) else [x]), *others)


def _unchanged(x: Tensor) -> Tensor:
    return x


# Layers without parameters, each by the function that takes its options and gives its `forward`.
_PLAIN: dict[str, Callable[..., Any]] = {
    "Identity": lambda dtype="float16": _unchanged,
    "Dropout": lambda p=0, dtype="float16": _unchanged,
    "DropPath": lambda dtype="float16": _unchanged,
    "GELU": _gelu,
    "Softmax": lambda dim=None: lambda x: OPERATORS["softmax"]()(x, dim),
    "MaxPool2d": _pool("max_pool2d"),
    "MaxPool3d": _pool("max_pool3d"),
    "AvgPool2d": _pool("avg_pool2d"),
    "Upsampling2d": OPERATORS["upsampling2d"],
    "Upsampling2dAdd": OPERATORS["upsampling2d_add"],
    "Nhwc3to8": OPERATORS["nhwc3to8"],
    "Ndhwc3to8": OPERATORS["ndhwc3to8"],
    "Reshape": OPERATORS["reshape"],
    "View": OPERATORS["reshape"],
    "Flatten": OPERATORS["flatten"],
    "RoiAlign": OPERATORS["roi_align"],
    "FPNRoiAlign": _multi_level,
}


def _define_plain(name: str, make: Callable[..., Any]) -> None:
    def initialize(self: _Layer, *args: Any, **kwargs: Any) -> None:
        self.op = make(*args, **kwargs)

    EXPORTS[name] = type(name, (_Layer,), {"__init__": initialize})


for _name, _make in _PLAIN.items():
    _define_plain(_name, _make)
