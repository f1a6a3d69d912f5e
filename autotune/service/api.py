"""The HTTP API. docs/service.md describes it."""

import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import asdict
from http import HTTPStatus
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from autotune.errors import AutotuneError
from autotune.measure import harness
from autotune.measure.session import Session
from autotune.ops.problem import LARGEST_SIZE
from autotune.report import page
from autotune.search import importing
from autotune.service import auth, protocol, schemas
from autotune.service.export_cache import ExportCache
from autotune.service.runner import Runner, workload_of
from autotune.store import imports
from autotune.store.jobs import Job, JobState, QueueFull
from autotune.store.records import device_to_dict

_MOST_UPLOADS = 4
_RETRY = {"Retry-After": "30"}
_EXPORT = {"content": {"application/json": {"schema": {"title": imports.FORMAT, "type": "object"}}}}

Number = Annotated[int, Path(ge=1, le=LARGEST_SIZE)]
routes = APIRouter(responses={"4XX": {"model": schemas.Error, "description": "Refused"}})


def create(runner: Runner, token: str | None) -> FastAPI:
    """The application. The runner works for as long as it is served."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        runner.start()
        yield
        await run_in_threadpool(runner.stop)

    # FastAPI's own pages of documentation load their scripts from other hosts.
    app = FastAPI(
        title="mlx-autotune",
        version=version("mlx-autotune"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    app.state.runner, app.state.shelf = runner, ExportCache(runner.store)
    app.state.uploads = threading.Semaphore(_MOST_UPLOADS)
    app.get("/health")(health)
    # This only declares the token to OpenAPI. The guard checks it.
    app.include_router(routes, dependencies=[Depends(HTTPBearer(auto_error=False))] * bool(token))
    app.add_middleware(auth.Guard, token=token)
    for kind in (HTTPException, RequestValidationError, AutotuneError):
        app.add_exception_handler(kind, _explain)
    return app


async def _explain(_: Request, error: Exception) -> Response:
    """Every refusal is one line. What is left of AutotuneError here is the database's fault."""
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
    return auth.error_response(error)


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
    """Answers once the service is ready. It needs no token."""
    return {"status": "ok"}


@routes.get("/", response_class=HTMLResponse)
def report(runner: Ours, job: Annotated[int | None, Query(ge=1, le=LARGEST_SIZE)] = None) -> Any:
    """The report, with the jobs. With `job`, it estimates the time saved for that workload."""
    workload = None if job is None else workload_of(_find(runner, job))
    jobs = [summary.model_dump() for summary in list_jobs(runner)]
    text = page.render(runner.store, runner.backend, workload, jobs)
    return HTMLResponse(text, headers={"X-Frame-Options": "DENY", "Cache-Control": "no-store"})


@routes.get("/device")
async def device(runner: Ours) -> schemas.Chip:
    """The kind of device that this service tunes."""
    return schemas.Chip(**device_to_dict(runner.backend.device))


@routes.post("/jobs", status_code=HTTPStatus.ACCEPTED, responses={200: {"description": "Merged"}})
def submit(submission: schemas.Submission, runner: Ours, response: Response) -> schemas.JobDetail:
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
def list_jobs(runner: Ours) -> list[schemas.JobSummary]:
    """This kind of device's jobs, newest first."""
    return [schemas.JobSummary.of(job, runner.doing(job)) for job in runner.queue.jobs()[::-1]]


@routes.get("/jobs/{number}")
def follow(number: Number, runner: Ours) -> schemas.JobDetail:
    """A job's state, with its results so far."""
    return _detail(runner, _find(runner, number))


@routes.delete("/jobs/{number}")
def cancel(number: Number, runner: Ours) -> schemas.JobDetail:
    """Stop a job. Its finished problems stay stored, and a closed job stays as it is."""
    job = runner.queue.change(number, lambda job: job.open, state=JobState.CANCELLED, note="")
    runner.wake()
    return _detail(runner, job or _find(runner, number))


def _find(runner: Runner, number: int) -> Job:
    if job := runner.queue.get(number):
        return job
    raise HTTPException(HTTPStatus.NOT_FOUND, f"there is no job {number}")


def _detail(runner: Runner, job: Job) -> schemas.JobDetail:
    return schemas.JobDetail.of(job, runner.doing(job), results=list(job.results.values()))


@routes.post("/activity", status_code=HTTPStatus.NO_CONTENT)
async def activity(user: schemas.Seat, runner: Ours) -> None:
    """Say that a program is using a device. If it is this service's, timings are distrusted."""
    if user.seat == protocol.seat():
        runner.activity.note()


@routes.get("/winners", responses={200: _EXPORT, 304: {"description": "The ETag is current"}})
async def fetch_winners(
    request: Request, runner: Ours, query: Annotated[schemas.ChipQuery, Query()]
) -> Response:
    """A device's winners as an export. Give all four fields, or none for the service's own."""
    with _as_bad_input():
        wanted = query.value() or runner.backend.device, runner.stored
    shelf: ExportCache = request.app.state.shelf
    copy = shelf.ready(*wanted) or await run_in_threadpool(shelf.build, *wanted)
    if request.headers.get("if-none-match") == copy.tag:
        return Response(status_code=HTTPStatus.NOT_MODIFIED, headers={"ETag": copy.tag})
    return Response(copy.body, headers={"ETag": copy.tag}, media_type="application/json")


@routes.post("/winners", openapi_extra={"requestBody": {**_EXPORT, "required": True}})
async def upload_winners(request: Request, runner: Ours) -> schemas.Merged:
    """Merge an export by import's rules. Winners for the service's device are verified first."""
    uploads = request.app.state.uploads
    if not uploads.acquire(blocking=False):
        message = f"{_MOST_UPLOADS} uploads are in progress already"
        raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS, message, _RETRY)
    try:
        return await run_in_threadpool(_adopt, runner, await request.body())
    finally:
        uploads.release()


def _adopt(runner: Runner, body: bytes) -> schemas.Merged:
    with _as_bad_input():
        export = imports.loads(body)
        ours = [winner for winner in export.winners if winner.device == runner.backend.device]
        for winner in ours:
            protocol.check_shape(winner.problem, runner.backend)
    with (
        runner.turn if ours else nullcontext(),
        Session(harness.for_backend(runner.backend)) as session,
    ):
        result = importing.adopt(session, runner.store, export)
    runner.stored += 1
    refused = list(result.refused)
    return schemas.Merged(**asdict(result.merged), confirmed=result.confirmed, refused=refused)
