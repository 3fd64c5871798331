"""A compiled model. Only this module touches its engine; the functions after the class serve the rest."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, overload

import numpy as np

from .. import _core
from . import generation
from .errors import DeviceError, FileError, InputError, WeightError
from .files import path_text
from .streams import on_side_stream, stream_handle
from .structure import Signature
from .tensors import Library, check_writable, corner, library_of
from .weights import current_stream_on, set_from_tensors

_Path = str | os.PathLike[str]

# For tests: models fill their device memory with NaN before each use.
poison = False


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output. A dynamic size is an expression over `Model.dims`, such as "77*batch".

    One that depends on the data is given by its bound, as in "<=1000".
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One launch: the kernel's name, the user's layers that it computes, what it does, and its source.

    `config` has the constants of its template as C++ text, such as {"tile_m": "128"}. Their names may change.
    """

    name: str
    layers: tuple[str, ...]
    summary: str
    source: str = dataclasses.field(repr=False)
    spilled_bytes: int = dataclasses.field(default=0, repr=False)  # registers that did not fit
    config: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False, hash=False)


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes of device memory, at the largest shape."""

    weights: int
    arena: int  # inputs, outputs and activations
    peak_live: int  # the least that any arena could be
    scratch: int  # held only while weights are set
    state: int = 0  # for each context


def in_order(role: str, tensors: object, names: list[str], *, partial: bool = False) -> list[Any]:
    if isinstance(tensors, (list, tuple)):
        if len(tensors) != len(names):
            raise InputError(f"the model's {role}s are {names}, but {len(tensors)} were given")
        return list(tensors)
    if not isinstance(tensors, Mapping):
        raise InputError(f"pass {role}s as a list or as a dict by name, not as a {type(tensors).__name__}")
    if any(name not in names for name in tensors) or not (partial or len(tensors) == len(names)):
        raise InputError(f"the model's {role}s are {names}, but {list(tensors)} were given")
    return [tensors.get(name) for name in names]


class Model:
    """What `compile` and `load` return. Any thread may call it; its calls take turns."""

    __module__ = "ingot"

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        plan = engine.plan
        self._input_names = [name for name, _, _ in plan.inputs]
        # Outputs whose size depends on the data, with those axes. Their shapes are the engine's last outputs.
        self._counted: dict[int, list[int]] = dict(json.loads(plan.metadata.get("counted_outputs", "[]")))
        self._outputs = plan.outputs[: len(plan.outputs) - len(self._counted)]
        self._output_names = [name for name, _, _ in self._outputs]
        self._output_types = [dtype for _, dtype, _ in self._outputs]
        self._signature = Signature(plan.metadata, self._input_names, self._output_names)
        self._input_subjects = [f"input '{name}'" for name in self._input_names]
        self._output_subjects = [f"output '{name}'" for name in self._output_names]
        if ":" in engine.device:  # elsewhere every call waits, and raises its own faults
            report_faults_at_end(self, engine)

    def __copy__(self) -> Model:
        return Model(self._engine)

    def __reduce__(self) -> NoReturn:
        raise FileError(
            "an ingot.Model cannot be pickled or deep-copied; write it with model.save(path), and call "
            "ingot.load(path) where you need it"
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes and returns what the source module does, with tensors of the kind that it is given."""
        inputs, nested = self._signature.flatten(args, kwargs)
        return self._signature.unflatten(self._execute(inputs, None, None), nested)

    @overload
    def run(
        self,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | Sequence[Any] | None = None,
        stream: Any = None,
    ) -> dict[str, Any]: ...

    @overload
    def run(
        self, inputs: Sequence[Any], out: Mapping[str, Any] | Sequence[Any] | None = None, stream: Any = None
    ) -> list[Any]: ...

    def run(self, inputs: Any, out: Any = None, stream: Any = None) -> Any:
        """Runs on flat tensors: a list gives a list, and a dict by name gives a dict.

        `out` holds tensors to write into; outputs that it leaves out are allocated. `stream` is a
        `torch.cuda.Stream` or a CUDA or HIP stream's handle, by default PyTorch's current one. Another
        stream first waits for the current one.
        """
        tensors = in_order("input", inputs, self._input_names)
        self._signature.check_strides(tensors)
        outputs = self._execute(
            tensors,
            None if out is None else in_order("output", out, self._output_names, partial=True),
            stream,
        )
        return dict(zip(self._output_names, outputs, strict=True)) if isinstance(inputs, Mapping) else outputs

    def _execute(self, inputs: list[Any], out: list[Any] | None, stream: Any) -> list[Any]:
        given = inputs
        if out is not None:
            given = inputs + [tensor for tensor in out if tensor is not None]
            for tensor, subject in zip(out, self._output_subjects, strict=True):
                check_writable(tensor, subject)
        library = library_of(given)
        current = library.current_stream()
        handle = current if stream is None else stream_handle(stream)
        if handle == current or library.torch_gpu is None:
            return self._launch(library, inputs, out, handle)
        with on_side_stream(stream, library.torch_gpu, given):
            return self._launch(library, inputs, out, handle)

    def _launch(self, library: Library, inputs: list[Any], out: list[Any] | None, stream: int) -> list[Any]:
        engine, subjects = self._engine, self._output_subjects
        call = engine.begin_call(library.lend(inputs, stream, self._input_subjects))
        outputs = out or [None] * len(self._output_types)
        allocated = False
        shapes = call.output_shapes
        for i, dtype in enumerate(self._output_types):
            if outputs[i] is None:
                outputs[i] = library.empty(engine, dtype, shapes[i])
                allocated = True
        if self._counted:
            # On the host, so the call waits for them.
            found = [np.empty(shape, np.int64) for shape in shapes[len(outputs) :]]
            call.run(library.lend(outputs, stream, subjects) + found, stream)
            for i, shape in zip(self._counted, found, strict=True):
                outputs[i] = corner(outputs[i], shape.tolist())
        else:
            call.run(library.lend(outputs, stream, subjects), stream)
        if allocated and library.needs_synchronize:
            engine.synchronize()
        return outputs

    def new_context(self) -> Model:
        """A model on the same kernels and weights with its own arena and state, so both can run at once."""
        return Model(self._engine.new_context())

    def entry(self, name: str) -> Model:
        """Another of `entries`, in the same context."""
        return Model(self._engine.entry(name))

    def reset(self) -> None:
        """Gives this context's state its first values again, after the work on PyTorch's current stream."""
        self._engine.reset(current_stream_on(self._engine.device))

    def generate(self, inputs: Any = None, **kwargs: Any) -> Any:
        """As transformers' `generate`, and with a `seed`. For models from `ingot.transformers.compile`."""
        if self._stored_generation is None:
            raise InputError(
                "the model does not generate; compile a model that does with ingot.transformers.compile"
            )
        with vars(self).setdefault("_turn", generation.Turn()).taken():
            if not (lacking := generation.needs_transformers(self._stored_generation, kwargs)):
                return generation.generate(self._engine, self._stored_generation, inputs, kwargs)
            try:
                shell = self._shell
            except ImportError as error:
                raise InputError(
                    f"generating with {', '.join(lacking)} takes transformers' own loop; run: pip install "
                    "'ingot-compiler[transformers]'"
                ) from error
            return shell(inputs, kwargs)

    @functools.cached_property
    def _stored_generation(self) -> Any:
        return json.loads(metadata_of(self).get(generation.KEY, "null"))

    @functools.cached_property
    def _shell(self) -> Callable[[Any, dict[str, Any]], Any]:
        return generation.shell_of(Model(self._engine))

    def synchronize(self) -> None:
        """Waits for every call so far, and raises for a fault in any, such as an index out of range."""
        self._engine.synchronize()

    def set_weights(self, weights: Mapping[str, Any] | _Path | Sequence[_Path]) -> None:
        """Replaces all or some weights in every context, from a state dict, a path or a list of paths.

        A path is a .safetensors file, or the folder or index of a sharded checkpoint. A later path replaces
        the tensors of an earlier one. Each run sees all the old weights or all the new, and a failure changes
        nothing. PyTorch's tensors on the model's GPU are read there, after the work on the current stream.
        """
        if isinstance(weights, Mapping):
            set_from_tensors(self._engine, weights)
            return
        paths = weights if isinstance(weights, (list, tuple)) and weights else [weights]
        if not all(isinstance(path, (str, os.PathLike)) for path in paths):
            raise WeightError(f"set_weights takes a state dict or a path, not a {type(weights).__name__}")
        self._engine.set_weights_from_files(list(map(path_text, paths)))

    def save(self, path: str | os.PathLike[str], weights: bool = True) -> None:
        """Writes one file. With `weights=False`, whoever loads it must call `set_weights`."""
        self._engine.save(path_text(path), bool(weights))

    @property
    def target(self) -> str:
        return self._engine.plan.target

    @property
    def device(self) -> str | None:
        """None if nothing on this machine can run the model."""
        return self._engine.device or None

    @property
    def inputs(self) -> list[Port]:
        return [Port(*port) for port in self._engine.plan.inputs]

    @property
    def outputs(self) -> list[Port]:
        return [
            Port(
                name,
                dtype,
                tuple(f"<={n}" if axis in self._counted.get(i, ()) else n for axis, n in enumerate(shape)),
            )
            for i, (name, dtype, shape) in enumerate(self._outputs)
        ]

    @property
    def entries(self) -> list[str]:
        """The entry points, which share weights and state. A loaded model calls the first."""
        return self._engine.entries

    @property
    def state(self) -> list[Port]:
        """What this entry point keeps from one call to the next."""
        return [Port(*port) for port in self._engine.plan.states]

    @property
    def generation(self) -> generation.Generation | None:
        """None unless the model generates."""
        return self._stored_generation and generation.describe(self._stored_generation)

    @property
    def dims(self) -> dict[str, tuple[int, int]]:
        """The inclusive range of each dynamic dimension."""
        return self._engine.plan.dims

    @property
    def kernels(self) -> list[Kernel]:
        """The launches of one run at the largest shape. The target `cpu` has none."""
        plan = self._engine.plan
        source = plan.kernel_source
        return [
            Kernel(
                x["name"],
                tuple(x["layers"]),
                x["summary"],
                source(x["kernel"]),
                x["spilled_bytes"],
                x["config"],
            )
            for x in plan.launches_at({})
        ]

    @property
    def memory(self) -> Memory:
        return Memory(*self._engine.head.memory)

    @property
    def graph_text(self) -> str:
        """The optimised graph, for people to read. Its form may change."""
        return self._engine.plan.graph_text

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self._input_names), ", ".join(self._output_names)
        return f"<ingot.Model ({inputs}) -> ({outputs}), target={self.target}, device={self.device}>"


def load(path: str | os.PathLike[str], device: Any = None) -> Model:
    """Loads a file that `Model.save` wrote. It holds code, so trust it as you would a shared library."""
    return Model(_core.load(path_text(path), "" if device is None else str(device), poison))


def load_beside(path: _Path, neighbour: Model) -> Model:
    """On the neighbour's device, and in its arena."""
    return Model(_core.load_beside(path_text(path), neighbour._engine, poison))


def plan_of(model: Model) -> _core.Plan:
    """What was compiled, to read."""
    return model._engine.plan


def head_of(model: Model) -> _core.Plan:
    """The first entry's plan, which has the weights and the metadata of all."""
    return model._engine.head


def metadata_of(model: Model) -> dict[str, str]:
    return head_of(model).metadata


def run_generation(
    model: Model, prompt: Mapping[str, Any], settings: Mapping[str, Any], on_tokens: Any, is_encoded: bool
) -> Any:
    return generation.run_loop(model._engine, prompt, settings, on_tokens, is_encoded=is_encoded)


def run_like_source(
    model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], out: list[Any] | None = None
) -> list[Any]:
    """Takes what a call does, and gives the flat outputs."""
    return model._execute(model._signature.flatten(args, kwargs)[0], out, None)


def begin_call(model: Model, inputs: list[Any], stream: int = 0) -> _core.Call:
    """Checks the inputs' types, ranges and guards, and finds the sizes of the call. It reads no data."""
    return model._engine.begin_call(library_of(inputs).lend(inputs, stream, model._input_subjects))


def repeated_call(
    model: Model, inputs: list[Any], arguments: tuple[Any, ...], sources: list[int]
) -> _core.RepeatedCall:
    """A call that is checked once. `sources` has the positions of the arguments that hold the inputs."""
    return _core.RepeatedCall(model._engine, inputs, arguments, sources)


def run_with(
    model: Model, parameters: _core.Parameters, inputs: list[Any], outputs: list[Any], stream: int
) -> None:
    """Runs on lent tensors. The model's last inputs are `parameters`."""
    parameters.run(model._engine, inputs, outputs, stream)


def allocate(model: Model, dtype: str, shape: Sequence[int]) -> Any:
    return model._engine.empty(dtype, shape, True)


def to_device(model: Model, tensor: Any) -> Any:
    return model._engine.to_device(tensor)


def lend_weights(model: Model, weights: Mapping[str, Any]) -> None:
    """As `Model.set_weights`, but it shares the memory of host tensors that it would copy."""
    model._engine.set_weights(weights.items(), True)


def fill_unset(model: Model, graph: _core.graph.Graph, source: _core.graph.Graph) -> None:
    """The weights that the model's `graph` lacks come from `source`, for both the graph and the model."""
    _core.probe.fill_unset(graph, model._engine, source)


def _raise_faults(engine: _core.Engine) -> None:
    with contextlib.suppress(DeviceError):  # in a forked child, or the GPU's failure has been raised already
        engine.synchronize()


def report_faults_at_end(model: object, engine: _core.Engine) -> None:
    """A fault that no call has raised goes to `sys.unraisablehook`, or at exit to `sys.excepthook`."""
    weakref.finalize(model, _raise_faults, engine)


class _AfterExitHandlers:
    """Python drops its exit handlers once all have run. Until then, any may wait for a daemon thread."""

    _has_run = False  # multiprocessing drops them without running them, in a new child

    def __call__(self) -> None:
        self._has_run = True

    def __del__(self) -> None:
        if self._has_run:
            _core.stop_other_threads()


atexit.register(_AfterExitHandlers())
