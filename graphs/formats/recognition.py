"""A file's format, from its content, and the models in a folder."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from placement.graphs.formats import dnn_partitioning, pipedream
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, decode, naming, read_json

HEAD_BYTES = 4096
CONFIG = "config.json"
PROBLEM_FORMAT = "device-placement-problem"
NO_MODEL, PLAN, OTHER_JSON = "not a model", "this is a plan", "this is JSON of another kind"
# In a folder, a file with one of these endings must be a model. One with another may be.
MODEL_ENDINGS = (".onnx", ".pt2", ".gguf", ".dot", ".gv", ".graphml")
_COMMENTS = r"(?:\s|/\*.*?\*/|(?://|#)[^\n]*)*+"
_DOT = re.compile(rf'{_COMMENTS}(?:strict\s+)?(?:di)?graph\b(?:"[^"]*"|[^\s{{]|\s){{0,200}}?\{{', re.I | re.S)
LONGEST_PREFACE = 2**20  # of comments, before a graph begins


def find_format(path: str) -> tuple[str, dict[str, Any]]:
    """The format, or what the file is if it is no model. Also the JSON, if the format's reader takes it."""
    with open(path, "rb") as file:
        head = file.read(HEAD_BYTES)
        if head.startswith(b"GGUF"):
            return "gguf", {}
        text = decode(head, "replace").lstrip()
        if text.startswith(("/*", "//", "#", "<")):
            text = decode(head + file.read(LONGEST_PREFACE), "replace").lstrip()
    if not text and len(head) < HEAD_BYTES:
        raise InputError("the file is empty")
    if text.startswith("<") and (root := re.search(r"<(net|graphml)", text)):
        return "openvino" if root[1] == "net" else "graphml", {}
    if text.startswith("version https://git-lfs"):
        raise InputError("this is a Git LFS pointer and not the model; fetch it with `git lfs pull`")
    if head[8:10] == b'{"' and head[4:8] == bytes(4):  # a length of 8 bytes, then JSON
        raise InputError(f"a safetensors file holds only weights; name its folder, or the {CONFIG} beside it")
    if not all(character.isprintable() or character.isspace() for character in text[:64]):
        return "binary", {}
    if text.startswith("{"):
        return _json_format(read_json(path))
    if re.match(rf"(?:```.*)?{_COMMENTS}\{{", text):
        raise InputError("not valid JSON: remove the comment or the ``` line before its first {")
    if _DOT.match(text):
        return "dot", {}
    return "pipedream" if pipedream.MARKER in text or " -- " in text[:HEAD_BYTES] else NO_MODEL, {}


def _json_format(document: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if document.get("format") == PROBLEM_FORMAT:
        return "problem", document
    if dnn_partitioning.MARKER in document:
        return "dnn-partitioning", {}
    for key, kind in (("model_type", "config"), ("task_graph", "dagbench"), ("nodes", "node-link")):
        if key in document:
            return kind, document
    return PLAN if "stages" in document else OTHER_JSON, {}


def is_family(path: PathLike) -> bool:
    """A folder is one, unless it is a language model."""
    return os.path.isdir(path) and not os.path.isfile(os.path.join(path, CONFIG))


def with_folders_opened(models: Iterable[str]) -> list[str]:
    return [model for name in models for model in (models_in(name) if is_family(name) else [name])]


def models_in(folder: PathLike) -> list[str]:
    """Those in it and below it, by name. Notes, plans and hidden files are passed over."""
    with naming(folder):
        if not (found := list(_walk(os.fspath(folder), set()))):
            raise InputError("the folder holds no model")
    return found


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    seen.add(os.path.realpath(folder))  # a link may lead back up
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if name.startswith((".", "__")) or name.endswith(("~", ".bak")):
            continue
        if is_family(path):
            yield from () if os.path.realpath(path) in seen else _walk(path, seen)
        elif os.path.isdir(path) or name.lower().endswith(MODEL_ENDINGS) or _is_model(path):
            yield path


def _is_model(path: str) -> bool:
    """JSON or XML that cannot be read may be a damaged model, so it counts, and loading it says why."""
    try:
        kind, _ = find_format(path) if os.path.isfile(path) else (NO_MODEL, {})
    except (InputError, OSError):
        return path.lower().endswith((".json", ".xml"))
    if kind == "pipedream":  # prose has dashes too
        with open(path, "rb") as file:
            return pipedream.MARKER in decode(file.read(HEAD_BYTES), "replace") and not path.endswith(".md")
    return kind not in (NO_MODEL, PLAN, OTHER_JSON, "binary")
