"""Who may run on a machine now. One table serves every pool of this process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

CPU = "cpu"


@dataclass(eq=False)
class _Claim:
    machine: str
    device: str | None

    def excludes(self, other: "_Claim") -> bool:
        if self.machine != other.machine:
            return False
        # Every task computes on the CPU, so holding that keeps all the others out.
        return CPU in (self.device, other.device) or (self.device is not None and self.device == other.device)


_claims: list[_Claim] = []  # running and waiting, oldest first, so that no claim starves
_changed = threading.Condition()


@contextmanager
def holding(machine: str, device: str | None) -> Iterator[None]:
    """Wait for a turn on the machine: alone on `device`, or with None beside any task that allows it."""
    claim = _Claim(machine, device)
    with _changed:
        _claims.append(claim)
        _changed.wait_for(lambda: not any(map(claim.excludes, _claims[: _claims.index(claim)])))
    try:
        yield
    finally:
        with _changed:
            _claims.remove(claim)
            _changed.notify_all()
