"""The executor of ONNX and OpenVINO models. Each stage is a sub-model, compiled by its device's back end."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, cast

from placement.envs.executors.backends import find_backend, unsplit_plan
from placement.envs.executors.cores import check_cores
from placement.envs.executors.entries import MEMBERS, device_entry, stage_entry, uses_hetero
from placement.envs.executors.interface import Runnable, Values
from placement.envs.executors.runner.errors import RefusedError, RunError
from placement.envs.executors.runner.onnxruntime_stage import SharedStage
from placement.envs.executors.runner.routes import ONE_LANE, Choice, Route, Runner
from placement.envs.executors.runner.stage import CompiledStage
from placement.envs.executors.steps import SubModel, steps_of
from placement.envs.executors.values import describe_ends, example_inputs, our_error, our_errors
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.plan import Plan
from placement.graphs.formats.pieces import Piece
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError

PROBE_OPS = ("Neg", "Abs") * 4


class StageBackend(Protocol):
    def compile_stage(
        self, graph: Graph, piece: Piece, device: Device, alone_for: str | None
    ) -> CompiledStage:
        """`alone_for` is the objective if the piece is the whole model, which has the device to itself."""


class StagedRunnable(Runnable):
    """The runner, with this package's errors."""

    def __init__(self, runner: Runner, precisions: Mapping[str, str]) -> None:
        self.runner, self.precisions, self.depth = runner, precisions, runner.depth

    def __call__(self, inputs: Values, /) -> Values:
        try:  # `our_errors` would add to every request
            return self.runner(inputs)
        except (RefusedError, RunError) as error:
            raise our_error(error) from error.__cause__

    def stream(self, requests: Iterable[Values]) -> Iterator[Values]:
        with our_errors():
            yield from self.runner.stream(requests)

    def reset(self) -> None:
        with our_errors():
            self.runner.reset()

    def close(self) -> None:
        self.runner.close()


class StagedExecutor:
    def __init__(self, graph: Graph, cluster: Cluster) -> None:
        self._graph, self._cluster = graph, cluster

    def example_inputs(self, seed: int = 0, sizes: Mapping[str, int] | None = None) -> Values:
        return example_inputs(self._graph, seed, sizes)

    def __call__(self, plan: Plan, /) -> Runnable:
        original = self._graph.source.original or self._graph
        manifest = describe_ends(original) | {"execution": self._cluster.execution}
        compiler = _Compiler(self._cluster, manifest)
        wholes = {
            name: compiler.route(original, unsplit_plan(original, name, plan.objective))
            for name in {fallback.device for fallback in plan.fallbacks}
        }
        choices = [Choice(wholes[each.device], each.sizes, each.work) for each in plan.fallbacks]
        choices.append(Choice(compiler.route(self._graph, plan), {}))
        with our_errors():
            return StagedRunnable(
                Runner(manifest, choices, plan.objective == "throughput"), compiler.precisions
            )


class _Compiler:
    """Makes the routes of one plan, and notes what each device computes in."""

    def __init__(self, cluster: Cluster, manifest: Mapping[str, Any]) -> None:
        self._cluster, self._manifest = cluster, manifest
        self.precisions: dict[str, str] = {}

    def route(self, graph: Graph, plan: Plan) -> Route:
        steps = steps_of(graph, self._cluster, plan)
        for step in steps:
            if step.device.backend is None:
                raise InputError(f"device {step.device.name!r} is described and has no backend to run on")
            check_cores(step.device)
        on_openvino = len(steps) > 1 and all(step.device.backend == "openvino" for step in steps)
        if on_openvino and uses_hetero(plan.graph_for(graph), self._cluster, plan):
            from placement.envs.executors.hetero import compile_hetero, precisions_of

            self.precisions |= precisions_of(steps[0].model, [step.device for step in steps])
            return Route([(partial(compile_hetero, steps), ONE_LANE)], self._manifest)
        if members := [self._cluster.device(name) for name in steps[0].device.options.get(MEMBERS, ())]:
            from placement.envs.executors.hetero import compile_unplaced, precisions_of

            self.precisions |= precisions_of(steps[0].model, members)
            return Route([(partial(compile_unplaced, steps[0].model, members), ONE_LANE)], self._manifest)
        loaders = [
            (partial(self._compile, s), device_entry(s.device) | {"name": s.device.name}) for s in steps
        ]
        return Route(loaders, self._manifest)

    def _compile(self, step: SubModel) -> CompiledStage:
        if step.same_as is not None:
            return SharedStage(stage_entry(step.piece()) | {"same_as": step.same_as})
        backend = cast(StageBackend, find_backend(step.device.backend, step.model))
        stage = backend.compile_stage(step.model, step.piece(), step.device, step.alone_for)
        self.precisions[step.device.name] = stage.precision
        return stage


def probe_graph(elements: int) -> Graph:
    from onnx import TensorProto, helper

    from placement.graphs.formats.dims import Dims
    from placement.graphs.formats.onnx.graph import from_onnx

    nodes = [helper.make_node(kind, [f"t{i}"], [f"t{i + 1}"], f"op{i}") for i, kind in enumerate(PROBE_OPS)]
    first, last = (
        helper.make_tensor_value_info(f"t{i}", TensorProto.FLOAT, [elements]) for i in (0, len(nodes))
    )
    model = helper.make_model(
        helper.make_graph(nodes, "probe", [first], [last]),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    graph = from_onnx(model, Dims(), name="probe", origin="")
    graph.source = replace(graph.source, origin=None)
    return graph
