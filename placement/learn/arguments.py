"""From the arguments of `train` to the method's settings and its network."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch

from placement.envs.gym.options import feature_name
from placement.envs.problem.problem import Problem
from placement.graphs.support.errors import InputError, some, unknown
from placement.learn.network import PARTS, PolicyNetwork
from placement.learn.policy import Policy
from placement.learn.settings import REFINE, MethodSettings, find_settings

PROCESSORS = ("auto", "cpu", "cuda")
# Each measured sample must be compiled and timed, so the default effort is cut to about the HSDAG paper's.
MEASURED_EFFORT = {"samples": 20, "updates": 100, "passes": 2}
SHAPING = ("features", "attributes", "encoder", "grouper", "head", "width", "layers")
FINE_TUNING_RATE = 0.3  # of the rate that trained the policy


class Changes(NamedTuple):
    """The user's keywords, with their classes and functions taken out."""

    settings: dict[str, Any]
    parts: dict[str, Callable]
    functions: list[Callable]


def sort_changes(given: Mapping[str, Any]) -> Changes:
    parts = {part: given[part] for part in PARTS if callable(given.get(part))}
    settings, functions = {**given, **dict.fromkeys(parts, "custom")}, []
    if isinstance(features := given.get("features"), list | tuple):
        settings["features"] = [feature for feature in features if not callable(feature)]
        if functions := [feature for feature in features if callable(feature)]:
            settings["attributes"] = [*given.get("attributes", ()), *map(feature_name, functions)]
    return Changes(settings, parts, functions)


def choose_settings(
    method: str, start: Policy | None, changes: Mapping[str, Any], measure: bool
) -> MethodSettings:
    settings = find_settings(method, {})
    if start is not None:  # fine-tuning takes smaller steps and explores less, for the usual updates
        trained = start.network.settings
        rate = FINE_TUNING_RATE * trained.learning_rate
        settings = replace(
            trained, updates=settings.updates, entropy=trained.final_entropy, learning_rate=rate
        )
    if measure:
        effort = {key: min(value, getattr(settings, key)) for key, value in MEASURED_EFFORT.items()}
        settings = settings.changed(
            effort | {"credit": "final"} if settings.environment == REFINE else effort
        )
    return settings.changed(changes)


def build_network(
    settings: MethodSettings, seed: int, parts: Mapping[str, Callable], start: Policy | None
) -> PolicyNetwork:
    if start is None:
        return PolicyNetwork(settings, seed, parts)
    before = asdict(start.network.settings)
    if changed := [name for name in SHAPING if getattr(settings, name) != before[name]]:
        raise InputError(f"{some(changed)} would change the network that training starts from")
    network = copy.deepcopy(start.network)
    network.settings = settings
    return network


def list_problems(problems: Problem | Iterable[Problem]) -> list[Problem]:
    problems = [problems] if isinstance(problems, Problem) else list(problems)
    if not problems or not all(isinstance(problem, Problem) for problem in problems):
        raise InputError(
            "training needs a list of one Problem or more, a distribution, or a vector environment"
        )
    return problems


def find_processor(name: str) -> torch.device:
    if name not in PROCESSORS:
        raise InputError(unknown("processor", name, PROCESSORS))
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("torch finds no CUDA device to train on")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")
