"""The default check: on the examples, the module, its trace and the compiled model must agree.

Results that are close pass at once. A larger difference counts only if rounding cannot explain it, which
perturbed runs of the trace decide. Whatever cannot be run on the examples is not judged.
"""

from __future__ import annotations

import bisect
import concurrent.futures
import contextlib
import contextvars
import math
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .._core.graph import Graph
from .._runtime.build import Report
from .._runtime.errors import CompileError, DeviceError, InputError, WeightError, is_overflow
from .._runtime.model import Model
from .._runtime.tensors import span_of
from .export import without_autocast
from .locate import first_differing_layer
from .lower import layer_of
from .nodes import nodes_of, tensors_in
from .patches import tracer_lock
from .replay import PerturbedReplay, Replay, downstream, is_discontinuous, is_unspecified
from .snapshot import preserved, python_generators
from .state import buffers_restored, user_outputs
from .trace import Example

# By the coarsest arithmetic in the model. Smaller differences are not looked into.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 1e-4}
_KERNEL_TOLERANCE = 1e-3  # other kernels may use other formulas, which no perturbation models
_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float16}
_TRIALS = 4
_MARGIN = 10  # a difference counts if it is this many times what the trials show
_CALLS, _CALLS_IF_RANDOM = 2, 16
_SHARE_OF_COMPILE, _LEAST_SECONDS = 0.25, 2.0
_CPU_TARGET_SLOWDOWN = 30  # against eager PyTorch
_PRODUCTS = ("conv", "linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product")
_OPT_OUT = "check=False compiles it without this comparison"


class _Stopped(BaseException):
    """Ends a run. A model's own `except Exception` must not catch it."""


class Supervised(TorchFunctionMode):
    """Makes PyTorch repeatable and stoppable. Any mode also turns nn.Transformer's fast path off."""

    def __init__(self, stop: threading.Event | None = None) -> None:
        super().__init__()
        self._stop = stop or threading.Event()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._stop.is_set():
            raise _Stopped
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        x = args[0] if args and isinstance(args[0], torch.Tensor) else None
        is_slow = name.startswith(_PRODUCTS) and x is not None and x.is_cpu and x.itemsize == 2
        if is_slow and x is not None and "out" not in kwargs and not name.partition(".")[0].endswith("_"):
            # Most processors multiply halves a hundred times more slowly than floats.
            widen = lambda each: each.float() if each.dtype == x.dtype else each  # noqa: E731
            if x.is_floating_point() and not torch.is_autocast_enabled("cpu"):
                args, kwargs = pytree.tree_map_only(torch.Tensor, widen, (args, kwargs))
                return func(*args, **kwargs).to(x.dtype)
        result = func(*args, **kwargs)
        return result.zero_() if name.startswith(("empty", "new_empty")) else result


def _error(got: Any, expected: Any) -> float:
    """Relative, by the L2 norm or the largest element, whichever is more; of what is finite in `expected`."""
    if not isinstance(got, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return 0 if repr(got) == repr(expected) else math.inf
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return math.inf
    if torch.equal(got := got.to(expected.device), expected):
        return 0
    if not expected.is_floating_point():
        return math.inf
    finite, wide = expected.isfinite(), torch.promote_types(expected.dtype, torch.float32)
    got, expected = (torch.where(finite, each, 0).to(wide) for each in (got, expected))
    peak = expected.abs().max().item() or 1
    difference, expected = got / peak - expected / peak, expected / peak
    error = max(difference.norm().item() / (expected.norm().item() or 1), difference.abs().max().item())
    return math.inf if math.isnan(error) else float(error)


def _by(error: float) -> str:
    return f" by {error:.2g} of its size" if math.isfinite(error) else ""


def _copied(x: torch.Tensor) -> torch.Tensor:
    """With the same strides, which `clone` keeps only for a dense tensor."""
    return x.as_strided([span_of(x)], [1]).clone().as_strided(x.shape, x.stride()) if x.numel() else x.clone()


class Check:
    """PyTorch's runs take a thread of their own, so that they overlap with compiling the kernels."""

    def __init__(self, example: Example, precision: str, started: float) -> None:
        self._example, self._program, self._started = example, example.program, started
        self._name = type(example.module).__name__
        self._asked = _PRECISIONS.get(precision, torch.float32)
        weights = [*self._program.state_dict.values(), *self._program.constants.values()]
        self._devices = {tensor.device for tensor in tensors_in([weights, example.leaves])}
        self._streams = [torch.cuda.current_stream(each) for each in self._devices if each.type == "cuda"]
        self._default_device = torch.get_default_device()
        self._results = user_outputs(self._program, self._program.graph.output_node().args[0])
        self._lock = tracer_lock()  # another compile may trace this module, or set the same flags
        self._has_begun, self._stop = threading.Event(), threading.Event()
        self._traced: list[Any] | None = None
        self._calls: list[list[Any]] = []
        self._seconds = 0.0  # of one call

    def __enter__(self) -> Check:
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "ingot-check")
        self._runs = self._worker.submit(contextvars.copy_context().run, self._run_all)
        self._runs.add_done_callback(lambda _: self._has_begun.set())
        # Ingot's own operators compile kernels when they run eagerly.
        if any(str(node.target).startswith("ingot.") for node in nodes_of(self._program.graph_module)):
            concurrent.futures.wait([self._runs])
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._worker.shutdown()

    def alongside(self, build: Callable[[Report], Model], report: Report) -> Model:
        """Compiles while PyTorch runs, but times no kernel until it has left the GPU."""

        def wait_and_report(stage: str, done: int, total: int) -> None:
            if self._streams and stage.startswith("timing"):
                concurrent.futures.wait([self._runs])
            report(stage, done, total)

        try:
            return build(wait_and_report)
        except DeviceError as error:
            if not self._streams or "cannot allocate" not in str(error):
                raise
        concurrent.futures.wait([self._runs])  # which may have held the memory
        return build(report)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._lock)
            self._has_begun.set()
            stack.enter_context(without_autocast())
            if self._default_device.type != "cpu":
                stack.enter_context(self._default_device)
            for stream in self._streams:
                stack.enter_context(torch.cuda.stream(stream))
            if self._streams:
                stack.callback(torch.cuda.empty_cache)  # the model needs the room
                stack.enter_context(torch.random.fork_rng([stream.device for stream in self._streams]))
                # cuDNN takes a second to start, and convolves in tf32.
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
                kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
                stack.enter_context(sdpa_kernel(kernels))
            stack.enter_context(preserved(self._example.module))
            stack.enter_context(Supervised(self._stop))
            yield

    def _leaves(self) -> list[Any]:
        return [_copied(x) if isinstance(x, torch.Tensor) else x for x in self._example.leaves]

    def _call(self) -> list[Any]:
        args, kwargs = pytree.tree_unflatten(self._leaves(), self._example.structure)
        with buffers_restored(self._example.module, self._program):
            outputs = pytree.tree_leaves(self._example.module(*args, **kwargs))
            # A later call may reuse it.
            return [x.clone() if isinstance(x, torch.Tensor) else x for x in outputs]

    def _run_all(self) -> None:
        if any(device.type == "meta" for device in self._devices):
            return
        # The examples may be dummies, an operator may lack an eager kernel, and memory may run out.
        with contextlib.suppress(Exception), self._running():
            self._traced = Replay(self._program).outputs(self._leaves())  # first, since it checks indices
            generators = python_generators()
            while len(self._calls) < (_CALLS if python_generators() == generators else _CALLS_IF_RANDOM):
                start = time.monotonic()
                outputs = self._call()
                if any(type(x) is not torch.Tensor for x in tensors_in(outputs)):
                    return  # tracing left a fake tensor in a global cache
                self._calls.append(outputs)
                self._seconds = time.monotonic() - start
        for stream in self._streams:
            stream.synchronize()

    def _coarsest(self, *others: torch.dtype) -> torch.dtype:
        values = [node.meta.get("val") for node in nodes_of(self._program.graph_module)]
        backends: Any = torch.backends
        allowed = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv]
        found = {
            *others,
            *(x.dtype for x in tensors_in(values)),
            *(_PRECISIONS.get(x.fp32_precision) for x in allowed),
        }
        return next((dtype for dtype in _TOLERANCES if dtype in found), torch.float32)

    def _unexplained(
        self, errors: dict[int, float], coarsest: torch.dtype, is_source: Callable[[Node], bool]
    ) -> dict[int, float]:
        """Of these errors by output, those that neither rounding nor an open choice explains."""
        assert self._traced is not None
        errors = {i: error for i, error in errors.items() if error > _TOLERANCES[coarsest]}
        unjudged = downstream(self._program, is_source) if errors else set()
        errors = {i: error for i, error in errors.items() if self._results[i] not in unjudged}
        for trial in range(_TRIALS):
            if not errors:
                break
            try:
                with self._running():
                    moved = PerturbedReplay(self._program, coarsest, trial).outputs(self._leaves())
                    spreads = {
                        i: max(_error(moved[i], self._traced[i]), _error(self._traced[i], moved[i]))
                        for i in errors
                    }
            except Exception:  # such as an index that rounding has moved out of range
                return {}
            # A difference as large as the result is a failure only if the result is stable.
            errors = {i: error for i, error in errors.items() if min(error, 1) > _MARGIN * spreads[i]}
        return errors

    def _compare_trace(self, traced: list[Any]) -> None:
        coarsest = self._coarsest()
        for call, outputs in enumerate(self._calls):
            if len(outputs) != len(traced):
                what, error = f"it returns {len(outputs)} values, and the trace {len(traced)}", math.inf
            else:
                found = {i: _error(*pair) for i, pair in enumerate(zip(traced, outputs, strict=True))}
                if not (errors := self._unexplained(found, coarsest, is_unspecified)):
                    continue
                what, error = f"output {min(errors)} differs{_by(errors[min(errors)])}", errors[min(errors)]
            with self._running():
                layer = first_differing_layer(
                    self._example.module,
                    [self._call] * (call + 1),
                    lambda observe: Replay(self._program, observe).outputs(self._leaves()),
                    max(_TOLERANCES[coarsest], min(error, 1) / 100),
                )
            raise CompileError(
                f"{self._name} does not compute what was traced: in call {call + 1} on the example inputs, "
                f"{what}. The first layer that differs is {layer}. Make it depend only on its inputs and "
                "weights: not on iterators, the time, Python's random numbers, or whether it is being "
                f"traced. {_OPT_OUT}"
            )

    def _run_model(self, model: Model) -> list[Any] | None:
        inputs = [x.cpu() if model.device == "cpu" else x for x in tensors_in(self._example.leaves)]
        try:
            outputs = model.run(inputs)
            model.synchronize()
        except (InputError, WeightError, DeviceError) as error:
            # Memory that nothing has written is apt to hold NaN, or numbers that no real input does.
            if is_overflow(error) and all(
                bool((x.abs() < 1e20).all()) for x in inputs if x.is_floating_point()
            ):
                raise CompileError(f"on the example inputs, {error}") from None
            return None
        finally:
            model.reset()
        return outputs if inputs else None

    def _overflows(self) -> set[Node]:
        """Where PyTorch's value is not finite, a kernel that works in a wider type may find the real one."""
        found: set[Node] = set()
        lost: set[Node] = set()

        def observe(node: Node, value: Any) -> None:
            floats = [x for x in tensors_in(value) if x.is_floating_point()]
            if not all(bool(x.isfinite().all()) for x in floats):
                found.add(node)
                is_literal = any(isinstance(x, float) and math.isinf(x) for x in node.args)
                is_passed_on = not found.isdisjoint(node.all_input_nodes)
                if any(bool(x.isnan().any()) for x in floats) or not (is_literal or is_passed_on):
                    lost.add(node)

        with self._running():
            Replay(self._program, observe).outputs(self._leaves())
        return lost

    def _first_wrong_node(self, result: Node, limit: float, build: Callable[[Graph], Model]) -> Node:
        """Bisects over what the result is computed from, compiling the graph up to each node it tries."""
        needed = {result}
        for node in reversed(self._program.graph.nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        nodes = [node for node in self._program.graph.nodes if node in needed and node.op == "call_function"]
        nodes = [node for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]

        def is_wrong(node: Node) -> bool:
            expected: list[Any] = []
            with self._running():
                keep = lambda each, value: expected.append(value.clone()) if each is node else None  # noqa: E731
                Replay(self._program, keep).outputs(self._leaves())
            got = self._run_model(build(self._example.graph_up_to(node)))
            return got is not None and _error(got[0], expected[0]) > limit

        found = [*nodes, result][bisect.bisect_left(nodes, True, key=is_wrong)]
        # Right branches lie between the wrong nodes, so the bisection may stop late.
        while earlier := next((x for x in found.all_input_nodes if x in nodes and is_wrong(x)), None):
            found = earlier
        return found

    def _compare_model(
        self, traced: list[Any], outputs: Sequence[Any], build: Callable[[Graph], Model]
    ) -> None:
        coarsest = self._coarsest(self._asked)
        places = [i for i, each in enumerate(traced) if isinstance(each, torch.Tensor)]
        found = {i: _error(got, traced[i]) for i, got in zip(places, outputs, strict=True)}
        found = {i: error for i, error in found.items() if error > _KERNEL_TOLERANCE}
        if not (errors := self._unexplained(found, coarsest, is_discontinuous)):
            return
        unjudged = downstream(self._program, self._overflows().__contains__)
        for i, error in errors.items():
            if self._results[i] not in unjudged:
                node = self._first_wrong_node(
                    self._results[i], max(_TOLERANCES[coarsest], min(error, 1) / 10), build
                )
                raise CompileError(
                    f"the compiled model does not compute what {self._name} does: on the example inputs, "
                    f"output {i} differs{_by(error)}, which is more than rounding explains. The first layer "
                    f"that differs is '{layer_of(node)}' ({str(node.target).removesuffix('.default')}). That "
                    f"is a fault in Ingot; please report it. {_OPT_OUT}"
                )

    def finish(self, model: Model, build: Callable[[Graph], Model] | None) -> None:
        """`build` compiles a graph as the model was. Without one, the model's outputs are not compared."""
        self._has_begun.wait()
        allowed = max(_SHARE_OF_COMPILE * (time.monotonic() - self._started), _LEAST_SECONDS)
        if not concurrent.futures.wait([self._runs], None if self._streams else allowed).done:
            self._stop.set()
        is_cut_short = isinstance(self._runs.exception(), _Stopped)
        self._stop.clear()
        if is_cut_short:
            warnings.warn(
                f"the module is too slow on the CPU to be checked in {allowed:.0f} s; give smaller examples, "
                "move it and them to the GPU, or pass check=False",
                stacklevel=4,
            )
        with contextlib.suppress(torch.OutOfMemoryError):
            if self._traced is not None:
                self._compare_trace(self._traced)
        is_quick = not is_cut_short and self._seconds * _CPU_TARGET_SLOWDOWN < allowed
        has_data = all(device.type != "meta" for device in self._devices)
        if has_data and (":" in (model.device or "") or (model.device == "cpu" and is_quick)):
            outputs = self._run_model(model)
            if outputs is not None and self._traced is not None and build:
                with contextlib.suppress(torch.OutOfMemoryError):
                    self._compare_model(self._traced, outputs, build)
