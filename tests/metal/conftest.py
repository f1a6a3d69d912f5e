import mlx.core as mx
import pytest

from tests.metal import device


@pytest.fixture
def backend():
    """The back end that runs kernels. Compiling is off, since MLX would call g++ for it."""
    if mx.metal.is_available():
        yield device.backend()
        return
    from tests.metalsim import UNAVAILABLE

    if UNAVAILABLE:
        pytest.skip(f"needs a Mac, and {UNAVAILABLE}")
    mx.disable_compile()
    with mx.stream(mx.cpu):
        yield device.backend()
    mx.enable_compile()
