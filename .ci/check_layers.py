#!/usr/bin/env python3
"""check_layers.py [ROOT]: holds every #include and import to the table of folders in docs/architecture.md.

A file belongs to the longest row that matches the start of its path; `*` matches within one name. It may use
its own row, the rows that "May use" names, and whatever those may use. A row is named by any end of its path
that no other row has. Neither the table nor the files may form a cycle. Imports inside functions count.
"""

import ast
import fnmatch
import graphlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import TypeVar

TABLE = "docs/architecture.md"
CHECKED = ("include", "src", "kernels", "emulator", "python")
INCLUDE_FOLDERS = ("src", "include", "kernels", "emulator/include")
SUFFIXES = (".h", ".c", ".cpp", ".cuh", ".py", ".pyi")

Node = TypeVar("Node")


def cycle_in(graph: Mapping[Node, Set[Node]]) -> str:
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " -> ".join(map(str, reversed(error.args[1])))
    return ""


def read_table(text: str) -> dict[str, set[str]]:
    """By row, all the rows that it may use."""
    found = re.search(r"^\| Folder \| Its job \| May use \|\n\|[-|]+\|\n((?:\|.*\n)+)", text, re.MULTILINE)
    if not found:
        raise ValueError('there is no table "Folder | Its job | May use"')
    cells = [[cell.strip(" `/") for cell in line.split("|")] for line in found[1].splitlines()]
    names = {row[1]: re.findall(r"[^`,\s]+", row[-2]) for row in cells}

    def row_named(name: str) -> str:
        rows = [row for row in names if f"/{row}".endswith(f"/{name.rstrip('/')}")]
        if len(rows) != 1:
            raise ValueError(f"'{name}' must name one row, but names {rows}")
        return rows[0]

    allowed = {row: set(map(row_named, used)) for row, used in names.items()}
    if cycle := cycle_in(allowed):
        raise ValueError(f"the table has a cycle: {cycle}")
    for row in graphlib.TopologicalSorter(allowed).static_order():
        allowed[row] = allowed[row].union([row], *(allowed[used] for used in allowed[row]))
    return allowed


def row_of(file: Path, table: Iterable[str]) -> str | None:
    def matches(parts: list[str]) -> bool:
        return len(parts) <= len(file.parts) and all(map(fnmatch.fnmatchcase, file.parts, parts))

    rows = [row for row in table if matches(row.split("/"))]
    return max(rows, key=lambda row: (row.count("/"), "*" not in row), default=None)


def includes(file: Path, text: str) -> Iterator[tuple[int, list[Path]]]:
    """Each line that may name another file, and the places where that would be, in the order of search."""
    for number, line in enumerate(text.splitlines(), 1):
        if found := re.match(r'\s*#\s*include\s*(["<])([^">]+)', line):
            folders: list[Path | str] = [file.parent, *INCLUDE_FOLDERS] if found[1] == '"' else ["include"]
            yield number, [Path(os.path.normpath(Path(folder, found[2]))) for folder in folders]


def imports(file: Path, text: str) -> Iterator[tuple[int, list[Path]]]:
    def places(*modules: Path) -> list[Path]:
        return [
            Path(f"{x}{end}") for x in modules for end in (".py", ".pyi", "/__init__.py", "/__init__.pyi")
        ]

    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, places(Path("python", *each.name.split(".")))) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1] if node.level else Path("python")
            module = start.joinpath(*(node.module or "").split("."))
            yield from ((node.lineno, places(module / each.name, module)) for each in node.names)


def problems(root: Path) -> Iterator[str]:
    try:
        table = read_table((root / TABLE).read_text())
    except ValueError as error:
        yield f"{TABLE}: {error}"
        return
    found = [x.relative_to(root) for top in CHECKED for x in (root / top).rglob("*") if x.suffix in SUFFIXES]
    rows = {file: row_of(file, table) for file in sorted(found)}
    for folder in sorted({file.parent for file, row in rows.items() if row is None}):
        yield f"{folder}: this folder has no row in {TABLE}"
    for name in table:
        if not any(row_of(file, [name]) for file in rows):
            yield f"{TABLE}: the row {name} has no files"

    graph: dict[Path, set[Path]] = {file: set() for file in rows}
    for file, row in rows.items():
        read = imports if file.suffix == ".py" else includes  # a stub, which is never run, has no includes
        for line, places in read(file, (root / file).read_text()):
            used = next((place for place in places if place in rows), None)
            if used is None or used in graph[file]:
                continue
            graph[file].add(used)
            if row and rows[used] and rows[used] not in table[row]:
                yield f"{file}:{line}: uses {used}, but {row} may not use {rows[used]}"
    if cycle := cycle_in(graph):
        yield f"these files form a cycle: {cycle}"


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1])) or None)
