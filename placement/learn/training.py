"""A training run: its limits, checkpoints, curves and validation, around the loop in reinforce.py."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from placement.budget import check_limits
from placement.envs.gym.problems import Problems
from placement.envs.gym.scoring import Allowance, AllowanceSpent, Timer
from placement.envs.problem import Problem
from placement.envs.threads import one_thread
from placement.graphs import progress
from placement.graphs.errors import InputError
from placement.graphs.files import PathLike, check_writable, naming
from placement.graphs.loops import clock_without_compiling
from placement.learn import arguments
from placement.learn.checkpoint import Position, digest, load_checkpoint, save_checkpoint
from placement.learn.curves import Curves, check_plot, plot_curves
from placement.learn.divergence import DivergedError
from placement.learn.placers import batch_size, share_spent
from placement.learn.policy import Policy, stored_settings
from placement.learn.policy_file import FORMAT, PolicyFile, read_policy_file
from placement.learn.reinforce import Reinforce
from placement.learn.rollout import Rollout, make_envs

Draw = Callable[[np.random.Generator], Problem]

VALIDATION_PROBLEMS = 16  # from a distribution


def train(
    problems: Problem | Iterable[Problem] | Draw | VectorEnv,
    method: str | None = None,
    *,
    start: Policy | None = None,
    seed: int = 0,
    budget: int | None = None,
    seconds: float | None = None,
    measure: bool | Timer = False,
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
    if start is not None and not isinstance(start, Policy):
        raise InputError("start must be a policy with a network, such as load_policy gives")
    method, where = method or (start.method if start else "hsdag"), arguments.find_processor(processor)
    changes = arguments.sort_changes(settings)
    functions = [*changes.functions, *(start.functions if start else ())]
    chosen = arguments.choose_settings(method, start, changes.settings, bool(measure))
    stored = read_policy_file(checkpoint) if checkpoint and Path(checkpoint).exists() else None
    if checkpoint and stored and _first_version(stored) == 1:  # the method's settings were others then
        with naming(checkpoint):
            chosen = stored_settings(stored).changed(changes.settings)

    with ExitStack() as stack:
        is_given = isinstance(problems, VectorEnv)
        listed = (
            [] if isinstance(problems, VectorEnv) or callable(problems) else arguments.list_problems(problems)
        )
        if isinstance(problems, VectorEnv):
            if measure:
                raise InputError("measure belongs to the environments; give it to gymnasium.make_vec")
            envs: Any = problems
            chosen = arguments.fit_to_environment(chosen, arguments.describe(envs), changes.settings)
        else:
            count = batch_size(chosen, max((len(problem.graph) for problem in listed), default=1), budget)
            source: Any = listed or problems
            envs = stack.enter_context(closing(make_envs(chosen, source, count, functions, measure=measure)))
        network = arguments.build_network(chosen, seed, changes.parts, start).to(where)
        learner = Reinforce(network, envs, arguments.describe(envs).columns)
        run = _Run(method, learner, listed, functions, seed, budget, seconds)
        recipe = run.recipe(bool(measure), is_given, stored)
        if checkpoint and stored:
            run.at = load_checkpoint(checkpoint, stored, learner, recipe)
        if not is_given:
            envs.episodes.allowance = Allowance(budget or np.inf, run.at.evaluations)

        def save() -> None:
            if checkpoint:
                save_checkpoint(checkpoint, run.policy(), learner, recipe, run.at, _first_version(stored))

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


def _first_version(stored: PolicyFile | None) -> int:
    """Of the format in which a run began."""
    return 1 if stored and 1 in (stored.version, stored.facts.get("first_version")) else FORMAT.version


@dataclass
class _Run:
    method: str
    learner: Reinforce
    listed: list[Problem]  # empty if they are drawn
    functions: list[Callable]
    seed: int
    budget: int | None
    seconds: float | None

    def __post_init__(self) -> None:
        self.at, self._description = Position(), arguments.describe(self.learner.envs)
        self._before_step: Position | None = None
        names = list(dict.fromkeys(problem.graph.name for problem in self.listed))
        self._record: dict[str, Any] = {
            "seed": self.seed,
            "measured": bool(self._description.options.measure),
            "processor": next(self.learner.network.parameters()).device.type,
            "graphs": names or [self._description.problems],
        }

    def recipe(self, measure: bool, has_users_envs: bool, stored: PolicyFile | None) -> dict[str, Any]:
        """What a checkpoint must share with this run to resume it."""
        recipe = {name: getattr(self, name) for name in ("method", "seed", "budget", "seconds")}
        recipe |= {"measure": measure, **asdict(self.learner.settings), "problem_count": len(self.listed)}
        recipe["environments"] = self.learner.envs.num_envs if has_users_envs else None
        # A version 1 digest of estimated costs is of that version's estimates.
        if not (stored and stored.version == 1 and any("estimated" in p.costs.sources for p in self.listed)):
            recipe["problems"] = digest(self.listed) if self.listed else self._description.problems
        return recipe

    def policy(self) -> Policy:
        return Policy(self.method, self.learner.network, asdict(self.at) | self._record, self.functions)

    @property
    def share_done(self) -> float:
        if self.budget is None and self.seconds is None:
            return self.at.updates / self.learner.settings.updates
        return share_spent(self.at.evaluations, self.budget, self.at.seconds, self.seconds)

    def finish(
        self, log: Curves, held_out: list[Problem], validate_every: int, save: Callable, save_seconds: float
    ) -> None:
        saved_at = self.at.seconds
        with one_thread(), _interrupts_between_updates() as interrupted:
            while self.share_done < 1:
                before = self.at
                self.at, row = _update(self.learner, self.listed, self.seed, self.at, self.share_done)
                self._before_step = before if row else self._before_step
                if is_last := self.share_done >= 1:
                    self.learner.check_weights()
                if row and held_out and (self.at.updates % validate_every == 0 or is_last):
                    score = _validate(self.policy(), held_out)
                    row["validation_over_unsplit"] = self._record["validation_over_unsplit"] = score
                if row:
                    log.add(row)
                progress.report(
                    f"training: {min(self.share_done, 1):.0%}, {self.at.evaluations:,} evaluations"
                )
                stopping = interrupted()
                if stopping or is_last or self.at.seconds - saved_at >= save_seconds:
                    log.flush()
                    save()
                    saved_at = self.at.seconds
                if stopping:
                    raise KeyboardInterrupt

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


def _update(
    learner: Reinforce, listed: Sequence[Problem], seed: int, at: Position, share_done: float
) -> tuple[Position, dict[str, Any]]:
    """The run's next position, and a row of its curves. There is none if the budget ends midway."""
    started, which = clock_without_compiling(), {}
    if listed:
        epoch, turn = divmod(at.updates, len(listed))
        which["problem"] = int(np.random.default_rng([seed, 1, epoch]).permutation(len(listed))[turn])
    try:
        rollouts = learner.update(np.random.default_rng([seed, 2, at.updates]), share_done, which)
    except AllowanceSpent as end:
        return Position(at.updates, end.args[0], at.seconds + clock_without_compiling() - started), {}
    evaluations = at.evaluations + sum(int(rollout.info["evaluations"].sum()) for rollout in rollouts)
    at = Position(at.updates + 1, evaluations, at.seconds + clock_without_compiling() - started)
    row: dict[str, Any] = {
        "update": at.updates,
        "evaluations": evaluations,
        "training_seconds": round(at.seconds, 3),
        **which,
    }
    if listed:
        row["graph"] = listed[which["problem"]].graph.name
    return at, row | _figures(rollouts)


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
