"""Generation beside transformers with a static cache under torch.compile, as Markdown tables."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import resource
import statistics
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from process_memory import host_mb
from report import table
from timing import Run, captured, milliseconds
from turns import Turns

import ingot
from ingot._integrations.transformers import cache, loop


def _llama(
    width: int, hidden: int, layers: int, heads: int, key_heads: int, vocabulary: int
) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": width < 4096,
    }


_WHISPER = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
MODELS = {
    "GPT-2": ("gpt2", {"n_positions": 2048}),
    "SmolLM2-135M": ("llama", _llama(576, 1536, 30, 9, 3, 49152)),
    "Qwen3-0.6B": ("qwen3", _llama(1024, 3072, 28, 16, 8, 151936) | {"head_dim": 128}),
    "Llama-3.2-1B": ("llama", _llama(2048, 8192, 16, 32, 8, 128256)),
    "Llama-3.1-8B": ("llama", _llama(4096, 14336, 32, 32, 8, 128256)),
    "Whisper-small": (
        "whisper",
        {"d_model": 768}
        | {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in _WHISPER.items()},
    ),
}
CACHE, NEW_TOKENS, WHISPER_TOKENS, LONG_PROMPT, CHECKED_STEPS = 1024, 128, 100, 2048, 5


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    side: str  # "ingot" or "peer"
    batch: int = 1
    tokens: int = CACHE  # a larger cache is for the long prompt
    weights: str | None = None  # their precision


_PEER_PREFILL = Job("Llama-3.2-1B", "peer", 1, LONG_PROMPT)
JOBS = {
    "gpt2": [Job("GPT-2", side) for side in ("ingot", "peer")],
    "smollm2": [Job("SmolLM2-135M", side) for side in ("ingot", "peer")],
    "qwen3": [Job("Qwen3-0.6B", side) for side in ("ingot", "peer")],
    "llama-1b": [Job("Llama-3.2-1B", side) for side in ("ingot", "peer")],
    "batch": [Job("Llama-3.2-1B", side, 32) for side in ("ingot", "peer")],
    "llama-8b": [Job("Llama-3.1-8B", side) for side in ("ingot", "peer")],
    **{
        f"llama-8b-{kind}": [Job("Llama-3.1-8B", "ingot", weights=kind), Job("Llama-3.1-8B", "ingot")]
        for kind in ("int8", "fp8", "int4")
    },
    "whisper": [Job("Whisper-small", side, 1, 448) for side in ("ingot", "peer")],
    "prefill": [Job("Llama-3.2-1B", "ingot", 1, LONG_PROMPT + NEW_TOKENS), _PEER_PREFILL],
    "long-cache": [Job("Llama-3.2-1B", "ingot", 1, 16384), _PEER_PREFILL],
}
Timings = Callable[[], dict[str, float]]


def _build(name: str) -> Any:
    kind, sizes = MODELS[name]
    auto = transformers.AutoModelForSpeechSeq2Seq if kind == "whisper" else transformers.AutoModelForCausalLM
    with torch.device("cuda"):
        module = auto.from_config(transformers.AutoConfig.for_model(kind, **sizes), dtype=torch.bfloat16)
    module.generation_config.eos_token_id = module.generation_config.pad_token_id = None
    return module.eval()


def _prompt(batch: int, length: int) -> torch.Tensor:
    return torch.randint(3, 30000, (batch, length), device="cuda")


def _audio() -> torch.Tensor:
    return torch.randn(1, 80, 3000, device="cuda", dtype=torch.bfloat16)


def _wall_ms(run: Run) -> float:
    return statistics.median([milliseconds(run, 1, on_gpu=False) for _ in range(9)][2:])


def _graph_ms(replay: Run) -> float:
    return statistics.median([milliseconds(replay, 1, on_gpu=True) for _ in range(20)][5:])


def _references(module: Any, ids: torch.Tensor) -> list[torch.Tensor]:
    """The logits of the last positions in bf16, and with each layer widened to fp32 while it runs."""
    own = module(ids, use_cache=False, logits_to_keep=CHECKED_STEPS).logits.float()
    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if not any(layer.children()):
                hooks.enter_context(layer.register_forward_pre_hook(lambda x, _: _convert(x, torch.float32)))
                hooks.enter_context(layer.register_forward_hook(lambda x, *_: _convert(x, torch.bfloat16)))
        return [own, module(ids, use_cache=False, logits_to_keep=CHECKED_STEPS).logits]


def _convert(layer: Any, dtype: torch.dtype) -> None:
    for weight in layer.parameters():
        weight.data = weight.data.to(dtype)


def _errors(
    model: ingot.Model, ids: torch.Tensor, own: torch.Tensor, exact: torch.Tensor
) -> dict[str, float]:
    """Of the worst step. The accuracy rule must hold for each."""
    prompt, rest = ids.split([ids.shape[1] - CHECKED_STEPS + 1, CHECKED_STEPS - 1], 1)
    model.reset()
    ours = [
        model.entry("prefill")(prompt, torch.ones_like(prompt)),
        *map(model.entry("decode"), rest.split(1, 1)),
    ]
    errors = [(x - exact).norm(dim=(0, 2)) / exact.norm(dim=(0, 2)) for x in (torch.stack(ours, 1), own)]
    return {
        "is_accurate": float((errors[0] <= 1.5 * errors[1] + 1e-4).all()),
        "error": float(errors[0].max()),
        "eager_error": float(errors[1].max()),
    }


def _ingot(module: Any, job: Job) -> Timings:
    ingot.transformers.accelerate(module, batch=job.batch, tokens=job.tokens, weight_precision=job.weights)

    def whole(inputs: torch.Tensor, count: int, caller: Any = module) -> float:
        return _wall_ms(lambda: caller.generate(inputs, max_new_tokens=count, min_new_tokens=count).cpu())

    def timings() -> dict[str, float]:
        if module.config.is_encoder_decoder:
            return {"whole": whole(_audio(), WHISPER_TOKENS)}
        ids = _prompt(job.batch, (CACHE - NEW_TOKENS) // 2)  # so the cache is half full on average
        found = {"token": (whole(ids, NEW_TOKENS + 1) - whole(ids, 1)) / NEW_TOKENS}
        if job.tokens > CACHE:
            prompt, model = _prompt(1, LONG_PROMPT), getattr(module, loop.STEPPING).steps.model
            found |= {"prefill": whole(prompt.cpu(), 1, model), "in_transformers": whole(prompt, 1)}
        return found

    return timings


def _peer(module: Any, job: Job) -> Timings:
    torch._inductor.config.coordinate_descent_tuning = True
    compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False)
    static, name = (
        transformers.StaticCache(module.config, max_cache_len=job.tokens),
        cache.cache_name(type(module)),
    )
    runs: dict[str, Run] = {}
    if module.config.is_encoder_decoder:
        audio, token = _audio(), _prompt(1, 1)
        both = transformers.EncoderDecoderCache(
            static, transformers.StaticCache(module.config, max_cache_len=1500)
        )
        given = {"encoder_outputs": module.get_encoder()(audio), name: both}
        module(decoder_input_ids=_prompt(1, WHISPER_TOKENS // 2), **given)
        runs["encode"] = functools.partial(compiled(lambda x: module.get_encoder()(x)[0]), audio)
        runs["token"] = functools.partial(
            compiled(lambda x: module(decoder_input_ids=x, **given).logits.argmax(-1)), token
        )
    else:
        is_prefill = job.tokens == LONG_PROMPT
        module(_prompt(job.batch, CACHE // 2), **{name: static}, logits_to_keep=1)

        def step(ids: torch.Tensor) -> Any:
            for layer in static.layers if is_prefill else ():
                layer.cumulative_length.zero_()
            return module(ids, **{name: static}, logits_to_keep=1).logits.argmax(-1)

        ids = _prompt(job.batch, LONG_PROMPT if is_prefill else 1)
        runs["prefill" if is_prefill else "token"] = functools.partial(compiled(step), ids)
    for run in [*runs.values()] * 2:
        run()

    def timings() -> dict[str, float]:
        found = {key: _graph_ms(captured(run)[0]) for key, run in runs.items()}
        return {"whole": found["encode"] + WHISPER_TOKENS * found["token"]} if "encode" in found else found

    return timings


def measure(job: Job, lock: Path, compiled: threading.Barrier) -> dict[str, float]:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    turns = Turns(lock)
    for compiler in ("INGOT", "TORCHINDUCTOR", "TRITON"):  # each starts from empty caches
        os.environ[f"{compiler}_CACHE_DIR"] = tempfile.mkdtemp(dir=lock.parent)
    try:
        with turns.take(alone=False):
            module = _build(job.model)
            ids = _prompt(job.batch, CACHE // 2)
            is_checked = job.side == "ingot" and not module.config.is_encoder_decoder
            references = _references(module, ids) if is_checked else []
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        size, before = sum(x.nbytes for x in module.parameters()) / 1e6, host_mb()
        with turns.compiling() as seconds:
            timings = (_ingot if job.side == "ingot" else _peer)(module, job)
            found = {"compile": seconds(), "model_mb": size, "torch_mb": torch.cuda.memory_allocated() / 1e6}
    finally:
        compiled.wait()
    if job.side == "ingot":
        model = getattr(module, loop.STEPPING).steps.model
        found |= {f"{key}_mb": getattr(model.memory, key) / 1e6 for key in ("weights", "state", "arena")}
        found |= {"host_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3 - before}
    with turns.take():
        found |= timings() | (_errors(model, ids, *references) if references else {})
    if job.weights:  # the rule for those needs another reference
        del found["is_accurate"]
    print(job, found, flush=True)
    return found


def _report(names: list[str], results: dict[Job, dict[str, float]]) -> str:
    times, memory, speedups, remarks = [], [], [], []
    for name in names:
        (job, ours), (_, theirs) = ((each, results[each]) for each in JOBS[name])
        key = next(each for each in ("whole", "prefill", "token") if each in theirs)
        work = {
            "whole": f"30 s and {WHISPER_TOKENS} tokens",
            "prefill": f"{LONG_PROMPT} tokens",
            "token": "A token",
        }
        speedups += [theirs[key] / ours[key]] if key == "token" and not job.weights else []
        if key == "prefill":
            remarks += [
                f"With a cache for {job.tokens}, prefill through transformers' generate takes "
                f"{ours['in_transformers']:.2f} ms."
            ]
        title = f"{job.model}, {job.weights} weights / bf16" if job.weights else job.model
        row = {"Model": title, "Batch": str(job.batch), "Work": work[key]}
        row |= {
            "Time (ms)": f"{ours[key]:.3f} / {theirs[key]:.3f}",
            "Speedup": f"{theirs[key] / ours[key]:.2f}",
        }
        row |= {"Error": f"{ours['error']:.1e} / {ours['eager_error']:.1e}" if "error" in ours else ""}
        times.append(row | {"Compile (s)": f"{ours['compile']:.0f} / {theirs['compile']:.0f}"})
        sizes = {
            "Parameters": "model",
            "Weights": "weights",
            "Cache": "state",
            "Arena": "arena",
            "PyTorch": "torch",
            "Host": "host",
        }
        row = {"Model": title, "Batch": str(job.batch), "Cache for": str(job.tokens)}
        row |= {"A token (ms)": f"{ours['token']:.3f}" if "token" in ours else ""}
        memory.append(row | {title: f"{ours[f'{each}_mb']:.0f}" for title, each in sizes.items()})
    lines = ["Pairs are Ingot / torch.compile.", "", *table(times), ""]
    if speedups:
        lines += [f"A token's speedup is {statistics.geometric_mean(speedups):.2f} in geometric mean.", ""]
    return "\n".join([*lines, *remarks, "", "Ingot's memory, in MB:", "", *table(memory)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(JOBS)}; by default all")
    names = parser.parse_args().names or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"there is no workload {min(unknown)}")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    jobs = list(dict.fromkeys(job for name in names for job in JOBS[name]))
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        context.Manager() as manager,
        context.Pool(len(jobs)) as pool,
    ):
        compiled = manager.Barrier(len(jobs), timeout=1800)
        found = pool.starmap(measure, [(job, Path(folder, "lock"), compiled) for job in jobs], chunksize=1)
    print(_report(names, dict(zip(jobs, found, strict=True))))
    if not all(each.get("is_accurate", True) for each in found):
        parser.exit(1, "the logits of a step break the accuracy rule\n")


if __name__ == "__main__":
    main()
