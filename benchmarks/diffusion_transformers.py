"""Times FLUX.1-dev and Wan 2.1 1.3B through ingot.diffusers.accelerate, with seeded random weights.

flux     a step at 1024 x 1024 beside the peer, then a LoRA swap and another resolution
wan      a step at 480 x 832 and 81 frames beside the peer
wan-vae  decoding that video beside the peer
offload  the peak device memory of the whole FLUX pipeline with enable_model_cpu_offload

A step's text stays the same, as in a pipeline, so Ingot does not repeat its hoisted work.
Prints a line of JSON for each side. Errors are relative L2 against fp32. Compile times are cold only with an
empty INGOT_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import gc
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diffusers
import peft
import torch
import transformers
from timing import interleaved, peer_of

import ingot

sys.path.append(str(Path(__file__).parents[1] / "tests/python/support"))
import families
import pipelines
from accuracy import converted, relative_error

FLUX_LORA = ["to_q", "to_k", "to_v", "to_out.0"]


@contextlib.contextmanager
def created_in(dtype: torch.dtype, device: str) -> Iterator[None]:
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def flux(options: argparse.Namespace, with_text: bool = False) -> Any:
    if options.tiny:
        return families.flux().to(options.device, torch.bfloat16)
    parts = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    clip = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    sizes = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    t5 = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu")
    with created_in(torch.bfloat16, options.device):
        if with_text:
            parts = {"text_encoder": transformers.CLIPTextModel(clip), "tokenizer": pipelines.tokenizer()}
            parts |= {"text_encoder_2": transformers.T5EncoderModel(t5), "tokenizer_2": families.letters()}
        config = {"latent_channels": 16, "shift_factor": 0.1159, "use_post_quant_conv": False}
        parts["vae"] = diffusers.AutoencoderKL.from_config(pipelines.full_vae().config, **config)
        parts["transformer"] = diffusers.FluxTransformer2DModel(guidance_embeds=True)
    return families.assembled(diffusers.FluxPipeline, **parts, scheduler=families.flow())


def wan(options: argparse.Namespace) -> Any:
    if options.tiny:
        return families.wan().to(options.device, torch.bfloat16)
    with created_in(torch.bfloat16, options.device):
        transformer = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
        parts = {"transformer": transformer, "vae": diffusers.AutoencoderKLWan()}
    unused = dict.fromkeys(("text_encoder", "tokenizer"))
    return families.assembled(diffusers.WanPipeline, **parts, **unused, scheduler=families.flow())


def report(side: str, **figures: Any) -> None:
    print(json.dumps({"side": side, **figures}), flush=True)


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def tidy() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Contest:
    """One module in fp32, as it is and under the peer. `run(module, dtype)` gives its result."""

    def __init__(self, module: Any, run: Callable[..., torch.Tensor], options: argparse.Namespace) -> None:
        self._run, self._options = run, options
        self._exact = run(families.as_loaded(module, torch.float32), torch.float32)
        self._own_error = self._error(families.as_loaded(module, torch.bfloat16))
        tidy()
        self._peer = None

    def _error(self, module: Any) -> float:
        return relative_error(self._run(module, torch.bfloat16), self._exact)

    def add_peer(self, peer: Any) -> None:
        self._peer = peer
        compile_s = seconds(lambda: self._run(peer, torch.bfloat16))
        report("peer", compile_s=compile_s, error=self._error(peer), eager_error=self._own_error)

    def measure(self, name: str, module: Any, **figures: Any) -> None:
        sides = {"ms": module} | ({} if self._peer is None else {"peer_ms": self._peer})
        runs = {side: lambda each=each: self._run(each, torch.bfloat16) for side, each in sides.items()}
        times = interleaved(runs, self._options.rounds, 1, self._options.device != "cpu")
        times |= {"speedup": times["peer_ms"] / times["ms"]} if "peer_ms" in times else {}
        report(name, **figures, **times, error=self._error(module), eager_error=self._own_error)


def assert_compiled(module: Any) -> None:
    part = getattr(module, "_old_forward", module.forward)
    assert part.compiled, f"it stayed in PyTorch: {part.refusal}"


def time_steps(
    pipe: Any, request: dict[str, Any], ranges: dict[str, Any], options: argparse.Namespace
) -> Iterator[str]:
    """Gives each precision while the pipeline is accelerated for it."""
    step: dict[str, Any] = {}
    with pipe.transformer.register_forward_pre_hook(lambda *call: step.update(call[2]), with_kwargs=True):
        pipe(**request)
    steps = {torch.float32: converted(step, torch.float32), torch.bfloat16: step}

    contest = Contest(pipe.transformer, lambda module, dtype: module(**steps[dtype])[0], options)
    if not options.no_peer:
        contest.add_peer(peer_of(copy.deepcopy(pipe.transformer)))
    for name in options.precisions:
        precision = None if name == "bf16" else name.removesuffix("-rows")
        calibration = [request | {"num_inference_steps": 4}] if name in ("fp8", "int8") else None
        start = time.perf_counter()
        ingot.diffusers.accelerate(
            pipe, **ranges, precision=precision, calibration=calibration, device=options.device
        )
        compile_s = time.perf_counter() - start + seconds(lambda: pipe(**request))
        assert_compiled(pipe.transformer)
        tidy()
        contest.measure(name, pipe.transformer, compile_s=compile_s)
        assert len(pipe.transformer.forward.compiled) == 1, "what was timed is not the pipeline's own step"
        yield name


def noise(options: argparse.Namespace, *shape: int) -> torch.Tensor:
    return torch.randn(shape).to(options.device, torch.bfloat16)


def run_flux(options: argparse.Namespace) -> None:
    pipe, side = flux(options), 32 if options.tiny else 1024
    config = pipe.transformer.config
    request = {"height": side, "width": side, "num_inference_steps": 1, "output_type": "latent"}
    request["prompt_embeds"] = noise(options, 1, 512, config.joint_attention_dim)
    request["pooled_prompt_embeds"] = noise(options, 1, config.pooled_projection_dim)
    ranges = dict.fromkeys(("height", "width"), side if options.static else (side // 2, side))
    for name in time_steps(pipe, request, ranges, options):
        figures: dict[str, Any] = {"lora_swaps_s": []}
        if not options.static:
            figures["first_step_at_another_size_s"] = seconds(lambda: pipe(**request | {"width": side // 2}))
        for adapter in ("first", "second"):
            lora = peft.LoraConfig(r=32, target_modules=FLUX_LORA, init_lora_weights=False)
            pipe.transformer.add_adapter(lora, adapter)
            # The first call after a change merges the adapter and sets the weights.
            figures["lora_swaps_s"].append(
                seconds(lambda: pipe(**request)) - seconds(lambda: pipe(**request))
            )
        assert_compiled(pipe.transformer)
        pipe.unload_lora_weights()
        report(name, **figures)


def video_size(options: argparse.Namespace) -> dict[str, int]:
    return dict(
        zip(("height", "width", "frames"), (32, 32, 5) if options.tiny else (480, 832, 81), strict=True)
    )


def wan_request(pipe: Any, options: argparse.Namespace) -> dict[str, Any]:
    size = video_size(options)
    request = {"num_frames": size.pop("frames"), **size, "num_inference_steps": 1, "guidance_scale": 1.0}
    return request | {"prompt_embeds": noise(options, 1, 512, pipe.transformer.config.text_dim)}


def run_wan(options: argparse.Namespace) -> None:
    pipe = wan(options)
    list(
        time_steps(pipe, wan_request(pipe, options) | {"output_type": "latent"}, video_size(options), options)
    )


def run_wan_vae(options: argparse.Namespace) -> None:
    vae, size = wan(options).vae, video_size(options)
    frames = (size["frames"] - 1) // vae.config.scale_factor_temporal + 1
    sides = (size[side] // vae.config.scale_factor_spatial for side in ("height", "width"))
    latents = noise(options, 1, vae.config.z_dim, frames, *sides)
    contest = Contest(vae, lambda module, dtype: module.decode(latents.to(dtype)).sample, options)
    if not options.no_peer:
        peer = copy.deepcopy(vae)
        peer.decoder = peer_of(peer.decoder)
        contest.add_peer(peer)
    unused = dict.fromkeys(("text_encoder", "tokenizer", "transformer"))
    pipe = diffusers.WanPipeline(vae=vae, scheduler=families.flow(), **unused)
    compile_s = seconds(lambda: ingot.diffusers.accelerate(pipe, device=options.device).vae.decode(latents))
    assert_compiled(vae.decoder)
    contest.measure("bf16", vae, compile_s=compile_s)


def peak_gb(run: Callable[[], Any]) -> float | None:
    """Of the whole GPU, by the driver's count, which is read every 2 ms."""
    if not torch.cuda.is_initialized():
        run()
        return None
    done, least_free = threading.Event(), [torch.cuda.mem_get_info()[0]]

    def watch() -> None:
        while not done.wait(0.002):
            least_free[0] = min(least_free[0], torch.cuda.mem_get_info()[0])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        run()
    finally:
        done.set()
        watcher.join()
    return (torch.cuda.mem_get_info()[1] - least_free[0]) / 1e9


def run_offload(options: argparse.Namespace) -> None:
    pipe, side = flux(options, with_text=True), 32 if options.tiny else 1024
    pipe.enable_model_cpu_offload(device=options.device)
    tidy()

    def draw() -> None:
        pipe("a cat", height=side, width=side, num_inference_steps=4)

    def accelerate() -> None:
        ingot.diffusers.accelerate(pipe, side, side, precision="fp8", device=options.device)

    start = time.perf_counter()
    figures = {"compile_peak_gb": peak_gb(accelerate), "compile_s": time.perf_counter() - start}
    report("fp8-rows", **figures, peak_gb=peak_gb(draw), four_steps_s=seconds(draw))
    for module in (pipe.text_encoder, pipe.text_encoder_2, pipe.transformer, pipe.vae.decoder):
        assert_compiled(module)


def main() -> None:
    runs = {"flux": run_flux, "wan": run_wan, "wan-vae": run_wan_vae, "offload": run_offload}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=runs)
    kinds = ["bf16", "fp8", "fp8-rows", "int8", "int8-rows"]
    parser.add_argument("--precisions", nargs="+", choices=kinds, default=kinds[:2], help="of flux and wan")
    parser.add_argument("--static", action="store_true", help="compile FLUX for one size, not for a range")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="the tests' models, to try this script")
    parser.add_argument("--device", default="cuda:0", help="cuda:N or cpu")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        runs[options.what](options)


if __name__ == "__main__":
    main()
