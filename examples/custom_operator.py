"""Gives two `torch.library` operators device code: one expression, which fuses, and one whole kernel.

python examples/custom_operator.py [device]
"""

import sys
from typing import Any

import torch

import ingot


@torch.library.custom_op("example::squareplus", mutates_args=())
def squareplus(x: torch.Tensor, b: float) -> torch.Tensor:
    return (x + (x * x + b).sqrt()) / 2


@torch.library.custom_op("example::variation", mutates_args=())
def variation(x: torch.Tensor) -> torch.Tensor:
    return x.diff().abs().sum(1)


# PyTorch needs these to trace the operators.
squareplus.register_fake(lambda x, b: torch.empty_like(x))
variation.register_fake(lambda x: x.new_empty(x.shape[0]))


@ingot.custom.operator("example::squareplus")
def squareplus_code(x: Any, b: float) -> ingot.custom.Pointwise:
    return ingot.custom.Pointwise(f"(x0 + sqrt(x0 * x0 + float({b}))) / 2", [x])


@ingot.custom.operator("example::variation")
def variation_code(x: Any) -> ingot.custom.Kernel:
    code = """
    const auto* row = x0 + block_index() * x0_shape[1];
    const auto at = [&](i64 i) { return widen(load_global(row + i)); };
    float sum = 0;
    for (i64 i = thread_index() + 1; i < x0_shape[1]; i += 32) sum += fabs(at(i) - at(i - 1));
    sum = combine_threads<Sum<float>, 32>(sum);
    if (thread_index() == 0) store(y + block_index(), splat<1>(sum));
    """
    return ingot.custom.Kernel(code, [x], shape=x.shape[:1], dtype=x.dtype, blocks=x.shape[0], threads=32)


class Roughness(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(64, 96)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return variation(squareplus(self.linear(x), 4.0))


def main() -> None:
    module, x = Roughness().eval(), torch.randn(5, 64)
    device = sys.argv[1] if len(sys.argv) > 1 else "cuda:0" if torch.cuda.is_available() else "emulator"
    batch = torch.export.Dim("batch", min=1, max=32)
    model = ingot.compile(module, (x,), dynamic_shapes=({0: batch},), target="sm_80", device=device)
    for kernel in model.kernels:
        print(kernel.summary)
    torch.testing.assert_close(model(x), module(x))
    print(f"It matches PyTorch on {model.device}.")


if __name__ == "__main__":
    main()
