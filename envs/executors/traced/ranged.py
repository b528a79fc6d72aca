"""Running a JAX or PyTorch plan over a range of shapes.

A trace holds for some shapes: one in JAX, and most in PyTorch. For others the model is traced again, and each
op of the new trace goes to the stage of its counterpart.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any, cast

import numpy as np

from placement.envs.executors.interface import Executor, Runnable, Values
from placement.envs.executors.traced.stages import Stages, TracedRunnable, check_process, stream_through
from placement.envs.problem.cluster import Cluster
from placement.envs.problem.plan import Plan, Stage
from placement.graphs.formats.traced.program import TracedProgram
from placement.graphs.formats.traced.ranges import Ranges, Shapes, resized
from placement.graphs.graph import Graph

TRACES_KEPT = 64
SHAPES_KEPT = 4096

ExecutorMaker = Callable[[Graph, Cluster], Executor]


class RangedExecutor:
    def __init__(self, graph: Graph, cluster: Cluster, make_executor: ExecutorMaker) -> None:
        self.graph, self._cluster, self._make_executor = graph, cluster, make_executor
        self.program: TracedProgram = graph.source.model
        self.ranges = cast(Ranges, self.program.ranges)
        self.at_top = make_executor(graph, cluster)
        self.sites = cast(Any, self.at_top).sites

    def __call__(self, plan: Plan, /) -> Runnable:
        return RangedRunnable(self, plan)

    def example_inputs(self, seed: int = 0, sizes: Mapping[str, int] | None = None) -> Values:
        examples = self.at_top.example_inputs(seed)
        shapes = self.ranges.shapes_at(sizes or {})
        return {name: resized(x, shapes[name]) if name in shapes else x for name, x in examples.items()}

    def compile_again(self, plan: Plan, program: TracedProgram) -> Stages:
        graph = program.to_graph(self.graph.name)
        return cast(Stages, self._make_executor(graph, self._cluster)(carried_over(plan, self.graph, graph)))


def carried_over(plan: Plan, old: Graph, new: Graph) -> Plan:
    """The plan for another trace of the model. An op with no counterpart runs as early as it can."""
    planned = {op: number for number, stage in enumerate(plan.stages) for op in stage.ops}
    before, after = ([(op.type, op.weights) for op in graph.ops] for graph in (old, new))
    blocks: Sequence[tuple[int, int, int]] = [(0, 0, len(before))]
    if before != after:
        blocks = SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
    pairs = ((old.ops[i + step], new.ops[j + step]) for i, j, count in blocks for step in range(count))
    return Plan(plan.stages_for(new, {ours.name: planned[theirs.name] for theirs, ours in pairs}))


class RangedRunnable(TracedRunnable):
    def __init__(self, executor: RangedExecutor, plan: Plan) -> None:
        self.program, self._executor, self._plan = executor.program, executor, plan
        self._main = cast(TracedRunnable, executor.at_top(plan))
        self._fallbacks = () if self.program.state else plan.fallbacks  # state cannot be in two copies
        order = tuple(executor.graph.position)
        self._unsplit = {each.device: Plan([Stage(each.device, order)]) for each in self._fallbacks}
        self._tops = {plan: self._main} | {
            whole: cast(TracedRunnable, executor.at_top(whole))
            for whole in self._unsplit.values()
            if whole != plan
        }
        self.precisions = {name: kind for top in self._tops.values() for name, kind in top.precisions.items()}
        self.depth = self._main.depth
        self._traces: list[tuple[Plan, Stages]] = []
        self._known: dict[tuple, TracedRunnable] = {}
        self._turn, self._process = threading.RLock(), os.getpid()

    def _runnable_for(self, inputs: Values) -> TracedRunnable:
        key = tuple(tuple(np.shape(inputs[name])) for name in self._executor.ranges.inputs)
        if (runnable := self._known.get(key)) is None:
            check_process(self._process)
            with self._turn:
                runnable = self._choose(dict(zip(self._executor.ranges.inputs, key, strict=True)))
                if len(self._known) == SHAPES_KEPT:
                    self._known.clear()
                self._known[key] = runnable
        return runnable

    def _choose(self, shapes: Shapes) -> TracedRunnable:
        sizes = self._executor.ranges.sizes_of(shapes)
        device = next((each.device for each in self._fallbacks if each.holds(sizes)), None)
        plan = self._plan if device is None else self._unsplit[device]
        top = self._tops[plan]
        if not isinstance(top, Stages) or self.program.covers(shapes):  # the model itself takes any shape
            return top
        for its_plan, stages in self._traces:
            if its_plan == plan and stages.program.covers(shapes):
                return stages
        if len(self._traces) == TRACES_KEPT:
            del self._traces[0]
            self._known.clear()
        self._traces.append((plan, self._executor.compile_again(plan, self.program.traced_for(shapes))))
        return self._traces[-1][1]

    def _run(self, runnable: TracedRunnable, inputs: Values) -> Values:
        if not (self.program.state and isinstance(runnable, Stages) and isinstance(self._main, Stages)):
            return runnable(inputs)
        with self._turn:
            runnable.state = self._main.state
            outputs = runnable(inputs)
            self._main.state = runnable.state
        return outputs

    def _renamed(self, runnable: TracedRunnable, outputs: Values) -> Values:
        ours, theirs = self.program, runnable.program
        if ours is theirs:
            return outputs
        written = {
            ours.updates[x]: new for x, new in theirs.updates.items() if x in ours.updates and new in outputs
        }
        names = dict(zip(ours.results, theirs.results, strict=False)) | written
        return {name: outputs[its] for name, its in names.items()}

    def __call__(self, inputs: Values, /) -> Values:
        runnable = self._runnable_for(inputs)
        return self._renamed(runnable, self._run(runnable, inputs))

    def _start(self, inputs: Values) -> Callable[[], Values]:
        if not isinstance(runnable := self._runnable_for(inputs), Stages):
            outputs = runnable(inputs)
            return lambda: outputs
        finish = runnable.start(inputs)
        return lambda: self._renamed(runnable, finish())

    def stream(self, requests: Iterable[Values]) -> Iterator[Values]:
        return map(self, requests) if self.depth == 1 else stream_through(self._start, requests, self.depth)

    def call_model(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        inputs = self.program.signature.bind(args, kwargs)
        runnable = self._runnable_for(inputs)
        return runnable.program.assemble(runnable.deliver(inputs, self._run(runnable, inputs)))

    def deliver(self, inputs: Values, outputs: Values) -> list[Any]:
        return self._main.deliver(inputs, outputs)

    def to_numpy(self, outputs: Values) -> dict[str, np.ndarray]:
        return self._main.to_numpy(outputs)

    def reset(self) -> None:
        self._main.reset()
