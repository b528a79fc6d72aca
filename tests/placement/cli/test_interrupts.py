"""Ctrl-C replaces no earlier output."""

from pathlib import Path

import pytest

import placement as pl
from placement.envs.costs import profile
from placement.placers.budget import Budget
from placement.proof.race import Race
from placement.report import trace
from tests.graphs.formats.samples import save
from tests.placement.proof.scripted import shorten
from tests.real_devices import cluster_file, shared_constant


@pytest.fixture
def model(cli, tmp_path, monkeypatch):
    """With a checked plan in plan.json."""
    monkeypatch.chdir(tmp_path)
    shorten(monkeypatch)
    words = save(shared_constant(), tmp_path), "--cluster", cluster_file(tmp_path)
    assert cli("place", *words, "--method", "heft", "-o", "plan.json", "--json").json["outputs_match"]
    return words


def interrupt_after(monkeypatch, owner, name):
    original = getattr(owner, name)

    def interrupted(*args, **options):
        original(*args, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize(
    ("owner", "step", "outputs_match"),
    [(Budget, "simulate", None), (Race, "check", None), (Race, "run", True)],
)
def test_an_interrupted_plan_is_set_beside_the_earlier_one(
    model, cli, monkeypatch, owner, step, outputs_match
):
    earlier = Path("plan.json").read_bytes()
    monkeypatch.setattr("placement.proof.vetting.may_be_stale", lambda problem: False)  # only the heats race
    interrupt_after(monkeypatch, owner, step)
    method = ("--method", "heft")
    if owner is Budget:
        monkeypatch.setattr("placement.api.find_placer", lambda name: one_device)
    done = cli("place", *model, *method, "-o", "plan.json")
    assert done.status == 130 and "plan.json stays as it was" in done.err
    assert Path("plan.json").read_bytes() == earlier
    results = pl.load_plan("plan.interrupted.json").results
    assert results["interrupted"] and results["outputs_match"] is outputs_match
    assert ("have not been compared" in done.out) == (outputs_match is None)
    remarks = cli("report", model[0], "plan.interrupted.json", "-o", "r.html", "--json").json["remarks"]
    assert any("records no check" in remark for remark in remarks) == (outputs_match is None)


def one_device(problem, budget):
    return budget.simulate(pl.plan_from(problem, [0] * len(problem.graph))).plan


def test_an_interrupted_profile_or_report_leaves_the_earlier_files(model, cli, monkeypatch):
    files = [Path(name) for name in ("profile.json", "r.html", "trace.json")]
    for file in files:
        file.write_text("earlier")
    interrupt_after(monkeypatch, trace, "perfetto_trace")
    assert cli("report", model[0], "plan.json", "-o", "r.html", "--trace", "trace.json").status == 130
    interrupt_after(monkeypatch, profile, "profile_costs")
    assert cli("profile", *model, "-o", "profile.json").status == 130
    assert {file.read_text() for file in files} == {"earlier"}
