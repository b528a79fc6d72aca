"""One run of a matrix, perhaps on another machine: train a policy, and place the test problems."""

import pickle
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from placement.api import place
from placement.envs.problem.problem import Problem
from placement.graphs.support.errors import PlacementError
from placement.learn.settings import PRESETS
from placement.placers.budget import Placer

POLICY, CURVES, CHECKPOINT = "policy.safetensors", "curves.jsonl", "policy.checkpoint"
OWN_PARTS = ("encoder", "grouper", "head", "features")


@dataclass(frozen=True)
class Contender:
    """A learned method is trained on each family, with `settings` as keywords of `train`.

    Any other method, policy or placer is only tested. Each test may spend `test_budget` and `test_seconds`.
    """

    method: str | Placer
    settings: Mapping[str, Any] = field(default_factory=dict)
    test_budget: int | None = 16
    test_seconds: float | None = None

    @property
    def is_trained(self) -> bool:
        return isinstance(self.method, str) and self.method in PRESETS


@dataclass(frozen=True)
class MatrixJob:
    """Problems are pickled once, and not for each of the many jobs that they go to."""

    contender: Contender
    seed: int
    training: bytes | None  # the training and the validation problems, unless the policy is given
    policy: bytes | None  # its file, from an earlier start
    tests: Mapping[str, bytes]  # by the key of each result
    folder: Path | None  # for the checkpoint and the curves so far, if the job runs on this machine


@dataclass
class JobResult:
    files: dict[str, bytes] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    tests: dict[str, dict[str, Any]] = field(default_factory=dict)
    error: str | None = None  # why training failed


def run_job(job: MatrixJob) -> JobResult:
    result, placer = JobResult(), job.contender.method
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if job.training is not None:
                _train(job, job.folder or Path(scratch), Path(scratch, POLICY), result)
        except PlacementError as error:
            result.error = str(error)
            return result
        if policy := job.policy or result.files.get(POLICY):
            from placement.learn.policy_file import load_policy

            # Always from its file, so that a resumed matrix gives the same figures.
            Path(scratch, POLICY).write_bytes(policy)
            parts = {key: x for key, x in job.contender.settings.items() if key in OWN_PARTS}
            placer = load_policy(
                Path(scratch, POLICY), **{k: x for k, x in parts.items() if type(x) is not str}
            )
    result.tests = {key: _test(pickle.loads(problem), placer, job) for key, problem in job.tests.items()}
    return result


def _train(job: MatrixJob, folder: Path, saved: Path, result: JobResult) -> None:
    from placement.learn.training import train

    problems, validation = pickle.loads(job.training or b"")
    own = {"seed": job.seed, "curves": folder / CURVES, "checkpoint": folder / CHECKPOINT}
    options: dict[str, Any] = {"validation": validation or None, **own}
    try:
        policy = train(problems, str(job.contender.method), **options, **job.contender.settings)
    finally:
        if (folder / CURVES).exists():
            result.files[CURVES] = (folder / CURVES).read_bytes()
    policy.save(saved)
    result.files[POLICY] = saved.read_bytes()
    result.training = {"updates": policy.training["updates"], "training_seconds": policy.training["seconds"]}


def _test(problem: Problem, placer: str | Placer, job: MatrixJob) -> dict[str, Any]:
    budget, seconds = job.contender.test_budget, job.contender.test_seconds
    try:
        results = place(problem, placer, budget=budget, seconds=seconds, seed=job.seed, measure=False).results
    except PlacementError as error:
        return {"error": str(error)}
    if results["interrupted"]:
        raise KeyboardInterrupt  # a search that was cut short had no equal budget
    return {key: results[key] for key in ("predicted_seconds", "evaluations", "search_seconds")}
