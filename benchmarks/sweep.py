"""Times every legal kernel for one problem, into a CSV file that `replay.py` can search.

python benchmarks/sweep.py 4x18944x3584 OUT.csv [BITS]
"""

import csv
import sys
from pathlib import Path

from autotune.families import legality
from autotune.measure import harness
from autotune.measure.measurer import Measurer
from autotune.measure.session import Session
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Matmul
from autotune.results import Config
from autotune.workloads.values import parse_shape


def main(shape: str, path: str, bits: str = "") -> None:
    problem = Matmul(*parse_shape(shape), quantization=Quantization(int(bits)) if bits else None)
    with Session(harness.for_backend()) as session, Path(path).open("w") as file:
        configs = [
            Config.of(family.name, point)
            for family in session.harness.families
            if family.sources
            for point in legality.legal_points(family, problem, session.backend)
        ]
        session.compilers.compile([(problem, config) for config in configs])
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(["config", "time_us"])
        for config in configs:
            with session.device():
                _, limit = session.prepare(problem)
                result = session.call(limit, Measurer.trial, problem, config, 1.0, session.ceilings)
            rows.writerow([config, f"{result.time_us:.2f}"])
        print(f"{len(configs)} configs of {problem} on {session.backend.device}")


if __name__ == "__main__":
    main(*sys.argv[1:])
