"""Plans that llama.cpp finds the devices for, confirms and times. Its GPUs here are software, or made up."""

import json
import os
import shlex
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest

import placement as pl
from benchmarks import language_models
from placement.envs.costs.serving import predict
from placement.envs.hardware import serving_devices
from placement.graphs.formats.language import memory
from placement.language import measuring
from placement.language.arguments import arguments, flags_of
from tests import llama_cpp
from tests.conftest import SAMPLES
from tests.gguf_files import Sizes, write_gguf
from tests.language_configs import write_config
from tests.llama_cpp import MIB

GIB = 2**30
TINY = Sizes(layers=2, width=64, heads=2, kv_heads=2, head_width=32, inner=128, vocabulary=128)
SHORT = ("--dim", "context=256", "--dim", "prompt=4")
needs_llama_cpp = pytest.mark.skipif(not llama_cpp.free_mib(), reason=llama_cpp.HOW)


def exported(cli, model, plan):
    return cli("export", model, plan, "--to", "llama.cpp", "-o", plan.parent / "out", "--json").json


def pretend_to_list(monkeypatch, folder, *lines, available=64 * GIB):
    program = folder / "llama-fit-params"
    program.write_text("#!/bin/sh\nprintf '  %s\\n' " + shlex.join([*lines, "BLAS: MKL (0 MiB, 0 MiB free)"]))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(serving_devices, "available_memory", lambda: available)


@needs_llama_cpp
@pytest.mark.parametrize("gpus", [0, 2])
def test_a_file_alone_is_placed_timed_and_exported(gpus, tmp_path, cli, monkeypatch):
    llama_cpp.use(monkeypatch, gpus)
    path, plan = write_gguf(tmp_path / "a, b.gguf", TINY, filled=True), tmp_path / "plan.json"
    found = cli("place", path, "-o", plan, *SHORT, "--json").json
    assert list(found["devices"]) == [*["Vulkan0", "Vulkan1"][:gpus], "CPU"]
    trials = {trial["plan"]: trial["measured_seconds"] for trial in found["llama_bench"]["trials"]}
    assert {"our plan on CPU", measuring.FIT} <= set(trials) and len(trials) <= 5
    assert (measuring.TENSOR_SPLIT in trials) == (gpus == 2) and all(trials.values()), found["notes"]
    assert found["measured_token_seconds"] == min(trials.values()) == trials[found["llama_bench"]["kept"]]
    assert found["baseline_measured_seconds"] == trials[measuring.FIT]
    words = exported(cli, path, plan)["arguments"]
    assert set(llama_cpp.count(path, words)) == set(found["counted_memory"])
    assert not cli("report", path, plan, "-o", tmp_path / "report.html", "--json").json["remarks"]
    assert "Measured by llama-bench" in (tmp_path / "report.html").read_text("utf-8")
    llama_cpp.run("llama-server", *words, "--list-devices")  # it reads the flags, and serves nothing


@needs_llama_cpp
@pytest.mark.parametrize(("winner", "flags"), [("tensor split", "-sm tensor"), ("own fit", "-ts 2,1")])
def test_llama_cpps_own_placement_is_kept_when_it_is_fastest(winner, flags, tmp_path, cli, monkeypatch):
    def time(problem, contender):  # software GPUs would never win
        contender.counted = measuring.count(problem, contender.words)
        contender.seconds = 0.5 if winner in contender.name else 1.0

    llama_cpp.use(monkeypatch)
    monkeypatch.setattr(measuring, "_time", time)
    path, plan = write_gguf(tmp_path / "m.gguf", TINY, filled=True), tmp_path / "plan.json"
    assert f"{winner} measured fastest" in cli("place", path, "-o", plan, *SHORT).err
    assert flags in " ".join(exported(cli, path, plan)["arguments"])
    longer = cli(
        "export", path, plan, "--to", "llama.cpp", "-o", tmp_path / "out", "--dim", "context=512"
    ).out
    assert "-c 512" in longer and "tensor" not in longer.split(".gguf")[1]


@needs_llama_cpp
def test_a_prompt_is_timed_whole_and_ctrl_c_keeps_what_was_timed(tmp_path, monkeypatch):
    def time_once(problem, entry, time=measuring._time):
        monkeypatch.setattr(measuring, "_time", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        time(problem, entry)

    llama_cpp.use(monkeypatch)
    monkeypatch.setattr(measuring, "_time", time_once)
    graph = pl.load_graph(
        write_gguf(tmp_path / "m.gguf", TINY, filled=True), dims={"prompt": 4}, phase="prompt"
    )
    results = pl.place(pl.Problem(graph)).results
    first, *others = (trial["measured_seconds"] for trial in results["llama_bench"]["trials"])
    assert results["interrupted"] and results["measured_first_token_seconds"] == first > 0 and not any(others)


@needs_llama_cpp
def test_nothing_is_run_without_weights_or_when_told_not_to(tmp_path, cli, monkeypatch):
    llama_cpp.use(monkeypatch)
    monkeypatch.setattr(measuring, "_time", None)
    hollow, filled = write_gguf(tmp_path / "a.gguf", TINY), write_gguf(tmp_path / "b.gguf", TINY, filled=True)
    assert "zeros in place of weights" in cli("place", hollow, "-o", tmp_path / "plan.json").err
    assert (
        "llama.cpp confirms that it fits"
        in cli("place", filled, "-o", tmp_path / "plan.json", "--no-measure").out
    )
    elsewhere = pl.Problem(pl.load_graph(filled), pl.Cluster([pl.Device("Vulkan0", model="RTX 4090")]))
    assert "not this machine's" in pl.place(elsewhere).results["notes"][0]
    with pytest.raises(pl.InputError, match="cannot be measured"):
        pl.place(pl.Problem(pl.load_graph(hollow)), measure=True)


@needs_llama_cpp
def test_llama_cpps_count_corrects_ours(tmp_path, cli, monkeypatch):
    llama_cpp.use(monkeypatch)
    monkeypatch.setattr(memory.LlamaCppWorking, "of", lambda *_: 0)
    monkeypatch.setattr(memory.LlamaCppWorking, "borrowed", lambda *_: 0)
    path = write_gguf(tmp_path / "m.gguf", Sizes(layers=12))
    cluster = pl.Cluster([pl.Device("Vulkan0", model="L4", memory=80 * MIB, reserve=0), pl.Device("CPU")])
    graph = pl.load_graph(path)
    unchecked = pl.place(
        pl.Problem(type(graph)(replace(graph.model, is_loadable=False), graph.serving), cluster)
    )
    checked = pl.place(pl.Problem(graph, cluster))
    before, after = (
        sum(llama_cpp.count(path, arguments(graph, cluster, x))["Vulkan0"]) for x in (unchecked, checked)
    )
    assert 70 < after <= 80 < before
    unchecked.save(tmp_path / "plan.json")
    refused = cli("export", path, tmp_path / "plan.json", "--to", "llama.cpp", "-o", tmp_path / "out")
    assert refused.status == 1 and "by llama.cpp's count, Vulkan0 is over" in refused.err


def test_the_devices_are_llama_cpps_with_their_free_memory_and_each_card_once(tmp_path, monkeypatch):
    pretend_to_list(
        monkeypatch,
        tmp_path,
        "CUDA0: NVIDIA GeForce RTX 3080 (12036 MiB, 11000 MiB free)",
        "Vulkan0: NVIDIA GeForce RTX 3080 (12288 MiB, 11000 MiB free)",
        "Vulkan1: AMD Radeon RX 7900 XTX (RADV NAVI31) (24560 MiB, 500 MiB free)",
        "Vulkan2: Intel(R) UHD Graphics 770 (32000 MiB, 30000 MiB free)",
    )
    problem = pl.Problem(
        pl.load_graph(language_models.write_config(tmp_path, "Llama-3.1-8B"), weights="q8_0")
    )
    assert [x.model for x in problem.cluster.devices] == ["RTX 3080 12GB", "RX 7900 XTX", None, "CPU"]
    assert (problem.tables.capacity / MIB).tolist() == [11000 - 1024, 0, 30000 - 1024, 65536 - 30000]
    assert set(pl.place(problem).devices.values()) == {"CPU", "CUDA0"}


def test_the_devices_of_transformers_are_pytorchs(tmp_path, monkeypatch):
    import torch

    card = SimpleNamespace(name="NVIDIA Z1", major=8, minor=9, is_integrated=0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (20 * GIB, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    problem = pl.Problem(pl.load_graph(write_config(tmp_path, "llama"), weights="fp8"))
    assert (problem.cluster.names, problem.tables.capacity[0]) == (("cuda:0", "CPU"), 19 * GIB)


def test_without_llama_cpp_the_message_says_how_to_name_devices(tmp_path, cli, monkeypatch):
    llama_cpp.hide(monkeypatch)
    outcome = cli("place", write_gguf(tmp_path / "m.gguf", TINY), "-o", tmp_path / "plan.json")
    assert outcome.status == 2 and "install llama.cpp" in outcome.err and "--cluster" in outcome.err


@pytest.mark.parametrize("is_found", [True, False])
def test_a_macs_memory_counts_once(is_found, tmp_path, monkeypatch):
    pretend_to_list(
        monkeypatch, tmp_path, "MTL0: Apple M2 Max (21845 MiB, 21845 MiB free)", available=32 * GIB
    )
    described = pl.Cluster([pl.Device("MTL0", model="M2 Max 32GB"), pl.Device("CPU", memory=32 * GIB)])
    config = language_models.write_config(tmp_path, "Llama-3.3-70B")
    problem = pl.Problem(pl.load_graph(config, weights="q2_k"), None if is_found else described)
    assert 30 * GIB < problem.tables.capacity.sum() <= 31 * GIB and problem.tables.capacity[0] < 22 * GIB
    assert pl.Problem(problem.graph, pl.place(problem).cluster).cluster == problem.cluster
    with pytest.raises(pl.InfeasibleError):  # 42 GB
        pl.place(pl.Problem(pl.load_graph(config, weights="q4_k_m"), None if is_found else described))


@pytest.mark.parametrize(
    "keys", ["", 'model = "RTX 4090"', 'flop_rate = "9 TFLOPS"\nmemory_bandwidth = "1 TB/s"']
)
def test_a_gpu_keeps_a_margin_however_it_is_described(keys, tmp_path, cli):
    (tmp_path / "c.toml").write_text(
        f'[[device]]\nname = "CUDA0"\nmemory = "24 GiB"\n{keys}\n[[device]]\nname = "CPU"'
    )
    model = language_models.write_config(tmp_path, "Llama-3.3-70B")
    words = ["place", model, "--weights", "q4_0", "--cluster", tmp_path / "c.toml", "-o", tmp_path / "p.json"]
    gpu = cli(*words, "--json").json["devices"]["CUDA0"]
    assert gpu["reserve_bytes"] == 1600 * MIB <= gpu["left_bytes"] == 24 * GIB - gpu["peak_bytes"] < 2 * GIB


def test_fp8_is_refused_where_transformers_would_unpack_it(tmp_path, cli):
    path = write_config(tmp_path, "llama")
    for device in (pl.Device("g", model="A100-80GB"), pl.Device("g", memory=80e9)):
        with pytest.raises(pl.InputError, match="loads fp8 weights as bf16"):
            pl.Problem(pl.load_graph(path, weights="fp8"), pl.Cluster([device]))
    pl.place(pl.Problem(pl.load_graph(path, weights="fp8"), pl.Cluster([pl.Device("g", model="L4")]))).save(
        tmp_path / "p"
    )
    assert (
        "FineGrainedFP8Config"
        in cli("export", path, tmp_path / "p", "--to", "device-map", "-o", tmp_path / "out").out
    )


def test_the_servers_saved_prompts_and_checkpoints_stay_within_the_host(tmp_path, cli):
    path, plan = language_models.write_config(tmp_path, "Gemma-3-27B"), tmp_path / "plan.json"
    cluster = pl.Cluster([pl.Device("CUDA0", model="RTX 4090"), pl.Device("CPU", memory=6e9)])
    pl.place(pl.Problem(graph := pl.load_graph(path, weights="q4_0"), cluster)).save(plan)
    found = exported(cli, path, plan)
    flags, caches = flags_of(found["arguments"]), [op.state_bytes for op in graph.ops]
    sliding = sum(size for size in caches if size < max(caches))
    added = int(flags["--cache-ram"]) * MIB + int(flags["--ctx-checkpoints"]) * sliding
    assert 6e9 - MIB <= added + sum(found["predicted_memory"]["CPU"].values()) <= 6e9
    assert json.loads((tmp_path / "out" / "llama.cpp.json").read_text())["arguments"] == found["arguments"]


def test_a_weight_is_moved_only_to_a_buffer_that_has_a_name(tmp_path):
    graph = pl.load_graph(write_gguf(tmp_path / "m.gguf", TINY))
    problem = pl.Problem(graph, pl.Cluster([pl.Device(x) for x in ("CUDA0", "GPUOpenCL", "RPC0", "CPU")]))
    to_opencl, to_remote = (pl.plan_from(problem, [3, 0, other, 0, 0, 0]) for other in (1, 2))
    assert arguments(graph, problem.cluster, to_opencl)[-1].endswith("=OpenCL")
    assert "only blocks of its own layers" in predict(problem, to_remote).violations[0]


def test_a_stored_plan_keeps_its_limits_and_its_arguments(tmp_path, cli):
    path = write_gguf(tmp_path / "m.gguf", Sizes("gemma3", window=512, tied=True))
    outcome = cli(
        "export", path, SAMPLES / "plan-language-v1.json", "--to", "llama.cpp", "-o", tmp_path / "out"
    )
    assert outcome.out.endswith("-c 1024 -np 1 -ub 512 -fa on -ctk f16 -ctv f16 -fit off -dev CUDA0 -ngl 6\n")
