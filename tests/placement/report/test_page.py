"""The page in a real browser."""

import json
import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnx
import pytest

import placement as pl
from placement.envs.costs.sharded import problem_for
from placement.envs.problem.plan import Fallback
from placement.graphs.rewrites import apply_rewrites
from placement.graphs.support.text import format_bytes
from placement.report import page, timings
from placement.report.timeline import EventTimeline
from placement.report.timings import Timings
from tests.builders import MB, MS, diamond, graph_of, plan_of, two_devices

NO_BACKGROUND_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def timeline_of(graph, cluster, plan, **settings):
    problem = pl.Problem(graph, cluster, **settings)
    return EventTimeline(problem, pl.simulate(problem, plan))


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        try:
            chromium = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=NO_BACKGROUND_TRAFFIC, timeout=0
            )
        except api.Error as error:
            pytest.skip(f"no Chromium: {error}")
        yield chromium
        chromium.close()


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report offline. The test fails if the page asks for anything else, or raises an error."""
    context, trouble = browser.new_context(offline=True), []
    context.set_default_timeout(600_000)

    def open_report(timeline, timed=None, width=1240):
        (path := tmp_path / "report.html").write_text(page.render(timeline, timed or Timings()), "utf-8")
        tab = context.new_page()
        tab.set_viewport_size({"width": width, "height": 720})
        tab.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        tab.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        tab.on("pageerror", lambda error: trouble.append(error))
        tab.goto(path.as_uri())
        assert not trouble
        tab.wait_for_selector("body[data-ready]")
        return tab

    yield open_report
    context.close()
    assert not trouble


def labels(tab, chart):
    return tab.locator(f"#{chart} .bartext").all_text_contents()


def fills(tab):
    return tab.eval_on_selector_all("#graph .point path", "boxes => boxes.map(box => box.style.fill)")


def click_first_box(tab):
    tab.locator("#graph").scroll_into_view_if_needed()
    box = tab.locator("#graph .point").first.bounding_box()
    tab.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    tab.wait_for_selector("#graph .hovertext")
    tab.mouse.down()
    tab.mouse.up()


def texts(tab, selector):
    return [" ".join(text.split()) for text in tab.locator(selector).all_inner_texts()]


def chosen(tab):
    return tab.inner_text("#details .name")


def tab_to(tab, selector):
    """Press Tab until the focus is there."""
    for _ in range(60):
        tab.keyboard.press("Tab")
        if tab.locator(selector).first.evaluate("target => target === document.activeElement"):
            return
    pytest.fail(f"the keyboard does not reach {selector}")


def is_on_top(tab, selector):
    """Whether its middle is on the screen, with nothing but the chart's own layers over it."""
    return tab.locator(selector).evaluate(
        """(target) => {
            const box = target.getBoundingClientRect();
            const top = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
            return Boolean(top) && (target.closest("#graph") ?? target).contains(top);
        }"""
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

    assert tab.inner_text("#crossings-count") == "500 of 666 shown"
    tab.click("#crossings button:text('Size')")
    assert texts(tab, "#crossings tbody tr:first-child")[0].startswith(
        f"{largest.name} {largest.name} A B 1 MB"
    )
    tab.fill("#crossings-filter", "LAYER.7/")
    assert tab.locator("#crossings tbody tr").count() == 33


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
    assert texts(tab, "#devices td[data-label='Peak memory']") == ["60 MB 15% of 400 MB"] * 4
    assert any(label.startswith("tower0/dense0/MatMul") for label in labels(tab, "graph"))
    cut_off = tab.eval_on_selector_all(
        "td, th, p, .xtick text, .ytick text",
        """(parts) => parts.filter((part) => {
            const box = part.getBoundingClientRect();
            const frame = part.closest("svg, section, body").getBoundingClientRect();
            return box.width && (box.left < frame.left - 1 || box.right > Math.min(frame.right + 1, 400));
        }).map((part) => part.textContent)""",
    )
    assert not cut_off
    tab.fill("#search", "tower19/dense9")
    assert is_on_top(tab, "#graph .bartext:has-text('tower19/dense9')")
    assert is_on_top(tab, "#details") and is_on_top(tab, "#search")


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
