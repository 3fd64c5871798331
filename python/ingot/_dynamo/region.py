"""Runs one part of a graph in Ingot, compiling it again as its sizes grow, and following its weights."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .._errors import CompileError
from .._model import Model
from .._torch_lower import is_size
from .._torch_stamps import Stamp, snapshot, stamp
from .options import Options, log
from .symbols import Symbol, evaluator
from .transcribe import RegionTranscriber, memory_order

_MOST_INSTANCES = 64  # each has an arena
_MOST_UPDATES = 3  # on calls in a row; a weight that changes so often is not worth preparing


@dataclasses.dataclass
class _Instance:
    """The model for one set of weights. Dynamo gives all modules of a class the same graph."""

    model: Model
    owners: list[weakref.ref[torch.Tensor]]
    stamps: list[Stamp | None]
    updates: int = 0

    def is_orphan(self) -> bool:
        return any(owner() is None for owner in self.owners)


class Region(torch.nn.Module):
    """Takes the arguments of `module`, then the values of `symbols`. `weights` are positions among them."""

    def __init__(
        self,
        module: GraphModule,
        symbols: Sequence[Symbol],
        weights: Sequence[int],
        home: torch.device,
        options: Options,
    ) -> None:
        super().__init__()
        self._module, self._symbols, self._home, self._options = module, symbols, home, options
        self._arguments = module.graph.find_nodes(op="placeholder")
        self._results = module.graph.output_node().all_input_nodes
        examples = [node.meta["val"] for node in self._results]
        self._layouts = evaluator([(x.shape, x.stride()) for x in examples], symbols)
        self._types = [x.dtype for x in examples]
        self._orders = [order if order != sorted(order) else None for order in map(memory_order, examples)]
        tensors = [x for node in self._arguments if isinstance(x := node.meta["val"], torch.Tensor)]
        axes = {str(size) for tensor in tensors for size in tensor.shape}
        self._carried = [i for i, symbol in enumerate(symbols) if symbol.name not in axes]
        self._bounds = [-1] * len(symbols)
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._is_refused = False
        self._lock = threading.Lock()
        self._choose_weights(weights)

    def _choose_weights(self, weights: Sequence[int]) -> None:
        self._weights = weights
        self._inputs = [i for i, node in enumerate(self._arguments) if i not in weights and not is_size(node)]
        self._instances.clear()

    def forward(self, *args: Any) -> Any:
        args, sizes = args[: len(self._arguments)], args[len(self._arguments) :]
        # A symbol may stand for any int that the code was given, but a dimension is never negative.
        if not self._is_refused and min(sizes, default=0) >= 0:
            with self._lock:
                try:
                    model = self._model(args, sizes)
                except CompileError as error:
                    self._is_refused = True
                    log.warning("Ingot leaves a part of the graph to PyTorch: %s", error)
                else:
                    return self._run(model, args, sizes)
        return self._module(*args)

    def _run(self, model: Model, args: Sequence[Any], sizes: Sequence[int]) -> list[torch.Tensor]:
        home = self._home
        inputs = [self._at_home(args[i]) for i in self._inputs]
        inputs += [torch.empty(0, sizes[i], dtype=torch.uint8, device=home) for i in self._carried]
        # The code that follows was traced with PyTorch's strides, and may take views that need them.
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=home)
            for (shape, strides), dtype in zip(self._layouts(*sizes), self._types, strict=True)
        ]
        model.run(
            inputs, [x.permute(order) if order else x for x, order in zip(results, self._orders, strict=True)]
        )
        return results

    def _at_home(self, value: torch.Tensor | float) -> torch.Tensor:
        """A scalar that stayed on the host would make the call wait for the GPU."""
        if not isinstance(value, torch.Tensor):
            return torch.full((), value, dtype=torch.float64, device=self._home)
        return value if value.device == self._home else value.to(self._home, non_blocking=True)

    def _model(self, args: Sequence[Any], sizes: Sequence[int]) -> Model:
        if any(size > bound for size, bound in zip(sizes, self._bounds, strict=True)):
            grown = zip(self._symbols, sizes, self._bounds, strict=True)
            self._bounds = [max(symbol.bound(size), bound) for symbol, size, bound in grown]
            self._instances.clear()
        while True:
            weights = [args[i] for i in self._weights]
            key, stamps = tuple(map(id, weights)), list(map(stamp, weights))
            instance = self._instances.get(key)
            if instance and instance.stamps == stamps:
                instance.updates = 0
                return instance.model
            instance = instance or self._adopt_orphan(key)
            if not (unfit := self._unfit_weights(instance, stamps)):
                break
            self._choose_weights([i for i in self._weights if i not in unfit])

        if instance:
            changed = self._changed(instance, stamps)
            instance.model.set_weights({self._arguments[i].name: snapshot(args[i]) for i in changed})
            model, updates = instance.model, instance.updates + 1 if changed else 0
        else:
            model, updates = self._compile(args), 0
        self._instances[key] = _Instance(model, list(map(weakref.ref, weights)), stamps, updates)
        return model

    def _adopt_orphan(self, key: tuple[int, ...]) -> _Instance | None:
        """One whose parameters were replaced, or whose module is gone."""
        orphan = next((old for old, instance in self._instances.items() if instance.is_orphan()), None)
        if orphan is not None:
            self._instances[key] = self._instances.pop(orphan)
        return self._instances.get(key)

    def _changed(self, instance: _Instance, stamps: list[Stamp | None]) -> list[int]:
        return [i for i, old, new in zip(self._weights, instance.stamps, stamps, strict=True) if old != new]

    def _unfit_weights(self, instance: _Instance | None, stamps: list[Stamp | None]) -> Sequence[int]:
        """Those that had better be inputs from now on."""
        if None in stamps:
            return [i for i, each in zip(self._weights, stamps, strict=True) if each is None]
        if instance is None:
            return self._weights if len(self._instances) == _MOST_INSTANCES else []
        return self._changed(instance, stamps) if instance.updates == _MOST_UPDATES else []

    def _compile(self, args: Sequence[Any]) -> Model:
        transcriber = RegionTranscriber(
            self._module.graph.nodes, dict(zip(self._symbols, self._bounds, strict=True))
        )
        for i in self._inputs:
            transcriber.add_input(self._arguments[i])
        for i in self._carried:
            transcriber.add_carrier(self._symbols[i])
        for i in self._weights:
            transcriber.add_weight(self._arguments[i], snapshot(args[i]))
        transcriber.add_operators(keep_assertions=False)
        for node in self._results:
            transcriber.add_output(node)
        model = self._options.compile(transcriber.graph, self._home)
        log.info("compiled %s, with %d weights and the dimensions %s", model, len(self._weights), model.dims)
        return model
