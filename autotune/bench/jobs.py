"""Defines the uses of a model that are timed: decoding, sampling, drafts, batches and prompts."""

from dataclasses import dataclass

from autotune.errors import AutotuneError
from autotune.lm.verdicts import SHORT_CONTEXT
from autotune.ops.fields import check_size
from autotune.workloads.values import clean, whole_number

# The size of each job on a machine that is fast and large enough for it.
FULL_SIZES = {"decode": 1, "sampled": 1, "verify": 4, "batch": 4, "prompt": 2048, "long": 16384}
_TITLES = {
    "sampled": "sampled decode",
    "verify": "verify {:,} tokens",
    "batch": "batch of {:,}",
    "prompt": "prompt of {:,}",
}


@dataclass(frozen=True, slots=True)
class Job:
    """One use of a model.

    Attributes:
        size: Its tokens or sequences, or for `long` its context. None suits the machine.
        cached: The tokens in the cache at the start of any job but `prompt` and `long`.
        kv_bits: The bits of its cache, if that is quantized.
    """

    name: str
    size: int | None = None
    cached: int = SHORT_CONTEXT
    kv_bits: int | None = None

    def __post_init__(self) -> None:
        if self.name not in FULL_SIZES:
            raise AutotuneError(f"unknown job {self.name!r}; choose from {', '.join(FULL_SIZES)}")
        if self.size is not None:
            check_size(f"the size of {self.name}", self.size)
        if FULL_SIZES[self.name] == 1 and self.size not in (None, 1):
            raise AutotuneError(f"{self.name} takes no size; long=N decodes after N tokens")

    @property
    def full_size(self) -> int:
        return self.size or FULL_SIZES[self.name]

    @property
    def m(self) -> int:
        """The tokens that one step takes in."""
        return 1 if self.name == "long" else self.full_size

    @property
    def shape(self) -> tuple[int, int]:
        """A step's sequences, and its tokens in each."""
        return (self.m, 1) if self.name == "batch" else (1, self.m)

    @property
    def context(self) -> int:
        """The tokens in the cache before the first step."""
        return {"prompt": 0, "long": max(self.full_size, self.cached)}.get(self.name, self.cached)

    def __str__(self) -> str:
        after = f" after {self.context:,}" * (self.context > SHORT_CONTEXT)
        cache = f", {self.kv_bits}-bit cache" if self.kv_bits else ""
        return _TITLES.get(self.name, "decode").format(self.m) + after + cache


def choose(
    text: str | None, ms: list[int] | None, context: int | None = None, kv_bits: int | None = None
) -> list[Job]:
    """List a job for each M, and those in a text such as `decode,long=32768`; or else all.

    A `context` is the size of `long`, and adds that job if it is missing.
    """
    chosen: list[tuple[str, int | None]] = []
    if text is None and ms is None:
        chosen += dict.fromkeys(FULL_SIZES).items()
    chosen += [("decode", None) if m == 1 else ("verify", m) for m in ms or ()]
    for part in () if text is None else text.split(","):
        name, sized, size = part.partition("=")
        chosen.append((clean(name), whole_number("a job's size", size) if sized else None))
    if context:
        chosen = [job for job in chosen if job != ("long", None)] + [("long", context)]
    return [Job(name, size, kv_bits=kv_bits) for name, size in dict.fromkeys(chosen)]
