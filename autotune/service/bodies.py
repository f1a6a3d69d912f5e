"""Defines the bodies of requests and replies, as OpenAPI describes them."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from autotune.backends.backend import Backend
from autotune.backends.device import Device
from autotune.errors import AutotuneError
from autotune.ops.problem import LARGEST_SIZE, Problem
from autotune.search import order
from autotune.service import protocol
from autotune.store import codec, decoding, documents
from autotune.store.jobs import Job, JobState
from autotune.workloads.rows import as_problem

Text = Annotated[str, Field(max_length=codec.LONGEST_TEXT, pattern=r"^[^\x00]*$")]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Chip(Body):
    """A kind of device, with the fields of an export."""

    backend: Text
    device: Text
    architecture: Text
    cores: int = Field(ge=0, le=LARGEST_SIZE)

    def value(self) -> Device:
        return Device(self.backend, self.device, self.architecture, self.cores)


class ChipQuery(Body):
    """The same fields in a query: all of them, or none."""

    backend: Text | None = None
    device: Text | None = None
    architecture: Text | None = None
    cores: int | None = Field(None, ge=0, le=LARGEST_SIZE)

    def value(self) -> Device | None:
        given = self.model_dump(exclude_none=True)
        if given and given.keys() != set(codec.DEVICE):
            raise AutotuneError(f"name a device with all of {', '.join(codec.DEVICE)}")
        return Chip(**given).value() if given else None


class Submission(Body):
    """A workload to tune. A recording can be posted unchanged."""

    problems: list[Any] = Field(
        min_length=1,
        max_length=protocol.MOST_PROBLEMS,
        description='Each is "MxNxK", [m, n, k], or an object with the columns of a workload.',
        examples=[["4x4096x4096", {"m": 1, "n": 4096, "k": 4096, "bits": 4, "calls": 64}]],
    )
    budget: float | None = Field(None, gt=0, allow_inf_nan=False, description="Seconds a pass.")
    trials: int | None = Field(None, ge=1, le=protocol.MOST_TRIALS)
    retune: bool = False
    device: Chip | None = Field(None, description="Refuse the job on any other kind of device.")
    format: Literal["mlx-autotune-workload"] | None = None
    version: int = Field(1, ge=1, le=documents.RECORDING_VERSION)

    def job(self, backend: Backend) -> Job:
        """Make the job: one problem for each entry that the workload needs, with its calls."""
        calls: Counter[Problem] = Counter()
        by_key: Counter[str] = Counter()
        for number, entry in enumerate(self.problems, 1):
            with decoding.within(f"problem {number}"):
                problem, count = as_problem(entry), _calls(entry)
                protocol.check_shape(problem, backend)
            calls[problem] += count
            by_key[problem.key] += count
        problems = {
            problem.key: problem.to_workload_row(by_key[problem.key])
            for problem in order.ordered(calls)
        }
        return Job({"budget": self.budget, "trials": self.trials, "retune": self.retune}, problems)


def _calls(entry: object) -> int:
    count = entry.get("calls", 1) if isinstance(entry, Mapping) else 1
    if type(count) is not int or not 1 <= count <= codec.LARGEST_COUNT:
        wanted = f"a whole number from 1 to {codec.LARGEST_COUNT}"
        raise AutotuneError(f"calls must be {wanted}, not {count!r:.80}")
    return count


class JobSummary(BaseModel):
    id: int
    state: JobState
    created: str
    total: int = Field(description="Problems, the parts of fused ones included.")
    finished: int
    tuned: int = Field(description="The finished problems that have an entry.")
    note: str = Field(description="What it is doing, or why problems are not tuned.")
    retry_at: str | None = Field(
        description="When spoiled timings are next tried, at the earliest."
    )

    @classmethod
    def of(cls, job: Job, note: str, **more: Any) -> Self:
        return cls(
            id=job.id,
            state=job.state,
            created=job.created,
            total=len(job.problems),
            finished=len(job.results),
            tuned=job.tuned,
            note=note,
            retry_at=job.retry_at,
            **more,
        )


class JobDetail(JobSummary):
    results: list[dict[str, Any]] = Field(description="As `tune --json` prints them.")


class Seat(Body):
    seat: Text = Field(description="The host's name and the card's number, as HOST/0.")


class Merged(BaseModel):
    added: int
    replaced: int
    kept: int
    trials_added: int
    confirmed: int = Field(description="Winners that are confirmed for the service's device.")
    refused: list[str] = Field(description="Those that failed their check, with the cause.")


class Error(BaseModel):
    detail: str
