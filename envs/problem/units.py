"""Quantities as people write them, such as "16 GiB", "10 Gbps" and "25 µs"."""

import math
import re
import unicodedata

from placement.graphs.support.errors import InputError

_DECIMAL = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_BYTES = {f"{prefix}b": size for prefix, size in _DECIMAL.items()} | {"byte": 1.0, "bytes": 1.0}
_BYTES |= {f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgtp", 1)}
_SHORT_BYTES = {unit[:-1]: size for unit, size in _BYTES.items() if unit.endswith("b") and unit != "b"}
_SECONDS = {"": 1.0, "m": 1e-3, "u": 1e-6, "μ": 1e-6, "n": 1e-9, "milli": 1e-3, "micro": 1e-6, "nano": 1e-9}
NETWORK_SPEEDS = (1, 2.5, 5, 10, 20, 25, 40, 50, 56, 100, 200, 400, 800)  # in Gbit/s

# kind -> (the base unit, an example, the units by their lower-case spelling)
_KINDS = {
    "bytes": ("B", "16 GB", _BYTES | _SHORT_BYTES),
    "seconds": (
        "s",
        "25 us",
        {
            prefix + unit: size
            for prefix, size in _SECONDS.items()
            for unit in ("s", "sec", "secs", "second", "seconds")
        },
    ),
    "bandwidth": (
        "B/s",
        "7.6 GB/s",
        {f"{unit}/s": size for unit, size in _BYTES.items()}
        | {f"{prefix}{unit}/s": size / 8 for prefix, size in _DECIMAL.items() for unit in ("bit", "bits")},
    ),
    "flop_rate": (
        "FLOP/s",
        "10 TFLOP/s",
        {
            prefix + unit: size
            for prefix, size in _DECIMAL.items()
            for unit in ("flop/s", "flops", "op/s", "ops")
        },
    ),
    "power": ("W", "250 W", {"w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3}),
}
# The kind of quantity that each key of a cluster file holds.
QUANTITIES = {
    **dict.fromkeys(("memory", "reserve"), "bytes"),
    **dict.fromkeys(("launch", "latency"), "seconds"),
    **dict.fromkeys(("bandwidth", "memory_bandwidth"), "bandwidth"),
    **dict.fromkeys(("flop_rate", "flop_rate_f16", "flop_rate_bf16", "flop_rate_int8"), "flop_rate"),
    "power": "power",
}
# A host's memory as channels and a speed grade, such as "2 x DDR5-5600". A channel is 64 bits wide.
_CHANNELS = re.compile(r"(?:([1-9]\d?) ?[x\u00d7*] ?)?ddr[3-6][- ]?(\d{3,5})", re.IGNORECASE | re.ASCII)
_QUANTITY = re.compile(r"(\+?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)(\D*)", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([, _'])\d{3})(?:\1\d{3})*(?![\d,])", re.ASCII)


def parse_quantity(value: object, kind: str, key: str) -> float:
    """The value in its base unit. `key` names the setting in errors."""
    _, example, units = _KINDS[kind]
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if kind == "bandwidth" and (memory := _CHANNELS.fullmatch(" ".join(text.split()))):
        if memory[1] is None:
            raise InputError(f'{key} is {value!r}; add the number of channels, as in "2 x {text}"')
        return int(memory[1]) * int(memory[2]) * 8e6
    text = _without_separators(text, f"{key} is {value!r}")
    match = _QUANTITY.fullmatch(text) if len(text) < 100 else None
    if match is None:
        raise InputError(f'{key} is {value!r}; write a number of 0 or more and a unit, such as "{example}"')
    number, unit = float(match[1]), "".join(match[2].split())
    if number == 0 and not unit:
        return 0.0
    unit = re.sub(r"(/|per)s(ec(ond)?)?$", "/s", unit, flags=re.IGNORECASE)
    if _is_bits_or_bytes(number, unit, key):
        size, per = unit[0].upper(), "/s" * (kind == "bandwidth")
        choices = f'"{match[1]} {size}B{per}"' + f' or "{match[1]} {size}bit/s"' * (kind == "bandwidth")
        raise InputError(f"{key} is {value!r}, which could mean bits or bytes; write {choices}")
    unit = re.sub("Bps$", "B/s", re.sub("b(it)?ps$", "bit/s", unit))
    if unit.lower() not in units:
        cause = f"has the unknown unit {unit!r}" if unit else "has no unit"
        raise InputError(f'{key} is {value!r}, which {cause}; write it like "{example}"')
    amount = number * units[unit.lower()]
    if not math.isfinite(amount):
        raise InputError(f"{key} is {value!r}, which is too large")
    # 4.1 * 1e6 falls just short of 4,100,000, which would reject a model that fits exactly.
    return float(round(amount)) if kind == "bytes" else amount


def _without_separators(text: str, setting: str) -> str:
    """A lone comma may be a decimal one, unless it parts thousands of a small unit, as in "24,576 MiB"."""
    if grouped := _GROUPED.match(text):
        rest = text[grouped.end() :]
        if grouped[0].count(",") != 1 or re.match(r"\.|\s*([km]i?b?|b|bytes)\b", rest, re.IGNORECASE):
            return grouped[0].replace(grouped[1], "") + rest
    if re.match(r"\d+,\d+[^,]*$", text):
        choices = f'"{text.replace(",", ".")}"' + f' or "{text.replace(",", "")}"' * bool(grouped)
        raise InputError(f"{setting}, whose comma could be misread; write {choices}")
    return text


def _is_bits_or_bytes(number: float, unit: str, key: str) -> bool:
    if re.fullmatch(r"[KMGTP]i?b(/s)?|[KMGTP]BPS", unit):
        return True
    # All in lower case it is taken for bytes, unless it is a link with the speed of a network.
    is_network = (unit == "gb/s" and number in NETWORK_SPEEDS) or (unit == "mb/s" and number in (100, 1000))
    return is_network and not key.endswith("memory_bandwidth")


def write_quantity(amount: float, kind: str) -> str:
    return f"{float(amount)!r} {_KINDS[kind][0]}"
