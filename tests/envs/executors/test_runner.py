"""The order and overlap of stages, with Python functions as the stages."""

import gc
import os
import threading
import time
from dataclasses import dataclass

import numpy as np
import pytest

from placement.envs.executors.runner.cores import usable_cores
from placement.envs.executors.runner.routes import Choice, Route, Runner

PATIENCE = 300
X = {"x": np.ones(1, np.float32)}
ENDS = {"inputs": {"x": {"shape": [1], "dtype": "float32"}}, "outputs": ["y"]}


def device(name, *cores):
    return {"name": name, "cores": cores}


A, B = device("A"), device("B")


@dataclass
class Sum:
    """Adds its inputs, after doing something else."""

    inputs: str
    outputs: str
    first: object = lambda: None
    width = 1
    reuses_buffers = False

    def new_call(self):
        return self

    def __call__(self, values):
        self.first()
        values[self.outputs] = sum(values[name] for name in self.inputs)


def runner_of(stages, devices):
    steps = [(lambda stage=stage: stage, where) for stage, where in zip(stages, devices, strict=True)]
    return Runner(ENDS, [Choice(Route(steps, ENDS), {})])


def numbered(count):
    return ({"x": np.float32([number])} for number in range(count))


def test_branches_on_two_devices_run_at_the_same_time():
    meet = threading.Barrier(2, timeout=PATIENCE).wait
    stages = [Sum("x", "a"), Sum("a", "b", meet), Sum("a", "c", meet), Sum("bc", "y")]
    with runner_of(stages, [A, A, B, B]) as runner:
        assert [runner(X)["y"] for _ in range(3)] == [2, 2, 2]


def test_devices_that_share_a_core_keep_the_plan_order():
    order = []
    stages = [Sum("x", name, lambda name=name: order.append(name)) for name in "abcy"]
    wide, narrow = device("wide", 0, 1), device("narrow", 1)
    with runner_of(stages, [narrow, wide, narrow, wide]) as runner:
        for _ in range(20):
            runner(X)
    assert "".join(order) == "abcy" * 20


def test_a_request_waits_for_a_stage_that_nothing_reads():
    done, go = [], threading.Event()
    stages = [Sum("x", "y", go.set), Sum("x", "a", lambda: done.append(go.wait(PATIENCE)))]
    with runner_of(stages, [A, B]) as runner:
        runner(X)
        assert done == [True]


@pytest.mark.parametrize(
    ("streamed", "where", "error"),
    [(False, 0, OSError), (False, 1, OSError), (False, 2, KeyboardInterrupt), (True, 1, OSError)],
)
def test_a_failure_reaches_the_caller_and_the_next_request_works(streamed, where, error):
    pending = []

    def fail_once():
        if pending:
            raise pending.pop()

    stages = [Sum("x", "a"), Sum("a", "b"), Sum("ab", "c"), Sum("c", "y")]
    stages[where].first = fail_once
    with runner_of(stages, [A, B, A, B]) as runner:
        for _ in range(2 * runner.depth):  # so that it would run out of buffers if failures kept them
            pending.append(error())
            with pytest.raises(error):
                list(runner.stream([X])) if streamed else runner(X)
        assert runner({"x": np.float32([5])})["y"] == 10


def test_threads_end_with_their_runner():
    threads = []
    runner = runner_of(
        [Sum("x", "a"), Sum("a", "y", lambda: threads.append(threading.current_thread()))], [A, B]
    )
    runner(X)
    assert threads[0].is_alive()
    del runner
    gc.collect()
    assert not threads[0].is_alive()


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or len(usable_cores()) < 2, reason="needs pinning")
def test_stages_run_on_their_cores_and_the_caller_gets_its_own_back():
    before, seen = os.sched_getaffinity(0), []
    stages = [Sum(*names, lambda: seen.append(os.sched_getaffinity(0))) for names in ("xa", "ay")]
    with runner_of(stages, [device("A", 1), device("B", 0)]) as runner:
        runner(X)
    assert seen == [{sorted(before)[1]}, {sorted(before)[0]}]
    assert os.sched_getaffinity(0) == before


def test_a_pipeline_starts_a_request_before_the_last_has_ended():
    barrier = threading.Barrier(2, timeout=PATIENCE)
    second_call, first_call = iter([False, True]), iter([True])
    stages = [
        Sum("x", "a", lambda: next(second_call, False) and barrier.wait()),
        Sum("aa", "y", lambda: next(first_call, False) and barrier.wait()),
    ]
    with runner_of(stages, [A, B]) as pipeline:
        results = pipeline.stream({"x": np.float32([i])} for i in range(10))
        assert [result["y"].item() for result in results] == list(range(0, 20, 2))


def test_the_requests_before_a_bad_one_get_their_outputs():
    with runner_of([Sum("x", "a"), Sum("a", "y")], [A, B]) as runner:
        results = runner.stream([*numbered(2), {"z": 0}])
        assert [next(results)["y"].item() for _ in range(2)] == [0, 1]
        with pytest.raises(ValueError, match="no inputs 'z'"):
            next(results)


def test_closing_loses_no_request():
    runner = runner_of([Sum("x", "a"), Sum("aa", "b"), Sum("b", "y")], [A, B, A])
    results = runner.stream(numbered(10))
    first = next(results)
    runner.close()
    assert [result["y"].item() for result in (first, *results, runner(X))] == [*range(0, 20, 2), 2]


def test_no_two_requests_use_a_core_at_once():
    core, clashes = threading.Lock(), []

    def use_core():
        if not core.acquire(blocking=False):
            return clashes.append(True)
        time.sleep(0.001)
        return core.release()

    stages = [Sum("x", "a", use_core), Sum("a", "y", use_core)]
    with runner_of(stages, [device("wide", 0, 1), device("narrow", 1)]) as runner:
        assert len(list(runner.stream(numbered(20)))) == 20
    assert not clashes
