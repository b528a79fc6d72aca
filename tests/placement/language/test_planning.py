"""Plans for language models, and their exports in the real llama.cpp and accelerate."""

import itertools
import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import placement as pl
from benchmarks import language_models
from placement.envs.costs.serving import predict
from tests import llama_cpp
from tests.conftest import ROOT
from tests.gguf_files import Sizes, write_gguf
from tests.language_configs import build, write_config

MB = 1e6
HOST = pl.Device("CPU", model="CPU")


def gpus(*memories, names="Vulkan{}", host=True):
    models = ("RTX 3060", "RTX 4090", "P4")
    devices = [
        pl.Device(names.format(i), model=models[i], memory=size, reserve=0) for i, size in enumerate(memories)
    ]
    return pl.Cluster([*devices, HOST] if host else devices)


def saved(folder, plan):
    plan.save(folder / "plan.json")
    return folder / "plan.json"


@pytest.mark.parametrize("weights", ["bf16", "q4_k_m"])
def test_mixtral_keeps_attention_on_the_gpu_with_as_many_experts_as_fit(weights, tmp_path):
    graph = pl.load_graph(language_models.write_config(tmp_path, "Mixtral-8x7B"), weights=weights)
    problem = pl.Problem(graph, pl.Cluster([pl.Device("CUDA0", model="RTX 3090"), HOST]))
    plan = pl.place(problem)
    on_host = [op for op, device in plan.devices.items() if device == "CPU"]
    assert on_host[0] == "embedding" and {op.split(".")[-1] for op in on_host[1:]} == {"experts"}
    for op in on_host[1:]:
        devices = [int(name in on_host and name != op) for name in graph.position]
        assert "CUDA0 needs" in predict(problem, pl.plan_from(problem, devices)).violations[0]


@pytest.mark.parametrize("seed", range(4))
def test_no_plan_that_llama_cpp_can_run_is_faster_on_a_tiny_model(seed, tmp_path):
    rng = np.random.default_rng(seed)
    sizes = Sizes(layers=2, width=4096, heads=32, head_width=128, inner=14336, precision="Q4_K_M")
    graph = pl.load_graph(write_gguf(tmp_path / "m.gguf", sizes), dims={"context": 512})
    problem = pl.Problem(graph, gpus(*rng.uniform(150 * MB, 350 * MB, 2)))
    plans = (pl.plan_from(problem, [2, *rest]) for rest in itertools.product(range(3), repeat=5))
    runs = (plan for plan in plans if pl.simulate(problem, plan).feasible)
    best = min(found.seconds for plan in runs if not (found := predict(problem, plan)).violations)
    assert pl.place(problem).results["predicted_token_seconds"] <= best * 1.01


def test_the_command_plans_a_70b_model_without_torch_and_beats_filling_in_order(tmp_path):
    devices = (
        f'[[device]]\nname = "CUDA{i}"\nmodel = "{x}"\n' for i, x in enumerate(["T4", "L4", "A100-40GB"])
    )
    (tmp_path / "c.toml").write_text("".join(devices))
    config = language_models.write_config(tmp_path, "Llama-3.3-70B")
    code = "import sys; sys.modules['torch'] = None; from placement.cli import main; sys.exit(main())"
    words = [
        "place",
        config,
        "--cluster",
        tmp_path / "c.toml",
        "--weights",
        "int4",
        "-o",
        tmp_path / "p.json",
    ]
    done = subprocess.run([sys.executable, "-c", code, *words, "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (
        found["predicted_token_seconds"]
        == found["predicted_seconds"]
        < found["predicted_first_token_seconds"]
    )
    assert found["predicted_token_seconds"] < 0.5 * found["in_order"]["predicted_token_seconds"]
    assert sum(use["cache_bytes"] for use in found["devices"].values()) == 80 * 2 * 8 * 128 * 4096 * 2


def test_each_aim_gets_the_plan_that_is_best_for_it(tmp_path):
    path = language_models.write_model(tmp_path, "Llama-3.1-8B")
    cluster = pl.Cluster([pl.Device("CUDA0", model="P100"), pl.Device("CUDA1", model="L4")])

    def placed(objective="latency", **options):
        return pl.place(pl.Problem(pl.load_graph(path, **options), cluster, objective=objective))

    decode, prompt, throughput = placed(), placed(phase="prompt"), placed("throughput")
    assert decode.devices["layer.9.attention"] == "CUDA0"  # for its bandwidth
    assert prompt.devices["layer.9.attention"] == "CUDA1"  # for its arithmetic
    assert prompt.results["predicted_seconds"] < decode.results["predicted_first_token_seconds"]
    assert {"CUDA0", "CUDA1"} < set(throughput.devices.values())
    assert throughput.results["predicted_seconds"] < 0.8 * decode.results["predicted_seconds"]


def test_the_gpu_in_the_wide_slot_computes_the_hosts_share_of_the_prompt():
    graph = pl.load_graph(ROOT / "examples/models/llama-70b.json", weights="q4_k_m", dims={"context": 8192})
    plan = pl.place(pl.Problem(graph, pl.load_cluster(ROOT / "examples/clusters/desktop.toml")))
    attention = [plan.devices[op.name] for op in graph.ops if op.type == "attention"]
    assert next(device for device in attention if device != "CPU") == "CUDA0"


def test_each_change_that_the_refusal_offers_fits(tmp_path):
    path = language_models.write_config(tmp_path, "Llama-3.1-8B")

    def placed(context=32768, weights="q8_0", cache=None):
        graph = pl.load_graph(path, dims={"context": context}, weights=weights, cache=cache)
        return pl.place(pl.Problem(graph, gpus(11.5e9, host=False)))

    with pytest.raises(pl.InfeasibleError, match="does not fit") as refusal:
        placed()
    context, cache, weights = re.search(
        r"context=(\d+), or with --cache (\w+), or with --weights (\w+)", str(refusal.value)
    ).groups()
    assert placed(context=int(context)) and placed(cache=cache) and placed(weights=weights)
    with pytest.raises(pl.InfeasibleError):
        placed(context=int(context) + 256)


def test_any_method_keeps_within_llama_cpp_and_a_written_plan_that_does_not_is_refused(tmp_path, cli):
    path = write_gguf(tmp_path / "m.gguf", Sizes())
    problem = pl.Problem(pl.load_graph(path), gpus(80 * MB, 80 * MB))
    scattered = pl.plan_from(problem, [2, *[0, 0, 1, 1] * 3, 0])
    assert not predict(problem, pl.place(problem, lambda *_: scattered)).violations
    plan = saved(tmp_path, replace(scattered, cluster=problem.cluster))
    for words in (
        ["simulate", path, plan],
        ["export", path, plan, "--to", "llama.cpp", "-o", tmp_path / "out"],
    ):
        outcome = cli(*words)
        assert outcome.status == 1 and "one run of layers" in outcome.err


def test_a_plan_remembers_its_options_and_can_be_tried_with_others(tmp_path, cli):
    config = language_models.write_config(tmp_path, "Llama-3.1-8B")
    plan = pl.place(pl.Problem(pl.load_graph(config, weights="q4_k_m", cache="q8_0"), gpus(6e9, host=False)))
    path = saved(tmp_path, plan)
    found = cli("simulate", config, path, "--json").json
    assert found["predicted_token_seconds"] == plan.results["predicted_token_seconds"]
    assert (
        "layers 0-31, head"
        in cli("simulate", language_models.write_model(tmp_path, "Llama-3.1-8B"), path).out
    )
    assert "over by" in cli("simulate", config, path, "--dim", "context=65536").err
    assert "not for this model" in cli("simulate", write_config(tmp_path, "llama", head_dim=32), path).err


@pytest.mark.skipif(not llama_cpp.free_mib(), reason=llama_cpp.HOW)
@pytest.mark.parametrize(
    ("changes", "memories", "options"),
    [
        ({"tied": True}, (60 * MB, 60 * MB), {}),
        ({"tied": True, "vocabulary": 32000}, (1 * MB,), {}),
        ({"experts": 8, "active": 2, "precision": "Q4_K_M"}, (90 * MB, 110 * MB), {"cache": "q8_0"}),
        ({"architecture": "gemma3", "window": 512, "tied": True}, (50 * MB, 70 * MB), {"dims": {"batch": 2}}),
        ({"architecture": "qwen2moe", "experts": 4, "active": 2, "shared_inner": 1024}, (150 * MB,), {}),
        (
            {"architecture": "gpt2", "kv_heads": 8, "context": 1024},
            (45 * MB, 45 * MB),
            {"dims": {"context": 900}},
        ),
    ],
)
def test_llama_cpp_counts_the_memory_that_was_planned(changes, memories, options, tmp_path, cli, monkeypatch):
    llama_cpp.use(monkeypatch)
    path = write_gguf(tmp_path / "it's $here.gguf", Sizes(layers=12, **changes))
    plan = pl.place(pl.Problem(pl.load_graph(path, **options), gpus(*memories)))
    outcome = cli("export", path, saved(tmp_path, plan), "--to", "llama.cpp", "-o", tmp_path / "out")
    arguments = json.loads((tmp_path / "out" / "llama.cpp.json").read_text())["arguments"]
    assert shlex.split(outcome.out) == ["llama-server", "-m", str(path), *arguments]
    counted = llama_cpp.count(path, arguments)
    assert set(counted) == set(plan.devices.values()) == set(plan.results["counted_memory"])
    for name, (weights, cache, working) in counted.items():
        use = {key: size / llama_cpp.MIB for key, size in plan.results["predicted_memory"][name].items()}
        assert (weights, cache) == pytest.approx((use["weight_bytes"], use["cache_bytes"]), abs=1.1)
        assert working <= use["working_bytes"]


def test_a_layer_on_the_host_costs_transformers_a_copy_and_the_gpu_its_cache(tmp_path):
    graph = pl.load_graph(language_models.write_config(tmp_path, "Llama-3.1-8B"))
    slow = pl.Device("CPU", model="CPU", memory_bandwidth=1e9)
    cluster = pl.Cluster([pl.Device("g", model="RTX 4090", memory=12e9, reserve=0), slow], pl.Link(10e9))
    results = pl.place(pl.Problem(graph, cluster)).results
    host, gpu = results["predicted_memory"]["CPU"], results["predicted_memory"]["g"]
    assert (host["cache_bytes"], gpu["cache_bytes"]) == (0, 32 * 2 * 8 * 128 * 4096 * 2)
    assert gpu["working_bytes"] > 436 * MB and sum(gpu.values()) <= 12e9
    assert results["predicted_token_seconds"] == pytest.approx(host["weight_bytes"] / 10e9, rel=0.1)


@pytest.mark.parametrize("family", ["mixtral", "gemma3", "gpt2", "mistral3", "qwen3_5_text"])
def test_accelerate_generates_with_the_exported_map(family, tmp_path, cli):
    accelerate = pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    import torch

    from tests.pretend_gpus import PretendGpus, device_of

    folder = write_config(tmp_path / family, family)
    graph = pl.load_graph(folder, dims={"context": 16})
    room = 0.8 * graph.weight_bytes + (2 * MB if family == "mixtral" else 0)
    plan = pl.place(pl.Problem(graph, gpus(room, room, names="cuda:{}", host=False)))
    if family == "mixtral":  # planned for llama.cpp, whose working memory is larger
        plan = replace(plan, cluster=gpus(room - 2 * MB, room - 2 * MB, names="cuda:{}", host=False))
    found = cli("export", folder, saved(tmp_path, plan), "--to", "device-map", "-o", tmp_path, "--json").json
    assert bool(found["notes"][1:]) == (family == "mixtral")
    device_map = json.loads((tmp_path / "device_map.json").read_text())
    assert sum(bool(re.search(r"\.\d+$", key)) for key in device_map) == 6 and len(device_map) <= 12

    model, ids = build(folder), torch.tensor([[5, 17, 3]])
    model.set_experts_implementation("eager")  # the others ask CUDA about its devices
    expected = model.generate(ids, max_new_tokens=2, do_sample=False)
    with PretendGpus():
        made = accelerate.dispatch_model(model, device_map).generate(ids, max_new_tokens=2, do_sample=False)
    assert made.tolist() == expected.tolist()
    for name, number in found["devices"].items():
        held = sum(x.nbytes for x in model.parameters() if device_of(x).index == number)
        assert held == found["predicted_memory"][name]["weight_bytes"] > 0
