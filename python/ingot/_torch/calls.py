"""Finds out whether a module would compute something else in another call than the one that was traced.

A later call may read what an earlier one stored, and a call may order its dicts or lay out its tensors in
another way. Where the trace gives a hint of either, such calls are traced too, and compared with it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .._runtime.errors import CompileError
from .export import Export
from .fingerprint import fingerprint
from .lower import lower
from .nodes import tensors_in
from .snapshot import MISSING, Place, Snapshot
from .state import written_buffers
from .watch import Keys, map_dicts, stateful

_MOST_CALLS = 8

Calls = Callable[[Any, Any], list[Any]]  # from the arguments and keywords to each call's result


class _Caller(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, structure: Any, calls: Calls) -> None:
        super().__init__()
        self.module, self._structure, self._calls = module, structure, calls

    def forward(self, leaves: list[Any]) -> list[Any]:
        return self._calls(*pytree.tree_unflatten(leaves, self._structure))


def _agree(
    export: Export, program: ExportedProgram, calls: Calls, leaves: Sequence[Any] | None = None
) -> bool:
    """Whether each of the calls computes what `program` does. Raises if they cannot be traced."""
    other, _ = lower(export.through(_Caller(export.module, export.structure, calls), leaves).program)
    ours, theirs = fingerprint(program), fingerprint(other, "module.")
    results = pytree.tree_unflatten(range(len(theirs)), other.call_spec.out_spec)
    expected = pytree.tree_structure(pytree.tree_unflatten(range(len(ours)), program.call_spec.out_spec))
    return theirs == ours * len(results) and all(pytree.tree_structure(x) == expected for x in results)


class _Unreadable:
    """Stands for a value that changes with each call. It can be counted up, added to and printed."""

    def __init__(self) -> None:
        self.recent: list[Any] = []

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("the value differs from call to call")

    def _absorb(self, *_: Any) -> _Unreadable:
        return self

    __bool__ = __eq__ = __ne__ = __hash__ = __iter__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __mod__ = _absorb
    __setitem__ = add = update = extend = appendleft = clear = _absorb

    def append(self, item: Any) -> None:
        self.recent.append(item)

    def __getitem__(self, index: Any) -> Any:
        """What this very call has appended."""
        return self.recent[index] if isinstance(index, int) and index < 0 else self._refuse()

    def __format__(self, spec: str) -> str:
        return "?"


class _LaterCalls:
    """Calls a module until the set of what it changes stops growing.

    Earlier calls get blank tensors, so whatever is kept of those shows in the graph. Other values that go on
    changing might matter only after many calls, so they are made unreadable.
    """

    def __init__(self, export: Export) -> None:
        self._module, self._smallest = export.module, export.smallest_shapes()
        self._stand_ins: list[_Unreadable] = []
        self.hidden: list[str] = []

    def _call(self, inputs: Any) -> tuple[Any, Snapshot]:
        for each in self._stand_ins:
            each.recent.clear()
        snapshot, (args, kwargs) = Snapshot(self._module), pytree.tree_map(lambda x: x, inputs)
        return self._module(*args, **kwargs), snapshot

    def _call_at_smallest(self, inputs: Any) -> None:
        """So that a size which is kept for good differs from the examples'."""
        leaves, structure = pytree.tree_flatten(inputs)
        for i, shape in self._smallest.items():
            leaves[i] = leaves[i].new_empty(shape)
        snapshot = Snapshot(self._module)
        try:
            self._call(pytree.tree_unflatten(leaves, structure))
        except Exception:  # a range often starts below what the module takes
            snapshot.restore()

    def _hide(self, snapshot: Snapshot, place: Place, key: Any) -> None:
        self._stand_ins.append(stand_in := _Unreadable())
        self.hidden.append(place.path_of(key))
        has_grown = not place.by_attribute and any(
            x is MISSING for x in (place.contents.get(key, MISSING), place.get(key))
        )
        if not has_grown and not isinstance(place.holder, np.ndarray):
            place.set(key, stand_in)
            return
        self.hidden[-1] = place.path
        for owner in snapshot.places:
            for name in [name for name, value in owner.contents.items() if value is place.holder]:
                owner.set(name, stand_in)

    def __call__(self, *inputs: Any) -> list[Any]:
        if self._smallest:
            self._call_at_smallest(inputs)
        blanks = pytree.tree_map_only(torch.Tensor, torch.empty_like, inputs)
        results, seen = [], set[str]()
        for _ in range(_MOST_CALLS):
            seen |= {place.path_of(key) for place, key in self._call(blanks)[1].changes()}
            result, snapshot = self._call(inputs)
            results.append(result)
            changes = {place.path_of(key): (place, key) for place, key in snapshot.changes()}
            values = [(place, key) for place, key in changes.values() if not _is_replaced_tensor(place, key)]
            values = [(place, key) for place, key in values if place.path_of(key) not in self.hidden]
            if not values and changes.keys() <= seen:
                return results
            seen |= changes.keys()
            for place, key in values:
                self._hide(snapshot, place, key)
        raise CompileError("the module's state never settles")


def _is_replaced_tensor(place: Place, key: Any) -> bool:
    return key in place.contents and isinstance(place.get(key), torch.Tensor)


def refuse_state(export: Export, program: ExportedProgram) -> None:
    """Buffers pass, as do a cache that only memoises and a value that no call reads."""
    changed = [name for name in export.watch.changed if name not in written_buffers(program)]
    if not changed:
        return
    calls = _LaterCalls(export)
    try:
        if _agree(export, program, calls):
            return
    except CompileError as error:
        raise stateful(list(dict.fromkeys(calls.hidden or changed))) from error
    raise stateful(changed)


def _reorderings(count: int) -> Iterator[Callable[[list[Any]], list[Any]]]:
    """Reversing swaps every pair, and rotating moves every key."""
    yield lambda keys: keys[::-1]
    if count > 2:
        yield lambda keys: keys[1:] + keys[:1]


def ordered_keys(export: Export, program: ExportedProgram) -> set[Keys]:
    """The keys of those dicts among the inputs, **kwargs included, whose order makes a difference."""
    collected = export.collected if len(export.collected) > 1 and tensors_in(export.collected) else {}
    suspects = {*export.watch.iterated, *([tuple(collected)] if collected else [])}

    def matters(chosen: set[Keys], reorder: Callable[[list[Any]], list[Any]]) -> bool:
        def reordered(mapping: dict[Any, Any], keys: Keys) -> dict[Any, Any]:
            for key in reorder(list(keys)) if keys in chosen else ():
                mapping[key] = mapping.pop(key)
            return mapping

        def call(args: Any, kwargs: Any) -> list[Any]:
            args, values = map_dicts(lambda x: reordered(x, tuple(x)), (args, list(kwargs.values())))
            return [
                export.module(*args, **reordered(dict(zip(kwargs, values, strict=True)), tuple(collected)))
            ]

        try:
            return not _agree(export, program, call)
        except CompileError:
            return True

    def any_matters(chosen: set[Keys]) -> bool:
        return any(matters(chosen, reorder) for reorder in _reorderings(max(map(len, chosen))))

    if not suspects or not any_matters(suspects):
        return set()
    return {keys for keys in suspects if len(suspects) == 1 or any_matters({keys})} or suspects


def branches_on_strides(export: Export, program: ExportedProgram) -> bool:
    """Most code that asks for strides only chooses between a view and a copy."""

    def differs(leaves: Sequence[Any]) -> bool:
        try:
            return not _agree(export, program, lambda args, kwargs: [export.module(*args, **kwargs)], leaves)
        except CompileError:  # nor would the module take such tensors
            return False

    return export.watch.reads_strides and any(map(differs, export.other_layouts()))
