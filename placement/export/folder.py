"""Filling an export folder without harming what is in it."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import PathLike, naming, read_json, write_atomically

MANIFEST, KIND = "manifest.json", "device-placement export"
# A draft is locked while its export lives. Once its files are complete, it lists those that they replace.
DRAFT, LOCK, FILES, COPY, REPLACED = ".draft-", "lock", "files", "copy", "replaced.json"


@contextmanager
def replacing(folder: PathLike) -> Iterator[Path]:
    """A draft folder. Once all is written, its files replace those of an earlier export, and no others."""
    target = Path(folder)
    is_new = not target.exists()
    if not (is_new or target.is_dir()):
        raise InputError(f"{folder}: is a file, and a folder is needed")
    with naming(folder):
        target.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(target)
        # Not mkdtemp, whose folder only its owner could read.
        (draft := target / f"{DRAFT}{secrets.token_hex(4)}").mkdir()
    try:
        with FileLock(draft / LOCK):
            (draft / FILES).mkdir()
            yield draft / FILES
            _record_replaced(draft, target)
            _move(draft, target)
    except OSError as error:
        name = Path(error.filename or "").name
        where = target if name.startswith((DRAFT, LOCK, FILES, COPY)) else target / name
        raise InputError(f"{where}: {error.strerror or error}") from error
    finally:
        if not (draft / REPLACED).exists():  # otherwise the next export finishes the move
            shutil.rmtree(draft, ignore_errors=True)
        if is_new and not any(target.iterdir()):
            target.rmdir()


def _clear_abandoned(target: Path) -> None:
    """Remove the drafts of exports that were killed. One that was killed while it moved is finished first."""
    for draft in target.glob(f"{DRAFT}*/"):
        with suppress(TimeoutError):
            with FileLock(draft / LOCK, timeout=0):
                if (draft / REPLACED).exists() and (draft / FILES / MANIFEST).exists():
                    _move(draft, target)
            shutil.rmtree(draft, ignore_errors=True)


def _record_replaced(draft: Path, target: Path) -> None:
    """Once this is written, the move will be finished: by this export or, if it is killed, by the next."""
    present, new = set(os.listdir(target)), set(os.listdir(draft / FILES))
    old = present.intersection(_earlier_files(target))
    if others := sorted(present & new - old):
        raise InputError(f"{target}: it has {some(others)}, which no export wrote; choose another folder")
    write_atomically(draft / REPLACED, json.dumps({"obsolete": sorted(old - new)}))


def _move(draft: Path, target: Path) -> None:
    """Safe to repeat, and the folder loads at every moment: as the old export, or as the new one.

    The code comes first, since it reads old manifests too. While the other files are copied, the manifest
    sends it to the draft.
    """
    files = draft / FILES
    names = sorted(set(os.listdir(files)) - {MANIFEST})
    code = [*filter(lambda x: (files / x).is_dir(), names), *(x for x in names if x.endswith(".py"))]
    for name in code:
        _copy(files / name, target / name, draft)
    manifest = read_json(files / MANIFEST)
    write_atomically(target / MANIFEST, json.dumps(manifest | {"draft": f"{draft.name}/{FILES}"}))
    for name in (*(name for name in names if name not in code), MANIFEST):
        _copy(files / name, target / name, draft)
    for name in set(os.listdir(target)).intersection(read_json(draft / REPLACED)["obsolete"]):
        shutil.rmtree(target / name) if (target / name).is_dir() else (target / name).unlink()
    (draft / REPLACED).unlink()


def _copy(source: Path, destination: Path, draft: Path) -> None:
    """It never writes into the old file, which a server may have mapped."""
    if source.is_dir():
        destination.mkdir(exist_ok=True)
        for file in source.iterdir():
            _copy(file, destination / file.name, draft)
    else:
        os.replace(shutil.copyfile(source, draft / COPY), destination)


def _earlier_files(folder: Path) -> list[str]:
    with suppress(InputError):
        manifest = read_json(folder / MANIFEST)
        if manifest.get("kind") == KIND and isinstance(manifest.get("files"), list):
            return [str(name) for name in manifest["files"]]
    return []
