"""A plan's results are shown only for the plan that they were taken on."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

import placement as pl
from placement.envs.problem.plan import Fallback
from tests.builders import CLUSTER_TEXT, plan_of, two_devices
from tests.graphs.formats.samples import parse, save

MODEL = "g (float[batch, 8] x) => (float[batch, 8] y) { a = Relu(x) b = Neg(a) y = Abs(b) }"
SIZES = [
    {"sizes": {"batch": 1}, "plan": "unsplit on A", "measured_seconds": 0.1},
    {"sizes": {"batch": 4}, "plan": "2 stages on A, B", "measured_seconds": 0.777},
]
RESULTS = {
    "predicted_seconds": 0.5,
    "measured_seconds": 0.777,
    "outputs_match": True,
    "policy": {"groups": [0, 0, 1], "confidence": [0.4321, 1, 1]},
    "sizes": SIZES,
    "trials": [
        {"plan": "unsplit on A", "predicted_seconds": 0.9, "measured_seconds": 0.9},
        {"plan": "2 stages on A, B", "predicted_seconds": 0.5, "measured_seconds": 0.777},
    ],
}
UNSPLIT = [{"device": "A", "ops": ["a", "b", "y"]}]
MOVED = [{"device": "A", "ops": ["a"]}, {"device": "B", "ops": ["b", "y"]}]


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(save(parse(MODEL), tmp_path)).rename("m.onnx")
    Path("lab.toml").write_text(CLUSTER_TEXT)
    made = replace(
        plan_of("A: a b", "B: y"),
        cluster=pl.load_cluster("lab.toml"),
        shapes={"batch": (1, 4)},
        fallbacks=[Fallback("A", {"batch": 1})],
        results=RESULTS,
    )
    made.save("plan.json")
    return made


def edit(without_digests=False, **keys):
    document = json.loads(Path("plan.json").read_text()) | keys
    if without_digests:
        del document["results"]["taken_on"]
    Path("plan.json").write_text(json.dumps(document, indent=1, sort_keys=True))


def report(cli, *flags):
    """Whether it shows the stored figures, and its remarks."""
    said = cli("report", "m.onnx", "plan.json", "-o", "r.html", "--json", *flags).json
    page = Path("r.html").read_text("utf-8")
    shown = {said["measured_seconds"] == 0.777, "777.00 ms" in page, "0.4321, 1.0" in page}
    assert len(shown) == 1
    return shown.pop(), " ".join(said["remarks"])


def test_a_plan_that_runs_alike_keeps_its_results(plan, cli):
    assert replace(plan, seed=3).results == pickle.loads(pickle.dumps(plan)).results == RESULTS
    edit(method="renamed")
    assert pl.load_plan("plan.json").results == RESULTS
    shown, remarks = report(cli, "--cluster", "lab.toml", "--dim", "batch=1:4")
    assert shown and "edited" not in remarks and "differs" not in remarks


@pytest.mark.parametrize(
    "change",
    [
        {"stages": MOVED},
        {"fallbacks": []},
        {"shapes": {"batch": [2, 4]}},
        {"objective": "throughput"},
        {"cluster": {"device": [{"name": "A"}, {"name": "B", "speed": 2}]}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_an_edited_file_shows_no_old_result(plan, cli, change):
    edit(**change)
    shown, remarks = report(cli)
    assert not shown and f"differs in its {next(iter(change))} " in remarks


@pytest.mark.parametrize(
    "change",
    [
        {"stages": plan_of("A: a", "B: b y").stages},
        {"fallbacks": ()},
        {"rewrites": [{"kind": "shards", "dim": "batch", "shares": [1, 1]}]},
        {"shapes": {"batch": 4}},
        {"objective": "throughput"},
        {"cluster": two_devices(memory=1e6)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_copy_has_and_saves_no_old_result(plan, change):
    for original in (plan, pl.load_plan("plan.json")):
        replace(original, **change).save("copy.json")
        assert replace(original, **change).results == {"edited": list(change)}
        assert pl.load_plan("copy.json").results == {"edited": list(change)}
        assert original.results == RESULTS


def test_another_cluster_or_range_shows_no_old_result(plan, cli):
    Path("other.toml").write_text('execution = "sequential"\n' + CLUSTER_TEXT)
    assert not report(cli, "--cluster", "other.toml")[0]
    assert not report(cli, "--dim", "batch=2:4")[0]


def test_a_language_models_settings_outlive_an_edit(plan):
    settings = {"language_model": {"weights": "int4"}}
    edited = replace(replace(plan, results=RESULTS | settings), fallbacks=())
    assert edited.results == settings | {"edited": ["fallbacks"]}


def test_a_file_with_no_digests_keeps_its_results_and_their_doubt(plan, cli):
    edit(without_digests=True)
    assert pl.load_plan("plan.json").results == RESULTS
    pl.load_plan("plan.json").save("plan.json")
    shown, remarks = report(cli)
    assert shown and "only if it has not been edited" in remarks


@pytest.mark.parametrize("change", [{"stages": UNSPLIT}, {"fallbacks": []}, {"shapes": {"batch": [2, 4]}}])
def test_a_file_with_no_digests_loses_results_that_contradict_it(plan, cli, change):
    edit(without_digests=True, **change)
    shown, remarks = report(cli)
    assert not shown and f"differs in its {next(iter(change))} " in remarks
