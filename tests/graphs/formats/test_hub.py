"""Models named hf:ORG/NAME."""

import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest

import placement as pl
from tests.gguf_files import Sizes, write_gguf
from tests.language_configs import write_config


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """The files that were asked of a hub whose every model is `tmp_path`."""
    names = []

    def download(repository, file, local_dir):
        names.append(file)
        target = Path(local_dir or tmp_path / "cache") / file
        target.parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(tmp_path / file, target))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return names


def test_a_config_is_all_that_is_fetched_and_the_export_names_the_repository(fetched, tmp_path, cli):
    write_config(tmp_path, "llama")
    plan = pl.place(
        pl.Problem(graph := pl.load_graph("hf:org/name"), pl.Cluster([pl.Device("g", model="L4")]))
    )
    plan.save(tmp_path / "plan.json")
    outcome = cli(
        "export", "hf:org/name", tmp_path / "plan.json", "--to", "device-map", "-o", tmp_path / "out"
    )
    assert "from_pretrained('org/name'" in outcome.out
    assert (graph.name, set(fetched)) == ("name", {"config.json"})


def test_shards_and_external_data_come_along(fetched, tmp_path):
    write_gguf(tmp_path / "m.gguf", Sizes(), split_max_tensors=30)
    assert len(pl.load_graph("hf:org/name/m-00002-of-00002.gguf")) == 14
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Add(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, "float32"), "w"))
    (tmp_path / "onnx").mkdir()
    onnx.save(
        model, tmp_path / "onnx/m.onnx", save_as_external_data=True, location="w.data", size_threshold=0
    )
    assert pl.load_graph("hf:org/name/onnx/m.onnx").weight_bytes == 8
    assert fetched == ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "onnx/m.onnx", "onnx/w.data"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Qwen/Qwen2.5-7B", "write hf:Qwen/Qwen2.5-7B"),
        ("https://huggingface.co/org/name/blob/main/m.gguf?download=true", "write hf:org/name/m.gguf$"),
        ("models/absent.onnx", "No such file"),
        ("hf:gpt2", "hf:ORG/NAME"),
        ("hf:org/name/../../x.onnx", "hf:ORG/NAME"),
        ("hf:org/name/model.safetensors", "holds only weights"),
    ],
)
def test_another_name_gets_a_hint_and_no_network_call(name, message, fetched):
    with pytest.raises(pl.InputError, match=message):
        pl.load_graph(name)
    assert not fetched


def test_real_models():
    try:
        config = pl.load_graph("hf:distilbert/distilgpt2")
    except pl.InputError as error:
        pytest.skip(f"cannot reach the hub: {error}")
    assert config.weight_bytes == 81_912_576 * 4
    graph = pl.load_graph(
        "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx", dims={"batch_size": 1, "sequence_length": 8}
    )
    assert graph.source.format == "onnx" and graph.weight_bytes > 80e6
    with pytest.raises(pl.InputError, match=r"absent\.gguf"):
        pl.load_graph("hf:distilbert/distilgpt2/absent.gguf")
