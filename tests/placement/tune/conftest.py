from concurrent.futures import Future

import pytest

from placement.envs.workers.outcome import pack, perform, unpack
from placement.tune import confirmation, search


class InlinePool:
    """The real compiler and timer without the process boundary, which costs seconds to set up."""

    size = 1

    def __init__(self, *_, **__):
        pass

    def submit(self, function, *args, **options):
        future = Future()
        future.set_result(self.run(function, *args))
        return future

    def run(self, function, *args, **options):
        return unpack(perform(pack(function, args)))

    def close(self):
        pass


@pytest.fixture
def inline(monkeypatch):
    monkeypatch.setattr("placement.tune.lab.Pool", InlinePool)
    monkeypatch.setattr(search, "SECONDS_A_TRIAL", 0)
    monkeypatch.setattr(search, "MOST_SECONDS_A_STEP", 0)
    monkeypatch.setattr(confirmation, "LONGEST_TIMING", 0)


@pytest.fixture
def no_flags(tmp_path):
    path = tmp_path / "no-flags.toml"
    path.write_text("builtin = false\n")
    return path


@pytest.fixture
def store(tmp_path):
    return tmp_path / "tuned.jsonl"
