"""OpenAI's `/v1/chat/completions` and `/v1/models` over a loaded model, on FastAPI and uvicorn."""

import asyncio
import contextlib
import json
import os
import socket
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sft.inference.model import LoadedModel
from sft.inference.server.address import Address
from sft.inference.server.answering import Answer
from sft.inference.server.asking import ApiError, Asked, Body
from sft.inference.server.worker import Worker
from sft.setup.compilation import compilation_cache

MOST_BODY_BYTES, MOST_BODY_BYTES_WITH_IMAGES = 4 * 2**20, 32 * 2**20
# Replies that may wait, beyond those that the largest batch holds.
MOST_WAITING = 128
# After a signal, the answers under way get this long to finish.
SHUTDOWN_SECONDS = 5


class Service:
    """The routes. They run on the event loop's thread."""

    def __init__(self, model: LoadedModel, address: Address) -> None:
        self._model, self._address, self._worker = model, address, Worker(model.engine)
        run = model.checkpoint and model.checkpoint.run
        self._given_name = str(run.folder.location if run else model.settings.config.model)
        is_folder = run or Path(self._given_name).expanduser().is_dir()
        folder = os.path.abspath(self._given_name)  # noqa: PTH100 (`resolve` would take the name of a link's target)
        self.name = Path(folder).name if is_folder else self._given_name
        self._created, self._next_number = int(time.time()), 0
        self._free_places = model.engine.most_slots + MOST_WAITING
        self._most_bytes = MOST_BODY_BYTES_WITH_IMAGES if model.takes_images else MOST_BODY_BYTES
        self._watchers: set[asyncio.Task[None]] = set()

    def app(self) -> FastAPI:
        @contextlib.asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            with compilation_cache(self._model.settings.config.jax_cache_dir), self._worker:
                yield

        app = FastAPI(openapi_url=None, lifespan=lifespan, dependencies=[Depends(self._check_client)])
        app.post("/v1/chat/completions")(self._chat_completion)
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._one_model)
        for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
            app.exception_handler(kind)(_error_response)
        return app

    async def _check_client(self, request: Request) -> None:
        headers = request.headers
        if not self._address.accepts_host(headers.get("host", "")):
            raise ApiError(403, "The Host header must name this machine, as 127.0.0.1 or localhost do.")
        if not self._address.accepts_origin(headers.get("origin")):
            raise ApiError(403, "A web page of another origin needs a server that has an api_key.")
        if not self._address.accepts_key(headers.get("authorization", "")):
            raise ApiError(401, "Send the server's API key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    async def _models(self) -> Response:
        return _json({"object": "list", "data": [self._description()]})

    async def _one_model(self, name: str) -> Response:
        self._check_name(name)
        return _json(self._description())

    def _description(self) -> dict[str, Any]:
        return {"id": self.name, "object": "model", "created": self._created, "owned_by": "sft"}

    def _check_name(self, name: str) -> None:
        if name not in (self.name, self._given_name):
            message = f"The model {name[:200]!r} is not served here. Use {self.name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    async def _chat_completion(self, request: Request) -> Response:
        body = Body.read(await _read_body(request, self._most_bytes))
        self._check_name(body.model or self.name)
        count = body.n or 1
        if count > self._free_places:
            raise ApiError(429, "The queue is full. Try again soon.", code="rate_limit_exceeded")
        self._free_places -= count
        try:
            asked = await asyncio.to_thread(Asked.of, self._model, body)
            numbers, self._next_number = range(self._next_number, self._next_number + count), self._next_number + count
            answer = Answer(self._worker, self._model.renderer, asked, numbers, self.name)
        except BaseException:
            self._free_places += count
            raise
        watcher = asyncio.create_task(self._close_when_gone(request, answer))
        self._watchers.add(watcher)  # The event loop holds its tasks only weakly.
        watcher.add_done_callback(self._watchers.discard)
        if not body.stream:
            return _json(await answer.whole())
        events = answer.events(bool(body.stream_options and body.stream_options.include_usage))
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    async def _close_when_gone(self, request: Request, answer: Answer) -> None:
        """ASGI reports a disconnect when the client has gone, and also once the response is complete."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            answer.close()
            self._free_places += answer.size


def create_server(service: Service) -> uvicorn.Server:
    options = {"log_level": "warning", "access_log": False, "timeout_graceful_shutdown": SHUTDOWN_SECONDS}
    return uvicorn.Server(uvicorn.Config(service.app(), lifespan="on", ws="none", **options))


def serve(model: LoadedModel, address: Address, listener: socket.socket) -> None:
    """Reads the weights, and answers until a signal comes."""
    model.load()
    service = Service(model, address)
    print(f"Serving {service.name} at {address.url(listener)}", flush=True)
    create_server(service).run([listener])


async def _read_body(request: Request, most_bytes: int) -> bytes:
    too_large = ApiError(413, f"The body is over the limit of {most_bytes:,} bytes.", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > most_bytes:
            raise too_large
    return bytes(content)


async def _error_response(request: Request, error: Exception) -> Response:
    """An error that is not foreseen is raised again after this response, and uvicorn logs it."""
    headers = {}
    if isinstance(error, HTTPException):
        message = f"{error.detail}. This server has POST /v1/chat/completions and GET /v1/models."
        error, headers = ApiError(error.status_code, message), dict(error.headers or {})
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "The body ended early.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server failed. Its log has the cause.")
    return _json(error.body, error.status, headers | ({"Retry-After": "1"} if error.status == 429 else {}))


def _json(content: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a reply may spell half of a character, which UTF-8 cannot hold."""
    return Response(json.dumps(content), status, headers, media_type="application/json")
