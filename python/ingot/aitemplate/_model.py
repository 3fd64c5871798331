"""AITemplate's `Model`, over Ingot's."""

from __future__ import annotations

import itertools
import json
import math
import os
import statistics
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._core import graph as core
from .._runtime.errors import FileError, InputError, WeightError
from .._runtime.files import write_file
from .._runtime.model import Model as IngotModel
from .._runtime.model import begin_call, in_order, load, plan_of
from .._runtime.tensors import check_readable, is_torch, lend
from .._tools.profiling import profile_of
from ._constants import METADATA, Constant
from ._errors import BadCall, BadConstant, MissingName, Refused, lacks, refuse_options

__all__ = ["AIT_DEFAULT_NUM_RUNTIMES", "Model"]

AIT_DEFAULT_NUM_RUNTIMES = 1

Tensors = Sequence[Any] | Mapping[str, Any]


def _fitted(name: str, buffer: Any, shape: Sequence[Any]) -> Any:
    """The start of the caller's memory, in the output's shape."""
    if not (is_torch(buffer) or isinstance(buffer, np.ndarray)):
        raise BadCall(
            f"output '{name}' is a {type(buffer).__name__}; give a PyTorch or NumPy tensor of {shape}"
        )
    check_readable(buffer, f"output '{name}'")
    count = math.prod(shape)
    is_dense = buffer.is_contiguous() if is_torch(buffer) else buffer.flags.c_contiguous
    if math.prod(buffer.shape) < count or not is_dense:
        raise BadCall(
            f"output '{name}' is {list(shape)}, but got a tensor of {list(buffer.shape)}; give that "
            "shape, or a contiguous tensor with at least as many elements"
        )
    return buffer.reshape(-1)[:count].reshape(shape)


class Model:
    """Opens the file that `compile_model` left. Calls go to `num_runtimes` contexts in turn."""

    def __init__(
        self,
        lib_path: str | os.PathLike[str],
        num_runtimes: int = AIT_DEFAULT_NUM_RUNTIMES,
        allocator_kind: Any = None,
        *,
        _compiled: IngotModel | None = None,
    ) -> None:
        refuse_options("Model", allocator_kind=allocator_kind)
        if num_runtimes < 1:
            raise Refused(f"num_runtimes is {num_runtimes}; give at least 1")
        self.lib_path = lib_path
        model = _compiled or load(lib_path)
        metadata = plan_of(model).metadata
        if METADATA not in metadata:
            raise FileError(f"'{lib_path}' does not come from compile_model; open it with ingot.load")
        self._constants = {each["name"]: Constant(**each) for each in json.loads(metadata[METADATA])}
        self._contexts = [model, *(model.new_context() for _ in range(num_runtimes - 1))]
        self._turns = itertools.count()
        self._inputs = [port.name for port in model.inputs]
        self._outputs = [port.name for port in model.outputs]
        shapes = [shape for _, _, shape in plan_of(model).outputs]
        self._static_shapes = shapes if all(isinstance(n, int) for shape in shapes for n in shape) else None
        # Constants often come one at a time. They reach Ingot together, so that it prepares them once.
        self._pending: dict[str, Any] = {}
        self._staged: dict[str, Any] | None = None
        self._lock = threading.Lock()

    @property
    def ingot_model(self) -> IngotModel:
        """The `ingot.Model` inside, with the constants that have been set."""
        if self._pending:
            self.fold_constants()
        return self._context(0)

    def _context(self, turn: int) -> IngotModel:
        if not self._contexts:
            raise BadCall("the model is closed")
        return self._contexts[turn % len(self._contexts)]

    def close(self) -> None:
        self._contexts, self._pending, self._staged = [], {}, None

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        raise MissingName(lacks(f"Model.{name}"))

    def run_with_tensors(
        self,
        inputs: Tensors,
        outputs: Tensors,
        stream_ptr: int | None = None,
        sync: bool = True,
        graph_mode: bool = False,
    ) -> dict[str, Any]:
        """Fills `outputs`, and returns them cut to their real shapes. Ingot decides when a graph pays."""
        try:
            if self._pending:
                self.fold_constants()
            model = self._context(next(self._turns))
            given = in_order("input", inputs, self._inputs)
            buffers = in_order("output", outputs, self._outputs)
            shapes = self._static_shapes or begin_call(model, given, stream_ptr or 0).output_shapes
            for i, buffer in enumerate(buffers):
                if getattr(buffer, "shape", None) != tuple(shapes[i]):
                    buffers[i] = _fitted(self._outputs[i], buffer, shapes[i])
            results = model.run(given, buffers, stream_ptr)
            if sync:
                model.synchronize()
        except (InputError, WeightError) as error:
            message = str(error).replace("set_weights", "set_constant_with_tensor")
            raise (BadCall if isinstance(error, InputError) else BadConstant)(message) from None
        return dict(zip(self._outputs, results, strict=True))

    def benchmark_with_tensors(
        self,
        inputs: Tensors,
        outputs: Tensors,
        stream_ptr: int | None = None,
        graph_mode: bool = False,
        count: int = 10,
        repeat: int = 1,
        num_threads: int = 1,
        use_unique_stream_per_thread: bool = False,
    ) -> tuple[float, float, dict[str, Any]]:
        """The mean and deviation of a run's milliseconds over `repeat` bursts, and the outputs."""
        refuse_options("benchmark_with_tensors", num_threads=num_threads != 1 and num_threads)
        if min(count, repeat) < 1:
            raise BadCall(f"count is {count} and repeat is {repeat}; both must be at least 1")
        results = self.run_with_tensors(inputs, outputs, stream_ptr)
        times = []
        for _ in range(repeat):
            start = time.perf_counter()
            for _ in range(count):
                self.run_with_tensors(inputs, outputs, stream_ptr, sync=False)
            for context in self._contexts:
                context.synchronize()
            times.append((time.perf_counter() - start) * 1e3 / count)
        return statistics.mean(times), statistics.pstdev(times), results

    def profile_with_tensors(
        self, inputs: Tensors, outputs: Tensors, num_iters: int, filename: str, stream_ptr: int | None = None
    ) -> None:
        """Writes the time of each launch as JSON. The CPU has no launches, so there it times the whole."""
        if self.ingot_model.target == "cpu":
            times = {"model": self.benchmark_with_tensors(inputs, outputs, count=num_iters)[0]}
        else:
            self.run_with_tensors(inputs, outputs, stream_ptr)
            given = [x.cpu() if is_torch(x) else x for x in in_order("input", inputs, self._inputs)]
            named = {name: lend(x, 0) for name, x in zip(self._inputs, given, strict=True)}
            launches = profile_of(self.ingot_model, named, num_iters, None, None)["launches"]
            times = {each["name"]: each["microseconds"] / 1e3 for each in launches}
        report = {name: {"ms_per_iter": each} for name, each in times.items()}
        write_file(filename, json.dumps(report, indent=2).encode())

    def get_input_name_to_index_map(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self._inputs)}

    def get_output_name_to_index_map(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self._outputs)}

    def get_num_runtimes(self) -> int:
        return len(self._contexts)

    def get_output_maximum_shape(self, output_idx_or_name: int | str) -> list[int]:
        index = self.get_output_name_to_index_map().get(str(output_idx_or_name), output_idx_or_name)
        if not isinstance(index, int) or not 0 <= index < len(self._outputs):
            raise BadCall(f"the model's outputs are {self._outputs}, and {output_idx_or_name!r} is none")
        model, graph = self._context(0), core.Graph()
        for name, bounds in model.dims.items():
            graph.dim(name, *bounds)
        return [core.largest(core.parse_size(graph, str(size))) for size in plan_of(model).outputs[index][2]]

    def get_constant_names(
        self, unbound_constants_only: bool = True, constant_folding_only: bool = False
    ) -> list[str]:
        return [
            each.name
            for each in self._constants.values()
            if not (unbound_constants_only and each.is_bound)
            and (each.is_folded or not constant_folding_only)
        ]

    def get_constant_folding_input_names(self, unbound_constants_only: bool = True) -> list[str]:
        return self.get_constant_names(unbound_constants_only, True)

    def _checked(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := [name for name in tensors if name not in self._constants]:
            raise BadConstant(f"the model has no constants named {unknown}; get_constant_names lists its own")
        copies = {name: self._constants[name].checked(tensor) for name, tensor in tensors.items()}
        return {name: copy for name, copy in copies.items() if self._constants[name].is_read}

    def set_constant_with_tensor(self, name: str, tensor: Any) -> None:
        self.set_many_constants_with_tensors({name: tensor})

    def set_many_constants_with_tensors(self, tensors: Mapping[str, Any]) -> None:
        """Copies the tensors. The next run sees them."""
        with self._lock:
            self._pending.update(self._checked(tensors))

    def set_double_buffer_constant_with_tensor(
        self, name: str, tensor: Any, stream_ptr: int | None = None
    ) -> None:
        self.set_many_double_buffer_constants_with_tensors({name: tensor}, stream_ptr)

    def set_many_double_buffer_constants_with_tensors(
        self, tensors: Mapping[str, Any], stream_ptr: int | None = None
    ) -> None:
        """Copies the tensors. Runs see none of them until `swap_constants`, and then all."""
        if stream_ptr and any(is_torch(x) and x.is_cuda for x in tensors.values()):
            sys.modules["torch"].cuda.ExternalStream(stream_ptr).synchronize()  # it may still be writing them
        with self._lock:
            self._staged = (self._staged or {}) | self._checked(tensors)

    def fold_constants(
        self, stream_ptr: int | None = None, sync: bool = True, double_buffer: bool = False
    ) -> None:
        """Does now what the next run would. Ingot prepares the second buffer during the swap."""
        with self._lock:
            if self._pending:
                self._context(0).set_weights(self._pending)
                self._pending = {}

    def swap_constants(self) -> None:
        """Other threads may go on running meanwhile."""
        self.fold_constants()
        with self._lock:
            if self._staged is None:
                raise BadConstant(
                    "the second buffer is empty, as a swap keeps no old constants; set them again with "
                    "set_many_double_buffer_constants_with_tensors"
                )
            self._context(0).set_weights(self._staged)
            self._staged = None
