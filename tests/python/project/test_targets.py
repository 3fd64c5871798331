"""Only src/target names a GPU target or holds its number of multiprocessors. Comments and docstrings may."""

import ast
import re
from pathlib import Path

import pytest

import ingot

ROOT = Path(__file__).parents[3]
NAMES = "|".join(row["name"] for row in ingot._core.gpu_targets())
# A prefix tells targets apart too. The name of a file, and a format for the driver's numbers, do not.
FORBIDDEN = re.compile(rf"""\b(?:{NAMES})a?\b(?!\.txt)|["'](?:sm_\d*|gfx\w*)["']|(?<![\w.])132\b""")
CPP_TOKENS = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\])')|//[^\n]*|/\*.*?\*/""", re.S)


def faults(suffix, text):
    if suffix in (".py", ".pyi"):
        nodes = list(ast.walk(ast.parse(text)))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        code = " ".join(repr(x.value) for x in nodes if isinstance(x, ast.Constant) and x not in docstrings)
    else:
        code = CPP_TOKENS.sub(lambda token: token[1] or "", text)
    return [found.strip("\"'") for found in FORBIDDEN.findall(code)]


def test_no_code_outside_the_table_knows_a_target():
    found = {
        str(path.relative_to(ROOT)): faults(path.suffix, path.read_text())
        for folder in ("src", "python", "emulator", "include")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".cpp", ".h", ".cuh", ".py", ".pyi")
    }
    assert {path for path, names in found.items() if names} == {"src/target/target.cpp"}


@pytest.mark.parametrize(
    ("suffix", "text", "expected"),
    [
        (".cpp", 'if (plan.target == "sm_90") return;', ["sm_90"]),
        (".cpp", 'f("//", name.starts_with("gfx"));', ["gfx"]),
        (".cpp", "constexpr int kCount = 132;", ["132"]),
        (".cpp", '// "sm_90" has 132\nf("sm_90.txt", "sm_{}{}", 0.132, 1320); /* gfx942 */', []),
        (".py", 'is_old = target in ("sm_80", "gfx90a")', ["sm_80", "gfx90a"]),
        (".py", 'target.startswith("sm_") and 132', ["132", "sm_"]),
        (".py", 'def f():\n    """For "sm_90"."""  # 132', []),
    ],
)
def test_a_fault_is_found(suffix, text, expected):
    assert faults(suffix, text) == expected
