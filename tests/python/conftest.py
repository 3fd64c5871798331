import os
import sys

import pytest

import ingot
import ingot._compile

BACKENDS = {
    "cpu": {"target": "cpu", "device": "cpu"},
    "emulator": {"target": "sm_90", "device": "emulator"},
}


def why_no_gpu():
    try:
        gpus = ingot._core.list_gpus()
    except ingot.DeviceError as error:
        return str(error).split(";")[0]
    return None if any(target == "sm_90" for _, _, target, _ in gpus) else f"{gpus[0][1]} is not sm_90"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long tests marked 'full'")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an sm_90 GPU")
    config.addinivalue_line("markers", "full: long; runs with --full, or when -m names it")


def pytest_collection_modifyitems(config, items):
    no_gpu = why_no_gpu()
    full = config.getoption("--full") or "full" in config.getoption("-m")
    for item in items:
        if no_gpu and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {no_gpu}"))
        elif not full and item.get_closest_marker("full"):
            item.add_marker(pytest.mark.skip(reason="long: run with --full"))


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """A cache of the tests' own, and NaN in all device memory that a kernel has not written."""
    with pytest.MonkeyPatch.context() as patch:
        if "INGOT_CACHE_DIR" not in os.environ:
            base = tmp_path_factory.getbasetemp()
            shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
            patch.setenv("INGOT_CACHE_DIR", str(shared / "cache"))
        patch.setattr(ingot._compile, "poison", True)
        yield


@pytest.fixture(params=["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    """The `target` and `device` for ingot.compile."""
    if request.param != "gpu":
        return dict(BACKENDS[request.param])
    device = next(device for device, _, target, _ in ingot._core.list_gpus() if target == "sm_90")
    return {"target": "sm_90", "device": device}


@pytest.fixture(autouse=True)
def _seed():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
