"""Models on the Hugging Face hub, named hf:ORG/NAME or hf:ORG/NAME/FILE."""

import os
import posixpath
import re
from dataclasses import replace
from pathlib import Path

from placement.graphs.formats.language.gguf_names import shard_names
from placement.graphs.formats.language.model import LanguageModel
from placement.graphs.formats.recognition import CONFIG
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import cache_folder

HUB_PREFIX = "hf:"
_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_FILE = re.compile(r"\.(json|gguf|onnx|xml|pt2|py|txt|safetensors|bin|toml|dot|gv|graphml)$", re.IGNORECASE)


def split_name(name: str) -> tuple[str, str]:
    """The repository and the file."""
    match = re.fullmatch(rf"{HUB_PREFIX}(?://)?({_REPOSITORY})(?:/(.*))?", name.strip())
    if match is None or ".." in (match[2] or "").split("/") or (match[2] or "").startswith("/"):
        raise InputError("a model on the hub is named hf:ORG/NAME, or hf:ORG/NAME/FILE")
    return match[1], match[2] or CONFIG


def named(model: LanguageModel, name: str) -> LanguageModel:
    """A config is otherwise called by its folder, which here is a commit."""
    repository = split_name(name)[0]
    return model if model.stored else replace(model, name=repository.partition("/")[2], repository=repository)


def refuse_bare_name(name: str) -> None:
    """What looks like a model on the hub, and is no path, gets a hint."""
    address = re.fullmatch(
        rf"https?://[\w.]*(?:huggingface|hf)\.co/({_REPOSITORY})(?:/(?:blob|resolve)/main(/[^?]+))?.*", name
    )
    is_bare = re.fullmatch(_REPOSITORY, name) and not _FILE.search(name)
    is_file = re.fullmatch(rf"{_REPOSITORY}/.*\.(gguf|onnx)", name)
    if address or ((is_bare or is_file) and not os.path.lexists(name.partition("/")[0])):
        meant = address[1] + (address[2] or "") if address else name
        raise InputError(f"no such file or folder; for the model on the Hugging Face hub, write hf:{meant}")


def fetch(name: str) -> str:
    """The path of the named file, with the others that it needs beside it. A config needs none."""
    repository, file = split_name(name)
    if file.endswith((".safetensors", ".bin")):
        raise InputError(f"that file holds only weights; name the model as hf:{repository}")
    if file.endswith((".json", ".gguf")):
        paths = [_download(repository, shard) for shard in shard_names(file)]
        return paths[0]
    # The hub's own cache is made of links, and ONNX refuses weights that lie behind one.
    folder = cache_folder("hub") / repository
    path = _download(repository, file, folder)
    others = [file.removesuffix("xml") + "bin"] if file.endswith(".xml") else _external_data(path, file)
    for other in others:
        _download(repository, other, folder)
    return path


def _external_data(path: str, file: str) -> list[str]:
    if not file.endswith(".onnx"):
        return []
    import onnx
    from google.protobuf.message import DecodeError

    from placement.graphs.formats.onnx.data import stored_tensors

    try:
        tensors = stored_tensors(onnx.load(path, "protobuf", load_external_data=False))
    except DecodeError:  # the reader says so
        return []
    places = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    names = sorted(posixpath.normpath(posixpath.join(posixpath.dirname(file), place)) for place in places)
    return [name for name in names if not name.startswith(("..", "/"))]


def _download(repository: str, file: str, folder: Path | None = None) -> str:
    from huggingface_hub import errors, hf_hub_download

    progress.report(f"fetching {file} from {repository}")
    try:
        return hf_hub_download(repository, file, local_dir=folder)
    except errors.GatedRepoError:
        raise InputError("the model is gated; accept its terms on the hub, and run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            "the hub has no such model, or it is private; for that, run `hf auth login`"
        ) from None
    except errors.RemoteEntryNotFoundError:
        hint = f"; name a GGUF or ONNX file in it, as hf:{repository}/FILE" * (file == CONFIG)
        raise InputError(f"the model has no file {file!r}{hint}") from None
    except Exception as error:  # its HTTP client's errors share no base with its own
        raise InputError(f"cannot fetch {file!r}: {' '.join(str(error).split())}") from None
