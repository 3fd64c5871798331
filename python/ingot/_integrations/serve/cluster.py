"""Starts Ray on this machine or joins a cluster, and leaves nothing behind."""

import contextlib
import importlib.util
import math
import os
import re
import secrets
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ..._runtime.errors import DeviceError, Error

_LOOPBACK = "127.0.0.1"
# Without this, Ray replaces a loopback address with the one that routes to a public DNS server.
_ONE_NODE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LOCAL = {
    **_ONE_NODE,
    "RAY_USAGE_STATS_ENABLED": "0",
    # These would put HTTP on other ports, the first on all interfaces.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    # Nothing blocks the deployments' event loops, so Ray Serve need not pass each request between threads.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # Ray runs whatever code it is sent, and loopback is open to every user of the machine.
    "RAY_AUTH_MODE": "token",
    # Even without usage statistics Ray asks cloud metadata services where it runs, and has no setting against
    # that. With a proxy that has no host, those requests fail before they open a socket.
    "http_proxy": "none://",
    "no_proxy": f"{_LOOPBACK},localhost",
    "grpc_proxy": "",
}


def require_ray() -> None:
    if not all(importlib.util.find_spec(name) for name in ("ray", "starlette", "psutil")):
        raise Error("serving needs Ray Serve; install it with pip install 'ingot-compiler[serve]'")


def _configure(settings: Mapping[str, str]) -> None:
    if "ray" in sys.modules and any(os.environ.get(name) != value for name, value in settings.items()):
        raise Error("Ray was imported too early: it reads the settings that keep it on loopback at import")
    os.environ.update(settings)


@contextlib.contextmanager
def connected(address: str | None = None) -> Iterator[str]:
    """Gives the cluster's address. Without `address` the cluster is a new one, of this machine alone."""
    options: dict[str, Any] = {}
    if address is None:
        _configure(_LOCAL)
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        # On finding a TPU, Ray would ask the cloud's metadata service about it.
        options = {"include_dashboard": False, "_node_ip_address": _LOOPBACK, "resources": {"TPU": 0}}
    elif address.rpartition(":")[0] in (_LOOPBACK, "localhost"):
        _configure(_ONE_NODE)

    import psutil
    import ray

    earlier = set(psutil.Process().children(recursive=True))
    try:
        try:
            # "local" starts a cluster even if RAY_ADDRESS names one.
            context = ray.init(address or "local", logging_level="ERROR", **options)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            what = f"join the Ray cluster at '{address}'" if address else "start Ray"
            raise Error(f"cannot {what}: {error}") from error
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has just put its own there
        yield address or context.address_info["gcs_address"]
    finally:
        started = set(psutil.Process().children(recursive=True)) - earlier
        ray.shutdown()
        # Ray's agents and workers would notice only some seconds later.
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=1)


def place(target: str, replicas: int | None, free: Mapping[str, float]) -> tuple[int, dict[str, float]]:
    """How many replicas to run, and what each reserves of the cluster's `free` resources."""
    kind = "CPU" if target == "cpu" else "GPU"
    count = int(free.get(kind, 0))
    if count == 0:
        remedy = "free one" if kind == "CPU" else "free one, or compile the model with --target cpu"
        raise DeviceError(f"the model is for {target}, but Ray finds no free {kind}; {remedy}")
    replicas = replicas or (count if kind == "GPU" else 1)
    # A replica cannot have parts of two devices. Ray counts in steps of 1/10000.
    share = 10_000 // math.ceil(replicas / count) / 10_000
    return replicas, {"num_cpus": 0, f"num_{kind.lower()}s": share}


def cause_of(failure: Exception, reports: list[str]) -> str:
    """Ray Serve reports a replica's failure as a traceback, in its exception or in its status."""
    own = re.findall(r"^ingot\.\w*Error: (.*)", "\n".join([str(failure), *reports]), re.MULTILINE)
    return str(own[-1] if own else failure)
