"""Explain a plan in one HTML file that works offline.

examples:
  placement report model.onnx plan.json -o report.html
  placement report model.onnx plan.json -o report.html --measure
  placement report model.onnx plan.json -o report.html --trace trace.json
"""

import argparse
from pathlib import Path

from placement.cli import options
from placement.cli.loading import load_problem_and_plan
from placement.cli.terminal import say, say_json
from placement.graphs.support import progress
from placement.graphs.support.errors import InfeasibleError, InputError
from placement.graphs.support.files import check_writable, write_atomically


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_plan(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the HTML file to write")
    parser.add_argument("--trace", metavar="FILE", help="also write the predicted timeline for Perfetto")
    parser.add_argument(
        "--measure",
        action="store_true",
        help="time the plan and each device now (default: the plan's timings)",
    )
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    outputs = [args.output, *([args.trace] if args.trace else [])]
    for output in outputs:
        check_writable(output)
        options.check_not_input(output, args.model, args.plan, args.cluster, args.profile)
    if args.trace and Path(args.trace).resolve() == Path(args.output).resolve():
        raise InputError(f"{args.trace}: the report and the trace need a file each")
    from placement.envs.costs.data_sizes import refuse_guesses
    from placement.envs.costs.serving import problem_of_plan
    from placement.envs.simulator import simulate
    from placement.graphs.formats.language.blocks import LanguageGraph
    from placement.report import limits, page, remarks, timings, trace, verdict
    from placement.report.timeline import EventTimeline

    problem, plan = load_problem_and_plan(args)
    if isinstance(problem.graph, LanguageGraph):
        problem = problem_of_plan(problem, plan)
    refuse_guesses(problem, plan)
    plan = timings.on_problem(problem, plan)
    schedule = simulate(problem, plan)
    if schedule.latency == float("inf"):
        raise InfeasibleError(f"the plan cannot run: {'; '.join(schedule.violations)}")
    timed = timings.measure(problem, plan) if args.measure else timings.stored(problem, plan)
    progress.report("drawing the report")
    timeline = EventTimeline(problem, schedule)
    # Both are drawn before either is written, so that Ctrl-C does not leave a page beside another's trace.
    drawn = [page.render(timeline, timed), *([trace.perfetto_trace(timeline)] if args.trace else [])]
    for output, content in zip(outputs, drawn, strict=True):
        write_atomically(output, content)
    sentence, remarked = verdict.verdict(timeline, timed), remarks.remarks(timeline, timed)
    if args.json:
        figures = {"predicted_seconds": schedule.seconds, "measured_seconds": timed.plan}
        figures["feasible"] = not limits.violations_of(timeline)
        say_json(
            {"report": args.output, "trace": args.trace, "verdict": sentence, "remarks": remarked, **figures}
        )
    else:
        say("\n".join([sentence, *remarked, f"wrote {' and '.join(outputs)}"]))
    return 0
