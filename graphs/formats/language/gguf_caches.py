"""What each layer of a GGUF file keeps between tokens: as llama.cpp says, or else as the header does."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from placement.graphs.formats.language import llama_cpp
from placement.graphs.formats.language.model import MICRO_BATCH, LayerCache, Shape
from placement.graphs.support.errors import InputError

# The architectures for which the tests hold the header's count equal to llama.cpp's.
COUNTED = {"llama", "llama4", "mistral3", "gpt2", "gpt-oss", "deepseek2", "glm4", "glm4moe", "phi3"}
COUNTED |= {"qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe"}
COUNTED |= {"gemma", "gemma2", "gemma3", "gemma4"}
# Where llama.cpp's code, and not the file, says that layers slide: the period of full layers, and the window.
SLIDING = {"gemma2": (2, 4096), "gemma3": (6, 0), "gpt-oss": (2, 0), "llama4": (4, 8192)}
PROBED_TOKENS = 65536  # so many that sizes in hundredths of a MiB give exact widths
ATTEMPTS = 4

_LAYER = re.compile(r"layer +(\d+): dev = ")
_SIZE = re.compile(r"size = .*\( *(\d+) cells.*, ([KR]) \(\w+\): *([\d.]+) MiB, [VS] \(\w+\): *([\d.]+) MiB")


@dataclass(frozen=True)
class CacheLayout:
    caches: tuple[LayerCache, ...]
    unused: frozenset[str]  # tensors that are not loaded
    logit_rows: int = MICRO_BATCH


def ask_llama_cpp(path: str, layers: int) -> CacheLayout:
    """It lays the model out without reading its weights, and logs each cache's layers and size."""
    words = ("-m", path, "-c", PROBED_TOKENS, "--swa-full", "-fa", "on", "-dev", "none", "-fitt", 0, "-v")
    # Whether that fits the host does not matter. But it may then exit before all of its log is written.
    for _ in range(ATTEMPTS):
        done = llama_cpp.run(llama_cpp.FIT, *words, check=False)
        log, is_whole, _rest = done.stderr.partition("memory breakdown")
        if is_whole:
            return read_log(log, layers)
    raise llama_cpp.failure(done)


def read_log(log: str, layers: int) -> CacheLayout:
    def printed(key: str) -> list[int]:
        if not (found := re.search(rf"print_info: {key} += (\[[\d, ]+\]|\d+)", log)):
            raise llama_cpp.LlamaCppError(f"its log has no {key}, so this build is too old or too new")
        numbers = [int(number) for number in re.findall(r"\d+", found[1])]
        return numbers + numbers[-1:] * (layers - len(numbers))

    widths = {"keys": printed("n_embd_k_gqa"), "values": printed("n_embd_v_gqa")}
    caches, members, window = [LayerCache()] * layers, list[int](), None
    for line in log.splitlines():
        if "SWA KV cache" in line:
            window = None if "non-SWA" in line else printed("n_swa")[0]
        elif (layer := _LAYER.search(line)) and int(layer[1]) < layers:
            members.append(int(layer[1]))
        elif size := _SIZE.search(line):
            cells, first, second = int(size[1]), *(float(size[n]) * llama_cpp.MIB for n in (3, 4))
            for i in members:
                if size[2] == "R":
                    caches[i] = replace(caches[i], wide_state=math.ceil((first + second) / 4 / len(members)))
                    continue
                keys, values = (
                    round(nbytes / 2 / cells * (each[i] or 1) / sum(each[j] or 1 for j in members))
                    for nbytes, each in zip((first, second), widths.values(), strict=True)
                )
                old = caches[i]  # a layer with an indexer is in two caches
                caches[i] = replace(old, keys=old.keys + keys, values=old.values + values, window=window)
            members, window = [], None
    if not any(cache != LayerCache() for cache in caches):
        raise llama_cpp.LlamaCppError("it lays out no cache, so the model does not generate text")
    rows = re.findall(r"reserving a graph .* n_outputs = *(\d+)", log)
    unused = frozenset(re.findall(r"model has unused tensor (\S+)", log))
    return CacheLayout(tuple(caches), unused, int(rows[-1]) if rows else MICRO_BATCH)


class Keys:
    """The keys of one architecture, with their types checked."""

    def __init__(self, architecture: str, read: Callable[[str], Any]) -> None:
        self.architecture, self._read = architecture, read

    def get(self, key: str) -> Any:
        return self._read(f"{self.architecture}.{key}")

    def count(self, key: str, default: int | None = None, layer: int | None = None) -> int:
        """Of a key with a value for each layer: that of `layer`, or else the largest."""
        value = self.get(key)
        if isinstance(value, list) and all(type(each) is int for each in value):
            value = value[layer] if layer is not None and layer < len(value) else max(value, default=0)
        if not value and default is not None:
            return default
        if type(value) is not int or value < 1:
            raise InputError(f"{self.architecture}.{key} must be a whole number of 1 or more, not {value!r}")
        return value


def count_from_header(keys: Keys, shapes: Mapping[str, Shape], layers: int) -> CacheLayout:
    # The last layers may only draft tokens, or read the cache of earlier ones.
    drafting = range(layers - keys.count("nextn_predict_layers", 0), layers)
    caching = layers - len(drafting) - keys.count("attention.shared_kv_layers", 0)
    caches = [_cache(keys, shapes, layer) if layer < caching else LayerCache() for layer in range(layers)]
    skipped = tuple(f"blk.{layer}." for layer in drafting if keys.architecture == "glm4moe")
    return CacheLayout(tuple(caches), frozenset(name for name in shapes if name.startswith(skipped)))


def _cache(keys: Keys, shapes: Mapping[str, Shape], layer: int) -> LayerCache:
    if convolution := shapes.get(f"blk.{layer}.ssm_conv1d.weight"):
        recent = math.prod(convolution[:-1]) * (convolution[-1] - 1)
        return LayerCache(wide_state=recent + keys.count("ssm.state_size") * keys.count("ssm.inner_size"))
    window, heads = _window(keys, layer), keys.count("attention.head_count", layer=layer)

    def width(part: str) -> int:
        full = keys.count(f"attention.{part}_length", keys.count("embedding_length") // heads)
        head = keys.count(f"attention.{part}_length_swa", full) if window else full
        return head * keys.count("attention.head_count_kv", heads, layer)

    is_latent = keys.count("attention.key_length_mla", 0)  # its values are a part of its keys
    return LayerCache(width("key"), 0 if is_latent else width("value"), window)


def _window(keys: Keys, layer: int) -> int | None:
    period, window = SLIDING.get(keys.architecture, (1, 0))
    if (given := keys.get("attention.sliding_window")) is not None:
        window = given and (
            window if keys.architecture == "llama4" else keys.count("attention.sliding_window")
        )
    if isinstance(pattern := keys.get("attention.sliding_window_pattern"), list):
        slides = any(pattern[layer : layer + 1])
    else:
        slides = period > 1 and (layer + 1) % keys.count("attention.sliding_window_pattern", period) > 0
    return window if slides and window else None
