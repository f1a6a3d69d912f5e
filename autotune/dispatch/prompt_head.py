"""Tells the product that mlx-lm builds for a prompt's logits, and then drops unevaluated."""

import sys
from types import FrameType

# Only a head is called straight from these, and not from a block.
_MODELS = ("Model.__call__", "TextModel.__call__", "LanguageModel.__call__")
# The functions of mlx_lm.generate that call a model for its cache alone.
_PREFILLS = ("generate_step", "_prefill", "prompt")
_GO_BETWEEN = "_model_call"


def is_being_called() -> bool:
    """Whether the current call is that product. Code that is not as expected gives False."""
    if "mlx_lm.generate" not in sys.modules:
        return False
    frame: FrameType | None = sys._getframe(1)
    in_model = False
    while frame is not None:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        if module.startswith("mlx_lm.models."):
            if code.co_qualname not in _MODELS:
                return False
            in_model = True
        elif module == "mlx_lm.generate" and code.co_name != _GO_BETWEEN:
            return in_model and code.co_name in _PREFILLS
        frame = frame.f_back
    return False
