"""Options that several commands share."""

import os
from typing import Annotated

from typer import Argument, Option


def _use_database(location: str | None) -> str | None:
    """The variable reaches every part of the program, and every process that it starts."""
    if location:
        os.environ["MLX_AUTOTUNE_DB"] = location
    return location


Database = Annotated[
    str | None,
    Option(
        "--db",
        callback=_use_database,
        metavar="FILE_OR_URL",
        help="The database. Default: MLX_AUTOTUNE_DB, or one in your data folder.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print data alone, as JSON.")]
Shapes = Annotated[list[str] | None, Argument(metavar="[MxNxK]...", show_default=False)]
Workload = Annotated[
    str | None, Option(metavar="FILE", help="A recording, or a CSV, JSON or TunableOp file.")
]
Preset = Annotated[
    str | None, Option(metavar="NAME", help="The weight shapes of llama-3-8b or smollm2-135m.")
]
Model = Annotated[
    str | None, Option(metavar="NAME_OR_DIR", help="An mlx-lm model; only config.json is needed.")
]
Fuse = Annotated[
    bool, Option("--fuse", help="Fuse the products in Llama, Mistral and Qwen blocks.")
]
Ms = Annotated[str | None, Option("--m", metavar="LIST", help="Values of M, such as 1-8,512.")]
Jobs = Annotated[
    str | None,
    Option(
        "--jobs",
        metavar="LIST",
        help="With --model: any of decode, verify, batch, prompt and long; long=32768 sets a size.",
    ),
]
Dtype = Annotated[str | None, Option(help="bfloat16 (the default), float16 or float32.")]
Layout = Annotated[str | None, Option(help="nt (x @ w.T, the default), nn, tn or tt.")]
Bits = Annotated[int | None, Option(help="Bits of each quantized weight.")]
GroupSize = Annotated[int | None, Option(help="Weights that share a scale. Default: 64.")]
Mode = Annotated[str | None, Option(help="affine, mxfp4, nvfp4 or mxfp8.")]
Batch = Annotated[int, Option(help="Independent products, each with its own weight.")]
Bias = Annotated[bool, Option("--bias", help="Add a bias, as addmm and nn.Linear do.")]
Activation = Annotated[
    str | None, Option(help="Then apply relu, gelu or silu; swiglu with --group.")
]
Residual = Annotated[bool, Option("--residual", help="Then add an MxN array.")]
Group = Annotated[
    str | None, Option(metavar="N+N[+N]", help="Widths of weights that share the input.")
]
Precision = Annotated[str, Option(help="standard, or extended for extended_matmul.")]
