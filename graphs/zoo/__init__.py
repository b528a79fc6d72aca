"""Models that the project builds itself, at real sizes and with seeded weights: `zoo:NAME`."""

import pkgutil
from typing import TYPE_CHECKING

from placement.graphs.support.errors import InputError, unknown
from placement.graphs.zoo import jax_models

if TYPE_CHECKING:
    import onnx

ONNX_MODELS = {
    "bert-base": "placement.graphs.zoo.text:bert_base",
    "inception-v3": "placement.graphs.zoo.vision:inception_v3",
    "resnet50": "placement.graphs.zoo.vision:resnet50",
    "two-tower-bert": "placement.graphs.zoo.text:two_tower_bert",
    "two-tower-lstm": "placement.graphs.zoo.text:two_tower_lstm",
}


def names() -> list[str]:
    return [*ONNX_MODELS, *jax_models.MODELS]


def check_name(name: str) -> None:
    if name not in names():
        raise InputError(unknown("zoo model", name, names()))


def build(name: str) -> "onnx.ModelProto":
    """One of ONNX_MODELS."""
    return pkgutil.resolve_name(ONNX_MODELS[name])()
