import ctypes
import functools
import gc
import os
import re
import shlex
import sys

import pytest

import ingot
from backends import BACKENDS
from ingot._cli import main

# Before PyTorch loads. Its threads would spin on the cores that other workers need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@functools.cache
def why_no_gpu(target="sm_90"):
    try:
        ingot._core.driver_version(target)
    except ingot.DeviceError as error:
        return str(error).split(";")[0]
    _, name, architecture, _ = ingot._core.list_gpus()[0]
    return None if target in ingot._core.targets_for(architecture) else f"{name} cannot run {target}"


@functools.cache
def why_no_amd_compiler():
    try:
        ingot._core.kernel_compiler_version("gfx942")
    except ingot.DeviceError as error:
        return str(error).split(";")[0]
    return None


def is_long(item):
    """Most tests gain little from a third and a fourth emulated GPU."""
    if item.get_closest_marker("full"):
        return True
    usual = item.get_closest_marker("emulates")
    emulated = re.search(r"emulator-(gfx\w+)", item.name)
    return emulated and not (usual and emulated[1] in usual.args)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long tests marked 'full'")
    parser.addoption("--programs", type=int, help="how many random programs each backend runs")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu(target): needs a GPU that runs the target, by default sm_90")
    config.addinivalue_line("markers", "amd: compiles for an AMD target")
    config.addinivalue_line("markers", "emulates(*targets): AMD targets that it emulates even without --full")
    config.addinivalue_line("markers", "full: long; runs with --full, or when -m names it")
    config.addinivalue_line("markers", "rotates(most): a large table, of which `make test-gpu` runs a share")


def pytest_collection_modifyitems(config, items):
    full = config.getoption("--full") or "full" in config.getoption("-m")
    for item in items:
        if (gpu := item.get_closest_marker("gpu")) and (no_gpu := why_no_gpu(*gpu.args)):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {no_gpu}"))
        elif item.get_closest_marker("amd") and why_no_amd_compiler():
            item.add_marker(pytest.mark.skip(reason=why_no_amd_compiler()))
        elif not full and is_long(item):
            item.add_marker(pytest.mark.skip(reason="long: run with --full"))


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all that the libraries have made."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """A cache of the tests' own, and NaN in all device memory that a kernel has not written."""
    with pytest.MonkeyPatch.context() as patch:
        if "INGOT_CACHE_DIR" not in os.environ:
            base = tmp_path_factory.getbasetemp()
            shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
            patch.setenv("INGOT_CACHE_DIR", str(shared / "cache"))
        patch.setattr("ingot._runtime.model.poison", True)
        yield


@pytest.fixture(scope="session", autouse=True)
def _gpu_context():
    """The driver destroys a context with its last user, and takes most of a second to make another."""
    if not why_no_gpu("sm_80"):
        assert ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The `target` and `device` for ingot.compile."""
    return dict(request.param)


@pytest.fixture(autouse=True)
def _seed():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _custom_rules(monkeypatch):
    """A rule holds for the whole process, and turns off the cache of diffusers' models."""
    monkeypatch.setattr(ingot.custom, "_rules", {})


@pytest.fixture
def said(caplog):
    """Returns what Ingot has logged since the last time."""
    caplog.set_level("INFO", "ingot")

    def take():
        messages = [record.getMessage() for record in caplog.records if record.name == "ingot"]
        caplog.clear()
        return messages

    return take


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder. Gives its output, or its complaint if it should fail."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        assert main(shlex.split(command)) == status
        return capsys.readouterr()[1 if status == 1 else 0]

    return run
