"""The time of each launch."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from .. import _core
from .._runtime.errors import DeviceError
from .._runtime.model import Model, begin_call, in_order, plan_of, to_device
from .contents import launches_of
from .roofline import peaks_of, rates_of
from .subject import recipe_of


def profile_of(
    model: Model,
    inputs: Mapping[str, Any],
    runs: int,
    tflops: float | None,
    gbps: float | None,
    rewind: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Each time is the median of `runs`. `tflops` and `gbps` replace the GPU's published peaks.

    A measurement resets the state, so `rewind` gives it the values to start from before each.
    """
    if model.target == "cpu":
        raise DeviceError(
            "a model for the target 'cpu' has no kernels to profile; compile it with --target for a GPU, "
            "or time it whole with `ingot bench`"
        )
    tensors = in_order("input", inputs, [port.name for port in model.inputs])
    rewind()
    call = begin_call(model, [to_device(model, tensor) for tensor in tensors])
    call.profile(0)  # the first loads the kernels
    samples = []
    for _ in range(runs):
        rewind()
        samples.append(dict(call.profile(0)))
    model.synchronize()

    gpu = next(
        (name for device, name, _, _ in _core.list_gpus() if device == model.device), model.device or ""
    )
    peaks = peaks_of(gpu, tflops, gbps)
    launches = launches_of(model, call.symbols)
    for launch in launches:
        launch["microseconds"] = statistics.median(sample[launch["index"]] for sample in samples)
        launch.update(rates_of(launch, peaks, recipe_of(model).remove_padding))
    return {
        "device": model.device,
        "gpu": gpu,
        "entry": plan_of(model).entry,
        "sizes": call.symbols,
        "runs": runs,
        "peaks": dataclasses.asdict(peaks),
        "microseconds": sum(launch["microseconds"] for launch in launches),
        "launches": launches,
    }


def chrome_trace(profile: dict[str, Any]) -> dict[str, Any]:
    """In the Trace Event Format, with the launches end to end."""
    events = [{"ph": "M", "pid": 1, "tid": 1, "name": "process_name", "args": {"name": profile["gpu"]}}]
    details = ("number", "name", "layers", "summary", "grid", "tflops", "gbps", "roofline", "bound")
    start = 0.0
    for launch in profile["launches"]:
        events.append(
            {
                "ph": "X",
                "pid": 1,
                "tid": 1,
                "name": next(iter(launch["layers"]), launch["summary"]),
                "cat": launch["kind"],
                "ts": start,
                "dur": launch["microseconds"],
                "args": {key: launch[key] for key in details if launch[key] is not None},
            }
        )
        start += launch["microseconds"]
    return {"traceEvents": events, "displayTimeUnit": "ns"}
