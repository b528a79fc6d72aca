"""The rules of docs/architecture.md."""

import ast
import configparser
import subprocess
import sys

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


def test_every_package_is_listed_for_the_wheel():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {
        ".".join(("placement",) * (top != "placement") + path.parent.relative_to(ROOT).parts)
        for top in ("placement", "graphs", "envs")
        for path in (ROOT / top).rglob("*.py")
    }
    assert set(setup["options"]["packages"].split()) == found


@pytest.mark.parametrize("code", ["import placement", "import placement.cli; placement.cli.build_parser()"])
def test_import_and_help_load_nothing_heavy(code):
    listing = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", listing], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "placement" in loaded.stdout.split()
    assert HEAVY & set(loaded.stdout.split()) == set()
