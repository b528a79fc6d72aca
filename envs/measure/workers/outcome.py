"""What crosses the process boundary: a packed call on the way out, an outcome on the way back."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import cloudpickle

from placement.graphs.support.errors import PlacementError

Status = Literal["ok", "error", "crash", "timeout", "lost"]  # only a Ray worker can be lost

POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Outcome:
    """How a task ended. A failure is data: `error` is one line, `details` the traceback or last output."""

    status: Status
    value: Any = None
    error: str = ""
    details: str = ""
    seconds: float = 0.0
    refusal: PlacementError | None = None  # the task's own error, where it was one meant for users

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def unwrap(self) -> Any:
        """The value, or else raise: the task's own PlacementError, or one that describes the failure."""
        if self.ok:
            return self.value
        if self.refusal is not None:
            raise self.refusal
        failure = PlacementError(self.error)
        failure.add_note(self.details)
        raise failure


def pack(function: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """Functions of the main script travel by value, so a worker never runs that script again."""
    return bytes(cloudpickle.dumps((function, args)))


def attempt(work: Callable[[], Any]) -> Outcome:
    started = time.perf_counter()
    try:
        return Outcome("ok", work(), seconds=time.perf_counter() - started)
    except Exception as error:
        refusal = error if isinstance(error, PlacementError) else None
        first_line = str(error).strip().partition("\n")[0]
        summary = first_line if refusal else f"{type(error).__name__}: {first_line}"
        return Outcome("error", None, summary, traceback.format_exc(), time.perf_counter() - started, refusal)


def perform(call: bytes) -> bytes:
    """Run a packed call, in the worker, and return its packed outcome."""

    def work() -> Any:
        function, args = cloudpickle.loads(call)
        return function(*args)

    outcome = attempt(work)
    packed = attempt(lambda: cloudpickle.dumps(outcome))  # a value may not pickle
    return bytes(packed.value if packed.ok else cloudpickle.dumps(packed))


def unpack(reply: bytes | Outcome) -> Outcome:
    outcome: Outcome = cloudpickle.loads(reply) if isinstance(reply, bytes) else reply
    return outcome


def wait_until(done_within: Callable[[float], bool], timeout: float | None) -> bool:
    """Wait in short steps and count those, so that time spent suspended (Ctrl-Z, sleep) is no hang."""
    waited = 0.0
    while timeout is None or waited < timeout:
        step = POLL_SECONDS if timeout is None else min(POLL_SECONDS, timeout - waited)
        if done_within(step):
            return True
        waited += step
    return False


def timed_out(timeout: float | None, details: str = "") -> Outcome:
    return Outcome("timeout", error=f"the worker gave no answer within {timeout:g} s", details=details)
