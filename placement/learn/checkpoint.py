"""A checkpoint is a policy file that also holds the optimiser's state, so that training resumes exactly."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from placement.envs.problem.cluster_file import cluster_to_tables
from placement.envs.problem.problem import Problem
from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import PathLike, naming
from placement.learn.choices import to_numpy
from placement.learn.policy import Policy, load_weights
from placement.learn.policy_file import FORMAT, PolicyFile, read_policy_file
from placement.learn.reinforce import Reinforce

ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
LIMITS = ("budget", "seconds", "updates")  # a run may be given more of these, and then goes on


@dataclass
class Position:
    """How far a run has come. Each update draws from a generator seeded by its number, so none is stored."""

    updates: int = 0
    evaluations: int = 0
    seconds: float = 0.0


def digest(problems: Sequence[Problem]) -> str:
    hashed = hashlib.sha256()
    for problem in problems:
        facts = [problem.graph.fingerprint, cluster_to_tables(problem.cluster), problem.objective]
        hashed.update(json.dumps(facts, sort_keys=True).encode() + problem.seconds.tobytes())
    return hashed.hexdigest()[:32]


def read_checkpoint(path: PathLike, problems: Sequence[Problem]) -> PolicyFile | None:
    """What an earlier run on these problems left, if anything."""
    return _upgrade(read_policy_file(path), problems) if Path(path).exists() else None


def _upgrade(stored: PolicyFile, problems: Sequence[Problem]) -> PolicyFile:
    """Version 1 estimated costs differently, so its digest of problems with such costs cannot be compared."""
    if stored.version > 1:
        return stored
    facts = {**stored.facts, "first_version": 1}
    if isinstance(facts.get("recipe"), dict) and any("estimated" in p.costs.sources for p in problems):
        facts["recipe"] = {key: value for key, value in facts["recipe"].items() if key != "problems"}
    return replace(stored, facts=facts)


def has_own_defaults(stored: PolicyFile | None) -> bool:
    """A run that began in an older version keeps its stored settings, as its method's defaults may differ."""
    return stored is not None and stored.facts.get("first_version") != FORMAT.version


def save_checkpoint(
    path: PathLike,
    policy: Policy,
    learner: Reinforce,
    recipe: Mapping[str, Any],
    position: Position,
    resumed: PolicyFile | None,
) -> None:
    """`resumed` is the checkpoint that this run went on from."""
    stored = policy.to_file()
    first_version = resumed.facts.get("first_version") if resumed else FORMAT.version
    tensors = {**stored.tensors, **{f"baseline.{k}": means for k, means in learner.baselines.items()}}
    for number, state in learner.optimizer.state_dict()["state"].items():
        tensors |= {f"adam.{number}.{part}": to_numpy(state[part]).ravel() for part in ADAM_STATE}
    facts = {**stored.facts, "recipe": recipe, "position": asdict(position), "first_version": first_version}
    PolicyFile(stored.design, facts, tensors).save(path)


def _differences(saved: Mapping[str, Any], recipe: Mapping[str, Any]) -> list[str]:
    def agrees(key: str, wanted: Any) -> bool:
        numbers = isinstance(wanted, int | float) and isinstance(saved[key], int | float)
        return wanted == saved[key] or (key in LIMITS and numbers and wanted > saved[key])

    return [
        key
        for key, wanted in json.loads(json.dumps(recipe)).items()
        if key in saved and not agrees(key, wanted)
    ]


def load_checkpoint(
    path: PathLike, stored: PolicyFile, learner: Reinforce, recipe: Mapping[str, Any]
) -> Position:
    with naming(path):
        saved, position = stored.facts.get("recipe"), stored.facts.get("position")
        if not isinstance(saved, dict) or not isinstance(position, dict):
            raise InputError(
                "a finished policy, not a checkpoint; name another file, or give it as the start"
            )
        if differing := _differences(saved, recipe):
            raise InputError(
                f"the checkpoint is of a run that differs in {some(differing)}; "
                "repeat that run's options, or delete the checkpoint to start again"
            )
        kinds = {key: type(value) for key, value in asdict(Position()).items()}
        if {key: type(value) for key, value in position.items()} != kinds or not all(
            0 <= value < math.inf for value in position.values()
        ):
            raise InputError("the checkpoint is damaged: it does not say how far the run had come")
        load_weights(learner.network, stored)
        _load_optimizer(learner, stored)
        named = ((name.partition("."), means) for name, means in stored.tensors.items())
        learner.baselines = {key: means for (kind, _, key), means in named if kind == "baseline"}
        return Position(**position)


def _load_optimizer(learner: Reinforce, stored: PolicyFile) -> None:
    """Adam's state is stored by number, counting only the trainable weights that the file has."""
    state, places = {}, {id(weights): place for place, weights in enumerate(learner.parameters)}
    known = [
        w for name, w in learner.network.named_parameters() if name in stored.tensors and id(w) in places
    ]
    for number, weights in enumerate(known):
        if f"adam.{number}.step" in stored.tensors:  # weights that no gradient has reached have no state
            shapes = {part: () if part == "step" else tuple(weights.shape) for part in ADAM_STATE}
            found = stored.take({f"adam.{number}.{part}": (math.prod(shapes[part]),) for part in shapes})
            state[places[id(weights)]] = {
                part: torch.tensor(values).reshape(shapes[part])
                for part, values in zip(shapes, found.values(), strict=True)
            }
    learner.optimizer.load_state_dict({**learner.optimizer.state_dict(), "state": state})
