"""Times every legal kernel for one problem, into a CSV file that `replay.py` can search.

python benchmarks/sweep.py 4x18944x3584 OUT.csv [BITS]
"""

import csv
import sys
from pathlib import Path

from autotune.families import legality
from autotune.problem import Config, Problem, Quantization
from autotune.search import rig
from autotune.search.lab import Lab
from autotune.search.workbench import Workbench
from autotune.workloads.shapes import parse_shape


def main(shape: str, path: str, bits: str = "") -> None:
    problem = Problem(*parse_shape(shape), quantization=Quantization(int(bits)) if bits else None)
    with Lab(rig.for_backend()) as lab, Path(path).open("w") as file:
        configs = [
            Config.of(family.name, point)
            for family in lab.rig.families
            if family.sources
            for point in legality.legal_points(family, problem, lab.backend)
        ]
        lab.compilers.compile([(problem, config) for config in configs])
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(["config", "time_us"])
        for config in configs:
            with lab.device():
                stock_us, limit = lab.prepare(problem)
                result = lab.worker.call(
                    limit, Workbench.trial, problem, config, stock_us, lab.ceilings
                )
            rows.writerow([config, f"{result.time_us:.2f}"])
        print(f"{len(configs)} configs of {problem} on {lab.backend.device}")


if __name__ == "__main__":
    main(*sys.argv[1:])
