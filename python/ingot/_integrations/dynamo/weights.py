"""How a region gets its parameters: by their addresses, or as weights that are prepared ahead."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..._core import Parameters, identities
from ..._runtime.errors import InputError
from ..._runtime.model import Model
from ..._runtime.tensors import check_readable
from ..._torch.stamps import Stamps, snapshot

_MOST_INSTANCES = 64  # each has an arena
_MOST_UPDATES = 3  # on calls in a row; a weight that changes so often is not worth preparing


class InPlace:
    """Parameters that kernels read where they lie. They are a model's last inputs, after so many `others`."""

    def __init__(self, examples: Mapping[int, torch.Tensor], others: int) -> None:
        """`examples` has them as they were traced, by their positions among the region's arguments."""
        self.examples = examples
        self._parameters = Parameters(list(examples), others)

    def locate(self, args: tuple[Any, ...]) -> Parameters:
        # Dynamo may skip its own guards for a parameter that is the same object, whatever its `.data` is now.
        if not self._parameters.locate(args, False):
            self._check(args)
            if not self._parameters.locate(args, True):
                raise InputError("a parameter's .data is now a negated view; assign its resolve_neg()")
        return self._parameters

    def _check(self, args: tuple[Any, ...]) -> None:
        for i, traced in self.examples.items():
            now = args[i]
            if (now.dtype, now.shape) != (traced.dtype, traced.shape):
                raise InputError(
                    f"a parameter was traced as {traced.dtype} {list(traced.shape)}, and its .data is "
                    f"{now.dtype} {list(now.shape)}, which Dynamo missed; call torch.compiler.reset()"
                )
            check_readable(now, "a parameter")


@dataclasses.dataclass
class _Instance:
    """The model for one set of weights. Dynamo gives all modules of a class the same graph."""

    model: Model
    stamps: Stamps
    updates: int = 0
    owners: list[weakref.ref[torch.Tensor]] = dataclasses.field(default_factory=list)

    def lost(self) -> int:
        """How many of its weights have been freed."""
        return sum(owner() is None for owner in self.owners)


class PreparedWeights:
    """Under `prepare_weights=True`, each module has a model of its own."""

    def __init__(self, names: Mapping[int, str]) -> None:
        """`names` has the weights by their positions among the region's arguments."""
        self.names = dict(names)
        self._instances: dict[bytes, _Instance] = {}
        self._drops = 0  # of instances, since a call last found its own

    def clear(self) -> None:
        self._instances.clear()

    def model(self, args: Sequence[Any], compile: Callable[[], Model]) -> Model | None:
        """None if `names` has lost weights that had better be inputs from now on."""
        weights = tuple([args[i] for i in self.names])
        key = identities(weights)
        instance = self._instances.get(key)
        if instance and instance.stamps.are_current(weights):
            instance.updates = self._drops = 0
            return instance.model
        stamps = Stamps(weights)
        instance = instance or self._take_orphan()
        if unfit := self._unfit(instance, stamps):
            self.names = {i: name for i, name in self.names.items() if i not in unfit}
            self.clear()
            return None
        if instance:
            changed = self._changed(instance, stamps)
            instance.model.set_weights({self.names[i]: snapshot(args[i]) for i in changed})
            self._keep(
                key, _Instance(instance.model, stamps, instance.updates + 1 if changed else 0), weights
            )
        else:
            self._keep(key, _Instance(compile(), stamps), weights)
        return self._instances[key].model

    def _keep(self, key: bytes, instance: _Instance, weights: Sequence[torch.Tensor]) -> None:
        """Until most of the weights are freed, which means that their module is gone."""
        this = weakref.ref(self)

        def on_free(_: object) -> None:
            prepared = this()
            kept = prepared._instances.get(key) if prepared else None
            if prepared and kept and 2 * kept.lost() > len(kept.owners):
                prepared._instances.pop(key, None)
                prepared._drops += 1

        instance.owners = [weakref.ref(weight, on_free) for weight in weights]
        self._instances[key] = instance

    def _take_orphan(self) -> _Instance | None:
        """One in which a parameter was replaced."""
        orphan = next((key for key, instance in list(self._instances.items()) if instance.lost()), None)
        return None if orphan is None else self._instances.pop(orphan, None)

    def _changed(self, instance: _Instance, stamps: Stamps) -> list[int]:
        pairs = zip(self.names, instance.stamps.each, stamps.each, strict=True)
        return [i for i, old, new in pairs if old != new]

    def _unfit(self, instance: _Instance | None, stamps: Stamps) -> list[int]:
        if None in stamps.each:
            return [i for i, each in zip(self.names, stamps.each, strict=True) if each is None]
        if instance is None:
            is_futile = len(self._instances) == _MOST_INSTANCES or self._drops > _MOST_UPDATES
            return list(self.names) if is_futile else []
        return self._changed(instance, stamps) if instance.updates == _MOST_UPDATES else []
