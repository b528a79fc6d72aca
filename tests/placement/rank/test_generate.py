import numpy as np
import pytest

from placement import load_configs

jax = pytest.importorskip("jax")

from placement.rank.generate import hlo, programs, trials  # noqa: E402


def test_there_are_twenty_programs_and_each_has_a_layout_to_choose():
    assert len(programs.NAMES) >= 20
    for name in programs.NAMES:
        program = programs.build(name)
        graph = hlo.read_hlo(
            jax.jit(program.run, static_argnums=0, keep_unused=True).lower(None, *program.arrays)
        )
        sizes = graph.features[:, 8]
        results = jax.eval_shape(lambda *arrays, run=program.run: run(None, *arrays), *program.arrays)
        assert sizes[graph.parameters].tolist() == [array.size for array in program.arrays], name
        assert sizes[graph.results].tolist() == [result.size for result in results], name
        assert max(array.ndim for array in program.arrays) > 1
        assert (graph.edges[:, 0] > graph.edges[:, 1]).all()


def test_a_convolutions_features_and_edges():
    program = programs.build("conv-strided")
    graph = hlo.read_hlo(jax.jit(program.run, static_argnums=0).lower(None, *program.arrays))
    (node,) = np.flatnonzero(graph.opcodes == hlo._OPCODES.index("convolution"))
    shape, _, layout, window, stride = graph.features[node, 9:39].reshape(5, 6).tolist()
    assert (shape[:4], layout) == ([16, 16, 16, 32], [3, 2, 1, 0, -1, -1])
    assert (window[:3], stride[:3]) == ([3, 3, 0], [2, 2, 0])
    assert [node, graph.parameters[1]] in graph.edges.tolist()


def test_a_layout_really_reaches_the_compiled_program():
    call = trials._compile(
        programs.build("stencil"), trials.CompileConfig(layouts=[(0, 2, 1), (1, 0), (1, 2, 0)])
    )
    assert call.args[0].format.layout.major_to_minor == (1, 2, 0)
    assert call()[0].format.layout.major_to_minor == (0, 2, 1)


def test_generated_collections_are_in_the_datasets_format(cli, tmp_path):
    files = cli("rank", "generate", "-o", tmp_path, "--programs", "mixer", "--configs", 3, "--json").json[
        "files"
    ]
    assert [file["failures"] for file in files] == [[], []]
    layout = load_configs(tmp_path / "layout/cpu/random/train/mixer.npz")
    tile = load_configs(tmp_path / "tile/cpu/train/mixer.npz")
    assert len(layout.distinct()) == len(tile.distinct()) == 3
    assert layout.configs[0, :, :3].tolist() == [[2, 1, 0], [1, 0, -1], [1, 0, -1], [2, 1, 0]]
    assert tile.configs[0].tolist() == [32, 1, 1] + [0] * (tile.configs.shape[1] - 3)
    assert layout.columns == hlo.COLUMNS != tile.columns


def test_an_unknown_program_is_named(cli, tmp_path):
    outcome = cli("rank", "generate", "-o", tmp_path / "out", "--programs", "mixr")
    assert (outcome.status, list(tmp_path.iterdir())) == (2, [])
    assert "did you mean 'mixer'" in outcome.err
