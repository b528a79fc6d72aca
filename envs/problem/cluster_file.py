"""Clusters to and from the tables of a TOML file. Saved plans hold the same tables as JSON."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from placement.envs.problem.cluster import ASSUMED_LINK, Cluster, Device, Link, Rule, named_link
from placement.envs.problem.units import QUANTITIES, parse_quantity, write_quantity
from placement.graphs.support.errors import InputError, some, unknown
from placement.graphs.support.files import PathLike, naming, read_toml

Reader = Callable[[Any, str], Any]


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


_LINK = {"model": _name, **_quantities("bandwidth", "latency")}
_PAIR = {"from": _name, "to": _name, "both_ways": _flag, **_LINK}
_SELECTOR = {"ops": _several(_text), "pattern": _several(_text), "type": _several(_text)}
_DEVICE = {
    "name": _name,
    "speed": _of((int, float), "a number"),
    "backend": _word,
    "target": _name,
    "cores": _several(_of((int,), "a list of core numbers, such as [0, 1]")),
    "options": _options,
    "precision": _word,
    "unsupported": _several(_text),
    "max_stages": _whole,
    "parallel": _flag,
    "model": _name,
    "shared_memory": _flag,
    "capability": _of((int, float), "a number, such as 8.9"),
    "link": _name,
    **_quantities("memory", "reserve", "launch", "memory_bandwidth", "power"),
    **_quantities("flop_rate", "flop_rate_f16", "flop_rate_bf16", "flop_rate_int8"),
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


def _rule(table: Mapping[str, Any], where: str, devices: Collection[str] = ()) -> Rule:
    """A pin if it is given the `devices` to choose from, and otherwise a group."""
    readers = _SELECTOR | ({"device": _several(_name)} if devices else {})
    values = _read(table, readers, where)
    if not any(values.get(key) for key in _SELECTOR):
        raise InputError(f"{where}say which ops it is for, with 'ops', 'pattern' or 'type'")
    return Rule(devices=_split(values.pop("device", ()), devices), **values)


def cluster_from_tables(tables: Mapping[str, Any], typed: bool = False) -> Cluster:
    """`typed` is for tables that a person wrote. In saved ones, a link with no bandwidth has no limit."""
    top = _read(_table(tables, "the cluster"), _CLUSTER, "")
    shared = {"reserve": top.pop("reserve")} if "reserve" in top else {}
    devices = [
        _device(table, f"[[device]] {n}: ", shared, typed) for n, table in enumerate(top.pop("device", ()), 1)
    ]
    if not devices:
        raise InputError("the cluster has no devices; start each with a line [[device]]")
    link_table, pair_tables = top.pop("link", None), top.pop("pair", ())
    names = [device.name for device in devices]
    pins = [_rule(table, f"[[pin]] {n}: ", names) for n, table in enumerate(top.pop("pin", ()), 1)]
    groups = [_rule(table, f"[[together]] {n}: ") for n, table in enumerate(top.pop("together", ()), 1)]
    idle = [device.name for device in devices if device.options and device.backend is None]
    notes = (f"the options of {some(idle)} are for a backend, and it has none",) if idle else ()
    cluster = Cluster(devices, pins=pins, together=groups, notes=notes, **top)
    if link_table is not None:
        cluster = _with_link(cluster, _figures(_read(link_table, _LINK, "[link]: ")), typed)
    return _with_pairs(cluster, pair_tables, typed)


def _device(table: Mapping[str, Any], where: str, shared: Mapping[str, Any], typed: bool) -> Device:
    values = _read(table, _DEVICE, where, "name")
    if type(count := table.get("cores")) is int and count:
        wanted = f"[{', '.join(map(str, range(count)))}]" if 0 < count <= 8 else "[0, 1, ...]"
        raise InputError(
            f"{where}cores lists core numbers; write {wanted} for {count} cores, or [{count}] for that one"
        )
    if typed and "unsupported" in values:
        values["unsupported"] = _split(values["unsupported"])
    if not typed and "memory" in values:  # a saved reserve of 0 is left out
        shared = {"reserve": 0.0, **shared}
    return Device(**{**shared, **values})


def _split(texts: Sequence[str], whole: Collection[str] = ()) -> tuple[str, ...]:
    """Parts a list that was typed as one string. Names in `whole` stay as they are."""
    parts = (part.strip() for text in texts for part in ([text] if text in whole else re.split("[,;]", text)))
    return tuple(filter(None, parts))


def _figures(values: dict[str, Any]) -> dict[str, float]:
    """A link's own figures, over those of its `model`."""
    return (asdict(named_link(values.pop("model"))) if "model" in values else {}) | values


def _with_link(cluster: Cluster, figures: Mapping[str, float], typed: bool) -> Cluster:
    if "bandwidth" in figures or not typed:
        return replace(cluster, link=Link(**figures))
    slots = filter(None, (cluster.known_link(position, -1) for position in range(len(cluster))))
    link = replace(min(slots, key=lambda slot: slot.bandwidth, default=ASSUMED_LINK), **figures)
    note = f"the [link] has no bandwidth; {link.bandwidth / 1e9:.3g} GB/s is assumed"
    return replace(cluster, link=link, notes=(*cluster.notes, note))


def _with_pairs(cluster: Cluster, tables: Sequence[Mapping[str, Any]], typed: bool) -> Cluster:
    written: dict[tuple[str, str], Link] = {}
    mirrored: dict[tuple[str, str], Link] = {}
    notes = list(cluster.notes)
    for number, table in enumerate(tables, 1):
        where = f"[[pair]] {number}: "
        values = _read(table, _PAIR, where, "from", "to")
        names, both_ways = (values.pop("from"), values.pop("to")), values.pop("both_ways", True)
        ends = [cluster.index(name) for name in names]
        link = replace(cluster.link_between(*ends), **(figures := _figures(values)))
        if typed:
            names = (cluster.names[ends[0]], cluster.names[ends[1]])
            if ends[0] == ends[1]:
                raise InputError(f"{where}it joins {names[0]!r} to itself")
            if written.get(names, link) != link:
                raise InputError(f"{where}the link from {names[0]!r} to {names[1]!r} is given twice")
            if "bandwidth" not in figures and cluster.known_link(*ends) is None:
                notes.append(f"{where}it has no bandwidth; {link.bandwidth / 1e9:.3g} GB/s is assumed")
        written[names] = link
        mirrored.setdefault(names, link)  # keeps the file's order, which saved digests depend on
        if both_ways:
            mirrored.setdefault(names[::-1], link)
    return replace(cluster, pairs=mirrored | written, notes=tuple(notes))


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
        figures = {key: min(value, 1e300) for key, value in asdict(link).items()}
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
        return cluster_from_tables(read_toml(path), typed=True)
