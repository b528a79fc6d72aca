"""The file that keeps a policy: safetensors, with a JSON header that says what reads it. It holds no code."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from placement.graphs.support.errors import InputError, some, unknown
from placement.graphs.support.files import PathLike, naming
from placement.graphs.support.tensor_file import TensorFormat

FORMAT = TensorFormat("policy", key="device-placement-policy", version=3, command="placement train")
PRETRAINED = Path(__file__).with_name("pretrained.safetensors")

# Each design's reader takes a PolicyFile and returns a Placer. A file picks among these and nothing else.
DESIGNS = {"reinforce": "placement.learn.policy:restore", "sweeps": "placement.learn.sweep_policy:restore"}


@dataclass(frozen=True)
class PolicyFile:
    design: str
    facts: Mapping[str, Any]  # JSON values: settings, and how it was trained
    tensors: Mapping[str, np.ndarray]
    version: int = FORMAT.version
    zero_if_absent: tuple[str, ...] = ()  # endings of the names of weights that its version did not have

    def save(self, path: PathLike) -> None:
        FORMAT.write(
            path, {"version": self.version, "design": self.design, "facts": self.facts}, self.tensors
        )

    def take(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        """The named tensors, which must have these shapes."""
        zeros = (name for name in shapes if name.endswith(self.zero_if_absent) and name not in self.tensors)
        tensors = {**self.tensors, **{name: np.zeros(shapes[name], np.float32) for name in zeros}}
        found = {name: value.shape for name, value in tensors.items()}
        if wrong := [name for name, shape in shapes.items() if found.get(name) != tuple(shape)]:
            raise InputError(f"the policy is damaged: {some(wrong)} are missing or of the wrong shape")
        return {name: tensors[name] for name in shapes}


def read_policy_file(path: PathLike) -> PolicyFile:
    header, tensors = FORMAT.read(path)
    with naming(path):
        if not isinstance(header.get("design"), str) or not isinstance(header.get("facts"), dict):
            raise FORMAT.damaged("its header lacks a design or facts")
    return _upgrade(PolicyFile(header["design"], header["facts"], tensors, header["version"]))


def _upgrade(stored: PolicyFile) -> PolicyFile:
    """Add the settings and the weights that it lacks, at the values with which it places as it did."""
    if (
        stored.version > 2
        or stored.design != "reinforce"
        or not isinstance(stored.facts.get("settings"), dict)
    ):
        return stored
    if stored.version == 2:
        return replace(stored, zero_if_absent=("is_bounded",))
    implied = {
        "order": "path",
        "start": "random",
        "edge_features": False,
        "centred": False,
        "anchors": 0,
        "parse_prior": "even",
        "passes": 1,
    }
    added = ("embed_context.weight", "edges.weight", "local.across", "grouper.edge_score", "is_bounded")
    facts = {**stored.facts, "settings": implied | stored.facts["settings"]}
    return replace(stored, facts=facts, zero_if_absent=added)


def load_policy(path: PathLike, **parts: Any) -> Any:
    """A saved policy, or with "pretrained" the one in the package.

    One that was trained with an `encoder`, `grouper`, `head` or `features` of your own needs them again.
    """
    if path == "pretrained" and not Path(path).is_file():
        path = PRETRAINED
    stored = read_policy_file(path)
    with naming(path):
        if stored.design not in DESIGNS:
            raise InputError(unknown("policy design", stored.design, DESIGNS))
        return pkgutil.resolve_name(DESIGNS[stored.design])(stored, **parts)
