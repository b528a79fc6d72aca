"""Each page's `python` and `sh` blocks run, in order. Its long `console` commands are only parsed."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest

import placement as pl
from placement.cli import build_parser
from placement.envs.problem.cluster_file import cluster_from_tables
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if language in languages]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python", "sh")], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    command = f'placement() {{ {shlex.quote(sys.executable)} -m placement "$@"; }}\n'
    steps = [
        code if language == "python" else f"subprocess.run(['bash', '-ec', {command + code!r}], check=True)"
        for language, code in blocks(page, "python", "sh")
    ]
    (tmp_path / "page.py").write_text("\n".join(["import subprocess", *steps]), encoding="utf-8")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | {
        "PATH": path,
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    }
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def check_command(line):
    words = shlex.split(line, comments=True)
    words = words[: next((i for i, word in enumerate(words) if word in ("&", "&&", "|", ">")), None)]
    if words[0].endswith("placement"):
        build_parser().parse_args(words[1:])
    elif words[:2] == ["python", "-m"]:
        assert importlib.util.find_spec(words[2]), line
    elif words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()


@every_page
def test_commands_clusters_and_links_are_valid(page):
    for _, code in blocks(page, "console"):
        for line in re.findall(r"^\$ (.*)", code.replace("\\\n", " "), re.MULTILINE):
            check_command(line)
    for _, code in blocks(page, "toml"):
        if "device" in (tables := tomllib.loads(code)):
            cluster_from_tables(tables)
    text = page.read_text(encoding="utf-8")
    for module in re.findall(r"\b(benchmarks\.[a-z]\w*)", text):
        assert importlib.util.find_spec(module), module
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not heading or heading in anchors(target), f"{path}#{heading}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_public_name_is_in_the_manual():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in pl.__all__ if f"`{name}`" not in page and f"`{name}(" not in page] == []


def test_each_commands_help_has_examples_that_parse():
    commands = build_parser()._subparsers._group_actions[0].choices
    for name, parser in commands.items():
        examples = re.findall(r"^ +(placement .*)", parser.description.replace("\\\n", " "), re.MULTILINE)
        assert examples, name
        for line in examples:
            check_command(line)
