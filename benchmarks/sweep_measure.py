"""Compiles, checks and times one architecture of the sweep."""

from __future__ import annotations

import argparse
import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from architectures import Inputs, build
from kernel_times import kernel_times
from measure import relative_errors
from torch import nn
from torch.utils._pytree import tree_leaves
from turns import Turns

import ingot
from ingot._compile import compile_with

sys.path.append(str(Path(__file__).parents[1] / "tests/python/support"))
from accuracy import assert_accurate, converted, randomize

ROUNDS, BURST = 12, 3


def calibrate(module: nn.Module, inputs: Inputs) -> None:
    """Moves batch norm's statistics near the real ones, or a deep net would overflow or ignore its input."""
    if norms := [each for each in module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]:
        for norm in norms:
            norm.train().momentum = 0.9
        module(**inputs)
        module.eval()


def reference(module: nn.Module, inputs: Inputs) -> Any:
    """Calibrates the module, and gives its result. A copy runs, since some models cache tensors in fp32."""
    twin = copy.deepcopy(module)
    calibrate(twin, inputs)
    module.load_state_dict(twin.state_dict())
    return twin(**inputs)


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
    """The least, since other jobs may be loading their models."""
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
    on_gpu, turns = options.device != "cpu", Turns(lock)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    if on_gpu:
        torch.cuda.set_device(options.device)
    module, inputs = build(name, small=not on_gpu)
    dtype = torch.float16 if on_gpu else torch.float32
    module = randomize(module).to(options.device)
    inputs = converted(inputs, dtype, options.device)
    exact = reference(module, converted(inputs, torch.float32))
    for each in module.modules():
        if isinstance(each, nn.Conv2d):
            each.to(memory_format=torch.channels_last)
    own = module.to(dtype)(**inputs)  # it also fills the module's caches before tracing

    with turns.compiling() as seconds:
        try:
            model = compile_with(
                module,
                (),
                inputs,
                device=options.device,
                check=True,
                shortlist=0 if options.untuned else None,
            )
            facts = {"whole": True, **({"launches": len(model.kernels)} if on_gpu else {})}
        except ingot.CompileError as error:
            facts = {"whole": False, "refusal": str(error)}
            model = torch.compile(module, backend="ingot")
    yield facts | {"compile_s": seconds()}
    yield accuracy(model(**inputs), own if on_gpu else exact, exact)

    if options.target and isinstance(model, ingot.Model):
        halves = copy.deepcopy(module).half(), (), converted(inputs, torch.float16)
        yield {"launches": len(ingot.compile(*halves, target=options.target).kernels)}
    if not on_gpu:
        return
    ours, eager = functools.partial(model, **inputs), functools.partial(module, **inputs)
    with turns.take():
        yield {"ms": milliseconds(ours)}
    try:
        theirs = graphed(eager)
    except RuntimeError:  # the model waits for the device, or copies from the host
        theirs = eager
    with turns.take():
        yield {"eager_ms": milliseconds(theirs), "eager_graphed": theirs is not eager}
    if options.profile and isinstance(model, ingot.Model):
        kernel_times(ours)  # the first trace is slow to start
        with turns.take():
            yield {"kernels_us": kernel_times(ours), "summaries": [each.summary for each in model.kernels]}
