"""Runs one of Ingot's operators by itself, as a model that is compiled on first use."""

import collections
import dataclasses
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import _core
from .._core import graph as core
from .build import build, choose_target, option_text, progress
from .errors import CompileError, InputError
from .model import Model, allocate, repeated_call
from .strides import Window, placement, window_of
from .tensors import Library, check_readable, gpu_of, is_torch, library_of, type_name

_OFFSETS = ("offsets", "kv_offsets")
TENSORS = ("q", "k", "v", "mask", "bias", "layout", *_OFFSETS, "values", "padded")
_LENGTHS = ("max_length", "length", "tokens")

_EXACT_SHAPES = 3  # after so many, the sizes that have varied become dynamic
_MOST_CALLS = 4096
_MOST_MODELS, _MOST_BYTES, _ALWAYS_KEPT = 64, 4 << 30, 4

_Place = tuple[str, str, int]  # of a size: an argument, a field of its Window, and an axis


@dataclasses.dataclass(frozen=True)
class _Dim:
    name: str
    most: int


@dataclasses.dataclass
class _Entry:
    key: Any
    model: Model
    checked: weakref.WeakValueDictionary[int, Any]  # the tensors of offsets that passed


@dataclasses.dataclass(frozen=True)
class _Call:
    """How to serve arguments that are placed in one way."""

    key: Any  # of the model
    windows: dict[str, Window]
    carriers: list[Any]  # empty tensors whose shapes tell the model its sizes


@dataclasses.dataclass(frozen=True)
class _Repeat:
    """All that `repeat` needs for arguments with one key."""

    entry: _Entry
    call: _core.RepeatedCall
    library: Library
    new_result: Callable[[], Any]
    offsets: list[int]  # the positions of those that the host must see checked
    learns: bool  # an argument requires gradients


_lock = threading.Lock()
_repeats: dict[bytes | None, _Repeat] = {}
_history: dict[Any, list[dict[_Place, int]]] = {}
_calls: dict[Any, _Call] = {}
_models: collections.OrderedDict[Any, _Entry] = collections.OrderedDict()


def is_traced() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_compiling())


def repeat(given: tuple[Any, ...]) -> Any:
    """The result if `run` has run on arguments that differ from these only in their addresses, or else None.

    A short kernel takes less time than the checks and look-ups of `run`, which would come out the same.
    """
    if is_traced():
        return None
    key = _core.call_key(given)
    with _lock:
        found = _repeats.get(key)
        if found is None:
            return None
        _models.move_to_end(found.entry.key)
    if found.learns and sys.modules["torch"].is_grad_enabled():
        return None
    library = found.library
    stream = library.current_stream()
    result = found.new_result()
    found.call.run(given, library.lend([result], stream, ("the result",)), stream)
    if found.offsets:
        _after_launch(found.entry, [given[i] for i in found.offsets])
    return result


def run(name: str, arguments: Mapping[str, Any], device: Any, given: tuple[Any, ...] = ()) -> Any:
    tensors = {key: value for key, value in arguments.items() if key in TENSORS and value is not None}
    for key, tensor in tensors.items():
        # The call checks the others, which are not read before it.
        if is_torch(tensor) and not _is_plain(tensor):
            check_readable(tensor, key)
    first = next(iter(tensors.values()))
    device = device or gpu_of(first)
    seen = (
        name,
        device,
        *((value.dtype, placement(value)) if key in tensors else value for key, value in arguments.items()),
    )
    with _lock:
        found = _calls.get(seen)
        if found is None or found.key not in _models:
            if len(_calls) == _MOST_CALLS:
                _calls.clear()
            found = _calls[seen] = _prepare(name, arguments, tensors, device)
        _models.move_to_end(found.key)
        entry = _models[found.key]
    inputs = [window.enclosing(tensors[key]) for key, window in found.windows.items()]
    inputs += [
        first.new_empty(shape) if is_torch(first) else _empty(entry, first, shape) for shape in found.carriers
    ]
    (result,) = entry.model.run(inputs)
    if is_torch(result) and result.is_cuda:
        _after_launch(entry, [tensors[key] for key in _OFFSETS if key in tensors])
    if given:
        _remember(given, entry, [TENSORS.index(key) for key in found.windows], inputs, result)
    return result


def _remember(
    given: tuple[Any, ...], entry: _Entry, sources: list[int], inputs: list[Any], result: Any
) -> None:
    """`sources` has the positions in `given` of the tensors that the first inputs enclose."""
    key = _core.call_key(given)
    if key is None or not _core.are_plain([*inputs, result]):
        return
    found = _Repeat(
        entry,
        repeated_call(entry.model, inputs, given, sources),
        library_of(inputs),
        # With the size by position it takes twice as long.
        functools.partial(
            sys.modules["torch"].empty, size=list(result.shape), dtype=result.dtype, device=result.device
        ),
        [i for i in sources if TENSORS[i] in _OFFSETS and result.is_cuda],
        any(given[i].requires_grad for i in sources),
    )
    with _lock:
        if len(_repeats) == _MOST_CALLS:
            _repeats.clear()
        if entry.key in _models:
            _repeats[key] = found


def _is_plain(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return type(tensor) is torch.Tensor and not tensor.is_nested and torch._C._has_storage(tensor)


def _empty(entry: _Entry, like: Any, shape: list[int]) -> Any:
    dtype = type_name(like.dtype)
    return allocate(entry.model, dtype, shape) if gpu_of(like) else np.empty(shape, dtype)


def _after_launch(entry: _Entry, offsets: list[Any]) -> None:
    is_new = any(id(tensor) not in entry.checked for tensor in offsets)
    if is_new and not sys.modules["torch"].cuda.is_current_stream_capturing():
        # The caller has no model to ask about faults. All layers share a batch's offsets, so this is rare.
        entry.model.synchronize()
        entry.checked.update({id(tensor): tensor for tensor in offsets})


def _prepare(name: str, arguments: Mapping[str, Any], tensors: Mapping[str, Any], device: Any) -> _Call:
    windows = {key: window_of(tensor) for key, tensor in tensors.items()}
    sizes: dict[_Place, int] = {
        (key, "", 0): arguments[key] for key in _LENGTHS if arguments.get(key) is not None
    }
    for key, window in windows.items():
        for field in ("shape", "whole", "starts"):
            sizes.update({(key, field, axis): size for axis, size in enumerate(getattr(window, field))})
    # Kernels are made for their heads and row widths, and a size of 1 may broadcast.
    heads = -2 if "offsets" in tensors else -3
    fixed = {
        (key, field, axis): size
        for (key, field, axis), size in sizes.items()
        if size < 2
        or (key in ("q", "k", "v") and axis - len(windows[key].shape) in (heads, -1))
        or (key in ("values", "padded") and axis > (key == "padded"))
    }
    options = {
        key: value for key, value in arguments.items() if key not in tensors and (key, "", 0) not in sizes
    }
    kinds = [(key, type_name(tensors[key].dtype), window.order) for key, window in windows.items()]
    family = (name, device, *options.items(), *kinds, *fixed.items(), *sizes)
    history = _history.get(family, [])
    shapes = _generalized(sizes, history)
    model_key = frozenset([(family, *shapes.values())])  # which, unlike a tuple, remembers its hash
    if model_key not in _models:
        graph, target = _graph(name, options, kinds, shapes), choose_target(None, "", device)
        with progress() as report:
            _add(model_key, build(graph, target=target, device=option_text(device), progress=report))
    if len(history) < _EXACT_SHAPES and sizes not in history:
        _history[family] = [*history, sizes]
    values = {dim: sizes[place] for place, dim in shapes.items()}
    return _Call(model_key, windows, [[0, values[dim]] for dim in _carried(shapes)])


def _generalized(sizes: dict[_Place, int], history: list[dict[_Place, int]]) -> dict[_Place, int | _Dim]:
    """Sizes that have always been equal share a dimension, which reaches to the next power of two."""
    if len(history) < _EXACT_SHAPES or sizes in history:
        return dict(sizes)
    dims: dict[tuple[int, ...], _Dim] = {}
    shapes: dict[_Place, int | _Dim] = {}
    for place, size in sizes.items():
        seen = (size, *(earlier[place] for earlier in history))
        label = "_".join(map(str, place)) if place[1] else place[0]
        own = _Dim(label, max(1 << (size - 1).bit_length(), 16))
        shapes[place] = size if len(set(seen)) == 1 else dims.setdefault(seen, own)
    return shapes


def _carried(shapes: Mapping[_Place, int | _Dim]) -> list[_Dim]:
    """The dimensions that no input has."""
    given = {size for (_, field, _), size in shapes.items() if field == "whole"}
    return [size for size in dict.fromkeys(shapes.values()) if isinstance(size, _Dim) and size not in given]


def _graph(
    name: str,
    options: Mapping[str, Any],
    kinds: list[tuple[str, str, tuple[int, ...]]],
    shapes: Mapping[_Place, int | _Dim],
) -> core.Graph:
    graph = core.Graph()
    dims = {
        dim: graph.dim(dim.name, 2, dim.most)
        for dim in dict.fromkeys(shapes.values())
        if isinstance(dim, _Dim)
    }
    sizes = {place: dims[size] if isinstance(size, _Dim) else size for place, size in shapes.items()}
    arguments = {**options, **{place[0]: sizes[place] for place in shapes if not place[1]}}
    try:
        for key, dtype, order in kinds:
            shape, whole, starts = (
                [sizes[key, field, axis] for axis in range(len(order))]
                for field in ("shape", "whole", "starts")
            )
            x = core.add_input(graph, key, dtype, whole, order)
            for axis in range(len(order)):
                if shapes[key, "whole", axis] not in (1, shapes[key, "shape", axis]):
                    cut = {"self": x, "dim": axis, "start": starts[axis], "length": shape[axis]}
                    x = core.add_aten(graph, "aten.narrow.default", cut, name)
            arguments[key] = core.add_aten(graph, "aten.expand.default", {"self": x, "size": shape}, name)
        for dim in _carried(shapes):
            graph.input(dim.name, kinds[0][1], [0, dims[dim]])
        graph.output("output", core.add_aten(graph, f"ingot.{name}.default", arguments, name))
    except CompileError as error:
        raise InputError(str(error).replace(f"layer '{name}'", name, 1)) from None
    return graph


def _add(key: Any, model: Model) -> None:
    _models[key] = _Entry(key, model, weakref.WeakValueDictionary())
    while len(_models) > _ALWAYS_KEPT and (
        len(_models) > _MOST_MODELS or sum(each.model.memory.arena for each in _models.values()) > _MOST_BYTES
    ):
        _models.popitem(last=False)
        _repeats.clear()  # they would keep it alive
