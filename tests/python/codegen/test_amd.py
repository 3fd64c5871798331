"""What can be known of the AMD back end without a GPU. Its kernels' results are tested with the others'."""

import importlib.util
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
import torch.nn.functional as F

import ingot
import pipelines
from accuracy import assert_matches
from harness import Case, randn
from ingot._compile import compile_with
from small_graphs import affine_graph

pytestmark = pytest.mark.amd
ROOT = Path(__file__).parents[3]
TARGETS = ["gfx90a", "gfx942"]


def llvm(tool, *arguments):
    names = [f"llvm-{tool}-{version}" for version in range(30, 17, -1)] + [f"llvm-{tool}"]
    if not (program := next(filter(shutil.which, names), None)):
        pytest.skip(f"needs llvm-{tool}")
    return subprocess.check_output([program, *arguments], text=True)


def assert_sound_code(path, target):
    """Gives the names of the kernels that use the matrix cores."""
    with safetensors.safe_open(path, "numpy") as file:
        kernels = json.loads(file.metadata()["ingot.plans"])[0]["kernels"]
        binaries = [file.get_tensor(kernel["binary"]).tobytes() for kernel in kernels]
    multiplying = []
    for kernel, binary in zip(kernels, binaries, strict=True):
        assert binary[8] == 3  # the ELF header's name for version 5
        (code := path.with_suffix(".co")).write_bytes(binary)
        note = dict(re.findall(r"\.([\w.]+): +(\S+)", llvm("readelf", "--notes", code)))
        assert note["target"].strip("'").endswith(target) and note["wavefront_size"] == "64"
        spills = [note[key] for key in ("sgpr_spill_count", "vgpr_spill_count", "private_segment_fixed_size")]
        assert spills == ["0"] * 3 and kernel["spilled_bytes"] == 0, kernel["name"]
        assert int(note["group_segment_fixed_size"]) + kernel["shared_bytes"] <= 65536
        assert int(note["kernarg_segment_size"]) <= 4096
        if re.match(r"ingot_(grouped_)?(matmul|convolution|attention)", kernel["name"]):
            assert "v_mfma" in llvm("objdump", "-d", code), kernel["name"]
            multiplying.append(kernel["name"])
    return multiplying


def products(x, filter, w):
    y = F.linear(F.conv2d(x, filter, padding=1).permute(0, 2, 3, 1), w).tanh()
    return F.scaled_dot_product_attention(y, y, y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("target", TARGETS)
def test_products_use_the_matrix_cores_without_spills(target, dtype, tmp_path):
    case = Case(products, [randn(2, 32, 9, 70)], [randn(64, 32, 3, 3), randn(64, 64)], dtype)
    case.compile({"target": target}, choose=lambda names: 0).save(tmp_path / "m.ingot")
    kinds = {name.split("_")[1] for name in assert_sound_code(tmp_path / "m.ingot", target)}
    assert kinds == {"convolution", "matmul", "attention"}


@pytest.mark.full
def test_a_unet_runs_on_the_emulator():
    class Denoise(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.unet = pipelines.unet()

        def forward(self, *arguments):
            return self.unet(*arguments).sample

    inputs = randn(2, 4, 8, 8), torch.tensor([500.0]), randn(2, 7, pipelines.WIDTH)
    assert_matches(Denoise(), inputs, torch.float16, {"target": "gfx942", "device": "emulator"})


def workloads():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return runpy.run_path(str(ROOT / "benchmarks/workloads.py"))["WORKLOADS"]


@pytest.mark.full
@pytest.mark.parametrize("name", workloads())
def test_each_benchmark_compiles_at_full_size(name, tmp_path):
    workload = workloads()[name]
    with torch.device("meta"):
        module = workload.module().eval().half()
    module.to_empty(device="cpu")
    inputs = tuple(x.half() if x.is_floating_point() else x for x in workload.inputs())
    options = {"dynamic_shapes": workload.dynamic_shapes, "remove_padding": workload.remove_padding}
    for target in TARGETS:
        model = compile_with(module, inputs, target=target, choose=lambda names: 0, **options)
        model.save(tmp_path / "m.ingot", weights=False)
        assert assert_sound_code(tmp_path / "m.ingot", target)


def test_every_function_of_mathematics_links():
    names = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp expm1 log log1p erf erfc lgamma"

    def function(x):
        return torch.stack(
            [*(getattr(x, name)() for name in names.split()), x**x, x % 3, x.atan2(x + 1)]
        ).sum(0)

    for dtype in (torch.float32, torch.float64):
        assert Case(function, [randn(9)], dtype=dtype).compile({"target": "gfx942"}).kernels


def with_hip_headers(*arguments):
    """AMD's own headers: those of ROCm, or the copy in Triton, which comes with PyTorch."""
    triton = importlib.util.find_spec("triton")
    folders = [Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "include")]
    folders += [Path(triton.origin).parent / "backends/amd/include"] if triton else []
    if not (found := [x for x in folders if (x / "hip/hip_runtime_api.h").exists()]):
        pytest.skip("needs HIP's headers")
    flags = ["-std=c++20", "-D__HIP_PLATFORM_AMD__", f"-I{found[0]}", f"-I{ROOT / 'src'}"]
    subprocess.run(["c++", *flags, *arguments], check=True)


def test_the_declarations_are_those_of_amd():
    with_hip_headers("-fsyntax-only", ROOT / "tests/python/support/hip/declarations.cpp")


def python_with_rocm(folder, *arguments):
    environment = os.environ | {"ROCM_PATH": str(folder), "LD_LIBRARY_PATH": f"{folder}/lib"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, text=True, capture_output=True)


def with_rocm(folder, *arguments):
    return python_with_rocm(folder, "-m", "ingot", *arguments)


@pytest.fixture
def real_rocm():
    folder = Path(os.environ.get("INGOT_TEST_ROCM", "/opt/rocm"))
    if not (folder / "lib/libamdhip64.so").exists():
        pytest.skip("needs ROCm's libraries, in /opt/rocm or $INGOT_TEST_ROCM")
    return folder


def test_real_hip_without_a_gpu_says_so(real_rocm, tmp_path):
    if ingot._core.list_gpus():
        pytest.skip("there is a GPU")
    ingot.compile(affine_graph(), target="gfx942").save(path := tmp_path / "m.ingot")
    for flags in ([], ["--device", "hip:0"]):
        said = with_rocm(real_rocm, "bench", path, *flags).stderr
        assert "cannot find an AMD GPU: " in said and "check rocminfo" in said


def test_hiprtc_compiles_where_rocm_is(real_rocm, tmp_path):
    inputs = randn(2, 32, 9, 70).half(), randn(64, 32, 3, 3).half(), randn(64, 64).half()
    module = type("Products", (torch.nn.Module,), {"forward": staticmethod(products)})()
    torch.export.save(torch.export.export(module, inputs), source := tmp_path / "m.pt2")
    assert with_rocm(real_rocm, "compile", source, "--target", "gfx942").returncode == 0
    assert len(assert_sound_code(tmp_path / "m.ingot", "gfx942")) == 3
    asking = "import ingot; print(ingot._core.kernel_compiler_version('gfx942'))"
    assert python_with_rocm(real_rocm, "-c", asking).stdout.startswith("hipRTC")


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("rocm") / "lib").mkdir()
    source = ROOT / "tests/python/support/hip/stand_in.cpp"
    with_hip_headers("-shared", "-fPIC", source, "-o", folder / "libamdhip64.so.6")
    return folder.parent


def save_chain(path, target, most_rows=8):
    graph = ingot.Graph()
    x = graph.input("x", "float16", [graph.dim("rows", 1, most_rows), 64])
    for i in range(4):
        x = graph.linear(x, graph.weight(f"w{i}", np.eye(64, dtype=np.float16)))
    graph.output("y", x)
    compile_with(graph, target=target, choose=lambda names: 0).save(path)
    return path


def test_a_run_is_one_graph_on_the_gpu_that_fits(stand_in, tmp_path):
    said = with_rocm(stand_in, "bench", save_chain(tmp_path / "m.ingot", "gfx942"), "--runs", 2).stdout
    assert "m.ingot on hip:1" in said and "0 handles are left" in said
    assert said.count("launched 256 threads on 1") == 8, "until the shape has come twice"
    assert said.count("captured 256 threads on 1") == 4 and "graph on 1" in said and "on 0" not in said


@pytest.mark.parametrize(
    ("target", "flags", "message"),
    [
        ("gfx90a", [], "for gfx90a and needs an AMD Instinct MI200, but hip:0 is AMD Radeon (gfx1100)"),
        (
            "gfx90a",
            ["--device", "hip:1"],
            "MI300X (gfx942); run it on such a GPU, or compile it for the target 'gfx942'",
        ),
        ("gfx942", ["--device", "hip:2"], "there is no hip:2; the last GPU here is hip:1"),
        ("gfx942", ["--device", "cuda:0"], "needs an AMD Instinct MI300, but cuda:0 names a GPU of NVIDIA's"),
        ("sm_80", ["--device", "hip:1"], "NVIDIA's Ampere (A100) or later, but hip:1 names a GPU of AMD's"),
    ],
)
def test_a_file_for_another_gpu_is_refused_by_name(stand_in, tmp_path, target, flags, message):
    assert message in with_rocm(stand_in, "bench", save_chain(tmp_path / "m.ingot", target), *flags).stderr


def test_a_file_finds_only_the_other_vendor(stand_in, tmp_path):
    if ingot._core.list_gpus():
        pytest.skip("there is a GPU")
    said = with_rocm(stand_in, "bench", save_chain(tmp_path / "m.ingot", "sm_80")).stderr
    assert "for sm_80 and needs the tensor cores of NVIDIA's Ampere (A100) or later, but hip:0 is AMD" in said


def test_doctor_lists_amd_gpus(stand_in):
    said = with_rocm(stand_in, "doctor").stdout
    assert "HIP 6.3" in said and "AMD Instinct MI300X, gfx942" in said
    assert "gfx1100, 1.0 GiB; Ingot has no target for it" in said


def test_too_little_memory_is_named(stand_in, tmp_path):
    said = with_rocm(stand_in, "bench", save_chain(tmp_path / "m.ingot", "gfx942", 2**22)).stderr
    assert "on hip:1, which has 512 of 1024 MiB free" in said
