"""Time and peak memory of importing made-up entries into a new SQLite file, and what they
cost another device's start-up.

    python benchmarks/import_scale.py [ENTRIES ...]
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from autotune.backends.device import Device, Environment
from autotune.ops.matmul.problem import Matmul
from autotune.results import Config, Entry, State, Status, Trial
from autotune.store.database import open_store
from autotune.store.documents import write_text
from autotune.store.exchange import dumps, read_export
from autotune.store.snapshot import read_entries

DEVICE = Device("cpu", "Made-up CPU", "x86_64", 8)
ENVIRONMENT = Environment("0.32.5", "Linux 6", blas="openblas")


def write(path, kind, count):
    def shared(index):
        problem = Matmul(1 + index % 16, 64 * (1 + index // 16), 4096)
        return DEVICE, ENVIRONMENT, problem, Config.of("split_k", {"parts": 4}), "0123456789abcdef"

    def figures(index, number):
        return [(1 + index + offset) / 7 for offset in range(number)]

    if kind == "winners":
        text = dumps(Entry(*shared(i), State.UNCONFIRMED, *figures(i, 6)) for i in range(count))
    else:
        text = dumps([], (Trial(*shared(i), Status.OK, *figures(i, 3)) for i in range(count)))
    write_text(path, text)


def measure(path, database):
    start = time.perf_counter()
    contents = read_export(path)
    with open_store(database) as store:
        store.merge(contents.winners, contents.trials)
    imported = time.perf_counter()
    read_entries(database, replace(DEVICE, name="Another CPU"))
    looked_up = time.perf_counter()
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return imported - start, peak, looked_up - imported


def apart(function, *arguments):
    """Each step has a new process, so that its peak is its own."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    print("| Entries | File | Import | Peak memory | Same file again | Another device's look-up |")
    for count in map(int, sys.argv[1:] or (25_000, 50_000, 100_000)):
        for kind in ("winners", "trials"):
            with tempfile.TemporaryDirectory() as folder:
                path, database = Path(folder, "export.json"), Path(folder, "tuning.db")
                apart(write, path, kind, count)
                seconds, peak, look_up = apart(measure, path, database)
                again, _, _ = apart(measure, path, database)
                print(
                    f"| {count:,} {kind} | {path.stat().st_size / 1e6:.0f} MB | {seconds:.1f} s "
                    f"| {peak / 1e6:.0f} MB | {again:.1f} s | {look_up * 1e3:.1f} ms |"
                )


if __name__ == "__main__":
    main()
