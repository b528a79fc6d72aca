"""Making a timeline, and reading and working its page."""

import pytest

import placement as pl
from placement.report.timeline import EventTimeline


def timeline_of(graph, cluster, plan, **settings):
    problem = pl.Problem(graph, cluster, **settings)
    return EventTimeline(problem, pl.simulate(problem, plan))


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


def cut_off(tab, selector="td, th, p, .xtick text, .ytick text"):
    """The texts that reach beyond their section or the screen."""
    return tab.eval_on_selector_all(
        selector,
        """(parts) => parts.filter((part) => {
            const box = part.getBoundingClientRect();
            const frame = part.closest("svg, section, body").getBoundingClientRect();
            const edge = Math.min(frame.right + 1, innerWidth);
            return box.width && (box.left < frame.left - 1 || box.right > edge);
        }).map((part) => part.textContent)""",
    )
