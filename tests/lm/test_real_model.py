"""SmolLM2-135M-Instruct itself."""

import mlx.core as mx
import pytest

import autotune
from tests.lm.twins import Twins
from tests.models.test_real_models import PROMPT, SMOL, download

mlx_lm = pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.slow


def test_it_gives_stocks_text_and_logits():
    model, tokenizer = mlx_lm.load(download(SMOL))
    model.set_dtype(mx.float32)
    wanted = mlx_lm.generate(model, tokenizer, PROMPT, max_tokens=6)
    before = autotune.stats()["replayed"]
    assert mlx_lm.generate(autotune.fuse(model), tokenizer, PROMPT, max_tokens=6) == wanted
    assert "Paris" in wanted and autotune.stats()["replayed"] - before == 7
    model.set_dtype(mx.bfloat16)
    Twins(model, prompt=2, tolerance=0.05).replays(1, 1)
