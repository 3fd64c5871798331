"""Finds the first layer of a module that computes something which its trace does not."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from .nodes import layers_of, tensors_in

_BUCKETS = 61  # a prime, so that no axis lines up with them


def _sketch(x: torch.Tensor) -> torch.Tensor:
    """A few sums, which differ about as much as the tensors do. The tensors would take too much room."""
    flat = x.flatten().double().nan_to_num(0, 0, 0).cpu()
    return torch.nn.functional.pad(flat, (0, -len(flat) % _BUCKETS)).view(-1, _BUCKETS).sum(0)


def first_differing_layer(
    module: torch.nn.Module,
    calls: Sequence[Callable[[], Any]],
    replay: Callable[[Callable[[Node, Any], None]], Any],
    limit: float,
) -> str:
    """`calls` run the module, and the last is compared. `replay` shows each traced value to its argument.

    A layer may pass a tensor on untouched, so each must be the value of some node, and one of them of a node
    at the layer's border.
    """
    traced: dict[Any, list[torch.Tensor]] = collections.defaultdict(list)
    # By layer: the traced values that enter it, and those that leave it.
    operands: dict[str, list[torch.Tensor]] = collections.defaultdict(list)
    results: dict[str, list[torch.Tensor]] = collections.defaultdict(list)
    root = f"{type(module).__name__}.forward itself"
    running: list[str] = []
    differing: list[str] = []

    def observe(node: Node, value: Any) -> None:
        for x in tensors_in(value):
            traced[x.shape].append(sketch := _sketch(x))
            for name in {name for user in node.users for name in {*layers_of(node)} - {*layers_of(user)}}:
                results[name].append(sketch)
            for name in {name for user in node.users for name in {*layers_of(user)} - {*layers_of(node)}}:
                operands[name].append(sketch)

    def is_among(x: torch.Tensor, sketches: Sequence[torch.Tensor]) -> bool:
        ours = _sketch(x)
        return any((ours - theirs).norm() <= limit * ours.norm() for theirs in sketches)

    def compare(value: Any, crossing: Sequence[torch.Tensor]) -> None:
        # A shape that no node has belongs to work that no output needs, or that tracing spells otherwise.
        tensors = [x for x in tensors_in(value) if traced[x.shape]] if running and not differing else []
        is_lost = tensors and crossing and not any(is_among(x, crossing) for x in tensors)
        if is_lost or not all(is_among(x, traced[x.shape]) for x in tensors):
            differing.append(running[-1])

    def enter(name: str, layer: torch.nn.Module, args: Any, kwargs: Any) -> None:
        compare((args, kwargs), operands[name])  # which the enclosing layer has computed
        running.append(f"'{name}' ({type(layer).__name__})" if name else root)

    def leave(name: str, layer: torch.nn.Module, args: Any, result: Any) -> None:
        compare(result, results[name])
        running.pop()

    # The difference is certain by now, so a failure here costs only the name.
    with contextlib.suppress(Exception), contextlib.ExitStack() as hooks:
        replay(observe)
        for call in calls[:-1]:
            call()
        for name, layer in module.named_modules():
            hooks.enter_context(
                layer.register_forward_pre_hook(functools.partial(enter, name), with_kwargs=True)
            )
            hooks.enter_context(layer.register_forward_hook(functools.partial(leave, name)))
        calls[-1]()
    return differing[0] if differing else root
