"""Turning the tuner's stored JSON into checked dataclasses.

msgspec can do this too, but adds 18 ms to a job's start, lets NaN through, and does not name the value or
the flag that is wrong.
"""

import dataclasses
import math
import typing
from typing import Any, TypeVar

from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, check_version, naming, read_json

Record = TypeVar("Record")


def read_record(path: PathLike, kind: type[Record], version: int, what: str) -> Record:
    """A file that holds one `kind` and its format's version. `what` is its name in messages."""
    document = read_json(path)
    with naming(path):
        check_version(document.get("version"), version, what)
        return from_json(kind, document, f"the {what}")


def from_json(kind: type[Record], value: Any, where: str = "the record") -> Record:
    """Build `kind` from parsed JSON, checking every field against its annotation. Extra keys are ignored."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    built: Any = value
    if dataclasses.is_dataclass(kind):
        built = _dataclass(kind, _expect(dict, value, where), where)
    elif origin is dict:
        items = _expect(dict, value, where).items()
        built = {key: from_json(arguments[1], item, f'"{key}"') for key, item in items}
    elif origin in (list, tuple):
        built = origin(from_json(arguments[0], item, where) for item in _expect(list, value, where))
    elif origin is typing.Literal:
        if value not in arguments:
            raise InputError(f"{where} cannot be {value!r}")
    else:
        _expect(int | float if kind is float else kind, value, where)
    return typing.cast(Record, built)


def _dataclass(kind: Any, document: dict[str, Any], where: str) -> Any:
    values: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        if field.name in document:
            values[field.name] = from_json(
                typing.cast(type, field.type), document[field.name], f'"{field.name}"'
            )
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise InputError(f'{where} lacks "{field.name}"')
    return kind(**values)


def _expect(kind: Any, value: Any, where: str) -> Any:
    if not isinstance(value, kind) or (isinstance(value, float) and not math.isfinite(value)):
        raise InputError(f"{where} cannot be {value!r:.60}")
    return value
