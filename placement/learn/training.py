"""Training one policy on many problems."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from placement.budget import Budget
from placement.envs.gym.scoring import Scorer, Timer
from placement.envs.problem import Problem
from placement.envs.threads import one_thread
from placement.graphs import progress
from placement.graphs.errors import InputError, unknown
from placement.graphs.files import PathLike, check_writable
from placement.learn.checkpoint import Position, digest, load_checkpoint, save_checkpoint
from placement.learn.curves import Curves
from placement.learn.instance import Instance
from placement.learn.learner import Learner, Update
from placement.learn.network import Network
from placement.learn.placers import share_spent
from placement.learn.policy import Policy
from placement.learn.settings import find_settings

PROCESSORS = ("auto", "cpu", "cuda")
# Each measured sample is compiled and timed, so the default effort is then that of the HSDAG paper.
MEASURED_EFFORT = {"samples": 20, "updates": 100}


def train(
    problems: Iterable[Problem],
    method: str = "hsdag",
    *,
    seed: int = 0,
    budget: int | None = None,
    seconds: float | None = None,
    measure: bool | Timer = False,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 10.0,
    curves: PathLike | None = None,
    tensorboard: PathLike | None = None,
    processor: str = "auto",
    **settings: Any,
) -> Policy:
    """Train a policy, which is a Placer with `.save()`. The problems take turns, one update each.

    It stops after `budget` evaluations or `seconds`, or with neither after the method's `updates`. Other
    keywords change the method's settings, and `encoder` may be a class of your own. With `measure`, rewards
    come from real devices. If `checkpoint` exists the run resumes, and ends as if it had never stopped.
    """
    problems = [problems] if isinstance(problems, Problem) else list(problems)
    if not problems or not all(isinstance(problem, Problem) for problem in problems):
        raise InputError("training needs a list of one Problem or more")
    clock = Budget(problems[0], budget, seconds, seed)  # checks the limits, and leaves compiling out
    for path in (checkpoint, curves):
        if path is not None:
            check_writable(path)
    where = find_processor(processor)
    with clock.paused():
        learner = Learner(_build_network(method, seed, settings, bool(measure)).to(where), budget)
    scorers = [Scorer(problem, measure) for problem in problems]
    recipe = {"method": method, "seed": seed, "budget": budget, "seconds": seconds, "measure": bool(measure)}
    recipe |= {**asdict(learner.settings), "problem_count": len(problems), "problems": digest(problems)}
    resumes = checkpoint is not None and Path(checkpoint).exists()
    at = load_checkpoint(checkpoint, learner, recipe) if checkpoint and resumes else Position()
    seconds_before = saved_at = at.seconds
    instances: dict[int, Instance] = {}

    def share_done() -> float:
        if budget is None and seconds is None:
            return at.updates / learner.settings.updates
        return share_spent(at.evaluations, budget, at.seconds, seconds)

    def policy() -> Policy:
        graphs = list(dict.fromkeys(problem.graph.name for problem in problems))
        record = {"seed": seed, "measured": bool(measure), "processor": where.type, "graphs": graphs}
        return Policy(method, learner.network, asdict(at) | record)

    with ExitStack() as stack:
        stack.enter_context(one_thread())
        for scorer in scorers:
            stack.enter_context(closing(scorer))
        log = stack.enter_context(Curves(curves, tensorboard, at.updates))
        interrupted = stack.enter_context(_interrupts_between_updates())
        while share_done() < 1:
            epoch, turn = divmod(at.updates, len(problems))
            number = int(np.random.default_rng([seed, 1, epoch]).permutation(len(problems))[turn])
            if number not in instances:
                instances[number] = Instance(problems[number], learner.settings, where)
            update = learner.update(
                instances[number],
                scorers[number],
                np.random.default_rng([seed, 2, at.updates]),
                progress=share_done(),
                most=(budget or np.inf) - at.evaluations,
                problem_number=number,
            )
            at = Position(at.updates + 1, at.evaluations + update.evaluations, seconds_before + clock.elapsed)
            log.add(_row(at, number, instances[number], update, bool(measure)))
            progress.report(f"training: {min(share_done(), 1):.0%}, {at.evaluations:,} evaluations")
            stopping = interrupted()
            if checkpoint and (stopping or share_done() >= 1 or at.seconds - saved_at >= checkpoint_seconds):
                log.flush()
                save_checkpoint(checkpoint, policy(), learner, recipe, at)
                saved_at = at.seconds
            if stopping:
                raise KeyboardInterrupt
    learner.network.cpu()
    return policy()


def find_processor(name: str) -> torch.device:
    if name not in PROCESSORS:
        raise InputError(unknown("processor", name, PROCESSORS))
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("torch finds no CUDA device to train on")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _build_network(method: str, seed: int, changes: dict[str, Any], measure: bool) -> Network:
    encoder = changes["encoder"] if callable(changes.get("encoder")) else None
    if measure:
        preset = asdict(find_settings(method, {}))
        changes = {key: min(value, preset[key]) for key, value in MEASURED_EFFORT.items()} | changes
    return Network(find_settings(method, changes | ({"encoder": "custom"} if encoder else {})), seed, encoder)


def _row(at: Position, number: int, instance: Instance, update: Update, measured: bool) -> dict[str, Any]:
    kind = "measured" if measured else "predicted"
    return {
        "update": at.updates,
        "evaluations": at.evaluations,
        "training_seconds": round(at.seconds, 3),
        "problem": number,
        "graph": instance.problem.graph.name,
        f"mean_{kind}_seconds": update.mean_seconds,
        f"best_{kind}_seconds": update.best_seconds,
        "mean_over_unsplit": update.mean_seconds / instance.nodes.work,
        "feasible_share": update.feasible_share,
        "entropy": update.entropy,
        "groups": update.groups,
    }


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
