"""The devices and links that a cluster can name, with their data-sheet figures."""

import csv
import difflib
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from placement.envs.problem.units import parse_quantity
from placement.graphs.support.errors import InputError, some

SHARED = "shared memory"  # the slot of a GPU that has no memory of its own
GIB = 2**30
_BRANDS = re.compile("nvidia|geforce|tesla|google|amd|radeon|instinct|intel|apple|graphics|gpu|generation")
_SERIES = re.compile("^(rtx|gtx|rx|arc)")
_SIZE = re.compile(r"(?<![a-z\d])(\d{1,4}) ?g(?:i?b)?\b", re.IGNORECASE | re.ASCII)
_COLUMNS = {
    "GB/s": ("memory_bandwidth", 1e9),
    "f32": ("flop_rate", 1e12),
    **{kind: (f"flop_rate_{kind}", 1e12) for kind in ("f16", "bf16", "int8")},
    "watts": ("power", 1.0),
}
_PCIE = re.compile(r"pci(?:e|express)(?:gen)?(\d)0?(?:x(1|2|4|8|16))?")


@dataclass(frozen=True)
class DeviceModel:
    """A row of catalogue.csv. catalogue.toml explains the fields."""

    name: str
    figures: Mapping[str, float]  # by the names of Device's fields
    source: str
    generation: str
    kind: str = "gpu"
    maker: str | None = None
    capability: float | None = None
    sizes: tuple[int, ...] = ()
    aliases: tuple[str, ...] = ()
    clocks: tuple[int, ...] = ()
    multiprocessors: int | None = None
    small_cache: float | None = None
    slot: str | None = None
    peer: str | None = None


@cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


@cache
def device_models() -> tuple[DeviceModel, ...]:
    def read(row: dict[str, str]) -> DeviceModel:
        def listed(column: str) -> list[str]:
            return row[column].split("|") if row[column] else []

        shared = _tables()["generation"][row["generation"]]
        figures = {key: float(row[column]) * unit for column, (key, unit) in _COLUMNS.items() if row[column]}
        figures["launch"] = parse_quantity(
            _tables()["launch"][shared.get("kind", "gpu")], "seconds", "launch"
        )
        if row["memory"]:
            figures["memory"] = parse_quantity(row["memory"], "bytes", "memory")
        return DeviceModel(
            row["name"],
            figures,
            _tables()["source"][row["source"]],
            row["generation"],
            sizes=tuple(map(int, listed("sizes"))),
            aliases=tuple(listed("aliases")),
            clocks=tuple(map(int, listed("clocks"))),
            multiprocessors=int(row["multiprocessors"] or 0) or None,
            small_cache=float(row["small_cache"] or 0) or None,
            slot=row["slot"] or None,
            peer=row["peer"] or None,
            **shared,
        )

    lines = Path(__file__).with_suffix(".csv").read_text(encoding="utf-8").splitlines()
    return tuple(map(read, csv.DictReader(lines)))


@cache
def _by_spelling() -> dict[str, DeviceModel]:
    known = {_plain(alias): model for model in device_models() for alias in (model.name, *model.aliases)}
    return {_SERIES.sub("", key): model for key, model in known.items()} | known


def _look_up(name: str) -> DeviceModel | None:
    """A size in the name must be one that the device is sold in."""
    known = _by_spelling()
    if (model := known.get(_plain(name))) or not (size := _SIZE.search(name)):
        return model
    if (model := known.get(_plain(name.replace(size[0], "", 1)))) is None:
        return None
    if (nominal := int(size[1])) in model.sizes:
        return replace(
            model, name=f"{model.name} {nominal}GB", figures={**model.figures, "memory": float(nominal * GIB)}
        )
    if 0.99 <= nominal * GIB / model.figures.get("memory", 1) <= 1.1:
        return model
    raise InputError(
        f'no {model.name} of {nominal} GB is known; write model = "{model.name}" and memory = "{nominal} GiB"'
    )


def recognise(description: str, memory: int) -> DeviceModel | None:
    """From what a driver calls a device, such as "Intel(R) Arc(tm) B580 Graphics (BMG G21)"."""
    name, known = re.sub(r"\(.*?\)", " ", description), _by_spelling()
    try:
        return known.get(_plain(f"{name} {round(memory / GIB)}GB")) or _look_up(name)
    except InputError:
        return None


@lru_cache(256)
def find_model(name: str) -> DeviceModel:
    """Letter case, spacing, dashes and the maker's name do not matter."""
    if model := _look_up(name) or _look_up(
        re.sub(r"\((?![^)]*\d ?(g|-?core)).*?\)", " ", name, flags=re.IGNORECASE)
    ):
        return model
    known, wanted = _by_spelling(), _plain(name)
    near = [key for key in known if len(wanted) > 1 and wanted in key]
    near = near or difflib.get_close_matches(wanted, known, cutoff=0.5)
    hint = f"did you mean {some(dict.fromkeys(known[key].name for key in near))}? " if near else ""
    raise InputError(
        f"unknown model {name!r}; {hint}`placement devices --catalogue` lists them. "
        "For another device, leave `model` out and give flop_rate and memory_bandwidth"
    )


@lru_cache(256)
def link_bandwidth(name: str) -> float:
    """Bytes a second in one direction. A PCIe link has 16 lanes unless it says otherwise."""
    lanes, links = _tables()["pcie"], _tables()["link"]
    if (pcie := _PCIE.fullmatch(_plain(name))) and pcie[1] in lanes:
        return parse_quantity(lanes[pcie[1]], "bandwidth", name) * int(pcie[2] or 16)
    for known, bandwidth in links.items():
        if _plain(name) in (_plain(known), _plain(known + ".0")):
            return parse_quantity(bandwidth, "bandwidth", name)
    raise InputError(f"unknown link {name!r}; choose from {some(_link_names(), 20)}, or fewer PCIe lanes")


def describe_catalogue() -> dict[str, list[dict[str, Any]]]:
    """Every entry as plain data, in seconds, bytes and watts."""
    devices = [
        {"model": m.name, "kind": m.kind, **m.figures, "link": m.slot, "peer": m.peer, "source": m.source}
        for m in device_models()
    ]
    links = [{"model": name, "bandwidth": link_bandwidth(name)} for name in _link_names()]
    return {"devices": devices, "links": links}


def _link_names() -> list[str]:
    return [*(f"PCIe {generation}.0 x16" for generation in _tables()["pcie"]), *_tables()["link"]]


def _plain(name: str) -> str:
    text = (
        unicodedata.normalize("NFKC", name.replace("\N{TRADE MARK SIGN}", ""))
        .casefold()
        .replace("\N{MULTIPLICATION SIGN}", "x")
    )
    return _BRANDS.sub("", re.sub(r"[\W_]", "", text))
