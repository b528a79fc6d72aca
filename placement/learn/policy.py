"""A trained network: as a placer, as a source of samples, and as a file."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from placement.envs.gym.construct.state import PRIORITY_TERMS
from placement.envs.hardware.threads import one_thread
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.graphs.support.errors import InputError, unknown
from placement.graphs.support.files import PathLike
from placement.learn.choices import Sampler, to_numpy
from placement.learn.divergence import check_storable
from placement.learn.environments import largest_batch, make_envs
from placement.learn.heads.common import KEEP_ALL
from placement.learn.instance import Instance
from placement.learn.network import PARTS, Encoding, PolicyNetwork
from placement.learn.policy_file import PolicyFile
from placement.learn.reinforce import play
from placement.learn.samples import BestEpisode, Samples, samples_of
from placement.learn.settings import MethodSettings, find_settings
from placement.placers.budget import Budget, BudgetSpent
from placement.placers.sweep import DEFAULT_SWEEPS, PRIORITY_NOISE

DESIGN = "reinforce"
DEFAULT_SAMPLES = 64
VALIDATION_EVALUATIONS = 16  # for every method, so that their curves compare
# The rounds head's samples differ by their noise, so its draws can be nearly sure, and it settles for longer.
ROUNDS_TEMPERATURE, PATIENCE = 0.3, 3


class Policy:
    """Places any graph on any cluster by the best of its episodes. It learns nothing while it does.

    `training` says how it was made: updates, evaluations, seconds, seed and graphs.
    """

    def __init__(
        self,
        method: str,
        network: PolicyNetwork,
        training: Mapping[str, Any],
        functions: Sequence[Callable] = (),
    ) -> None:
        self.method, self.network, self.training = method, network, training
        self.functions = tuple(functions)

    def __repr__(self) -> str:
        return f"<Policy: {self.method} after {self.training.get('updates')} updates>"

    def _make_envs(
        self, problem: Problem, count: int, rng: np.random.Generator, budget: Budget | None = None
    ) -> Any:
        """Random starts come from `rng` too. With a seed for each row, nearby seeds would share most."""
        settings = self.network.settings
        envs = make_envs(settings, problem, count, self.functions, budget, dense=False, reward="inverse")
        envs.np_random = rng
        return envs

    def _encode(self, envs: Any, observation: Mapping[str, Any]) -> Encoding:
        return self.network(Instance(observation, envs.columns, self.network.settings, self.network.device))

    def sample(self, problem: Problem, count: int = 32, seed: int = 0) -> Samples:
        """Play `count` episodes, each from the start."""
        rng = np.random.default_rng(seed)
        with one_thread(), closing(self._make_envs(problem, count, rng)) as envs:
            observation, _ = envs.reset()
            encoding = self._encode(envs, observation)
            return samples_of(envs, play(self.network, encoding, envs, observation, Sampler(rng), KEEP_ALL))

    def __call__(self, problem: Problem, budget: Budget, /) -> Plan:
        default = DEFAULT_SWEEPS if self.network.settings.sweeps else DEFAULT_SAMPLES
        with one_thread(), budget.by_default(default):
            return self._play(problem, budget)[0].plan()

    def _play(self, problem: Problem, budget: Budget) -> tuple[BestEpisode, float]:
        """Play runs of episodes until the budget is spent. Also returns the best episode's reward."""
        settings, rng = self.network.settings, np.random.default_rng(budget.seed)
        sweeps = settings.sweeps
        most = min(settings.samples, largest_batch(len(problem.graph)), budget.evaluations_left)
        envs = self._make_envs(problem, 1 if sweeps else int(max(1, most)), rng, budget)
        # The first run from each opening takes the likeliest devices. Later runs are bold, and draw them.
        openings = envs.episodes.source.prepare(problem).openings.count if sweeps else 0
        length = DEFAULT_SWEEPS // openings if sweeps else settings.episodes_in_a_row
        temperature = ROUNDS_TEMPERATURE if settings.head == "rounds" else 1.0
        best, reward, encoding, leader = BestEpisode(budget, envs), -np.inf, None, None
        with one_thread(), torch.no_grad(), closing(envs), suppress(BudgetSpent):
            for number in itertools.count():
                run, turn = divmod(number, length)
                is_bold = run >= openings
                options: dict[str, Any] = {"follow": leader} if turn else {"opening": run} if sweeps else {}
                if sweeps and is_bold:
                    options["priority"] = rng.normal(0, PRIORITY_NOISE, (2, PRIORITY_TERMS))
                observation, _ = envs.reset(options=options)
                encoding = encoding or self._encode(envs, observation)
                sampler = Sampler(rng, temperature * is_bold, patience=PATIENCE)
                rollout = play(self.network, encoding, envs, observation, sampler)
                leader, reward = rollout.best, max(reward, rollout.rewards.sum(axis=1).max())
                best.note(rollout)
                if budget.exhausted:
                    break
        return best, float(reward)

    def relative_cost(self, problem: Problem) -> float:
        """Its best episode's time over the unsplit time, with the penalty if none fits."""
        return 1 / self._play(problem, Budget(problem, VALIDATION_EVALUATIONS))[1]

    def to_file(self) -> PolicyFile:
        facts = {"method": self.method, "settings": asdict(self.network.settings), "training": self.training}
        weights = {name: to_numpy(values) for name, values in self.network.state_dict().items()}
        check_storable(weights)
        return PolicyFile(DESIGN, facts, weights)

    def save(self, path: PathLike) -> None:
        self.to_file().save(path)


def load_weights(network: PolicyNetwork, stored: PolicyFile) -> None:
    shapes = {name: tuple(value.shape) for name, value in network.state_dict().items()}
    weights = stored.take(shapes)
    network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})


def stored_settings(stored: PolicyFile) -> MethodSettings:
    method, settings, training = (stored.facts.get(key) for key in ("method", "settings", "training"))
    if not (isinstance(method, str) and isinstance(settings, dict) and isinstance(training, dict)):
        raise InputError("the policy is damaged: its header lacks a method, settings or a training record")
    return find_settings(method, settings)


def restore(stored: PolicyFile, features: Sequence[Any] = (), **parts: Any) -> Policy:
    for name in parts:
        if name not in PARTS:
            raise InputError(unknown("part", name, [*PARTS, "features"]))
    network = PolicyNetwork(stored_settings(stored), parts={k: v for k, v in parts.items() if v is not None})
    load_weights(network, stored)
    functions = [feature for feature in features if callable(feature)]
    return Policy(stored.facts["method"], network, stored.facts["training"], functions)
