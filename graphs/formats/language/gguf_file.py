"""A GGUF file of llama.cpp, in one piece or in shards. Only the headers are read."""

import re
import struct
from functools import partial
from pathlib import Path
from typing import Any

import gguf

from placement.graphs.formats.language.model import MAX_LAYERS, TOKENS, LanguageModel
from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import naming

ARCHITECTURES = ("llama", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "gemma", "gemma2", "gemma3", "gpt2")
# llama.cpp shortens the cache only in these: the layers in each period but the last, and the default window.
SLIDING = {"gemma2": (2, 4096), "gemma3": (6, 0)}
SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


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


def _count(header: gguf.GGUFReader, architecture: str, key: str, default: int | None = None) -> int:
    value = _value(header, f"{architecture}.{key}")
    if isinstance(value, list) and len(set(value)) == 1:
        value = value[0]
    if not value and default is not None:
        return default
    if type(value) is not int or value < 1:
        raise InputError(f"{architecture}.{key} must be one whole number of 1 or more, not {value!r}")
    return value


def _windows(header: gguf.GGUFReader, architecture: str, layers: int) -> tuple[int | None, ...]:
    if architecture not in SLIDING:
        return (None,) * layers
    period, window = SLIDING[architecture]
    period = _count(header, architecture, "attention.sliding_window_pattern", period)
    window = _count(header, architecture, "attention.sliding_window", window)
    return tuple(window if window and (layer + 1) % period else None for layer in range(layers))


def _shards(path: Path) -> list[gguf.GGUFReader]:
    """All of them, whichever one is named."""
    named = _open(path)
    if (count := _value(named, "split.count") or 1) == 1:
        return [named]
    if not (match := SHARD.fullmatch(path.name)) or int(match[2]) != count:
        raise InputError(f"this is one of {count} shards, and its name must end as -00001-of-{count:05}.gguf")
    paths = [path.with_name(f"{match[1]}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]
    if missing := [shard.name for shard in paths if not shard.exists()]:
        raise InputError(f"the shards {some(missing)} are missing")
    return [named if shard == path else _open(shard) for shard in paths]


def first_shard(path: str) -> str:
    """The file that llama.cpp must be given."""
    match = SHARD.fullmatch(path)
    return f"{match[1]}-00001-of-{match[2]}.gguf" if match else path


def read_gguf(path: str) -> LanguageModel:
    shards = _shards(Path(path))
    architecture = _value(shards[0], "general.architecture")
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"the memory of the architecture {architecture!r} cannot be counted; "
            f"those known are {some(ARCHITECTURES, 20)}"
        )
    count = partial(_count, shards[0], architecture)
    tensors = {tensor.name: tensor for shard in shards for tensor in shard.tensors}
    if TOKENS not in tensors or len(tensors[TOKENS].shape) != 2:
        raise InputError(f"the file has no matrix {TOKENS!r}; it may hold only a vocabulary or an adapter")
    if (layers := count("block_count")) > MAX_LAYERS:
        raise InputError(f"the model has {layers:,} layers, over the limit of {MAX_LAYERS:,}")
    windows = _windows(shards[0], architecture, layers)
    heads = count("attention.head_count")
    head_width = count("embedding_length") // heads
    return LanguageModel(
        name=match[1] if (match := SHARD.fullmatch(Path(path).name)) else Path(path).stem,
        origin=path,
        family=architecture,
        shapes={name: tuple(reversed(tensor.shape.tolist())) for name, tensor in tensors.items()},
        windows=windows,
        heads=heads,
        kv_heads=count("attention.head_count_kv", heads),
        key_width=count("attention.key_length", head_width),
        value_width=count("attention.value_length", head_width),
        active_experts=count("expert_used_count", 1),
        trained_context=count("context_length"),
        stored={name: int(tensor.n_bytes) for name, tensor in tensors.items()},
    )
