"""From a call's arguments to named values, refusing a call that the traced program does not cover."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from placement.graphs.support.errors import InputError, some


@dataclass
class Leaf:
    name: str
    example: Any
    argument: str
    nested: bool
    kind: Any = None  # its shape and type if it is traced; None if its value is part of the program
    varies: bool = False  # its shape is within a range, and is checked there


class Signature:
    """The example call. `pytree` is the framework's tree module; `kind_of` gives a value's shape and type."""

    def __init__(
        self,
        function: Callable[..., Any] | inspect.Signature | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        pytree: ModuleType,
        kind_of: Callable[[Any], tuple[tuple[int, ...], Any] | None],
        new_name: Callable[[str], str],
    ) -> None:
        self.python = function if isinstance(function, inspect.Signature) else _signature_of(function)
        parameters = self.python.parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._flatten, self._kind_of = pytree.tree_flatten, kind_of
        self._arguments: dict[str, tuple[Any, list[Leaf]]] = {}
        for argument, value in self._by_name(args, kwargs).items():
            pairs, tree = pytree.tree_flatten_with_path(value)
            leaves = [
                Leaf(new_name(".".join([argument, *map(_key_text, path)])), leaf, argument, bool(path))
                for path, leaf in pairs
            ]
            self._arguments[argument] = tree, leaves
        self.leaves = [leaf for _, leaves in self._arguments.values() for leaf in leaves]
        self._positional_count = len(args)
        self._unflatten = pytree.tree_unflatten
        self._tree_first = pytree.__name__.startswith("jax")

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        names = self._positional
        named = {names[i] if i < len(names) else f"args.{i}": value for i, value in enumerate(args)}
        if twice := named.keys() & kwargs.keys():
            raise InputError(f"the arguments {some(sorted(twice))} are given both by position and by name")
        return named | dict(kwargs)

    def call(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The example's arguments, with these values in place of its own."""
        built = []
        for argument, (tree, leaves) in self._arguments.items():
            flat = [values.get(leaf.name, leaf.example) for leaf in leaves]
            built.append((argument, self._unflatten(*((tree, flat) if self._tree_first else (flat, tree)))))
        count = self._positional_count
        return tuple(value for _, value in built[:count]), dict(built[count:])

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The traced leaves of a call, by name."""
        given = self._by_name(args, kwargs)
        if given.keys() != self._arguments.keys():
            given = self._with_defaults(given)
        values = {}
        for argument, (tree, leaves) in self._arguments.items():
            flat, found = self._flatten(given[argument])
            if found != tree:
                raise InputError(f"{argument!r} was placed with the structure {tree}, and now has {found}")
            for leaf, value in zip(leaves, flat, strict=True):
                if leaf.kind is None:
                    _check_fixed(leaf, value)
                elif (kind := self._kind_of(value)) == leaf.kind or (
                    leaf.varies and kind and kind[1] == leaf.kind[1]
                ):
                    values[leaf.name] = value
                else:
                    raise InputError(
                        f"{leaf.name!r} was placed as {_describe(leaf.kind)}, and is now "
                        f"{_describe(kind) if kind else type(value).__name__}; place the model for that too"
                    )
        return values

    def _with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        if missing := self._arguments.keys() - given.keys() - self._defaults.keys():
            raise InputError(f"the arguments {some(sorted(missing))} are missing")
        extra = [
            name
            for name, value in given.items()
            if name not in self._arguments
            and not (name in self._defaults and _same(self._defaults[name], value))
        ]
        if extra:
            raise InputError(f"the model was placed without the arguments {some(extra)}")
        return self._defaults | given


def _signature_of(function: Callable[..., Any] | None) -> inspect.Signature:
    try:
        return inspect.signature(function)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def _key_text(key: Any) -> str:
    return next((str(getattr(key, part)) for part in ("key", "name", "idx") if hasattr(key, part)), str(key))


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and (first == second) is True)


def _check_fixed(leaf: Leaf, value: Any) -> None:
    if not _same(leaf.example, value):
        raise InputError(
            f"{leaf.name!r} was fixed at {leaf.example!r} when the model was placed, and is now {value!r}"
        )


def _describe(kind: tuple[tuple[int, ...], Any]) -> str:
    return f"{str(kind[1]).removeprefix('torch.')}{list(kind[0])}"
