"""The placement methods by name. Each loads on first use."""

import pkgutil
from typing import TYPE_CHECKING

from placement.graphs.support.errors import InputError, unknown

if TYPE_CHECKING:
    from placement.placers.budget import Placer

METHODS = {
    "auto": "placement.placers.auto:auto",
    "single": "placement.placers.baselines:single",
    "random": "placement.placers.baselines:random",
    "heft": "placement.placers.list_scheduling:heft",
    "heft-links": "placement.placers.list_scheduling:heft_links",
    "cpop": "placement.placers.list_scheduling:cpop",
    "etf": "placement.placers.list_scheduling:etf",
    "sweep": "placement.placers.sweep:sweep",
    "metis": "placement.placers.metis:metis",
    "contiguous": "placement.placers.contiguous:contiguous",
    "anneal": "placement.placers.annealing:anneal",
    "exact": "placement.placers.exact:exact",
    "pretrained": "placement.learn.placers:pretrained",
    "structure-aware": "placement.learn.placers:structure_aware",
    "hsdag": "placement.learn.placers:hsdag",
    "hsdag-paper": "placement.learn.placers:hsdag_paper",
    "placeto": "placement.learn.placers:placeto",
    "placeto-paper": "placement.learn.placers:placeto_paper",
    "rnn": "placement.learn.placers:rnn",
}


def check_method(method: str) -> None:
    if method not in METHODS:
        raise InputError(unknown("method", method, METHODS))


def find_placer(method: str) -> "Placer":
    check_method(method)
    return pkgutil.resolve_name(METHODS[method])
