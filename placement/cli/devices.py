"""List this machine's devices, and check that a split runs on each pair of them.

examples:
  placement devices
  placement devices --check
  placement devices --catalogue
  placement devices --backend openvino --backend onnxruntime -o both.toml
"""

import argparse
import json
import platform
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from placement import __version__
from placement.cli import options
from placement.cli.terminal import note, say, say_json, say_table
from placement.graphs.support.errors import InputError, PlacementError, not_installed
from placement.graphs.support.files import check_writable, write_atomically
from placement.graphs.support.text import format_bytes, format_seconds

if TYPE_CHECKING:
    from placement.envs.problem.cluster import Device
    from placement.proof.device_check import PairCheck


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--backend",
        action="append",
        metavar="NAME",
        help="only openvino, onnxruntime, jax or torch; may repeat (default: all that are installed)",
    )
    add(
        "--check",
        action="store_true",
        help="run a small split on each pair, and print a block for bug reports",
    )
    add("--catalogue", action="store_true", help="list the models that a cluster file can name instead")
    add("-o", "--output", metavar="FILE", help="save a cluster file of those that run the first one's models")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    if args.catalogue:
        return _catalogue(args)
    from placement.envs.costs.cache import machine_of

    if args.output is not None:
        check_writable(args.output)
    devices, errors = _find(args.backend)
    if args.output is not None:
        _save_cluster(args.output, devices)
    checks = _check(devices) if args.check else []
    rows, machine = list(map(_described, devices)), machine_of(devices)
    if args.json:
        result = {"devices": rows, "machine": machine, "errors": errors}
        say_json(result | ({"checks": list(map(asdict, checks))} if args.check else {}))
    else:
        if args.output is not None:
            say(f"Saved {args.output}. Use it with --cluster.\n")
        if args.check:
            say("Paste this block into a bug report:\n\n```")
        _say_devices(rows, machine, errors)
        if args.check:
            _say_checks(checks)
            say("```")
    return int(bool(errors) or not all(check.outputs_match and not check.error for check in checks))


def _find(wanted: Sequence[str] | None) -> tuple[list["Device"], list[str]]:
    """The devices, and why a back end could not list its own."""
    from placement.envs.executors.backends import BACKENDS, find_backend, installed_backends

    names = list(dict.fromkeys(name.lower() for name in wanted or installed_backends()))
    for name in () if wanted else sorted(BACKENDS.keys() - set(names)):
        note(f"note: {not_installed(name, extra=name)}")
    devices, errors = [], []
    for name, backend in [(name, find_backend(name)) for name in names]:
        try:
            devices += backend.find_devices()
        except (
            PlacementError,
            ImportError,
            OSError,
            RuntimeError,
        ) as error:  # a broken driver hides no other
            errors.append(f"{name}: {error}")
    if not devices:
        raise PlacementError("; ".join(errors))
    return devices, errors


def _check(devices: Sequence["Device"]) -> list["PairCheck"]:
    from placement.proof.device_check import check_pairs

    return list(check_pairs(devices))


def _described(device: "Device") -> dict[str, Any]:
    from placement.envs.executors.backends import hardware_of

    keys = ("name", "backend", "target", "cores", "memory")
    return {key: getattr(device, key) for key in keys} | {"hardware": hardware_of(device)}


def _save_cluster(path: str, devices: Sequence["Device"]) -> None:
    from placement.envs.problem.cluster import Cluster
    from placement.envs.problem.cluster_file import cluster_to_tables
    from placement.proof.device_check import run_same_models

    def pairs(table: dict[str, Any]) -> list[str]:
        return [f"{key} = {toml(value)}" for key, value in table.items()]

    def toml(value: object) -> str:
        return f"{{ {', '.join(pairs(value))} }}" if isinstance(value, dict) else json.dumps(value)

    tables = cluster_to_tables(Cluster([d for d in devices if run_same_models(devices[0], d)]))["device"]
    write_atomically(path, "\n".join("\n".join(["[[device]]", *pairs(table), ""]) for table in tables))


def _ranges(numbers: Sequence[int]) -> str:
    """0-3,8 for 0, 1, 2, 3 and 8."""
    firsts, lasts = ([n for n in numbers if n + step not in numbers] for step in (-1, 1))
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def _say_devices(rows: list[dict[str, Any]], machine: dict[str, str], errors: list[str]) -> None:
    def cells(row: dict[str, Any]) -> Sequence[object]:
        memory = format_bytes(row["memory"]) if row["memory"] else ""
        return (
            row["name"],
            row["backend"],
            row["target"],
            _ranges(row["cores"]),
            memory,
            row["hardware"] or "",
        )

    say_table(("device", "backend", "target", "cores", "memory", "hardware"), map(cells, rows))
    versions = {"device-placement": __version__, "python": platform.python_version(), **machine}
    say("\n" + "; ".join(f"{key}: {value}" for key, value in versions.items()))
    for error in errors:
        say(f"FAILED: {error}")


def _say_checks(checks: Sequence["PairCheck"]) -> None:
    from placement.envs.measure.timer import NOISE_NOTE

    def cells(check: "PairCheck") -> Sequence[object]:
        times = check.measured_seconds, check.predicted_seconds
        return (
            " + ".join(check.devices),
            "match" if check.outputs_match else "FAILED" if check.error else "FAILED: they differ",
            ", ".join(sorted(set(check.precisions.values()))),
            *("" if seconds is None else format_seconds(seconds) for seconds in times),
            "" if check.prediction_error is None else f"{check.prediction_error:+.0%}",
        )

    say()
    say_table(
        ("a tower each on", "outputs", "precision", "measured", "predicted", "off by"), map(cells, checks)
    )
    if noisy := sum(check.noisy for check in checks):
        say(f"note: in {noisy} of {len(checks)} rows {NOISE_NOTE}")
    for error in dict.fromkeys(check.error for check in checks if check.error):
        say(f"FAILED on {', '.join(' + '.join(c.devices) for c in checks if c.error == error)}: {error}")


def _catalogue(args: argparse.Namespace) -> int:
    from placement.envs.hardware.catalogue import describe_catalogue

    if args.check or args.backend or args.output:
        raise InputError("--catalogue lists described devices, so it takes no --check, --backend or --output")
    catalogue = describe_catalogue()
    if args.json:
        say_json(catalogue)
        return 0

    def cells(entry: dict[str, Any]) -> Sequence[object]:
        rates = [entry.get(f"flop_rate{suffix}") for suffix in ("", "_f16", "_bf16", "_int8")]
        return (
            entry["model"],
            format_bytes(entry["memory"]) if "memory" in entry else "",
            f"{format_bytes(entry['memory_bandwidth'])}/s",
            *(f"{rate / 1e12:.4g}" if rate else "" for rate in rates),
            entry["link"] or "",
        )

    header = ("model", "memory", "bandwidth", "f32 TFLOP/s", "f16", "bf16", "int8", "link")
    say_table(header, map(cells, catalogue["devices"]))
    say("\nLinks: " + ", ".join(link["model"] for link in catalogue["links"]))
    say("These are the makers' figures, not measurements. --json gives each one's source.")
    return 0
