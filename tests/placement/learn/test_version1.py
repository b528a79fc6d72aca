"""Policies and checkpoints that the first release stored."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import placement as pl
from placement.learn.policy_file import read_policy_file
from tests.builders import MS, diamond, two_devices
from tests.conftest import ROOT

SAMPLES = ROOT / "tests" / "samples"
RELEASED = json.loads((SAMPLES / "policy-placements-v1.json").read_text())  # medians of three seeds
BY_SEED = json.loads((SAMPLES / "policy-placements-by-seed-v1.json").read_text())  # seeds from 0
SWEEPS = SAMPLES / "sweep-policy-v1.safetensors"


def problem_of(model, cluster):
    return pl.Problem(
        pl.load_graph(model), pl.load_cluster(ROOT / "examples" / "clusters" / f"{cluster}.toml")
    )


@pytest.mark.parametrize("name", RELEASED["predicted_seconds"])
def test_a_stored_policy_places_as_well_as_it_did(name):
    policy = pl.load_policy(SAMPLES / name)
    problems = [
        problem_of(model, cluster) for model in RELEASED["models"] for cluster in RELEASED["clusters"]
    ]
    now = [
        np.median([pl.place(p, policy, seed=seed).results["predicted_seconds"] for seed in range(3)])
        for p in problems
    ]
    assert (np.array(now) / RELEASED["predicted_seconds"][name]).max() < 1.02


@pytest.mark.parametrize("method", BY_SEED["predicted_seconds"])
def test_the_papers_policies_give_the_plans_that_they_gave_for_each_seed(method):
    policy = pl.load_policy(SAMPLES / f"policy-{method}-v1.safetensors")
    for (model, cluster), then in zip(BY_SEED["problems"], BY_SEED["predicted_seconds"][method], strict=True):
        problem = problem_of(model, cluster)
        now = [pl.place(problem, policy, seed=seed).results["predicted_seconds"] for seed in range(len(then))]
        assert now == pytest.approx(then, rel=1e-5)


def test_the_reference_policy_places_inception_as_it_did(data):
    if not (path := data.parent / "reference" / "placeto-paper-v1.safetensors").exists():
        pytest.skip(f"no policy at {path}")
    policy, problem = pl.load_policy(path), problem_of(data / "pipedream" / "inception_v3.txt", "four-gpus")
    now = [pl.place(problem, policy, seed=seed).results["predicted_seconds"] for seed in range(5)]
    assert np.median(now) == pytest.approx(336.2 * MS, rel=1e-3)


def test_small_policies_of_both_designs_still_solve_the_diamond(tmp_path):
    problem, policy = pl.Problem(diamond(), two_devices()), pl.load_policy(SAMPLES / "policy-v1.safetensors")
    plans = [pl.place(problem, policy, budget=1, seed=seed) for seed in range(20)]
    assert all(plan.devices["b"] != plan.devices["c"] for plan in plans)
    for stored in (policy, pl.load_policy(SWEEPS)):
        stored.save(tmp_path / "again")
        assert pl.place(problem, pl.load_policy(tmp_path / "again")).results[
            "predicted_seconds"
        ] == pytest.approx(13 * MS)


def test_a_checkpoint_resumes_with_its_own_settings_and_its_optimiser(tmp_path):
    path = shutil.copy(SAMPLES / "policy-v1.checkpoint", tmp_path)
    problem = problem_of("family:inception/train/0/80", "four-gpus")
    policy = pl.train([problem], "hsdag", width=8, updates=8, checkpoint=path)
    assert (policy.training["updates"], policy.network.settings.head) == (8, "stepwise")
    assert read_policy_file(path).tensors["adam.0.step"] == 8
    assert pl.train([problem], "hsdag", width=8, updates=9, checkpoint=path).training["updates"] == 9


def test_a_policy_of_version_2_opens():
    policy = pl.load_policy(SAMPLES / "policy-v2.safetensors")
    assert np.median(policy.sample(pl.Problem(diamond(), two_devices())).seconds) == pytest.approx(13 * MS)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda rows: {name: row[:-1] for name, row in rows.items()}, "wrong shape"),
        (lambda rows: {"overlap": rows["overlap"]}, "missing"),
        (lambda rows: {name: row * np.nan for name, row in rows.items()}, "not finite"),
        (lambda rows: {name: row.astype(np.float64) * 1e300 for name, row in rows.items()}, "float32"),
    ],
)
def test_damaged_weights_are_refused(tmp_path, damage, cause):
    stored = read_policy_file(SWEEPS)
    replace(stored, tensors=damage(stored.tensors)).save(tmp_path / "damaged.safetensors")
    with pytest.raises(pl.InputError, match=rf"damaged\.safetensors: .*{cause}"):
        pl.load_policy(tmp_path / "damaged.safetensors")


def test_a_dagnn_policy_of_version_2_computes_what_it_did_also_when_saved_again(tmp_path):
    policy, problem = (
        pl.load_policy(SAMPLES / "policy-dagnn-v2.safetensors"),
        pl.Problem(diamond(), two_devices()),
    )
    policy.save(tmp_path / "again")
    for each in (policy, pl.load_policy(tmp_path / "again")):
        last = each.sample(problem, count=1, seed=0).embeddings.tolist()[-1]
        assert last == pytest.approx([-1.411291, 1.652974, 0.409964, -0.403932], abs=1e-4)
