import io
import re
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from placement import InputError, load_configs
from placement.rank import archive
from placement.rank.dataset import find_files, kaggle_id, save_configs
from tests.conftest import SAMPLES
from tests.placement.rank.toys import arrays_of, layout_graph, tile_graph, write


def test_a_layout_file_keeps_small_integers_and_every_nanosecond(tmp_path):
    graph = layout_graph()
    read = load_configs(write(tmp_path / "g.npz", graph))
    assert read.configs.dtype == np.int8
    assert np.array_equal(read.configs, graph.configs)
    assert np.array_equal(read.runtimes, graph.runtimes)
    assert read.fingerprint == graph.fingerprint


def test_a_tile_runtime_is_over_its_normaliser(tmp_path):
    times = {"config_runtime": np.array([30, 40]), "config_runtime_normalizers": np.array([10, 80])}
    assert load_configs(write(tmp_path / "g.npz", tile_graph(count=2), **times)).runtimes.tolist() == [3, 0.5]


@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        lambda array: array.astype(array.dtype.newbyteorder(">")),
        lambda array: array.astype(np.float64),
        lambda array: array.astype(np.uint64 if array.min() >= 0 else np.int16),
    ],
)
def test_any_storage_of_the_same_numbers_reads_the_same(tmp_path, change):
    graph = layout_graph()
    read = load_configs(
        write(tmp_path / "g.npz", graph, **{k: change(v) for k, v in arrays_of(graph).items()})
    )
    assert read.fingerprint == graph.fingerprint
    assert np.array_equal(read.configs, graph.configs)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"node_opcode": None}, "the key 'node_opcode' is missing"),
        ({"node_config_feat": None}, "the key 'node_config_feat' is missing"),
        ({"node_opcode": np.zeros(5, int)}, "'node_opcode' has the shape (5,), and needs (12)"),
        ({"config_runtime": np.ones(59)}, "'config_runtime' has the shape (59,), and needs (60)"),
        ({"node_config_ids": np.arange(3)}, "'node_config_ids' has the shape (3,), and needs (4)"),
        ({"node_config_feat": np.zeros((0, 4, 3))}, "'node_config_feat' has the shape (0, 4, 3)"),
        ({"edge_index": np.zeros((2, 11), int)}, "'edge_index' has the shape (2, 11)"),
        ({"edge_index": np.array([[1, 12]])}, "'edge_index' has the value 12, out of the range 0 to 11"),
        ({"edge_index": np.array([[1, -1]])}, "'edge_index' has the value -1"),
        ({"edge_index": np.array([[1, 0.5]])}, "'edge_index' must hold whole numbers"),
        ({"node_config_ids": np.array([1, 1, 2, 3])}, "'node_config_ids' names a node twice"),
        ({"node_feat": np.full((12, 2), None)}, "'node_feat' is a pickled array"),
        ({"extra": np.array([{}])}, "'extra' is a pickled array"),
        ({"node_feat": np.full((12, 2), "x")}, "'node_feat' must hold numbers"),
        ({"node_feat": np.full((12, 2), np.nan)}, "'node_feat' has values that are not finite"),
        (
            {"node_config_feat": np.full((60, 4, 3), 200)},
            "'node_config_feat' must hold whole numbers from -128",
        ),
        ({"config_runtime": np.arange(60)}, "'config_runtime' is 0 in row 0"),
        ({"version": np.array(2)}, "ranking data file version 2 is newer"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_cause(tmp_path, changes, cause):
    with pytest.raises(InputError, match=re.escape(f"bad.npz: {cause}")):
        load_configs(write(tmp_path / "bad.npz", layout_graph(), **changes))


def test_an_archive_may_not_inflate_past_the_limit(tmp_path):
    path = write(tmp_path / "big.npz", layout_graph(), node_feat=np.zeros((12, 2**16), np.float32))
    assert path.stat().st_size < 2**20
    with pytest.raises(InputError, match=r"inflates to 3\.0 MiB, over the limit of 1\.0 MiB"):
        load_configs(path, max_bytes=2**20)


def test_a_header_that_claims_a_huge_array_allocates_nothing(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 9)}
    )
    path = write(tmp_path / "g.npz", layout_graph(), node_feat=None)
    with zipfile.ZipFile(path, "a") as file:
        file.writestr("node_feat.npy", header.getvalue())
    with pytest.raises(InputError, match="holds less data"):
        load_configs(path)


def test_damage_anywhere_is_an_input_error_or_harmless(tmp_path):
    graph = layout_graph()
    path = write(tmp_path / "g.npz", graph)
    whole = path.read_bytes()
    for place in range(0, len(whole), 7):
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :]):
            path.write_bytes(damaged)
            try:
                assert np.array_equal(load_configs(path).configs, graph.configs)
            except InputError as error:
                assert str(error).startswith(str(path))


def test_a_sample_streams_by_in_little_memory_and_keeps_its_own_runtimes(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "BLOCK_BYTES", 2**16)
    graph = layout_graph(nodes=300, count=5000)
    path = write(tmp_path / "g.npz", graph, config_runtime=np.arange(1, 5001))
    tracemalloc.start()
    sample = load_configs(path, sample_bytes=300 * 50)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < graph.configs.nbytes / 2
    assert len(sample) == 50
    assert sample.runtimes[0] == 1
    assert np.array_equal(sample.configs, graph.configs[sample.runtimes.astype(int) - 1])


def test_duplicates_merge_by_their_least_time():
    graph = replace(layout_graph().take(np.array([0, 1, 0, 2, 1])), runtimes=np.array([5.0, 3, 4, 9, 8]))
    assert graph.distinct().runtimes.tolist() == [4, 3, 9]


def test_no_configuration_is_on_both_sides_of_a_split():
    graph = layout_graph(count=600)
    train, test = ([config.tobytes() for config in part.configs] for part in graph.split(0.3, seed=1))
    assert sorted(train + test) == sorted({config.tobytes() for config in graph.configs})
    assert len(test) == round(0.3 * len(train + test))


def test_a_folder_gives_the_split_asked_for(tmp_path):
    paths = {
        split: write(tmp_path / "xla" / split / "g.npz", tile_graph()) for split in ("test", "train", "valid")
    }
    (tmp_path / "xla" / "train" / "._g.npz").write_bytes(b"macOS leaves these")
    assert find_files([tmp_path], "train") == [paths["train"]]
    assert find_files([tmp_path / "xla" / "test"], "valid") == [paths["test"]]
    assert find_files([tmp_path, paths["test"]]) == list(paths.values())


@pytest.mark.parametrize(
    ("graph", "path", "wanted"),
    [
        (layout_graph, "npz/layout/nlp/random/test/a.b.npz", "layout:nlp:random:a.b"),
        (tile_graph, "npz/tile/xla/test/c.npz", "tile:xla:c"),
        (layout_graph, "elsewhere/d.npz", "layout:xla:default:d"),
    ],
)
def test_kaggle_ids(graph, path, wanted):
    assert kaggle_id(replace(graph(), name=path)) == wanted


def test_what_we_write_reads_back_and_the_first_version_still_opens(tmp_path):
    graph = replace(layout_graph(), columns="toy")
    save_configs(graph, tmp_path / "g.npz")
    for path in (tmp_path / "g.npz", SAMPLES / "ranking-data-v1.npz"):
        read = load_configs(path)
        assert (read.schema, read.fingerprint) == (graph.schema, graph.fingerprint)
        assert np.array_equal(read.runtimes, graph.runtimes)


def test_the_real_files(data):
    graphs = {path.stem: load_configs(path) for path in find_files([data / "tpugraphs" / "npz"])}
    assert (len(graphs["unet3d"].opcodes), len(graphs["unet3d"].distinct())) == (2774, 681)
    assert len(graphs["unet_3d.4x4.bf16"].distinct()) == 1469
    assert len(graphs["inception_v3_batch_128_train_426e203f19335d17"].distinct()) == 8
    assert all(
        (graph.runtimes is None) == (Path(graph.name).parent.name == "test") for graph in graphs.values()
    )
