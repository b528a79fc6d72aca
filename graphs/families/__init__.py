"""Seeded families of graphs with realistic shapes and costs, for training and for benchmarks.

A graph's name is all that is needed to make it again: `family:KIND/SPLIT/INDEX`, with `/OPS` added for a
size. KIND is a variant, or a family, which takes its variants in turn.
"""

import re

from placement.graphs.families import cnn, recommender, recurrent, transformer
from placement.graphs.families.builder import Builder
from placement.graphs.graph import Graph, check_size
from placement.graphs.support.errors import InputError, unknown
from placement.graphs.support.garbage import without_collecting

PREFIX = "family:"
FAMILIES = {
    "cnn": {"resnet": cnn.resnet, "inception": cnn.inception, "cells": cnn.cells, "densenet": cnn.densenet},
    "transformer": {"encoder": transformer.encoder, "sharded": transformer.sharded, "moe": transformer.moe},
    "recurrent": {"rnnlm": recurrent.rnnlm, "nmt": recurrent.nmt},
    "recommender": {"mlp": recommender.mlp, "towers": recommender.towers},
}
VARIANTS = {name: build for variants in FAMILIES.values() for name, build in variants.items()}
SPLITS = ("train", "valid", "test")
MIN_OPS = 20
DEFAULT_OPS = 200


@without_collecting()
def generate(kind: str, split: str = "train", index: int = 0, ops: int = DEFAULT_OPS) -> Graph:
    """One graph of a family or variant. It has whole blocks, so its size is near `ops` rather than equal."""
    if kind not in FAMILIES and kind not in VARIANTS:
        raise InputError(unknown("graph family", kind, [*FAMILIES, *VARIANTS]))
    if split not in SPLITS:
        raise InputError(unknown("split", split, SPLITS))
    if index < 0 or ops < MIN_OPS:
        raise InputError(f"a generated graph needs an index of 0 or more, and at least {MIN_OPS} ops")
    check_size(ops)
    if kind in FAMILIES:
        index, turn = divmod(index, len(FAMILIES[kind]))
        kind = list(FAMILIES[kind])[turn]
    builder = Builder(f"{kind}/{split}/{index}", ops)
    VARIANTS[kind](builder)
    return builder.graph(f"{PREFIX}{kind}/{split}/{index}/{ops}")


def load_generated(name: str) -> Graph:
    """The graph of a name such as `family:cnn/test/0` or `family:nmt/train/7/5000`."""
    parts = re.fullmatch(rf"{PREFIX}([^/]+)/([^/]+)/([0-9]{{1,18}})(?:/([0-9]{{1,18}}))?", name)
    if parts is None:
        raise InputError(f"expected {PREFIX}KIND/SPLIT/INDEX[/OPS], such as {PREFIX}cnn/test/0, not {name!r}")
    return generate(parts[1], parts[2], int(parts[3]), int(parts[4] or DEFAULT_OPS))
