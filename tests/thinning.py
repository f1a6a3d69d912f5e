"""Shortens the quick run: in the costly files, each test runs only some of its cases.

`--all` runs every case, and so does naming a file, a keyword or a marker.
"""

from collections import defaultdict
from math import ceil
from zlib import crc32

# Under tests/, the files whose cases each compile a kernel, capture a model or start a Python.
# Each of their tests keeps one case in so many.
ONE_IN = {
    "append/test_kernels.py": 3,
    "attention/test_kernels.py": 3,
    "attention/test_models.py": 3,
    "cuda/test_kernels.py": 4,
    "cuda/test_stacks.py": 3,
    "experts/test_cuda.py": 4,
    "experts/test_router.py": 3,
    "lm/test_architectures.py": 2,
    "lm/test_caches.py": 4,
    "lm/test_feed_forward.py": 2,
    "lm/test_frontends.py": 2,
    "lm/test_generators.py": 2,
    "lm/test_guards.py": 3,
    "lm/test_pages.py": 3,
    "lm/test_rehearsal.py": 2,
    "lm/test_server.py": 6,
    "lm/test_strategies.py": 2,
    "metal/test_experts.py": 3,
    "metal/test_kernels.py": 4,
    "metalsim_checks/test_behaviour.py": 4,
    "metalsim_checks/test_faults.py": 4,
    "metalsim_checks/test_mlx_kernels.py": 4,
    "mixers/test_kernels.py": 3,
    "mixers/test_models.py": 2,
    "models/test_run.py": 3,
    "sampling/test_kernels.py": 3,
    "search/test_interruptions.py": 2,
    "search/test_tuner.py": 2,
    "store/test_faults.py": 2,
    "store/test_waits.py": 2,
    "test_digests.py": 3,
    "test_known_faults.py": 3,
}


def left_out(items):
    """List the cases that the quick run does without. They are the same in every run."""
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    found = []
    for test, alike in cases.items():
        one_in = ONE_IN.get(test.partition("::")[0].removeprefix("tests/"), 1)
        # Every n-th case would meet the same value of a second parameter each time.
        alike.sort(key=lambda item: crc32(item.nodeid.encode()))
        found += alike[ceil(len(alike) / one_in) :]
    return found
