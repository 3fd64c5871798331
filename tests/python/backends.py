"""Where tests run. Each parameter holds the `target` and `device` for ingot.compile."""

import pytest


def on(device, target):
    if device == "emulator":
        return pytest.param({"target": target, "device": device}, id=f"emulator-{target}")
    return pytest.param(
        {"target": target, "device": "cuda:0"}, id=f"gpu-{target}", marks=pytest.mark.gpu(target)
    )


HOPPER = [on("emulator", "sm_90"), on("gpu", "sm_90")]
AMPERE = [on("emulator", "sm_80"), on("gpu", "sm_80")]
BACKENDS = [pytest.param({"target": "cpu", "device": "cpu"}, id="cpu"), *HOPPER, *AMPERE]
