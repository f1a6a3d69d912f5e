"""Implements the HTTP API, which docs/service.md describes."""

import hashlib
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import asdict, replace
from http import HTTPStatus
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Depends, FastAPI, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from autotune import __version__
from autotune.backends.device import Device
from autotune.errors import AutotuneError
from autotune.measure import harness
from autotune.measure.session import Session
from autotune.ops.problem import LARGEST_SIZE
from autotune.report import web_page
from autotune.search import importing
from autotune.service import auth, bodies, protocol
from autotune.service.runner import Runner
from autotune.store import exchange
from autotune.store.codec import device_to_record
from autotune.store.database import Store
from autotune.store.jobs import Job, JobState, QueueFull

_MOST_UPLOADS = 4
# Other programs write to the store too, so an export is cached for a second, or for ten times as
# long as it took to make: a large store may take a tenth of the service's time and no more.
_FRESH_SECONDS, _FRESH_BUILDS, _MOST_CACHED = 1.0, 10, 64
_RETRY = {"Retry-After": "30"}
_EXPORT = {
    "content": {"application/json": {"schema": {"title": exchange.FORMAT, "type": "object"}}}
}

Number = Annotated[int, Path(ge=1, le=LARGEST_SIZE)]
routes = APIRouter(responses={"4XX": {"model": bodies.Error, "description": "Refused"}})


class _Copy(NamedTuple):
    body: bytes
    tag: str
    writes: int
    expires: float


class ExportCache:
    """Keeps each device's export ready, so that many clients cost one reading of the store."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._copies: dict[Device, _Copy] = {}

    def ready(self, device: Device, writes: int) -> _Copy | None:
        """Find a fresh copy. `writes` counts the service's own, which therefore show at once."""
        copy = self._copies.get(device)
        return copy if copy and copy.writes == writes and time.monotonic() < copy.expires else None

    def build(self, device: Device, writes: int) -> _Copy:
        with self._lock:
            if copy := self.ready(device, writes):
                return copy
            began = time.monotonic()
            body = exchange.dumps(self._store.all_entries(device)).encode()
            fresh = max(_FRESH_SECONDS, _FRESH_BUILDS * (time.monotonic() - began))
            if len(self._copies) >= _MOST_CACHED:
                self._copies.clear()
            tag = f'"{hashlib.sha256(body).hexdigest()[:32]}"'
            copy = self._copies[device] = _Copy(body, tag, writes, time.monotonic() + fresh)
            return copy


def create(runner: Runner, token: str | None) -> FastAPI:
    """Build the application. The runner works for as long as it is served."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        runner.start()
        yield
        await run_in_threadpool(runner.stop)

    # FastAPI's own pages of documentation load their scripts from other hosts.
    app = FastAPI(
        title="mlx-autotune",
        version=__version__,
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    app.state.runner, app.state.exports = runner, ExportCache(runner.store)
    app.state.uploads, app.state.needs_token = threading.Semaphore(_MOST_UPLOADS), bool(token)
    app.get("/health")(health)
    # This only declares the token to OpenAPI. The middleware checks it.
    app.include_router(routes, dependencies=[Depends(HTTPBearer(auto_error=False))] * bool(token))
    app.add_middleware(auth.AccessControl, token=token)
    for kind in (HTTPException, RequestValidationError, AutotuneError):
        app.add_exception_handler(kind, _explain)
    return app


async def _explain(request: Request, error: Exception) -> Response:
    """Turn an error into a one-line reply. Any other AutotuneError is the database's fault."""
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            detail = f"the body is not JSON: {first['ctx']['error']} (character {first['loc'][-1]})"
        else:
            detail = f"{'.'.join(map(str, first['loc']))[:200]}: {first['msg']}"
        error = HTTPException(422, detail)
    elif isinstance(error, QueueFull):
        error = HTTPException(HTTPStatus.TOO_MANY_REQUESTS, str(error), _RETRY)
    elif not isinstance(error, HTTPException):
        error = HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, str(error), _RETRY)
    return auth.error_response(error, request.headers)


@contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except AutotuneError as error:
        raise HTTPException(422, str(error)) from None


async def _runner(request: Request) -> Runner:
    runner: Runner = request.app.state.runner
    return runner


Ours = Annotated[Runner, Depends(_runner)]


async def health() -> dict[str, str]:
    """Answer once the service is ready. It needs no token."""
    return {"status": "ok"}


@routes.get("/", response_class=HTMLResponse)
def report(
    request: Request,
    runner: Ours,
    job: Annotated[int | None, Query(ge=1, le=LARGEST_SIZE)] = None,
    live: bool = True,
) -> Any:
    """Show the report with the jobs, or one job's page. It reloads by itself while `live`."""
    found = runner.queue.jobs() if job is None else [_find(runner, job)]
    jobs = [replace(each, note=runner.note(each)) for each in found]
    url = str(request.base_url).rstrip("/")
    service = web_page.Service(url, request.app.state.needs_token, jobs, live)
    if job is None:
        text = web_page.render(runner.store, runner.backend, service=service)
    else:
        text = web_page.render_job(runner.store, service)
    return HTMLResponse(text, headers={"X-Frame-Options": "DENY", "Cache-Control": "no-store"})


@routes.get("/device")
async def device(runner: Ours) -> bodies.Chip:
    """Name the kind of device that this service tunes."""
    return bodies.Chip(**device_to_record(runner.backend.device))


@routes.post("/jobs", status_code=HTTPStatus.ACCEPTED, responses={200: {"description": "Merged"}})
def submit(submission: bodies.Submission, runner: Ours, response: Response) -> bodies.JobDetail:
    """Queue a workload. If an open job has all its problems already, that job is the answer."""
    if submission.device and submission.device.value() != runner.backend.device:
        message = f"this service tunes {runner.backend.device}, not {submission.device.value()}"
        raise HTTPException(HTTPStatus.CONFLICT, message)
    with _as_bad_input():
        wanted = submission.job(runner.backend)
    job, new = runner.queue.add(wanted, protocol.MOST_OPEN_JOBS)
    response.status_code = HTTPStatus.ACCEPTED if new else HTTPStatus.OK
    response.headers["Location"] = f"jobs/{job.id}"
    runner.wake()
    return _detail(runner, job)


@routes.get("/jobs")
def list_jobs(runner: Ours) -> list[bodies.JobSummary]:
    """List this kind of device's jobs, newest first."""
    return [bodies.JobSummary.of(job, runner.note(job)) for job in runner.queue.jobs()[::-1]]


@routes.get("/jobs/{number}")
def get_job(number: Number, runner: Ours) -> bodies.JobDetail:
    """Get a job's state, with its results so far."""
    return _detail(runner, _find(runner, number))


@routes.delete("/jobs/{number}")
def cancel(number: Number, runner: Ours) -> bodies.JobDetail:
    """Stop a job. Its finished problems stay stored, and a closed job stays as it is."""
    job = runner.queue.change(number, lambda job: job.open, state=JobState.CANCELLED, note="")
    runner.wake()
    return _detail(runner, job or _find(runner, number))


def _find(runner: Runner, number: int) -> Job:
    if job := runner.queue.get(number):
        return job
    raise HTTPException(HTTPStatus.NOT_FOUND, f"there is no job {number}")


def _detail(runner: Runner, job: Job) -> bodies.JobDetail:
    return bodies.JobDetail.of(job, runner.note(job), results=list(job.results.values()))


@routes.post("/activity", status_code=HTTPStatus.NO_CONTENT)
async def activity(user: bodies.Seat, runner: Ours) -> None:
    """Say that a program is using a device. If it is this service's, timings are distrusted."""
    if user.seat == protocol.seat():
        runner.activity.note()


@routes.get("/winners", responses={200: _EXPORT, 304: {"description": "The ETag is current"}})
async def fetch_winners(
    request: Request, runner: Ours, query: Annotated[bodies.ChipQuery, Query()]
) -> Response:
    """Export a device's winners. Give all four fields, or none for the service's own."""
    with _as_bad_input():
        wanted = query.value() or runner.backend.device, runner.writes
    cache: ExportCache = request.app.state.exports
    copy = cache.ready(*wanted) or await run_in_threadpool(cache.build, *wanted)
    if request.headers.get("if-none-match") == copy.tag:
        return Response(status_code=HTTPStatus.NOT_MODIFIED, headers={"ETag": copy.tag})
    return Response(copy.body, headers={"ETag": copy.tag}, media_type="application/json")


@routes.post("/winners", openapi_extra={"requestBody": {**_EXPORT, "required": True}})
async def upload_winners(request: Request, runner: Ours) -> bodies.Merged:
    """Merge an export by import's rules. Winners for the service's device are verified first."""
    uploads, body = request.app.state.uploads, bytearray()
    with ExitStack() as held:

        def take_a_place() -> None:
            if not uploads.acquire(blocking=False):
                message = f"{_MOST_UPLOADS} uploads are in progress already"
                raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS, message, _RETRY)
            held.callback(uploads.release)

        # The places bound memory, so a client that has sent little holds none.
        async for piece in request.stream():
            if len(body) <= protocol.MOST_BODY_BYTES < len(body) + len(piece):
                take_a_place()
            body += piece
        if len(body) <= protocol.MOST_BODY_BYTES:
            take_a_place()
        return await run_in_threadpool(_adopt, runner, bytes(body))


def _adopt(runner: Runner, body: bytes) -> bodies.Merged:
    with _as_bad_input():
        export = exchange.loads(body)
        ours = [winner for winner in export.winners if winner.device == runner.backend.device]
        for winner in ours:
            protocol.check_shape(winner.problem, runner.backend)
    with (
        runner.device_lock if ours else nullcontext(),
        Session(harness.for_backend(runner.backend)) as session,
    ):
        result = importing.adopt(session, runner.store, export)
    runner.writes += 1
    refused = list(result.refused)
    return bodies.Merged(**asdict(result.merged), confirmed=result.confirmed, refused=refused)
