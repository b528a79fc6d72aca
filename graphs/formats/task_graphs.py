"""Task graphs as the scheduling literature keeps them: in Graphviz DOT, GraphML or node-link JSON."""

import math
import os
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

import networkx as nx

from placement.graphs.convert import from_networkx
from placement.graphs.graph import Graph, Op, Source, check_size
from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import naming, read_text
from placement.graphs.task_costs import AMBIGUOUS_KEYS, EDGE_KEYS, as_number, facts_named, plain_key

Facts = Mapping[str, Any]

# These numbers say how a node is drawn, and are no features of it.
DRAWING_KEYS = {
    "label",
    "xlabel",
    "x",
    "y",
    "width",
    "height",
    "fontsize",
    "penwidth",
    "peripheries",
    "margin",
}
DRAWING_KEYS |= {"color", "fillcolor", "sides", "skew", "distortion", "orientation", "r", "g", "b"}
_DOT_ASIDES = re.compile(r'"(?:\\.|[^"\\])*"|/\*.*?(?:\*/|\Z)|(?://|#)[^\n]*', re.DOTALL)
_DOT_GRAPH = re.compile(r"(?:\A|\})\s*(?:strict\s+)?(?:di)?graph\b[\w\s.]*\{", re.IGNORECASE)


def read_dot(path: str) -> Graph:
    import pygraphviz

    text = read_text(path)
    if len(_DOT_GRAPH.findall(_DOT_ASIDES.sub(" ", text))) > 1:
        raise InputError("the file has several graphs; save each as a file of its own")
    with _standard_error() as said:
        try:
            parsed, failure = pygraphviz.AGraph(string=text), ""
        except (pygraphviz.DotError, LookupError, UnicodeError) as error:
            failure = str(error)
        said.seek(0)
        # A warning counts too: after one, Graphviz reads the name 1a as two nodes.
        failure = said.readline().decode(errors="replace").partition(": ")[2].strip() or failure
    if failure:
        advice = "; put that value in quotes" if "badly delimited" in failure else ""
        raise InputError(f"not valid DOT: {failure}{advice}")
    _check_directed(parsed.directed, "start it with digraph, and write edges as a -> b")
    check_size(len(parsed))
    nodes = {str(node): _weight_as_seconds(node.attr.to_dict()) for node in parsed.nodes()}
    edges = [(str(e[0]), str(e[1]), _weight_as_seconds(e.attr.to_dict())) for e in parsed.edges()]
    is_grouped = any(facts_named(facts, ("group",)) for facts in nodes.values())
    notes = ["the nodes of a `group` are kept on one device"] * is_grouped
    return task_graph(path, "dot", nodes, edges, notes=notes)


@contextmanager
def _standard_error() -> Iterator[IO[bytes]]:
    """Graphviz gives the line and the cause of an error only by printing them from C."""
    with tempfile.TemporaryFile() as said:
        usual = os.dup(2)
        os.dup2(said.fileno(), 2)
        try:
            yield said
        finally:
            os.dup2(usual, 2)
            os.close(usual)


def _weight_as_seconds(facts: Facts) -> Facts:
    """Beside `seconds`, a weight is left to the drawing."""
    given = facts_named(facts, ("seconds",)) or facts_named(facts, ("weight",))
    others = {key: value for key, value in facts.items() if plain_key(key) not in ("seconds", "weight")}
    return others | {"seconds": next(iter(given.values()), None)}


def read_graphml(path: str) -> Graph:
    text = read_text(path).strip()
    try:
        root = ElementTree.fromstring(text)
        if len(root.findall(".//{*}graph")) > 1:
            raise InputError("the file has several or nested graphs; save each as a file of its own")
        with warnings.catch_warnings(action="ignore"):  # of keys with no type, whose values are then text
            parsed = nx.parse_graphml(text, force_multigraph=True)
    except InputError:
        raise
    except (ElementTree.ParseError, nx.NetworkXError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"not valid GraphML: {error}") from None
    _check_directed(parsed.is_directed(), 'give it edgedefault="directed"')
    check_listed([str(node.get("id")) for node in root.findall(".//{*}node")], parsed)
    # networkx keeps the defaults apart, and has none for a key that serves nodes and edges alike.
    shared = {
        key.get("attr.name"): key.findtext("{*}default")
        for key in root.findall("{*}key")
        if key.get("for", "all") == "all"
    }
    of_node, of_edge = (shared | parsed.graph.get(f"{kind}_default", {}) for kind in ("node", "edge"))
    nodes = {node: of_node | facts for node, facts in parsed.nodes(data=True)}
    return task_graph(path, "graphml", nodes, [(u, v, of_edge | x) for u, v, x in parsed.edges(data=True)])


def read_node_link(path: str, document: Facts) -> Graph:
    """networkx has called the edges `links` and `edges`."""
    listed, edges = document["nodes"], document.get("edges", document.get("links"))
    for key, records in (("nodes", listed), ("edges", edges)):
        if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
            raise InputError(f"not a node-link graph: {key!r} must be a list of objects")
    if "edges" in document and document.get("links", edges) != edges:
        raise InputError("it has both edges and links, and they differ")
    _check_directed(document.get("directed", True), 'give it "directed": true')
    check_size(len(listed))
    named = [node | {"id": _node_name(node.get("id", number))} for number, node in enumerate(listed)]
    try:
        # With no key, an edge that is listed twice is two edges, and neither's cost is lost.
        links = [x | {end: _node_name(x[end]) for end in ("source", "target")} | {"key": None} for x in edges]
    except KeyError as error:
        raise InputError(f"an edge has no {error}") from None
    parsed = nx.node_link_graph({"nodes": named, "edges": links}, directed=True, edges="edges")
    check_listed([node["id"] for node in named], parsed)
    return task_graph(path, "node-link", dict(parsed.nodes(data=True)), parsed.edges(data=True))


def _node_name(value: Any) -> str:
    """As `from_networkx` names it. JSON has lists for tuples, and pandas saves whole numbers as floats."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(tuple(value) if isinstance(value, list) else value)


def _check_directed(is_directed: Any, advice: str) -> None:
    if is_directed not in (True, "true", "True"):
        raise InputError(f"a task graph must be directed; {advice}")


def check_listed(listed: list[str], used: Iterable[str]) -> None:
    """A library would merge nodes of one name, and make up those that only an edge names."""
    if repeated := [name for name, count in Counter(listed).items() if count > 1]:
        raise InputError(f"the nodes {some(repeated)} are listed more than once")
    if missing := sorted(set(used) - set(listed)):
        raise InputError(f"edges name {some(missing)}, which are not among the nodes")


def task_graph(
    path: str,
    kind: str,
    nodes: Mapping[str, Facts],
    edges: Iterable[tuple[str, str, Facts]],
    cluster: Facts | None = None,
    notes: Iterable[str] = (),
) -> Graph:
    """The order in which the file lists its nodes and edges has no effect."""
    check_size(len(nodes))
    digraph, notes = nx.MultiDiGraph(), list(notes)
    digraph.add_nodes_from((name, _with_features(name, nodes[name])) for name in sorted(nodes))
    digraph.add_edges_from((u, v, None, facts) for u, v, facts in sorted(edges, key=lambda edge: edge[:2]))
    parts = from_networkx(digraph)
    _check_timed(parts.ops)
    bare = (facts for *_, facts in digraph.edges(data=True) if not facts_named(facts, EDGE_KEYS))
    numbers = {key for facts in bare for key, value in facts.items() if math.isfinite(as_number(value))}
    if unread := sorted(numbers - (DRAWING_KEYS - {"label"}) - {"id", "arrowsize", "minlen"}):
        notes.append(f"the edges' {some(unread)} is not read as a cost; a cost is called seconds or bytes")
    source = Source(kind, origin=path, cluster=cluster or _named_devices(parts.ops), notes=tuple(notes))
    # DAGBench calls every file graph.json, in a folder with the workflow's name.
    name = Path(os.path.abspath(path)).parent.name if Path(path).name == "graph.json" else Path(path).stem
    return Graph(
        parts.ops, parts.tensors.values(), weights=parts.weights, name=name, source=source, canonical=True
    )


def _with_features(name: str, facts: Facts) -> dict[str, Any]:
    """A file may hold numbers as text."""
    with naming(f"node {name!r}"):
        if not facts_named(facts, ("seconds", "flops")):
            for key in facts_named(facts, AMBIGUOUS_KEYS):
                raise InputError(f"its {key} is ambiguous; call it seconds if it is a time, or flops if work")
    kept = {key: value for key, value in facts.items() if plain_key(key) not in DRAWING_KEYS}
    texts = {
        key: x for key, x in kept.items() if isinstance(x, str) and plain_key(key) not in ("type", "group")
    }
    return kept | {key: number for key, text in texts.items() if math.isfinite(number := as_number(text))}


def _check_timed(ops: Iterable[Op]) -> None:
    """Among timed nodes, one with no time is most often a name that an edge misspells."""
    is_timed = {op.name: op.seconds is not None or op.flops is not None for op in ops}
    if any(is_timed.values()) and (untimed := [name for name, timed in is_timed.items() if not timed]):
        raise InputError(f"the nodes {some(untimed)} have no time, and the others do; give them one, even 0")


def _named_devices(ops: Iterable[Op]) -> Facts | None:
    names = {"".join(name.split()).casefold(): name for op in ops for name in op.device_seconds or ()}
    return {"transfers": "delays", "device": [{"name": names[x]} for x in sorted(names)]} if names else None
