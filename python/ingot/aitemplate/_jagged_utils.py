"""`aitemplate.testing.jagged_utils`: jagged tensors in PyTorch, for users' references."""

import random
from collections.abc import Sequence

import torch

from ._dtypes import string_to_torch_dtype
from ._test_utils import _home

Tensors = Sequence[torch.Tensor]


def _places(offsets_list: Tensors) -> tuple[torch.Tensor, ...]:
    """Each row's index in the padded tensor, axis by axis."""
    rows = torch.arange(int(offsets_list[-1][-1]))
    places = []
    for offsets in reversed(offsets_list):
        starts = offsets.cpu().long()
        sequences = torch.searchsorted(starts, rows, right=True) - 1
        places.append(rows - starts[sequences])
        rows = sequences
    return rows, *reversed(places)


def jagged_to_dense(
    jagged: torch.Tensor, offsets_list: Tensors, dense_shape: Sequence[int], padding_value: float = 0.0
) -> torch.Tensor:
    dense = jagged.new_full(tuple(dense_shape), padding_value)
    dense[_places(offsets_list)] = jagged
    return dense


def dense_to_jagged(dense: torch.Tensor, offsets_list: Tensors, padding_value: float = 0.0) -> torch.Tensor:
    """Rows that lie outside the dense tensor get `padding_value`."""
    places = _places(offsets_list)
    inside = torch.stack([place < size for place, size in zip(places, dense.shape, strict=False)]).all(0)
    jagged = dense.new_full((len(inside), *dense.shape[len(places) :]), padding_value)
    jagged[inside] = dense[tuple(place[inside] for place in places)]
    return jagged


def generate_offsets(
    batch_size: int, max_seq_len: int, load_factor: float, offsets_dtype: str, spread_radius: float = 0.1
) -> torch.Tensor:
    """For random lengths around `load_factor * max_seq_len`. At a factor of 1, all are full."""
    middle, spread = int(max_seq_len * load_factor), int(max_seq_len * spread_radius) * (load_factor < 1)
    lengths = torch.tensor(
        [0, *(random.randint(middle - spread, middle + spread) for _ in range(batch_size))]
    )
    return lengths.clamp(0, max_seq_len).cumsum(0).to(_home(), string_to_torch_dtype(offsets_dtype))


def batched_dense_vec_jagged_2d_mul_ref(
    vectors: torch.Tensor, matrices: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    padded = jagged_to_dense(matrices, [offsets], [len(vectors), vectors.shape[2], *matrices.shape[1:]])
    return torch.einsum("bhn,bnhd->bhd", vectors, padded)


def add_jagged_dense_ref(
    jagged: torch.Tensor,
    offsets_list: Tensors,
    dense: torch.Tensor,
    jagged_max_shape: Sequence[int] | None = None,
) -> torch.Tensor:
    padded = jagged_to_dense(jagged, offsets_list, jagged_max_shape or dense.shape)
    return dense_to_jagged(padded + dense, offsets_list)
