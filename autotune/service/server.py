"""Binds the service's socket, and serves on it until a signal comes."""

import logging
import socket
from collections.abc import Callable

from autotune import backends
from autotune.errors import AutotuneError
from autotune.service import protocol, require_extra

_GRACE_SECONDS = 5


def serve(host: str, port: int, tell: Callable[[str], None]) -> None:
    host, token = host.strip("[]"), protocol.token()
    if token is None and not protocol.is_loopback(host):
        raise AutotuneError(
            f"{host!r} is not a loopback address; to serve other machines, set a token in "
            f"{protocol.TOKEN_VARIABLE}"
        )
    require_extra("service", "fastapi", "uvicorn")
    import uvicorn

    from autotune.service import api
    from autotune.service.runner import Runner
    from autotune.store.database import open_store

    _log_to_terminal()
    # A request is answered 503 during an outage, and the runner tries again by itself.
    with _listen(host, port) as listener, open_store(reconnect=False) as store:
        runner = Runner(store, backends.current())
        config = uvicorn.Config(
            api.create(runner, token),
            log_level="warning",
            access_log=False,
            ws="none",
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        tell(f"Tuning {runner.backend.device} into {store.location}. Serving at {url}")
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, ValueError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise AutotuneError(f"cannot listen on {host!r}, port {port}: {cause}") from None
    # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _log_to_terminal() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger(__package__)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
