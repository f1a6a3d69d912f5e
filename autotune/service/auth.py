"""Refuses a request by its headers, before its body is read: strangers, other sites, big bodies."""

import base64
import json
import secrets
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autotune.service import protocol


def error_response(error: HTTPException) -> Response:
    body = json.dumps({"detail": error.detail})
    return Response(body, error.status_code, error.headers, "application/json")


class Guard:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers, uploading = Headers(scope=scope), scope["path"] == "/winners"
        limit = protocol.MOST_UPLOAD_BYTES if uploading else protocol.MOST_BODY_BYTES
        received = 0

        async def limited() -> Message:
            # A chunked body declares no length.
            nonlocal received
            message = await receive()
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
            await error_response(error)(scope, receive, send)
        else:
            await self._app(scope, limited, send)


def _check_host(headers: Headers) -> None:
    """A page whose own name was pointed at 127.0.0.1 still sends that name."""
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
    """Another site may link to the page, and do nothing else."""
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
