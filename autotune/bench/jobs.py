"""The things that users ask of a model, each of which `bench --model` times by itself."""

from dataclasses import dataclass

from autotune.errors import AutotuneError
from autotune.ops.fields import check_size
from autotune.workloads.values import clean, whole_number

# The size of each job on a machine that is fast and large enough for it.
FULL_SIZES = {"decode": 1, "verify": 4, "batch": 4, "prompt": 2048, "long": 16384}
_TITLES = {
    "decode": "decode",
    "verify": "verify {:,} tokens",
    "batch": "batch of {:,}",
    "prompt": "prompt of {:,}",
    "long": "decode after {:,}",
}


@dataclass(frozen=True, slots=True)
class Job:
    """A use of a model. `size` is its tokens, sequences or context, and None suits the machine."""

    name: str
    size: int | None = None

    def __post_init__(self) -> None:
        if self.name not in FULL_SIZES:
            raise AutotuneError(f"unknown job {self.name!r}; choose from {', '.join(FULL_SIZES)}")
        if self.size is not None:
            check_size(f"the size of {self.name}", self.size)
        if self.name == "decode" and self.size not in (None, 1):
            raise AutotuneError("decode takes no size; long=N decodes after N tokens")

    @property
    def full_size(self) -> int:
        return self.size or FULL_SIZES[self.name]

    @property
    def m(self) -> int:
        """The tokens that one step takes in."""
        return 1 if self.name == "long" else self.full_size

    def __str__(self) -> str:
        return _TITLES[self.name].format(self.full_size)


def choose(text: str | None, ms: list[int] | None) -> list[Job]:
    """The jobs in a list such as `decode,long=32768`, after a step of each M; or else all five."""
    if text is None and ms is None:
        return [Job(name) for name in FULL_SIZES]
    jobs = [Job("decode") if m == 1 else Job("verify", m) for m in ms or ()]
    for part in () if text is None else text.split(","):
        name, sized, size = part.partition("=")
        jobs.append(Job(clean(name), whole_number("a job's size", size) if sized else None))
    return list(dict.fromkeys(jobs))
