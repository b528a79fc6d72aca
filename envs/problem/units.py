"""Quantities as people write them, such as "16 GiB", "7.6gb/s" and "25 µs"."""

import math
import re
import unicodedata

from placement.graphs.support.errors import InputError

_DECIMAL = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_BYTES = {f"{prefix}b": size for prefix, size in _DECIMAL.items()} | {"byte": 1.0, "bytes": 1.0}
_BYTES |= {f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgtp", 1)}

# kind -> (the base unit, an example, the units by their lower-case spelling)
_KINDS = {
    "bytes": ("B", "16 GB", _BYTES),
    "seconds": ("s", "25 us", {"s": 1.0, "ms": 1e-3, "us": 1e-6, "μs": 1e-6, "ns": 1e-9}),
    "bandwidth": (
        "B/s",
        "7.6 GB/s",
        {f"{unit}/s": size for unit, size in _BYTES.items()}
        | {f"{prefix}bit/s": size / 8 for prefix, size in _DECIMAL.items()},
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
    "power": ("W", "250 W", {"w": 1.0, "kw": 1e3}),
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


def parse_quantity(value: object, kind: str, key: str) -> float:
    """The value in its base unit. `key` names the setting in errors."""
    _, example, units = _KINDS[kind]
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if kind == "bandwidth" and (memory := _CHANNELS.fullmatch(" ".join(text.split()))):
        if memory[1] is None:
            raise InputError(f'{key} is {value!r}; add the number of channels, as in "2 x {text}"')
        return int(memory[1]) * int(memory[2]) * 8e6
    match = _QUANTITY.fullmatch(text) if len(text) < 100 else None
    if match is None:
        raise InputError(f'{key} is {value!r}; write a number of 0 or more and a unit, such as "{example}"')
    number, unit = float(match[1]), "".join(match[2].split())
    if number == 0 and not unit:
        return 0.0
    if re.fullmatch(r"[kKMGTP]i?b(/s|ps)?", unit) and unit[0].isupper():
        raise InputError(f"{key} is {value!r}, which could mean bits or bytes; write 'GB' or 'Gbit/s' style")
    if unit.lower() not in units:
        cause = f"has the unknown unit {unit!r}" if unit else "has no unit"
        raise InputError(f'{key} is {value!r}, which {cause}; write it like "{example}"')
    amount = number * units[unit.lower()]
    if not math.isfinite(amount):
        raise InputError(f"{key} is {value!r}, which is too large")
    # 4.1 * 1e6 falls just short of 4,100,000, which would reject a model that fits exactly.
    return float(round(amount)) if kind == "bytes" else amount


def write_quantity(amount: float, kind: str) -> str:
    return f"{float(amount)!r} {_KINDS[kind][0]}"
