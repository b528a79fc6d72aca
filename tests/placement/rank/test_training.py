import json
import weakref
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from placement import InputError, evaluate_ranker, load_ranker, train_ranker
from placement.rank import segment_training
from placement.rank.changes import count_changes
from placement.rank.guide import score_settings
from placement.rank.metrics import ordered_pair_accuracy
from placement.rank.stacking import choose_shares
from tests.conftest import SAMPLES
from tests.placement.rank.toys import layout_graph, tile_graph, write

SAMPLE = SAMPLES / "ranker-v1.safetensors"
SECOND_SAMPLE = SAMPLE.with_name("ranker-v2.safetensors")
QUICK = {"steps": 100, "width": 16, "learning_rate": 0.02}


def accuracy(ranker, graph):
    return ordered_pair_accuracy(ranker.score(graph), graph.runtimes)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": "mlp"},
        {"model": "sage"},
        {"model": "gcn"},
        {"attention": True},
        {"loss": "listmle"},
        {"loss": "mse", "steps": 200},
        {"segment_size": 6, "other_segments": "fresh"},
        {"segment_size": 6, "partition": "metis", "steps": 200},
    ],
    ids=str,
)
def test_a_rule_learned_on_some_graphs_orders_another(settings):
    ranker = train_ranker([layout_graph(seed) for seed in range(6)], **QUICK | settings)
    assert accuracy(ranker, layout_graph(99)) > 0.9


def test_a_late_join_cannot_tell_which_node_took_a_value():
    graph = layout_graph()
    swapped = replace(graph, configs=graph.configs[:, ::-1].copy())
    late, early = (
        train_ranker([graph, layout_graph(1)], model="pruned", join=join, steps=5)
        for join in ("late", "early")
    )
    assert late.score(swapped) == pytest.approx(late.score(graph), abs=1e-4)
    assert early.score(swapped) != pytest.approx(early.score(graph), abs=1e-4)


@pytest.mark.parametrize("join", ["early", "late"])
def test_tile_rankings_transfer(join):
    ranker = train_ranker([tile_graph(seed) for seed in range(4)], join=join, **QUICK)
    assert accuracy(ranker, tile_graph(99)) > 0.9


def test_the_table_learns_an_interaction_that_ridge_cannot():
    graph = layout_graph(count=300)
    graph = replace(graph, runtimes=1.0 + (graph.configs[:, 0, 0] ^ graph.configs[:, 1, 0]))
    result = evaluate_ranker(graph, holdout=0.3, model="table")
    assert result["ordered_pair_accuracy"] > 0.95
    assert result["ridge_kendall_tau"] < 0.2


@pytest.mark.parametrize("count", [100, 400], ids=["kernel alone", "blend"])
def test_the_default_learns_that_interaction_too(count):
    graph = layout_graph(nodes=18, count=count)
    graph = replace(
        graph,
        runtimes=1.0 + (graph.configs[:, 0, 0] ^ graph.configs[:, 1, 0]) + graph.configs[:, :2, 0].sum(1) / 4,
    )
    result = evaluate_ranker(graph, holdout=0.3, steps=10)
    assert result["ordered_pair_accuracy"] > 0.95
    assert result["kendall_tau"] > result["ridge_kendall_tau"] + 0.1


def test_with_very_few_timings_the_ranker_is_ridge_regression():
    result = evaluate_ranker(layout_graph(count=24), holdout=0.3, steps=1)
    assert result["kendall_tau"] == result["ridge_kendall_tau"] > 0


def test_models_that_have_learned_nothing_do_not_drag_the_blend_below_ridge():
    graph, random = layout_graph(nodes=90, count=400), np.random.default_rng(1)
    graph = replace(graph, runtimes=100 + graph.configs[..., 0] @ random.normal(size=30))
    result = evaluate_ranker(graph, holdout=0.3, steps=1)
    assert result["kendall_tau"] > result["ridge_kendall_tau"] - 0.01 > 0.9


def test_on_unseen_graphs_a_change_to_a_large_node_costs_more():
    def timed(seed):
        graph = layout_graph(seed, nodes=24)
        features = graph.node_features.copy()
        features[:, 0] = np.random.default_rng(seed).choice([10, 100, 1000], 24)
        changed = (graph.configs != graph.configs[0]).any(2)
        return replace(
            graph, node_features=features, runtimes=1.0 + changed @ features[graph.config_nodes, 0]
        )

    graphs = [timed(seed) for seed in range(7)]
    result = evaluate_ranker(graphs[5:], train_ranker(graphs[:5], **QUICK))
    assert result["kendall_tau"] > result["fewest_changes_kendall_tau"] + 0.05 > 0.5
    untrained = train_ranker(graphs[:5], steps=1, learning_rate=1e-12).weighted_changes
    assert untrained.score(graphs[6]) == pytest.approx(count_changes(graphs[6]), abs=1e-5)


def test_a_blend_drops_a_misleading_model_and_mixes_two_noisy_ones():
    random = np.random.default_rng(0)
    times = random.normal(size=500)
    scores = {name: scale * (times + random.normal(size=500)) for name, scale in (("a", 1), ("b", 1000))}
    shares = choose_shares([scores | {"reversed": -times}], [times], random)
    assert shares == pytest.approx({"a": 0.5, "b": 0.5, "reversed": 0}, abs=0.15)


def test_held_out_labels_do_not_reach_training():
    graph = layout_graph(count=400)
    noise = replace(graph, runtimes=np.random.default_rng(0).uniform(1, 2, len(graph))).distinct()
    assert abs(evaluate_ranker(noise, holdout=0.5, model="table")["kendall_tau"]) < 0.2


def test_the_seed_alone_decides_and_the_callers_torch_is_untouched():
    graph, state, threads = layout_graph(), torch.get_rng_state(), torch.get_num_threads()
    first, again, other = (
        train_ranker(graph, steps=5, segment_size=4, seed=s).score(layout_graph(1)) for s in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.allclose(first, other)
    assert torch.equal(state, torch.get_rng_state())
    assert threads == torch.get_num_threads()


def test_a_score_does_not_depend_on_the_other_candidates():
    graph = layout_graph()
    ranker = train_ranker(graph, steps=20)
    assert ranker.score(graph.take(np.array([7, 3]))) == pytest.approx(ranker.score(graph)[[7, 3]], abs=1e-4)


def test_files_beyond_memory_are_held_a_few_at_a_time(tmp_path, monkeypatch):
    for seed in range(8):
        write(tmp_path / f"{seed}.npz", layout_graph(seed))
    alive, counts = weakref.WeakSet(), []

    class Counted(segment_training.SegmentLoss):
        def __init__(self, *args):
            super().__init__(*args)
            alive.add(self)
            counts.append(len(alive))

    monkeypatch.setattr(segment_training, "SegmentLoss", Counted)
    ranker = train_ranker(tmp_path, memory_bytes=3000, **QUICK)
    assert len(counts) >= 8
    assert max(counts) <= 3
    assert accuracy(ranker, layout_graph(99)) > 0.9


@pytest.mark.parametrize(
    ("graphs", "settings", "cause"),
    [
        ([layout_graph(), tile_graph()], {}, "it is tile data .* before it layout data"),
        ([layout_graph(), replace(layout_graph(1), runtimes=None)], {}, "chain1: it is unlabelled"),
        ([layout_graph().take(np.zeros(5, int))], {}, "'chain0': no two distinct configurations"),
        ([layout_graph(), layout_graph(1)], {"model": "table"}, "learns one graph"),
        ([layout_graph()], {"los": "mse"}, "did you mean 'loss'"),
        ([layout_graph()], {"batch": 1}, "batch must be a whole number from 2"),
        ([], {}, "no graphs"),
    ],
)
def test_refusals(graphs, settings, cause):
    with pytest.raises(InputError, match=cause):
        train_ranker(graphs, **settings)


@pytest.mark.parametrize("model", ["default", "table", "sage", "gcn", "mlp"])
@pytest.mark.parametrize("graph", [layout_graph(), tile_graph()], ids=["layout", "tile"])
def test_a_saved_ranker_scores_the_same(tmp_path, model, graph):
    ranker = train_ranker(graph, model=model, steps=3)
    ranker.save(tmp_path / "r")
    later = graph.take(np.arange(5, 15))
    assert np.array_equal(load_ranker(tmp_path / "r").score(later), ranker.score(later))


@pytest.mark.parametrize(
    ("sample", "own", "other"),
    [
        (SAMPLE, [-3.77005, 3.11465, 0.37193], [-12.16994, -14.70692, -12.33396]),
        (SECOND_SAMPLE, [-1.02348, 8.49114, 6.37578], [-1.00207, 5.00685, 3.93761]),
    ],
    ids=["1", "2"],
)
def test_each_version_scores_as_it_did_when_it_was_written(sample, own, other):
    ranker = load_ranker(sample)
    assert ranker.score(layout_graph())[:3] == pytest.approx(own, abs=1e-4)
    assert ranker.score(layout_graph(3))[:3] == pytest.approx(other, abs=1e-4)


def test_the_first_version_still_opens_and_knows_its_columns():
    ranker = load_ranker(SAMPLE)
    assert accuracy(ranker, layout_graph()) > 0.95
    with pytest.raises(InputError, match=r"columns of 'other', and the ranker learned .* of 'tpugraphs'"):
        ranker.score(replace(layout_graph(), columns="other"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda facts, tensors: facts.update(version=3), "ranker version 3 is newer"),
        (lambda facts, tensors: facts.pop("settings"), "damaged"),
        (lambda facts, tensors: facts["settings"].update(width=10**9), "width must be"),
        (lambda facts, tensors: tensors.pop("table.hidden"), "damaged"),
        (lambda facts, tensors: facts["weights"].update(save=1.0), "lacks the models 'save'"),
        (lambda facts, tensors: facts["weights"].update(network=np.nan), "not finite"),
        (lambda facts, tensors: tensors.update({"kernel.dual": torch.zeros(3)}), "differ in size"),
        (lambda facts, tensors: tensors["table.hidden"].fill_(np.nan), "not finite"),
    ],
)
def test_a_changed_checkpoint_is_refused(tmp_path, change, cause):
    with safetensors.safe_open(SECOND_SAMPLE, "pt") as file:
        facts = json.loads(file.metadata()["ranker"])
    tensors = safetensors.torch.load(SECOND_SAMPLE.read_bytes())
    change(facts, tensors)
    safetensors.torch.save_file(tensors, tmp_path / "r", {"ranker": json.dumps(facts)})
    with pytest.raises(InputError, match=f"r: .*{cause}"):
        load_ranker(tmp_path / "r")


def test_the_guide_combines_good_settings_that_were_never_timed_together():
    timed = [{}, {"fast": True}, {"chunk": 4}, {"chunk": 16}, {"chunk": 64}, {"mode": "a"}, {"mode": "b"}]
    candidates = [{"fast": True, "mode": "b"}, {"fast": True, "chunk": 64}, {"chunk": 4, "mode": "a"}]
    assert score_settings(timed, [1, 0.8, 1.3, 1.1, 0.7, 1.05, np.inf], candidates).argmin() == 1


@pytest.mark.parametrize("seconds", [[1, 1], [np.inf, np.inf]])
def test_the_guide_has_no_opinion_until_trials_differ(seconds):
    assert score_settings([{}, {"a": 1}], seconds, [{"a": 2}, {"b": 1}]).tolist() == [0, 0]
