"""From what a user calls a model to its graph. A file's format is found from its content."""

import os
import pkgutil
from collections.abc import Sequence

from placement.graphs import zoo
from placement.graphs.formats import hub
from placement.graphs.formats.dims import Dims, Sizes
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.config import read_config
from placement.graphs.formats.language.model import LanguageModel
from placement.graphs.formats.language.settings import LanguageOptions, language_graph
from placement.graphs.formats.recognition import CONFIG, find_format
from placement.graphs.formats.traced.sources import is_program, load_program
from placement.graphs.graph import Graph
from placement.graphs.rewrites.model_lists import listed_models
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, naming, read_json

ZOO_PREFIX = "zoo:"
FORMATS = (
    "ONNX, OpenVINO IR (the .xml file), a .pt2 file, GGUF, a config.json of transformers, a PipeDream or "
    "dnn-partitioning profile, a task graph (DOT, GraphML, node-link or DAGBench), or a saved problem"
)
RECORDED = {  # the readers of files that hold costs, and no model to run
    "pipedream": "pipedream:read_pipedream",
    "dnn-partitioning": "dnn_partitioning:read_dnn_partitioning",
    "dot": "task_graphs:read_dot",
    "graphml": "task_graphs:read_graphml",
    "node-link": "task_graphs:read_node_link",
    "dagbench": "dagbench:read_dagbench",
    "problem": "saved_problem:read_saved_problem",
}


def load_graph(
    model: PathLike | Sequence[PathLike],
    *,
    dims: Sizes | None = None,
    default_dims: Sizes | None = None,
    weights: str | None = None,
    cache: str | None = None,
    runtime: str | None = None,
    phase: str | None = None,
) -> Graph:
    """Load a model file, `hf:ORG/NAME[/FILE]`, `zoo:NAME`, `file.py:function`, `family:KIND/SPLIT/N`,
    `step:MODEL`, or a list.

    `dims` fixes symbolic dimensions, and the model must have each. `default_dims` fills in any others.
    A language model also takes the precision of its `weights` and `cache`, its `runtime` ("llama.cpp" or
    "transformers") and the `phase` to make fast ("decode" or "prompt").
    """
    options = LanguageOptions(weights, cache, runtime, phase)
    graph = _load(model, dims or {}, default_dims or {}, options)
    if not isinstance(graph, LanguageGraph) and (given := [key for key, x in vars(options).items() if x]):
        raise InputError(f"{given[0]} is an option of a config.json or GGUF file, which {graph.name} is not")
    return graph


def _load(
    model: PathLike | Sequence[PathLike], dims: Sizes, default_dims: Sizes, options: LanguageOptions
) -> Graph:
    models = listed_models(model) if isinstance(model, str) else model
    if isinstance(models, list | tuple):
        if len(models) != 1:
            from placement.graphs.rewrites.side_by_side import load_side_by_side

            return load_side_by_side(models, load_graph, dims, default_dims)
        (model,) = models
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"expected a path, zoo:NAME or file.py:function, not a {type(model).__name__}")
    return _load_one(os.fspath(model), dims, default_dims, options)


def _load_one(name: str, dims: Sizes, default_dims: Sizes, options: LanguageOptions) -> Graph:
    """By the name's prefix, or else by what the file holds."""
    sizes = Dims(dims, default_dims)
    if name.startswith("step:"):
        from placement.graphs.rewrites.training_step import training_step

        return training_step(load_graph(name.removeprefix("step:"), dims=dims, default_dims=default_dims))
    if name.startswith("family:"):
        from placement.graphs.families import load_generated

        sizes.check()
        return load_generated(name)
    if name.startswith(hub.HUB_PREFIX):
        with naming(name):
            if isinstance(read := _read_file(hub.fetch(name), sizes), Graph):
                return read
            return language_graph(hub.named(read, name), dims, default_dims, options)
    if name.startswith(ZOO_PREFIX):
        zoo.check_name(name.removeprefix(ZOO_PREFIX))
    if is_program(name):
        return load_program(name, dims=dims, default_dims=default_dims)
    with naming(name):
        if name.startswith(ZOO_PREFIX):
            from placement.graphs.formats.onnx.graph import from_onnx

            short = name.removeprefix(ZOO_PREFIX)
            return from_onnx(zoo.build(short), sizes, name=short, origin=name)
        hub.refuse_bare_name(name)
        read = _read_folder(name) if os.path.isdir(name) else _read_file(name, sizes)
        return read if isinstance(read, Graph) else language_graph(read, dims, default_dims, options)


def is_gguf(path: str) -> bool:
    if not os.path.isfile(path):
        return path.startswith(hub.HUB_PREFIX) and path.endswith(".gguf")
    with naming(path), open(path, "rb") as file:
        return file.read(4) == b"GGUF"


def _read_folder(path: str) -> LanguageModel:
    if not os.path.isfile(config := os.path.join(path, CONFIG)):
        raise InputError(f"this is a folder with no {CONFIG}; name the model's file")
    return read_config(config, read_json(config))


def _read_file(path: str, dims: Dims) -> Graph | LanguageModel:
    kind, document = find_format(path)
    if kind == "gguf":
        from placement.graphs.formats.language.gguf_file import read_gguf

        return read_gguf(path)
    if kind == "openvino":
        from placement.graphs.formats.openvino.graph import read_ir

        return read_ir(path, dims)
    if kind == "binary":  # ONNX has no magic number, so any other binary file is tried as one
        from placement.graphs.formats.onnx.graph import read_onnx

        return read_onnx(path, dims)
    if kind == "config":
        return read_config(path, document)
    if kind not in RECORDED:
        raise InputError(f"{kind}; expected {FORMATS}")
    read = pkgutil.resolve_name(f"placement.graphs.formats.{RECORDED[kind]}")
    graph: Graph = read(path, document) if document else read(path)
    dims.check()
    return graph
