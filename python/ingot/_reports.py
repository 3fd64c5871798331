"""The text of `ingot inspect` and `ingot doctor`."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
from collections.abc import Callable
from pathlib import Path

import numpy as np

from . import _core
from ._compile import compile, locate_nvrtc
from ._errors import Error, InputError
from ._graph import Graph
from ._model import Model, Port


def bytes_text(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"


def _table(rows: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {text}".rstrip() for label, text in rows)


def _port(port: Port) -> str:
    return f"{port.name}: {port.dtype} [{', '.join(map(str, port.shape))}]"


def overview(model: Model) -> str:
    engine, memory, kernels = model._engine, model.memory, model.kernels
    rows = [("target", model.target)]
    rows += [("dimension", f"{name}: {low} to {high}") for name, (low, high) in model.dims.items()]
    rows += [("guard", guard) for guard in engine.guards]
    rows += [("input", _port(port)) for port in model.inputs]
    rows += [("output", _port(port)) for port in model.outputs]
    elements = sum(int(np.prod(shape)) for _, _, shape in engine.weights)
    rows.append(("weights", f"{len(engine.weights)} tensors, {elements:,} elements"))
    if model.target == "cpu":
        return _table(rows)
    rows += [
        (
            "memory",
            f"{bytes_text(memory.weights)} of weights, and {bytes_text(memory.scratch)} while they load",
        ),
        ("", f"{bytes_text(memory.arena)} of arena, for a peak of {bytes_text(memory.peak_live)} live"),
        ("launches", f"{len(kernels)} at the largest shape"),
    ]
    for number, kernel in enumerate(kernels, 1):
        rows.append(
            (f"{number:>8}", f"{kernel.layers[0]}: {kernel.summary}" if kernel.layers else kernel.summary)
        )
    return _table(rows)


def sources(model: Model, number: int) -> str:
    """Of one launch, counted from 1; or with 0, of each distinct kernel."""
    kernels = model.kernels
    if number > len(kernels) or not kernels:
        raise InputError(f"there is no source to show: this {model.target} model has {len(kernels)} launches")
    launches: dict[str, list[str]] = {}
    for each, kernel in enumerate(kernels, 1):
        if number in (0, each):
            launches.setdefault(kernel.source, []).append(str(each))
    return "\n".join(f"// Launch {', '.join(numbers)}\n{source}" for source, numbers in launches.items())


def _try_model(target: str) -> str:
    graph = Graph()
    weight = np.arange(64 * 64).reshape(64, 64).astype(np.float16) % 3
    graph.output("y", graph.linear(graph.input("x", "float16", [64, 64]), graph.weight("weight", weight)))
    model = compile(graph, target=target)
    if model.device is None:
        return "a small model compiles"
    if not np.array_equal(model(np.eye(64, dtype=np.float16)), weight.T):
        raise Error("a small model gives a wrong result; please report this")
    return "a small model compiles, runs and is right"


def diagnose() -> tuple[str, bool]:
    """The report, and whether all that is installed works. A machine may well have no GPU."""
    rows = [
        ("ingot", f"{_core.version()}, in {Path(_core.__file__).parent}"),
        ("python", platform.python_version()),
    ]

    def check(label: str, action: Callable[[], str]) -> bool:
        try:
            rows.append((label, action()))
        except Error as error:
            rows.append((label, str(error)))
            return False
        return True

    try:
        rows.append(("torch", importlib.metadata.version("torch")))
    except importlib.metadata.PackageNotFoundError:
        rows.append(("torch", "not installed; only compiling a PyTorch model needs it"))
    rows.append(("cache", _core.cache_directory()))
    locate_nvrtc()
    works = has_compiler = check("compiler", _core.kernel_compiler_version)
    gpus = _core.list_gpus() if check("driver", lambda: _driver(len(_core.list_gpus()))) else []
    for device, name, target, memory in gpus:
        support = "" if _core.targets_for(target) else "; it lacks the tensor cores of sm_80 and later"
        rows.append((device, f"{name}, {target}, {bytes_text(memory)}{support}"))
    works &= check("cpu", functools.partial(_try_model, "cpu"))
    for target in ("sm_80", "sm_90") if has_compiler else ():
        works &= check(target, functools.partial(_try_model, target))
    return _table(rows), works


def _driver(gpus: int) -> str:
    return f"CUDA {_core.driver_version()}, with {gpus} GPU{'' if gpus == 1 else 's'}"
