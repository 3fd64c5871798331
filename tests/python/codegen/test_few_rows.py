"""Large linear layers of up to 16 rows stream their weights."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from backends import AMPERE, GPUS, HOPPER
from harness import UNTIMED, Case, randn
from ingot._runtime.model import plan_of


def layer(rows, columns=1027, depth=4104, **options):
    def function(x, w, bias):
        return F.gelu(F.linear(x, w, bias))

    return Case(
        function, [randn(rows, depth)], [randn(columns, depth) / depth**0.5, randn(columns)], **options
    )


@pytest.mark.parametrize("backend", HOPPER + AMPERE)
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float16), (13, torch.bfloat16)])
def test_ragged_sizes(rows, dtype, backend):
    layer(rows, dtype=dtype).check(backend, uses="few_rows")


@pytest.mark.parametrize("backend", HOPPER)
def test_a_range_streams_only_its_few_rows(backend):
    case = layer(3, dynamic=[{0: Dim("rows", min=1, max=40)}])
    model = case.check(backend, more=[(randn(rows, 4104),) for rows in (8, 9, 16, 17)])
    streams = ["few_rows" in plan_of(model).launches_at({"rows": rows})[0]["name"] for rows in (1, 16, 17)]
    assert streams == [True, True, False]


def test_small_layers_keep_their_tiles():
    assert "few_rows" not in layer(1, 768, 768).compile(UNTIMED).kernels[0].name


@pytest.mark.parametrize("gpu", GPUS[:2])
@pytest.mark.parametrize("rows", [5, 16])
def test_every_candidate(rows, gpu):
    assert layer(rows).check_every_candidate(gpu) == 12
