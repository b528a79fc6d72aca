"""Running many requests as a pipeline."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from .errors import RunError

Given = TypeVar("Given")
Result = TypeVar("Result")


def pipelined(
    start: Callable[[Given], Callable[[], Result]], requests: Iterable[Given], depth: int
) -> Iterator[Result]:
    """Their results in order, with up to `depth` in flight. `start` gives what waits for one's result."""
    flying: deque[Callable[[], Result]] = deque()
    started, process = map(start, requests), os.getpid()
    while True:
        if os.getpid() != process:
            raise RunError("a stream cannot be carried over a fork; start a new one")
        try:
            flying.extend(islice(started, depth - len(flying)))
        except Exception:  # the requests before a bad one still get their results
            while flying:
                yield flying.popleft()()
            raise
        if not flying:
            return
        yield flying.popleft()()
