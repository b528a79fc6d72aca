"""What may be tried: flags from the built-in space and the user's, and the sizes that a program declares."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from placement.graphs.support.errors import InputError, unknown
from placement.graphs.support.files import PathLike, naming, read_toml
from placement.tune.jobs.identity import digest
from placement.tune.jobs.store import CompilerSettings, FlagValue

PLATFORMS = ("cpu", "gpu", "tpu")
BUILT_IN = Path(__file__).with_name("spaces.toml")

Flags = dict[str, list[FlagValue]]


@dataclass(frozen=True)
class FlagFile:
    """A space as written: by platform, the flags that are always tried and those that change numerics."""

    plain: dict[str, Flags] = field(default_factory=dict)
    numerics: dict[str, Flags] = field(default_factory=dict)
    builtin: bool = True  # whether it extends the built-in space or replaces it
    path: str = ""

    def flags(self, platform: str, numerics: bool) -> Flags:
        risky = self.numerics.get(platform, {})
        return {**self.plain.get(platform, {}), **{k: v if numerics else [] for k, v in risky.items()}}


def read_flag_file(path: PathLike) -> FlagFile:
    document = read_toml(path)
    with naming(path):
        builtin = document.pop("builtin", True)
        if not isinstance(builtin, bool):
            raise InputError(f"builtin is true or false, not {builtin!r}")
        plain, numerics = {}, {}
        for platform, table in document.items():
            if platform not in PLATFORMS:
                raise InputError(unknown("table", platform, [*PLATFORMS, "builtin"]))
            risky = table.pop("numerics", {}) if isinstance(table, dict) else {}
            plain[platform] = _flags(table, platform)
            numerics[platform] = _flags(risky, f"{platform}.numerics")
        return FlagFile(plain, numerics, builtin, str(path))


def _flags(table: object, title: str) -> Flags:
    if not isinstance(table, dict):
        raise InputError(f"{title} must be a table, written [{title}]")
    for name, values in table.items():
        if not isinstance(values, list) or not all(map(_is_flag_value, values)):
            raise InputError(f"{name} needs a list of booleans, numbers or strings, not {values!r:.60}")
    return {name: list(dict.fromkeys(values)) for name, values in table.items()}


def _is_flag_value(value: object) -> bool:
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, FlagValue)


def flags_for(platform: str, extension: FlagFile | None = None, numerics: bool = False) -> Flags:
    """The values to try for each flag. An empty list in the extension takes a built-in flag out."""
    extension = extension or FlagFile()
    flags = read_flag_file(BUILT_IN).flags(platform, numerics) if extension.builtin else {}
    return {name: values for name, values in (flags | extension.flags(platform, numerics)).items() if values}


Point = tuple[int, ...]
"""For each knob of a space, 0 for its default or n for its n-th value."""


class Space:
    """Every combination of flag values and sizes.

    `variants` lists the choices of sizes that the program could be built with. Where it is given, a point
    with other sizes is not in the space.
    """

    def __init__(self, flags: Flags, variants: Sequence[Mapping[str, int]] = ()) -> None:
        self.flags = flags
        self._variants = [{}, *(dict(sizes) for sizes in variants if sizes)]
        names = dict.fromkeys(name for sizes in variants for name in sizes)
        self.sizes = {name: sorted({sizes[name] for sizes in variants if name in sizes}) for name in names}
        self.knobs: list[tuple[str, Sequence[Any]]] = [*self.sizes.items(), *flags.items()]
        self.default: Point = (0,) * len(self.knobs)
        self.count = len(self._variants) * math.prod(len(values) + 1 for values in flags.values())
        self.key = digest(flags, self._variants)

    def settings(self, point: Point) -> CompilerSettings:
        knobs = zip(self.knobs, point, strict=True)
        chosen = [(name, values[n - 1]) if n else None for (name, values), n in knobs]
        split = len(self.sizes)
        return CompilerSettings(dict(filter(None, chosen[split:])), dict(filter(None, chosen[:split])))

    def point(self, settings: CompilerSettings) -> Point | None:
        """None for settings that are not in this space."""
        chosen = {**settings.sizes, **settings.flags}
        point = tuple(
            values.index(chosen[name]) + 1 if chosen.get(name) in values else 0 for name, values in self.knobs
        )
        return point if self.settings(point) == settings and point in self else None

    def __contains__(self, point: Point) -> bool:
        return self.settings(point).sizes in self._variants

    def __iter__(self) -> Iterator[Point]:
        """Every point but the default, those with fewer changes first."""
        for changes in range(1, len(self.knobs) + 1):
            for knobs in itertools.combinations(range(len(self.knobs)), changes):
                for values in itertools.product(*(range(1, len(self.knobs[k][1]) + 1) for k in knobs)):
                    chosen = dict(zip(knobs, values, strict=True))
                    point = tuple(chosen.get(knob, 0) for knob in range(len(self.knobs)))
                    if point in self:
                        yield point

    def draw(self, rng: random.Random) -> Point:
        return tuple(rng.randint(0, len(values)) for _, values in self.knobs)

    def neighbour(self, point: Point, rng: random.Random) -> Point:
        """The point with one knob changed."""
        knob = rng.randrange(len(self.knobs))
        choices = len(self.knobs[knob][1]) + 1
        return (*point[:knob], (point[knob] + rng.randrange(1, choices)) % choices, *point[knob + 1 :])
