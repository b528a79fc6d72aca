"""Named devices and links, and cluster files whose mistakes would otherwise pass in silence."""

import json
import tomllib

import pytest

import placement as pl
from placement.envs.hardware.catalogue import describe_catalogue, device_models, find_model
from placement.envs.problem.cluster_file import cluster_from_tables, cluster_to_tables

TWO = '[[device]]\nname = "A"\n[[device]]\nname = "B"\n'


def read(text):
    return cluster_from_tables(tomllib.loads(text), typed=True)


def problem_on(cluster):
    kinds = ("MatMul", "Gather", "Relu")
    ops = [pl.Op(kind.lower(), kind, ("x",), (kind,), flops=1.0) for kind in kinds]
    return pl.Problem(pl.Graph(ops, [pl.Tensor(name, 8) for name in ("x", *kinds)]), cluster)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("rtx4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 3060", "RTX 3060"),
        (" a100 40gb", "A100-40GB"),
        ("NVIDIA H100 80GB HBM3", "H100-SXM"),
        ("Tesla T4", "T4"),
        ("tpu-V5E", "TPU v5e"),
        ("RTX 4090 24GB", "RTX 4090"),
        ("4070 ti super (16 GB)", "RTX 4070 Ti Super"),
        ("Tesla T4 16G", "T4"),
        ("Tesla V100-SXM2-32GB", "V100-SXM-32GB"),
        ("AMD Radeon RX 7900 XTX (RADV NAVI31)", "RX 7900 XTX"),
        ("Intel(R) Arc(TM) B580 Graphics", "Arc B580"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("m4 max (32-core)", "Apple M4 Max 32-core"),
    ],
)
def test_names_in_any_spelling(typed, name):
    assert pl.Device("gpu", model=typed) == pl.Device("gpu", model=name)


@pytest.mark.parametrize(
    ("typed", "hint"), [("RTX 4900", "'RTX 4090'"), ("A100", "'A100-40GB', 'A100-80GB'")]
)
def test_an_unknown_or_ambiguous_name_suggests_the_nearest(typed, hint):
    with pytest.raises(pl.InputError, match=f"device 'gpu': unknown model.*did you mean {hint}"):
        pl.Device("gpu", model=typed)


def test_a_size_in_a_name_is_one_that_the_device_is_sold_in():
    sizes = [
        pl.Device("gpu", model=x).memory / 2**30 for x in ("RTX 4060 Ti", "RTX 4060 Ti 16GB", "M2 Max 96 GB")
    ]
    assert sizes == [8, 16, 96]
    with pytest.raises(pl.InputError, match='write model = "RTX 4090" and memory = "48 GiB"'):
        pl.Device("gpu", model="RTX 4090 48GB")


def test_every_entry_is_whole_and_has_names_of_its_own():
    for model in device_models():
        assert all(find_model(name) is model for name in (model.name, *model.aliases))
        device = pl.Device("d", model=model.name)
        assert model.source and device.launch > 0 and device.flop_rate and device.memory_bandwidth
        assert model.kind == "cpu" or pl.Cluster([device]).known_link(0, -1)
    assert json.loads(json.dumps(describe_catalogue()))["links"][2]["bandwidth"] == pytest.approx(
        31.5e9, 1e-3
    )


def test_given_keys_win():
    plain, small, bare = read(
        '[[device]]\nname = "a"\nmodel = "L4"\n'
        '[[device]]\nname = "b"\nmodel = "L4"\nmemory = "1 MB"\nlaunch = 0\n'
        '[[device]]\nname = "c"\nmodel = "L4"\nreserve = 0\n'
    ).devices
    assert (plain.memory, plain.reserve, plain.flop_rate_f16) == (23034 * 2**20, 1600 * 2**20, 121e12)
    assert (small.memory, small.reserve, small.launch) == (1e6, 1e6 // 6, 0)
    assert (bare.memory, bare.reserve) == (plain.memory, 0)
    assert pl.Device("real", backend="torch", model="L4").launch is None  # it is measured


def test_a_gpu_keeps_a_margin_and_a_saved_one_keeps_what_it_had():
    card = pl.Device("gpu", model="RTX 4090")
    assert card.memory - card.reserve <= (23999 - 1024) * 2**20  # what llama.cpp uses of an idle one
    assert pl.Device("gpu", backend="torch", target="cuda:0", memory=24e9).reserve == card.reserve
    assert pl.Device("cpu", backend="torch", target="cpu", memory=24e9).reserve == 0
    bare = pl.Cluster([pl.Device("gpu", model="RTX 4090", memory=2e9, reserve=0)])
    assert cluster_from_tables(cluster_to_tables(bare)) == bare


def test_links_follow_from_the_devices_and_survive_saving():
    cluster = read(
        '[[device]]\nname = "a"\nmodel = "H100-SXM"\n[[device]]\nname = "b"\nmodel = "H100-SXM"\n'
        '[[device]]\nname = "c"\nmodel = "RTX 3060"\nlink = "pcie gen3 x4"\n'
        '[[device]]\nname = "cpu"\nmodel = "cpu"\nmemory_bandwidth = "2x DDR5-5600"\n'
        '[[pair]]\nfrom = "B"\nto = "cpu"\nmodel = "PCIe 4.0"\n'
    )
    problem = problem_on(cluster)
    found = [1e-9 / problem.tables.seconds_per_byte[pair] for pair in ((0, 1), (0, 2), (0, 3), (3, 1))]
    assert found == pytest.approx([450, 3.94, 63, 31.5], 1e-3)
    assert cluster.device("cpu").memory_bandwidth == 89.6e9
    assert not any("[link]" in note for note in problem.notes)
    assert cluster_from_tables(json.loads(json.dumps(cluster_to_tables(cluster)))) == cluster


@pytest.mark.parametrize("table", ["[link]", '[[pair]]\nfrom = "A"\nto = "B"'])
def test_a_link_with_only_a_latency_has_the_default_bandwidth(table):
    problem = problem_on(read(f'{TWO}{table}\nlatency = "1 ms"'))
    assert problem.cluster.link_between(1, 0) == pl.Link(16e9, 1e-3)
    assert any("no bandwidth; 16 GB/s is assumed" in note for note in problem.notes)


@pytest.mark.parametrize(
    "line",
    [
        'unsupported = "MatMul, Gather"',
        'unsupported = "matmul gather"',
        '[[pin]]\ntype = "MatMul; Gather"\ndevice = "A"',
        '[[pin]]\nops = "matmul, gather"\ndevice = "A,"',
        '[[pin]]\npattern = "mat*,gat*"\ndevice = "A"',
    ],
)
def test_a_list_typed_as_one_string(line):
    assert problem_on(read(TWO + line)).allowed[:, 1].tolist() == [False, False, True]


def test_ids_saved_with_a_decimal_point(tmp_path):
    node = {"supportedOnFpga": 1, "cpuLatency": 1, "fpgaLatency": 1, "size": 1}
    limits = {"maxFPGAs": 1, "maxCPUs": 1, "maxSizePerFPGA": 9}
    nodes, edges = [node | {"id": 1.0}, node | {"id": 2}], [{"sourceId": 1, "destId": 2.0, "cost": 1}]
    (tmp_path / "graph.json").write_text(json.dumps(limits | {"nodes": nodes, "edges": edges}))
    assert [(op.name, op.inputs) for op in pl.load_graph(tmp_path / "graph.json").ops] == [
        ("1", ()),
        ("2", ("1",)),
    ]


def test_a_bare_string_in_python_is_one_name():
    cluster = pl.Cluster([pl.Device("A"), pl.Device("B", unsupported="Relu")])
    assert problem_on(cluster).allowed[:, 1].tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("line", "note"),
    [
        (
            'unsupported = "MatMull"',
            "unsupported on 'B', matches no op type of this model; did you mean 'MatMul'",
        ),
        ("options = { threads = 2 }", "options of 'B' are for a backend"),
    ],
)
def test_what_has_no_effect_gets_a_note(line, note):
    assert note in "\n".join(problem_on(read(TWO + line)).notes)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cores = 4", r"write \[0, 1, 2, 3\] for 4 cores, or \[4\]"),
        ('cores = "0-3"', "a list of core numbers"),
        ('memory_bandwidth = "DDR5-5600"', "number of channels"),
        ('link = "NVLink 3"', r"as a \[link\] or \[\[pair\]\]"),
        ('[link]\nmodel = "PCIe 9"', "unknown link 'PCIe 9'"),
        ('[[pair]]\nfrom = "A"\nto = "a"', "joins 'A' to itself"),
        ('[[pair]]\nfrom = "A"\nto = "B"\n[[pair]]\nfrom = "a"\nto = "b"\nlatency = "1 s"', "given twice"),
        ('[[pin]]\ntype = "MatMul, Gahter"\ndevice = "A"', "unknown op type 'Gahter'"),
    ],
)
def test_an_ambiguous_file_is_refused(line, cause):
    with pytest.raises(pl.InputError, match=cause):
        problem_on(read(TWO + line))
