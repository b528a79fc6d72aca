import os
import signal
import time
from dataclasses import replace

import pytest

from placement import InputError
from placement.envs.measure.workers import Pool
from placement.tune.jobs.store import CompilerSettings, Entry, Evidence, Store

EVIDENCE = Evidence(1.25, 1.2, 0.005, 0.004, 100, 3, 0.0, "2026-12-25")
ENTRY = Entry("f", "0" * 20, "cpu: any", "jaxlib 1", CompilerSettings({"flag": 1}), "0" * 20, EVIDENCE)


def numbered(number):
    return replace(ENTRY, program=f"{number:020x}")


def put_many(path, numbers):
    for number in numbers:
        Store(path).put(numbered(number))


def die_while_writing(path):
    os.replace = lambda *_: os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM)) or time.sleep(9)
    Store(path).put(numbered(99))


def test_concurrent_writers_and_a_kill_lose_nothing_and_the_lines_stay_sorted(tmp_path):
    store = Store(tmp_path / "tuned.jsonl")
    with Pool(2) as pool:
        writers = [pool.submit(put_many, store.path, range(first, 40, 2)) for first in (1, 0)]
        assert all(writer.result().ok for writer in writers)
        before = store.path.read_text()
        assert pool.run(die_while_writing, store.path).status == "crash"
    assert store.path.read_text() == before
    store.put(numbered(40))
    assert list(store.read().values()) == list(map(numbered, range(41)))
    assert store.path.read_text().startswith(before)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2 is newer"),
        ('"speedup": 1.25', '"speedup": "fast"', "line 2: \"speedup\" cannot be 'fast'"),
        ('"program": "00', '"program": "../', "'../0+' is not a fingerprint"),
        ('{"name"', '<<<<<<< HEAD\n{"name"', "line 2 is not valid JSON"),
    ],
)
def test_a_damaged_store_is_named_and_never_overwritten(tmp_path, old, new, message):
    store = Store(tmp_path / "tuned.jsonl")
    store.put(ENTRY)
    store.path.write_text(damaged := store.path.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"tuned.jsonl: .*{message}"):
        store.put(numbered(1))
    assert store.path.read_text() == damaged
