"""Block layouts for `ingot.attention`: square NumPy arrays of booleans, to combine with `|`.

Each covers `length` tokens in blocks of `block_size`. The other arguments count blocks.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ._runtime.arguments import count
from ._runtime.errors import InputError

__all__ = ["global_blocks", "local", "random", "strided"]


def _blocks(length: int, block_size: int) -> NDArray[np.int_]:
    return np.arange(-(-count("length", length) // count("block_size", block_size, 1)))


def local(length: int, block_size: int, radius: int = 1) -> NDArray[np.bool_]:
    """Each block sees itself and `radius` blocks to either side."""
    blocks = _blocks(length, block_size)
    return np.asarray(abs(blocks[:, None] - blocks) <= count("radius", radius))


def global_blocks(length: int, block_size: int, indices: Sequence[int] = (0,)) -> NDArray[np.bool_]:
    """These blocks see all others, and all others see them. Negative indices count from the end."""
    chosen = np.zeros(len(_blocks(length, block_size)), bool)
    try:
        chosen[list(indices)] = True
    except (IndexError, TypeError) as error:
        raise InputError(f"indices is {indices!r}; list some of the {len(chosen)} blocks") from error
    return chosen[:, None] | chosen


def strided(length: int, block_size: int, stride: int) -> NDArray[np.bool_]:
    """Each block sees those that are a multiple of `stride` away, itself included."""
    blocks = _blocks(length, block_size)
    return np.asarray((blocks[:, None] - blocks) % count("stride", stride, 1) == 0)


def random(
    length: int, block_size: int, per_row: int, *, heads: int | None = None, seed: int = 0
) -> NDArray[np.bool_]:
    """Each block sees `per_row` blocks, drawn at random. With `heads`, one layout for each head."""
    blocks = _blocks(length, block_size)
    shape = [*([] if heads is None else [count("heads", heads)]), len(blocks), len(blocks)]
    ranks = np.random.default_rng(count("seed", seed)).permuted(np.broadcast_to(blocks, shape), axis=-1)
    return np.asarray(ranks < count("per_row", per_row))
