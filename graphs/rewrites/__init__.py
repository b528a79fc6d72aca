"""Rewrites that give the placers more to work with, without changing what is computed."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from placement.graphs.support.errors import InputError, unknown

if TYPE_CHECKING:
    from placement.graphs.graph import Graph

KINDS = ("shards",)


class _Cache(dict[str, "Graph"]):
    def __reduce__(self) -> tuple:
        return _Cache, ()  # a worker that is sent the graph makes its own


def apply_rewrites(graph: "Graph", rewrites: Sequence[Mapping[str, Any]]) -> "Graph":
    """The graph after the rewrites that a plan records. Asking again gives the same object."""
    for rewrite in rewrites:
        made = vars(graph).setdefault("_rewritten", _Cache())
        if (key := json.dumps(rewrite, sort_keys=True)) not in made:
            made[key] = _apply(graph, rewrite)
        graph = made[key]
    return graph


def _apply(graph: "Graph", rewrite: Mapping[str, Any]) -> "Graph":
    if rewrite.get("kind") not in KINDS:
        raise InputError(unknown("rewrite", str(rewrite.get("kind")), KINDS))
    dim, shares = rewrite.get("dim"), rewrite.get("shares")
    counts = isinstance(shares, list | tuple) and all(type(share) is int and share > 0 for share in shares)
    if not (isinstance(dim, str) and counts and shares and len(shares) > 1):
        raise InputError("shards need the name of a 'dim', and two or more whole 'shares' above 0")
    from placement.graphs.rewrites.shards import shard

    return shard(graph, dim, list(shares))
