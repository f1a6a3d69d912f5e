"""Talks to a service with the standard library alone, so that a client needs no extra."""

import json
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlencode, urlsplit

from autotune.backends.device import Device
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.service import protocol
from autotune.store import decoding, exchange
from autotune.store.codec import device_to_record

# For one silence, and for a whole request.
_TIMEOUT_SECONDS, _DEADLINE_SECONDS = 15, 60
_LONGEST_DETAIL = 400


class Refusal(AutotuneError):
    """The service answered, and said no."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """It follows no redirect and uses no proxy, so the token reaches only the host named."""

    def __init__(self, url: str) -> None:
        url = url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._address = parts.hostname or "", parts.port
        except ValueError:
            parts = urlsplit("")
        # The text is not repeated: what was mistyped may hold a password.
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query:
            raise AutotuneError("a service's URL is http://HOST:PORT or https://HOST:PORT")
        if "@" in url:
            raise AutotuneError(f"give the token in {protocol.TOKEN_VARIABLE}, not in the URL")
        self._connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._prefix, self._token = parts.path.rstrip("/"), protocol.token()
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"

    def submit(self, device: Device, calls: Mapping[Problem, int]) -> None:
        problems = [problem.to_workload_row(count) for problem, count in calls.items()]
        self._request("/jobs", {"device": device_to_record(device), "problems": problems})

    def report_activity(self) -> None:
        self._request("/activity", {"seat": protocol.seat()})

    def winners(self, device: Device, tag: str = "") -> tuple[exchange.Export | None, str]:
        """The device's winners and their tag; None in their place if `tag` is still current."""
        body, tag = self._request(f"/winners?{urlencode(device_to_record(device))}", tag=tag)
        with decoding.within(self.url):
            return None if body is None else exchange.loads(body), tag

    def _request(self, path: str, data: Any = None, tag: str = "") -> tuple[bytes | None, str]:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._token}"} if self._token else {}
        headers |= {"If-None-Match": tag} if tag else {}
        method, sent = ("GET", None) if data is None else ("POST", json.dumps(data))
        try:
            connection = self._connect(*self._address, timeout=_TIMEOUT_SECONDS)
            with closing(connection), _deadline(connection):
                connection.request(method, self._prefix + path, sent, headers)
                response = connection.getresponse()
                body = response.read(exchange.MOST_BYTES + 1)
        except (OSError, HTTPException, ValueError) as error:
            cause = _one_line(getattr(error, "strerror", None) or error)
            raise AutotuneError(f"cannot reach the service at {self.url}: {cause}") from None
        if response.status == HTTPStatus.NOT_MODIFIED and tag:
            return None, tag
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            message = f"{self.url} answered {response.status}: {_detail(body, response.reason)}"
            raise Refusal(message, response.status)
        return body, response.getheader("ETag", "")


@contextmanager
def _deadline(connection: HTTPConnection) -> Iterator[None]:
    """Cut the connection in time, since a peer that trickles bytes never trips a timeout."""
    connection.connect()
    channel, late = connection.sock, threading.Event()

    def cut() -> None:
        late.set()
        with suppress(OSError):
            channel.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(_DEADLINE_SECONDS, cut)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if late.is_set():
            raise TimeoutError(f"its answer took more than {_DEADLINE_SECONDS} s")


def _detail(body: bytes, reason: str) -> str:
    try:
        return _one_line(json.loads(body)["detail"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return _one_line(reason)


def _one_line(text: object) -> str:
    return "".join(c if c.isprintable() else " " for c in str(text)[:_LONGEST_DETAIL])
