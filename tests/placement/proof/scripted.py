"""Stand-ins for what would make a test of the proof slow, or depend on the machine's speed."""

from dataclasses import dataclass
from typing import Any

from placement.api import search_and_measure
from placement.proof import final, race


def shorten(monkeypatch):
    monkeypatch.setattr(race, "SECONDS_A_PLAN", 0.0)
    for name in ("WITH_A_SPLIT", "UNSPLIT_ONLY", "ALONE", "BUSY"):
        monkeypatch.setattr(final, name, (0.0, getattr(final, name)[1]))


@dataclass
class Searches:
    """A method whose first search gives `plans`, and whose later ones give `later(problem)`."""

    plans: list
    later: Any = None
    mixes = interrupted = False

    @property
    def repeats(self):
        return self.later is not None

    def run(self, problem):
        return self.plans

    def again(self, problem, start=None):
        return self.later(problem)


def prove(problem, plans, later=None, **options):
    return search_and_measure(problem, Searches(plans, later), **options)
