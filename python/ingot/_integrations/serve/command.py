"""The options of `ingot serve`, and its course from start to shutdown."""

import argparse
import contextlib
import math
import re
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path

from ..._runtime.errors import Error
from . import cluster
from .batching import Batching, Unbatchable, plan_batching
from .source import Source

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"


def _number(kind: Callable[[str], float], low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if low <= (value := kind(text)) <= high and value != math.inf:
                return value
        what = "an integer" if kind is int else "a number"
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"'{text}' is not {what} {limits}")

    return parse


def _prefix(text: str) -> str:
    if not re.fullmatch(f"(/{_NAME})*/?", text):
        raise argparse.ArgumentTypeError(f"'{text}' should look like /team/model")
    return text.rstrip("/")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(flag: str, kind: Callable[[str], object], default: object, form: str, help: str) -> None:
        shown = f" (default: {default})" if default else ""
        parser.add_argument(flag, type=kind, default=default, metavar=form, help=help + shown)

    count = _number(int, 1)
    parser.add_argument("model", help="a .ingot file")
    option("--name", str, None, "NAME", "the model's name in URLs; by default the file's, less its suffix")
    parser.add_argument(
        "--weights", action="append", default=[], metavar="PATH", help="replaces weights, as for `ingot run`"
    )
    option("--host", str, "127.0.0.1", "HOST", "where to listen for HTTP")
    option("--port", _number(int, 1, 65535), 8000, "PORT", "the port for HTTP")
    option("--prefix", _prefix, "", "/PATH", "goes before /v2 in URLs, so that models can share a cluster")
    option(
        "--address", str, None, "HOST:PORT", "a Ray cluster to join; by default Ray starts on this machine"
    )
    option("--replicas", _number(int, 1, 10_000), None, "N", "by default one for each GPU, or one for cpu")
    option("--max-batch", count, None, "ROWS", "1 turns batching off; by default as compiled")
    option("--batch-wait-ms", _number(float, 0), 2, "MS", "how long a request waits for others")
    parser.add_argument(
        "--assume-independent-rows", action="store_true", help="batch even if Ingot cannot prove that right"
    )
    option("--max-body-mb", _number(int, 1, 2047), 64, "MB", "the largest request, in MiB")
    option("--max-queue", count, 256, "N", "the most requests that are taken and not yet answered")
    option(
        "--timeout", _number(float, 0.001), 60, "SECONDS", "for a body to arrive, and again for its answer"
    )


def _check_port(host: str, port: int) -> None:
    """Ray Serve would find out only after the start, and then keep trying."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        raise Error(
            f"cannot listen on {host}:{port}: {error.strerror}; give another --port or --host"
        ) from None


def _serve(options: argparse.Namespace, name: str, source: Source, batching: Batching | None) -> None:
    import ray
    from ray import serve
    from ray.serve.exceptions import RayServeException

    from .deployments import application
    from .gateway import Limits

    before = serve.status()
    if name in before.applications:
        raise Error(f"the cluster already serves an application '{name}'; give another --name")
    replicas, resources = cluster.place(source.target, options.replicas, ray.available_resources())
    app = application(
        name,
        source,
        batching,
        Limits(options.max_body_mb << 20, options.max_queue, options.timeout),
        replicas=replicas,
        resources=resources,
        wait_seconds=options.batch_wait_ms / 1000,
        prefix=options.prefix,
    )
    try:
        serve.start(
            http_options={"host": options.host, "port": options.port},
            logging_config={"log_level": "WARNING", "enable_access_log": False},
        )
        serve.run(app, name=name, route_prefix=options.prefix or "/")
        host = f"[{options.host}]" if ":" in options.host else options.host
        # A Serve that was running keeps its address, and has no public way to tell it.
        listener = "SERVE_HOST:SERVE_PORT" if before.proxies else f"{host}:{options.port}"
        url = f"http://{listener}{options.prefix}/v2/models/{name}"
        print(f"serving {url} with {replicas} replica{'s' * (replicas > 1)}", flush=True)
        while True:
            time.sleep(3600)
    except (RuntimeError, RayServeException, ray.exceptions.RayError) as error:
        status = serve.status().applications.get(name)
        reports = [each.message for each in status.deployments.values()] if status else []
        raise Error(f"cannot serve '{source.path}': {cluster.cause_of(error, reports)}") from error
    finally:
        # This lets requests finish. On a cluster that was joined, Serve and other applications stay.
        with contextlib.suppress(RayServeException):
            serve.delete(name)


def run(options: argparse.Namespace) -> None:
    """Serves until Ctrl-C or SIGTERM."""
    source = Source.read(options.model, options.weights)
    name = options.name or Path(options.model).stem
    if not re.fullmatch(_NAME, name):
        raise Error(f"'{name}' cannot name a model in a URL; give a --name of letters, digits and '_.-'")
    cluster.require_ray()
    if options.address is None:
        _check_port(options.host, options.port)
    try:
        batching = plan_batching(source, options.max_batch, options.assume_independent_rows)
        print(batching.summary, flush=True)
    except Unbatchable as reason:
        batching = None
        print(f"not batching: {reason}", flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), cluster.connected(options.address) as address:
        print(f"Ray is at {address}", flush=True)
        _serve(options, name, source, batching)
