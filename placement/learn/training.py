"""A training run: its limits, checkpoints, curves and validation, around the loop in reinforce.py."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from placement.envs.gym.problems import Problems
from placement.envs.gym.scoring import PlanTimer
from placement.envs.hardware.threads import one_thread
from placement.envs.problem.problem import Problem
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, check_writable, naming
from placement.learn import arguments
from placement.learn.checkpoint import (
    Position,
    digest,
    has_own_defaults,
    load_checkpoint,
    read_checkpoint,
    save_checkpoint,
)
from placement.learn.curves import Curves, check_plot, plot_curves
from placement.learn.divergence import DivergedError
from placement.learn.environments import batch_size, describe, fit_to_environment, make_envs
from placement.learn.policy import Policy, stored_settings
from placement.learn.reinforce import Reinforce, Rollout
from placement.learn.settings import CHOICES
from placement.placers.budget import BudgetSpent, Meter, check_limits

Draw = Callable[[np.random.Generator], Problem]

VALIDATION_PROBLEMS = 16  # from a distribution


def train(
    problems: Problem | Iterable[Problem] | Draw | VectorEnv,
    method: str | None = None,
    *,
    start: Policy | str | None = None,
    seed: int = 0,
    budget: int | None = None,
    seconds: float | None = None,
    measure: bool | PlanTimer = False,
    validation: Iterable[Problem] | Draw | None = None,
    validate_every: int = 50,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 10.0,
    curves: PathLike | None = None,
    plot: PathLike | None = None,
    tensorboard: PathLike | None = None,
    processor: str = "auto",
    **settings: Any,
) -> Policy:
    """Train a policy of a `method` (by default hsdag), or go on from the one given as `start`.

    Each update plays one problem: the next of a list, one drawn from a distribution, or the one that a vector
    environment draws. It stops after `budget` evaluations or `seconds`, or with neither after `updates`.
    Other keywords change the method's settings; `encoder`, `grouper` and `head` may be classes of your own,
    and `features` may list functions. With `measure`, rewards come from real devices. If `checkpoint` exists
    the run resumes, and ends as if it had never stopped; with a larger limit, a finished one goes on.
    A run that diverges raises a PlacementError, whose `last_good` policy also goes to the checkpoint.
    """
    check_limits(budget, seconds, seed)
    for path in filter(None, (checkpoint, curves)):
        check_writable(path)
    if plot is not None:
        check_plot(plot)
    if validate_every < 1:
        raise InputError(f"validate_every must be 1 or more, not {validate_every}")
    if start in CHOICES["start"]:  # the setting of that name, which Refine-v1 reads
        start, settings = None, settings | {"start": start}
    if start is not None and not isinstance(start, Policy):
        raise InputError("start must be a policy with a network, such as load_policy gives")
    method, where = method or (start.method if start else "hsdag"), arguments.find_processor(processor)
    changes = arguments.sort_changes(settings)
    functions = [*changes.functions, *(start.functions if start else ())]
    chosen = arguments.choose_settings(method, start, changes.settings, bool(measure))
    has_users_envs, meter = isinstance(problems, VectorEnv), Meter(budget, seconds)
    source: Any = problems
    listed = [] if has_users_envs or callable(source) else arguments.list_problems(source)
    stored = read_checkpoint(checkpoint, listed) if checkpoint else None
    if checkpoint and stored and has_own_defaults(stored):
        with naming(checkpoint):
            chosen = stored_settings(stored).changed(changes.settings)

    with ExitStack() as stack:
        if has_users_envs:
            if measure:
                raise InputError("measure belongs to the environments; give it to gymnasium.make_vec")
            envs = source
            chosen = fit_to_environment(chosen, describe(envs), changes.settings)
        else:
            count = batch_size(chosen, max((len(problem.graph) for problem in listed), default=1), budget)
            envs = make_envs(chosen, listed or source, count, functions, meter, measure=measure)
            stack.callback(envs.close)
        network = arguments.build_network(chosen, seed, changes.parts, start).to(where)
        learner = Reinforce(network, envs, describe(envs).columns)
        run = _TrainingRun(method, learner, listed, functions, seed, meter, has_users_envs)
        recipe = run.recipe(bool(measure))
        if checkpoint and stored:
            run.at = load_checkpoint(checkpoint, stored, learner, recipe)

        def save() -> None:
            if checkpoint:
                save_checkpoint(checkpoint, run.policy(), learner, recipe, run.at, stored)

        held_out = _held_out(validation)
        log = stack.enter_context(Curves(curves, tensorboard, run.at.updates))
        try:
            run.finish(log, held_out, validate_every, save, checkpoint_seconds)
        except DivergedError as cause:
            error = run.fall_back(cause, checkpoint)
            if error.last_good:
                save()
            network.cpu()
            raise error from None
    if plot is not None:
        plot_curves(log.rows, plot)
    network.cpu()
    return run.policy()


@dataclass
class _TrainingRun:
    method: str
    learner: Reinforce
    listed: list[Problem]  # empty if they are drawn
    functions: list[Callable]
    seed: int
    meter: Meter
    has_users_envs: bool

    def __post_init__(self) -> None:
        self.at, self._description = Position(), describe(self.learner.envs)
        self._before_step: Position | None = None
        names = list(dict.fromkeys(problem.graph.name for problem in self.listed))
        self._record: dict[str, Any] = {
            "seed": self.seed,
            "measured": bool(self._description.options.measure),
            "processor": self.learner.network.device.type,
            "graphs": names or [self._description.problems],
        }

    def recipe(self, measure: bool) -> dict[str, Any]:
        """What a checkpoint must share with this run to resume it."""
        return {
            "method": self.method,
            "seed": self.seed,
            "budget": self.meter.evaluations,
            "seconds": self.meter.seconds,
            "measure": measure,
            **asdict(self.learner.settings),
            "problem_count": len(self.listed),
            "environments": self.learner.envs.num_envs if self.has_users_envs else None,
            "problems": digest(self.listed) if self.listed else self._description.problems,
        }

    def policy(self) -> Policy:
        return Policy(self.method, self.learner.network, asdict(self.at) | self._record, self.functions)

    def _share_done(self) -> float:
        if self.meter.has_limit:
            return self.meter.share_spent
        return self.at.updates / self.learner.settings.updates

    def finish(
        self, log: Curves, held_out: list[Problem], validate_every: int, save: Callable, save_seconds: float
    ) -> None:
        with one_thread(), _interrupts_between_updates() as interrupted:
            self.meter.resume(self.at.evaluations, self.at.seconds)
            share, saved_at = self._share_done(), self.at.seconds
            while share < 1:
                row = self._update(share)
                share = self._share_done()
                with self.meter.paused():
                    if is_last := share >= 1:
                        self.learner.check_weights()
                    if row and held_out and (self.at.updates % validate_every == 0 or is_last):
                        score = _validate(self.policy(), held_out)
                        row["validation_over_unsplit"] = self._record["validation_over_unsplit"] = score
                    if row:
                        log.add(row)
                    progress.report(f"training: {share:.0%}, {self.at.evaluations:,} evaluations")
                    stopping = interrupted()
                    if stopping or is_last or self.at.seconds - saved_at >= save_seconds:
                        log.flush()
                        save()
                        saved_at = self.at.seconds
                if stopping:
                    raise KeyboardInterrupt

    def _update(self, share: float) -> dict[str, Any]:
        """Take one update, and return its row of the curves. There is none if the budget ends midway."""
        meter, done, options = self.meter, self.at.updates, {}
        if self.listed:  # each epoch takes them in a new order
            epoch, turn = divmod(done, len(self.listed))
            shuffled = np.random.default_rng([self.seed, 1, epoch]).permutation(len(self.listed))
            options["problem"] = int(shuffled[turn])
        try:
            rollouts = self.learner.update(np.random.default_rng([self.seed, 2, done]), share, options)
        except BudgetSpent:
            self.at = Position(done, meter.spent, meter.elapsed)
            return {}
        if self.has_users_envs:  # they may be in other processes, so they report their evaluations
            meter.spent += sum(int(rollout.info["evaluations"].sum()) for rollout in rollouts)
        self._before_step, self.at = self.at, Position(done + 1, meter.spent, meter.elapsed)
        row: dict[str, Any] = {
            "update": self.at.updates,
            "evaluations": self.at.evaluations,
            "training_seconds": round(self.at.seconds, 3),
            **options,
        }
        if self.listed:
            row["graph"] = self.listed[options["problem"]].graph.name
        return row | _figures(rollouts)

    def fall_back(self, cause: DivergedError, checkpoint: PathLike | None) -> DivergedError:
        """Undo the latest step, and give the error to raise."""
        if self._before_step is None:
            return DivergedError(f"training diverged before it took a step: {cause}")
        taken, self.at = self.at.updates, self._before_step
        self.learner.last_good.restore()
        error = DivergedError(
            f"training diverged after update {taken}: {cause}. Try a lower learning_rate. The last good "
            f"weights, after {self.at.updates} updates, are in {checkpoint or 'last_good on this error'}"
        )
        error.last_good = self.policy()
        return error


def _figures(rollouts: Sequence[Rollout]) -> dict[str, float]:
    def joined(key: str) -> np.ndarray:
        return np.concatenate([r.info.get(key, np.zeros(len(r.rewards))) for r in rollouts])

    kind = "measured" if joined("measured_seconds").any() else "predicted"
    seconds, feasible = joined("measured_seconds") + joined("predicted_seconds"), joined("feasible") > 0
    leaders = [(r.leader == np.arange(r.leader.shape[1])).sum(axis=1).mean() for r in rollouts]
    return {
        "mean_reward": float(np.mean([r.rewards.sum(axis=1) for r in rollouts])),
        f"mean_{kind}_seconds": float(seconds.mean()),
        f"best_{kind}_seconds": float(seconds[feasible].min(initial=np.inf)),
        "mean_over_unsplit": float((1 / joined("speedup")).mean()),
        "feasible_share": float(feasible.mean()),
        "entropy": sum(r.choices[-1].entropy for r in rollouts) / len(seconds),
        "groups": float(np.mean(leaders)),
    }


def _held_out(validation: Iterable[Problem] | Draw | None) -> list[Problem]:
    if isinstance(validation, Problems):
        return [validation[index] for index in range(validation.count or VALIDATION_PROBLEMS)]
    if callable(validation):
        return [validation(np.random.default_rng(index)) for index in range(VALIDATION_PROBLEMS)]
    return [] if validation is None else arguments.list_problems(validation)


def _validate(policy: Policy, problems: Sequence[Problem]) -> float:
    """The policy's time over the unsplit one, with the penalty where it does not fit."""
    return geometric_mean(policy.relative_cost(problem) for problem in problems)


@contextmanager
def _interrupts_between_updates() -> Iterator[Callable[[], bool]]:
    """Hold the first Ctrl-C back, since a checkpoint of half an update could not resume exactly."""
    pressed = threading.Event()
    usual = signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) != usual:
        yield pressed.is_set
        return

    def hold(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, hold)
    try:
        yield pressed.is_set
    finally:
        signal.signal(signal.SIGINT, usual)
