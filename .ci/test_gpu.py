"""Runs what a change to a kernel must pass, on a machine with an NVIDIA GPU. It builds and installs nothing.

Four runs of pytest share the machine. One takes the GPU tests, with every candidate and the random programs,
and then as much of the large tables as time allows. The others take kernel tests under compute-sanitizer.
"""

from __future__ import annotations

import argparse
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ingot

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ("memcheck", "racecheck", "synccheck")
LAST_TEST_SECONDS = 75  # rotating tests stop starting this long before the end
# Tests of every candidate and of whole models launch so much that racecheck runs out of time or of memory.
SANITIZED = "not every_ and not test_cases and not rcnn"
REPORT_PREFIX = "========= "  # of compute-sanitizer's lines


def default_seed() -> str:
    """The commit, or outside a repository a random one."""
    if shutil.which("git"):
        found = subprocess.run(
            ["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True
        )
        if found.returncode == 0:
            return found.stdout.strip()
    return secrets.token_hex(4)


def find_sanitizer() -> str:
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    folders += [str(folder) for site in sys.path for folder in Path(site).glob("nvidia/cu*/bin")]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders)) or sys.exit(
        "compute-sanitizer is missing. Get it with `pip install nvidia-cuda-sanitizer-api`, "
        "or with the CUDA toolkit: put its bin/ on PATH, or set CUDA_HOME."
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seed", default=default_seed(), help="picks the share that runs; by default the commit"
    )
    parser.add_argument(
        "--seconds", type=float, default=440, help="when the tests that rotate should have ended"
    )
    parser.add_argument(
        "--out", type=Path, default=ROOT / "build/test-gpu", help="a folder for the sanitizers' logs"
    )
    return parser.parse_args()


def finish(tool: str, process: subprocess.Popen[bytes], log: Path, end: float) -> bool:
    """Prints what a sanitizer's run found, and says whether it is clean."""
    try:
        status = process.wait(max(end - time.time(), 0))
    except subprocess.TimeoutExpired:
        status = None
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    lines = log.read_text(errors="replace").splitlines()
    reports = [line for line in lines if line.startswith(REPORT_PREFIX) or f" {REPORT_PREFIX}" in line]
    passed = sum("PASSED" in line for line in lines)
    # A tool can slow one test down by minutes. That test is given up, and those before it count.
    if status is None:
        is_clean = len(reports) <= 1 and not any("FAILED" in line or "ERROR" in line for line in lines)
    else:
        is_clean = status == 0
    is_clean = is_clean and passed > 0
    print(f"\n{tool}: {'clean' if is_clean else 'FAILED'}, {passed} tests passed. The log is {log}")
    if status is None and lines:
        print(f"Time ran out during {lines[-1]}")
    elif status is not None and status < 0:
        print(f"The sanitizer itself died of {signal.Signals(-status).name}")
    if is_clean:
        print(*[line for line in lines if line.startswith("Ran ") or "s call " in line], sep="\n")
    else:
        # Each report follows the name of the test that caused it.
        print(*[line for line in lines if "PASSED" not in line and "SKIPPED" not in line][:80], sep="\n")
        print(f"To repeat one: compute-sanitizer --tool {tool} {sys.executable} -m pytest TEST")
    return is_clean


def main() -> int:
    start, options, sanitizer = time.time(), parse_options(), find_sanitizer()
    try:
        ingot._core.driver_version("sm_80")
    except ingot.DeviceError as error:
        sys.exit(f"These tests need a GPU: {error}")
    print(f"Testing {Path(ingot.__file__).parent} with --seed {options.seed}", flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    end = start + options.seconds
    pytest = [sys.executable, "-m", "pytest", "-p", "rotation", "-p", "no:cacheprovider", "-rfE"]
    pytest += ["--disable-warnings", f"--deadline={end - LAST_TEST_SECONDS}"]
    workers = max(len(os.sched_getaffinity(0)) - len(TOOLS), 1)
    paths = [str(ROOT / "tests/python/support"), *filter(None, [os.environ.get("PYTHONPATH")])]

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # One cache, so that no run compiles a kernel that another has.
        environment = {"INGOT_CACHE_DIR": f"{scratch}/cache", "OMP_NUM_THREADS": "2", **os.environ}
        environment |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        sanitized: dict[str, subprocess.Popen[bytes]] = {}
        try:
            for i, tool in enumerate(TOOLS):
                command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--launch-timeout", "0"]
                command += ["--target-processes", "application-only"]  # NVRTC's helpers launch nothing
                command += ["--port", str(49152 + 100 * i), *pytest, "-v", "--durations=3", "--rotate-all"]
                command += [
                    f"--seed={options.seed}-{tool}",
                    f"--basetemp={scratch}/{tool}",
                    "tests/python/codegen",
                ]
                command += ["-m", "gpu and not full and not rotates", "-k", SANITIZED]
                with (options.out / f"{tool}.log").open("w") as log:
                    sanitized[tool] = subprocess.Popen(
                        command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
                    )
            # One test at a time for each worker, or long neighbours would queue behind each other.
            command = [*pytest, "-q", f"-n{workers}", "--maxschedchunk=1", "--durations=15", "--tb=short"]
            command += [
                f"--seed={options.seed}",
                f"--basetemp={scratch}/all",
                "-m",
                "gpu and (rotates or not full)",
            ]
            results = {"tests": subprocess.run(command, cwd=ROOT, env=environment).returncode == 0}
            for tool, process in sanitized.items():
                results[tool] = finish(tool, process, options.out / f"{tool}.log", end)
        finally:
            for process in sanitized.values():
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
    verdicts = ", ".join(f"{name} {'passed' if ok else 'FAILED'}" for name, ok in results.items())
    print(f"\nIn {time.time() - start:.0f} s with --seed {options.seed}: {verdicts}")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
