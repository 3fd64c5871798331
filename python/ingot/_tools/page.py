"""The page of `ingot inspect --html`. It holds its data as JSON, and page.js shows that only as text."""

import base64
import hashlib
import json
import math
import string
from collections.abc import Sequence
from importlib import resources
from typing import Any

from .._runtime.errors import InputError
from .._runtime.model import Model, plan_of
from .contents import contents_of
from .folding import fold, fold_echoes

_RATES = ("tflops", "gbps", "roofline")


def _link(launches: Sequence[dict[str, Any]]) -> None:
    """Gives each launch the positions of those whose results it reads."""
    writers: dict[int, list[int]] = {}
    for i, launch in enumerate(launches):
        launch["sources"] = sorted(
            {writer for buffer in launch["reads"] for writer in writers.get(buffer, ())}
        )
        for buffer in launch["writes"]:
            writers.setdefault(buffer, []).append(i)


def _lifetimes(model: Model, launches: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of the arena's buffers, in launch numbers. Inputs come at 0, and outputs stay past the last."""
    plan = plan_of(model)
    inputs, outputs = plan.port_buffers
    uses: dict[int, list[int]] = {buffer: [0] for buffer in inputs}
    for launch in launches:
        for buffer in launch["reads"] + launch["writes"]:
            uses.setdefault(buffer, []).append(launch["number"])
    for buffer in outputs:
        uses.setdefault(buffer, []).append(len(launches) + 1)
    ports = {buffer: f"input {name}" for buffer, (name, _, _) in zip(inputs, plan.inputs, strict=True)}
    ports |= {buffer: f"output {name}" for buffer, (name, _, _) in zip(outputs, plan.outputs, strict=True)}
    return [
        {
            "offset": offset,
            "bytes": size,
            "first": uses[buffer][0],
            "last": uses[buffer][-1],
            "port": ports.get(buffer),
        }
        for buffer, (offset, size) in plan.arena_buffers.items()
        if buffer in uses
    ]


def _likeness(launch: dict[str, Any]) -> tuple[str, str]:
    """Kind and shapes, without the epilogue: a model's first block often fuses less than the rest."""
    return launch["kind"], launch["summary"].split(",", 1)[-1]


def _number(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} is not finite")
    return float(value)


def _with_profile(model: Model, profile: Any) -> dict[str, Any]:
    """The model's contents at the profile's sizes, with its times."""
    try:
        sizes = {name: int(profile["sizes"][name]) for name in model.dims}
        if any(not low <= sizes[name] <= high for name, (low, high) in model.dims.items()):
            raise ValueError(f"its sizes {sizes} are outside {model.dims}")
        contents = contents_of(model, sizes)
        if len(contents["launches"]) != len(profile["launches"]):
            raise ValueError(f"it has {len(profile['launches'])} launches, not {len(contents['launches'])}")
        for launch, timed in zip(contents["launches"], profile["launches"], strict=True):
            if any(launch[key] != timed[key] for key in ("name", "layers", "summary")):
                raise ValueError(f"launch {launch['number']} differs")
            launch.update({key: timed[key] and _number(timed[key]) for key in _RATES})
            launch.update(microseconds=_number(timed["microseconds"]), bound=timed["bound"])
        contents["profile"] = {"gpu": str(profile["gpu"]), "sizes": sizes}
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"the profile does not fit this model: {reason}; run `ingot profile --json` on this file"
        ) from error
    return contents


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def render(model: Model, title: str, profile: Any = None) -> str:
    data = contents_of(model) if profile is None else _with_profile(model, profile)
    launches = data["launches"]
    _link(launches)
    # An image model repeats its blocks at other sizes, with other launches in between.
    shapeless = [launch["summary"].split(",")[0] for launch in launches]
    folded, echoes = fold_echoes(fold([_likeness(launch) for launch in launches]), shapeless)
    data.update(
        title=title,
        weights=len(data["weights"]),
        graph=model.graph_text,
        folded=folded,
        echoes=echoes,
        arena=_lifetimes(model, launches),
        sources={
            kernel: plan_of(model).kernel_source(kernel) for kernel in {each["kernel"] for each in launches}
        },
    )
    script = _asset("page.js")
    return string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Only "<" could end the element or begin a comment in it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
