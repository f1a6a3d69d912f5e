"""Records which products a program calls, and how often."""

import atexit
import os
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from autotune.dispatch import dispatcher
from autotune.dispatch.state import Tally
from autotune.errors import AutotuneError
from autotune.ops.problem import Problem
from autotune.patching import hooks, process_end
from autotune.patching.recorder import Recorder, problems
from autotune.store.documents import write_recording

__all__ = ["Counts", "begin", "meter", "problems", "record", "totals"]

Counts = dict[Problem | str, Tally]


meter = dispatcher.meter
# Those of the `record` calls that are open.
_recorders: list[Recorder] = []


def totals(counts: Counts) -> tuple[int, int]:
    """Tuned and untuned calls. A fused call with no winner counts only as the calls it became."""
    whole = (t for s, t in counts.items() if isinstance(s, str) or not s.parts)
    return sum(t.tuned for t in counts.values()), sum(t.fallback for t in whole)


def record(path: str | os.PathLike[str]) -> AbstractContextManager[object]:
    """Save the shape and call count of every product from now on, for `tune --workload`.

    Use it in a `with` statement, or call it once to record until the process ends. Meanwhile MLX
    is patched. No data is saved.
    """
    if not isinstance(path, str | os.PathLike):
        raise AutotuneError(f"record needs the path of a file, not {type(path).__name__}")
    recorder, stack = Recorder(begin(path)), ExitStack()
    _recorders.append(recorder)

    @stack.callback
    def save() -> None:
        atexit.unregister(stack.close)
        if recorder in _recorders:
            _recorders.remove(recorder)
            recorder.save(even_if_empty=True)

    stack.enter_context(hooks.counting())
    atexit.register(stack.close)
    return stack


def _carry_on_in_child() -> None:
    """A forked worker adds its own calls to each recording that was open."""
    _recorders[:] = [Recorder(earlier.file) for earlier in _recorders if earlier.file.is_file()]
    for recorder in _recorders:
        process_end.call_at_end(recorder.save)


os.register_at_fork(after_in_child=_carry_on_in_child)


def begin(path: str | os.PathLike[str]) -> Path:
    """Start an empty recording, so that a bad path is reported before the work and not after."""
    file = Path(path).expanduser().absolute()
    if not (file.is_fifo() or file.is_char_device()):
        write_recording(file, {})
    return file
