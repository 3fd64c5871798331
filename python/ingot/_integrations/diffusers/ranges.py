"""The sizes that a pipeline is compiled for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..._runtime.errors import CompileError, InputError


@dataclasses.dataclass(frozen=True)
class Axis:
    """A dynamic axis of an argument, as `dimension * scale`, halved `level` times and rounded up."""

    dimension: str
    scale: int = 1
    level: int = 0


@dataclasses.dataclass(frozen=True)
class Ranges:
    given: Mapping[str, tuple[int, int]]  # in the user's units
    latent: int  # pixels along a side of one latent

    @staticmethod
    def parse(pipe: Any, given: Mapping[str, Any]) -> Ranges:
        latent, own = getattr(pipe, "vae_scale_factor", 8), pipe.unet.config.sample_size or 64
        sides = dict(zip(("height", "width"), (own, own) if isinstance(own, int) else own, strict=True))
        ranges = {}
        for name, value in given.items():
            unit = latent if name in sides else 1
            bounds = sides.get(name, 0) * latent if value is None else value
            match (bounds, bounds) if isinstance(bounds, int) else bounds:
                case (int(low), int(high)) if 0 < low <= high and low % unit == high % unit == 0:
                    ranges[name] = low, high
                case _:
                    raise CompileError(
                        f"{name} is {value!r}; give (min, max) or one number, with 0 < min <= max"
                        + (f", in multiples of {unit} pixels" if unit > 1 else "")
                    )
        return Ranges(ranges, latent)

    def dimensions(self) -> dict[str, tuple[int, int]]:
        """With the sides in latents."""
        return {
            name: (low // self._unit(name), high // self._unit(name))
            for name, (low, high) in self.given.items()
        }

    def _unit(self, name: str) -> int:
        return self.latent if name in ("height", "width") else 1

    def refuse(self, name: str, size: int) -> InputError:
        """`size` is in the units of `dimensions`."""
        (low, high), size = self.given[name], size * self._unit(name)
        return InputError(
            f"{name} is {size}, but the pipeline was compiled for {low} to {high}; call "
            f"ingot.diffusers.accelerate again with {name}=({min(low, size)}, {max(high, size)})"
        )
