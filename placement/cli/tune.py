"""Find faster XLA settings for JAX programs, and keep the store of them true.

Jobs take the results through `placement.jit`. In place of MODEL, these look after a store:
  status     coverage, adoption, time saved and spent, and the settings that matter
  recheck    carry entries over to this compiler, and retire those that are slow or wrong
  flags      the flag space, checked against the installed compiler
  reproduce  run a kept failure again; exit status 1 if it still fails

examples:
  placement tune zoo:jax-nbody --store tuned.jsonl --seconds 60
  placement tune --records records --store tuned.jsonl --top 5
  placement tune status --store tuned.jsonl --records records
  placement tune recheck --store tuned.jsonl --every 86400
  placement tune flags --space mine.toml
  placement tune reproduce tuned.jsonl.files/failures/PROGRAM/crash-1a2b3c4d.json
"""

import argparse
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from placement.cli import options, tune_output
from placement.cli.terminal import note, say, say_json, say_table
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError, PlacementError, unknown
from placement.graphs.support.files import check_writable

if TYPE_CHECKING:
    from placement.tune.jobs.space import FlagFile
    from placement.tune.jobs.store import Store
    from placement.tune.search import TuneOptions
    from placement.tune.workers import TuningWorkers


def configure(parser: argparse.ArgumentParser) -> None:
    add, number, count = parser.add_argument, options.positive_float, options.positive_int
    add("model", nargs="?", metavar="MODEL", help="file.py:function, zoo:jax-NAME, or an upkeep command")
    add("failure", nargs="?", metavar="FAILURE", help="for `reproduce`: the file of a kept failure")
    options.add_dim(parser)
    add("--store", metavar="FILE", help="the tuning store; made if it is absent")
    add("--records", action="append", default=[], metavar="DIR", help="what jobs recorded; may repeat")
    add("--top", type=count, metavar="N", help="with --records: stop after N new searches")
    add("--seconds", type=number, default=60.0, metavar="S", help="time for each program (default 60)")
    add("--trials", type=count, metavar="N", help="most new trials for each program")
    add("--strategy", default="evolution", help="evolution (default), exhaustive, random, anneal or guided")
    add("--space", metavar="FILE", help="more flags to try, as TOML")
    add("--numerics", action="store_true", help="also try the flags that change numerics")
    add("--again", action="store_true", help="search on although there is a result")
    add("--keep-data", action="store_true", help="store constant arrays, and a failure's inputs, as they are")
    add("--every", type=number, metavar="S", help="for `recheck`: repeat for ever, S seconds apart")
    add("--timeout", type=number, metavar="S", help="when a compile or a run counts as hung")
    add("--platform", choices=("cpu", "gpu", "tpu"), help="default: JAX's choice, or cpu on Ray")
    options.add_ray(parser)
    add("--ray-resource", metavar="NAME", help="use only the Ray nodes that have this resource")
    options.add_seed(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    upkeep = {"status": _status, "recheck": _recheck, "flags": _flags, "reproduce": _reproduce}
    if args.model and args.model.isalpha() and args.model not in upkeep and not Path(args.model).exists():
        raise InputError(
            f"{unknown('command', args.model, upkeep)} (a MODEL is file.py:function or zoo:jax-NAME)"
        )
    misplaced = {
        f"the argument {args.failure!r} is only for `reproduce`": args.failure and args.model != "reproduce",
        "--every is only for `recheck`": args.every and args.model != "recheck",
        "--records goes with `status`, or in place of MODEL": args.records
        and args.model not in (None, "status"),
        "--top is only for tuning --records": args.top and args.model,
        "--ray-resource needs --ray": args.ray_resource and not args.ray,
        "give a MODEL, --records or an upkeep command": not args.model and not args.records,
    }
    for message, applies in misplaced.items():
        if applies:
            raise InputError(message)
    return upkeep.get(args.model, _tune_model if args.model else _tune_records)(args)


def _store(args: argparse.Namespace) -> "Store":
    from placement.tune.jobs.store import Store

    if not args.store:
        raise InputError("name the tuning store with --store FILE")
    return Store(args.store)


def _workers(args: argparse.Namespace, platform: str | None = None) -> "TuningWorkers":
    from placement.tune.workers import TuningWorkers

    progress.report("starting the workers")
    return TuningWorkers(
        args.platform or platform, ray=args.ray, ray_resource=args.ray_resource, timeout=args.timeout
    )


def _extension(args: argparse.Namespace) -> "FlagFile":
    from placement.tune.jobs.space import FlagFile, read_flag_file

    return FlagFile() if args.space is None else read_flag_file(args.space)


def _options(args: argparse.Namespace) -> "TuneOptions":
    from placement.tune.search import TuneOptions

    extension = _extension(args)
    return TuneOptions(
        args.seconds,
        args.trials,
        args.strategy,
        extension,
        args.numerics,
        args.again,
        args.seed,
        args.keep_data,
    )


def _tune_model(args: argparse.Namespace) -> int:
    from placement.tune.api import tune_model

    store, chosen = _store(args), _options(args)
    check_writable(store.path)
    with _workers(args) as workers:
        result = tune_model(workers, store, args.model, dict(args.dim), chosen)
    tune_output.show_tuning(result, as_text=not args.json)
    if args.json:
        say_json(asdict(result))
    return 0


def _tune_records(args: argparse.Namespace) -> int:
    from placement.tune.fleet import tune_recorded, usage_by_time

    store, chosen = _store(args), _options(args)
    usages = usage_by_time(args.records, note)
    store.create()
    results, errors = [], []
    with _workers(args) as workers:
        for result in tune_recorded(workers, store, usages, chosen, note):
            if isinstance(result, PlacementError):
                errors.append(str(result))
                note(f"error: {result}")
                continue
            results.append(result)
            tune_output.show_tuning(result, as_text=not args.json)
            if sum(not done.cached for done in results) == args.top:
                break
    if args.json:
        say_json({"programs": list(map(asdict, results)), "errors": errors})
    return 1 if errors or not results else 0


def _status(args: argparse.Namespace) -> int:
    from placement.tune.fleet import usage_by_time
    from placement.tune.status import status

    found = status(_store(args), usage_by_time(args.records, note))
    if args.json:
        say_json(asdict(found))
    else:
        tune_output.show_status(found)
    return 0


def _recheck(args: argparse.Namespace) -> int:
    store = _store(args)
    store.read()
    if args.every is None:
        return _recheck_once(args, store)
    while True:
        try:
            _recheck_once(args, store)
        except PlacementError as error:  # the cluster or the file may be back next time
            note(f"error: {error}")
        progress.report("waiting for the next recheck")
        time.sleep(args.every)


def _recheck_once(args: argparse.Namespace, store: "Store") -> int:
    """Its workers are new, so a loop sees a compiler that was installed meanwhile."""
    from placement.tune.recheck import recheck

    results = []
    with _workers(args) as workers:
        for result in recheck(workers, store, args.seconds, args.keep_data):
            results.append(result)
            if not args.json:
                say(f"{result.name} ({result.program[:8]}): {result.action}; {result.reason}")
        if args.json:
            say_json({**workers.target._asdict(), "entries": list(map(asdict, results))})
        elif not results:
            say(f"no active entry is for {workers.target.hardware}")
    return int(any(result.action == "unchecked" for result in results))


def _flags(args: argparse.Namespace) -> int:
    from placement.tune.jobs.space import flags_for
    from placement.tune.jobs.store import CompilerSettings

    extension = _extension(args)
    with _workers(args) as workers:
        flags = flags_for(workers.target.platform, extension, args.numerics)
        pairs = [(name, value) for name, values in flags.items() for value in values]
        refused = workers.refusals(pairs)
    if args.json:
        rows = [{"flag": pair[0], "value": pair[1], "refusal": refused.get(pair)} for pair in pairs]
        say_json({**workers.target._asdict(), "flags": rows})
    else:
        table = [(CompilerSettings(dict([pair])), refused.get(pair, "accepted")) for pair in pairs]
        say_table(["setting", workers.target.compiler], table)
    return int(bool(refused))


def _reproduce(args: argparse.Namespace) -> int:
    from placement.tune.failures import read_failure, workload_of
    from placement.tune.jobs.identity import Target
    from placement.tune.runner import TrialRunner

    if not args.failure:
        raise InputError("name the file of a kept failure; `placement tune status` lists them")
    failure = read_failure(args.failure)
    workload = workload_of(failure, Path(args.failure).parent)
    with _workers(args, Target(failure.hardware, failure.compiler).platform) as workers:
        (timing,) = TrialRunner(workers, workload).compare([failure.settings], 0)
    if failure.lacks_data:
        note(
            "note: this ran on made-up values; to keep the real ones, tune into a new store with --keep-data"
        )
    if args.json:
        say_json(
            {
                "kept": failure.status,
                "status": timing.status,
                "error": timing.error,
                **workers.target._asdict(),
            }
        )
    else:
        say(f"{failure.name} with {failure.settings}")
        say(f"then, on {failure.compiler}: {failure.status}; {failure.error}")
        say(
            f"now, on {workers.target.compiler}: "
            + ("it works" if timing.ok else f"{timing.status}; {timing.error}")
        )
        if timing.details:
            note(timing.details)
    return int(not timing.ok)
