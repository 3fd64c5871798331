"""The dumps that docs/architecture.md shows, and the files and commands that the developers' pages name."""

import re
from pathlib import Path

import pytest

from doc_examples import ROOT, Reader, blocks_of
from ingot._cli import main

ARCHITECTURE, CONTRIBUTING = ROOT / "docs/architecture.md", ROOT / "CONTRIBUTING.md"


def run_blocks(page):
    blocks = blocks_of(page.read_text())
    assert blocks
    with Reader(page) as reader:
        for block in blocks:
            reader.run(block)


def test_the_dumps_are_those_of_the_model(tmp_path, monkeypatch, capsys):
    """A fence such as "text lower.steps" holds some consecutive lines of that stage's dump."""
    monkeypatch.chdir(tmp_path)
    run_blocks(ARCHITECTURE)
    dumps = {path.stem.partition("-")[2]: path.read_text() for path in Path("passes").iterdir()}
    assert main(["inspect", "small.ingot"]) == 0
    dumps["inspect"] = capsys.readouterr().out
    shown = re.findall(r"^```text (\S+)\n(.*?)^```$", ARCHITECTURE.read_text(), re.DOTALL | re.MULTILINE)
    assert shown
    for stage, lines in shown:
        assert lines in dumps[stage], f"{stage} is now:\n{dumps[stage]}"


@pytest.mark.parametrize(("folder", "title"), [("passes", "Graph pass"), ("codegen", "Step pass")])
def test_each_pass_has_a_row(folder, title):
    passes = re.findall(r'\{"(\w+)",', (ROOT / "src" / folder / "pipeline.cpp").read_text())
    table = ARCHITECTURE.read_text().partition(f"| {title} |")[2].partition("\n\n")[0]
    names = " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))
    assert re.findall(r"`(\w+)`", names) == list(dict.fromkeys(passes))


def test_the_commands_exist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(CONTRIBUTING)


@pytest.mark.parametrize("page", [ARCHITECTURE, ROOT / "docs/kernels.md", CONTRIBUTING], ids=lambda x: x.name)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`([\w.]+/[\w./]*)`", page.read_text())
    assert paths
    missing = [
        x for x in paths if not any((ROOT / top / x).exists() for top in ("", "kernels", "src/import"))
    ]
    assert set(missing) <= {".venv/", "build/"}
