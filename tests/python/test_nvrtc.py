"""Finding the kernel compiler, and keeping what it made."""

import subprocess

import pytest

import ingot
from harness import UNTIMED, Case, randn
from ingot._compile import locate_nvrtc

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
