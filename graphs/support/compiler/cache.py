"""Compiled loops on disk, named by all the code that went into them.

A file that is damaged or cannot be written only means that the loop is compiled again.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from placement.graphs.support.compiler.call_graph import is_loop, reached
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import cache_folder, write_atomically

HERE = Path(__file__).parent
COMPILER_FILES = ("binding.py", "callee.py", "array_type.py", "struct_type.py")
CHECKSUM_BYTES = 32


class LoopSource(NamedTuple):
    name: str
    digest: str  # of the loop, the functions that it calls, and the constants that they read
    functions: int  # itself included


def describe(function: Callable) -> LoopSource:
    parts = reached(function)
    facts: list[Any] = [sys.version, *((HERE / name).read_bytes() for name in COMPILER_FILES)]
    for part in parts:
        facts += [part.__module__, part.__qualname__, part.jit_options, part.__defaults__]
        for value in _ingredients(part.__code__, part.__globals__):
            if is_loop(value):
                facts += [value.__module__, value.__qualname__]
            elif isinstance(value, np.ndarray):
                facts += [value.dtype, value.shape, value.tobytes()]
            else:
                facts.append(getattr(value, "__name__", value))
    return LoopSource(function.__name__, hashlib.sha256(repr(facts).encode()).hexdigest()[:24], len(parts))


def _ingredients(code: CodeType, names: dict[str, Any]) -> Iterator[Any]:
    """The bytecode, and each value that compiling would freeze into it."""
    yield code.co_code, code.co_names, code.co_varnames
    for constant in code.co_consts:
        yield from _ingredients(constant, names) if isinstance(constant, CodeType) else [constant]
    for value in (names[name] for name in code.co_names if name in names):
        yield value
        if isinstance(value, ModuleType) and value.__name__.startswith("placement."):
            yield from (vars(value)[name] for name in code.co_names if name in vars(value))


def _folders() -> Iterator[Path]:
    """Numba's own choices, in its order: the folder that the user names, the package, the user's cache."""
    named = os.environ.get("NUMBA_CACHE_DIR")
    yield Path(named, "device-placement") if named else HERE / "__pycache__"
    with suppress(InputError):
        yield cache_folder("compiled")


def _file_name(source: LoopSource, variant: str) -> str:
    return f"{source.name}-{source.digest}-{variant}.nbc"


def has(source: LoopSource) -> bool:
    with suppress(OSError):
        return any(any(folder.glob(_file_name(source, "*"))) for folder in _folders())
    return False


def read(source: LoopSource, variant: str) -> bytes | None:
    for folder in _folders():
        with suppress(OSError):
            kept = (folder / _file_name(source, variant)).read_bytes()
            if hashlib.sha256(kept[CHECKSUM_BYTES:]).digest() == kept[:CHECKSUM_BYTES]:
                return kept[CHECKSUM_BYTES:]
    return None


def write(source: LoopSource, variant: str, code: bytes) -> None:
    for folder in _folders():
        with suppress(OSError, InputError):
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / _file_name(source, variant), hashlib.sha256(code).digest() + code)
            return
