"""Reads the calls of a `forward` that has been replaced, and traces them over whole ranges."""

import contextlib
import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError
from torch.utils import _pytree as pytree

from ..._runtime.errors import InputError
from ..._torch import patches

Arguments = dict[str, Any]


def named(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
    """Without those that are at their defaults."""
    parameters = signature.parameters
    given = {**dict(zip(parameters, args, strict=False)), **kwargs}
    defaults = {name: parameters[name].default for name in given if name in parameters}
    return {name: x for name, x in given.items() if x is not None and x is not defaults.get(name)}


def refuse_gradients(name: str, arguments: Arguments) -> None:
    if torch.is_grad_enabled() and pytree.tree_any_only(torch.Tensor, lambda x: x.requires_grad, arguments):
        raise InputError(
            f"{name} is given a tensor that needs gradients, which Ingot does not compute; detach it, or "
            "make the call under torch.no_grad()"
        )


def _allow_whole_ranges(check: Any, *args: Any, **kwargs: Any) -> None:
    try:
        check(*args, **kwargs)
    except ConstraintViolationError as error:
        complaints = re.findall(r"^  - .*", str(error), re.MULTILINE)
        if not all(re.search(r"satisfy the generated guard (\d+ <= |\S+ <= \d+$)", x) for x in complaints):
            raise


def whole_ranges() -> contextlib.AbstractContextManager[None]:
    """torch.export refuses a range in which a U-Net's smallest level has a side of 1, or over which a model
    branches. Ingot does not rely on that check: it guards what the trace assumes."""
    return patches.CHECK_RANGES.applied(_allow_whole_ranges)
