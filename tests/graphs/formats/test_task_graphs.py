"""One diamond in each format, with schedules worked out by hand."""

import json
import re

import networkx as nx
import numpy as np
import pytest

import placement as pl
from tests.builders import HEFT_EDGES, HEFT_TIMES, plan_of
from tests.conftest import ROOT

DOT = (ROOT / "examples" / "task-graphs" / "diamond.dot").read_text()
TIMES, EDGES = {"a": 1, "b": 10, "c": 10, "d": 1}, {"ab": 1, "ac": 2, "bd": 3, "cd": 1}
PAIR = pl.Cluster([pl.Device("A"), pl.Device("B")], pl.Link(bandwidth=100))
SPLIT = plan_of("A: a", "A: b", "B: c", "A: d")  # 1 + 2 + 10 + 1 + 1, by way of c


def diamond(key="seconds", scale=1):
    digraph = nx.DiGraph()
    digraph.add_nodes_from((name, {"seconds": time}) for name, time in TIMES.items())
    digraph.add_edges_from((*ends, {key: scale * cost}) for ends, cost in EDGES.items())
    return digraph


def node_link(digraph, edges="edges", **changes):
    return json.dumps(nx.node_link_data(digraph, edges=edges) | changes)


def graphml(digraph):
    return "\n".join(nx.generate_graphml(digraph))


def dagbench(links=(("A", "B", 0.5), ("A", "A", None)), tasks=None):
    graph = {
        "tasks": [{"name": name, "cost": time} for name, time in tasks or TIMES.items()],
        "dependencies": [{"source": u, "target": v, "size": size / 2} for (u, v), size in EDGES.items()],
    }
    network = {
        "nodes": [{"name": "B", "speed": 2}, {"name": "A", "speed": 1.0}],
        "edges": [dict(zip(("source", "target", "speed"), link, strict=True)) for link in links],
    }
    return json.dumps({"name": "test.diamond", "task_graph": graph, "network": network})


@pytest.fixture
def load(tmp_path):
    def from_text(text, encoding="utf-8"):
        (tmp_path / "model.any").write_text(text, encoding)
        return pl.load_graph(tmp_path / "model.any")

    return from_text


DEFAULTS = """/* digraph old { */ STRICT DiGraph "two words" {
  node [weight=10]; edge [WEIGHT="1e0"]
  subgraph cluster_ends { node [weight=1] d; a }
  a:out -> {b c}; a -> c [WEIGHT=2]; b -> d [seconds=3]; c -> d
}"""
SHARED_DEFAULT = """<?xml version="1.0" encoding="UTF-8"?><!-- by hand --><graphml>
<key id="t" for="all" attr.name="Seconds"><default>1</default></key><graph edgedefault="directed">
<node id="a"/><node id="b"><data key="t">10</data></node><node id="c"><data key="t"> 10 </data></node>
<node id="d"/><edge source="a" target="b"/><edge source="a" target="c"><data key="t">2</data></edge>
<edge source="b" target="d"><data key="t">3</data></edge><edge source="c" target="d"/></graph></graphml>"""
FILES = {
    "dot": DOT,
    "dot with defaults": DEFAULTS,
    "dot after a long licence": "// licence\n" * 1000 + DOT,
    "graphml": graphml(diamond()),
    "graphml with a default": SHARED_DEFAULT,
    "graphml in bytes": graphml(diamond("bytes", 100)),
    "node-link": node_link(diamond()),
    "node-link with links": node_link(diamond("bytes", 100), "links"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_schedule(load, name, encoding):
    graph = load(FILES[name], encoding)
    assert graph.source.format == name.split()[0]
    assert [op.name for op in graph.ops] == list("abcd")
    assert pl.simulate(pl.Problem(graph, PAIR), SPLIT).latency == 15


def test_edge_costs_from_networkx_survive_an_edit():
    graph = pl.Graph.from_networkx(diamond())
    assert pl.Graph.from_networkx(graph.to_networkx()).ops == graph.ops
    edited = graph.to_networkx()
    edited.edges["a", "c"]["seconds"] = 5
    for model, expected in ((graph, 15), (pl.Graph.from_networkx(edited), 18)):
        problem = pl.Problem(model, pl.Cluster(PAIR.devices))
        assert (pl.simulate(problem, SPLIT).latency, problem.notes) == (expected, ())


def test_an_edge_with_no_cost_carries_its_nodes_output():
    digraph = nx.DiGraph([("a", "b"), ("a", "c", {"bytes": 7}), ("a", "d", {"seconds": 1}), ("a->c", "d")])
    digraph.nodes["a"]["output_bytes"] = 100
    graph = pl.Graph.from_networkx(digraph)
    read = {op.name: [graph.tensors[name].nbytes for name in op.inputs] for op in graph.ops}
    assert read == {"a": [], "b": [100], "c": [7], "a->c": [], "d": [100, 0]}


def test_times_by_device(load):
    digraph = diamond()
    digraph.nodes["b"]["seconds"], digraph.nodes["c"]["seconds"] = {"a": 4, "B": 6}, {"B": 3}
    cluster = pl.Cluster([pl.Device("A", speed=2), pl.Device("B")])
    dot = DOT.replace("b [Weight=10", "b [seconds=\"{'a': 4, 'B': 6}\"").replace("=10", "=\"{'B': 3}\"")
    for graph in (pl.Graph.from_networkx(digraph), load(node_link(digraph)), load(dot)):
        assert pl.Problem(graph, cluster).seconds.tolist() == [[0.5, 1], [4, 6], [np.inf, 3], [0.5, 1]]
    with pytest.raises(pl.InputError, match=r"model\.any: op 'b' has times .* none for the cluster's 'gpu'"):
        pl.Problem(graph, pl.Cluster([pl.Device("A"), pl.Device("gpu")]))
    own = pl.Problem(graph).cluster
    assert (own.names, own.transfers) == (("a", "B"), "delays")
    step = pl.Problem(pl.load_graph(f"step:{graph.source.origin}"))
    assert step.seconds[step.graph.position["b/grad"]].tolist() == [4, 6]


def test_dagbench_brings_its_network(tmp_path):
    (tmp_path / "gauss").mkdir()
    (path := tmp_path / "gauss" / "graph.json").write_text(dagbench())
    problem = pl.load_problem(path)
    assert (problem.graph.name, problem.cluster.transfers, problem.notes) == ("gauss", "delays", ())
    assert problem.seconds.tolist() == [[time, time / 2] for time in TIMES.values()]
    assert pl.simulate(problem, plan_of("A: a", "B: b", "B: c", "A: d")).latency == 1 + 1 + 5 + 5 + 1 + 1


def test_other_numbers_are_features_and_unread_ones_are_noted(load):
    graph = load(
        'digraph { a [Weight=1, heat=3, fontsize=9, type=" Conv "]; b [Weight=1]; a -> b [label="12"] }'
    )
    assert (graph.ops[0].attributes, graph.ops[0].type) == ({"heat": 3}, "Conv")
    assert "'label' is not read as a cost" in graph.source.notes[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (DOT.replace("a -> c", "a -> "), "not valid DOT: syntax error in line 8"),
        (DOT.replace("=2", "=2e-3"), "'2e' in line 8.*put that value in quotes"),
        ("digraph { 1a -> b }", "badly delimited"),
        (DOT[:-5], "not valid DOT"),
        (DOT + DOT, "several graphs"),
        ("graph { a -- b }", "must be directed"),
        ("digraph {}", "no ops"),
        (DOT.replace("=2", '="2,5"'), "the edge from 'a' to 'c': seconds is '2,5'"),
        (DOT.replace("=10", "=-10"), "node 'b': seconds is -10"),
        (DOT.replace("c -> d", "c -> D"), "'D' have no time"),
        (DOT.replace("c -> d", "d -> a"), "cycle"),
        ('digraph { 1 [size="80"]; 2 [size="90"]; 1 -> 2 }', "node '1': its size is ambiguous"),
        (graphml(diamond("weight")), "the edge from 'a' to 'b': its weight is ambiguous"),
        (graphml(diamond().to_undirected()), "must be directed"),
        (graphml(diamond()).replace('id="c"', 'id="b"'), "'b' are listed more than once"),
        (graphml(diamond()).replace(">10<", ">ten<"), "not valid GraphML.*ten"),
        (graphml(diamond())[:-30], "not valid GraphML"),
        (node_link(diamond("weight")), "its weight is ambiguous"),
        (node_link(diamond(), directed=False), "must be directed"),
        (node_link(diamond(), edges="arcs"), "'edges' must be a list"),
        (node_link(diamond()).replace('"target": "d"', '"target": "e"'), "edges name 'e'"),
        (node_link(diamond()).replace('"source"', '"from"'), "an edge has no 'source'"),
        (node_link(diamond()).replace("10", "{}"), "node 'b': seconds has a time for no device"),
        ("// by hand\n" + dagbench(), "not valid JSON: remove the comment"),
        (dagbench(links=()), "needs a link with a speed above 0 between 'A' and 'B'"),
        (dagbench(tasks=[("a", 1), ("a", 2)]), "'a' are listed more than once"),
        (dagbench().replace('"cost"', '"time"'), r"missing required field `cost`.*tasks\[0\]"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_named_with_the_cause(load, tmp_path, capfd, text, cause):
    with pytest.raises(pl.InputError, match=f"^{re.escape(str(tmp_path))}.model.any: .*{cause}"):
        load(text)
    assert capfd.readouterr() == ("", "")
    assert len(load(DOT)) == 4  # Graphviz keeps nothing of the failure


def test_a_weight_alone_is_ambiguous_in_networkx_too():
    with pytest.raises(pl.InputError, match="from 'a' to 'b': its weight is ambiguous"):
        pl.Graph.from_networkx(diamond("weight"))


def test_the_heft_papers_example_as_a_file_gives_its_length(load):
    digraph = nx.DiGraph((*ends, {"seconds": seconds}) for ends, seconds in HEFT_EDGES.items())
    for task, times in enumerate(HEFT_TIMES, 1):
        digraph.nodes[task]["seconds"] = dict(zip(("P1", "P2", "P3"), times, strict=True))
    assert pl.place(pl.Problem(load(node_link(digraph))), "heft").results["predicted_seconds"] == 80
