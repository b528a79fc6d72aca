"""Reading a ranker's file: safetensors, with its settings and columns as JSON in the header."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import PathLike, naming
from placement.rank.changes import WeightedChanges
from placement.rank.inputs import Categories, Quantities
from placement.rank.ranker import ARRAY_MODELS, FORMAT, TORCH_MODELS, Ranker
from placement.rank.settings import RankerSettings
from placement.rank.table import OptionTable


def load_ranker(path: PathLike) -> Ranker:
    """Read what `Ranker.save` or `placement rank train` wrote."""
    facts, arrays = FORMAT.read(path)
    with naming(path):
        try:
            return _assemble(_upgrade(facts, arrays), arrays)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, ArithmeticError) as error:
            raise FORMAT.damaged(str(error).splitlines()[0]) from None


def _upgrade(facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """The header as the current version has it."""
    if facts["version"] > 1:
        return facts
    # Version 1 has a network, a table or both. It stores only the network's weight, beside the table's 1.
    if facts["settings"]["model"] == "table":
        return facts | {"weights": {}, "own_weights": {"table": 1.0}}
    own = {"table": 1.0, "network": facts["network_weight"]} if "table.keys" in arrays else {}
    return facts | {"weights": {"network": 1.0}, "own_weights": own}


def _assemble(facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> Ranker:
    settings = RankerSettings(**facts["settings"])
    ranker = Ranker(settings, str(facts["schema"]), list(facts["fingerprints"]))
    ranker.reference = arrays.get("reference")
    parts: dict[str, dict[str, np.ndarray]] = {}
    for key, value in arrays.items():
        model, _, name = key.partition(".")
        parts.setdefault(model, {})[name] = value
    for name in parts.keys() & ARRAY_MODELS:
        setattr(ranker, name, ARRAY_MODELS[name](**parts[name]))
    with torch.random.fork_rng(devices=[]):  # making a layer draws random weights
        for name in parts.keys() & TORCH_MODELS:
            module = _untrained(name, parts[name], settings)
            module.load_state_dict({key: torch.from_numpy(value) for key, value in parts[name].items()})
            setattr(ranker, name, module)
    ranker.weights, ranker.own_weights = (_checked(facts[key], ranker) for key in ("weights", "own_weights"))
    return ranker


def _untrained(name: str, arrays: dict[str, np.ndarray], settings: RankerSettings) -> nn.Module:
    """A model of the sizes that its stored arrays have."""
    if name == "table":
        return OptionTable(len(arrays["keys"]), settings.width)
    node_columns = arrays["nodes.linear.weight"].shape[1]
    if name == "weighted_changes":
        return WeightedChanges(Quantities(node_columns, 1), len(arrays["columns"]))
    from placement.rank.network import RankingNetwork

    configs = Categories if "configs.pairs" in arrays else Quantities
    return RankingNetwork(
        settings,
        Quantities(node_columns, settings.width),
        configs(arrays["configs.linear.weight"].shape[1], settings.width),
    )


def _checked(weights: dict[str, Any], ranker: Ranker) -> dict[str, float]:
    present = ["changes", *(name for name in (*TORCH_MODELS, *ARRAY_MODELS) if getattr(ranker, name))]
    if missing := [name for name in weights if name not in present]:
        raise ValueError(f"it lacks the models {some(missing)}")
    if not all(math.isfinite(weight) for weight in weights.values()):
        raise ValueError("its models' weights are not finite")
    return {name: float(weight) for name, weight in weights.items()}
