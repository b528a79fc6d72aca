"""The devices and links that a cluster can name, with their data-sheet figures."""

import difflib
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from placement.envs.problem.units import QUANTITIES, parse_quantity
from placement.graphs.support.errors import InputError, some

_BRANDS = re.compile("nvidia|geforce|tesla|google")
_PCIE = re.compile(r"pci(?:e|express)(?:gen)?(\d)0?(?:x(1|2|4|8|16))?")


@dataclass(frozen=True)
class DeviceModel:
    """An entry of catalogue.toml, which explains the fields."""

    name: str
    figures: Mapping[str, float]  # by the names of Device's fields
    source: str
    kind: str = "gpu"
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
    def read(name: str, table: dict[str, Any]) -> DeviceModel:
        table = _tables()["kind"][table.get("kind", "gpu")] | table
        figures = {k: parse_quantity(v, QUANTITIES[k], k) for k, v in table.items() if k in QUANTITIES}
        rest = {key: value for key, value in table.items() if key not in QUANTITIES}
        rest |= {key: tuple(table.get(key, ())) for key in ("aliases", "clocks")}
        return DeviceModel(name, figures, **rest)

    return tuple(read(name, table) for name, table in _tables()["device"].items())


@lru_cache(256)
def find_model(name: str) -> DeviceModel:
    """Letter case, spacing, dashes and the maker's name do not matter."""
    known = {_plain(alias): model for model in device_models() for alias in (model.name, *model.aliases)}
    if (wanted := _plain(name)) in known:
        return known[wanted]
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
    text = unicodedata.normalize("NFKC", name).casefold().replace("\N{MULTIPLICATION SIGN}", "x")
    return _BRANDS.sub("", re.sub(r"[\W_]", "", text))
