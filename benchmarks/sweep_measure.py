"""Compiles, checks and times one architecture of the sweep, at one batch."""

from __future__ import annotations

import argparse
import copy
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from architectures import Inputs, build
from kernel_times import kernel_times
from measure import relative_errors
from timing import Run, captured, interleaved, peer_of
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from turns import Turns

import ingot
from ingot._compile import compile_with

sys.path.append(str(Path(__file__).parents[1] / "tests/python/support"))
from accuracy import assert_accurate, converted, randomize

Facts = dict[str, Any]

ROUNDS, BURST = 15, 3
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def calibrate(module: nn.Module, inputs: Inputs) -> None:
    """Moves batch norm's statistics near the real ones, or a deep net would overflow or ignore its input."""
    if norms := [each for each in module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]:
        for norm in norms:
            norm.train().momentum = 0.9
        module(**inputs)
        module.eval()


def reference(module: nn.Module, inputs: Inputs, calibration: Inputs) -> Any:
    """Calibrates the module, and gives its result. A copy runs, since some models cache tensors in fp32."""
    twin = copy.deepcopy(module)
    calibrate(twin, calibration)
    module.load_state_dict(twin.state_dict())
    return twin(**inputs)


def accuracy(actual: Any, own: Any, exact: Any) -> Facts:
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


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=CHANNELS_LAST.get(x.dim(), torch.contiguous_format))


def compile_ingot(module: nn.Module, inputs: Inputs, options: argparse.Namespace) -> tuple[Any, Facts]:
    shortlist = 0 if options.untuned else None
    try:
        model = compile_with(module, (), inputs, device=options.device, check=True, shortlist=shortlist)
    except ingot.CompileError as error:
        return torch.compile(module, backend="ingot"), {"whole": False, "refusal": str(error)}
    return model, {"whole": True, **({"launches": len(model.kernels)} if options.device != "cpu" else {})}


def measure(name: str, is_large: bool, options: argparse.Namespace, lock: Path) -> Iterator[Facts]:
    """Yields each fact when it is known, so that a later failure or timeout does not cost it."""
    on_gpu, turns = options.device != "cpu", Turns(lock)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    if on_gpu:
        torch.cuda.set_device(options.device)
    with torch.device(options.device):
        architecture = build(name, small=not on_gpu)
    batch = (architecture.large_batch if on_gpu else 2) if is_large else 1
    yield {"batch": batch}
    dtype = torch.float16 if on_gpu else torch.float32
    module = randomize(architecture.module).to(options.device)
    inputs = converted(architecture.inputs(batch), dtype, options.device)
    if not name.endswith("videomae"):  # whose frames come before its channels
        inputs = tree_map_only(torch.Tensor, channels_last, inputs)
    calibration = converted(architecture.inputs(max(batch, 2)), torch.float32, options.device)
    with turns.take(alone=False):
        exact = reference(module, converted(inputs, torch.float32), calibration)
    for each in module.modules():
        if isinstance(each, nn.Conv2d | nn.Conv3d | nn.ConvTranspose3d):
            each.weight.data = channels_last(each.weight.data)
    torch.backends.cudnn.benchmark = not options.no_peer  # the peer reuses its choices
    module.to(dtype)
    with turns.take(alone=on_gpu and not options.no_peer):
        own = module(**inputs)  # it also fills the module's caches before tracing

    with turns.compiling() as seconds:
        model, facts = compile_ingot(module, inputs, options)
    yield facts | {"compile_s": seconds()}
    with turns.take(alone=False):
        yield accuracy(model(**inputs), own if on_gpu else exact, exact)

    if options.target and isinstance(model, ingot.Model):
        halves = copy.deepcopy(module).half(), (), converted(inputs, torch.float16)
        yield {"launches": len(ingot.compile(*halves, target=options.target).kernels)}
    if not on_gpu:
        return
    del own, exact
    torch.cuda.empty_cache()  # all the jobs share the GPU's memory
    runs: dict[str, Run] = {"ms": functools.partial(model, **inputs)}
    if not options.no_peer:
        peer = functools.partial(peer_of(module), **inputs)
        with turns.compiling() as seconds:
            peer()
        yield {"peer_compile_s": seconds()}
        with turns.take(alone=False):
            peer()
            runs["peer_ms"], _ = captured(peer)
    with turns.take():
        yield interleaved(runs, ROUNDS, BURST)
    if options.profile and isinstance(model, ingot.Model):
        kernel_times(runs["ms"])  # the first trace is slow to start
        with turns.take():
            profiles = {key.replace("ms", "kernels_us"): kernel_times(run) for key, run in runs.items()}
        yield profiles | {"summaries": [each.summary for each in model.kernels]}
