"""Runs one part of a graph in Ingot, compiling it again as its sizes grow."""

import itertools
import operator
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ..._runtime.errors import CompileError
from ..._runtime.model import Model, run_with
from ..._runtime.tensors import torch_on
from ..._torch.nodes import is_size
from ..._torch.stamps import snapshot
from .options import Options, log
from .symbols import Symbol, evaluator
from .transcribe import RegionTranscriber, memory_order
from .weights import InPlace, PreparedWeights


class Region(torch.nn.Module):
    """Takes the arguments of `module`, then the values of `symbols`. `parameters` indexes them."""

    def __init__(
        self,
        module: GraphModule,
        symbols: Sequence[Symbol],
        parameters: Sequence[int],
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
        self._parameters_at = list(parameters)
        self._inputs = [
            i for i, node in enumerate(self._arguments) if i not in parameters and not is_size(node)
        ]
        prepared = parameters if options.prepare_weights else ()
        self._prepared = PreparedWeights({i: self._arguments[i].name for i in prepared})
        self._library = torch_on(home.index if home.type == "cuda" else -1)
        self._is_refused = False
        self._lock = threading.Lock()
        self._start_over()

    def _start_over(self) -> None:
        self._prepared.clear()
        unprepared = [i for i in self._parameters_at if i not in self._prepared.names]
        self._in_place = InPlace(
            {i: self._arguments[i].meta["val"] for i in unprepared}, len(self._inputs) + len(self._carried)
        )
        self._shared: Model | None = None  # without prepared weights, one model serves every module

    def forward(self, *args: Any) -> Any:
        args, sizes = args[: len(self._arguments)], args[len(self._arguments) :]
        # A symbol may stand for any int that the code was given, but a dimension is never negative.
        if not self._is_refused and (not sizes or min(sizes) >= 0):
            with self._lock:
                try:
                    model = self._model(args, sizes)
                except CompileError as error:
                    self._is_refused = True
                    log.warning("Ingot leaves a part of the graph to PyTorch: %s", error)
                else:
                    return self._run(model, args, sizes)
        return self._module(*args)

    __call__ = forward  # a region has no hooks, and Module's call would copy its hundreds of arguments twice

    def _run(self, model: Model, args: tuple[Any, ...], sizes: Sequence[int]) -> list[torch.Tensor]:
        home = self._home
        inputs = [self._at_home(args[i]) for i in self._inputs]
        inputs += [torch.empty(0, sizes[i], dtype=torch.uint8, device=home) for i in self._carried]
        # The code that follows was traced with PyTorch's strides, and may take views that need them.
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=home)
            for (shape, strides), dtype in zip(self._layouts(*sizes), self._types, strict=True)
        ]
        outputs = [x.permute(order) if order else x for x, order in zip(results, self._orders, strict=True)]
        library = self._library
        stream, subjects = library.current_stream(), itertools.repeat("a tensor")
        inputs, outputs = library.lend(inputs, stream, subjects), library.lend(outputs, stream, subjects)
        run_with(model, self._in_place.locate(args), inputs, outputs, stream)
        return results

    def _at_home(self, value: torch.Tensor | float) -> torch.Tensor:
        """A scalar that stayed on the host would make the call wait for the GPU."""
        if not isinstance(value, torch.Tensor):
            return torch.full((), value, dtype=torch.float64, device=self._home)
        return value if value.device == self._home else value.to(self._home, non_blocking=True)

    def _model(self, args: Sequence[Any], sizes: Sequence[int]) -> Model:
        if any(map(operator.gt, sizes, self._bounds)):
            grown = zip(self._symbols, sizes, self._bounds, strict=True)
            self._bounds = [max(symbol.bound(size), bound) for symbol, size, bound in grown]
            self._start_over()
        while self._prepared.names:
            if model := self._prepared.model(args, lambda: self._compile(args)):
                return model
            self._start_over()
        if self._shared is None:
            self._shared = self._compile(args)
        return self._shared

    def _compile(self, args: Sequence[Any]) -> Model:
        transcriber = RegionTranscriber(
            self._module.graph.nodes, dict(zip(self._symbols, self._bounds, strict=True))
        )
        for i in self._inputs:
            transcriber.add_input(self._arguments[i])
        for i in self._carried:
            transcriber.add_carrier(self._symbols[i])
        for i in self._in_place.examples:
            transcriber.add_input(self._arguments[i])
        for i in self._prepared.names:
            transcriber.add_weight(self._arguments[i], snapshot(args[i]))
        transcriber.add_operators(keep_assertions=False)
        for node in self._results:
            transcriber.add_output(node)
        model = self._options.compile(transcriber.graph, self._home, len(self._in_place.examples))
        log.info(
            "compiled %s, with %d prepared weights and the dimensions %s",
            model,
            len(self._prepared.names),
            model.dims,
        )
        return model
