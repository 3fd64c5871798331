import html.parser
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ingot
from ingot._cli.outputs import shell_word
from ingot._tools.folding import fold, fold_echoes
from small_graphs import affine_graph

NAMES = [
    "</script><img src=x onerror=alert(1)><!--",
    "two\nlines\r",
    "*/ #error ??/",
    "backslash\\",
    "\x1b[31mred\x9b\u202e",
    "[bold]$style ${data} {0} ../'\"é",
]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], Path(path).read_text()
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes))

    def handle_data(self, text):
        if self.tags and ("id", "data") in self.tags[-1][1] and text.strip():
            self.data = json.loads(text)


def chain(names):
    """A matmul for each name, then a sum."""
    graph = ingot.Graph()
    x = graph.input("x", "float32", [8, 8])
    for i, name in enumerate(names):
        graph.set_layer(name)
        x = graph.linear(x, graph.weight(f"{name}{i}", np.eye(8, dtype=np.float32) * 20))
    graph.output(names[0], graph.sum(x, [1]))
    return graph


def test_the_page(cli):
    model = ingot.compile(chain(list("abcdef")), target="sm_90", device="emulator")
    model.save("m.ingot")
    assert cli("inspect m.ingot --html") == "wrote m.html\n"
    page = Page("m.html")
    assert not any(name in ("src", "href") for _, attributes in page.tags for name, _ in attributes)
    assert not re.search(r"innerHTML|insertAdjacentHTML|document\.write|url\(|@import", page.text)
    assert "default-src 'none'" in page.text
    launches = page.data["launches"]
    assert page.data["folded"] == [[[0], [1], [2], [3], [4], [5]], 6]
    assert [launch["sources"] for launch in launches] == [[], [0], [1], [2], [3], [4], [5]]
    assert [page.data["sources"][str(each["kernel"])] for each in launches] == [
        k.source for k in model.kernels
    ]
    arena = page.data["arena"]
    assert sorted((each["first"], each["last"]) for each in arena) == [(i, i + 1) for i in range(8)]
    assert max(each["offset"] + each["bytes"] for each in arena) == model.memory.arena


def test_the_page_with_a_profile(cli):
    ingot.compile(affine_graph(), target="sm_90", device="emulator").save("m.ingot")
    Path("p.json").write_text(
        profile := cli("profile m.ingot --device emulator --runs 1 --dim batch=2 --json")
    )
    cli("inspect m.ingot --html page.html --profile p.json")
    for shown, timed in zip(Page("page.html").data["launches"], json.loads(profile)["launches"], strict=True):
        assert (shown["microseconds"], shown["bytes"]) == (timed["microseconds"], timed["bytes"])

    command = "inspect m.ingot --html --profile p.json"
    for text, complaint in [
        (profile.replace('"fc"', '"other"'), "launch 1 differs"),
        (profile.replace('"batch": 2', '"batch": 7'), "are outside"),
        ("{}", "it lacks 'sizes'"),
        (profile[:-9], "cannot read 'p.json'"),
    ]:
        Path("p.json").write_text(text)
        assert complaint in cli(command, 1)
    assert "give --html" in cli("inspect m.ingot --profile p.json", 1)
    assert "would replace the model" in cli("inspect m.ingot --html m.ingot", 1)


def test_the_page_of_a_cpu_model(cli):
    model = ingot.compile(affine_graph(), target="cpu")
    model.save("m.ingot")
    cli("inspect m.ingot --html")
    assert Page("m.html").data["graph"] == model.graph_text


@pytest.mark.parametrize(
    ("keys", "folded"),
    [
        ("", []),
        ("abcc", [0, 1, 2, 3]),
        ("xabababy", [0, [[1, 2], [3, 4], [5, 6]], 7]),
        ("aaaaabaaaaab", [[[[[0], [1], [2], [3], [4]], 5], [[[6], [7], [8], [9], [10]], 11]]]),
        ("aaaaaxbcbcbcb", [[[0], [1], [2], [3], [4]], 5, [[6, 7], [8, 9], [10, 11]], 12]),
    ],
)
def test_folding(keys, folded):
    assert fold(keys) == folded


def test_a_run_that_comes_back_is_folded():
    keys = "xabcdefgyzabcdefgabc"
    assert fold_echoes(fold(keys), keys) == ([*range(10), [[*range(10, 17)]], 17, 18, 19], {10: 1})


def test_names_stay_text(cli):
    models = {}
    for file, names in [("odd", NAMES), ("plain", list("abcdef"))]:
        models[file] = ingot.compile(chain(names), target="sm_90", device="emulator")
        models[file].save(f"{file}.ingot")
        ingot.compile(chain(names), target="cpu", precision="fp16").save(f"{file}16.ingot")
        cli(f"inspect {file}.ingot --html")
    assert [k.source for k in models["odd"].kernels] == [k.source for k in models["plain"].kernels]
    assert Page("odd.html").tags == Page("plain.html").tags
    assert [launch["layers"][0] for launch in Page("odd.html").data["launches"][:6]] == NAMES
    assert models["odd"].graph_text.count("\n") == models["plain"].graph_text.count("\n")
    assert not re.search("[\x1b\x9b\r]", models["odd"].graph_text)

    for command, status in [
        ("inspect {}.ingot", 0),
        ("inspect {}.ingot --graph", 0),
        ("profile {0}.ingot --device emulator --runs 1 --trace {0}.json", 0),
        ("verify {}16.ingot", 3),
    ]:
        odd, plain = (cli(command.format(file), status) for file in models)
        assert odd.replace("\n", "").isprintable()
        assert odd.count("\n") == plain.count("\n")
        assert "backslash\\" in odd and r"\x1b[31mred" in odd
    assert [event["name"] for event in json.loads(Path("odd.json").read_text())["traceEvents"][1:7]] == NAMES


def test_advice_can_be_pasted_into_a_shell():
    command = ["bash", "-c", "printf '%s\\0' " + " ".join(map(shell_word, NAMES))]
    assert subprocess.run(command, capture_output=True, check=True).stdout.decode().split("\0")[:-1] == NAMES
