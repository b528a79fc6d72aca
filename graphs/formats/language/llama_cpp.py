"""Running the programs of llama.cpp that are on PATH."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from placement.graphs.formats.language.gguf_names import shard_names
from placement.graphs.support.errors import PlacementError

FIT, BENCH = "llama-fit-params", "llama-bench"
INSTALL = f"install llama.cpp (for example, conda install -c conda-forge llama.cpp), with {FIT} on PATH"
MIB = 2**20
TIMEOUT_SECONDS = 1800  # enough to load a large model from a slow disk


class LlamaCppError(PlacementError):
    """A program failed. The message is its own."""


def is_installed(program: str = FIT) -> bool:
    return shutil.which(program) is not None


@contextmanager
def without_commas(path: str) -> Iterator[str]:
    """Another name for a model, since llama-bench takes one with a comma for two."""
    if "," not in path:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        links = {x: os.path.join(folder, os.path.basename(x).replace(",", "_")) for x in shard_names(path)}
        try:
            for shard, link in links.items():
                os.symlink(os.path.abspath(shard), link)
        except OSError as error:
            raise LlamaCppError(f"{BENCH} cannot take a path with a comma: {error}") from None
        yield links[path]


def run(program: str, *words: object, check: bool = True) -> subprocess.CompletedProcess[str]:
    # LLAMA_ARG_* stand for flags, which would change the answer or name a model to download.
    env = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
    try:
        done = subprocess.run(
            [program, *map(str, words)],
            env=env | {"GGML_NO_BACKTRACE": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LlamaCppError(f"{program}: {error}") from None
    if check and done.returncode:
        raise failure(done)
    return done


def failure(done: subprocess.CompletedProcess[str]) -> LlamaCppError:
    cause = re.search(r"^[\d.]+ E (.*)|(GGML_ASSERT.*)|^(.*\berror\b.*)", done.stderr, re.MULTILINE)
    said = cause[cause.lastindex or 0] if cause else f"exit status {done.returncode}"
    return LlamaCppError(f"{done.args[0]}: {said.strip()}")
