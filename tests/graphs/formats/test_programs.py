import collections
import io
import sys
import zipfile

import cloudpickle
import pytest
import torch
from torch import nn

import placement as pl
from placement.envs.executors import make_executor
from placement.graphs.formats.traced.sources import load_example
from placement.graphs.load import load_graph
from tests import torch_models

SCRIPT = """
import numpy as np
print("noise")

def model(x, y):
    return x * y + 1

x, y = np.ones(2, np.float32), np.ones(2, np.float32)

def as_tuple(): return model, (x, y)
def as_list(): return model, [x, y]
def as_keywords(): return model, {"x": x, "y": y}
def as_both(): return model, (x,), {"y": y}
def as_flat(): return model, x, y
def sized(batch, seq=3): return model, (np.ones((batch, seq), np.float32), 2.0)
def only_model(): return model
def failing(): return 1 / 0
"""


@pytest.fixture
def script(tmp_path):
    pytest.importorskip("jax")
    (path := tmp_path / "my model.py").write_text(SCRIPT)
    return path


def test_each_form_gives_the_same_graph(script, capsys):
    graphs = [load_graph(f"{script}:as_{form}") for form in ("tuple", "list", "keywords", "both", "flat")]
    assert len({graph.fingerprint for graph in graphs}) == 1
    assert [op.type for op in graphs[0].ops] == ["mul", "add"]
    assert capsys.readouterr().out == ""
    model, args, kwargs = load_example(f"{script}:as_both")
    assert model(*args, **kwargs).tolist() == [2, 2]
    assert (
        cloudpickle.loads(cloudpickle.dumps(graphs[0])).source.model.ops.keys() == graphs[0].position.keys()
    )


def test_a_builders_parameters_are_dimensions(script):
    graph = load_graph(f"{script}:sized", dims={"batch": 2}, default_dims={"batch": 9, "other": 1})
    assert graph.tensors["x"].shape == (2, 3) and graph.source.dims == {"batch": 2}
    assert load_graph(graph.source.origin, dims=graph.source.dims).fingerprint == graph.fingerprint


@pytest.mark.parametrize(
    ("suffix", "flags", "reason"),
    [
        ("", (), "name a function"),
        (":as_tupel", (), "did you mean 'as_tuple'"),
        (":sized", (), "needs 'batch'"),
        (":sized", ("--dim", "bach=1"), "did you mean 'batch'"),
        (":model", (), "If it is the model itself"),
        (":only_model", (), "returned function; it must return (model, example_args)"),
        (":failing", (), "line 17: ZeroDivisionError"),
        (".missing.py:f", (), "No such file"),
    ],
)
def test_a_bad_script_is_named_with_its_fault(script, cli, suffix, flags, reason):
    outcome = cli("inspect", f"{script}{suffix}", *flags)
    assert outcome.status == 2 and script.name in outcome.err and reason in outcome.err


def test_a_syntax_error_gives_its_line(tmp_path):
    (tmp_path / "m.py").write_text("\ndef f(:\n")
    with pytest.raises(pl.InputError, match=r"SyntaxError.*line 2"):
        load_graph(f"{tmp_path}/m.py:f")


@pytest.fixture(scope="module")
def archive():
    """A tied model with a symbolic length."""
    model, args, _ = torch_models.tied()
    exported = torch.export.export(model, args, dynamic_shapes=[{1: torch.export.Dim("length", max=64)}])
    torch.export.save(exported, buffer := io.BytesIO())
    return buffer.getvalue()


def test_a_pt2_file_is_found_by_content_and_runs(archive, tmp_path):
    (path := tmp_path / "model.bin").write_bytes(archive)
    graph = load_graph(path, dims={"ids.1": 5})
    assert graph.tensors["ids"].shape == (1, 5) and graph.weight_bytes // 10**6 == 4
    model, ids = torch_models.tied()[0], torch.tensor([[1, 2, 3, 4, 5]])
    cluster = pl.Cluster([pl.Device("A", backend="torch")])
    names = list(graph.position)
    for stages in ([names], [names[:3], names[3:]]):
        runnable = make_executor(graph, cluster)(pl.Plan([pl.Stage("A", x) for x in stages]))
        torch.testing.assert_close(runnable.call_model((ids,), {}), model(ids))
    assert pl.trace(path, ids).digests.keys() == graph.digests.keys()
    assert "ids.1=3" in load_graph(path).source.notes[0]
    with pytest.raises(pl.InputError, match="to 64, not 65"):
        load_graph(path, dims={"ids.1": 65})


def test_a_pt2_file_from_the_meta_device_is_planned(tmp_path):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(50_000, 50_000, bias=False), nn.Linear(50_000, 50_000, bias=False))
        torch.export.save(torch.export.export(model, (torch.ones(1, 50_000),)), tmp_path / "large.pt2")
    assert load_graph(tmp_path / "large.pt2").weight_bytes == 20e9


def pickled_examples(content):
    torch.save(((collections.deque(),), {}), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("entry", "edit", "reason"),
    [
        ("sample_inputs/model.pt", pickled_examples, "not plain tensors"),
        (
            "weights_config.json",
            lambda x: x.replace(b'"use_pickle": false', b'"use_pickle": true'),
            "a pickle",
        ),
        ("model.json", lambda x: x.replace(b"Symbol(", b"print("), "run it as code"),
        ("model.json", lambda x: x.replace(b'"ids"', b'"ids=print()"'), "run it as code"),
        ("model.json", lambda x: x[:99], "not a readable .pt2 file"),
    ],
)
def test_a_pt2_file_that_holds_code_or_damage_is_refused(archive, tmp_path, entry, edit, reason):
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(tmp_path / "m.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(entry) else old.read(name))
    with pytest.raises(pl.InputError, match=f"m.pt2: .*{reason}"):
        load_graph(tmp_path / "m.pt2")


@pytest.mark.parametrize("keep", [0, 1000])
def test_a_pt2_file_that_is_cut_short_is_refused(archive, tmp_path, keep):
    (tmp_path / "m.pt2").write_bytes(archive[:keep])
    with pytest.raises(pl.InputError, match="not a readable"):
        load_graph(tmp_path / "m.pt2")


def test_without_jax_the_install_command_is_given(tmp_path, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    (tmp_path / "m.py").write_text("import jax.numpy as jnp")
    for model in ("zoo:jax-lstm", f"{tmp_path}/m.py:f"):
        outcome = cli("inspect", model)
        assert outcome.status == 2 and "pip install '.[jax]'" in outcome.err
