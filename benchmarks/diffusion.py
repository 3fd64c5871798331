"""Runs a whole Stable Diffusion 1.5 pipeline in fp16, with random weights, in PyTorch and then through Ingot.

Prints JSON: each side's time, peak device memory and error against fp32, and for each of three LoRAs
the time of the swap and of the pipeline after it.
"""

from __future__ import annotations

import argparse
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
from process_memory import device_mb

import ingot

sys.path.append(str(Path(__file__).parents[1] / "tests/python/support"))
from accuracy import relative_error
from pipelines import full_pipeline


def timed(run: Callable[[], Any]) -> float:
    """Drawing ends with a copy to the host, so nothing is left running."""
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512, help="in pixels")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", default="cuda:0", help="cuda:N or cpu")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    on_gpu = options.device != "cpu"
    pipe = full_pipeline().to(options.device)
    latents = torch.randn(1, 4, options.side // 8, options.side // 8)

    def draw(steps: int = options.steps) -> torch.Tensor:
        size = {"height": options.side, "width": options.side, "num_inference_steps": steps}
        return pipe("a cat", latents=latents.to(pipe.unet.dtype), output_type="pt", **size).images.cpu()

    def seconds() -> float:
        return statistics.median(timed(draw) for _ in range(3))

    def measure() -> dict[str, Any]:
        gc.collect()
        torch.cuda.empty_cache()
        result = {"error": relative_error(draw(), exact)}
        if on_gpu:  # memory is at its peak, since neither allocator gives any back
            result |= {"device_mb": device_mb(), "seconds": seconds()}
        return result

    exact = draw()
    pipe.to(dtype=torch.float16)
    results = {"pytorch": measure()}
    start = time.perf_counter()
    ingot.diffusers.accelerate(pipe, options.side, options.side, device=options.device)
    compile_s = time.perf_counter() - start
    results["ingot"] = measure() | {"compile_s": compile_s, "lora_swaps_s": [], "seconds_with_lora": []}

    # The first call after a change merges the adapter and sets the weights.
    layers = ["to_q", "to_k", "to_v", "to_out.0"]
    for name in ("first", "second", "third"):
        pipe.unet.add_adapter(peft.LoraConfig(r=32, target_modules=layers, init_lora_weights=False), name)
        results["ingot"]["lora_swaps_s"].append(timed(lambda: draw(1)) - timed(lambda: draw(1)))
        results["ingot"]["seconds_with_lora"].append(seconds())
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
