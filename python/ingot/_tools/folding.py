"""Finds the blocks that a sequence repeats."""

from collections.abc import Hashable, Sequence
from typing import Any

_LONGEST_BLOCK = 256  # keeps the search linear in the length of the sequence
_LEAST_HIDDEN = 4  # a fold takes a row itself, and breaks the reader's way
_SHORTEST_ECHO = 6


def _best_repeat(keys: Sequence[Hashable], start: int, end: int) -> tuple[int, int, int] | None:
    """The start, length and count of the repeat that hides the most. The shortest block wins a tie."""
    best, most_hidden = None, _LEAST_HIDDEN - 1
    for length in range(1, min((end - start) // 2, _LONGEST_BLOCK) + 1):
        matched = 0
        for i in range(start + length, end):
            matched = matched + 1 if keys[i] == keys[i - length] else 0
            if matched > most_hidden and matched % length == 0:
                best, most_hidden = (i + 1 - matched - length, length, matched // length + 1), matched
    return best


def fold(keys: Sequence[Hashable], start: int = 0, end: int | None = None) -> list[Any]:
    """Each item is a position in `keys`, or a repeat: a list that has such items for each of its rounds."""
    end = len(keys) if end is None else end
    repeats, pending = {}, [(start, end)]
    while pending:
        low, high = pending.pop()
        if found := _best_repeat(keys, low, high):
            first, length, count = found
            repeats[first] = length, count
            pending += [(low, first), (first + length * count, high)]
    items: list[Any] = []
    while start < end:
        length, count = repeats.get(start, (1, 1))
        firsts = range(start, start + length * count, length)
        items.append([fold(keys, first, first + length) for first in firsts] if count > 1 else start)
        start += length * count
    return items


def _positions(item: Any) -> list[int]:
    return [item] if isinstance(item, int) else [i for each in item for i in _positions(each)]


def fold_echoes(items: list[Any], keys: Sequence[Hashable]) -> tuple[list[Any], dict[int, int]]:
    """Makes a repeat of one round of each run of items that an earlier run equals, however far back.

    It also gives, by the first position of each, that of the earlier run.
    """
    alike = [tuple(keys[i] for i in _positions(item)) for item in items]
    beginnings: dict[Hashable, int] = {}
    folded, earlier, at = [], {}, 0
    while at < len(items):
        before, length = beginnings.setdefault(tuple(alike[at : at + _SHORTEST_ECHO]), at), 0
        while (
            before + length < at and at + length < len(items) and alike[before + length] == alike[at + length]
        ):
            length += 1
        if length < _SHORTEST_ECHO:
            folded.append(items[at])
            at += 1
            continue
        folded.append([items[at : at + length]])
        earlier[_positions(items[at])[0]] = _positions(items[before])[0]
        at += length
    return folded, earlier
