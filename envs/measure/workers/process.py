"""A worker that is a child process. Calls go down its standard input and outcomes come up its output.

loky and Pebble take 2.2 and 1.7 times the CPU time to start a worker. loky cannot time a task out, and Pebble
runs the user's script again in each worker.
"""

import ctypes
import faulthandler
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

from placement.envs.measure.workers.outcome import Outcome, perform, timed_out, unpack, wait_until

BOOT = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve()"
LENGTH_BYTES = 8
KEPT_OUTPUT_BYTES = 8000
PR_SET_PDEATHSIG = 1


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(LENGTH_BYTES, "little"))
    pipe.write(message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes | None:
    """The next message, or None once the other side is gone."""
    header = pipe.read(LENGTH_BYTES)
    if len(header) < LENGTH_BYTES:
        return None
    length = int.from_bytes(header, "little")
    message = pipe.read(length)
    return message if len(message) == length else None


class ProcessWorker:
    """The parent's end. The thread that makes one must outlive it: Linux ties the child to that thread."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.machine = socket.gethostname()
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed with the worker)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", BOOT, json.dumps([os.path.abspath(entry) for entry in sys.path])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env={**os.environ, **env},
        )

    def call(self, call: bytes, timeout: float | None, hold: str | None) -> Outcome:
        return unpack(self.exchange(call, timeout))

    def exchange(self, call: bytes, timeout: float | None) -> bytes | Outcome:
        """The packed reply, or what happened in its place."""
        replies: list[bytes | None] = []
        answered = threading.Event()

        def converse() -> None:
            assert self._process.stdin and self._process.stdout
            try:
                _send(self._process.stdin, call)
                replies.append(_receive(self._process.stdout))
            except (OSError, ValueError):
                replies.append(None)
            finally:
                answered.set()

        self._output.truncate(0)
        threading.Thread(target=converse, daemon=True).start()
        if not wait_until(answered.wait, timeout):
            self.kill()
            return timed_out(timeout, self._last_output())
        if replies and replies[0] is not None:
            return replies[0]
        return Outcome("crash", error=f"the worker {self._ending()}", details=self._last_output())

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._output):
            with suppress(OSError):
                assert stream
                stream.close()

    def _ending(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.kill()
        status = self._process.wait()
        if status >= 0:
            return f"exited with status {status}"
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"

    def _last_output(self) -> str:
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - KEPT_OUTPUT_BYTES))
        return self._output.read().decode(errors="replace")


def serve() -> None:
    """The child's end."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    faulthandler.enable()
    # Have Linux kill us when the parent dies. `listen` cannot, if native code holds the interpreter's lock.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    del sys.argv[1:]

    # Keep the pipes private, so that a task's prints and reads cannot garble them.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        while (call := _receive(incoming)) is not None:
            calls.put(call)
        os._exit(0)  # the parent is gone

    threading.Thread(target=listen, daemon=True).start()
    try:
        while True:
            _send(outgoing, perform(calls.get()))
    except SystemExit as stop:  # a normal shutdown would wait for the listener's read
        print(f"SystemExit: {stop.code}", file=sys.stderr, flush=True)
        os._exit(stop.code if isinstance(stop.code, int) else 1)
