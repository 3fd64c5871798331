"""Chooses one target and one device for all the models that stand in for a module."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from ... import _core
from ..._runtime.tensors import device_name


@dataclasses.dataclass(frozen=True)
class Place:
    target: str
    device: str  # empty if there is nothing to choose from
    gpu: str | None  # its product name

    @staticmethod
    def choose(target: str | None, precision: str | None, device: Any, current: torch.device) -> Place:
        """`current` is where the module is."""
        device = "" if device is None else device_name(device)
        target = _core.resolve_target(target or "", precision or "", device)
        # Listing GPUs opens their driver, which a later fork could not use.
        listed = [] if target == "cpu" or device == "emulator" else _core.list_gpus()
        gpus = {at: name for at, name, kind, _ in listed if target in _core.targets_for(kind)}
        device = device or (device_name(current) if device_name(current) in gpus else next(iter(gpus), ""))
        return Place(target, device, gpus.get(device) or gpus.get(f"{device}:0"))

    @property
    def home(self) -> torch.device:
        """Where the models want their inputs."""
        return (
            torch.device("cuda", int(self.device.partition(":")[2] or 0)) if self.gpu else torch.device("cpu")
        )
