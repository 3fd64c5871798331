"""What a C program pays to run a file: seconds to its first result, library size and device memory."""

from __future__ import annotations

import argparse
import ctypes
import random
import subprocess
import time
from pathlib import Path

import numpy as np
from process_memory import device_mb

import ingot
from ingot._runtime.model import plan_of

SHAPES = 200  # enough to fill the cache of graphs


def seconds_to_result(*command: str) -> float:
    """Until the program prints its first line."""
    start = time.perf_counter()
    with subprocess.Popen(["stdbuf", "--output=L", *command], stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline(), "the program printed no result"
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="examples/run_model.c, built")
    parser.add_argument("model", help="a .ingot file")
    options = parser.parse_args()
    times = [seconds_to_result(options.program, options.model, "cuda:0") for _ in range(3)]
    print("seconds to the first result:", *(f"{each:.2f}" for each in times))
    library = Path(ingot._core.__file__).with_name("lib") / "libingot_runtime.so"
    print(f"runtime library: {library.stat().st_size / 1e6:.2f} MB")

    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
    context = device_mb()
    model = ingot.load(options.model, "cuda:0")
    for _ in range(SHAPES):
        sizes = {name: random.randint(*bounds) for name, bounds in model.dims.items()}
        shapes = plan_of(model).input_shapes(sizes)
        model.run([np.ones(shape, port.dtype) for port, shape in zip(model.inputs, shapes, strict=True)])
    planned = (model.memory.weights + model.memory.arena) / 1e6
    rest = device_mb() - context - planned
    print(f"device MB: context {context:.0f}, weights and arena {planned:.0f}, the rest {rest:.0f}")


if __name__ == "__main__":
    main()
