"""The exceptions. The C++ core raises them too, by name."""

import re


class Error(Exception):
    """Every failure in Ingot. The message names the layer or input, the values and the remedy."""


class CompileError(Error):
    """A model or option that Ingot cannot compile."""


class InputError(Error):
    """A call's tensors do not fit the model."""


class WeightError(Error):
    """Weights are unset, unknown or of the wrong shape."""


class FileError(Error):
    """A file cannot be read or written."""


class DeviceError(Error):
    """The GPU, its driver or the kernel compiler is missing or failed, or memory ran out."""


class InternalError(Error):
    """A fault of Ingot's own."""


for _error in (Error, *Error.__subclasses__()):
    _error.__module__ = "ingot"


def is_overflow(error: Error) -> bool:
    """Whether a run, or setting weights, found a value too large for a store that `precision` made."""
    return re.search(r": a (value|weight) does not fit float16", str(error)) is not None
