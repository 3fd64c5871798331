"""Compiles, checks and times one architecture of the sweep."""

from __future__ import annotations

import argparse
import copy
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from architectures import Inputs, build
from measure import locked, relative_errors
from torch import nn
from torch.utils._pytree import tree_leaves

import ingot

sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
from accuracy import assert_accurate, converted, randomize

ROUNDS, BURST = 20, 3


def calibrate(module: nn.Module, inputs: Inputs) -> None:
    """Moves batch norm's statistics near the real ones, or a deep net would overflow or ignore its input."""
    if norms := [each for each in module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]:
        for norm in norms:
            norm.train().momentum = 0.9
        module(**inputs)
        module.eval()


def graphed(run: Callable[[], Any]) -> Callable[[], Any]:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def milliseconds(run: Callable[[], Any]) -> float:
    """The least, since the tuners of other jobs share the GPU."""
    least = math.inf
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(ROUNDS):
        start.record()
        for _ in range(BURST):
            run()
        end.record()
        end.synchronize()
        least = min(least, start.elapsed_time(end) / BURST)
    return least


def accuracy(actual: Any, own: Any, exact: Any) -> dict[str, Any]:
    ours, theirs, truth = (tree_leaves(each) for each in (actual, own, exact))
    result = {"error": max(relative_errors(ours, truth)), "eager_error": max(relative_errors(theirs, truth))}
    if not all(x.isfinite().all() for x in (*theirs, *truth)):
        return result | {
            "failure": "PyTorch's own result is not finite, so there is nothing to compare with."
        }
    try:
        assert_accurate(actual, own, exact)
    except AssertionError as error:
        return result | {"accurate": False, "failure": str(error)}
    return result | {"accurate": True}


def measure(name: str, options: argparse.Namespace, lock: Path) -> Iterator[dict[str, Any]]:
    """Yields each fact when it is known, so that a later failure or timeout does not cost it."""
    on_gpu = options.device != "cpu"
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    if on_gpu:
        torch.cuda.set_device(options.device)
    module, inputs = build(name, small=not on_gpu)
    dtype = torch.float16 if on_gpu else torch.float32
    module = randomize(module).to(options.device)
    inputs = converted(inputs, dtype, options.device)
    with locked(lock):
        calibrate(module, converted(inputs, torch.float32))
        exact = module(**converted(inputs, torch.float32))
        for each in module.modules():
            if isinstance(each, nn.Conv2d):
                each.to(memory_format=torch.channels_last)
        own = module.to(dtype)(**inputs) if on_gpu else exact

    start = time.perf_counter()
    try:
        model = ingot.compile(module, (), inputs, device=options.device)
        yield {"whole": True, **({"launches": len(model.kernels)} if on_gpu else {})}
    except ingot.CompileError as error:
        yield {"whole": False, "refusal": str(error)}
        model = torch.compile(module, backend="ingot")
    actual = model(**inputs)
    yield {"compile_s": time.perf_counter() - start, **accuracy(actual, own, exact)}

    if options.target and isinstance(model, ingot.Model):
        halves = copy.deepcopy(module).half(), (), converted(inputs, torch.float16)
        yield {"launches": len(ingot.compile(*halves, target=options.target).kernels)}
    if on_gpu:
        torch.backends.cudnn.benchmark = True
        with locked(lock):
            yield {"ms": milliseconds(lambda: model(**inputs))}
            if options.profile and isinstance(model, ingot.Model):
                yield {"profile_us": model._profile(**inputs)}
            # First without a graph: a capture that fails may leave the device unusable.
            yield {"eager_ms": milliseconds(lambda: module(**inputs)), "eager_graphed": False}
            try:
                replay = graphed(lambda: module(**inputs))
            except RuntimeError:  # the model waits for the device, or copies from the host
                return
            yield {"eager_ms": milliseconds(replay), "eager_graphed": True}
