"""The names of a GGUF file's shards."""

import re

SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


def shard_names(path: str) -> list[str]:
    if not (match := SHARD.fullmatch(path)):
        return [path]
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(1, max(int(match[2]), 1) + 1)]


def first_shard(path: str) -> str:
    """The file that llama.cpp must be given."""
    return shard_names(path)[0]
