"""The page in a real browser."""

import json
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnx

import placement as pl
from placement.envs.costs.sharded import problem_for
from placement.envs.problem.plan import Fallback
from placement.graphs.rewrites import apply_rewrites
from placement.graphs.support.text import format_bytes
from placement.report import timings
from placement.report.timeline import EventTimeline
from placement.report.timings import Timings
from tests.builders import MB, MS, chain, diamond, graph_of, plan_of, two_devices
from tests.placement.report.pages import (
    chosen,
    click_first_box,
    cut_off,
    fills,
    is_on_top,
    labels,
    tab_to,
    texts,
    timeline_of,
)


def test_a_small_plan_is_shown_whole_and_the_keyboard_reaches_all_of_it(opened):
    policy = {"groups": [0, 1, 1, 2], "confidence": [0.9, 0.5, 0.6, 1.0]}
    plan = replace(plan_of("A: a", "B: c", "A: b", "B: d"), results={"policy": policy})
    tab = opened(timeline_of(diamond(), two_devices(), plan), Timings(39 * MS, {"B": 21 * MS}))
    assert "(measured 39.00 ms against 21.00 ms all on B)" in tab.inner_text("#verdict")
    assert texts(tab, "#latency tbody") == [
        "this plan 13.00 ms predicted 39.00 ms measured",
        "all on A 22.00 ms predicted",
        "all on B best single device 22.00 ms predicted 21.00 ms measured",
    ]
    assert "3.0 times" in tab.inner_text(".remark") and "placement profile" in texts(tab, ".remark code")
    assert sorted(labels(tab, "graph")) == ["a1.00 ms", "b10.00 ms", "c10.00 ms", "d1.00 ms"]
    assert len(set(fills(tab))) == 2
    assert tab.locator("#timeline .point").count() == 4 + 2
    assert tab.locator("#memory .scatterlayer .trace").count() == 2
    assert texts(tab, "#crossings td[data-label=Size]") == ["unknown", "unknown"]
    tab.evaluate("Plotly.relayout('timeline', {'xaxis.range': [2, 5]}).then(() => 0)")
    tab.wait_for_function("() => String(document.getElementById('memory').layout.xaxis.range) === '2,5'")

    tab_to(tab, "#graph-frame")
    for key, op in [("ArrowRight", "a"), ("ArrowRight", "c"), ("PageDown", "b"), ("End", "d"), ("Home", "a")]:
        tab.keyboard.press(key)
        assert chosen(tab) == op
    assert texts(tab, "#details .readers a") == ["b", "c"]
    tab_to(tab, "#details .readers a")
    tab.keyboard.press("Enter")
    assert (chosen(tab), texts(tab, "#details .inputs a")) == ("b", ["a"])
    assert "group 1 (2 ops), with 50% confidence" in tab.inner_text("#details")
    tab_to(tab, "#stages tr:nth-child(4) summary")
    for key in ("Enter", "Tab", "Enter"):
        tab.keyboard.press(key)
    assert chosen(tab) == "d" and is_on_top(tab, "#details")

    tab.select_option("#colouring", "group")
    assert labels(tab, "graph") == ["agroup 0", "bgroup 1", "cgroup 1", "dgroup 2"]
    assert fills(tab)[1] == fills(tab)[2] != fills(tab)[0]
    tab.select_option("#colouring", "confidence")
    assert labels(tab, "graph") == ["a90% sure", "b50% sure", "c60% sure", "d100% sure"]


def test_two_thousand_ops_are_grouped_by_name_and_each_can_be_found(opened):
    names = [f"/encoder/layer.{op // 100}/op{op}" for op in range(2000)]
    graph = graph_of(dict.fromkeys(names, 4), pairwise(names), type="MatMul", output_bytes=1000)
    largest = graph.tensors[names[1994]]  # the last to cross, and far beyond the rows that are drawn
    tensors = {**graph.tensors, largest.name: replace(largest, nbytes=MB, copy_seconds=0.0)}
    problem = pl.Problem(pl.Graph(graph.ops, tensors.values()), two_devices())
    tab = opened(
        EventTimeline(problem, pl.simulate(problem, pl.plan_from(problem, np.arange(2000) // 3 % 2)))
    )
    groups = labels(tab, "graph")
    assert groups[0].startswith("encoder/layer.0to layer.2MatMul")
    assert sum(int(label.split("MatMul")[1].split()[0]) for label in groups) == 2000
    assert tab.locator("#timeline .xtick").all_text_contents()[:2] == ["0 s", "1 s"]
    click_first_box(tab)
    tab.wait_for_function("() => view.to - view.from < 500")

    tab.fill("#search", "op123")
    assert tab.inner_text("#found").startswith("11 ops") and chosen(tab) == names[123]
    for _ in range(2):
        tab.press("#search", "Enter")
    assert chosen(tab) == names[1230]
    tab.fill("#search", "op123x")
    assert tab.inner_text("#found") == "No op matches" and tab.is_hidden("#details")
    tab.click("#zoom-all")
    assert labels(tab, "graph") == groups

    assert tab.inner_text("#crossings-count") == "666 transfers, 666 critical, the first 500 shown"
    tab.click("#crossings button:text('Size')")
    assert texts(tab, "#crossings tbody tr:first-child")[0].startswith(
        f"{largest.name} {largest.name} A B 1 MB"
    )
    tab.fill("#crossings-filter", "LAYER.7/")
    assert tab.locator("#crossings tbody tr").count() == 33
    tab.fill("#crossings-filter", "critical B -> A")
    assert tab.inner_text("#crossings-count") == "333 of 666 transfers, 333 critical"
    tab.fill("#stages-filter", "stage 6, B")
    assert texts(tab, "#stages td:first-child") == ["stage 6"]


def test_a_throughput_plan_on_a_narrow_screen(opened):
    towers = [[f"tower{tower}/dense{layer}/MatMul" for layer in range(12)] for tower in range(20)]
    edges = [edge for tower in towers for edge in pairwise(tower)]
    graph = graph_of({name: 1 for tower in towers for name in tower}, edges, weight_bytes=MB)
    devices = [pl.Device(f"accelerator{at}", memory=400 * MB, speed=2 - (at == 2)) for at in range(4)]
    stages = [pl.Stage(devices[at // 5].name, tower) for at, tower in enumerate(towers)]
    timeline = timeline_of(graph, pl.Cluster(devices, pl.Link()), pl.Plan(stages), objective="throughput")
    tab = opened(timeline, width=400)
    assert "predicted 16.7 requests a second against 8.33" in tab.inner_text("#verdict")
    assert tab.inner_text("#bottleneck strong") == "accelerator2"
    assert texts(tab, "#devices td[data-label='Peak memory']") == ["60 MB 340 MB left"] * 4
    assert any(label.startswith("tower0/dense0/MatMul") for label in labels(tab, "graph"))
    assert not cut_off(tab)
    tab.fill("#search", "tower19/dense9")
    assert is_on_top(tab, "#graph .bartext:has-text('tower19/dense9')")
    assert is_on_top(tab, "#details") and is_on_top(tab, "#search")


def test_a_pipelines_memory_counts_its_requests_in_flight(opened):
    graph, halves = chain(2, ms=5, output_bytes=MB), plan_of("A: op1", "B: op2")
    tab = opened(timeline_of(graph, two_devices(memory=10 * MB), halves, objective="throughput"))
    assert tab.inner_text("#in-flight") == "Memory counts 4 requests in flight."
    assert texts(tab, "#devices [data-label='Peak memory']") == ["4 MB 6 MB left", "8 MB 2 MB left"]
    assert tab.evaluate("data.memory[1][1]") == [6 * MB, 8 * MB, 6 * MB, 6 * MB]
    assert "needs at least" not in tab.inner_text("#bottleneck")
    tab = opened(timeline_of(chain(2, ms=5, state_bytes=MB), two_devices(), halves, objective="throughput"))
    assert "needs at least 3 requests in flight, and the plan keeps 1" in texts(tab, "#bottleneck")[0]


def test_shards_over_a_range_with_the_error_of_their_estimates(opened, tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[batch, seq, 512] x) => (float[batch, seq, 512] y)
        { hidden = Tanh(x)  y = Softmax(hidden) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    graph = pl.load_graph(tmp_path / "m.onnx", dims={"batch": 4, "seq": (8, 256)})
    cluster = pl.Cluster([pl.Device(name, model="L4") for name in "AB"])
    rewrites = [{"kind": "shards", "dim": "batch", "shares": [1, 1]}]
    ops = list(apply_rewrites(graph, rewrites).position)
    starts = [("A", "shard0/"), ("B", "shard1/"), ("A", "join/")]
    stages = [pl.Stage(device, [op for op in ops if op.startswith(start)]) for device, start in starts]
    sizes = [
        {"sizes": {"seq": seq}, "plan": how, "measured_seconds": own, "baseline_measured_seconds": unsplit}
        for seq, how, own, unsplit in [
            (8, "2 shards on A, B", MS, 1.5 * MS),
            (256, "unsplit on A", 0.02, 0.02),
        ]
    ]
    busy = {
        "busy_measured_seconds": 3 * MS,
        "busy_baseline_measured_seconds": 4 * MS,
        "busy_sizes": {"seq": 8},
    }
    results = sizes[-1] | busy | {"baseline": "A", "sizes": sizes}
    results["trials"] = [{"plan": f"unsplit on {name}", "measured_seconds": 0.025} for name in "AB"]
    fallbacks = [Fallback("A", {"seq": (64, 256)})]
    plan = pl.Plan(stages, cluster, results=results, rewrites=rewrites, fallbacks=fallbacks)
    problem = problem_for(pl.Problem(graph, cluster), plan)
    tab = opened(EventTimeline(problem, pl.simulate(problem, plan)), timings.stored(problem, plan))
    assert "1.00x to 1.50x as fast" in tab.inner_text("#verdict") and not tab.locator(".remark").count()
    assert "seq = 8 to 256 · batch cut into 2 shards" in tab.inner_text("header")
    assert texts(tab, "#sizes tbody tr")[0] == "seq = 8 2 shards on A, B 1.00 ms 1.50 ms 1.50x"
    assert texts(tab, ".fallback") == ["It runs unsplit on A at seq = 64 to 256."]
    assert "at seq = 8, the plan measured 3.00 ms against 4.00 ms unsplit" in tab.inner_text("#busy")
    low, high = problem.costs.error[0]
    assert (
        texts(tab, "#devices td[data-label='Op times']")[0] == f"estimated {low - 1:+.0%} to {high - 1:+.0%}"
    )
    assert tab.locator("#latency td.n small").count() == 3
    assert texts(tab, "#latency tbody")[2].endswith("predicted 25.00 ms measured earlier")
    tab.select_option("#colouring", "shard")
    assert {label.rpartition("shard ")[2] for label in labels(tab, "graph") if "shard " in label} == {
        "0",
        "1",
    }


def test_a_language_models_layers_weights_and_cache(opened, tmp_path):
    sizes = {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 1000}
    config = {"model_type": "llama", "num_attention_heads": 8, "torch_dtype": "float16", **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    graph = pl.load_graph(tmp_path / "config.json", dims={"context": 1024})
    cluster = pl.Cluster([pl.Device(name, model="L4") for name in "AB"])
    names = list(graph.position)  # the embedding, two ops for each layer, and the head
    tab = opened(timeline_of(graph, cluster, pl.Plan([pl.Stage("A", names[:7]), pl.Stage("B", names[7:])])))
    assert "tokens a second, and the first token in" in tab.inner_text("#verdict")
    assert texts(tab, "#holds td:first-of-type") == ["embedding, layers 0-2", "layers 3-7, head"]
    layer_cache = 2 * 1024 * 1024 * 2  # keys and values, for each token, of 16 bits
    assert texts(tab, "#holds [data-label=Cache]") == [format_bytes(n * layer_cache) for n in (3, 5)]
    tab.click("#layers a[title='layer.3.attention on B']")
    assert (chosen(tab), texts(tab, "#details .inputs a")) == ("layer.3.attention", ["layer.2.feed_forward"])


def test_names_stay_text(opened):
    names = ["<b>x</b>", "</script><script>document.title='run'</script>", "<img src=x>&amp;", "{{1+1}}\x1b"]
    graph = graph_of(dict.fromkeys(names, 1), pairwise(names))
    cluster = pl.Cluster([pl.Device("<i>A</i>"), pl.Device("B")], pl.Link())
    stages = [pl.Stage(cluster.names[number % 2], [name]) for number, name in enumerate(names)]
    tab = opened(timeline_of(graph, cluster, pl.Plan(stages)))
    assert tab.title() == "Placement of graph"
    assert sorted(tab.locator("#crossings a").all_inner_texts()) == sorted(names[:3])
    assert {"<b>x</b>1.00 ms", "<img src=x>&amp;1.00 ms", "{{1+1}}\\x1b1.00 ms"} < set(labels(tab, "graph"))
    assert "<i>A</i>" in tab.locator("#timeline .ytick").all_text_contents()
    click_first_box(tab)
    assert chosen(tab) == "<b>x</b>"
    assert tab.locator("img, b").count() == 0


def test_a_mixture_of_experts_names_its_ranges_and_is_one_tab_stop(opened, tmp_path):
    sizes = {"num_hidden_layers": 80, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000}
    config = {"model_type": "mixtral", "num_attention_heads": 8, "num_local_experts": 8, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    graph = pl.load_graph(tmp_path / "config.json", dims={"context": 1024})
    cluster = pl.Cluster([pl.Device("CUDA0", model="L4"), pl.Device("CPU", model="CPU")])
    problem = pl.Problem(graph, cluster)
    on_host = {"embedding", *(f"layer.{layer}.experts" for layer in (2, 3, 4, 9))}
    plan = pl.plan_from(problem, [int(op in on_host) for op in graph.position])
    trials = [
        {"plan": name, "measured_seconds": x} for name, x in [("ours", 0.02), ("fit", 0.04), ("lost", None)]
    ]
    bench = {"kept": "ours", "depth": 512, "trials": trials}
    plan = replace(
        plan, results={"measured_seconds": 0.02, "measured_token_seconds": 0.02, "llama_bench": bench}
    )
    tab = opened(EventTimeline(problem, pl.simulate(problem, plan)), timings.stored(problem, plan))
    assert texts(tab, "#bench tr") == ["ours kept 50/s", "fit 25/s"]
    assert texts(tab, "#holds td:first-of-type")[1] == "embedding, experts 2-4, 9"
    assert any(label.startswith("embeddingto layer.") for label in labels(tab, "graph"))
    assert any("to head" in label for label in labels(tab, "graph"))
    tab_to(tab, "#layers a")
    for key in ("End", "ArrowLeft", "Tab"):
        tab.keyboard.press(key)
    assert tab.evaluate("document.activeElement.id") == "search"
    for key in ("Shift+Tab", "Enter"):
        tab.keyboard.press(key)
    assert chosen(tab) == "layer.79.experts"
    for width in (1240, 1150, 810, 660):
        tab.set_viewport_size({"width": width, "height": 720})
        assert not cut_off(tab, "td, th, p")


def test_headroom_the_reserve_and_the_limit_that_binds(opened):
    devices = [
        pl.Device("A", memory=2500 * MB + 131_000, reserve=500 * MB),
        pl.Device("B", memory=4000 * MB, max_stages=1),
        pl.Device("C"),
    ]
    plan = plan_of("A: op1 op2", "B: op3", "C: op4")
    tab = opened(timeline_of(chain(4, weight_bytes=1000 * MB), pl.Cluster(devices, pl.Link()), plan))
    assert texts(tab, "#devices [data-label='Peak memory']") == ["2 GB 131 kB left", "1 GB 3 GB left", "1 GB"]
    assert texts(tab, "#devices [data-label=Limit]") == ["2 GB + 500 MB reserve", "4 GB no reserve", "none"]
    assert tab.inner_text("#limits") == (
        "Memory binds on A (131 kB left): some ops on other devices would not fit there. "
        "No further stage is allowed on B."
    )
    assert texts(tab, "#latency tbody")[1].startswith("all on A breaks a limit A needs 4 GB and has 2 GB")


def test_a_plan_that_breaks_a_limit_does_not_look_like_a_success(opened):
    graph, cluster = chain(2, weight_bytes=MB), two_devices(memory=1.5 * MB)
    good, bad = (
        opened(timeline_of(graph, cluster, plan_of(*stages)))
        for stages in (["A: op1", "B: op2"], ["A: op1 op2"])
    )
    ground = "verdict => getComputedStyle(verdict).backgroundColor"
    assert good.eval_on_selector("#verdict", ground) != bad.eval_on_selector("#verdict", ground)
    assert bad.inner_text("#verdict").startswith("Do not use this plan.")
    assert texts(bad, "#latency tbody")[0].startswith("this plan breaks a limit A needs 2 MB")
    assert not bad.locator("#latency .meter").count() and good.locator("#latency .meter").count() == 1
    assert (
        texts(bad, "#devices .broken") == ["over by 500 kB"] and not good.locator("#devices .broken").count()
    )


def test_a_box_shows_its_least_sure_op_and_only_a_mix_is_grey(opened):
    graph = chain(800)
    confidence = [0.12 if op == 5 else 0.4 if op == 700 else 0.99 for op in range(800)]
    policy = {"groups": [op // 50 for op in range(800)], "confidence": confidence}
    plan = pl.Plan([pl.Stage("A", list(graph.position))], results={"policy": policy})
    tab = opened(timeline_of(graph, two_devices(), plan))
    tab.select_option("#colouring", "confidence")
    assert labels(tab, "graph")[0].endswith("least 12% sure")
    assert texts(tab, "#doubts tbody tr:nth-child(-n+2)") == ["op6 A 0 1.00 ms 12%", "op701 A 14 1.00 ms 40%"]

    def are_grey():
        channels = [[int(x) for x in re.findall(r"\d+", fill)] for fill in fills(tab)]
        return [max(colour) - min(colour) < 25 for colour in channels]

    tab.select_option("#colouring", "group")
    assert all(are_grey())  # each box holds several groups
    for group in range(16):
        tab.evaluate("centre => show(centre, 4).then(() => 0)", 50 * group + 25)
        assert not any(are_grey())
