"""Error and speed of fp32 models under each `precision`, beside torch.compile, as a Markdown table."""

from __future__ import annotations

import argparse
import copy
import functools
import multiprocessing
import tempfile
import threading
from pathlib import Path

import torch
import workloads
from measure import relative_errors
from report import table
from timing import Run, captured, interleaved, peer_of
from torch.utils._pytree import tree_leaves
from turns import Turns

import ingot

MODELS = {
    "BERT-base, 8 x 128": (workloads.bert_encoder, workloads.tokens(8, 128)),
    "ResNet-50, batch 32": (workloads.resnet50, workloads.images(32)),
}
# By whether the peer may use TF32.
PRECISIONS = {False: ["fp32", "tf32x3"], True: ["tf32", "fp16", "bf16"]}


def measure(title: str, has_tf32: bool, lock: Path, compiled: threading.Barrier) -> list[dict[str, str]]:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = has_tf32
    make_module, make_inputs = MODELS[title]
    turns = Turns(lock)
    with turns.take(), torch.device("cuda"):
        module, inputs = make_module().eval().to(memory_format=torch.channels_last), make_inputs()
        wide = [x.double() if x.is_floating_point() else x for x in inputs]
        exact = tree_leaves(copy.deepcopy(module).double()(*wide))
        module(*inputs)  # the peer reuses cuDNN's choices
    program, peer = torch.export.export(module, inputs), functools.partial(peer_of(module), *inputs)
    runs: dict[str, Run] = {}
    with turns.compiling():
        for precision in PRECISIONS[has_tf32]:
            runs[precision] = functools.partial(ingot.compile(program, precision=precision), *inputs)
        peer()
    compiled.wait()
    with turns.take():
        errors = {side: max(relative_errors(run(), exact)) for side, run in {**runs, "peer": peer}.items()}
        times = interleaved({**runs, "peer": captured(peer)[0]}, rounds=30, calls=1)
    return [
        {
            "Model": title,
            "`precision`": precision,
            "The peer's TF32": "on" if has_tf32 else "off",
            "Time (ms)": f"{times[precision]:.2f} / {times['peer']:.2f}",
            "Speedup": f"{times['peer'] / times[precision]:.2f}",
            "Error": f"{errors[precision]:.1e} / {errors['peer']:.1e}",
        }
        for precision in runs
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    jobs = [(title, has_tf32) for title in MODELS for has_tf32 in PRECISIONS]
    context = multiprocessing.get_context("spawn")
    with tempfile.NamedTemporaryFile() as lock, context.Manager() as manager, context.Pool(len(jobs)) as pool:
        compiled = manager.Barrier(len(jobs), timeout=600)
        parts = pool.starmap(measure, [(*job, Path(lock.name), compiled) for job in jobs], chunksize=1)
    print("Pairs are Ingot / torch.compile.\n", *table([row for part in parts for row in part]), sep="\n")


if __name__ == "__main__":
    main()
