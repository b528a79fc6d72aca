"""Cluster and plan files as people save them, and as a fuzzer damages them."""

import json
import tomllib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placement as pl
from placement.envs.problem.cluster_file import cluster_from_tables, cluster_to_tables
from placement.envs.problem.units import parse_quantity
from tests.builders import CLUSTER_TEXT, diamond, plan_of, random_problem, two_devices
from tests.conftest import SAMPLES

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)

SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "no last newline": lambda text: text.rstrip().encode(),
}


def cluster_of(tmp_path, content):
    path = tmp_path / "mon équipe.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return pl.load_cluster(path)


@pytest.mark.parametrize("how", SAVED_AS)
def test_other_ways_to_save_a_file(tmp_path, how):
    assert cluster_of(tmp_path, SAVED_AS[how](CLUSTER_TEXT)) == cluster_of(tmp_path, CLUSTER_TEXT)
    path = tmp_path / "mon plan é.json"
    path.write_bytes(SAVED_AS[how]((SAMPLES / "plan-v1.json").read_text()))
    assert pl.load_plan(path) == pl.load_plan(SAMPLES / "plan-v1.json")


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("1 GB", "bytes", 1e9),
        ("1gib", "bytes", 2**30),
        (" 2.5  mb ", "bytes", 2.5e6),
        ("25 µs", "seconds", 25e-6),
        ("25US", "seconds", 25e-6),
        ("7.6 gb / s", "bandwidth", 7.6e9),
        ("24G", "bytes", 24e9),
        ("24Gi", "bytes", 24 * 2**30),
        ("24,576 MiB", "bytes", 24 * 2**30),
        ("24 576 MiB", "bytes", 24 * 2**30),
        ("1,000,000 B", "bytes", 1e6),
        ("1,008.5 GB/s", "bandwidth", 1008.5e9),
        ("10 Gbps", "bandwidth", 1.25e9),
        ("10 GBps", "bandwidth", 10e9),
        ("16GB/sec", "bandwidth", 16e9),
        ("16 GB per second", "bandwidth", 16e9),
        ("25 usec", "seconds", 25e-6),
        ("2 milliseconds", "seconds", 2e-3),
        ("10 tflop/s", "flop_rate", 1e13),
    ],
)
def test_units(text, kind, value):
    assert parse_quantity(text, kind, "key") == pytest.approx(value)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ('[link]\nbandwidth = "10 gb/s"', 'write "10 GB/s" or "10 Gbit/s"'),
        ('[link]\nbandwidth = "16 Gb/sec"', 'write "16 GB/s" or "16 Gbit/s"'),
        ('memory = "1,500 GB"', 'write "1.500 GB" or "1500 GB"'),
        ('memory = "7,5 GB"', 'write "7.5 GB"$'),
        ("memory = 24 GB", 'memory = "24 GB"'),
        ("model = RTX 4090  # mine", 'model = "RTX 4090"'),
    ],
)
def test_what_is_ambiguous_is_shown_how_to_write_it(tmp_path, line, advice):
    with pytest.raises(pl.InputError, match=advice):
        cluster_of(tmp_path, f'[[device]]\nname = "A"\n{line}\n')


def test_device_names_ignore_case_and_spacing():
    problem = pl.Problem(diamond(), pl.Cluster([pl.Device("gpu0")]))
    assert pl.simulate(problem, plan_of(" GPU 0: a b c d")).plan.stages[0].device == "gpu0"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("memory", "memroy", "did you mean 'memory'"),
        ('"100 MB"', "100", "unit"),
        ("100 MB", "100 ms", "100 ms"),
        ("100 MB", "-1 MB", "-1 MB"),
        ("100 MB", "1,5 MB", "1,5 MB"),
        ('"B"', '" a"', "differ in more than case"),
        ('name = "B"', "", "'name' is missing"),
        ("[link]", "x = " + "[" * 5000, "nested too deeply"),
        ("[link]", '[[pin]]\nops = "a"\ndevice = "C"\n[link]', "unknown device 'C'"),
        (CLUSTER_TEXT, "", "empty"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_cluster_names_file_and_cause(tmp_path, old, new, cause):
    with pytest.raises(pl.InputError, match=f"équipe.toml: .*{cause}"):
        cluster_of(tmp_path, CLUSTER_TEXT.replace(old, new))


def test_a_cluster_survives_being_saved_in_a_plan():
    rng = np.random.default_rng(0)
    for _ in range(50):
        cluster = random_problem(rng, 4, 3, limits=True).cluster
        assert cluster_from_tables(json.loads(json.dumps(cluster_to_tables(cluster)))) == cluster


def test_a_plan_of_version_1_opens_whole():
    plan = pl.load_plan(SAMPLES / "plan-v1.json")
    assert (plan.method, plan.seed, plan.objective) == ("heft", 0, "latency")
    assert (plan.cluster, plan.fingerprint) == (two_devices(), diamond().fingerprint)
    latency = pl.simulate(pl.Problem(diamond(), plan.cluster), plan).latency
    assert latency == pytest.approx(plan.results["predicted_seconds"]) == pytest.approx(0.013)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 3, "stages": []}', "plan version 3 is newer"),
        ('{"stages": []}', "not a plan"),
        ('{"version": 1, "stages": [{"device": "A"', "not valid JSON"),
        ('{"version": 1, "stages": [{"device": "A", "ops": "a"}]}', "stage 1 needs a list"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_plan_names_file_and_cause(tmp_path, text, cause):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(pl.InputError, match=f"plan.json: {cause}"):
        pl.load_plan(tmp_path / "plan.json")


WORDS = [
    "A",
    "b",
    "",
    "1 GB",
    "0 B",
    "0 GB/s",
    "1e999 s",
    "nan ms",
    "host",
    "*",
    "name",
    "ops",
    "device",
    "from",
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=4,
)


def with_one_value_replaced(data, document):
    if not (isinstance(document, dict | list) and document) or data.draw(st.integers(0, 5)) == 5:
        return data.draw(VALUES)
    key = data.draw(st.sampled_from(list(document) if isinstance(document, dict) else range(len(document))))
    changed = document.copy()
    changed[key] = with_one_value_replaced(data, document[key])
    return changed


FULL_CLUSTER = tomllib.loads(CLUSTER_TEXT) | {
    "transfers": "links",
    "host": "A",
    "reserve": "1 MB",
    "pair": [{"from": "A", "to": "B", "latency": "1 us", "both_ways": False}],
    "pin": [{"pattern": "a*", "device": ["A"]}],
    "together": [{"ops": ["b", "c"]}],
}
FULL_CLUSTER["device"][0] |= {"speed": 2, "launch": "1 us", "cores": [0], "max_stages": 2, "parallel": False}


@quick
@given(st.data())
def test_any_cluster_gives_a_plan_or_our_error(data):
    try:
        cluster = cluster_from_tables(with_one_value_replaced(data, FULL_CLUSTER))
        plan = pl.place(pl.Problem(diamond(), cluster), "heft")
    except pl.PlacementError as error:
        assert str(error)
    else:
        assert 0 <= plan.results["predicted_seconds"] < np.inf


@quick
@given(st.data())
def test_any_plan_simulates_or_gives_our_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "fuzzed.json"
    path.write_text(
        json.dumps(with_one_value_replaced(data, json.loads((SAMPLES / "plan-v1.json").read_text())))
    )
    try:
        plan = pl.load_plan(path)
        schedule = pl.simulate(pl.Problem(diamond(), plan.cluster or two_devices()), plan)
    except pl.InputError as error:
        assert str(error)
    else:
        assert sorted(schedule.plan.devices) == list("abcd")
