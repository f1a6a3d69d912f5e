"""Gives psycopg a limit on how long it waits for its server.

A frozen server's kernel still answers keepalives, and the server's own timeouts freeze with it.
"""

import inspect
import logging
import os
import selectors
import socket
from collections.abc import Generator
from contextlib import suppress
from typing import Any, TypeVar

import psycopg

from autotune.store import waiting

# It logs what it could not tidy up on a lost connection, whose loss is reported in a line.
logging.getLogger("psycopg").addHandler(logging.NullHandler())

T = TypeVar("T")
_POLL_SECONDS = 0.5


class Connection(psycopg.Connection[Any]):
    def wait(self, gen: Generator[Any, Any, T], *_: Any, **__: Any) -> T:
        """Carry out a query, a commit or a ping, which yields the socket events that it needs."""
        try:
            events = next(gen)
            while True:
                events = gen.send(self._ready(events))
        except StopIteration as end:
            result: T = end.value
            return result
        except BaseException:
            if inspect.getgeneratorstate(gen) == inspect.GEN_SUSPENDED:
                self._hang_up(gen)
            raise

    def _hang_up(self, unfinished: Generator[Any, Any, Any]) -> None:
        """End it as a lost connection would. Asking the server to cancel would be one more wait."""
        with suppress(OSError), socket.socket(fileno=os.dup(self.pgconn.socket)) as link:
            link.shutdown(socket.SHUT_RDWR)
        with suppress(psycopg.Error, StopIteration):
            while True:
                unfinished.send(selectors.EVENT_READ | selectors.EVENT_WRITE)

    def _ready(self, events: int) -> int:
        server = f"the PostgreSQL server at {self.info.host}:{self.info.port}"
        with selectors.PollSelector() as selector:
            selector.register(self.pgconn.socket, events)
            for _ in waiting.attempts(waiting.ANSWER_SECONDS, server, pause=0):
                for _key, ready in selector.select(_POLL_SECONDS):
                    return ready
        raise psycopg.OperationalError(
            f"the server has not answered for {waiting.ANSWER_SECONDS:.0f} s"
        )
