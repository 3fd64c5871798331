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
from ..._runtime.model import Model, load, load_beside, metadata_of
from ..modules.place import Place

log = logging.getLogger("ingot")

FOLLOWED = "diffusers.followed"  # in the metadata of a model that is not its part's last
Compile = Callable[[str, str | None], list[Model]]  # for a target and a device


class Library:
    def __init__(self, target: str | None, precision: str | None, device: Any, current: torch.device) -> None:
        """`current` is where the pipeline is."""
        self._place = Place.choose(target, precision, device, current)
        self._models: weakref.WeakSet[Model] = weakref.WeakSet()
        self._private = tempfile.TemporaryDirectory(prefix="ingot-")
        weakref.finalize(self, self._private.cleanup)
        self.home = self._place.home

    def _load(self, folder: Path, key: str) -> list[Model]:
        models: list[Model] = []
        while not models or FOLLOWED in metadata_of(models[-1]):
            path, neighbour = folder / f"{key}-{len(models)}.ingot", next(iter(self._models), None)
            models.append(load_beside(path, neighbour) if neighbour else load(path, self._place.device))
            self._models.add(models[-1])
        return models

    def models(self, name: str, identity: Any, compile_for: Compile, is_private: bool = False) -> list[Model]:
        """Without weights. Unless `is_private`, the repr of `identity` says all that they depend on.

        They are always loaded from files, so that they can be dropped and loaded again.
        """
        build = Path(_core.__file__).stat().st_mtime  # builds from a checkout share a version
        versions = [_core.version(), build, *(each.__version__ for each in (torch, diffusers, transformers))]
        described = [identity, versions, self._place.target, self._place.gpu, custom._rules]
        key = hashlib.sha256(repr(described).encode()).hexdigest()
        # A rule can change any operator, and no key can stand for its code.
        shared = [] if is_private or custom._rules else [Path(_core.cache_directory(), "parts")]
        folders = [*shared, Path(self._private.name)]
        for folder in folders:
            with contextlib.suppress(FileError):  # it is missing or damaged
                return self._load(folder, key)
        log.info("compiling %s", name)
        models = compile_for(self._place.target, self._place.device or None)
        try:
            folder = _saved(models, folders[0], key)
        except (OSError, FileError) as error:
            log.warning("Ingot cannot cache %s: %s", name, error)
            folder = _saved(models, folders[-1], key)
        del models  # their device memory goes before the next is allocated
        return self._load(folder, key)


def _saved(models: list[Model], folder: Path, key: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for i, model in enumerate(models):
        model.save(folder / f"{key}-{i}.ingot", weights=False)
    return folder
