"""Feeds the user's batches to the model that the compiler builds to find the ranges of activations."""

import os
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import numpy as np

from .. import _core
from .build import Report
from .errors import CompileError, InputError
from .files import path_text
from .model import Model, run_like_source
from .tensor_files import read_inputs


def batches_of(calibration: Any) -> Iterable[Any]:
    """One batch by itself would be taken apart, and its pieces mistaken for batches."""
    if isinstance(calibration, (Mapping, str, os.PathLike)) or hasattr(calibration, "shape"):
        return [calibration]
    if not isinstance(calibration, Iterable):
        raise CompileError(f"calibration is a {type(calibration).__name__}; give a list of batches")
    return calibration


def _peaks(observer: Model, batch: Any) -> Any:
    """On the host, wherever the batch is."""
    out = [np.empty(int(observer.outputs[0].shape[0]), np.float32)]
    observer.reset()
    if callable(batch):  # an integration's, which gives the observer its weights and then flat inputs
        observer.run(batch(observer), out)
    elif isinstance(batch, (str, os.PathLike)):
        observer.run(read_inputs([path_text(batch)], observer.inputs), out)
    elif isinstance(batch, Mapping):
        run_like_source(observer, (), dict(batch), out)
    else:
        run_like_source(observer, tuple(batch) if isinstance(batch, (tuple, list)) else (batch,), {}, out)
    observer.synchronize()
    return out[0]


def calibrator(calibration: Any, report: Report) -> Callable[[_core.Engine], list[float]]:
    """The option `calibrate` of `_core.compile`."""
    batches = batches_of(calibration)

    def calibrate(engine: _core.Engine) -> list[float]:
        observer, greatest = Model(engine), None
        for i, batch in enumerate(batches):
            try:
                found = _peaks(observer, batch)
            except InputError as error:
                raise CompileError(f"batch {i} of calibration: {error}") from None
            greatest = found if greatest is None else np.maximum(greatest, found)
            report("calibrating", i + 1, len(batches) if isinstance(batches, Sized) else i + 1)
        return [] if greatest is None else list(map(float, greatest))

    return calibrate
