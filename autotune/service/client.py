"""Talks to a service, and fetches winners from it or from a shared database.

`run --service` imports this before its program starts, so the slow imports wait for their calls.
"""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode, urlsplit

from autotune.backends.device import Device
from autotune.errors import AutotuneError
from autotune.locations import is_url
from autotune.ops.problem import Problem
from autotune.service import protocol
from autotune.store import decoding, exchange
from autotune.store.codec import device_to_record
from autotune.store.merging import seen_from

# For one silence, and for a whole request.
_TIMEOUT_SECONDS, _DEADLINE_SECONDS = 15, 60
_LONGEST_DETAIL = 400


class ServiceError(AutotuneError):
    """The service answered with an HTTP error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Sends requests with no redirect and no proxy, so the token reaches only the host named."""

    def __init__(self, url: str) -> None:
        url = url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            _ = parts.port
        except ValueError:
            parts = urlsplit("")
        # The text is not repeated: what was mistyped may hold a password.
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query:
            raise AutotuneError("a service's URL is http://HOST:PORT or https://HOST:PORT")
        if "@" in url:
            raise AutotuneError(f"give the token in {protocol.TOKEN_VARIABLE}, not in the URL")
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        self._token = protocol.token()

    def submit(self, device: Device, calls: Mapping[Problem, int]) -> None:
        problems = [problem.to_workload_row(count) for problem, count in calls.items()]
        self._request("/jobs", {"device": device_to_record(device), "problems": problems})

    def report_activity(self) -> None:
        self._request("/activity", {"seat": protocol.seat()})

    def winners(self, device: Device, tag: str = "") -> tuple[exchange.Export | None, str]:
        """Fetch the device's winners and their tag; None in their place if `tag` is current."""
        body, tag = self._request(f"/winners?{urlencode(device_to_record(device))}", tag=tag)
        with decoding.within(self.url):
            return None if body is None else exchange.loads(body), tag

    def _request(self, path: str, data: Any = None, tag: str = "") -> tuple[bytes | None, str]:
        import asyncio
        import ssl

        import httpx

        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        headers |= {"If-None-Match": tag} if tag else {}
        method, body = "GET" if data is None else "POST", bytearray()
        # The system's certificates hold a company's own. Plain HTTP has none to check or load.
        trust = ssl.create_default_context() if self.url.startswith("https:") else False

        async def send() -> httpx.Response:
            # A peer that trickles bytes never trips httpx's timeout, so asyncio's bounds the whole.
            async with (
                asyncio.timeout(_DEADLINE_SECONDS),
                httpx.AsyncClient(timeout=_TIMEOUT_SECONDS, trust_env=False, verify=trust) as http,
                http.stream(method, self.url + path, json=data, headers=headers) as response,
            ):
                async for piece in response.aiter_bytes():
                    body.extend(piece)
                    decoding.check_size(len(body), exchange.MOST_BYTES)
            return response

        try:
            response = asyncio.run(send())
        except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
            slow = isinstance(error, httpx.TimeoutException)
            late = f"its answer took more than {_TIMEOUT_SECONDS if slow else _DEADLINE_SECONDS} s"
            cause = late if slow or isinstance(error, TimeoutError) else _one_line(error)
            raise AutotuneError(f"cannot reach the service at {self.url}: {cause}") from None
        status = response.status_code
        if status == HTTPStatus.NOT_MODIFIED and tag:
            return None, tag
        if not response.is_success:
            detail = _detail(bytes(body), response.reason_phrase)
            raise ServiceError(f"{self.url} answered {status}: {detail}", status)
        return bytes(body), response.headers.get("ETag", "")


def fetch(source: str, device: Device) -> exchange.Export:
    """Read one entry for each of the device's problems: this environment's, if it has one."""
    if is_url(source) and source.strip().lower().startswith("postgres"):
        from autotune.store.database import open_store

        with open_store(source, create=False) as shared:
            return exchange.Export(tuple(shared.entries(device)))
    served = Client(source).winners(device)[0]
    return exchange.Export(tuple(seen_from(None, served.winners if served else ())))


def _detail(body: bytes, reason: str) -> str:
    try:
        return _one_line(json.loads(body)["detail"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return _one_line(reason)


def _one_line(text: object) -> str:
    return "".join(c if c.isprintable() else " " for c in str(text)[:_LONGEST_DETAIL])
