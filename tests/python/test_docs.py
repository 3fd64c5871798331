import pathlib
import re
import textwrap

from ingot._core import graph

DOCS = pathlib.Path(__file__).parents[2] / "docs"
PAGE = DOCS / "attention.md"


def test_the_examples_of_attention_run():
    """They hold their own assertions."""
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), str(PAGE), "exec"), {"__name__": "examples"})


def operator_table():
    names = [name.removeprefix("aten.").rpartition(".")[0] for name in graph.aten_names()]
    shown = sorted({f"`{name}`" for name in names if not name.startswith("ingot.")})
    return textwrap.fill(", ".join(shown), 120) + "\n"


def test_the_table_of_operators_is_current():
    table = operator_table()
    assert (DOCS / "operators.md").read_text().endswith("\n\n" + table), f"it should end with:\n{table}"
