"""Error and speed of fp32 models under each `precision`, as a Markdown table."""

from __future__ import annotations

import argparse
import copy
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import workloads
from measure import relative_errors
from torch.utils._pytree import tree_leaves

import ingot

MODELS = {
    "BERT-base, 8 x 128": (workloads.bert_encoder, workloads.tokens(8, 128)),
    "ResNet-50, batch 16": (workloads.resnet50, workloads.images(16)),
}
PRECISIONS = ["fp32", "tf32x3", "tf32", "fp16", "bf16"]


def milliseconds(run: Callable[[], Any]) -> float:
    times = []
    for _ in range(25):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(statistics.median(times[5:]))


def cells(run: Callable[[], Any], exact: list[torch.Tensor]) -> list[str]:
    return [f"{max(relative_errors(run(), exact)):.1e}", f"{milliseconds(run):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", help="by default the best for the GPU")
    target = parser.parse_args().target
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    rows: dict[str, list[str]] = {
        name: [] for name in ["Precision", "---", "PyTorch eager, fp32", *PRECISIONS]
    }
    for title, (make_module, make_inputs) in MODELS.items():
        with torch.device("cuda"):
            module, inputs = make_module().eval(), make_inputs()
        wide = [x.double() if x.is_floating_point() else x for x in inputs]
        exact = tree_leaves(copy.deepcopy(module).double()(*wide))
        program = torch.export.export(module, inputs)
        rows["Precision"] += [f"{title}: error", "Time (ms)"]
        rows["---"] += ["---", "---"]
        rows["PyTorch eager, fp32"] += cells(functools.partial(module, *inputs), exact)
        for precision in PRECISIONS:
            model = ingot.compile(program, target=target, precision=precision)
            rows[precision] += cells(functools.partial(model, *inputs), exact)
    for name, row in rows.items():
        print("| " + " | ".join([name, *row]) + " |")


if __name__ == "__main__":
    main()
