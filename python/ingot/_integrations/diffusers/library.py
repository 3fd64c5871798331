"""Where a pipeline's models come from: the cache, or else the compiler. They share a device and an arena."""

import contextlib
import hashlib
import logging
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from ... import _core, custom
from ..._runtime.errors import FileError
from ..._runtime.model import Model, load, load_beside
from ..modules.place import Place

log = logging.getLogger("ingot")


class Library:
    def __init__(self, target: str | None, precision: str | None, device: Any, current: torch.device) -> None:
        """`current` is where the pipeline is."""
        self._place = Place.choose(target, precision, device, current)
        self._models: weakref.WeakSet[Model] = weakref.WeakSet()
        self.precision = precision
        self.home = self._place.home

    def _load(self, path: Path) -> Model:
        neighbour = next(iter(self._models), None)
        model = load_beside(path, neighbour) if neighbour else load(path, self._place.device)
        self._models.add(model)
        return model

    def model(self, name: str, identity: Any, compile_for: Callable[..., Model]) -> Model:
        """Without weights. The repr of `identity` says all that `compile_for(target, device)` depends on."""
        if custom._rules:  # a rule can change any operator, and no key can stand for its code
            with tempfile.TemporaryDirectory() as folder:
                return self._compile(name, Path(folder, "part.ingot"), compile_for)
        build = Path(_core.__file__).stat().st_mtime  # builds from a checkout share a version
        versions = [_core.version(), build, *(each.__version__ for each in (torch, diffusers, transformers))]
        key = hashlib.sha256(
            repr([identity, versions, self._place.target, self._place.gpu]).encode()
        ).hexdigest()
        path = Path(_core.cache_directory(), "parts", f"{key}.ingot")
        with contextlib.suppress(FileError):  # it is missing or damaged
            return self._load(path)
        return self._compile(name, path, compile_for)

    def _compile(self, name: str, path: Path, compile_for: Callable[..., Model]) -> Model:
        log.info("compiling %s", name)
        model = compile_for(self._place.target, self._place.device or None)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            model.save(path, weights=False)
        except (OSError, FileError) as error:
            log.warning("Ingot cannot cache %s, which therefore has an arena of its own: %s", name, error)
            return model
        del model  # its device memory goes before the next is allocated
        return self._load(path)
