"""Refuses strangers, other sites' pages, and bodies that are too big or too slow."""

import asyncio
import base64
import json
import secrets
import time
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autotune.report import web_page
from autotune.service import protocol


def error_response(error: HTTPException, headers: Headers) -> Response:
    """Render an error as JSON, or as a page for a browser."""
    if "text/html" in headers.get("accept", ""):
        text = web_page.render_error(error.status_code, error.detail)
        return HTMLResponse(text, error.status_code, error.headers)
    body = json.dumps({"detail": error.detail})
    return Response(body, error.status_code, error.headers, "application/json")


class AccessControl:
    """Checks a request's headers before any of its body is read, as ASGI middleware."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, uploading = Headers(scope=scope), scope["path"] == "/winners"
        limit = protocol.MOST_UPLOAD_BYTES if uploading else protocol.MOST_BODY_BYTES
        received, deadline = 0, time.monotonic() + protocol.BODY_SECONDS

        async def limited() -> Message:
            # A chunked body declares no length.
            nonlocal received
            message = await _in_time(receive, deadline)
            received += len(message.get("body", b""))
            _check_size(received, limit)
            return message

        try:
            if self._token is None:
                _check_host(headers)
            elif scope["path"] != "/health":
                _check_token(headers, self._token)
            _check_site(headers, scope["method"])
            _check_size(int(headers.get("content-length", 0)), limit)
        except HTTPException as error:
            await error_response(error, headers)(scope, receive, send)
        else:
            await self._app(scope, limited, send)


async def _in_time(receive: Receive, deadline: float) -> Message:
    """Receive the next part of a body. A stall, a disconnection or a shutdown raises 408."""
    with suppress(TimeoutError, asyncio.CancelledError):
        async with asyncio.timeout(min(protocol.STALL_SECONDS, deadline - time.monotonic())):
            message = await receive()
        if message["type"] != "http.disconnect":
            return message
    detail = "the body did not arrive in time"
    raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, detail, {"Connection": "close"})


def _check_host(headers: Headers) -> None:
    """Refuse a Host that is not loopback, which defeats DNS rebinding."""
    with suppress(ValueError):
        if protocol.is_loopback(urlsplit(f"//{headers.get('host', '')}").hostname or ""):
            return
    raise HTTPException(
        HTTPStatus.FORBIDDEN, "without a token, the service answers only to localhost or 127.0.0.1"
    )


def _check_token(headers: Headers, token: str) -> None:
    scheme, _, text = headers.get("authorization", "").partition(" ")
    given = text.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    if scheme.lower() == "basic":
        # A browser asks for a user and a password; the token is the password.
        with suppress(ValueError):
            given = base64.b64decode(text).partition(b":")[2]
    if not secrets.compare_digest(given, token.encode()):
        raise HTTPException(
            HTTPStatus.UNAUTHORIZED,
            f"the token is missing or wrong; a client takes it from {protocol.TOKEN_VARIABLE}",
            {"WWW-Authenticate": 'Basic realm="mlx-autotune"'},
        )


def _check_site(headers: Headers, method: str) -> None:
    """Refuse what another site's page sends, except for following a link."""
    host = headers.get("host")
    foreign = headers.get("origin") not in (None, f"http://{host}", f"https://{host}")
    link = method == "GET" and headers.get("sec-fetch-dest") == "document"
    if foreign or (headers.get("sec-fetch-site") in ("cross-site", "same-site") and not link):
        raise HTTPException(HTTPStatus.FORBIDDEN, "other web pages may not use this service")
    # No browser sends this type to another site without asking it first.
    kind = headers.get("content-type", "").partition(";")[0].strip().lower()
    if method == "POST" and kind != "application/json":
        raise HTTPException(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "send the header Content-Type: application/json"
        )


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"the body is larger than the limit of {limit // 2**20} MiB")
