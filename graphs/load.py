"""From what a user calls a model to its graph. A file's format is found from its content."""

import os
from collections.abc import Sequence

from placement.graphs import zoo
from placement.graphs.formats import dnn_partitioning, pipedream
from placement.graphs.formats.dims import Dims, Sizes
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.config import read_config
from placement.graphs.formats.language.model import LanguageModel
from placement.graphs.formats.language.settings import LanguageOptions, language_graph
from placement.graphs.formats.traced.sources import is_program, load_program
from placement.graphs.graph import Graph
from placement.graphs.rewrites.model_lists import listed_models
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, decode, naming, read_json, read_text

ZOO_PREFIX = "zoo:"
HEAD_BYTES = 4096
CONFIG = "config.json"
FORMATS = (
    "ONNX, OpenVINO IR (the .xml file), a .pt2 file, GGUF, a config.json of transformers, "
    "or a PipeDream or dnn-partitioning profile"
)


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
    """Load a model file, `zoo:NAME`, `file.py:function`, `family:KIND/SPLIT/N`, `step:MODEL`, or a list.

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
    if name.startswith(ZOO_PREFIX):
        zoo.check_name(name.removeprefix(ZOO_PREFIX))
    if is_program(name):
        return load_program(name, dims=dims, default_dims=default_dims)
    with naming(name):
        if name.startswith(ZOO_PREFIX):
            from placement.graphs.formats.onnx.graph import from_onnx

            short = name.removeprefix(ZOO_PREFIX)
            return from_onnx(zoo.build(short), sizes, name=short, origin=name)
        read = _read_folder(name) if os.path.isdir(name) else _read_file(name, sizes)
        return read if isinstance(read, Graph) else language_graph(read, dims, default_dims, options)


def is_gguf(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with naming(path), open(path, "rb") as file:
        return file.read(4) == b"GGUF"


def _read_folder(path: str) -> LanguageModel:
    if not os.path.isfile(config := os.path.join(path, CONFIG)):
        raise InputError(f"this is a folder with no {CONFIG}; name the model's file")
    return read_config(config, read_json(config))


def _read_file(path: str, dims: Dims) -> Graph | LanguageModel:
    if is_gguf(path):
        from placement.graphs.formats.language.gguf_file import read_gguf

        return read_gguf(path)
    with open(path, "rb") as file:
        head = file.read(HEAD_BYTES)
    text = decode(head, "replace").lstrip()
    if not text and len(head) < HEAD_BYTES:
        raise InputError("the file is empty")
    if text.startswith("<") and "<net" in text:
        from placement.graphs.formats.openvino.graph import read_ir

        return read_ir(path, dims)
    if text.startswith("version https://git-lfs"):
        raise InputError("this is a Git LFS pointer and not the model; fetch it with `git lfs pull`")
    if head[8:10] == b'{"' and head[4:8] == bytes(4):  # a length of 8 bytes, then JSON
        raise InputError(f"a safetensors file holds only weights; name its folder, or the {CONFIG} beside it")
    if not all(character.isprintable() or character.isspace() for character in text[:64]):
        # ONNX has no magic number, so any other binary file is tried as one.
        from placement.graphs.formats.onnx.graph import read_onnx

        return read_onnx(path, dims)
    return _read_text_file(path, text, dims)


def _read_text_file(path: str, head: str, dims: Dims) -> Graph | LanguageModel:
    """A config.json, or a profile with recorded times."""
    if head.startswith("{"):
        if dnn_partitioning.MARKER not in read_text(path):
            if "model_type" in (document := read_json(path)):
                return read_config(path, document)
            kind = "a plan" if "stages" in document else "JSON of another kind"
            raise InputError(f"this is {kind}; expected {FORMATS}")
        graph = dnn_partitioning.read_dnn_partitioning(path)
    elif pipedream.MARKER in head or " -- " in head:
        graph = pipedream.read_pipedream(path)
    else:
        raise InputError(f"not a model; expected {FORMATS}")
    dims.check()
    return graph
