"""A plan as the sub-models that the runner compiles: one for each stage and model."""

from dataclasses import dataclass, replace

from placement.envs.executors.entries import device_entry, tuned_for
from placement.envs.executors.runner.onnxruntime_stage import can_share_session
from placement.envs.executors.state import gather_state
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.plan import Plan
from placement.graphs.formats.pieces import Piece, by_model, cut, whole
from placement.graphs.graph import Graph


@dataclass(frozen=True)
class SubModel:
    model: Graph
    device: Device
    ops: tuple[str, ...] | None  # None: the model as its file has it
    alone_for: str | None = None  # the objective, if no other step needs its cores
    same_as: int | None = None  # an earlier step, whose session it can run

    def piece(self, any_size: bool = False) -> Piece:
        """Cut only when it is needed, so that no copy of the weights stays behind."""
        if self.ops is None:
            return whole(self.model, serving=True, any_size=any_size)
        return cut(self.model, self.ops, serving=True)


def steps_of(graph: Graph, cluster: Cluster, plan: Plan) -> list[SubModel]:
    """`graph` is the model's own, or a rewrite of it. Where no model is cut, each runs as its file has it."""
    if len(plan.stages) == 1:  # a rewrite gains nothing in one stage
        graph = graph.source.original or graph
        stages = [(plan.stages[0].device, tuple(graph.position))]
    else:
        graph = plan.graph_for(graph)
        stages = [(stage.device, stage.ops) for stage in gather_state(graph, plan).stages]
    steps = [
        SubModel(model, cluster.device(device), tuple(own))
        for device, ops in stages
        for model, own in by_model(graph, ops)
    ]
    if graph.source.rewrites:
        return _with_twins(steps)
    if any(len(step.ops or ()) < len(step.model) for step in steps):
        return steps
    return [_uncut(step, steps, cluster, plan.objective) for step in steps]


def _uncut(step: SubModel, steps: list[SubModel], cluster: Cluster, objective: str) -> SubModel:
    """A runtime that has its cores to itself may spin on them while it waits for the next request."""
    own, goal = step.device, tuned_for(step.model, cluster, step.device, objective)
    others = [other.device for other in steps if other is not step]
    shares = any(other == own or set(other.cores) & set(own.cores) for other in others)
    return replace(step, ops=None, alone_for=None if shares and goal == "latency" else goal)


def _with_twins(steps: list[SubModel]) -> list[SubModel]:
    """Shards that are one model under two names can run one session, and share its packed weights."""
    from placement.graphs.rewrites.shards import shard_of

    devices = [device_entry(step.device) for step in steps]
    firsts: dict[bytes, int] = {}
    for number, (step, device) in enumerate(zip(steps, devices, strict=True)):
        if step.ops and (shard := shard_of(step.ops[0])) and can_share_session(device, device):
            content = step.piece().model.SerializeToString()
            first = firsts.setdefault(content.replace(f"shard{shard[0]}/".encode(), b"shard/"), number)
            if first != number and can_share_session(device, devices[first]):
                steps[number] = replace(step, same_as=first)
    return steps
