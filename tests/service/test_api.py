import json
import re
import socket
from dataclasses import replace

import psutil
import pytest

from autotune import backends
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.results import Config, State
from autotune.service import protocol
from autotune.service.bodies import Submission
from autotune.service.protocol import is_running
from autotune.store import exchange
from autotune.store.codec import device_to_record
from autotune.store.snapshot import read_entries
from tests.browser import visit
from tests.service.running import EASY, EASY_JOB, ENDLESS_JOB, command, on_a_cpu, until
from tests.store.samples import OTHER, winner
from tests.winners import made_up

JSON = {"Content-Type": "application/json"}


@on_a_cpu
def test_a_job_is_tuned_shown_and_pulled(service, db):
    number = service.submit(EASY_JOB)
    (result,) = service.wait(number, "done")["results"]
    assert result["kernel"] != "stock" and result["low"] > 1.03
    (tuned,) = (
        w for w in exchange.loads(service.http.get("/winners").content).winners if w.problem == EASY
    )
    assert tuned.speedup == result["speedup"]

    (again,) = service.wait(service.submit(EASY_JOB), "done")["results"]
    assert (again["note"], again["created"]) == ("already tuned", result["created"])

    assert "confirmed for this device" in command("pull", service.url)
    assert tuned in read_entries(db, tuned.device)

    page = service.http.get(f"/?job={number}").text
    assert "Estimated time saved" in page and result["kernel"] in page and "1 of 1 problems" in page


def test_a_job_counts_what_was_tuned_and_says_why_the_rest_was_not(service):
    shapes = ["3x640x512", "5x768x512", "7x896x512"]
    number = service.submit({"problems": shapes, "budget": 0.001})
    job = service.wait(number, "done")
    assert (job["finished"], job["tuned"]) == (3, 0) and "not tuned: the budget" in job["note"]
    row = service.http.get("/").text.partition(f"Job {number}</a>")[2].partition("</tr>")[0]
    assert ">incomplete<" in row and "0 of 3" in row and "the budget" in row
    page = service.http.get(f"/?job={number}").text
    assert all(shape in page for shape in shapes) and page.count(">not tuned<") == 3
    assert 'href="./"' in page


def test_the_running_job_is_listed_first_and_the_page_reloads(service):
    running = service.submit(ENDLESS_JOB)
    service.wait(running, "running")
    for n in range(1, 25):
        service.submit({"problems": [[1, n, 9]]})
    page = service.http.get("/").text
    assert re.search(r"\?job=(\d+)", page)[1] == str(running)
    assert '"refresh" content="5"' in page
    assert "refresh" not in service.http.get("/?live=false").text


def test_a_merged_workload_keeps_its_own_calls(service):
    service.submit(ENDLESS_JOB)

    def posted(**calls):
        rows = [{"shape": f"1x{name[1:]}x8", "calls": count} for name, count in calls.items()]
        return service.submit({"problems": rows})

    (number,) = {posted(n16=1000, n24=50), posted(n16=7), posted(n16=7)}
    page = service.http.get(f"/?job={number}").text
    assert ">1,000 / 7<" in page and ">50 / 0<" in page and "merged from 2 workloads" in page


def test_a_browser_gets_an_error_as_a_page(service):
    page, _ = visit(f"{service.url}/?job=99999")
    assert "<p>There is no job 99999.</p>" in page and '<a href="/">' in page


@pytest.mark.parametrize("waits", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_stalled_uploads_block_nobody_and_are_dropped(service, waits):
    head = "POST /winners HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    address = service.http.base_url.host, service.http.base_url.port
    stalled = [socket.create_connection(address, timeout=60) for _ in range(6)]
    for connection in stalled:
        connection.sendall(f"{head}Content-Length: 99\r\n\r\n{{".encode())
    assert service.http.post("/winners", content=exchange.dumps([]), headers=JSON).is_success
    for connection in stalled[1:]:
        connection.close()
    with stalled[0]:
        if waits:
            assert stalled[0].recv(12) == b"HTTP/1.1 408"
    assert "Traceback" not in service.log.read_text()


def test_a_browser_shows_the_jobs(service):
    number = service.submit({"problems": ["1x8x8"], "trials": 1})
    service.http.delete(f"/jobs/{number}")
    page, console = visit(service.url)
    assert f'href="?job={number}"' in page and "cancelled" in page
    assert console == []


def test_duplicates_merge_jobs_take_turns_and_cancelling_stops_the_work(service):
    first = service.submit(ENDLESS_JOB)
    same_range = service.http.post("/jobs", json={"problems": ["500x2048x4096"]})
    assert (same_range.status_code, same_range.json()["id"]) == (200, first)
    other = service.http.post("/jobs", json=ENDLESS_JOB | {"retune": True})
    assert other.status_code == 202

    service.wait(first, "running")
    family = psutil.Process(service.process.pid)
    (searcher,) = until(lambda: [child for child in family.children() if child.children()])
    workers = [searcher, *searcher.children()]
    assert service.http.delete(other.headers["Location"]).json()["state"] == "cancelled"
    assert service.http.get(f"/jobs/{first}").json()["state"] == "running"
    assert service.http.delete(f"/jobs/{first}").json()["state"] == "cancelled"
    until(lambda: not any(is_running(worker.pid) for worker in workers))
    assert service.http.get(f"/jobs/{first}").json()["state"] == "cancelled"


def test_a_fused_problem_brings_its_parts(service):
    service.submit(ENDLESS_JOB)
    fused = Matmul(2, 96, 64, group=(64, 32), epilogue=Epilogue(activation="relu"))
    recording = {"format": "mlx-autotune-workload", "version": 1}
    job = service.http.post("/jobs", json=recording | {"problems": [fused.to_record()]}).json()
    assert (job["state"], job["total"]) == ("queued", 3)


def test_the_queue_has_a_limit(service):
    service.submit(ENDLESS_JOB)
    for n in range(1, protocol.MOST_OPEN_JOBS):
        service.submit({"problems": [[1, n, 8]]})
    full = service.http.post("/jobs", json={"problems": ["2x2x2"]})
    assert (full.status_code, "Retry-After" in full.headers) == (429, True)
    assert service.http.post("/jobs", json={"problems": ["1x1x8"]}).status_code == 200


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ('{"problems": [', 422, "not JSON: Expecting value (character 14)"),
        ("[" * 100_000, 400, "parsing"),
        ("[]", 422, "body"),
        ({"problems": []}, 422, "at least 1"),
        ({"problems": ["1x1x1"] * 1001}, 422, "at most 1000"),
        ({"problems": ["1x1x1", "0x1x1"]}, 422, "problem 2"),
        ({"problems": [None]}, 422, "problem 1"),
        ({"problems": ["\ud800"]}, 422, "problem 1"),
        ({"problems": [{"m": 1, "n": 1, "k": 1, "calls": -1}]}, 422, "calls"),
        ({"problems": [{"m": 1, "n": 1, "k": 1, "dtype": "int8"}]}, 422, "int8"),
        ({"problems": [[1, 1, 2**20 + 1]]}, 422, "limit of 1,048,576"),
        ({"problems": ["32768x32768x32768"]}, 422, "FLOPs"),
        ({"problems": [[1, 2**20, 2**20]]}, 422, "too big for memory"),
        ('{"problems": ["1x1x1"], "budget": NaN}', 422, "budget"),
        ({"problems": ["1x1x1"], "dtype": "float16"}, 422, "dtype"),
        ({"problems": ["1x1x1"], "device": device_to_record(OTHER)}, 409, "not Test GPU"),
        (" " * (2**20 + 1), 413, "1 MiB"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_a_bad_job_is_refused_in_a_line(service, body, status, cause):
    before = len(service.http.get("/jobs").json())
    text = body if isinstance(body, str) else json.dumps(body)
    response = service.http.post("/jobs", content=text, headers=JSON)
    assert response.status_code == status and cause in response.json()["detail"]
    assert len(service.http.get("/jobs").json()) == before


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/jobs/99999", 404),
        (f"/jobs/{2**70}", 422),
        ("/?job=99999", 404),
        ("/winners?cores=2", 422),
    ],
)
def test_a_bad_path(service, path, status):
    assert service.http.get(path).status_code == status


def test_uploads_follow_the_rules_of_import(service):
    good = made_up(Matmul(2, 64, 64, "float16"), "upcast")
    illegal = made_up(Matmul(2, 64, 1), "split_k", parts=4)
    foreign = winner(device=OTHER, config=Config("upcast"))
    text = exchange.dumps([good, illegal, foreign])
    tag = service.http.get("/winners").headers["ETag"]
    merged = service.http.post("/winners", content=text, headers=JSON).json()
    assert (merged["added"], merged["confirmed"], len(merged["refused"])) == (3, 1, 1)

    ours = service.http.get("/winners", headers={"If-None-Match": tag})
    assert {good, replace(illegal, state=State.UNCONFIRMED)} <= {
        *exchange.loads(ours.content).winners
    }
    unchanged = service.http.get("/winners", headers={"If-None-Match": ours.headers["ETag"]})
    assert unchanged.status_code == 304
    theirs = service.http.get("/winners", params=device_to_record(OTHER))
    assert exchange.loads(theirs.content).winners == (replace(foreign, state=State.UNCONFIRMED),)

    altered = service.http.post("/winners", content=text.replace("upcast", "evil"), headers=JSON)
    assert altered.status_code == 422 and "evil" in altered.json()["detail"]


def test_openapi_names_every_route(service):
    paths = service.http.get("/openapi.json").json()["paths"]
    assert {*paths} == {
        "/",
        "/health",
        "/device",
        "/jobs",
        "/jobs/{number}",
        "/activity",
        "/winners",
    }


def test_a_job_keeps_an_expert_products_top_k():
    row = {"op": "gather_mm", "m": 8, "n": 64, "k": 64, "experts": 4, "top_k": 2}
    job = Submission(problems=[row]).job(backends.current())
    assert [problem.step_tokens for problem, _ in job.rows] == [4]
