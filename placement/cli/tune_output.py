"""What `placement tune` prints for people."""

from typing import TYPE_CHECKING

from placement.cli.terminal import note, say, say_table
from placement.graphs.support.text import format_seconds

if TYPE_CHECKING:
    from placement.tune.search import Tuning
    from placement.tune.status import TuningStatus


def show_tuning(result: "Tuning", as_text: bool) -> None:
    from placement.tune.jobs.store import CompilerSettings

    for remark in result.notes:
        note(f"note: {remark}")
    for path in result.failures:
        note(f"note: a candidate failed; to see it again: placement tune reproduce {path}")
    if not as_text:
        return
    title = f"{result.name} ({result.program[:8]})"
    if evidence := result.evidence:
        times = f"{format_seconds(evidence.default_seconds)} to {format_seconds(evidence.tuned_seconds)}"
        where = f"{evidence.processes} new processes" if evidence.processes > 1 else "the tuner's own process"
        say(f"{title}: {evidence.speedup:.2f}x, measured in {where} ({times})")
        say(f"  {CompilerSettings(result.flags, result.sizes)}")
    else:
        say(f"{title}: no gain was confirmed, so the default settings stay")
    if result.cached:
        say("  from an earlier search; --again searches on")
    else:
        resumed = f", after {result.resumed_trials} of earlier runs" if result.resumed_trials else ""
        say(f"  {result.trials} trials in {result.seconds:.0f} s{resumed}")


def _percent(share: float | None) -> str:
    return "unknown" if share is None else f"{share:.0%}"


def show_status(status: "TuningStatus") -> None:
    say(f"time spent tuning: {format_seconds(status.seconds_spent)}")
    if status.programs:
        saved = format_seconds(status.estimated_seconds_saved)
        say(f"time saved: {saved}, estimated from the jobs' measured time and the entries' speedups")
        say(f"coverage: {_percent(status.coverage)} of the recorded time has an entry")
        say(f"adoption: {_percent(status.adoption)} of that time ran with one")
    else:
        say("coverage, adoption and time saved need the jobs' --records")
    tables: dict[tuple[str, ...], list[tuple[object, ...]]] = {
        ("recorded program", "calls", "measured time", "tuned", "failed compiles", "hardware"): [
            (
                f"{row.name} ({row.program[:8]})",
                row.calls,
                format_seconds(row.seconds),
                "yes" if row.tuned else "no",
                row.failed_deliveries,
                row.hardware,
            )
            for row in status.programs
        ],
        ("entry", "measured speedup", "date", "state", "compiler", "hardware"): [
            (
                f"{entry.name} ({entry.program[:8]})",
                f"{entry.evidence.speedup:.2f}x",
                entry.evidence.date,
                f"retired: {entry.reason}" if entry.status == "retired" else entry.status,
                entry.compiler,
                entry.hardware,
            )
            for entry in status.entries
        ],
        ("setting", "entries", "measured effect"): [
            (row.setting, row.entries, f"{row.effect:.2f}x") for row in status.settings
        ],
        ("kept failure",): [(path,) for path in status.failures],
    }
    for header, rows in tables.items():
        if rows:
            say()
            say_table(header, rows)
