"""Writes a video with any of diffusers' text-to-video pipelines.

python examples/text_to_video.py Wan-AI/Wan2.1-T2V-1.3B-Diffusers "a lighthouse in a storm" --frames 81
"""

import argparse
import time

import torch
from diffusers import DiffusionPipeline
from diffusers.utils import export_to_gif, export_to_video

import ingot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--out", default="video.gif", help="an .mp4 needs the imageio-ffmpeg package")
    parser.add_argument("--height", type=int, default=480, help="in pixels")
    parser.add_argument("--width", type=int, default=832)
    parser.add_argument("--frames", type=int, default=33)
    parser.add_argument("--fps", type=int, default=16)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["fp8", "int8"], help="for the layers that run at every step")
    parser.add_argument("--offload", action="store_true", help="keep only the model that runs on the GPU")
    options = parser.parse_args()

    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    pipe = DiffusionPipeline.from_pretrained(options.model, dtype=dtype)
    if options.offload:
        pipe.enable_model_cpu_offload()
    sides = {"height": options.height, "width": options.width}
    start = time.perf_counter()
    ingot.diffusers.accelerate(pipe, **sides, frames=options.frames, precision=options.precision)
    print(f"Ready in {time.perf_counter() - start:.1f} s")

    start = time.perf_counter()
    result = pipe(
        prompt=options.prompt,
        **sides,
        num_frames=options.frames,
        num_inference_steps=options.steps,
        generator=torch.Generator().manual_seed(options.seed),
        output_type="pil",
    )
    export = export_to_gif if options.out.endswith(".gif") else export_to_video
    export(result.frames[0], options.out, fps=options.fps)
    print(f"Wrote {options.out} in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
