"""The Ray Serve application: one front end for HTTP, and the replicas that hold the model.

They are separate so that a request outlives the replica that dies under it, and so that health checks and
refusals do not wait behind inference. A call between them costs milliseconds of CPU time, so the front end
gathers requests, and one call carries them all.
"""

import asyncio
import functools
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve._private import replica as ray_replica
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import Response

from ..._runtime.errors import Error
from .batching import Batching
from .gateway import Gateway, Limits
from .protocol import Refusal
from .runner import Answer, Runner
from .source import Source

_TRIES = 3  # a request that itself kills replicas must not go on doing so
_READY_SECONDS = 5
_MOST_REQUESTS = 256  # in one batch
_CALLS_PER_REPLICA = 8
_SPARE_REQUESTS = 64  # room for health checks and refusals while the queue is full

_Request = tuple[list[Any], list[str]]  # the inputs, and the outputs that are wanted


def _gathering(batching: Batching, wait_seconds: float, replicas: int) -> dict[str, Any]:
    """The options of `serve.batch`."""
    return {
        "max_batch_size": min(batching.most_rows, _MOST_REQUESTS),
        "batch_wait_timeout_s": wait_seconds,
        # A call that waits at a replica can take no more requests, so they wait in the front end. Several
        # replicas need calls to spare, since the router does not always find the idle one.
        "max_concurrent_batches": 2 * replicas - 1,
    }


def _listen_on_node_address() -> None:
    """After the constructor Ray Serve opens a gRPC port on all interfaces, and no setting moves it."""
    add_port, host = ray_replica.add_port_to_grpc_server, ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    ray_replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)


class Replica:
    def __init__(self, source: Source, batching: Batching | None) -> None:
        _listen_on_node_address()
        self._runner, self._thread = Runner(source, batching), ThreadPoolExecutor(1)

    async def infer(self, requests: list[_Request]) -> list[Answer | Error]:
        """Errors are returned: one that was raised would fail all the requests."""
        answers = await asyncio.wrap_future(self._thread.submit(self._runner.run, [x for x, _ in requests]))
        return [
            answer
            if isinstance(answer, Error)
            else Answer({y: answer.outputs[y] for y in wanted}, answer.requests)
            for answer, (_, wanted) in zip(answers, requests, strict=True)
        ]

    async def check_health(self) -> None:
        """Ray Serve replaces a replica for which this raises. Only a new process gets a new CUDA context."""
        if self._runner.device_fault:
            raise self._runner.device_fault


class _Replicas:
    def __init__(self, handle: Any, gathering: dict[str, Any] | None) -> None:
        infer = handle.options(method_name="infer")

        async def call(requests: list[_Request]) -> Any:
            return await infer.remote(requests)

        async def call_alone(request: _Request) -> Any:
            return (await call([request]))[0]

        self._infer: Any = serve.batch(**gathering)(call) if gathering else call_alone
        self._check = handle.options(method_name="check_health")
        self._last_answer = -math.inf

    async def infer(self, inputs: list[Any], outputs: list[str]) -> Answer | Error:
        # Ray Serve does not repeat a request that a replica had begun. A run has no effects, so that is safe.
        for _ in range(_TRIES):
            try:
                answer: Answer | Error = await self._infer((inputs, outputs))
            except RayActorError:
                continue
            except RayServeException as error:
                raise Refusal(f"no replica can take the request: {error}", 503) from None
            except RayError as error:
                raise Refusal(f"the replica failed: {getattr(error, 'cause', error)!r}", 500) from None
            self._last_answer = time.monotonic()
            return answer
        raise Refusal(f"{_TRIES} replicas in turn died with this request; see the server's log", 503)

    async def are_ready(self) -> bool:
        try:
            await asyncio.wait_for(self._check.remote(), _READY_SECONDS)
        except (asyncio.TimeoutError, RayError, RayServeException):
            # Under load the check waits in the queue, while answers show that replicas are at work.
            return time.monotonic() - self._last_answer < _READY_SECONDS
        return True


class FrontEnd:
    def __init__(
        self, gateway: Callable[..., Gateway], replicas: Any, gathering: dict[str, Any] | None
    ) -> None:
        _listen_on_node_address()
        self._gateway = gateway(_Replicas(replicas, gathering))

    async def __call__(self, request: Request) -> Response:
        response = await self._gateway.respond(request.scope, request.receive)
        return Response(response.body, response.status, response.headers)


def application(
    name: str,
    source: Source,
    batching: Batching | None,
    limits: Limits,
    *,
    replicas: int,
    resources: Mapping[str, float],
    wait_seconds: float,
    prefix: str,
) -> Any:
    shared: dict[str, Any] = {
        "logging_config": {"log_level": "WARNING", "enable_access_log": False},
        "health_check_period_s": 2,  # a dead replica is replaced only after its next check
        "graceful_shutdown_wait_loop_s": 0.2,
    }
    model: Any = serve.deployment(
        num_replicas=replicas,
        ray_actor_options=dict(resources),
        max_ongoing_requests=_CALLS_PER_REPLICA,
        max_constructor_retry_count=2,
        **shared,
    )(Replica)
    front_end: Any = serve.deployment(
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=limits.queue + _SPARE_REQUESTS,
        max_queued_requests=limits.queue + _SPARE_REQUESTS,
        **shared,
    )(FrontEnd)
    gathering = _gathering(batching, wait_seconds, replicas) if batching else None
    gateway = functools.partial(Gateway, name, source, batching, limits, prefix=prefix)
    return front_end.bind(gateway, model.bind(source, batching), gathering)
