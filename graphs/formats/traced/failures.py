"""A framework's long error, cut down to its cause and the user's own line."""

import sysconfig
import textwrap
import traceback
from pathlib import Path

_LIBRARIES = (*(sysconfig.get_path(key) for key in ("stdlib", "purelib")), str(Path(__file__).parent), "<")


def is_installed(file: str) -> bool:
    """Whether the code of a file is a library's. A notebook's or a prompt's is the user's."""
    return file.startswith(_LIBRARIES[:-1])


def describe_failure(error: BaseException) -> str:
    cause = textwrap.shorten(" ".join(str(error).strip().split("\n\n")[0].splitlines()[:2]), 240)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_LIBRARIES)]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {cause}{where}"
