"""Builds a model as mlx-lm would load it, from its tensors' dtypes and shapes alone."""

import io
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path

from autotune.workloads.hub import Headers

# As `mx.load` reads them: 8-bit floats arrive as bytes.
_DTYPES = {
    **{"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32, "BOOL": mx.bool_},
    **{f"U{bits}": getattr(mx, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(mx, f"int{bits}") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("F8_E4M3", "F8_E8M0"), mx.uint8),
}


def build(folder: Path, headers: Headers) -> Any:
    """The model of the config in `folder`, a scratch one, with random weights."""
    from mlx_lm import utils

    if unknown := {kind for kind, _ in headers.values()} - _DTYPES.keys():
        raise ValueError(f"MLX has no dtype {min(unknown)}")
    tensors = {name: hollow(shape, _DTYPES[kind]) for name, (kind, shape) in headers.items()}
    initial: dict[str, mx.array] = {}

    def classes(config: dict[str, Any]) -> tuple[Any, Any]:
        model_class, arguments_class = utils._get_classes(config)

        def make(arguments: Any) -> Any:
            model = model_class(arguments)
            initial.update(tree_flatten(model.parameters()))
            # The loader passes the files' tensors through `sanitize`, which is where ours enter.
            own = getattr(model, "sanitize", dict)
            vars(model)["sanitize"] = lambda none: own(tensors)
            return model

        return make, arguments_class

    mx.save_safetensors(str(folder / "model.safetensors"), {})
    model = utils.load_model(folder, lazy=True, get_model_classes=classes)[0]
    del vars(model)["sanitize"]
    _randomize(model, initial)
    return model


def hollow(shape: Any, dtype: mx.Dtype) -> mx.array:
    """An array that takes no memory, even if a model's code evaluates it."""
    return mx.broadcast_to(mx.zeros((), dtype), shape)


def is_transposed(weight: mx.array) -> bool:
    """A pending transposition is all that shows of a layout before evaluation."""
    if weight.ndim != 2 or not mx.issubdtype(weight.dtype, mx.floating):
        return False
    graph = io.StringIO()
    mx.export_to_dot(graph, weight)
    return graph.getvalue().count("Transpose") % 2 == 1


def _randomize(model: Any, initial: dict[str, mx.array]) -> None:
    """Give the layers their initial values back, in the loaded dtypes, formats and layouts."""

    def like(path: str, loaded: mx.array) -> mx.array:
        if path not in initial or initial[path].shape != loaded.shape:
            return loaded
        value = initial[path].astype(loaded.dtype)
        return value.reshape(value.shape[::-1]).T if is_transposed(loaded) else value

    model.update(tree_map_with_path(like, model.parameters()))
    for path, layer in model.named_modules():
        dense = initial.get(f"{path}.weight")
        if "scales" in layer and hasattr(layer, "bits") and dense is not None:
            dtype = layer.scales.dtype if layer.mode == "affine" else mx.bfloat16
            packed = mx.quantize(dense.astype(dtype), layer.group_size, layer.bits, layer.mode)
            layer.update(dict(zip(("weight", "scales", "biases"), packed, strict=False)))
