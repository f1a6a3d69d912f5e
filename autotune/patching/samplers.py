"""Sends the calls of mlx-lm's and mlx-vlm's sampling filters to the winner that replaces them.

A sampler calls its filters one after another. MLX is lazy, so each of our calls starts again from
the first filter's input, with all the settings so far, and only the last call is ever run.
"""

import sys
import weakref
from collections.abc import Iterator
from functools import partial, wraps
from types import ModuleType
from typing import Any, NamedTuple

import mlx.core as mx

from autotune.dispatch import route
from autotune.ops.sampling.operation import FILTERS
from autotune.patching.patcher import Function, Maker, Place

_MODULES = ("mlx_lm.sample_utils", "mlx_vlm.sample_utils")
# In the order of `Sampling.settings`, which is the order in which a sampler applies them.
_FILTERS = ("apply_top_p", "apply_min_p", "apply_top_k")
_SAMPLER = "make_sampler.<locals>.<lambda>"
_TOP_P = "mx sort exp astype float32 cumsum sum take_along_axis where float"
_CHECKS = "ValueError isinstance int"
# The names in the code of each filter whose rule is known. Earlier top-p filters had another rule.
_KNOWN_CODE = {
    (name, frozenset(words.split()))
    for name, words in (
        ("apply_top_p", _TOP_P),
        ("apply_min_p", f"{_CHECKS} mx max math log argpartition put_along_axis array where float"),
        ("apply_top_k", f"{_CHECKS} shape mx argpartition put_along_axis array float dtype"),
        ("apply_min_p", f"{_CHECKS} _apply_min_p"),
        ("apply_top_k", f"{_CHECKS} shape _apply_top_k"),
    )
}


class _Chain(NamedTuple):
    """How a sampler's intermediate array was made. The reference to it ends this record too."""

    source: mx.array
    settings: tuple[float, ...]
    result: weakref.ref[mx.array]


# By the id of that array.
_chains: dict[int, _Chain] = {}


def hooks() -> Iterator[tuple[tuple[str, ...], Place, Maker]]:
    """Yield each filter, in its own module and in any that has imported it by name."""
    if not any(name in sys.modules for name in _MODULES):
        return
    for module in list(sys.modules.values()):
        for name in vars(module).keys() & _FILTERS if type(module) is ModuleType else ():
            if getattr(vars(module)[name], "__module__", None) in _MODULES:
                yield ("sampling",), (module, name), partial(_hook, name)


def _hook(name: str, own: Function) -> Function:
    """Wrap a filter, unless it is a program's own, a later release's, or a hook already."""
    code, place = getattr(own, "__code__", None), _FILTERS.index(name)
    if code is None or (name, frozenset(code.co_names)) not in _KNOWN_CODE:
        return own
    serve, (first, second) = route.server(FILTERS), code.co_varnames[:2]

    @wraps(own)
    def hook(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(code.co_varnames, arguments, strict=False), **keywords)
        x, value = given.pop(first, None), given.pop(second, None)
        if not _is_plain(name, x, value, given):
            return own(*arguments, **keywords)
        # Nothing but the next filter sees a sampler's array, so it cannot have been written to.
        in_sampler = sys._getframe(1).f_code.co_qualname == _SAMPLER
        chain = _chains.get(id(x)) if in_sampler else None
        source, earlier = chain[:2] if chain and len(chain.settings) <= place else (x, ())
        settings = (*earlier, *[0] * (place - len(earlier)), value)
        result = serve(FILTERS.bind(source, *(*settings, 0, 0)[:3]))
        if result is None:
            result = own(*arguments, **keywords)
        if in_sampler:
            forget = partial(_chains.pop, id(result))
            _chains[id(result)] = _Chain(source, settings, weakref.ref(result, forget))
        return result

    return hook


def _is_plain(name: str, x: Any, value: Any, others: dict[str, Any]) -> bool:
    """Say whether the filter takes these arguments without an error, and does its usual work."""
    if type(x) is not mx.array or not x.ndim:
        return False
    if name == "apply_top_k":
        return not others and type(value) is int and 0 < value < x.shape[-1]
    least = others.pop("min_tokens_to_keep", 1) if name == "apply_min_p" else 1
    return not others and (type(value), type(least), least) == (float, int, 1) and 0 < value < 1
