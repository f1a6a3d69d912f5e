"""Learns which code a captured step runs, and which modules and classes that code can read."""

import gc
import sys
from types import CodeType, FrameType
from typing import Any

import mlx.core as mx

from autotune.compiler import capture
from autotune.lm import provenance
from autotune.patching.patcher import patcher

# Stands for an attribute that does not exist.
ABSENT: Any = object()


class Reads:
    """Learns which code a step runs, and stops it before any code of the user's.

    Attributes:
        names: Every name by which that code could reach an attribute, a global or a key.
        spaces: The globals of that code and the attributes of MLX, as they were at first.
    """

    def __init__(self) -> None:
        self.codes: set[CodeType] = set()
        self.names: set[str] = set()
        self.spaces = {id(owner): Namespace(owner) for owner in (mx, mx.fast, mx.array)}

    def __call__(self, frame: FrameType) -> bool:
        code = frame.f_code
        if capture.is_ours(code):
            return True
        if provenance.is_installed(frame):
            module = sys.modules.get(frame.f_globals.get("__name__", ""))
            if module is not None and vars(module) is frame.f_globals:
                if id(module) not in self.spaces:
                    self.spaces[id(module)] = Namespace(module)
            elif code.co_filename != "<string>":
                raise provenance.users_code(f"{code.co_qualname} outside its module")
            self.codes.add(code)
            self.names.update(capture.words(code))
            return True
        if provenance.is_beside_the_step(frame):
            return False
        raise provenance.users_code(f"{code.co_qualname} of {frame.f_globals.get('__name__')}")


class Namespace:
    """A module or a class, with its attributes as they were without our hooks."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.then = owner, patcher.unhooked(owner)
        # A class shows only a proxy of its dictionary.
        self.live = vars(owner) if type(vars(owner)) is dict else gc.get_referents(vars(owner))[0]

    def is_read(self, name: str, value: Any, names: set[str]) -> bool:
        """Python calls special methods without naming them."""
        return name in names or (
            name[:2] == "__" and (callable(value) or hasattr(value, "__get__"))
        )

    def holds(self, names: set[str]) -> bool:
        now, then = patcher.unhooked(self.owner), self.then
        changed = (
            n for n in now.keys() | then.keys() if now.get(n, ABSENT) is not then.get(n, ABSENT)
        )
        return not any(self.is_read(n, s.get(n), names) for n in changed for s in (now, then))
