"""The file that is served."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Sequence
from typing import NoReturn

import safetensors

from ... import _core
from ..._runtime.errors import FileError
from ..._runtime.files import path_text
from ..._runtime.model import Model, Port, load


def _stamp(path: str) -> str:
    """The checksum covers the plan and every tensor."""
    with safetensors.safe_open(path, "numpy") as file:
        return str(file.metadata()["ingot.checksum"])


def _digest(path: str) -> str:
    """Of every file of a checkpoint."""
    digest = hashlib.sha256()
    try:
        for name in _core.checkpoint_files(path):
            with open(name, "rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
    except OSError as error:
        raise FileError(f"cannot read the weights '{error.filename or path}': {error.strerror}") from None
    return digest.hexdigest()


def _refuse_other(path: str) -> NoReturn:
    """Otherwise the answer would depend on which replica gives it."""
    raise FileError(
        f"'{path}' on node {os.uname().nodename} is not the file that the server started with; "
        "put that one back, or restart the server"
    )


@dataclasses.dataclass(frozen=True)
class Source:
    """What the server knows of a model without a device. It travels to each replica."""

    path: str
    weights: list[str]
    stamp: str
    digests: dict[str, str]  # of the weights, by path
    target: str
    inputs: list[Port]
    outputs: list[Port]
    dims: dict[str, tuple[int, int]]

    @classmethod
    def read(cls, path: str | os.PathLike[str], weights: Sequence[str | os.PathLike[str]] = ()) -> Source:
        path = os.path.abspath(path_text(path))
        model = Model(_core.load_without_device(path))
        if any(model.entry(name).state for name in model.entries):
            raise FileError(
                f"cannot serve '{path}': the model keeps state between calls, so each request would see "
                "what others left; take the state as an input and return its new value, or embed the model "
                "in your own server with a context for each client"
            )
        checkpoints = [os.path.abspath(path_text(each)) for each in weights]
        digests = {each: _digest(each) for each in checkpoints}
        return cls(
            path, checkpoints, _stamp(path), digests, model.target, model.inputs, model.outputs, model.dims
        )

    def load(self) -> Model:
        node = os.uname().nodename
        if not os.path.exists(self.path):
            raise FileError(f"node {node} has no '{self.path}'; every node needs the file at that path")
        model = load(self.path)
        if _stamp(self.path) != self.stamp:
            _refuse_other(self.path)
        if self.weights:
            model.set_weights(self.weights)
        for path, digest in self.digests.items():
            if _digest(path) != digest:
                _refuse_other(path)
        return model
