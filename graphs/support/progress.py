"""How long work reports on itself. Silent unless a listener, such as the command line, is attached."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Listener = Callable[[str], None]

_listeners: list[Listener] = []
_titles: list[str] = []


def report(status: str) -> None:
    """Say what is going on now. Cheap enough to call on every step; the listener throttles."""
    for listener in _listeners:
        listener(": ".join([*_titles, status]))


@contextmanager
def titled(title: str) -> Iterator[None]:
    """Reports inside it start with the title, so that a part does not hide how far the whole is."""
    report(title)
    _titles.append(title)
    try:
        yield
    finally:
        _titles.pop()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
