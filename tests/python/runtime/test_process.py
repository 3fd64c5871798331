"""What Ingot does to its process: signals, exits and drivers. Each test has an interpreter of its own."""

import os
import subprocess
import sys

import pytest

PRELUDE = """
import atexit, os, signal, sys, threading, time
import numpy as np

def chain(size, length, **options):
    import ingot
    graph = ingot.Graph()
    x = y = graph.input("x", "float32", [size, size])
    for _ in range(length):
        y = graph.linear(y, x)
    graph.output("y", y)
    return ingot.compile(graph, **options), np.eye(size, dtype=np.float32)

def endless_compile():
    import ingot
    graph = ingot.Graph()
    for width in range(64, 6400, 8):
        x = graph.input(f"x{width}", "float16", [256, width])
        graph.output(f"y{width}", graph.softmax(graph.linear(x, x), 1))
    ingot.compile(graph, target="sm_90", device="emulator")

def endless_run():
    model, x = chain(2048, 3000, target="cpu")
    model(x)

def endless_emulation():
    model, x = chain(128, 3000, target="sm_80", device="emulator", precision="fp32")
    while True:
        model(x)

def short_runs():
    model, x = chain(32, 2, target="cpu")
    while True:
        model(x)
"""


def run(script, **environment):
    """The endless work takes many minutes, so the limit tells whether it stopped, not how fast."""
    command = [sys.executable, "-c", PRELUDE + script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | environment)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("work", ["short_runs", "endless_run", "endless_compile"])
def test_the_interpreter_exits_under_a_daemon_thread(work, tmp_path):
    script = f"""
import ingot
for _ in range(2):
    threading.Thread(target={work}, daemon=True).start()
time.sleep(1)
"""
    run(script, INGOT_CACHE_DIR=str(tmp_path))


def test_an_exit_handler_may_wait_for_a_thread_that_calls_a_model():
    script = """
atexit.register(lambda: (go.set(), thread.join()))
go, (model, x) = threading.Event(), chain(4, 1, target="cpu")
thread = threading.Thread(target=lambda: (go.wait(), print(model(x).sum())), daemon=True)
thread.start()
"""
    assert run(script) == "4.0\n"


@pytest.mark.parametrize("work", ["endless_run", "endless_compile", "endless_emulation"])
def test_ctrl_c_stops_long_work(work, tmp_path):
    script = f"""
model, x = chain(4, 1, target="cpu")
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    {work}()
except KeyboardInterrupt:
    print(model(x).sum())
"""
    assert run(script, INGOT_CACHE_DIR=str(tmp_path)) == "4.0\n"


def test_a_signal_whose_handler_returns_does_not_disturb_a_run():
    script = """
model, x = chain(512, 40, target="cpu")
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
print(model(x).sum())
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    assert run(script) == "512.0\n"


@pytest.fixture
def loud_driver(tmp_path):
    """The environment for a driver that prints "opened" when the first call reaches it."""
    source = """#include <unistd.h>
    extern "C" int cuDriverGetVersion(int* version) { return *version = 0 * write(1, "opened\\n", 7); }"""
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path)}


def test_work_on_the_cpu_leaves_the_driver_alone(loud_driver, tmp_path):
    """A process that has started the driver cannot hand the GPU to a forked child."""
    script = f"""
import ingot, torch
torch.cuda.is_available()  # torch.compile asks this, which opens the driver the first time
print("start", flush=True)
model, x = chain(4, 1, target="cpu")
model.save({str(tmp_path / "m.ingot")!r})
ingot.load({str(tmp_path / "m.ingot")!r}).new_context()(x)
ingot.compile(torch.nn.ReLU(), (torch.ones(2),), target="cpu")(torch.ones(2))
torch.compile(torch.sin, backend="ingot")(torch.ones(2))
print("so far", flush=True)
ingot._core.list_gpus()
"""
    assert run(script, **loud_driver).partition("start\n")[2] == "so far\nopened\n"


@pytest.mark.parametrize("nvml_check", ["0", "1"])
def test_tracing_for_the_cpu_leaves_the_driver_alone(nvml_check, loud_driver):
    if not pytest.importorskip("torch").version.cuda:
        pytest.skip("this PyTorch never opens NVIDIA's driver")
    script = """
import warnings, ingot, torch
from torch.utils import _triton
warnings.simplefilter("ignore")
torch.cuda._device_count_nvml = lambda: 1

class Net(torch.nn.Sequential):
    def forward(self, x):
        assert torch.cuda.is_available() and not torch.cuda.is_current_stream_capturing()
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (super().forward(x),))

class AsksInAThread(torch.nn.Module):
    def forward(self, x):
        thread = threading.Thread(target=lambda: answers.add(torch.cuda._nvml_based_avail()))
        thread.start(), thread.join()
        return x + 1

before, answers, x = torch._C._cuda_getDeviceCount, set(), torch.ones(2, 4)
for module in Net(torch.nn.Linear(4, 4), torch.nn.GLU(), torch.nn.LayerNorm(2)), AsksInAThread():
    ingot.compile(module, (x,), target="cpu")(x)
assert answers == {torch.cuda._nvml_based_avail()} and torch._C._cuda_getDeviceCount is before
assert not _triton.has_triton.cache_info().currsize
print("so far", flush=True)
before()
"""
    output = run(script, PYTORCH_NVML_BASED_CUDA_CHECK=nvml_check, **loud_driver)
    assert output.startswith("so far\nopened\n")


@pytest.mark.gpu("sm_80")
def test_a_child_may_use_the_gpu_after_a_compile_for_the_cpu():
    script = """
import ctypes, warnings, ingot, torch
warnings.simplefilter("ignore")  # of a fork beside threads
ingot.compile(torch.nn.Linear(4, 4), (torch.randn(2, 4),), target="cpu")(torch.randn(2, 4))
NOT_INITIALIZED = 3
assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == NOT_INITIALIZED
if os.fork() == 0:
    print(torch.ones(1, device="cuda").item(), flush=True)
    os._exit(0)
os.wait()
"""
    assert run(script) == "1.0\n"
