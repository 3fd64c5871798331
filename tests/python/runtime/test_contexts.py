"""Contexts, threads, and weights that change under them. See tests/cpp/driver for ThreadSanitizer."""

import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import ingot
from backends import GPUS
from small_graphs import affine, affine_graph, affine_weights, place, rows

LAYERS = 4  # enough launches for a graph


def chain_weights(seed):
    random = np.random.default_rng(seed)
    return {f"w{i}": random.integers(-2, 3, (8, 8)).astype(np.float32) for i in range(LAYERS)}


def compile_chain(backend):
    """Each weight is scaled when it is prepared. Small integers keep the results exact."""
    graph = ingot.Graph()
    x = graph.input("x", "float32", [graph.dim("batch", 1, 6), 8])
    for name, value in chain_weights(0).items():
        x = graph.linear(x, graph.mul(graph.weight(name, value), 2))
    graph.output("y", x)
    return ingot.compile(graph, **backend)


def chain(x, seed):
    for weight in chain_weights(seed).values():
        x = x @ (2 * weight).T
    return x


def test_contexts_share_weights_and_outlive_each_other(backend):
    first = ingot.compile(affine_graph(), **backend)
    second = first.new_context()
    second.set_weights(affine_weights(1))
    assert_array_equal(first(rows(2))[0], affine(rows(2), affine_weights(1)))
    del first
    assert_array_equal(second(rows(3))[0], affine(rows(3), affine_weights(1)))


def test_every_run_sees_one_set_of_weights(backend):
    shared = compile_chain(backend)
    on_gpu = ":" in shared.device
    swaps, seen = [], set()

    def serve(thread):
        choice, models = random.Random(thread), [shared, shared.new_context()]
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            while len(swaps) < 12 or len(seen) < 2:
                x = rows(choice.randint(1, 6))
                y = choice.choice(models)(place(torch.tensor(x), shared)).cpu()
                (seed,) = [seed for seed in (0, 1) if np.array_equal(y, chain(x, seed))]
                seen.add(seed)

    with ThreadPoolExecutor(4) as pool:
        threads = [pool.submit(serve, thread) for thread in range(4)]
        for seed in itertools.cycle([1, 0]):
            if all(thread.done() for thread in threads):
                break
            shared.set_weights(chain_weights(seed))
            swaps.append(seed)
    for thread in threads:
        thread.result()
    assert seen == {0, 1}


@pytest.mark.parametrize("gpu", GPUS)
def test_an_update_comes_after_runs_that_are_enqueued_and_reaches_captures(gpu):
    model = compile_chain(gpu)
    x, captured = place(torch.tensor(rows(3)), model), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        replayed = model(x)
    other = model.new_context()
    other(x)
    torch.cuda._sleep(100_000_000)
    earlier = other(x)
    model.set_weights(chain_weights(1))
    captured.replay()
    assert_array_equal(earlier.cpu(), chain(rows(3), 0))
    assert_array_equal(replayed.cpu(), chain(rows(3), 1))


@pytest.mark.parametrize("gpu", GPUS)
def test_freeing_and_updating_models_leaves_a_capture_whole(gpu):
    model, updated, freed = (compile_chain(gpu) for _ in range(3))
    x, captured = place(torch.tensor(rows(3)), model), torch.cuda.CUDAGraph()
    updated(x), freed(x)
    with torch.cuda.graph(captured), ThreadPoolExecutor() as pool:
        replayed = model(x)
        del freed
        pool.submit(updated.set_weights, chain_weights(1)).result()
    captured.replay()
    assert_array_equal(replayed.cpu(), chain(rows(3), 0))
    assert_array_equal(updated(x).cpu(), chain(rows(3), 1))


def test_an_update_that_faults_changes_nothing(backend):
    graph, table = ingot.Graph(), np.arange(8, dtype=np.float32).reshape(4, 2)
    picked = graph.embedding(graph.weight("places", np.array([3, 0])), graph.weight("table", table))
    graph.output("y", graph.add(graph.input("x", "float32", [2]), picked))
    model = ingot.compile(graph, **backend)
    with pytest.raises(ingot.WeightError, match="while preparing the weights"):
        model.set_weights({"places": np.array([0, 99]), "table": -table})
    assert_array_equal(model(np.zeros(2, np.float32)), table[[3, 0]])


@pytest.mark.parametrize("gpu", GPUS)
def test_a_model_larger_than_the_gpu_is_refused_with_its_sizes(gpu):
    graph = ingot.Graph()
    graph.output("y", graph.mul(graph.input("x", "float32", [graph.dim("n", 1, 2**37)]), 2))
    with pytest.raises(ingot.DeviceError, match=r"1048576 MiB for its arena.* has \d+ of \d+ MiB free"):
        ingot.compile(graph, **gpu)


@pytest.mark.full
def test_a_weight_of_more_than_two_billion_elements(backend, tmp_path):
    if backend["device"] == "emulator":
        pytest.skip("too many threads for the emulator")
    weight = np.zeros((2**16 + 1, 2**15), np.uint8)
    weight[-1, -2:] = 5, 7
    graph = ingot.Graph()
    graph.output("y", graph.add(graph.input("x", "uint8", [2**15]), graph.weight("w", weight)))
    ingot.compile(graph, **backend).save(tmp_path / "m.ingot")
    del graph, weight
    y = ingot.load(tmp_path / "m.ingot", backend["device"])(np.ones(2**15, np.uint8))
    (tmp_path / "m.ingot").unlink()
    assert y[-1, -3:].tolist() == [1, 6, 8]
    assert y[:-1].min() == y[:-1].max() == 1
