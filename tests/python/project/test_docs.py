import logging
import textwrap

import pytest

from doc_examples import ROOT, Block, Reader, blocks_of
from doc_stand_ins import replace_missing_gpus
from ingot._core import graph

DOCS = ROOT / "docs"


def pages():
    for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]:
        if blocks := blocks_of(page.read_text()):
            for_amd = any('target="gfx' in block.code for block in blocks)
            yield pytest.param(page, blocks, id=page.name, marks=[pytest.mark.amd] if for_amd else [])


@pytest.mark.parametrize(("page", "blocks"), list(pages()))
def test_the_examples_run(page, blocks, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    replace_missing_gpus(monkeypatch)
    with Reader(page) as reader:
        for block in blocks:
            print(f"{page.name}:{block.line}")
            reader.run(block)
    # Pipelines and torch.compile only warn where they leave the work to PyTorch.
    assert not [
        x.message for x in caplog.records if x.name.startswith("ingot") and x.levelno >= logging.WARNING
    ]


def test_only_output_and_fragments_are_left_out():
    text = "```\noutput\n```\n```cpp fragment\n{},\n```\n- a list\n  ```python\n  x = 1\n  ```\n"
    assert blocks_of(text) == [Block("python", "x = 1\n", 8)]


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "assert module is None"),
        ("sh", "make test && ingot inspect absent.ingot"),
        ("sh", "pip install '.[torch,absent]'"),
        ("sh", "make absent"),
        ("sh", "cmake --preset absent"),
        ("sh", "python benchmarks/run.py --absent"),
        ("sh", "absent"),
        ("rust", "fn main() {}"),
    ],
)
def test_a_wrong_example_fails(language, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Reader("page.md") as reader, pytest.raises(AssertionError):
        reader.run(Block(language, code, 0))


def operator_table():
    names = [name.removeprefix("aten.").rpartition(".")[0] for name in graph.aten_names()]
    shown = sorted({f"`{name}`" for name in names if not name.startswith("ingot.")})
    return textwrap.fill(", ".join(shown), 120) + "\n"


def test_the_table_of_operators_is_current():
    table = operator_table()
    assert (DOCS / "operators.md").read_text().endswith("\n\n" + table), f"it should end with:\n{table}"
