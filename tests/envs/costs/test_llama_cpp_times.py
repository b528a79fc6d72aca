"""Estimates for llama.cpp, against the published speeds."""

import json

import numpy as np
import pytest

import placement as pl
from benchmarks import llama_cpp_speeds
from benchmarks.language_models import write_config
from placement.envs.costs.llama_cpp_times import load_speeds


def placed(path, model, **options):
    graph = pl.load_graph(path, dims={"context": 512}, **options)
    return pl.place(pl.Problem(graph, pl.Cluster([pl.Device("CUDA0", model=model)]))).results


def test_the_shipped_factors_are_the_fit_of_the_published_runs():
    runs = llama_cpp_speeds.read_runs()
    shipped, again = (
        [run.estimate(x) for run in runs] for x in (load_speeds()["factors"], llama_cpp_speeds.fit(runs))
    )
    assert shipped == pytest.approx(again, rel=0.01)
    assert np.abs(np.array(shipped) / [run.seconds for run in runs] - 1).mean() < 0.1


def test_a_plan_predicts_the_published_speeds(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(llama_cpp_speeds.LLAMA_2_7B))
    for model, decode, prompt in [("RTX 5090", 300, 14970), ("A100-80GB", 201, 5286), ("M2 Max", 66, 671)]:
        found = placed(tmp_path, model, weights="q4_0")
        assert 1 / found["predicted_token_seconds"] == pytest.approx(decode, rel=0.15)
        assert 512 / found["predicted_first_token_seconds"] == pytest.approx(prompt, rel=0.25)
        low, high = found["predicted_range_seconds"]
        assert low < 1 / decode < high


@pytest.mark.parametrize(
    ("name", "model", "weights", "has_range"),
    [
        ("Llama-3.1-8B", "L4", "bf16", True),
        ("Llama-3.1-8B", "L4", "int4", False),
        ("Llama-3.1-8B", "RX 7900 XTX", "bf16", False),
        ("Llama-3.1-8B", "L4", "q8_0", False),
        ("Llama-3.1-8B", "M2 Max", "q8_0", True),
        ("Qwen3-30B-A3B", "L4", "q4_0", False),
    ],
)
def test_a_range_is_given_only_for_what_was_timed(name, model, weights, has_range, tmp_path):
    assert (
        "predicted_range_seconds" in placed(write_config(tmp_path, name), model, weights=weights)
    ) == has_range
