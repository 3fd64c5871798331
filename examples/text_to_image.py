"""Draws a picture with any of diffusers' text-to-image pipelines.

python examples/text_to_image.py black-forest-labs/FLUX.1-dev "a lighthouse at dusk" --precision fp8 --offload
"""

import argparse
import time

import torch
from diffusers import DiffusionPipeline

import ingot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--out", default="picture.png")
    parser.add_argument("--height", type=int, help="in pixels; by default the model's own")
    parser.add_argument("--width", type=int)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lora", help="a name, folder or file; it needs the peft package")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="on a GPU")
    parser.add_argument("--precision", choices=["fp8", "int8"], help="for the layers that run at every step")
    parser.add_argument("--offload", action="store_true", help="keep only the model that runs on the GPU")
    options = parser.parse_args()

    dtype = getattr(torch, options.dtype) if torch.cuda.is_available() else torch.float32
    pipe = DiffusionPipeline.from_pretrained(options.model, dtype=dtype)
    if options.offload:
        pipe.enable_model_cpu_offload()
    if options.lora:
        pipe.load_lora_weights(options.lora)
    sides = {name: size for name in ("height", "width") if (size := getattr(options, name))}
    start = time.perf_counter()
    ingot.diffusers.accelerate(pipe, **sides, precision=options.precision)
    print(f"Ready in {time.perf_counter() - start:.1f} s")

    start = time.perf_counter()
    generator = torch.Generator().manual_seed(options.seed)
    result = pipe(prompt=options.prompt, **sides, num_inference_steps=options.steps, generator=generator)
    result.images[0].save(options.out)
    print(f"Drew {options.out} in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
