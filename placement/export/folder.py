"""Filling an export folder without harming what is in it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from placement.graphs.errors import InputError, some
from placement.graphs.files import PathLike, naming, read_json

MANIFEST, KIND = "manifest.json", "device-placement export"


@contextmanager
def replacing(folder: PathLike) -> Iterator[Path]:
    """A draft folder. Once all is written, its files replace those of an earlier export, and no others."""
    target = Path(folder)
    is_new = not target.exists()
    if not (is_new or target.is_dir()):
        raise InputError(f"{folder}: is a file, and a folder is needed")
    with naming(folder):
        target.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".draft-", dir=target, ignore_cleanup_errors=True)
    try:
        with scratch as draft:
            yield Path(draft)
            _move(Path(draft), target)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror or error}") from error
    finally:
        if is_new and not any(target.iterdir()):
            target.rmdir()


def _move(draft: Path, target: Path) -> None:
    present, new = set(os.listdir(target)), set(os.listdir(draft))
    old = present.intersection(_earlier_files(target))
    if others := sorted(present & new - old):
        raise InputError(f"{target}: it has {some(others)}, which no export wrote; choose another folder")
    for name in sorted(new, key=lambda name: name == MANIFEST):
        os.replace(draft / name, target / name)
    for name in old - new:
        (target / name).unlink()


def _earlier_files(folder: Path) -> list[str]:
    with suppress(InputError):
        manifest = read_json(folder / MANIFEST)
        if manifest.get("kind") == KIND and isinstance(manifest.get("files"), list):
            return [str(name) for name in manifest["files"]]
    return []
