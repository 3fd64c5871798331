"""Where tests run. Each parameter holds the `target` and `device` for ingot.compile."""

import pytest


def on(device, target):
    marks = [pytest.mark.amd] if target.startswith("gfx") else []
    if device == "emulator":
        return pytest.param({"target": target, "device": device}, id=f"emulator-{target}", marks=marks)
    return pytest.param(
        {"target": target, "device": "hip:0" if marks else "cuda:0"},
        id=f"gpu-{target}",
        marks=[*marks, pytest.mark.gpu(target)],
    )


def home_of(device):
    """PyTorch's name for where the device wants its tensors."""
    return device.replace("hip", "cuda") if ":" in device else "cpu"


HOPPER = [on("emulator", "sm_90"), on("gpu", "sm_90")]
# For tests that take the emulator long: it runs them only with --full.
LONG_ON_HOPPER = [pytest.param(*HOPPER[0].values, id=HOPPER[0].id, marks=pytest.mark.full), HOPPER[1]]
AMPERE = [on("emulator", "sm_80"), on("gpu", "sm_80")]
CDNA = [on(device, target) for target in ("gfx942", "gfx90a") for device in ("emulator", "gpu")]
GPUS = [on("gpu", target) for target in ("sm_90", "sm_80", "gfx942", "gfx90a")]
BACKENDS = [pytest.param({"target": "cpu", "device": "cpu"}, id="cpu"), *HOPPER, *AMPERE, *CDNA]
