"""Times `ingot.attention` beside PyTorch's fused kernels in fp16, checks its results, and prints Markdown.

Every side is captured in a CUDA graph, so the times are of the kernels and not of Python.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ingot

Run = Callable[[], torch.Tensor]

# Batch, heads, queries, keys, head size, causal.
DENSE = [
    (1, 12, 128, 128, 64, False),
    (8, 12, 77, 77, 64, True),
    (64, 12, 384, 384, 64, False),
    (64, 12, 197, 197, 64, False),
    (2, 8, 4096, 4096, 40, False),
    (2, 8, 4096, 77, 40, False),
    (2, 8, 1024, 1024, 80, False),
    (2, 8, 256, 256, 160, False),
    (4, 32, 4096, 4096, 64, False),
    (4, 16, 4096, 4096, 128, False),
    (4, 16, 4096, 4096, 128, True),
]
CHECKED_QUERIES = 256  # the last ones, of the first sequence


@dataclasses.dataclass
class Problem:
    title: str
    flops: float
    ours: Run
    peers: dict[str, Run]
    error: Callable[[torch.Tensor], float]


def operands(batch: int, heads: int, queries: int, keys: int, size: int) -> list[torch.Tensor]:
    """With the heads innermost, as a linear layer leaves them."""
    return [
        torch.randn(batch, length, heads, size).half().transpose(1, 2) for length in (queries, keys, keys)
    ]


def error_of(
    result: torch.Tensor,
    qkv: list[torch.Tensor],
    shows: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
) -> float:
    """Relative L2 against fp64."""
    q, k, v = (x[0].double() for x in qkv)
    rows = torch.arange(q.shape[1])[-CHECKED_QUERIES:]
    mask = shows(rows[:, None], torch.arange(k.shape[1])) if shows else None
    exact = F.scaled_dot_product_attention(q[:, rows], k, v, mask)
    return ((result[0][:, rows] - exact).norm() / exact.norm()).item()


def dense(batch: int, heads: int, queries: int, keys: int, size: int, causal: bool) -> Problem:
    qkv = operands(batch, heads, queries, keys, size)

    def peer(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*qkv, is_causal=causal)

    return Problem(
        f"{batch}, {heads}, {queries}, {keys}, {size}" + (", causal" if causal else ""),
        4 * qkv[0].numel() * keys / (2 if causal else 1),
        lambda: ingot.attention(*qkv, causal=causal),
        {
            "cuDNN": lambda: peer(SDPBackend.CUDNN_ATTENTION),
            "flash": lambda: peer(SDPBackend.FLASH_ATTENTION),
        },
        functools.partial(error_of, qkv=qkv, shows=torch.ge if causal else None),
    )


def packed() -> Problem:
    lengths = torch.randint(16, 513, (64,), device="cpu", generator=torch.Generator().manual_seed(0))
    offsets, first = F.pad(lengths.cumsum(0), (1, 0)).int().cuda(), int(lengths[0])
    qkv = [torch.randn(int(lengths.sum()), 12, 64).half() for _ in range(3)]

    def first_sequence(x: torch.Tensor) -> torch.Tensor:
        return x[None, :first].transpose(1, 2)

    return Problem(
        "packed: 64 sequences of 16 to 512, 12 x 64",
        4 * 12 * 64 * int((lengths**2).sum()),
        lambda: ingot.attention(*qkv, offsets=offsets, max_length=512),
        {
            "flash": lambda: torch.ops.aten._flash_attention_forward(
                *qkv, offsets, offsets, 512, 512, 0.0, False, False
            )[0]
        },
        lambda result: error_of(first_sequence(result), [first_sequence(x) for x in qkv]),
    )


def sparse(size: int) -> Problem:
    length, block = 8192, 128
    layout = (torch.rand(length // block, length // block) < 0.1) | torch.eye(
        length // block, dtype=torch.bool
    )
    density, qkv = layout.float().mean().item(), operands(2, 16, length, length, size)

    def shows(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return layout[query // block, key // block]

    mask = create_block_mask(lambda batch, head, query, key: shows(query, key), None, None, length, length)
    flex = torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs")
    return Problem(
        f"block-sparse: 2, 16, {length}, {length}, {size}; {density:.0%} of {block}-blocks",
        4 * qkv[0].numel() * length * density,
        lambda: ingot.attention(*qkv, layout=layout, block_size=block),
        {"FlexAttention": lambda: flex(*qkv, block_mask=mask)},
        functools.partial(error_of, qkv=qkv, shows=shows),
    )


GROUPS: dict[str, Callable[[], Iterator[Problem]]] = {
    "dense": lambda: (dense(*shape) for shape in DENSE),
    "packed": lambda: iter([packed()]),
    "sparse": lambda: map(sparse, (64, 128)),
    "long": lambda: (dense(1, 8, length, length, 64, True) for length in (1 << 15, 1 << 16, 1 << 17)),
}


def microseconds(runs: dict[str, Run], calls: int, rounds: int = 15) -> dict[str, float]:
    """Medians. The sides take turns, so that all see the same clocks."""
    graphs = {side: torch.cuda.CUDAGraph() for side in runs}
    for side, graph in graphs.items():
        with torch.cuda.graph(graph):
            for _ in range(calls):
                runs[side]()
    times: dict[str, list[float]] = {side: [] for side in runs}
    for _ in range(rounds):
        for side, graph in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[side].append(start.elapsed_time(end) * 1e3 / calls)
    return {side: statistics.median(each) for side, each in times.items()}


def measure(problem: Problem) -> dict[str, Any]:
    runs = {"ingot": problem.ours, **problem.peers}
    errors = {side: problem.error(run()) for side, run in runs.items()}
    arena = next(reversed(ingot._runtime.eager._models.values())).model.memory.arena
    times = microseconds(runs, calls=min(max(int(1e12 / problem.flops), 1), 200))
    peer = min(problem.peers, key=times.__getitem__)
    return {
        "Problem": problem.title,
        "Best peer": peer,
        "Time (us)": f"{times['ingot']:.1f} / {times[peer]:.1f}",
        "Speedup": round(times[peer] / times["ingot"], 2),
        "TFLOP/s": round(problem.flops / times["ingot"] / 1e6),
        "Error": f"{errors['ingot']:.1e} / {errors[peer]:.1e}",
        "Accurate": errors["ingot"] <= 1.5 * errors[peer] + 1e-4,
        "Arena (MB)": round(arena / 1e6, 1),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    groups = parser.parse_args().only
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.set_default_device("cuda")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Pairs are Ingot / the best peer.")
    accurate = True
    for group in groups:
        speedups = []
        for row in map(measure, GROUPS[group]()):
            if not speedups:
                print(f"\n| {' | '.join(row)} |\n" + "|---" * len(row) + "|")
            print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
            speedups.append(row["Speedup"])
            accurate &= row["Accurate"]
        print(f"\n{group}: a speedup of {statistics.geometric_mean(speedups):.2f} in geometric mean.")
    return int(not accurate)


if __name__ == "__main__":
    sys.exit(main())
