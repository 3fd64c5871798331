"""The protocol's HTTP routes, and the limits on requests."""

import asyncio
import dataclasses
import json
import re
import zlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, TypeVar

from ... import _core
from ..._runtime.errors import Error, InputError
from . import protocol
from .batching import Batching
from .protocol import Refusal
from .runner import Answer
from .source import Source

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
_T = TypeVar("_T")

_VERSION = "1"
_EXTENSIONS = ["binary_tensor_data", "model_configuration"]
_JSON_LENGTH = "inference-header-content-length"
_MODEL_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(|/ready|/config|/infer)")
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_SMALL_BYTES = 1 << 16  # less than this is handled sooner than a thread could take it over


@dataclasses.dataclass(frozen=True)
class Limits:
    body_bytes: int  # both as sent and once decompressed
    queue: int  # requests taken and not yet answered
    seconds: float  # for the body to arrive, and again for the answer


class Replicas(Protocol):
    async def infer(self, inputs: list[Any], outputs: list[str]) -> Answer | Error: ...
    async def are_ready(self) -> bool: ...


@dataclasses.dataclass(frozen=True)
class Response:
    body: bytes
    json_length: int | None = None
    status: int = 200

    @property
    def headers(self) -> dict[str, str]:
        if self.json_length is not None:
            return {"content-type": "application/octet-stream", _JSON_LENGTH: str(self.json_length)}
        return {"content-type": "application/json"} | ({"retry-after": "1"} if self.status == 503 else {})


def _json(message: object, status: int = 200) -> Response:
    return Response(json.dumps(message).encode(), status=status)


def _length(headers: Mapping[str, str], name: str) -> int | None:
    if name in headers and not re.fullmatch(r"[0-9]{1,18}", headers[name]):
        raise Refusal(f"the header {name.title()} must be a count of bytes, but is {headers[name][:40]!r}")
    return int(headers[name]) if name in headers else None


async def _aside(is_large: bool, work: Callable[[], _T]) -> _T:
    """Keeps large bodies from holding up other requests and health checks."""
    return await asyncio.to_thread(work) if is_large else work()


class Gateway:
    def __init__(
        self,
        name: str,
        source: Source,
        batching: Batching | None,
        limits: Limits,
        replicas: Replicas,
        prefix: str = "",
    ) -> None:
        self._name, self._source, self._limits = name, source, limits
        self._replicas, self._prefix = replicas, prefix
        self._taken = 0
        batch = (batching.dim, batching.most_rows) if batching else ("", 0)
        self._configuration = protocol.configuration(source.inputs, source.outputs, *batch)

    async def respond(self, scope: Mapping[str, Any], receive: Receive) -> Response:
        """Takes a request as ASGI gives it."""
        try:
            return await self._route(scope, receive)
        except Refusal as refusal:
            return _json({"error": str(refusal)}, refusal.status)

    async def _route(self, scope: Mapping[str, Any], receive: Receive) -> Response:
        path = scope["path"].removeprefix(self._prefix).rstrip("/")
        if match := _MODEL_ROUTE.fullmatch(path):
            name, version, path = match.groups()
            if name != self._name:
                raise Refusal(f"there is no model '{name}'; this server has '{self._name}'", 404)
            if version not in (None, _VERSION):
                raise Refusal(f"model '{name}' has no version '{version}', only '{_VERSION}'", 404)
        elif path not in ("/v2", "/v2/health/live", "/v2/health/ready"):
            raise Refusal(f"there is no route '{path}'; inference is at /v2/models/{self._name}/infer", 404)
        method = "POST" if path == "/infer" else "GET"
        if scope["method"] != method:
            raise Refusal(f"'{scope['path']}' takes {method}, not {scope['method']}", 405)

        if path == "/infer":
            headers = {
                name.decode("latin-1").lower(): text.decode("latin-1") for name, text in scope["headers"]
            }
            return await self._admit(headers, receive)
        if path == "/v2":
            return _json({"name": "ingot", "version": _core.version(), "extensions": _EXTENSIONS})
        if path == "/v2/health/live":
            return _json({"live": True})
        if path == "/config":
            return _json({"name": self._name, "platform": "ingot", "backend": "ingot"} | self._configuration)
        if path.endswith("/ready"):
            ready = await self._replicas.are_ready()
            # The protocol says "no" with a 4xx.
            return _json({"name": self._name, "ready": ready}, 200 if ready else 400)
        return _json(
            {
                "name": self._name,
                "versions": [_VERSION],
                "platform": "ingot",
                "inputs": [protocol.describe(port) for port in self._source.inputs],
                "outputs": [protocol.describe(port) for port in self._source.outputs],
            }
        )

    async def _admit(self, headers: Mapping[str, str], receive: Receive) -> Response:
        """What the headers alone rule out is refused before the body is read."""
        if (length := _length(headers, "content-length") or 0) > self._limits.body_bytes:
            raise self._too_large(f"is {length} bytes,")
        encoding = headers.get("content-encoding", "identity").strip().lower()
        if encoding not in ("identity", *_WINDOW_BITS):
            raise Refusal(
                f"cannot read the Content-Encoding {encoding[:40]!r}; use gzip, deflate or none", 415
            )
        if self._taken >= self._limits.queue:
            raise Refusal(
                f"the queue is full, with {self._taken} requests (--max-queue); try again later", 503
            )
        self._taken += 1
        try:
            return await self._infer(receive, encoding, _length(headers, _JSON_LENGTH))
        finally:
            self._taken -= 1

    async def _infer(self, receive: Receive, encoding: str, json_length: int | None) -> Response:
        body = await self._in_time(self._read(receive), "the body did not arrive", 408)
        request = await _aside(
            encoding != "identity" or len(body) > _SMALL_BYTES,
            lambda: protocol.decode(
                self._inflated(body, encoding), json_length, self._source.inputs, self._source.outputs
            ),
        )
        asking = self._replicas.infer(request.inputs, list(request.outputs))
        answer = await self._in_time(asking, "no replica answered", 504)
        if isinstance(answer, Error):
            raise Refusal(str(answer), 400 if isinstance(answer, InputError) else 500)
        fields = {
            "model_name": self._name,
            "model_version": _VERSION,
            "parameters": {"batched_requests": answer.requests},
        }
        return await _aside(
            sum(y.nbytes for y in answer.outputs.values()) > _SMALL_BYTES,
            lambda: Response(*protocol.encode(request, answer.outputs, fields)),
        )

    async def _in_time(self, work: Awaitable[_T], otherwise: str, status: int) -> _T:
        try:
            return await asyncio.wait_for(work, self._limits.seconds)
        except asyncio.TimeoutError:
            raise Refusal(f"{otherwise} within {self._limits.seconds:g} s (--timeout)", status) from None

    def _too_large(self, how: str) -> Refusal:
        return Refusal(
            f"the body {how} over the limit of {self._limits.body_bytes} bytes (--max-body-mb)", 413
        )

    async def _read(self, receive: Receive) -> bytes:
        body = bytearray()
        while True:
            message = await receive()
            if message["type"] != "http.request":
                raise Refusal("the client left before it had sent the body")
            body += message.get("body", b"")
            if len(body) > self._limits.body_bytes:
                raise self._too_large("is")
            if not message.get("more_body"):
                return bytes(body)

    def _inflated(self, body: bytes, encoding: str) -> bytes:
        if encoding == "identity":
            return body
        inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
        try:
            body = inflater.decompress(body, self._limits.body_bytes + 1)
        except zlib.error as error:
            raise Refusal(f"the body is not valid {encoding}: {error}") from None
        if len(body) > self._limits.body_bytes:
            raise self._too_large("decompresses to")
        if not inflater.eof or inflater.unused_data:
            raise Refusal(f"the body is not one whole {encoding} stream")
        return body
