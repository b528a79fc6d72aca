"""The HTML page. Its text is written here, and its scripts draw the charts and the long tables."""

import re
from importlib import resources

import jinja2
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from placement import __version__
from placement.graphs.formats.dims import ranges_in
from placement.graphs.support.text import format_bytes, format_seconds, printable
from placement.report.bottleneck import find_bottleneck
from placement.report.chart_data import chart_data, describe_devices, is_sized
from placement.report.language import summarise_language
from placement.report.limits import binding_limits, violations_of
from placement.report.remarks import remarks
from placement.report.timeline import EventTimeline
from placement.report.timings import Timings
from placement.report.verdict import compare, format_rate, format_sizes, likely_range, verdict

SCRIPTS = (
    "common.js",
    "charts.js",
    "groups.js",
    "graph.js",
    "selection.js",
    "tables.js",
    "touch.js",
    "start.js",
)


def render(timeline: EventTimeline, timings: Timings) -> str:
    problem, plan, language = timeline.problem, timeline.schedule.plan, summarise_language(timeline)
    devices = describe_devices(timeline)
    return (
        _templates()
        .get_template("page.html")
        .render(
            problem=problem,
            schedule=timeline.schedule,
            bottleneck=find_bottleneck(timeline) if problem.objective == "throughput" else None,
            verdict=verdict(timeline, timings),
            is_broken=bool(violations_of(timeline)),
            limits=binding_limits(timeline),
            remarks=remarks(timeline, timings),
            options=compare(timeline, timings),
            timings=timings,
            devices=devices,
            crossings=timeline.crossings,
            all_sized=all(
                is_sized(problem.graph.tensors[crossing.tensor]) for crossing in timeline.crossings
            ),
            data=chart_data(timeline, devices),
            version=__version__,
            language=language,
            token_range=language and likely_range(timeline, language.plan.token_seconds),
            shards=plan.rewrites[-1] if plan.rewrites else None,
            ranges=ranges_in(problem.graph.source.dims),
            style=Markup(_read("page.css")),
            scripts=[Markup(script) for script in (get_plotlyjs(), *map(_read, SCRIPTS))],
        )
    )


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {
        "seconds": format_seconds,
        "bytes": format_bytes,
        "rate": format_rate,
        "sizes": format_sizes,
        "share": _format_share,
        "commands": _mark_commands,
    }
    return environment


def _format_share(share: float) -> str:
    """Never rounded to none or to all."""
    text = f"{share:.0%}"
    if text == "100%" and abs(share - 1) > 1e-12:
        return ">99%" if share < 1 else ">100%"
    return "<1%" if text == "0%" and share > 0 else text


def _mark_commands(text: str) -> Markup:
    return Markup(re.sub(r"`([^`]*)`", r"<code>\1</code>", str(escape(printable(text)))))
