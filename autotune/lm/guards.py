"""Checks, at every step, that all that a captured step read is as it was.

If it is, running the model's Python now would build the same graph. No hook is relied on: each
check reads the model itself. A weight's values need no check, since the graph reads its memory.
"""

import enum
import numbers
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import compress, count
from operator import getitem, is_, is_not
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import mlx.core as mx

from autotune.dispatch import probes
from autotune.errors import Fallback
from autotune.lm import provenance, shadow, stamps
from autotune.lm.reads import ABSENT, Namespace, Reads
from autotune.lm.shadow import Shadow, Slot

_VALUES = (numbers.Number, str, bytes, range, slice, enum.Enum, type(None), type(...))
_PLAIN = frozenset({bool, int, float, str, type(None)})
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__")
_MEMOIZED = type(lru_cache(len))
# Every layer has these two, and never loses them.
_BOOKKEEPING = ("_training", "_no_grad")
# What a change to an item means, unless it is a weight, whose index stands here instead.
_READ, _UNREAD = -1, -2


class _Column:
    """Values that must stay the very same objects, each read by `read(owner, key)`.

    There are thousands, so they are lists that `map` compares at the speed of C.
    """

    def __init__(self, read: Callable[[Any, Any], Any]) -> None:
        self._read = read
        self.owners: list[Any] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []

    def add(self, owner: Any, key: Any, value: Any) -> None:
        self.owners.append(owner)
        self.keys.append(key)
        self.values.append(value)

    def now(self) -> Iterable[Any]:
        return map(self._read, self.owners, self.keys)

    def holds(self) -> bool:
        return all(map(is_, self.now(), self.values))


class _Contents:
    """What some containers and objects held.

    Attributes:
        roles: What a change to each of `items` means.
        swapped: Whether any weight has been replaced by another array.
    """

    def __init__(self) -> None:
        self.items, self.attributes = _Column(getitem), _Column(getattr)
        self.roles: list[int] = []
        self.containers: list[Any] = []
        self.lengths: list[int] = []
        self.swapped = False

    def hold(self, weights: list[mx.array]) -> bool:
        """Say whether they hold the same, and put any new array of a slot among the `weights`."""
        if not self.attributes.holds() or list(map(len, self.containers)) != self.lengths:
            return False
        if self.items.holds():
            return True
        values, now = self.items.values, list(self.items.now())
        for index in list(compress(count(), map(is_not, now, values))):
            old, new, role = values[index], now[index], self.roles[index]
            if role == _READ or (role >= 0 and _form(old) != _form(new)):
                return False
            if role >= 0:
                weights[role], self.swapped = new, True
            values[index] = new
        return True


class Guards:
    """All that one capture read. It does not keep the model itself alive.

    Attributes:
        weights: The arrays that are now in the slots that the graph reads.
        fixed: By their places among the `weights`, those that a graph may hold as constants, which
            cost a step nothing. Once any weight has changed, there are none.
        varying: The other `weights`, which a graph takes as inputs.
        unguarded: Why the step cannot be replayed, if it read something that could change unseen.
    """

    def __init__(
        self,
        model: Any,
        copied: Shadow,
        reads: Reads,
        kinds: Iterable[type],
        slots: Sequence[Slot] = (),
        exact: bool = False,
    ) -> None:
        """Guard what `reads` can reach from the model, its globals and the caches' `kinds`.

        Unless `exact`, each of the `slots` may be given another array of the same form.
        """
        walk = _Walk(model, copied, reads, () if exact else slots, kinds)
        self.names, self.weights = reads.names, [slot.array for slot in slots]
        self.unguarded = walk.unguarded
        self._stamped, self._others, self._sets = walk.stamped, walk.others, walk.sets
        self._members = [set(each) for each in self._sets]
        self._spaces = list(walk.spaces.values())
        self._live = [space.live for space in self._spaces]
        self._seen = [space.then for space in self._spaces]
        addresses = [*walk.addresses, *(a for space in self._live for a in stamps.of_items(space))]
        stamps.watch(self, [*walk.stamped.containers, *self._live])
        # With no stamps, each reading differs from the last.
        self._read_stamps = stamps.Stamps([*{*addresses}]).read if addresses else object
        self._stamps: object = None
        self._fix_weights()

    def _fix_weights(self) -> None:
        self.fixed: dict[int, mx.array] = {}
        addresses = []
        for place, array in enumerate(self.weights):
            # MLX would make a lazy constant again at each step, and write a scalar into a kernel.
            if (copy := array.__copy__()).size > 1 and probes.is_evaluated(copy):
                addresses += (found := stamps.of_array(array, copy))
                self.fixed |= {place: copy} if found else {}
        self.varying = [w for place, w in enumerate(self.weights) if place not in self.fixed]
        if self.fixed:
            self._read_arrays = stamps.Stamps(addresses).read
            copies = [at for copy in self.fixed.values() for at in stamps.of_array(copy, copy)]
            self._arrays = stamps.Stamps(copies).read()

    def hold(self) -> bool:
        """Say whether nothing has changed that the step read, but for its weights' arrays."""
        try:
            if (now := self._read_stamps()) != self._stamps:
                if not (self._spaces_hold() and self._stamped.hold(self.weights)):
                    return False
                self._stamps = now
            return self._others.hold(self.weights) and self._sets == self._members
        except Exception:  # A value is gone, or has become one that cannot be compared.
            return False
        finally:
            swapped = self._stamped.swapped or self._others.swapped
            if swapped or (self.fixed and self._read_arrays() != self._arrays):
                self.fixed, self.varying = {}, self.weights

    def _spaces_hold(self) -> bool:
        """Our own hooks come and go, and a program may change what the step never reads."""
        if self._live == self._seen:
            return True
        seen = [space.copy() for space in self._live]
        if holds := all(space.holds(self.names) for space in self._spaces):
            self._seen = seen
        return holds


def _form(array: Any) -> object:
    return type(array) is mx.array and (array.shape, array.dtype)


class _Walk:
    """Follows the names that a step's code holds, from its model and its globals.

    Attributes:
        stamped: What cannot have changed while the words at `addresses` stay the same.
        others: What must be compared at every step.
    """

    def __init__(
        self, model: Any, copied: Shadow, reads: Reads, slots: Sequence[Slot], kinds: Iterable[type]
    ) -> None:
        from mlx.nn import Module

        self.stamped, self.others, self.spaces = _Contents(), _Contents(), dict(reads.spaces)
        self.addresses: list[int] = []
        self.sets: list[set[Any]] = []
        self.unguarded: Fallback | None = None
        self._model, self._held, self._layer = model, copied.held, Module
        self._codes, self._names = reads.codes, reads.names
        self._weights = {
            (id(slot.holder), slot.key): index
            for index, slot in enumerate(slots)
            if id(slot.array) not in copied.identified
        }
        self._seen: set[tuple[int, bool]] = set()
        owners = [*(space.owner for space in self.spaces.values()), *kinds]
        self._waiting = [(model, "the model", True), *((owner, "", False) for owner in owners)]
        for value, name, through_copies in self._waiting:
            if type(value) not in _PLAIN and (id(value), through_copies) not in self._seen:
                self._seen.add((id(value), through_copies))
                self._visit(value, name, through_copies)

    def _visit(self, value: Any, name: str, copied: bool) -> None:
        """`copied` says that the step reached this value through the shadow's own containers."""
        kind = type(value)
        if isinstance(value, mx.array):
            if not copied or kind is not mx.array:
                self._refuse(f"it reads {name}, an array that is no part of the model's layers")
        elif isinstance(value, self._layer):
            self._object(value, copied)
            self._container(value, name, copied, by_name=True)
        elif isinstance(value, dict | list | tuple):
            self._container(value, name, copied)
        elif isinstance(value, set):
            self.sets.append(value)
        elif isinstance(value, type):
            self.others.attributes.add(value, "__mro__", value.__mro__)
            for base in value.__mro__:
                self._namespace(base)
        elif kind is ModuleType:
            self._namespace(value)
        elif kind is FunctionType:
            self._function(value, name)
        elif parts := _wrapped(value):
            self._waiting += [(part, name, copied and kind is MethodType) for part in parts]
        elif isinstance(value, _VALUES) or _is_inert(value):
            pass
        elif callable(value) and not isinstance(_call_of(kind), FunctionType):
            self.unguarded = provenance.users_code(f"{name}, a {kind.__name__}")
        elif hasattr(value, "__dict__") or hasattr(kind, "__slots__"):
            self._object(value, copied)
        else:
            self._refuse(f"it reads {name}, a {kind.__name__}, which could change unseen")

    def _refuse(self, reason: str) -> None:
        self.unguarded = Fallback(reason)

    def _contents(self, owner: Any, addresses: list[int]) -> tuple[_Contents, Any]:
        """Say where to note what an object holds, and by what reference to it."""
        if owner is self._model:
            return self.others, weakref.proxy(owner)
        self.addresses += addresses
        return self.stamped if addresses else self.others, owner

    def _object(self, value: Any, copied: bool) -> None:
        kind = type(value)
        contents, owner = self._contents(value, stamps.of_identity(value))
        contents.attributes.add(owner, "__class__", kind)
        self._waiting.append((kind, "", False))
        if hasattr(value, "__dict__"):
            contents.attributes.add(owner, "__dict__", vars(value))
            self._container(vars(value), "", copied, by_name=True)
        if hasattr(kind, "__slots__"):
            for name in self._names:
                if type(getattr(kind, name, None)) is MemberDescriptorType:
                    self._attribute(value, name, name)

    def _attribute(self, owner: Any, key: str, name: str) -> None:
        self.others.attributes.add(owner, key, value := getattr(owner, key, ABSENT))
        self._waiting.append((value, name, False))

    def _container(self, holder: Any, name: str, copied: bool, by_name: bool = False) -> None:
        """With `by_name`, it holds attributes, of which the step can read only those it names."""
        (contents, owner), names = self._contents(holder, stamps.of_items(holder)), self._names
        copied = copied and id(holder) in self._held
        held = self._held[id(holder)] if copied else shadow.entries(holder)
        contents.containers.append(owner)
        contents.lengths.append(len(held))
        # `getattr` can reach an attribute by a name that the code works out.
        unread = _READ if "getattr" in names else _UNREAD
        for key, value in held.items():
            read = not by_name or key in names
            if read or key not in _BOOKKEEPING:
                follow = type(value) not in _PLAIN and (read or self._has_layers(value))
                role = _READ if read or follow else unread
                contents.items.add(owner, key, value)
                contents.roles.append(self._weights.get((id(holder), key), role))
                if follow and not (copied and type(value) is mx.array):
                    self._waiting.append((value, key if by_name else name, copied))

    def _has_layers(self, value: Any) -> bool:
        """Code can run a layer without naming it, as it does a list's."""
        inside = self._held.get(id(value), {}).values()
        return isinstance(value, self._layer) or any(isinstance(v, self._layer) for v in inside)

    def _namespace(self, owner: Any) -> None:
        home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
        if (id(owner), True) in self._seen or home == "builtins":
            return
        self._seen.add((id(owner), True))
        spaces = self.spaces
        space = spaces.get(id(owner)) or spaces.setdefault(id(owner), Namespace(owner))
        # A step cannot run the Python of another library, and so uses only its functions in C.
        if isinstance(owner, ModuleType) and not provenance.is_library(home):
            return
        for name, value in space.then.items():
            if space.is_read(name, value, self._names):
                self._waiting.append((value, f"{owner.__name__}.{name}", False))
                if not callable(value):
                    # The comparison of whole namespaces would take 1.0 for 1.
                    self.stamped.items.add(space.live, name, space.live.get(name))
                    self.stamped.roles.append(_READ)

    def _function(self, function: FunctionType, name: str) -> None:
        if function.__code__ in self._codes:
            for part in _FUNCTION_PARTS:
                self.others.attributes.add(function, part, getattr(function, part))
            self._waiting += [
                (getattr(function, part), name, False) for part in _FUNCTION_PARTS[1:]
            ]
            for cell in function.__closure__ or ():
                self._attribute(cell, "cell_contents", name)


def _call_of(kind: type) -> Any:
    return next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)


def _wrapped(value: Any) -> tuple[Any, ...]:
    """List what a wrapper of Python's own passes its calls to, unless that could run unseen."""
    kind = type(value)
    if kind is MethodType:
        return value.__func__, value.__self__
    if kind is partial and isinstance(value.func, FunctionType):
        return value.func, value.args, value.keywords
    if kind is property:
        return (value.fget,)
    return (value.__wrapped__,) if kind in (staticmethod, classmethod, _MEMOIZED) else ()


def _is_inert(value: Any) -> bool:
    """Say whether this is a function or a value that MLX or Python defines in C, with no state."""
    kind = type(value)
    if kind is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType | type | None)
    if kind is frozenset or (kind.__module__ == "builtins" and hasattr(kind, "__get__")):
        return True
    native = kind.__module__.partition(".")[0] == "nanobind" or kind.__module__.startswith("mlx.")
    return native and kind is not mx.custom_function and not hasattr(kind, "__weakref__")
