"""Programs in C and C++, built against the libraries that the Python package installs."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ingot
from small_graphs import affine, affine_weights

ROOT = Path(__file__).parents[3]
PREFIX = Path(ingot._core.__file__).parent


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_c_program_needs_only_the_runtime(backend, tmp_path):
    graph = ingot.Graph()
    x = graph.input("x", "float32", [graph.dim("batch", 2, 6), 8])
    graph.output("y", graph.linear(x, *(graph.weight(*item) for item in affine_weights().items())))
    ingot.compile(graph, **backend).save(tmp_path / "m.ingot")
    companions = {"cpu": ["cpu", "ir"], "emulator": ["emulator"]}.get(backend["device"], [])
    for name in ("runtime", *companions):
        shutil.copy(PREFIX / "lib" / f"libingot_{name}.so", tmp_path)

    program = tmp_path / "run_model"
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{ROOT / 'include'}", f"-L{tmp_path}"]
    output_of(
        "cc", ROOT / "examples/run_model.c", *flags, "-lingot_runtime", "-Wl,-rpath,$ORIGIN", "-o", program
    )
    expected = " ".join(f"{value:g}" for value in affine(np.ones((2, 8))).flat)
    assert output_of(program, tmp_path / "m.ingot", backend["device"]) == f"y [2, 4] {expected}\n"

    linked = set(re.findall(r"^\s*lib([^.]+)\.so", output_of("ldd", program), re.MULTILINE))
    assert linked - {"c", "m", "dl", "pthread", "gcc_s", "stdc++"} == {"ingot_runtime"}


PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(user C CXX)
find_package(ingot 0.1 REQUIRED)
add_executable(run_model ${EXAMPLES}/run_model.c)
target_link_libraries(run_model ingot::runtime)
add_executable(run_in_threads ${EXAMPLES}/run_in_threads.cpp)
target_link_libraries(run_in_threads ingot::runtime)
add_executable(build_model build_model.cpp)
target_link_libraries(build_model ingot::compiler)
"""

BUILD_MODEL = """
#include <ingot/compile.h>
int main(int, char** argv) {
  ingot::Graph graph;
  graph.output("y", graph.mul(graph.input("x", ingot::DType::F32, {2}), 3.0));
  ingot::compile(graph, {.target = "cpu"}).save(argv[1]);
}
"""


needs_package = pytest.mark.skipif(not (PREFIX / "include").exists(), reason="it was not installed by pip")


@needs_package
def test_cmake_finds_the_package(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "build_model.cpp").write_text(BUILD_MODEL)
    options = [f"-DCMAKE_PREFIX_PATH={PREFIX}", f"-DEXAMPLES={ROOT / 'examples'}"]
    output_of("cmake", "-S", tmp_path, "-B", tmp_path / "build", *options)
    output_of("cmake", "--build", tmp_path / "build")
    output_of(tmp_path / "build/build_model", tmp_path / "m.ingot")
    assert output_of(tmp_path / "build/run_model", tmp_path / "m.ingot") == "y [2] 3 3\n"
    assert output_of(tmp_path / "build/run_in_threads", tmp_path / "m.ingot").endswith("4 contexts agree\n")


@needs_package
def test_pkg_config_finds_the_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PKG_CONFIG_PATH", str(PREFIX / "lib/pkgconfig"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(PREFIX / "lib"), prepend=":")
    flags = shlex.split(output_of("pkg-config", "--cflags", "--libs", "ingot"))
    output_of("cc", ROOT / "examples/run_model.c", *flags, "-o", tmp_path / "run_model")
    assert "tags [1, 5, 24]" in output_of(tmp_path / "run_model", ROOT / "tests/fixtures/format1/cpu.ingot")
