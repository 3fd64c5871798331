"""`ingot doctor`."""

import argparse
import functools
import importlib.metadata
import platform
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .. import _core
from .._compile import compile
from .._core.graph import Graph
from .._runtime.build import locate_nvrtc
from .._runtime.errors import DeviceError, Error
from .arguments import add_json
from .outputs import bytes_text, print_json, table

add_arguments = add_json


def run(options: argparse.Namespace) -> None:
    rows, failed, works = _diagnose()
    if options.json:
        print_json(
            {
                "works": works,
                "checks": {label: {"ok": label not in failed, "text": text} for label, text in rows},
            }
        )
    else:
        print(
            table(
                [
                    (label if i == 0 else "", line)
                    for label, text in rows
                    for i, line in enumerate(text.split("\n"))
                ]
            )
        )
    if not works:
        raise DeviceError("a check failed; see above")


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


def _diagnose() -> tuple[list[tuple[str, str]], set[str], bool]:
    """The report, the checks that failed, and whether all that is installed works. It may have no GPU."""
    rows = [
        ("ingot", f"{_core.version()}, in {Path(_core.__file__).parent}"),
        ("python", platform.python_version()),
    ]

    failed = set()

    def check(label: str, action: Callable[[], str]) -> bool:
        try:
            rows.append((label, action()))
        except Error as error:
            rows.append((label, str(error)))
            failed.add(label)
            return False
        return True

    try:
        rows.append(("torch", importlib.metadata.version("torch")))
    except importlib.metadata.PackageNotFoundError:
        rows.append(("torch", "not installed; only compiling a PyTorch model needs it"))
    rows.append(("cache", _core.cache_directory()))
    locate_nvrtc()
    gpus = _core.list_gpus()
    works, targets = True, ["cpu"]
    for suffix, is_amd in (("", False), (" for AMD", True)):
        own = sorted(row["name"] for row in _core.gpu_targets() if row["is_amd"] == is_amd)
        if check(f"compiler{suffix}", functools.partial(_core.kernel_compiler_version, own[0])):
            targets += own
        # NVRTC comes with Ingot. AMD's compiler matters only to those who have such a GPU.
        elif not is_amd or any(architecture in own for _, _, architecture, _ in gpus):
            works = False
        check(f"driver{suffix}", functools.partial(_core.driver_version, own[0]))
    for device, name, architecture, memory in gpus:
        support = "" if _core.targets_for(architecture) else "; Ingot has no target for it"
        rows.append((device, f"{name}, {architecture}, {bytes_text(memory)}{support}"))
    for target in targets:
        works &= check(target, functools.partial(_try_model, target))
    return rows, failed, works
