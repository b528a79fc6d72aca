"""A plan: which ops run where, in which order, and the file that keeps it."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from placement.envs.cluster import Cluster
from placement.envs.cluster_file import cluster_from_tables, cluster_to_tables
from placement.graphs.errors import InputError, some
from placement.graphs.files import PathLike, check_version, naming, read_json, write_atomically
from placement.graphs.graph import Graph

VERSION = 1


@dataclass(frozen=True)
class Stage:
    """The ops that one device runs as one call."""

    device: str
    ops: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "ops", tuple(self.ops))


@dataclass(frozen=True)
class Plan:
    """Stages in order. Two plans are equal when their stages are; the rest says where a plan came from."""

    stages: Sequence[Stage]
    cluster: Cluster | None = field(default=None, compare=False, repr=False)
    fingerprint: str | None = field(default=None, compare=False, repr=False)
    digests: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    shapes: Mapping[str, int] = field(default_factory=dict, compare=False, repr=False)  # symbolic dimensions
    objective: str = field(default="latency", compare=False, repr=False)
    method: str | None = field(default=None, compare=False)
    seed: int | None = field(default=None, compare=False, repr=False)
    results: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # JSON values

    def __post_init__(self) -> None:
        object.__setattr__(self, "stages", tuple(self.stages))

    @property
    def devices(self) -> dict[str, str]:
        """Each op's device, by name."""
        return {op: stage.device for stage in self.stages for op in stage.ops}

    def checked(self, graph: Graph, cluster: Cluster) -> "Plan":
        """This plan with the cluster's spelling of devices and each stage's ops in a runnable order.

        Raises InputError if it is for another model or goes against the data flow.
        """
        self.check_model(graph)
        turn = np.argsort([graph.position[op] for stage in self.stages for op in stage.ops])
        stage_of = np.repeat(np.arange(len(self.stages)), [len(stage.ops) for stage in self.stages])[turn]
        parents, children = graph.arrays.edges
        if len(backwards := np.flatnonzero(stage_of[parents] > stage_of[children])):
            maker, reader = parents[backwards[0]], children[backwards[0]]
            raise InputError(
                f"the plan goes against the data flow: {graph.ops[reader].name!r} in stage "
                f"{stage_of[reader] + 1} reads {graph.ops[maker].name!r} of stage {stage_of[maker] + 1}"
            )
        shuffled = set(stage_of[parents[turn[parents] > turn[children]]].tolist())
        spelling = {name: cluster.device(name).name for name in {stage.device for stage in self.stages}}

        def tidied(number: int, stage: Stage) -> Stage:
            if number in shuffled:
                return Stage(spelling[stage.device], tuple(sorted(stage.ops, key=graph.position.__getitem__)))
            return (
                stage if spelling[stage.device] == stage.device else Stage(spelling[stage.device], stage.ops)
            )

        stages = [tidied(number, stage) for number, stage in enumerate(self.stages) if stage.ops]
        return replace(self, stages=stages)

    def check_model(self, graph: Graph) -> None:
        listed = Counter(op for stage in self.stages for op in stage.ops)
        if repeated := [op for op, count in listed.items() if count > 1]:
            raise InputError(f"the plan lists the ops {some(repeated)} more than once")
        differences = []
        if extra := [op for op in listed if op not in graph.position]:
            differences.append(f"the model has no ops {some(extra)}")
        if missing := [op for op in graph.position if op not in listed]:
            differences.append(f"the plan does not place {some(missing)}")
        if not differences and self.fingerprint not in (None, graph.fingerprint):
            changed = [op for op, digest in self.digests.items() if graph.digests.get(op) != digest]
            differences.append(
                f"the ops {some(changed)} differ in type, wiring or size"
                if changed
                else "their fingerprints differ"
            )
        if differences:
            raise InputError(f"the plan is not for this model ({graph.name}): {'; '.join(differences)}")

    def save(self, path: PathLike) -> None:
        facts = {
            "version": VERSION,
            "method": self.method,
            "seed": self.seed,
            "objective": self.objective,
            "fingerprint": self.fingerprint,
            "shapes": dict(self.shapes),
            "cluster": None if self.cluster is None else cluster_to_tables(self.cluster),
            "results": dict(self.results),
            "digests": dict(self.digests),
        }
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items()]
        stages = ",\n".join(f"    {json.dumps({'device': s.device, 'ops': s.ops})}" for s in self.stages)
        lines.insert(-1, f'  "stages": [\n{stages}\n  ]')  # a line a stage, so that it reads and diffs well
        write_atomically(path, "{\n" + ",\n".join(lines) + "\n}\n")


def load_plan(path: PathLike) -> Plan:
    """Read a plan that was saved or written by hand."""
    with naming(path):
        document = read_json(path)
        check_version(document.get("version"), VERSION, "plan")
        kinds = {"fingerprint": str, "method": str, "objective": str, "seed": int, "results": dict}
        kinds |= {"digests": dict, "shapes": dict, "cluster": dict}
        facts = {key: document[key] for key in kinds if document.get(key) is not None}
        for key, value in facts.items():
            if type(value) is not kinds[key]:
                raise InputError(f"{key!r} must be of type {kinds[key].__name__}, not {type(value).__name__}")
        if not all(type(size) is int and size >= 0 for size in facts.get("shapes", {}).values()):
            raise InputError("'shapes' must map dimension names to whole numbers")
        if "cluster" in facts:
            facts["cluster"] = cluster_from_tables(facts["cluster"])
        if not isinstance(document.get("stages"), list):
            raise InputError("a plan needs a list of 'stages'")
        return Plan(list(_read_stages(document["stages"])), **facts)


def _read_stages(entries: list[Any]) -> Iterable[Stage]:
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or not isinstance(entry.get("device"), str):
            raise InputError(f"stage {number} needs a 'device' name")
        if not isinstance(entry.get("ops"), list) or any(type(op) not in (str, int) for op in entry["ops"]):
            raise InputError(f"stage {number} needs a list of 'ops' names")
        yield Stage(entry["device"], tuple(map(str, entry["ops"])))
