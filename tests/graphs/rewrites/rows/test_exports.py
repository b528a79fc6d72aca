"""Models as PyTorch and transformers export them can be cut into shards."""

import numpy as np
import pytest
import torch
from torch import nn

import placement as pl
from placement.graphs.rewrites.shards import shard
from tests.graphs.formats.samples import noise, session
from tests.graphs.rewrites.rows.sharded import assert_same, sharded_session

pytestmark = pytest.mark.filterwarnings("ignore")


class Calling(nn.Module):
    def __init__(self, call, *layers):
        super().__init__()
        self.call, self.layers = call, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.call(*self.layers, *inputs)


def cnn():
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.ReflectionPad2d(1)]
    body = nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(1))
    return Calling(lambda body, head, x: head(body(x).view(-1, 4)), body, nn.Linear(4, 2))


def lstm():
    layers = nn.LSTM(4, 4, 2, batch_first=True, bidirectional=True)
    return Calling(lambda layers, x: (layers(x)[0][:, -1], layers(x)[1][0]), layers)


def attention():
    layer = nn.MultiheadAttention(4, 2, batch_first=True)
    return Calling(lambda layer, x: layer(x, x + 1, x + 2), layer)


def transformer(family, attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(family, vocab_size=50, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    return Calling(lambda model, ids, mask: model(input_ids=ids, attention_mask=mask)[0], model)


def tokens(batch, seq):
    mask = np.arange(seq) < np.linspace(seq, 1, batch)[:, None]
    return [np.random.default_rng(0).integers(50, size=(batch, seq)), mask.astype(np.int64)]


@pytest.mark.parametrize("seq", [8, (7, 8)])
@pytest.mark.parametrize(
    ("make", "request_of"),
    [
        (cnn, lambda batch, seq: [noise(batch, 3, seq, 8)]),
        (lstm, lambda batch, seq: [noise(batch, seq, 4)]),
        (attention, lambda batch, seq: [noise(batch, seq, 4)]),
        (lambda: transformer("bert", "eager"), tokens),
        (lambda: transformer("bert", "sdpa"), tokens),
        (lambda: transformer("roberta", "eager"), tokens),
    ],
    ids=["cnn", "lstm", "attention", "bert", "bert-sdpa", "roberta"],
)
def test_exports_match_in_shards(make, request_of, seq, tmp_path):
    torch.manual_seed(0)
    example = tuple(map(torch.from_numpy, request_of(2, 6)))
    axes = {f"in{n}": {0: "batch", x.shape.index(6): "seq"} for n, x in enumerate(example)}
    path = tmp_path / "model.onnx"
    settings = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(make().eval(), example, path, dynamo=False, **settings)
    shards = sharded_session(pl.load_graph(path, dims={"batch": (3, 8), "seq": seq}))
    for sizes in ((8, 8), (3, np.min(seq))):
        given = dict(zip(axes, request_of(*sizes), strict=True))
        assert_same(shards.run(None, given), session(str(path)).run(None, given))


def minilm(file):
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")
    except OSError as error:
        pytest.skip(f"no model hub: {error}")
    return path, pl.load_graph(path, dims={"batch_size": (1, 8), "sequence_length": (1, 256)})


def test_minilm_matches_in_shards():
    path, graph = minilm("model")
    ids, mask = tokens(5, 12)
    given = {"input_ids": ids + 2000, "attention_mask": mask, "token_type_ids": 0 * ids}
    assert_same(sharded_session(graph, "batch_size").run(None, given), session(path).run(None, given))


def test_minilm_in_dynamic_int8_is_refused():
    with pytest.raises(pl.InputError, match="DynamicQuantizeLinear"):
        shard(minilm("model_quantized")[1], "batch_size", [1, 1])
