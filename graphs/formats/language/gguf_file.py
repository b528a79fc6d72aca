"""A GGUF file of llama.cpp, in one piece or in shards. Only the headers are read."""

import struct
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gguf

from placement.graphs.formats.language import llama_cpp
from placement.graphs.formats.language.gguf_caches import (
    COUNTED,
    CacheLayout,
    Keys,
    ask_llama_cpp,
    count_from_header,
)
from placement.graphs.formats.language.gguf_names import SHARD, first_shard, shard_names
from placement.graphs.formats.language.model import MAX_LAYERS, TOKENS, LanguageModel, Shape
from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import naming


class _Header(gguf.GGUFReader):
    """Steps over the tokenizer's long lists, which the library takes many seconds to parse."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY:
            order = "<" if self.endianess == gguf.GGUFEndian.LITTLE else ">"
            data, end = self.data.data, orig_offs + 12
            kind, count = struct.unpack_from(f"{order}IQ", data, orig_offs)
            if count > MAX_LAYERS and kind != gguf.GGUFValueType.ARRAY:
                if kind == gguf.GGUFValueType.STRING:
                    for _ in range(count):
                        end += 8 + struct.unpack_from(f"{order}Q", data, end)[0]
                else:
                    end += count * self.gguf_scalar_to_np[kind](0).itemsize
                return end - orig_offs, [self.data[orig_offs:end]], [], []
        return super()._get_field_parts(orig_offs, raw_type)


def _open(path: Path) -> gguf.GGUFReader:
    with naming(path):
        try:
            return _Header(path)
        except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
            raise InputError(
                f"the GGUF file is cut short, damaged, or too new for the gguf package ({error})"
            ) from None


def _value(header: gguf.GGUFReader, key: str) -> Any:
    try:
        return header.fields[key].contents() if key in header.fields else None
    except UnicodeDecodeError:
        raise InputError(f"the GGUF file is damaged: {key!r} is not text") from None


def _shards(path: Path) -> list[gguf.GGUFReader]:
    """All of them, whichever one is named."""
    named = _open(path)
    if (count := _value(named, "split.count") or 1) == 1:
        return [named]
    if not (match := SHARD.fullmatch(path.name)) or int(match[2]) != count:
        raise InputError(f"this is one of {count} shards, and its name must end as -00001-of-{count:05}.gguf")
    paths = list(map(Path, shard_names(str(path))))
    if missing := [shard.name for shard in paths if not shard.exists()]:
        raise InputError(f"the shards {some(missing)} are missing")
    return [named if shard == path else _open(shard) for shard in paths]


def _layout(
    path: str, keys: Keys, shapes: Mapping[str, Shape], layers: int
) -> tuple[CacheLayout, tuple[str, ...]]:
    """With notes for the user."""
    notes, advice = [], llama_cpp.INSTALL
    if llama_cpp.is_installed():
        try:
            return ask_llama_cpp(first_shard(path), layers), ()
        except llama_cpp.LlamaCppError as error:
            advice = f"the one on PATH fails on it ({error})"
            notes.append(f"the llama.cpp on PATH cannot load this file ({error}); its header was counted")
    if keys.architecture not in COUNTED:
        raise InputError(
            f"the cache of the architecture {keys.architecture!r} is counted by llama.cpp; {advice}"
        )
    return count_from_header(keys, shapes, layers), tuple(notes)


def _has_values(tensor: gguf.ReaderTensor) -> bool:
    data = tensor.data.reshape(-1)
    return bool(data[len(data) // 2 :][:4096].any())


def read_gguf(path: str) -> LanguageModel:
    shards = _shards(Path(path))
    keys = Keys(str(_value(shards[0], "general.architecture")), partial(_value, shards[0]))
    tensors = {tensor.name: tensor for shard in shards for tensor in shard.tensors}
    if TOKENS not in tensors or len(tensors[TOKENS].shape) != 2:
        raise InputError(f"the file has no matrix {TOKENS!r}; it may hold only a vocabulary or an adapter")
    if (layers := keys.count("block_count")) > MAX_LAYERS:
        raise InputError(f"the model has {layers:,} layers, over the limit of {MAX_LAYERS:,}")
    shapes = {name: tuple(reversed(tensor.shape.tolist())) for name, tensor in tensors.items()}
    layout, notes = _layout(path, keys, shapes, layers)
    loaded = [name for name in tensors if name not in layout.unused]
    heads = keys.count("attention.head_count", 1)
    head_width = keys.count("embedding_length") // heads
    return LanguageModel(
        name=match[1] if (match := SHARD.fullmatch(Path(path).name)) else Path(path).stem,
        origin=path,
        family=keys.architecture,
        shapes={name: shapes[name] for name in loaded},
        caches=layout.caches,
        heads=heads,
        key_width=keys.count("attention.key_length", head_width),
        value_width=keys.count("attention.value_length", head_width),
        active_experts=keys.count("expert_used_count", 1),
        trained_context=keys.count("context_length"),
        stored={name: int(tensors[name].n_bytes) for name in loaded},
        has_weights=_has_values(max(reversed(tensors.values()), key=lambda tensor: tensor.n_bytes)),
        is_loadable=llama_cpp.is_installed() and not notes,
        logit_rows=layout.logit_rows,
        notes=notes,
    )
