"""The page under a mouse, a finger and the browser's own buttons."""

from dataclasses import replace

import pytest

import placement as pl
from tests.builders import MB, diamond, graph_of, plan_of, two_devices
from tests.placement.report.pages import chosen, is_on_top, labels, tab_to, texts, timeline_of

OVERLAPPED = plan_of("A: a", "B: c", "A: b", "B: d")


def middle(tab, selector, number=0):
    box = tab.locator(selector).nth(number).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def point_at(tab, chart, number):
    x, y = middle(tab, f"#{chart} .point", number)
    tab.mouse.move(x, y)
    tab.wait_for_selector(f"#{chart} .hovertext")
    return x, y


def time_range(tab):
    return tab.evaluate("byId('timeline').layout.xaxis.range")


def swipe(tab, x, y, right=0, down=0):
    """The finger rests before it lifts, so that the page does not coast."""
    screen = tab.context.new_cdp_session(tab)
    for step in range(9):
        finger = {"x": x + right * step / 8, "y": y + down * step / 8}
        kind = "touchMove" if step else "touchStart"
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [finger]})
    tab.wait_for_timeout(150)
    screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_a_finger_scrolls_up_and_down_drags_sideways_and_taps(opened):
    towers = [[f"t{tower}/op{op}" for op in range(12)] for tower in range(12)]
    edges = [(tower[at], tower[at + 1]) for tower in towers for at in range(11)]
    graph = graph_of({op: 1 for tower in towers for op in tower}, edges)
    cluster = pl.Cluster([pl.Device(name) for name in "ABCD"], pl.Link())
    plan = pl.Plan([pl.Stage("ABCD"[at // 3], tower) for at, tower in enumerate(towers)])
    tab = opened(timeline_of(graph, cluster, plan), width=400, touch=True)
    last_lane = "#graph .bartext:has-text('t11/op0')"
    tab.locator("#graph-frame").evaluate("frame => frame.scrollIntoView({block: 'center'})")
    assert not is_on_top(tab, last_lane)
    swipe(tab, *middle(tab, "#graph-frame"), down=-250)
    assert is_on_top(tab, last_lane)
    tab.touchscreen.tap(*middle(tab, last_lane))
    assert chosen(tab) == "t11/op0"
    swipe(tab, *middle(tab, "#graph-frame"), right=-170)
    tab.wait_for_function("() => view.from > 0")

    for chart in ("#memory", "#timeline"):
        tab.locator(chart).evaluate("chart => chart.scrollIntoView({block: 'center'})")
        top = tab.evaluate("scrollY")
        swipe(tab, *middle(tab, chart), down=-100)
        assert tab.evaluate("scrollY") > top + 50 and time_range(tab) == pytest.approx([0, 36])
    swipe(tab, *middle(tab, "#timeline"), right=100)
    tab.wait_for_function("() => byId('timeline').layout.xaxis.range[0] > 10")


def test_a_double_click_on_a_stage_zooms_out_and_a_click_tells_of_any_bar(opened):
    tab = opened(timeline_of(diamond(), two_devices(transfer_ms=0.001), OVERLAPPED))
    whole = time_range(tab)
    tab.locator("#event").scroll_into_view_if_needed()
    x, y = point_at(tab, "timeline", 1)
    tab.mouse.down()
    tab.mouse.move(x + 200, y, steps=3)
    tab.mouse.up()
    tab.wait_for_function("() => byId('timeline').layout.xaxis.range[0] > 1")
    top = tab.evaluate("scrollY")
    tab.wait_for_timeout(400)  # or the drag's press would count as the first click
    tab.mouse.dblclick(x, y)
    tab.wait_for_function("() => byId('timeline').layout.xaxis.range[0] === 0")
    assert (time_range(tab), tab.evaluate("scrollY")) == (whole, top)

    tab.mouse.move(0, 0)
    tab.wait_for_timeout(400)
    x, y = point_at(tab, "timeline", 4)  # a transfer far thinner than a pixel
    tab.mouse.click(x + 3, y)
    assert tab.inner_text("#event strong") == "a, A → B" and texts(tab, "#event a") == ["a", "c"]
    tab.click("#event a:text('c')")
    assert chosen(tab) == "c"


def test_after_back_the_controls_show_what_is_applied(opened):
    plan = replace(OVERLAPPED, results={"policy": {"groups": [0, 1, 1, 2], "confidence": [1, 1, 1, 1]}})
    tab = opened(timeline_of(diamond(), two_devices(), plan))
    tab.select_option("#colouring", "group")
    for box in tab.locator("input").all():
        box.fill("nothing")
    tab.goto("about:blank")
    tab.go_back()
    tab.wait_for_selector("body[data-ready]")
    assert tab.input_value("#colouring") == ("group" if "group" in labels(tab, "graph")[0] else "device")
    assert bool(tab.input_value("#search")) == bool(tab.inner_text("#found"))
    for table in ("stages", "crossings", "doubts"):
        assert bool(tab.input_value(f"#{table}-filter")) != bool(tab.locator(f"#{table} tbody tr").count())


def test_the_first_click_after_the_graphs_keys_hits(opened):
    tab = opened(timeline_of(diamond(), two_devices(), OVERLAPPED))
    tab_to(tab, "#graph-frame")
    tab.keyboard.press("ArrowRight")
    tab.mouse.click(*middle(tab, "#details .readers a"))
    assert chosen(tab) == "b"


def test_critical_transfers_come_first_and_are_found_by_the_timelines_words(opened):
    """A slow chain goes back and forth, and a quick one does so on other devices, with larger tensors."""
    slow, quick = [f"slow{at}" for at in range(9)], [f"quick{at}" for at in range(9)]
    edges = [(ops[at], ops[at + 1]) for ops in (slow, quick) for at in range(8)]
    graph = graph_of(dict.fromkeys(slow, 10) | dict.fromkeys(quick, 1), edges, output_bytes=MB)
    tensors = [replace(x, nbytes=2 * MB) if x.name in quick else x for x in graph.tensors.values()]
    stages = [
        pl.Stage(pair[at % 2], [ops[at]]) for pair, ops in (("AB", slow), ("CD", quick)) for at in range(9)
    ]
    cluster = pl.Cluster([pl.Device(name) for name in "ABCD"], pl.Link(1e9))
    tab = opened(timeline_of(pl.Graph(graph.ops, tensors), cluster, pl.Plan(stages)))
    assert tab.inner_text("#crossings-count") == "16 transfers, 8 critical"
    assert texts(tab, "#crossings [data-label='Critical path']") == ["yes"] * 8 + [""] * 8
    for words, found in [("Critical", slow[:8]), ("B → A", slow[1::2]), ("quick2, C → D", ["quick2"])]:
        tab.fill("#crossings-filter", words)
        assert sorted(texts(tab, "#crossings [data-label=Tensor]")) == found
    tab.fill("#stages-filter", "on the critical path")
    assert tab.inner_text("#stages-count") == "9 of 18 stages, 9 critical"
