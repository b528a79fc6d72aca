import ctypes
import itertools
import os
import subprocess
import sys
import time

import psutil
import pytest

from placement import InputError, PlacementError
from placement.envs.measure.workers import Pool

calls = itertools.count()


def count_calls():
    return next(calls)


def span(seconds):
    started = time.time()
    time.sleep(seconds)
    return started, time.time()


def refuse():
    raise InputError("model.onnx: no such op")


def die():
    print("last words", file=sys.stderr, flush=True)
    ctypes.string_at(0)


def test_a_worker_keeps_its_state_until_a_fresh_one_is_asked_for():
    with Pool(1, env={"COLOUR": "red"}) as pool:
        assert [pool.run(count_calls).value for _ in range(3)] == [0, 1, 2]
        assert pool.run(count_calls, fresh=True).value == 0
        assert pool.run(lambda: print("noise") or os.environ["COLOUR"]).value == "red"
        assert [outcome.value for outcome in pool.map(abs, [-1, 2, -3])] == [1, 2, 3]


def test_an_error_is_data_and_the_worker_lives_on():
    with Pool(1) as pool:
        pid = pool.run(os.getpid).value
        outcome = pool.run(divmod, 1, 0)
        assert (outcome.status, outcome.error[:17]) == ("error", "ZeroDivisionError")
        with pytest.raises(PlacementError, match="ZeroDivisionError"):
            outcome.unwrap()
        with pytest.raises(InputError, match=r"^model.onnx: no such op$"):
            pool.run(refuse).unwrap()
        assert pool.run(lambda: (x for x in "cannot be sent")).status == "error"
        assert pool.run(os.getpid).value == pid


def test_a_crash_an_exit_and_a_hang_are_data_and_the_worker_is_replaced():
    with Pool(1) as pool:
        crash = pool.run(die)
        assert crash.status == "crash"
        assert "last words" in crash.details
        assert pool.run(sys.exit, 3).error == "the worker exited with status 3"
        pid = pool.run(os.getpid).value
        assert pool.run(time.sleep, 1000, timeout=0.3).status == "timeout"
        assert not psutil.pid_exists(pid)
        assert pool.run(abs, -4).value == 4


def test_a_task_that_holds_the_cpu_overlaps_no_task_of_any_pool():
    with Pool(2) as compilers, Pool(1) as timers:
        others = [compilers.submit(span, 0.1) for _ in range(6)]
        held = [timers.submit(span, 0.1, hold="cpu") for _ in range(2)]
        for start, end in (future.result().value for future in held):
            for other_start, other_end in (future.result().value for future in others):
                assert other_end <= start or end <= other_start


def test_closing_ends_running_tasks_and_cancels_the_rest():
    with Pool(1) as pool:
        pid = pool.run(os.getpid).value
        pool.submit(time.sleep, 1000)
        waiting = pool.submit(abs, 1)
    wait_for(lambda: waiting.cancelled() and not psutil.pid_exists(pid))


def test_a_script_needs_no_main_guard_and_its_workers_die_with_it(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import os, time\n"
        "from placement.envs.measure.workers import Pool\n"
        "def pid():\n"
        "    return os.getpid()\n"
        "pool = Pool(1)\n"
        "print(pool.run(pid).value, flush=True)\n"
        "pool.run(time.sleep, 1000)\n"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=env) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    wait_for(lambda: has_ended(worker))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")
