"""The order and overlap of stages, with Python functions as the stages."""

import gc
import os
import threading
from dataclasses import dataclass, field

import numpy as np
import pytest

from placement.envs.cluster import Device
from placement.envs.executors import cores
from placement.envs.executors.pipeline import Pipeline
from placement.envs.executors.runner import Runner
from placement.graphs.graph import Graph, Op, Tensor

PATIENCE = 300
A, B = Device("A"), Device("B")
X = {"x": np.ones(1, np.float32)}
GRAPH = Graph([Op("op", "Op", ("x",), ("y",))], [Tensor(name, 4, (1,), "float32") for name in "xy"])


@dataclass
class Sum:
    """Adds its inputs, after doing something else."""

    inputs: str
    outputs: str
    first: object = lambda: None
    precisions: dict = field(default_factory=dict)
    width: int = 1

    def new_call(self):
        return self

    def __call__(self, values):
        self.first()
        values[self.outputs] = sum(values[name] for name in self.inputs)


@pytest.fixture
def four_cores(monkeypatch):
    """A system with four cores that cannot pin."""
    monkeypatch.delattr(os, "sched_setaffinity", raising=False)
    monkeypatch.setattr(cores, "core_count", lambda: 4)
    monkeypatch.setattr(cores, "physical_cores", lambda: [(0,), (1,), (2,), (3,)])


def test_branches_on_two_devices_run_at_the_same_time():
    meet = threading.Barrier(2, timeout=PATIENCE).wait
    stages = [Sum("x", "a"), Sum("a", "b", meet), Sum("a", "c", meet), Sum("bc", "y")]
    with Runner(GRAPH, stages, [A, A, B, B]) as runner:
        assert [runner(X)["y"] for _ in range(3)] == [2, 2, 2]


def test_devices_that_share_a_core_keep_the_plan_order(four_cores):
    order = []
    stages = [Sum("x", name, lambda name=name: order.append(name)) for name in "abcy"]
    wide, narrow = Device("wide", cores=(0, 1)), Device("narrow", cores=(1,))
    with Runner(GRAPH, stages, [narrow, wide, narrow, wide]) as runner:
        for _ in range(20):
            runner(X)
    assert "".join(order) == "abcy" * 20


def test_a_request_waits_for_a_stage_that_nothing_reads():
    done, go = [], threading.Event()
    stages = [Sum("x", "y", go.set), Sum("x", "a", lambda: done.append(go.wait(PATIENCE)))]
    with Runner(GRAPH, stages, [A, B]) as runner:
        runner(X)
        assert done == [True]


@pytest.mark.parametrize(
    ("kind", "where", "error"),
    [(Runner, 0, OSError), (Runner, 1, OSError), (Runner, 2, KeyboardInterrupt), (Pipeline, 1, OSError)],
)
def test_a_failure_reaches_the_caller_and_the_next_request_works(kind, where, error):
    pending = [error()]

    def fail_once():
        if pending:
            raise pending.pop()

    stages = [Sum("x", "a"), Sum("a", "b"), Sum("ab", "c"), Sum("c", "y")]
    stages[where].first = fail_once
    with kind(GRAPH, stages, [A, B, A, B]) as runner:
        with pytest.raises(error):
            runner(X)
        assert runner({"x": np.float32([5])})["y"] == 10


def test_threads_end_with_their_runner():
    threads = []
    runner = Runner(
        GRAPH, [Sum("x", "a"), Sum("a", "y", lambda: threads.append(threading.current_thread()))], [A, B]
    )
    runner(X)
    assert threads[0].is_alive()
    del runner
    gc.collect()
    assert not threads[0].is_alive()


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(cores.physical_cores()) < 2, reason="needs pinning"
)
def test_stages_run_on_their_cores_and_the_caller_gets_its_own_back():
    before, seen = os.sched_getaffinity(0), []
    stages = [Sum(*names, lambda: seen.append(os.sched_getaffinity(0))) for names in ("xa", "ay")]
    with Runner(GRAPH, stages, [Device("A", cores=(1,)), Device("B", cores=(0,))]) as runner:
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
    with Pipeline(GRAPH, stages, [A, B]) as pipeline:
        results = pipeline.stream({"x": np.float32([i])} for i in range(10))
        assert [result["y"].item() for result in results] == list(range(0, 20, 2))


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(0,)], {"cpu": (0,)}),
        ([(0, 2), (1, 3)], {"cpu": (0, 1, 2, 3), "core0": (0, 2), "core1": (1, 3)}),
        ([(i,) for i in range(6)], {"cpu": (0, 1, 2, 3, 4, 5), "half0": (0, 1, 2), "half1": (3, 4, 5)}),
    ],
)
def test_core_sets_keep_hyper_threads_together(groups, expected, monkeypatch):
    monkeypatch.setattr(cores, "physical_cores", lambda: groups)
    assert dict(cores.core_sets()) == expected
