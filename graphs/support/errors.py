"""The errors that reach users. Each message names its cause, and the command line prints it alone."""

import difflib
import importlib
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

REPEAT_SECONDS = 2.0
EXTRAS = ("jax", "plot", "ray", "tensorboard", "transformers")  # those of setup.cfg that users install


class PlacementError(Exception):
    """A job that failed although its input was sound (exit status 1)."""


class InputError(PlacementError, ValueError):
    """A file, name or setting that cannot be used (exit status 2)."""


class InfeasibleError(PlacementError):
    """No plan was found that keeps every hard limit (exit status 1)."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """A message for a name that is not among the known ones, with the nearest of them."""
    choices = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {some(choices, 20)}"
    return f"unknown {kind} {name!r}; {hint}"


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and a count of the rest."""
    listed = list(names)
    shown = ", ".join(map(repr, listed[:limit]))
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit} more"


def not_installed(module: str, extra: str) -> str:
    """A message that says how to install it. What is in none of the EXTRAS comes with the package."""
    wanted = f"'.[{extra}]'" if extra in EXTRAS else "."
    return f"{module} is not installed; in the project's folder, run: pip install {wanted}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(not_installed(module, extra)) from error


@contextmanager
def repeating_interrupts() -> Iterator[None]:
    """A Ctrl-C that lands in a finaliser or a callback is dropped, so it is repeated until the block ends."""
    usual = signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) != usual:
        yield
        return
    timers: list[threading.Timer] = []

    def interrupt(*_: object) -> None:
        timers.append(threading.Timer(REPEAT_SECONDS, signal.raise_signal, [signal.SIGINT]))
        timers[-1].start()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        for timer in timers:
            timer.cancel()


@contextmanager
def unwrapping_interrupts() -> Iterator[None]:
    """Native code that is hit by Ctrl-C may raise another error from it, as Numba does. Undo that."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while isinstance(cause, Exception):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise
