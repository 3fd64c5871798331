"""Finding the kernel compiler, and keeping what it made."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

import ingot
from harness import UNTIMED, Case, randn
from ingot._compile import compile_with
from ingot._runtime.build import locate_nvrtc
from small_graphs import affine, affine_graph, rows

OLD = "int nvrtcVersion(int* major, int* minor) { *major = 12, *minor = 1; return 0; }"


@pytest.mark.parametrize(
    ("source", "message"), [(None, "NVRTC, which was not found"), (OLD, "12.1 is too old")]
)
def test_an_unusable_nvrtc_is_named_with_the_remedy(source, message, tmp_path, request):
    library = tmp_path / "libnvrtc.so"
    if source:
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True)
    locate_nvrtc()  # so that compiling does not look again
    request.addfinalizer(locate_nvrtc.__wrapped__)
    ingot._core.set_nvrtc_path(str(library))
    with pytest.raises(ingot.DeviceError, match=f"{message}.*pip install 'nvidia-cuda-nvrtc"):
        Case(lambda x: x + 1, [randn(4)]).compile(UNTIMED)


def test_a_kernel_is_compiled_once(tmp_path, monkeypatch):
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path))

    def cache_after(function):
        Case(function, [randn(4)]).compile(UNTIMED)
        return {
            (path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in tmp_path.glob("kernels/*")
        }

    first = cache_after(lambda x: x + 1)
    assert first and cache_after(lambda x: x + 1) == first
    assert cache_after(lambda x: x * 3) > first


def test_helper_processes_make_the_same_files(tmp_path, monkeypatch):
    def saved(width, folder):
        graph = ingot.Graph()
        graph.output("y", graph.layer_norm(graph.input("x", "float32", [4, width]), epsilon=1e-5))
        ingot.compile(graph, target="sm_80", device="emulator").save(folder / f"{width}.ingot")
        return (folder / f"{width}.ingot").read_bytes()

    def compiled_by(threads):
        monkeypatch.setenv("INGOT_CACHE_DIR", str(folder := tmp_path / str(threads)))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda width: saved(width, folder), range(100, 108)))

    alone, before = compiled_by(1), os.times().children_user
    assert compiled_by(8) == alone
    assert os.times().children_user > before + 0.05


def test_a_cache_that_is_contended_damaged_or_unwritable_changes_no_result(tmp_path, monkeypatch):
    def compile_and_check(_=None):
        model = compile_with(affine_graph(), target="sm_80", device="emulator", shortlist=2)
        assert_array_equal(model(rows(3))[0], affine(rows(3)))

    def entries():
        return [path for shelf in ("kernels", "choices") for path in (tmp_path / shelf).iterdir()]

    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_and_check, range(2)))
    for i, path in enumerate(entries()):
        whole = path.read_bytes()
        path.write_bytes([whole[:-1] + bytes([whole[-1] ^ 1]), whole[: len(whole) // 2], b""][i % 3])
    compile_and_check()
    for path in entries():  # permissions would not stop root
        path.unlink()
        path.mkdir()
    compile_and_check()


MANY_KERNELS = """
import ingot
graph = ingot.Graph()
x = graph.input("x", "float32", [4, 2000])
for width in range(1999, 1599, -1):
    x = graph.layer_norm(graph.slice(x, 1, 0, width), epsilon=1e-5)
graph.output("y", x)
ingot.compile(graph, target="sm_90", device="emulator")
"""


def test_ctrl_c_stops_a_compile(tmp_path):
    environment = os.environ | {"INGOT_CACHE_DIR": str(tmp_path)}
    command = [
        sys.executable,
        "-c",
        f"import signal\nsignal.signal(2, signal.default_int_handler){MANY_KERNELS}",
    ]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(tmp_path.glob("kernels/*")):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].endswith("KeyboardInterrupt\n")
    assert len(list(tmp_path.glob("kernels/*"))) < 200
