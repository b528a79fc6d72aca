"""The environments that a method learns and places in: our own, or those that the user made."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium.vector import VectorEnv

from placement.envs.gym.environment import EnvDescription
from placement.envs.gym.options import feature_name
from placement.envs.gym.registration import ENVIRONMENTS, HOME
from placement.envs.gym.source import ProblemsLike
from placement.graphs.support.errors import InputError, some
from placement.learn.settings import CONSTRUCT, ONE_SHOT, REFINE, MethodSettings
from placement.placers.budget import Meter

OPS_PER_BATCH = 400_000  # bounds the memory and time of one batch on a large problem
FEWEST_UPDATES = 100  # a small budget gets small batches, so that it still pays for this many updates


def make_envs(
    settings: MethodSettings,
    problems: ProblemsLike,
    count: int,
    functions: Sequence[Callable] = (),
    meter: Meter | None = None,
    **options: Any,
) -> Any:
    """A native vector environment. `functions` make the user's own features.

    With a `meter`, each evaluation is counted there, and a step that would pass its limit raises BudgetSpent.
    """
    options = settings.environment_options() | options
    # A user's encoder or grouper may read any node attribute, so it is shown all unless some are named.
    if settings.attributes or "custom" not in (settings.encoder, settings.grouper):
        made = {feature_name(function): function for function in functions}
        options["features"] = [*settings.features, *(made.get(name, name) for name in settings.attributes)]
    envs = pkgutil.resolve_name(f"{HOME}.{ENVIRONMENTS[settings.environment][1]}")(count, problems, **options)
    if meter is not None:
        envs.episodes.evaluate = meter.evaluate_within_limit
    return envs


def largest_batch(ops: int) -> int:
    return max(2, OPS_PER_BATCH // ops)


def batch_size(settings: MethodSettings, ops: int, evaluations: int | None) -> int:
    """How many episodes to train on at a time."""
    affordable = settings.samples if evaluations is None else max(8, evaluations // FEWEST_UPDATES)
    return min(settings.samples, affordable, largest_batch(ops))


def describe(envs: VectorEnv) -> EnvDescription:
    inner: Any = envs.unwrapped
    try:
        return inner.description if hasattr(inner, "description") else inner.get_attr("description")[0]
    except AttributeError:
        raise InputError(f"training needs environments of {CONSTRUCT}, {ONE_SHOT} or {REFINE}") from None


def fit_to_environment(
    settings: MethodSettings, description: EnvDescription, given: Mapping[str, Any]
) -> MethodSettings:
    """A policy later places in an environment like the one that it learned in."""
    if (found := description.id) != settings.environment:
        raise InputError(
            f"the head {settings.head!r} learns in {settings.environment}, and these are {found}"
        )
    options = description.options
    if options.flat:
        raise InputError("our policies read the graph; make the environments without flat=True")
    taken = {name: getattr(options, name) for name in ("coarsening", "max_nodes", "order", "start", "reward")}
    taken["memory_penalty"] = options.memory_penalty or 0.0
    if clashes := [name for name in taken if given.get(name, taken[name]) != taken[name]]:
        raise InputError(f"{some(clashes)} belong to the environments; give them to gymnasium.make_vec")
    return settings.changed(taken | ({} if options.dense else {"credit": "final"}))
