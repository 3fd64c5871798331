"""Learns how a pipeline calls its parts over the ranges, from a copy whose models compute only shapes."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ..._runtime.errors import CompileError
from ..modules import architecture
from .call import Call
from .component import Component, is_autoencoder, models_of, paths_of_parts
from .request import SIDES, Range, Request
from .shapes_only import ShapesOnly
from .survey import Survey

Key = tuple[nn.Module, tuple[Any, ...]]  # a part's module, and a kind of call
Run = dict[Key, list[Call]]

_LARGEST_UNIT = 64  # of a side, in pixels or frames


class _Decoded(BaseException):
    """Ends a run, since only work on the picture follows."""


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # pipelines complain of long prompts and of sizes that they round
    try:
        with warnings.catch_warnings(), torch.random.fork_rng([]), torch.inference_mode(False):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _fixed_leaves(calls: Sequence[Call]) -> set[int]:
    """The tensors of the first step that later steps pass again. Guidance may make two calls in each."""
    later = calls[len(calls) // 2 :] if len(calls) > 2 else []
    return {
        i
        for i, leaf in enumerate(calls[0].leaves)
        if isinstance(leaf, torch.Tensor) and any(call.leaves[i] is leaf for call in later)
    }


class Rehearsal:
    def __init__(self, request: Request) -> None:
        self.failure = ""  # of the last run that failed
        self._request, self._mode = request, ShapesOnly()
        self._run: Run = {}
        self._is_inside = False  # a model
        self._tokens = 0  # the length to give the text's embeddings, where no argument can
        self._halves = {
            x for _, model in models_of(request.pipe) if is_autoencoder(model) for x in model.children()
        }
        self._pipe = copy.copy(request.pipe)
        vars(self._pipe).update(_all_hooks=[], _progress_bar_config={"disable": True})
        for name, module in models_of(request.pipe):
            vars(self._pipe)[name] = self._stand_in(module)

    def _stand_in(self, module: nn.Module) -> nn.Module:
        twin = architecture.skeleton(module, Component.cast_of(module))
        for layer in twin.modules():
            layer._forward_hooks.clear()
            layer._forward_pre_hooks.clear()
        for owner, path in paths_of_parts(module):
            layer = twin.get_submodule(f"{owner}.{path}".strip("."))
            part = module.get_submodule(f"{owner}.{path}".strip("."))
            vars(layer)["forward"] = functools.partial(
                self._record, part, twin.get_submodule(owner), layer.forward, inspect.signature(layer.forward)
            )
        for layer in twin.modules():
            vars(layer)["forward"] = functools.partial(self._for_shapes, layer.forward)
        if is_autoencoder(twin):
            vars(twin)["decode"] = functools.partial(self._decode, twin.decode)
        return twin

    def _record(
        self,
        part: nn.Module,
        model: Any,
        forward: Any,
        signature: inspect.Signature,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_text = self._tokens and len(args) == 1 and not args[0].is_floating_point()
        is_stretched = is_text and kwargs.get("attention_mask") is None
        with contextlib.suppress(CompileError):  # the part itself will say so
            call = Call(part, signature, model.dtype, args, kwargs).mapped(lambda x: x)
            calls = self._run.setdefault((part, call.kind), [])
            # The negative prompt is padded to the stretched length, which no real call has.
            calls += [] if is_stretched and calls else [call]
        if not is_stretched:
            return forward(*args, **kwargs)
        output = forward(args[0][:, :1], **kwargs)
        return pytree.tree_map_only(
            torch.Tensor, lambda x: x.expand(-1, self._tokens, -1) if x.dim() == 3 else x, output
        )

    def _for_shapes(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return forward(*args, **kwargs)
        self._is_inside = True
        try:
            with self._mode:
                output = forward(*args, **kwargs)
        finally:
            self._is_inside = False
        return pytree.tree_map_only(
            torch.Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype, device="cpu"), output
        )

    def _decode(self, decode: Any, /, *args: Any, **kwargs: Any) -> None:
        def discarding() -> None:
            decode(*args, **kwargs)

        self._for_shapes(discarding)
        raise _Decoded

    def run(self, sizes: Mapping[str, int], is_brief: bool = False, is_guided: bool = True) -> Run | None:
        """None if the pipeline refuses these sizes."""
        request = self._request if is_guided else self._request.unguided()
        pipe = copy.copy(self._pipe)
        models = {name: (model, model.dtype) for name, model in models_of(pipe) if is_autoencoder(model)}
        self._run = {}
        self._tokens = 0 if request.counts_tokens() else sizes.get("tokens", 0)
        try:
            with _unnoticed(), contextlib.suppress(_Decoded):
                if "scheduler" in vars(pipe):
                    vars(pipe)["scheduler"] = copy.deepcopy(pipe.scheduler)
                pipe(**request.at(sizes, is_brief))
        except Exception as error:
            self.failure = repr(error)
            return None
        finally:
            for model, dtype in models.values():  # SDXL narrows its VAE again after decoding
                if model.dtype != dtype:
                    nn.Module.to(model, dtype)
        return self._run

    def _just_below(self, sizes: Mapping[str, int], side: str, least: int, largest: Run) -> Run:
        """At the next size that the pipeline takes, which shows the side's unit."""
        offset = 1
        while offset <= min(_LARGEST_UNIT, sizes[side] - least):
            run = self.run({**sizes, side: sizes[side] - offset})
            if run and _sizes(run) != _sizes(largest):
                return run
            offset *= 2
        return {}

    def survey(
        self, ranges: Mapping[str, Range], surveys: collections.defaultdict[Key, Survey]
    ) -> Run | None:
        """Adds what the runs show, and gives the calls to compile for. None if the largest size fails."""
        # A call's other arguments may tie down its batch or its text.
        for left_out in ((), ("tokens",), ("tokens", "batch")):
            high = {name: ends[1] for name, ends in ranges.items() if name not in left_out}
            if (largest := self.run(high)) is not None:
                break
        else:
            return None
        low = {name: ranges[name][0] for name in high}
        sides = [side for side in SIDES if low.get(side) != high.get(side)]
        nearby = [self._just_below(high, side, low[side], largest) for side in sides]
        corners = [self.run({**high, side: low[side]}) for side in sides]
        corners.append(self.run({**high, **{x: low[x] for x in low if x == "tokens"}}, is_brief=True))
        corners.append(self.run({**high, **{x: 1 for x in low if x == "batch"}}, is_guided=False))
        corners += [self.run(low, is_brief=True)] if sides else []
        for run in filter(None, (largest, *nearby, *corners)):
            for key, calls in run.items():
                for call in calls:
                    surveys[key].add(call)
        for key, calls in largest.items():
            surveys[key].add_rehearsal(calls, [run.get(key, []) for run in nearby])
            surveys[key].fixed = _fixed_leaves(calls)
        # A video VAE may branch on whether its frames are odd. It is small enough to have a model for each.
        for run in nearby:
            for key, calls in run.items():
                largest.setdefault(key, []).extend(calls if key[0] in self._halves else ())
        return largest


def _sizes(run: Run) -> dict[Key, set[tuple[int, ...]]]:
    return {key: {call.sizes for call in calls} for key, calls in run.items()}
