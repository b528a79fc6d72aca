"""The Python values that a model's code can read. A trace bakes them in, so it holds only while they stay."""

import argparse
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from operator import call, is_
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from placement.graphs.formats.traced.failures import is_installed

MISSING: Any = object()
FRAMEWORKS = {"torch", "jax", "jaxlib", "numpy", *sys.stdlib_module_names}
# Python calls these without any code naming them.
IMPLICIT = ("__call__", "__getattr__", "__getitem__", "__iter__")
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)


class Change(NamedTuple):
    path: str
    old: Any
    new: Any

    def __str__(self) -> str:
        if self.old is MISSING or self.new is MISSING:
            return f"{self.path!r} was {'added' if self.old is MISSING else 'removed'}"
        if isinstance(self.old, _SCALARS) and isinstance(self.new, _SCALARS):
            return f"{self.path!r} was {self.old!r:.40} and is now {self.new!r:.40}"
        return f"{self.path!r} was {'written to' if self.old is self.new else 'replaced'}"


class _Variable(NamedTuple):
    """One name of a closure, a module, a class or an object with slots."""

    path: str
    get: Callable[[], Any]
    set: Callable[[Any], None]
    value: Any


class Snapshot:
    """It starts at the model, and enters an attribute or a global only if code that it has met names it.

    So it takes in a model's configuration, and not the trainer or the data that the model also points to.
    """

    def __init__(self, root: Any, names: Iterable[str] = ()) -> None:
        self.objects: list[tuple[str, Any]] = []  # all that was met, by its first path
        self._containers: list[tuple[str, Any, Any]] = []  # with a shallow copy
        self._variables: list[_Variable] = []
        self._arrays: list[tuple[str, np.ndarray, bytearray]] = []
        self._views: list[Collection[Any]] = []
        self._names = {*IMPLICIT, *names}
        self._unnamed: dict[str, list[Callable[[], None]]] = {}
        self._seen: set[Any] = set()
        self._waiting = deque([("", root)])
        while self._waiting:
            path, value = self._waiting.popleft()
            if not isinstance(value, _SCALARS) and self._is_new(id(value)):
                self.objects.append((path, value))
                self.enter(path, value)
        self._unnamed.clear()
        self._getters = [variable.get for variable in self._variables]
        self._known = self._contents()

    def changes(self) -> list[Change]:
        """Quick while there are none."""
        found = [Change(path, x, x) for path, x, saved in self._arrays if not saved.__eq__(_bytes_of(x))]
        sizes, filled, values = self._known
        now = chain(chain.from_iterable(filled), map(call, self._getters))
        if list(map(len, self._views)) == sizes and all(map(is_, now, values)):
            return found
        contents = self._contents()
        changed = [Change(x.path, x.value, x.get()) for x in self._variables]
        for path, live, saved in self._containers:
            changed += _differences(path, live, saved)
        if not (changed := [x for x in changed if not _same(x.old, x.new) and self.matters(x)]):
            self._known = contents
        return found + changed

    def matters(self, change: Change) -> bool:
        return True

    def restore(self) -> None:
        """Undo what tracing did."""
        for _, array, content in self._arrays:
            if not content.__eq__(_bytes_of(array)):
                array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)
        for variable in self._variables:
            if variable.get() is not variable.value:
                variable.set(variable.value)
        for path, live, saved in self._containers:
            if _differences(path, live, saved):
                live.clear()
                (live.update if isinstance(live, dict | set) else live.extend)(saved)

    def random_states(self) -> dict[str, Any]:
        """A number that Python draws while it is traced would be the same in every call."""
        generators: list[tuple[str, Any]] = [("random", random), ("numpy.random", np.random)]
        kinds = (random.Random, np.random.RandomState, np.random.Generator)
        generators += [(path, x) for path, x in self.objects if isinstance(x, kinds)]
        return {path: _state_of(x) for path, x in generators if not isinstance(x, random.SystemRandom)}

    def _contents(self) -> tuple[list[int], list[Collection[Any]], list[Any]]:
        filled = [view for view in self._views if len(view)]
        return list(map(len, self._views)), filled, [*chain.from_iterable(filled), *map(call, self._getters)]

    def _is_new(self, key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _once_named(self, name: str, work: Callable[[], None]) -> None:
        if name in self._names:
            work()
        else:
            self._unnamed.setdefault(name, []).append(work)

    def enter(self, path: str, value: Any) -> None:
        if isinstance(value, np.ndarray):
            if not value.dtype.hasobject and _is_writable(value):
                self._arrays.append((path, value, bytearray(_bytes_of(value).data)))
        elif isinstance(value, FunctionType):
            self._enter_function(value)
        elif isinstance(value, MethodType):
            self._waiting += [(path, value.__self__), (path, value.__func__)]
        elif isinstance(value, partial):
            self._waiting += [(path, value.func), *_items_of(path, value.args), (path, value.keywords)]
        elif isinstance(value, property | staticmethod | classmethod):
            self._waiting.append((path, value.fget if isinstance(value, property) else value.__func__))
        elif isinstance(value, type | ModuleType):
            self._enter_namespace(value)
        else:
            self._enter_items(path, value)
            self._enter_object(path, value)

    def _enter_items(self, path: str, value: Any) -> None:
        if isinstance(value, dict):
            self._containers.append((path, value, dict(value.items())))
            self._views += [dict.keys(value), dict.values(value)]
        elif isinstance(value, list | set | deque):
            self._containers.append((path, value, list(value)))
            self._views.append(value)
        if isinstance(value, dict | list | deque | tuple):
            self._waiting += _items_of(path, value)

    def _enter_object(self, path: str, value: Any) -> None:
        if self.is_opaque(value):
            if (inner := inspect.getattr_static(value, "__wrapped__", None)) is not None:  # as `jit` has
                self._waiting.append((path, inner))
            return
        self._waiting.append((path, type(value)))
        if isinstance(attributes := getattr(value, "__dict__", None), dict) and attributes is not value:
            self._containers.append((path, attributes, dict(attributes)))
            self._views.append(attributes.values())
            for name, item in attributes.items():
                if not isinstance(item, _SCALARS):
                    self._once_named(name, partial(self._waiting.append, (_joined(path, name), item)))
        for kind in type(value).__mro__:
            for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
                if isinstance(slot, MemberDescriptorType):
                    self._watch_attribute(_joined(path, name), value, name)

    def is_opaque(self, value: Any) -> bool:
        return _is_framework(type(value).__module__) and not isinstance(
            value, SimpleNamespace | argparse.Namespace
        )

    def _enter_namespace(self, owner: type | ModuleType) -> None:
        if isinstance(owner, ModuleType):
            if not (file := vars(owner).get("__file__")) or is_installed(file):
                return
        elif _is_framework(owner.__module__):
            return
        else:
            self._waiting += [("", base) for base in owner.__bases__]
        for name in list(vars(owner)):
            get, put = partial(vars(owner).get, name, MISSING), partial(_set_attribute, owner, name)
            if name in IMPLICIT or not name.startswith("__"):
                self._once_named(name, partial(self._watch, f"{owner.__name__}.{name}", get, put))

    def _enter_function(self, function: FunctionType) -> None:
        self._waiting.append(("", vars(function).get("__wrapped__")))
        if _is_framework(function.__globals__.get("__name__")):
            return
        code, scope = function.__code__, function.__globals__
        for name in dict.fromkeys(_names_in(code)):
            self._names.add(name)
            for work in self._unnamed.pop(name, ()):
                work()
            # A library's globals are its own caches and registries.
            if name in scope and not is_installed(code.co_filename) and self._is_new((id(scope), name)):
                self._watch(name, partial(scope.get, name, MISSING), partial(scope.__setitem__, name))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch(name, partial(_content_of, cell), partial(_set_attribute, cell, "cell_contents"))
        self._waiting += [(code.co_name, function.__defaults__), (code.co_name, function.__kwdefaults__)]

    def _watch_attribute(self, path: str, owner: Any, name: str) -> None:
        self._watch(path, partial(getattr, owner, name, MISSING), partial(_set_attribute, owner, name))

    def _watch(self, path: str, get: Callable[[], Any], put: Callable[[Any], None]) -> None:
        self._variables.append(_Variable(path, get, put, value := get()))
        self._waiting.append((path, value))


def _items_of(path: str, items: Any) -> list[tuple[str, Any]]:
    pairs = items.items() if isinstance(items, Mapping) else enumerate(items)
    return [(_joined(path, key), item) for key, item in pairs if not isinstance(item, _SCALARS)]


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _differences(path: str, live: Any, saved: Any) -> list[Change]:
    if isinstance(live, dict):
        if len(live) == len(saved) and all(map(is_, live.values(), saved.values())) and [*live] == [*saved]:
            return []
        pairs = ((key, saved.get(key, MISSING), live.get(key, MISSING)) for key in {**saved, **live})
        found = [Change(_joined(path, key), old, new) for key, old, new in pairs if old is not new]
        return found or [Change(path, saved, live)]  # the order of its keys
    if len(live) != len(saved):
        return [Change(f"len({path})", len(saved), len(live))]
    pairs = ((i, old, new) for i, (old, new) in enumerate(zip(saved, live, strict=True)))
    return [Change(_joined(path, i), old, new) for i, old, new in pairs if old is not new]


def _same(old: Any, new: Any) -> bool:
    if type(old) is tuple and type(new) is tuple:
        return len(old) == len(new) and all(map(_same, old, new))
    return old is new or (type(old) is type(new) and isinstance(old, _SCALARS) and repr(old) == repr(new))


def _names_in(code: CodeType) -> Iterator[str]:
    """Strings count too, since `getattr` takes them."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _is_framework(module: Any) -> bool:
    return module != "__main__" and str(module).partition(".")[0] in FRAMEWORKS


def _is_writable(array: Any) -> bool:
    return isinstance(array, np.ndarray) and (array.flags.writeable or _is_writable(array.base))


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return MISSING


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    if value is MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _state_of(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    is_new = isinstance(generator, np.random.Generator)
    return repr(generator.bit_generator.state if is_new else generator.get_state(legacy=False))
