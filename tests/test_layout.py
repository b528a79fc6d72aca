"""The rules of docs/architecture.md."""

import ast
import subprocess
import sys
from collections import Counter

import networkx as nx
import pytest

from tests.conftest import ROOT

HEAVY = {"torch", "torch_geometric", "openvino", "jax", "numba", "numpy", "onnx", "ray", "gymnasium"}


def imports_of(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)


@pytest.mark.parametrize(("folder", "allowed"), [("graphs", {"graphs"}), ("envs", {"graphs", "envs"})])
def test_imports_go_one_way(folder, allowed):
    ours = [
        (path, [*name.split("."), ""]) for path, name in imports_of(folder) if name.startswith("placement")
    ]
    assert ours
    assert [(path.name, name) for path, name in ours if name[1] not in allowed] == []


def import_graph():
    """Each module points to those that it imports, late or only for types, and to the packages above them."""
    tops = {"placement": (), "graphs": ("placement",), "envs": ("placement",)}
    names = {
        path: ".".join(prefix + path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for top, prefix in tops.items()
        for path in (ROOT / top).rglob("*.py")
    }
    graph = nx.DiGraph()
    graph.add_nodes_from(names.values())
    for path, name in (found for top in tops for found in imports_of(top)):
        module = name if name in graph else name.rpartition(".")[0]
        while module in graph and module != names[path]:
            graph.add_edge(names[path], module)
            module = module.rpartition(".")[0]
            if names[path].startswith(f"{module}."):
                break
    return graph


def test_no_modules_import_each_other_in_a_circle():
    assert [sorted(part) for part in nx.strongly_connected_components(import_graph()) if len(part) > 1] == []


@pytest.mark.parametrize("module", ["cluster", "problem", "plan"])
def test_plain_data_imports_nothing_that_measures_or_discovers(module):
    reached = nx.descendants(import_graph(), f"placement.envs.problem.{module}")
    assert reached
    assert [name for name in reached if {"executors", "measure", "discovery"} & set(name.split("."))] == []


def test_no_class_name_is_used_twice():
    paths = (path for top in ("graphs", "envs", "placement") for path in (ROOT / top).rglob("*.py"))
    modules = (ast.parse(path.read_text(encoding="utf-8")) for path in paths)
    names = Counter(node.name for module in modules for node in module.body if isinstance(node, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []


def test_the_ranker_does_not_import_the_tuners_search():
    graph = import_graph()
    reached = {target for source, target in graph.edges if ".rank." in source and ".tune." in target}
    assert {name for name in reached if not name.startswith("placement.tune.jobs")} == set()


@pytest.mark.parametrize("code", ["import placement", "import placement.cli; placement.cli.build_parser()"])
def test_import_and_help_load_nothing_heavy(code):
    listing = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", listing], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "placement" in loaded.stdout.split()
    assert HEAVY & set(loaded.stdout.split()) == set()
