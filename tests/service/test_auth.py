import functools
import http.server
import socket
import sys
import threading
import time
from contextlib import suppress

import httpx
import pytest

from autotune.errors import AutotuneError
from autotune.service import client, cluster, server
from autotune.service.client import Client
from tests.browser import visit
from tests.service.running import EASY_JOB, command, serving

TOKEN = "open-sesame"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_another_address_needs_a_token(host, monkeypatch):
    monkeypatch.setattr(server, "_listen", lambda *_: pytest.fail("it tried to bind"))
    with pytest.raises(AutotuneError, match=r"not a loopback address.*MLX_AUTOTUNE_TOKEN"):
        server.serve(host, 0, print)


def test_a_port_in_use():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(AutotuneError, match=r"already in use$"),
    ):
        server._listen(*taken.getsockname())


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(AutotuneError, match="the extra `service`"):
        server.serve("127.0.0.1", 0, print)
    with pytest.raises(AutotuneError, match="the extra `cluster`"):
        next(cluster.tune("tcp://127.0.0.1:1", None, {}, None))


def test_with_a_token_only_the_health_check_is_open(tmp_path):
    with (
        serving(tmp_path / "service.db", tmp_path, TOKEN) as service,
        httpx.Client(base_url=service.url, trust_env=False) as stranger,
    ):
        paths = service.http.get("/openapi.json").json()["paths"] | {"/openapi.json": ["get"]}
        for path, methods in paths.items():
            for method in methods:
                for headers in ({}, {"Authorization": f"Bearer {TOKEN}!"}):
                    answer = stranger.request(method, path.format(number=1), headers=headers)
                    assert answer.status_code == (200 if path == "/health" else 401)
        assert stranger.get("/jobs", auth=("anyone", TOKEN)).json() == []
        assert stranger.get("/jobs", headers={"Authorization": b"Basic \xff"}).status_code == 401
        assert service.http.get("/jobs", headers={"Host": "tuner.example"}).status_code == 200
        empty = service.http.get("/").text
        assert f"{service.url}/jobs" in empty and "Bearer $MLX_AUTOTUNE_TOKEN" in empty
        assert "401" in command("pull", service.url, status=2)
        assert "no winners" in command("pull", service.url, MLX_AUTOTUNE_TOKEN=TOKEN)
    assert TOKEN not in service.log.read_text()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
def test_what_another_site_can_send_is_refused(service, headers, status):
    assert service.http.post("/jobs", json=EASY_JOB, headers=headers).status_code == status


def test_a_rebound_name_reads_nothing(service):
    assert service.http.get("/winners", headers={"Host": "rebound.example"}).status_code == 403


def test_a_body_of_no_declared_length_is_limited_too(service):
    chunks = iter([b" " * 2**16] * 17)
    answer = service.http.post(
        "/jobs", content=chunks, headers={"Content-Type": "application/json"}
    )
    assert answer.status_code == 413


def test_a_real_page_cannot_submit(service, tmp_path):
    (tmp_path / "index.html").write_text(f"""<body><script>
        const post = (more) => fetch("{service.url}/jobs",
            {{method: "POST", body: '{{"problems": ["1x2x3"]}}', ...more}});
        Promise.allSettled([
            post({{mode: "no-cors"}}), post({{headers: {{"Content-Type": "application/json"}}}}),
        ]).then((all) => document.body.textContent = all.map((one) => one.status).join())
    </script>""")
    before = len(service.http.get("/jobs").json())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        try:
            page, _ = visit(f"http://127.0.0.1:{site.server_port}/")
        finally:
            site.shutdown()
    # The first request did reach the service.
    assert "fulfilled,rejected" in page
    assert len(service.http.get("/jobs").json()) == before


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nA: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_an_answer_that_trickles_for_ever_is_given_up(monkeypatch, start):
    monkeypatch.setattr(client, "_DEADLINE_SECONDS", 0.5)

    def trickle():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(start)
            while True:
                connection.sendall(b" ")
                time.sleep(0.05)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        with pytest.raises(AutotuneError, match=r"took more than 0\.5 s"):
            Client(f"127.0.0.1:{listener.getsockname()[1]}").report_activity()


@pytest.mark.parametrize(
    "url",
    [
        "",
        "ftp://127.0.0.1",
        "http://[",
        "http://a:hunter2@127.0.0.1",
        "http://a:hunter2/@127.0.0.1",
    ],
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(AutotuneError, match="URL") as caught:
        Client(url)
    assert "hunter2" not in str(caught.value)
