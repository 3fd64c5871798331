"""Runs an accelerated pipeline beside its twin in PyTorch."""

import torch

from accuracy import assert_accurate
from ingot.diffusers import accelerate
from pipelines import twin


def images(pipe, prompt="a cat", steps=2, **arguments):
    generator = torch.Generator().manual_seed(0)
    arguments |= {"num_inference_steps": steps, "generator": generator, "output_type": "pt"}
    return pipe(prompt=prompt, **arguments)[0]


def assert_same(fast, plain, **arguments):
    exact = images(plain, **arguments)
    assert_accurate(images(fast, **arguments), exact, exact)
    return exact


def accelerated(plain, said, **options):
    fast = accelerate(twin(plain), **{"target": "cpu"} | options)
    assert all(message.startswith("compiling") for message in said())
    return fast
