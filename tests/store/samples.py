"""Made-up results for the store's tests. No figure here was measured."""

from dataclasses import replace

from autotune.backends.device import Device, Environment
from autotune.ops import registry
from autotune.ops.formats import Quantization
from autotune.ops.matmul.problem import Epilogue, Matmul
from autotune.results import STOCK, Config, Entry, State, Status, Strategy, Trial, Verdict

DEVICE = Device("cpu", "Test CPU", "x86_64", 2)
OTHER = Device("cuda", "Test GPU", "sm_90", 132)
ENVIRONMENT = Environment("0.32.5", "Linux 6", "580", "on", "off", "openblas")
UPGRADED = replace(ENVIRONMENT, mlx="0.33.0")
LIMITS = (("MLX_MAX_OPS_PER_BUFFER", 200), ("MLX_MAX_MB_PER_BUFFER", 1000))
SPLIT = Config.of("split_k", {"parts": 4})
PROBLEM = Matmul(4, 256, 1024)
PROBLEMS = [
    PROBLEM,
    Matmul(100, 256, 1024, "float16", "tn", batch=3),
    replace(PROBLEM, quantization=Quantization()),
    replace(PROBLEM, quantization=Quantization(4, 32)),
    replace(PROBLEM, quantization=Quantization(4, 32, "mxfp4")),
    replace(PROBLEM, epilogue=Epilogue(bias=True)),
    replace(PROBLEM, epilogue=Epilogue(residual=True)),
    replace(PROBLEM, epilogue=Epilogue(True, "gelu", True)),
    replace(PROBLEM, group=(128, 128), epilogue=Epilogue(activation="swiglu")),
    replace(PROBLEM, group=(128, 64, 64)),
    replace(PROBLEM, dtype="float32"),
    replace(PROBLEM, dtype="float32", precision="extended"),
]


def day(number):
    return f"2026-01-{number:02}T00:00:00.000000+00:00"


def winner(problem=PROBLEM, **changes):
    figures = (30.1, 20.0, 1.505, 1.4, 1.6, 1e-3 / 3, 2**33, 11.0, "compute", day(10))
    made = Entry(DEVICE, ENVIRONMENT, problem, SPLIT, "0123abcd", State.CONFIRMED, *figures)
    return replace(made, **changes)


def trial(problem=PROBLEM, **changes):
    figures = (20.0, 30.1, 1e-3 / 3, "", day(10))
    made = Trial(DEVICE, ENVIRONMENT, problem, SPLIT, "0123abcd", Status.OK, *figures)
    return replace(made, **changes)


def verdict(**changes):
    rates = ((Strategy.STOCK, 100.0), (Strategy.TUNED, 90.0), (Strategy.REPLAY, 150.0))
    made = Verdict(DEVICE, ENVIRONMENT, "ab12", "org/model", 1, 1, Strategy.REPLAY, rates, day(10))
    return replace(made, **changes)


def every_operation():
    problems = [
        problem.at(problem.size * times)
        for operation in registry.every().values()
        for problem in operation.examples[:4]
        for times in (1, 8)
    ]
    return list({problem.key: winner(problem) for problem in problems}.values())


WINNERS = [
    *(winner(problem) for problem in PROBLEMS),
    winner(device=OTHER, state=State.UNCONFIRMED, config=STOCK, source=""),
    winner(PROBLEMS[1], device=OTHER, state=State.STALE, config=Config("upcast")),
]
TRIALS = [
    trial(),
    *(
        trial(problem, status=status, time_us=None, detail="naïve:\n\t'x'", created=day(11 + i))
        for i, (problem, status) in enumerate(zip(PROBLEMS[1:], list(Status)[1:], strict=False))
    ),
    trial(device=OTHER, config=STOCK, source="", error=None, created=day(20)),
]
