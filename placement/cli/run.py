"""Run a plan, check its outputs, and measure it against the best unsplit option.

examples:
  placement run model.onnx plan.json
  placement run model.onnx plan.json --inputs batch.npz --outputs result.npz
  placement run model.onnx plan.json --hetero
"""

import argparse
import io
import zipfile
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from placement.cli import options
from placement.cli.terminal import note, say, say_json, say_table
from placement.graphs.support.errors import InfeasibleError, InputError, some
from placement.graphs.support.files import check_writable, naming, write_atomically
from placement.graphs.support.text import format_seconds

if TYPE_CHECKING:
    from placement.envs.measure.timer import Measurement
    from placement.envs.problem.plan import Plan
    from placement.envs.problem.problem import Problem
    from placement.proof import Replay


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_plan(parser)
    parser.add_argument(
        "--outputs", metavar="FILE", help="save the outputs as .npz; with state, the third request's"
    )
    parser.add_argument(
        "--seconds", type=options.positive_float, default=2.0, metavar="S", help="time to measure (default 2)"
    )
    parser.add_argument("--hetero", action="store_true", help="run through OpenVINO HETERO, with no overlap")
    options.add_objective(parser)
    options.add_ray(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from placement.cli.loading import start_worker_early

    start_worker_early(args)
    from placement.envs.measure.timer import NOISE_NOTE
    from placement.envs.simulator import simulate
    from placement.proof import replay

    if args.outputs is not None:
        check_writable(args.outputs)
        options.check_not_input(args.outputs, args.model, args.plan, args.cluster, args.profile, args.inputs)
    problem, plan = _load(args)
    schedule = simulate(problem, plan)
    if schedule.excess_bytes:
        raise InfeasibleError(f"the plan does not fit: {'; '.join(schedule.violations)}")
    result = replay(problem, plan, args.seconds, args.ray)
    if args.outputs is not None:
        _save_outputs(args.outputs, result)
    figures = _measured_figures(problem, plan, _predict(problem, plan, result, args), result)
    if args.json:
        say_json(figures)
    else:
        _say(figures, result)
    if result.measurement.is_noisy:
        note(f"note: {NOISE_NOTE}")
    if result.outputs.random:
        note(f"note: the outputs {some(result.outputs.random)} change from run to run")
    for violation in schedule.violations:
        note(f"error: the plan breaks a limit: {violation}")
    if result.comparison is not None and not result.comparison.matches:
        note(f"error: the outputs {some(result.comparison.mismatched)} differ from the unsplit model's")
    return 1 if schedule.violations or figures["outputs_match"] is False else 0


def _load(args: argparse.Namespace) -> tuple["Problem", "Plan"]:
    from placement.cli.loading import load_graph_and_plan, make_problem
    from placement.proof.variety import moved_to

    graph, cluster, plan = load_graph_and_plan(args)
    if args.hetero:
        plan = moved_to(cluster, plan, "openvino")
    used = [cluster.device(name) for name in dict.fromkeys(stage.device for stage in plan.stages)]
    with naming(args.cluster or args.plan):
        if described := [device.name for device in used if device.backend is None]:
            raise InputError(
                f"the devices {some(described)} are described and have no backend, so the plan cannot run; "
                "`placement simulate` predicts it"
            )
        if args.hetero and (others := [device.name for device in used if device.backend != "openvino"]):
            raise InputError(f"HETERO runs only OpenVINO devices, which {some(others)} are not")
    if args.hetero:
        cluster = replace(cluster, execution="sequential")
    return make_problem(graph, cluster, args.profile, args.objective or plan.objective), plan


def _predict(problem: "Problem", plan: "Plan", result: "Replay", args: argparse.Namespace) -> float:
    """From a new profile, if the cached one is far from the baseline's timings."""
    from placement.envs.simulator import simulate
    from placement.proof.earlier_runs import STALE_NOTE, is_stale, profiled_again

    comparable = args.ray is None and not (args.inputs and problem.graph.source.axes)
    baseline, timed = result.baseline, result.baseline_measurement
    if comparable and baseline and timed and is_stale(problem, {baseline: timed.seconds}):
        problem = profiled_again(problem)
        note(f"note: {STALE_NOTE}")
    return simulate(problem, plan).seconds


def _save_outputs(path: str, result: "Replay") -> None:
    import numpy as np

    content = io.BytesIO()
    # numpy.savez would mistake an output called "file" for its own argument.
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in result.outputs.arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array.astype(str) if array.dtype.kind == "O" else array, allow_pickle=False)
    write_atomically(path, content.getvalue())


def _measured_figures(problem: "Problem", plan: "Plan", predicted: float, result: "Replay") -> dict[str, Any]:
    from placement.envs.executors.backends import unsplit_device

    comparison, timed, baseline = result.comparison, result.measurement, result.baseline_measurement
    return {
        "outputs_match": comparison and comparison.matches,
        "largest_error": comparison and comparison.largest_error,
        "tolerance": comparison and comparison.tolerance,
        "reference": result.reference,
        "objective": problem.objective,
        "execution": problem.cluster.execution,
        "stages": len(plan.stages),
        "predicted_seconds": predicted,
        "measured_seconds": timed.seconds,
        "spread_seconds": timed.spread,
        "precisions": timed.precisions,
        "baseline": result.baseline and unsplit_device(result.baseline),
        "baseline_measured_seconds": baseline and baseline.seconds,
        "baseline_spread_seconds": baseline and baseline.spread,
        "baseline_precisions": baseline and baseline.precisions,
        "speedup": baseline and baseline.seconds / timed.seconds,
        "rounds": len(timed.samples),
        "machine": timed.machine,
    }


def _say(figures: dict[str, Any], result: "Replay") -> None:
    def row(name: str, timed: "Measurement") -> list[str]:
        figures = map(format_seconds, (timed.seconds, *timed.spread.values()))
        return [name, *figures, ", ".join(sorted(set(timed.precisions.values())))]

    quantity = "period" if figures["objective"] == "throughput" else "latency"
    rows = [row(f"plan, {figures['stages']} stage{'s' * (figures['stages'] > 1)}", result.measurement)]
    if result.baseline_measurement is not None:
        rows.append(row(f"best unsplit, {figures['baseline']}", result.baseline_measurement))
    say_table((f"measured {quantity}", "median", *result.measurement.spread, "precision"), rows)
    say()
    if figures["speedup"] is None:
        say("No one device can hold the model, so there is no baseline.")
    else:
        say(f"Measured gain: {figures['speedup']:.2f}x, over {figures['rounds']} interleaved rounds")
    say(f"Predicted {quantity}: {format_seconds(figures['predicted_seconds'])}")
    if result.comparison is None:
        say("Outputs not checked: the unsplit model cannot run here, or its outputs are random.")
    else:
        verdict = "match" if figures["outputs_match"] else "DO NOT match"
        error = f"largest relative error {figures['largest_error']:.1e}, allowed {figures['tolerance']:.0e}"
        say(f"Outputs {verdict} the unsplit model on {result.reference} ({error})")
