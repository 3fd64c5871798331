"""Draws a picture with Stable Diffusion 1.5, 2.1 or XL.

python examples/text_to_image.py stable-diffusion-v1-5/stable-diffusion-v1-5 "a lighthouse at dusk"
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
    options = parser.parse_args()

    dtype = torch.float16 if torch.cuda.is_available() else torch.float32
    pipe = DiffusionPipeline.from_pretrained(options.model, dtype=dtype)
    start = time.perf_counter()
    ingot.diffusers.accelerate(pipe, options.height, options.width)
    print(f"Ready on {pipe.device} in {time.perf_counter() - start:.1f} s")
    if options.lora:
        pipe.load_lora_weights(options.lora)

    own = pipe.unet.config.sample_size * pipe.vae_scale_factor
    start = time.perf_counter()
    result = pipe(
        options.prompt,
        height=options.height or own,
        width=options.width or own,
        num_inference_steps=options.steps,
        generator=torch.Generator().manual_seed(options.seed),
    )
    result.images[0].save(options.out)
    print(f"Drew {options.out} in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
