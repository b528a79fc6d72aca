"""Clusters to and from the tables of a TOML file. Saved plans hold the same tables as JSON."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from placement.envs.cluster import Cluster, Device, Link, Rule
from placement.envs.units import parse_quantity, write_quantity
from placement.graphs.errors import InputError, unknown
from placement.graphs.files import PathLike, naming, read_toml

Reader = Callable[[Any, str], Any]

QUANTITIES = {
    "memory": "bytes",
    "reserve": "bytes",
    "launch": "seconds",
    "latency": "seconds",
    "bandwidth": "bandwidth",
    "memory_bandwidth": "bandwidth",
    "flop_rate": "flop_rate",
}


def _of(kinds: tuple[type, ...], wanted: str) -> Reader:
    def read(value: Any, key: str) -> Any:
        if type(value) not in kinds:
            raise InputError(f"{key} must be {wanted}, not {value!r}")
        if type(value) is int and abs(value) >= 2**31:
            raise InputError(f"{key} is too large")
        return value

    return read


def _several(read_one: Reader) -> Reader:
    return lambda value, key: tuple(read_one(x, key) for x in (value if type(value) is list else [value]))


_text = _of((str,), "text in quotes")
_whole = _of((int,), "a whole number")
_flag = _of((bool,), "true or false")
_table = _of((dict,), "a table")


def _name(value: Any, key: str) -> str:
    return str(_text(value, key)).strip()


def _word(value: Any, key: str) -> str:
    return _name(value, key).lower()


def _options(value: Any, key: str) -> dict[str, Any]:
    plain = _of((str, int, float, bool), "text, a number, or true or false")
    return {name: plain(item, f"{key}.{name}") for name, item in _table(value, key).items()}


def _quantities(*keys: str) -> dict[str, Reader]:
    def reader(kind: str) -> Reader:
        return lambda value, key: parse_quantity(value, kind, key)

    return {key: reader(QUANTITIES[key]) for key in keys}


_LINK = _quantities("bandwidth", "latency")
_PAIR = {"from": _name, "to": _name, "both_ways": _flag, **_LINK}
_SELECTOR = {"ops": _several(_text), "pattern": _several(_text), "type": _several(_text)}
_DEVICE = {
    "name": _name,
    "speed": _of((int, float), "a number"),
    "backend": _word,
    "target": _name,
    "cores": _several(_whole),
    "options": _options,
    "unsupported": _several(_text),
    "max_stages": _whole,
    "parallel": _flag,
    **_quantities("memory", "reserve", "launch", "flop_rate", "memory_bandwidth"),
}
_CLUSTER = {
    "transfers": _word,
    "execution": _word,
    "host": _name,
    "link": _table,
    **_quantities("reserve"),
    **dict.fromkeys(("device", "pair", "pin", "together"), _several(_table)),
}


def _read(
    table: Mapping[str, Any], readers: Mapping[str, Reader], where: str, *needed: str
) -> dict[str, Any]:
    for key in table:
        if key not in readers:
            raise InputError(where + unknown("key", key, readers))
    for key in needed:
        if key not in table:
            raise InputError(f"{where}{key!r} is missing")
    return {key: readers[key](value, where + key) for key, value in table.items()}


def _rule(table: Mapping[str, Any], where: str, pinned: bool) -> Rule:
    readers = _SELECTOR | ({"device": _several(_name)} if pinned else {})
    values = _read(table, readers, where)
    if not any(values.get(key) for key in _SELECTOR):
        raise InputError(f"{where}say which ops it is for, with 'ops', 'pattern' or 'type'")
    return Rule(devices=values.pop("device", ()), **values)


def cluster_from_tables(tables: Mapping[str, Any]) -> Cluster:
    top = _read(_table(tables, "the cluster"), _CLUSTER, "")
    shared = {"reserve": top.pop("reserve")} if "reserve" in top else {}
    devices = [
        Device(**shared | _read(table, _DEVICE, f"[[device]] {number}: ", "name"))
        for number, table in enumerate(top.pop("device", ()), 1)
    ]
    link = Link(**_read(top.pop("link"), _LINK, "[link]: ")) if "link" in top else None
    pairs = {}
    for number, table in enumerate(top.pop("pair", ()), 1):
        values = _read(table, _PAIR, f"[[pair]] {number}: ", "from", "to")
        source, target, both_ways = values.pop("from"), values.pop("to"), values.pop("both_ways", True)
        pairs[source, target] = replace(link or Link(), **values)
        if both_ways:
            pairs.setdefault((target, source), pairs[source, target])
    pins = [_rule(table, f"[[pin]] {n}: ", True) for n, table in enumerate(top.pop("pin", ()), 1)]
    groups = [
        _rule(table, f"[[together]] {n}: ", False) for n, table in enumerate(top.pop("together", ()), 1)
    ]
    return Cluster(devices, link, pairs, pins=pins, together=groups, **top)


def _write(record: Device | Link | Rule) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for spec in fields(record):
        value = getattr(record, spec.name)
        if value in (spec.default, {}, math.inf):
            continue
        if spec.name in QUANTITIES:
            value = write_quantity(value, QUANTITIES[spec.name])
        table["device" if spec.name == "devices" else spec.name] = (
            list(value) if isinstance(value, tuple) else value
        )
    return table


def cluster_to_tables(cluster: Cluster) -> dict[str, Any]:
    def pair(source: str, target: str, link: Link) -> dict[str, Any]:
        # Spelled in full, since a missing figure would be read as that of the default link.
        figures = {key: min(getattr(link, key), 1e300) for key in _LINK}
        written = {key: write_quantity(value, QUANTITIES[key]) for key, value in figures.items()}
        return {"from": source, "to": target, "both_ways": False, **written}

    tables = {
        "transfers": cluster.transfers,
        "execution": cluster.execution,
        "host": cluster.host,
        "link": None if cluster.link is None else _write(cluster.link),
        "device": [_write(device) for device in cluster.devices],
        "pair": [pair(*names, link) for names, link in cluster.pairs.items()],
        "pin": [_write(rule) for rule in cluster.pins],
        "together": [_write(rule) for rule in cluster.together],
    }
    return {key: value for key, value in tables.items() if value not in (None, [])}


def load_cluster(path: PathLike) -> Cluster:
    """Read a cluster from a TOML file."""
    with naming(path):
        return cluster_from_tables(read_toml(path))
