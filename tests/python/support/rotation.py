"""A plugin for runs that must end in time, which `.ci/test_gpu.py` loads with `-p rotation`.

Tests marked `rotates` come last, in an order that the seed decides, and none starts after the deadline.
"""

from __future__ import annotations

import collections
import random
import re
import time
from collections.abc import Generator

import pytest

# A machine that has only what it takes to use Ingot may lack these.
OPTIONAL = ("diffusers", "expecttest", "peft", "ray", "starlette", "tritonclient")
OUT_OF_TIME = "left for another run"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--seed", default="", help="decides the order of the tests that rotate")
    parser.addoption("--deadline", type=float, default=float("inf"), help="in seconds since the epoch")
    parser.addoption("--rotate-all", action="store_true", help="as if every test were marked 'rotates'")


def rotates(item: pytest.Item) -> bool:
    return item.config.getoption("--rotate-all") or item.get_closest_marker("rotates") is not None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    missing = report.failed and re.search(r"No module named '(\w+)'", report.longreprtext)
    if missing and missing[1] in OPTIONAL:
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {missing[1]}")
    return report


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Tests for GPUs that are absent are dropped, so that the shares count only what could run."""
    runnable = [item for item in items if not item.get_closest_marker("skip")]
    rotating = list(filter(rotates, runnable))
    random.Random(config.getoption("--seed")).shuffle(rotating)
    taken: collections.Counter[str] = collections.Counter()
    for item in rotating:
        file = item.nodeid.partition("::")[0]
        item.user_properties.append(("rotates", file))
        if (marker := item.get_closest_marker("rotates")) and "most" in marker.kwargs:
            taken[file] += 1
            if taken[file] > marker.kwargs["most"]:
                item.add_marker(pytest.mark.skip(reason=OUT_OF_TIME))
    # Those of every candidate take minutes, so none may start late.
    fixed = sorted(
        (item for item in runnable if not rotates(item)), key=lambda item: "candidate" not in item.name
    )
    items[:] = fixed + rotating


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if rotates(item) and time.time() > item.config.getoption("--deadline"):
        pytest.skip(OUT_OF_TIME)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    started: dict[str, dict[str, bool]] = collections.defaultdict(dict)
    for outcome in ("passed", "failed", "error", "skipped"):
        for report in terminalreporter.getreports(outcome):
            if report.when == "collect" and report.skipped:
                terminalreporter.line(f"Left out {report.nodeid}: {report.longrepr[2]}")
            elif file := dict(getattr(report, "user_properties", ())).get("rotates"):
                started[file][report.nodeid] = OUT_OF_TIME not in report.longreprtext
    for file, tests in sorted(started.items()):
        terminalreporter.line(f"Ran {sum(tests.values())} of the {len(tests)} tests that rotate in {file}")
