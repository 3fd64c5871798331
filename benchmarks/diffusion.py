"""Runs a whole Stable Diffusion 1.5 pipeline in fp16, with random weights, in PyTorch and then through Ingot.

Prints JSON: each side's time, peak device memory and error against fp32, and the time of a LoRA swap.
"""

from __future__ import annotations

import argparse
import gc
import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch

import ingot

sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
from accuracy import relative_error
from pipelines import full_pipeline


def seconds(run: Callable[[], Any]) -> float:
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

    def measure() -> dict[str, float]:
        gc.collect()
        torch.cuda.empty_cache()
        result = {"error": relative_error(draw(), exact)}
        if on_gpu:
            # PyTorch's allocator keeps its peak, and the driver's count includes Ingot's memory.
            free, total = torch.cuda.mem_get_info(options.device)
            result |= {"seconds": seconds(draw), "device_mb": (total - free) / 1e6}
        return result

    exact = draw()
    pipe.to(dtype=torch.float16)
    results = {"pytorch": measure()}
    compile_s = seconds(
        lambda: ingot.diffusers.accelerate(pipe, options.side, options.side, device=options.device)
    )
    host_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    results["ingot"] = measure() | {"compile_s": compile_s, "process_peak_host_mb": host_mb}

    layers = ["to_q", "to_k", "to_v", "to_out.0"]
    pipe.unet.add_adapter(peft.LoraConfig(r=32, target_modules=layers, init_lora_weights=False))
    swap_s = seconds(lambda: draw(1)) - seconds(lambda: draw(1))
    results["ingot"] |= {"lora_swap_s": swap_s, "seconds_with_lora": seconds(draw)}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
