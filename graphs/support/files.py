"""Reading users' files and writing ours: clear errors on the way in, atomic writes on the way out."""

import codecs
import json
import os
import re
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from placement.graphs.support.errors import InputError

PathLike = str | os.PathLike[str]
T = TypeVar("T")

MAX_TEXT_BYTES = 2**29


@contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Report bad input and system errors under the name of the file that caused them."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(f"{path}:"):
            raise
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None


def decode(raw: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with a byte-order mark as Windows shells write it; any line ending."""
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return raw.decode("utf-16" if wide else "utf-8-sig", errors).replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: PathLike) -> str:
    with naming(path):
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            raw = b"" if size > MAX_TEXT_BYTES else file.read(size or MAX_TEXT_BYTES + 1)
        if max(size, len(raw)) > MAX_TEXT_BYTES:
            raise InputError(f"the file is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for text")
        try:
            text = decode(raw)
        except UnicodeDecodeError as error:
            raise InputError(f"not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
        if not text.strip():
            raise InputError("the file is empty")
        return text


def read_json(path: PathLike) -> dict[str, Any]:
    text = read_text(path)
    with naming(path):
        try:
            document = json.loads(text)
        except ValueError as error:
            raise InputError(f"not valid JSON: {error}") from None
        if not isinstance(document, dict):
            raise InputError("expected a JSON object")
        return document


def checked(document: object, schema: type[T], kind: str) -> T:
    """JSON values as a msgspec type. A number may be written as text."""
    import msgspec

    try:
        return msgspec.convert(document, schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"not a valid {kind}: {error}") from None


def read_toml(path: PathLike) -> dict[str, Any]:
    text = read_text(path)
    with naming(path):
        try:
            return tomllib.loads(text)
        except ValueError as error:
            raise InputError(f"not valid TOML: {error}{_quoting_hint(text, str(error))}") from None


def _quoting_hint(text: str, error: str) -> str:
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    bare = re.fullmatch(r"\s*(\w+)\s*=\s*(\w[^\"'#]{0,60}?)\s*(#.*)?", line)
    return (
        f'; text and units need quotes: {bare[1]} = "{bare[2]}"' if bare and "overwrite" not in error else ""
    )


def check_version(found: object, supported: int, kind: str) -> None:
    """Refuse a stored file that has no format version, or a newer one than this release reads."""
    if type(found) is not int or found < 1:
        raise InputError(f'not a {kind}: it needs a whole "version" of 1 or more, and has {found!r}')
    if found > supported:
        raise InputError(
            f"{kind} version {found} is newer than this release reads ({supported}); upgrade device-placement"
        )


def check_writable(path: PathLike) -> None:
    """Fail before long work rather than after it."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"{path}: is a folder, and a file name is needed")
    if not target.parent.is_dir():
        raise InputError(f"{path}: the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"{path}: the folder {target.parent} is not writable")


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Replace the file in one step, so that a crash leaves either the old content or the new."""
    check_writable(path)
    data = content.encode() if isinstance(content, str) else content
    with naming(path):
        if Path(path).exists() and not Path(path).is_file():  # a pipe or device cannot be replaced
            Path(path).write_bytes(data)
            return
        target = Path(path).resolve()
        draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            with open(draft, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)


def cache_folder(part: str) -> Path:
    """Where results that can be made again are kept: under PLACEMENT_CACHE, or the user's cache folder.

    Raises InputError if the folder cannot be made. Callers then go on without a cache.
    """
    import platformdirs

    try:
        base = os.environ.get("PLACEMENT_CACHE") or platformdirs.user_cache_dir("device-placement", False)
        folder = Path(base, part).expanduser()
    except RuntimeError:
        raise InputError("this user has no home folder for a cache; set PLACEMENT_CACHE") from None
    with naming(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder
