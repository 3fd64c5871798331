"""Declares Ingot's operators to PyTorch, so that a trace keeps each whole. src/import gives their meaning."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .._runtime import eager


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> torch.Tensor:
    leading = list(q.shape[:-1])
    # The batch broadcasts. Heads do not, and a packed tensor has no batch.
    if min(q.dim(), k.dim(), v.dim()) > 3:
        leading[:-2] = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])  # type: ignore[no-untyped-call]
    return q.new_empty([*leading, v.shape[-1]])


def _declare(name: str, parameters: str, result: Callable[..., torch.Tensor]) -> None:
    names = [parameter.split()[1] for parameter in parameters.split(",")]

    def run(*args: Any) -> Any:
        return eager.run(name, dict(zip(names, args, strict=False)), args[-1])

    schema = f"({parameters}, str? device) -> Tensor"
    torch.library.custom_op(f"ingot::{name}", run, mutates_args=(), schema=schema).register_fake(result)


_declare(
    "attention",
    "Tensor q, Tensor k, Tensor v, int before, int after, bool from_end, Tensor? mask, Tensor? bias, "
    "float? scale, float? softcap, Tensor? layout, int block_size, Tensor? offsets, Tensor? kv_offsets, "
    "SymInt? max_length",
    _attention,
)
_declare(
    "to_padded",
    "Tensor values, Tensor offsets, SymInt length, float padding",
    lambda values, offsets, length, *_: values.new_empty([offsets.shape[0] - 1, length, *values.shape[1:]]),
)
_declare(
    "from_padded",
    "Tensor padded, Tensor offsets, SymInt tokens",
    lambda padded, offsets, tokens, _: padded.new_empty([tokens, *padded.shape[2:]]),
)
_declare(
    "pool",
    "Tensor values, Tensor offsets, str reduction",
    lambda values, offsets, *_: values.new_empty([offsets.shape[0] - 1, *values.shape[1:]]),
)


def call_operator(name: str, arguments: Mapping[str, Any], device: str | None) -> Any:
    home = next(iter(arguments.values())).device
    args = [torch.tensor(x, device=home) if isinstance(x, np.ndarray) else x for x in arguments.values()]
    return getattr(torch.ops.ingot, name)(*args, device)
