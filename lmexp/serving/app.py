"""The routes."""

import json
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import anyio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from lmexp.serving.access import AccessGuard
from lmexp.serving.errors import ApiError
from lmexp.serving.protocol import Body, ChatBody, CompletionBody, ResponsesBody, parse_body
from lmexp.serving.replies import ChatReply, CompletionReply, Reply
from lmexp.serving.responses import ResponsesReply
from lmexp.serving.scheduler import Scheduler, Ticket
from lmexp.serving.served import Served

MAX_BODY_BYTES = 2_000_000
LARGE_BODY_BYTES = 100_000
SHOWN_DEFAULTS = ("temperature", "top_p", "top_k", "repetition_penalty", "min_p")
PAGE = Path(__file__).with_name("page")
PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/api.js": ("api.js", "text/javascript"),
    "/state.js": ("state.js", "text/javascript"),
    "/view.js": ("view.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
NO_CACHE = {"Cache-Control": "no-cache"}
# The browser runs and loads the page's own files only, and lets no other site frame it.
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    **NO_CACHE,
}


def build_app(scheduler: Scheduler, key: str | None) -> Starlette:
    api = Api(scheduler)
    routes = [
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/v1/chat/completions", api.chat, methods=["POST"]),
        Route("/v1/responses", api.respond, methods=["POST"]),
        Route("/v1/completions", api.complete, methods=["POST"]),
        *(Route(path, _page_file) for path in PAGE_FILES),
    ]
    app = Starlette(routes=routes, middleware=[Middleware(AccessGuard, key=key)])
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


class Api:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.started = scheduler, int(time.time())
        self.by_name = {served.name: served for served in scheduler.models}
        # Tokenizing runs beside the event loop. Large bodies have a thread of their own, and hold up no others.
        self.limiters = {is_large: anyio.CapacityLimiter(1) for is_large in (False, True)}

    async def models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._described, self.by_name.values()))})

    async def model(self, request: Request) -> Response:
        return JSONResponse(self._described(self._served(request.path_params["name"])))

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody, ChatReply)

    async def respond(self, request: Request) -> Response:
        return await self._answer(request, ResponsesBody, ResponsesReply)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody, CompletionReply)

    async def _answer(self, request: Request, kind: type[Body], reply: Callable[..., Reply]) -> Response:
        content = await _read_body(request)

        def prepare() -> Reply:
            body = parse_body(kind, content)
            return reply(self._served(body.model), body)

        limiter = self.limiters[len(content) > LARGE_BODY_BYTES]
        return _Answer(self.scheduler, await anyio.to_thread.run_sync(prepare, limiter=limiter))

    def _served(self, name: str) -> Served:
        """A lone model answers to any name, since many programs have one built in."""
        if name in self.by_name:
            return self.by_name[name]
        if len(self.by_name) > 1 and name:
            message = f"There is no model {name[:80]!r}. Choose from: {', '.join(self.by_name)}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.scheduler.models[0]

    def _described(self, served: Served) -> dict[str, Any]:
        standard = {"id": served.name, "object": "model", "created": self.started, "owned_by": "lmexp"}
        defaults = {name: getattr(served.sampling, name) for name in SHOWN_DEFAULTS}
        defaults |= {"max_tokens": served.max_new_tokens, "system": served.system}
        return standard | {"chat": bool(served.engine.tokenizer.chat_template), "defaults": defaults}


class _Answer(Response):
    """Holds a place in the batch for as long as the client is there."""

    def __init__(self, scheduler: Scheduler, reply: Reply) -> None:
        self.scheduler, self.reply = scheduler, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket = self.scheduler.submit(self.reply.served, self.reply.requests)
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(_cancel_on_hang_up, receive, group.cancel_scope)
                if self.reply.body.stream:
                    response = StreamingResponse(self._events(ticket), 200, NO_CACHE, "text/event-stream")
                    await response.stream_response(send)
                else:
                    whole = await self._whole(ticket)
                    await whole(scope, receive, send)
                group.cancel_scope.cancel()
        finally:
            self.scheduler.release(ticket)

    async def _whole(self, ticket: Ticket) -> Response:
        try:
            async for token in ticket.tokens():
                self.reply.add(token)
        except ApiError as error:
            return error.response()
        return Response(json.dumps(self.reply.whole()), media_type="application/json")

    async def _events(self, ticket: Ticket) -> AsyncIterator[str]:
        try:
            async for token in ticket.tokens():
                for event in self.reply.add(token):
                    yield _event(event)
            for event in self.reply.closing_events():
                yield _event(event)
        except ApiError as error:
            yield _event(self.reply.error_event(error))
        yield self.reply.last_event


def _event(value: dict[str, Any]) -> str:
    name = f"event: {value['type']}\n" if "type" in value else ""
    return f"{name}data: {json.dumps(value)}\n\n"


async def _cancel_on_hang_up(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def _read_body(request: Request) -> bytes:
    content = bytearray()
    async for part in request.stream():
        content += part
        if len(content) > MAX_BODY_BYTES:
            message = f"The body is above the limit of {MAX_BODY_BYTES:,} bytes. Shorten it."
            raise ApiError(413, message, code="request_too_large")
    return bytes(content)


async def _page_file(request: Request) -> Response:
    name, kind = PAGE_FILES[request.scope["path"]]
    return Response((PAGE / name).read_bytes(), headers=PAGE_HEADERS, media_type=kind)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        routes = "GET /v1/models, POST /v1/chat/completions, POST /v1/responses and POST /v1/completions"
        return ApiError(error.status_code, f"{error.detail}. This server has {routes}.").response()
    return ApiError(500, f"The server failed: {type(error).__name__}.").response()
