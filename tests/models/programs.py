"""Small random programs. Run as a script, it prints what each seed's program did, as JSON."""

import json
import random
import sys
import threading
from contextlib import ExitStack
from unittest import mock

import mlx.core as mx
import mlx.nn as nn

N, K = 64, 256
ROWS = (1, 4, 20)


def masked(base):
    class Masked(base):
        def __getitem__(self, key):
            value = super().__getitem__(key)
            return (
                value * 0.5 if key in ("weight", "scales") and value.dtype == mx.float32 else value
            )

    return Masked


def unbiased(base):
    class Unbiased(base):
        def __contains__(self, key):
            return key != "bias" and super().__contains__(key)

    return Unbiased


def doubled(owner, name):
    own = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *given, **named: own(*given, **named) * 2)


def in_a_thread(call):
    def threaded(x):
        found = []

        def work():
            try:
                found.append(call(x))
                mx.eval(found)
            except Exception as error:
                found[:] = [error]

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        if isinstance(found[0], Exception):
            raise found[0]
        return found[0]

    return threaded


LAYERS = [
    lambda kind: kind(nn.Linear)(K, N, bias=False),
    lambda kind: kind(nn.Linear)(K, N),
    lambda kind: kind(nn.QuantizedLinear)(K, N),
    lambda kind: kind(nn.QuantizedLinear)(K, N, bias=False, mode="mxfp4"),
    lambda kind: kind(nn.Embedding)(N, K),
    lambda kind: kind(nn.QuantizedEmbedding)(N, K),
]
KINDS = [lambda base: base] * 3 + [masked, unbiased]
PLACES = [
    (nn.Linear, "__call__"),
    (nn.QuantizedLinear, "__call__"),
    (mx, "addmm"),
    (mx, "quantized_matmul"),
    (mx.array, "__matmul__"),
]
TRANSFORMS = {
    "none": lambda f: f,
    "compile": mx.compile,
    "shapeless": lambda f: mx.compile(f, shapeless=True),
    "grad": lambda f: mx.grad(lambda x: f(x).square().mean()),
    "shapeless grad": lambda f: mx.compile(mx.grad(lambda x: f(x).sum()), shapeless=True),
    "jvp": lambda f: lambda x: mx.jvp(f, [x], [x])[1][0],
    "vmap": lambda f: lambda x: mx.vmap(f)(mx.stack([x, -x])),
    "thread": in_a_thread,
}


def outcome(seed, activate):
    """`activate` is called where a program might call `patch()`: before or after its own patch."""
    pick = random.Random(seed).choice
    mx.random.seed(seed)
    layer, transform = pick(LAYERS)(pick(KINDS)), pick([*TRANSFORMS, "weights"])
    x = mx.random.normal((pick(ROWS), pick([K] * 9 + [K - 1])))
    lazy = transform != "thread" and pick([True, False])
    mx.eval(x, () if lazy else layer.parameters())

    def call(x):
        return getattr(layer, "as_linear", layer)(x)

    def by_weights(x):
        def loss(w):
            layer.weight = w
            return call(x).sum()

        return mx.grad(loss)(layer.weight)

    with ExitStack() as stack:
        steps = [lambda: stack.enter_context(activate())]
        if pick([True, False]):
            steps.insert(pick([0, 1]), lambda: stack.enter_context(doubled(*pick(PLACES))))
        for step in steps:
            step()
        mx.synchronize()
        before = mx.get_active_memory()
        try:
            function = by_weights if transform == "weights" else TRANSFORMS[transform](call)
            y = function(x)
            # A weight is at least 8 KiB.
            grew = transform != "thread" and mx.get_active_memory() - before >= 2**13
            values = y.astype(mx.float32).flatten()[:: max(y.size // 16, 1)].tolist()
            return {"in": transform, "kind": [y.shape, str(y.dtype), grew], "values": values}
        except Exception as error:
            return {"in": transform, "kind": repr(error), "values": []}


def patched():
    import autotune

    autotune.patch()
    stack = ExitStack()
    stack.callback(autotune.unpatch)
    return stack


if __name__ == "__main__":
    activate = patched if "patch" in sys.argv else ExitStack
    print(json.dumps([outcome(seed, activate) for seed in range(int(sys.argv[1]))]))
    if "patch" in sys.argv:
        print(sys.modules["autotune"].stats()["tuned"], file=sys.stderr)
    sys.exit(5)
