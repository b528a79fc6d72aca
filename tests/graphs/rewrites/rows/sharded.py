"""Small models, and their shards held against the whole on ONNX Runtime."""

import re

import numpy as np
from onnx import numpy_helper

import placement as pl
from placement.graphs.formats.onnx.data import loadable
from placement.graphs.rewrites.shards import shard
from tests.graphs.formats.samples import noise, parse, save, session


def model_of(body, inputs="float[batch, seq, 4] x", opset=18):
    """In `body`, `{0, -1}` is a list of integers, `{2;}` one integer, `{1.0}` floats and `w4x2` a weight."""
    stored = {name: noise(*map(int, name[1:].split("x"))) for name in re.findall(r"\bw\d[\dx]*", body)}

    def store(match):
        numbers = np.array(match[1].split(","), np.float32 if "." in match[1] else np.int64)
        stored[name := f"c{len(stored)}"] = numbers.reshape(()) if match[2] else numbers
        return name

    body = re.sub(r"(?<=[(, ])\{([-\d., ]+)(;?)\}", store, body)
    model = parse(f"g ({inputs}) => (y) {{ {body} }}", opset, ', "com.microsoft": 1')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in stored.items())
    return model


def graph_of(model, folder, **dims):
    return pl.load_graph(save(model, folder), default_dims=dims)


def sharded_session(graph, dim="batch", shares=(1, 2)):
    model = shard(graph, dim, shares).source.model
    with loadable(model.editable(), model.folder) as source:
        return session(source)


def assert_same(found, expected, note=""):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, err_msg=note, strict=True)
