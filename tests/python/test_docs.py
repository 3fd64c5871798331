import pathlib
import re

PAGE = pathlib.Path(__file__).parents[2] / "docs/attention.md"


def test_the_examples_of_attention_run():
    """They hold their own assertions."""
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), str(PAGE), "exec"), {"__name__": "examples"})
