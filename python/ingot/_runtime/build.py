"""The builder, whose signatures are in _core/graph.pyi, and the call that makes a model of a graph."""

import contextlib
import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .. import _core
from .._core.graph import Graph
from . import model
from .errors import CompileError
from .model import Model

Report = Callable[[str, int, int], None]


@contextlib.contextmanager
def progress() -> Iterator[Report]:
    """Gives a function of (stage, done, total), which draws only on a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        tasks = {}

        def report(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bar.add_task(stage)
            bar.update(tasks[stage], completed=done, total=total)

        yield report


@functools.cache
def locate_nvrtc() -> None:
    """Points the compiler at NVIDIA's wheel, if it is installed."""
    nvidia = importlib.util.find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or ():
        library = Path(folder, "cu13/lib/libnvrtc.so.13")
        if library.exists():
            _core.set_nvrtc_path(str(library))
            return


def option_text(option: object) -> str:
    return "" if option is None else str(option)


def target_names() -> str:
    return ", ".join(row["name"] for row in _core.gpu_targets())


def choose_target(target: object, precision: str, device: object) -> str:
    chosen = _core.resolve_target(option_text(target), precision, option_text(device))
    if chosen == "cpu" and target is None and device is None and (found := _core.list_gpus()):
        _, name, kind, _ = found[0]
        warnings.warn(
            f"{name} ({kind}) is not a GPU that Ingot has a target for ({target_names()}), so "
            "the model will run on the CPU; pass target='cpu' to say that this is intended",
            stacklevel=4,
        )
    return chosen


class Entry(NamedTuple):
    name: str
    graph: Graph
    metadata: Mapping[str, str] = {}


def build(source: Graph | list[Entry], /, **options: Any) -> Model:
    """The options are those of `_core.compile`."""
    locate_nvrtc()
    entries = source if isinstance(source, list) else [Entry("forward", source)]
    return Model(
        _core.compile([(x.name, x.graph, x.metadata) for x in entries], poison=model.poison, **options)
    )


def _with_own_errors(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """A catch-all overload cannot do this: nanobind would prefer it to converting an int to a Size."""

    @functools.wraps(method)
    def checked(self: Graph, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except TypeError as error:
            raise CompileError(
                f"Graph.{name} cannot take the arguments {args} and {kwargs}; see help(ingot.Graph.{name})"
            ) from error

    return checked


for _name, _method in list(vars(Graph).items()):
    if not _name.startswith("_"):
        setattr(Graph, _name, _with_own_errors(_name, _method))
Graph.__module__ = "ingot"
