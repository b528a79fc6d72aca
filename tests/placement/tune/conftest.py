import pytest

from placement.envs.measure.workers import InProcessPool
from placement.tune import confirmation, search


@pytest.fixture
def inline(monkeypatch):
    """The real compiler and timer without the process boundary, which costs seconds to set up."""
    monkeypatch.setattr("placement.tune.workers.Pool", lambda *_, **__: InProcessPool())
    monkeypatch.setattr(search, "SECONDS_A_TRIAL", 0)
    monkeypatch.setattr(search, "MAX_SECONDS_A_STEP", 0)
    monkeypatch.setattr(confirmation, "LONGEST_TIMING", 0)


@pytest.fixture
def no_flags(tmp_path):
    path = tmp_path / "no-flags.toml"
    path.write_text("builtin = false\n")
    return path


@pytest.fixture
def store(tmp_path):
    return tmp_path / "tuned.jsonl"
