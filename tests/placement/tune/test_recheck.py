import pytest

from placement.tune.failures import kept_failures
from placement.tune.jobs.store import Store
from placement.tune.workload import capture_call
from tests.placement.tune.jobs.entries import entry_for, here
from tests.placement.tune.programs import FAST, SLOW, WRONG, X, sized

pytestmark = pytest.mark.usefixtures("inline")
OLD = "jaxlib 0.0.1"


def add(store, width, rounds, flags=None, **changes):
    capture = capture_call(sized(rounds), (X[:width],), {}).capture
    entry = entry_for(capture, flags, {"rounds": rounds}, **changes)
    Store(store).put(entry)
    capture.save(Store(store).folder)
    return entry


def recheck(cli, store):
    rows = cli("tune", "recheck", "--store", store, "--seconds", 1e5, "--json").json["entries"]
    return {row["program"]: row["action"] for row in rows}


def test_a_new_compiler_gets_the_good_entries_and_not_the_slow_wrong_or_refused(cli, store):
    good = add(store, 64, FAST, compiler=OLD)
    slow, wrong = add(store, 63, SLOW * 5, compiler=OLD), add(store, 62, WRONG, compiler=OLD)
    refused = add(store, 61, FAST, {"xla_flag_of_old": True}, compiler=OLD)
    elsewhere = add(store, 60, FAST, hardware="cpu: another")
    retired = {entry.program: "retired" for entry in (slow, wrong, refused)}
    assert recheck(cli, store) == {good.program: "carried", **retired}

    entries = Store(store).read()
    assert all(entries[entry.key] == entry for entry in (good, slow, wrong, refused, elsewhere))
    assert Store(store).active(good.program, here()).evidence.speedup > 2
    assert "differs from the default" in entries[wrong.program, *here()].reason
    assert len(kept_failures(Store(store))) == 2
    assert recheck(cli, store) == {good.program: "kept"}


def test_the_loop_retires_a_slow_entry_and_leaves_one_that_it_cannot_check(cli, store, monkeypatch):
    slow, orphan = add(store, 64, SLOW * 5), add(store, 63, FAST)
    (Store(store).folder / "programs" / f"{orphan.program}.json").unlink()
    pauses = []

    def pause(seconds):
        pauses.append(seconds)
        if len(pauses) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("placement.cli.tune.time.sleep", pause)
    outcome = cli("tune", "recheck", "--store", store, "--every", 7)
    assert (outcome.status, pauses) == (130, [7, 7])
    assert (outcome.out.count("retired"), outcome.out.count("unchecked")) == (1, 2)
    assert Store(store).active(slow.program, here()) is None
    assert Store(store).active(orphan.program, here()) == orphan
