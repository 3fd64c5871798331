"""The scripts that refit the Hopper matmul's cost model and make its table, on timings that are made up."""

import contextlib
import importlib
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import ingot
from backends import HOPPER
from harness import UNTIMED
from kernel_cases import convolution, linear

MULTIPROCESSORS = 132


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return importlib.import_module


def estimates(fit, rows, costs):
    """In microseconds."""
    model = ingot._core.MatmulCostModel([(fit.shape_of(key), name) for key, name in rows], MULTIPROCESSORS)
    return np.array(model.seconds(list(costs.values()))) * 1e6


@pytest.mark.parametrize(
    ("case", "key"),
    [
        (linear(500, 768, 3072), "matmul 16-bit 1x512x768x3072 residual; rows=500 columns=1 cost=10 float16"),
        (
            convolution(4, 64, 16, 16, 128, 3, padding=1),
            "convolution 16-bit 1x1024x128x576; rows=1024 columns=1 cost=2 float16",
        ),
    ],
)
def test_the_fit_starts_from_the_compilers_estimates(script, case, key):
    fit, stages = script("fit_cost_model"), {}
    case.compile(UNTIMED, dump=stages.__setitem__)
    ((name, shown),) = re.findall(r"(\d+x\w+) of \d+ candidates, (\S+) us", stages["tune.steps"])
    assert f"{estimates(fit, [(key, name)], fit.read_costs(fit.HEADER))[0]:.1f}" == shown
    with pytest.raises(ingot.InputError, match="has no candidate 7x7"):
        estimates(fit, [(key, "7x7")], {})


def candidates_of(fit, key, costs):
    for tile in ("64x64", "64x128", "128x64", "128x128", "128x256"):
        for kind in ("", "_pingpong", "_paired", "_split2", "_split4", "_multicast2x1", "_multicast1x2"):
            with contextlib.suppress(ingot.InputError):
                estimates(fit, [(key, tile + kind)], costs)
                yield key, tile + kind


def test_perturbed_constants_are_recovered(script, tmp_path, capsys):
    fit = script("fit_cost_model")
    header, timings = shutil.copy(fit.HEADER, tmp_path / "costs.h"), tmp_path / "timings.txt"
    present, random = fit.read_costs(header), np.random.default_rng(0)
    true = {name: value * random.choice([0.8, 1.2]) for name, value in present.items()}
    keys = [
        f"matmul 16-bit 1x{m}x{n}x{k}{flags}; rows={m} columns=1 cost={cost} float16"
        for m in (128, 512, 2048, 16384)
        for n, k in [(256, 64), (768, 768), (1024, 4096), (3072, 512)]
        for flags, cost in [("", 1), (" residual", 10), (" scattered", 1)]
    ]
    rows = [row for key in keys for row in candidates_of(fit, key, present)]
    lines = [f"{key}\t{name}\t{x}" for (key, name), x in zip(rows, estimates(fit, rows, true), strict=True)]
    timings.write_text("\n".join([f"a GPU\t{MULTIPROCESSORS}", *lines]))

    fit.refit(timings, header, writes=False)
    assert header.read_text() == fit.HEADER.read_text()
    held_out = r"held out.*\n +before +error +(\S+)%.*\n +after +error +(\S+)%, regret +(\S+)%"
    before, after, regret = map(float, re.search(held_out, capsys.readouterr().out).groups())
    assert before > 5 and after == regret == 0
    fit.refit(timings, header, writes=True)
    assert fit.read_costs(header) == pytest.approx(true, rel=0.02)


@pytest.mark.parametrize("hopper", HOPPER)
def test_the_tuners_records_are_read(hopper, script, tmp_path, monkeypatch):
    table, fit = script("make_table"), script("fit_cost_model")
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path))
    table.tune(*table.linear(64, 64), most_rows=128, shortlist=4, device=hopper["device"])
    rows = [(key, name) for key, times in table.records(tmp_path) for name, _ in times]
    assert len(estimates(fit, rows, fit.read_costs(fit.HEADER))) >= 4
    assert not (tmp_path / "runs").exists()  # it stops before the finalists are timed in a run
    assert any(table.stands_for_its_entry(key) for key, _ in rows)
