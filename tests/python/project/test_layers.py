"""The check of layers passes on this repository, and finds each kind of fault in a small one."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
problems = runpy.run_path(str(ROOT / ".ci/check_layers.py"))["problems"]

TABLE = """| Folder | Its job | May use |
|---|---|---|
| `src/base` | a | |
| `src/gen` | b | base |
| `src/gen/families/*` | c | gen |
| `python/pkg/_low` | d | |
| `python/pkg/*.py` | e | `_low` |
"""
FILES = {
    "docs/architecture.md": TABLE,
    "src/base/a.h": "#include <vector>",
    "src/gen/b.h": '#include "base/a.h"',
    "src/gen/nested/c.h": '#include "../b.h"',
    "src/gen/families/matmul/d.h": '#include "base/a.h"\n#include "gen/b.h"',
    "python/pkg/__init__.py": "from ._low.one import x",
    "python/pkg/top.py": "import numpy, pkg._low.two",
    "python/pkg/_low/one.py": "from . import two",
    "python/pkg/_low/two.py": "",
}


def test_this_repository_keeps_to_its_table():
    assert not list(problems(ROOT))


def test_only_the_model_touches_its_engine():
    found = [x for x in (ROOT / "python/ingot").rglob("*.py") if re.search(r"\._engine\b", x.read_text())]
    assert found == [ROOT / "python/ingot/_runtime/model.py"]


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        (
            "src/base/e.h",
            '\n#include "gen/b.h"',
            "e.h:2: uses src/gen/b.h, but src/base may not use src/gen$",
        ),
        ("src/gen/e.h", '#include "families/matmul/d.h"', "src/gen may not use src/gen/families"),
        ("src/base/a.h", '#include "a.h"', "cycle: src/base/a.h -> src/base/a.h"),
        ("src/new/e.h", "", "src/new: this folder has no row"),
        ("python/pkg/_new/e.py", "", "python/pkg/_new: this folder has no row"),
        ("python/pkg/_low/e.py", "from .. import top", "python/pkg/_low may not use python/pkg/"),
        ("python/pkg/_low/e.py", "from pkg import x", "uses python/pkg/__init__.py"),
        ("python/pkg/_low/two.py", "def f():\n    from .one import x", "files form a cycle: .*one.py"),
        ("docs/architecture.md", TABLE.replace("| a | |", "| a | gen |"), "the table has a cycle"),
        ("docs/architecture.md", TABLE.replace("| base |", "| bass |"), "'bass' must name one row"),
        ("docs/architecture.md", TABLE + "| `src/gone` | f | |\n", "the row src/gone has no files"),
        ("docs/architecture.md", "", "there is no table"),
    ],
)
def test_a_fault_is_found(file, text, complaint, tmp_path):
    for name, contents in {**FILES, file: text}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(contents)
    (found,) = problems(tmp_path)
    assert re.search(complaint, found)
