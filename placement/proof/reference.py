"""What a plan's outputs are held against: the original model, on a runtime of its own where there is one."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Self

import psutil

from placement.envs.executors import unsplit_plan
from placement.envs.executors.backends import installed_backends
from placement.envs.executors.cores import thread_count
from placement.envs.measure.bench import Outputs
from placement.envs.measure.comparison import PRECISION_OF_TYPE, QUANTISED, Comparison
from placement.envs.measure.stopwatch import Stopwatch
from placement.envs.measure.workers import Outcome
from placement.envs.measure.workload import EXAMPLE, Workload
from placement.envs.problem.cluster import Device
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.graphs.formats.pieces import models_of, openvino_hazards
from placement.graphs.graph import Graph
from placement.graphs.ops import QUANTISED_OPS
from placement.graphs.support.errors import InputError
from placement.proof.baselines import backends_of, unsplit_options

REFERENCE_BACKEND = "onnxruntime"  # it defines what an ONNX model means
COPIES_OF_WEIGHTS = 3  # what running a model whole may take of the host's memory


def _hosts(problem: Problem) -> dict[str, Device]:
    """For each runtime, where it runs the model whole: on the host, whatever limits the cluster sets."""
    graph, cluster = problem.graph, problem.cluster
    if COPIES_OF_WEIGHTS * graph.weight_bytes >= psutil.virtual_memory().available:
        roomy = (cluster.device(plan.stages[0].device) for plan in reversed(unsplit_options(problem)))
        return {str(device.backend): device for device in roomy}
    backends = [device.backend for device in cluster.devices if device.backend]
    backends += {REFERENCE_BACKEND} & installed_backends(graph).keys()
    plain = {
        device.backend: device
        for device in reversed(cluster.devices)
        if (device.target or "").lower() == "cpu" and not device.options and thread_count(device) is None
    }
    return {
        name: plain.get(name) or Device(f"{name} on the host", backend=name, target="cpu")
        for name in backends
    }


def _precisions_behind(graph: Graph) -> dict[str, set[str]]:
    """For each output, the coarse types and the quantised ops that it depends on."""
    found = {name: {PRECISION_OF_TYPE.get(tensor.dtype, "f32")} for name, tensor in graph.tensors.items()}
    for op in graph.ops:
        is_quantised = any(word in op.type for word in QUANTISED_OPS)
        read = set[str]().union(*map(found.__getitem__, op.inputs), [QUANTISED] * is_quantised)
        for name in op.outputs:
            found[name] |= read
    return {name: found[name] for name in graph.outputs}


class Reference:
    """Runs plans in a worker, and says whether their outputs are right. It owns the `stopwatch`."""

    def __init__(self, problem: Problem, ray: str | None = None) -> None:
        self._problem, graph, cluster = problem, problem.graph, problem.cluster
        hosts = dict(sorted(_hosts(problem).items(), key=lambda host: host[0] != REFERENCE_BACKEND))
        if REFERENCE_BACKEND in hosts and not all(x.can_be_checked for x in openvino_hazards(graph).values()):
            hosts.pop("openvino", None)  # it may not run the model whole
        self._unsplit = {backend: unsplit_plan(graph, device.name) for backend, device in hosts.items()}
        devices = list(dict.fromkeys([*cluster.devices, *hosts.values()]))
        self.stopwatch = Stopwatch(graph, replace(cluster, devices=devices), problem.objective, ray)
        self.is_local = ray is None
        self.runtime: str | None = None  # the one that gave the expected outputs
        self.has_compared = False
        self._behind = _precisions_behind(graph)
        self._ran: dict[tuple[Plan, Workload], Outcome] = {}
        self.random: set[str] = set()  # outputs that differ from run to run, and are not compared

    def run(self, plan: Plan, workload: Workload = EXAMPLE, beside: Sequence[Plan] = ()) -> Outcome:
        """Its value is the plan's `Outputs`."""
        if (plan, workload) not in self._ran:
            is_new = all(plan != known for known, _ in self._ran)
            self._ran[plan, workload] = self.stopwatch.outputs(plan, beside, workload, twice=is_new)
        return self._ran[plan, workload]

    def _on(self, backend: str, workload: Workload, beside: Sequence[Plan]) -> Outputs | None:
        outcome = self.run(self._unsplit[backend], workload, beside)
        if isinstance(outcome.refusal, InputError):
            raise outcome.refusal
        if not outcome.ok:
            return None
        self.random.update(outcome.value.random)
        arrays = {name: array for name, array in outcome.value.arrays.items() if name not in self.random}
        return replace(outcome.value, arrays=arrays)

    def expected(self, workload: Workload = EXAMPLE, beside: Sequence[Plan] = ()) -> Outputs | None:
        """None if nothing can run the model whole, or all its outputs are random."""
        for backend in self._unsplit:
            if (outputs := self._on(backend, workload, beside)) is not None:
                self.runtime = self.runtime or backend
                return outputs if outputs.arrays else None
        return None

    def compare(
        self, plan: Plan, outputs: Outputs, workload: Workload = EXAMPLE, beside: Sequence[Plan] = ()
    ) -> Comparison | None:
        """An output of quantised ops that one runtime computes alone may follow that runtime's rounding."""
        if (expected := self.expected(workload, beside)) is None:
            return None
        comparison, self.has_compared = self._strictly(outputs, expected), True
        rounded: list[str] = []
        for model in models_of(self._problem.graph):
            names = [x for x in comparison.mismatched if x in model.outputs and QUANTISED in self._behind[x]]
            backend, *others = backends_of(self._problem, plan, model.position)
            if (
                names
                and not others
                and backend in self._unsplit
                and (own := self._on(backend, workload, beside))
            ):
                rounded += set(names) - set(self._strictly(outputs, own).mismatched)
        return self._strictly(outputs, expected, rounded) if rounded else comparison

    def _strictly(self, found: Outputs, expected: Outputs, but: Collection[str] = ()) -> Comparison:
        behind = {name: own if name in but else own - {QUANTISED} for name, own in self._behind.items()}
        return found.compare(expected, behind)

    def disagreeing(
        self, outputs: Collection[str], workload: Workload, beside: Sequence[Plan]
    ) -> tuple[set[str], set[str]]:
        """The runtimes that get some of these outputs wrong, and those that only round them differently."""
        wrong, rounding = set[str](), set[str]()
        if len(self._unsplit) > 1 and (expected := self.expected(workload, beside)) is not None:
            for backend in self._unsplit:
                found = self._on(backend, workload, beside)
                if found and not set(self._strictly(found, expected).mismatched).isdisjoint(outputs):
                    is_near = set(self._strictly(found, expected, outputs).mismatched).isdisjoint(outputs)
                    (rounding if is_near else wrong).add(backend)
        return wrong, rounding

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stopwatch.close()
