"""Tiny models for the tests of everything around the kernels."""

import numpy as np

import ingot
from backends import home_of


def affine_weights(seed=0):
    """Small integers, so that every backend's results are exact."""
    random = np.random.default_rng(seed)
    shapes = {"fc.weight": (4, 8), "fc.bias": (4,)}
    return {name: random.integers(-4, 5, shape).astype(np.float32) for name, shape in shapes.items()}


def affine_graph():
    """y = x fc.weight' + fc.bias and total = sum(x), for x of [0 to 6, 8]."""
    graph, weights = ingot.Graph(), affine_weights()
    x = graph.input("x", "float32", [graph.dim("batch", 0, 6), 8])
    graph.set_layer("fc")
    graph.output("y", graph.linear(x, *(graph.weight(name, value) for name, value in weights.items())))
    graph.set_layer("total")
    graph.output("total", graph.sum(x, [1]))
    return graph


def affine(x, weights=None):
    weights = weights or affine_weights()
    return np.asarray(x) @ weights["fc.weight"].T + weights["fc.bias"]


def rows(count):
    return np.arange(count * 8, dtype=np.float32).reshape(count, 8)


def place(tensor, model):
    """Moves a PyTorch tensor to where the model reads it without a copy through the host."""
    return tensor.to(home_of(model.device))
