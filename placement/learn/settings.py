"""What defines a learned method. A paper is a choice of these settings."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from placement.envs.gym.options import CHOICES as ENV_CHOICES
from placement.envs.gym.options import STRUCTURAL_FEATURES as FEATURES
from placement.graphs.support.errors import InputError, unknown

CONSTRUCT, ONE_SHOT, REFINE = "placement/Construct-v0", "placement/OneShot-v1", "placement/Refine-v1"
ENVIRONMENTS = {  # by head
    "rounds": ONE_SHOT,
    "schedule": CONSTRUCT,
    "stepwise": CONSTRUCT,
    "custom": CONSTRUCT,
    "mlp": ONE_SHOT,
    "rnn": ONE_SHOT,
    "moves": REFINE,
    "replay": REFINE,
}
CHOICES = {
    **{name: ENV_CHOICES[name] for name in ("coarsening", "reward", "order", "start")},
    "encoder": ("gcn", "message", "pooled", "position", "dagnn", "none", "custom"),
    "grouper": ("parse", "best-edge", "best-path", "learned", "none", "custom"),
    "head": tuple(ENVIRONMENTS),
    "parse_prior": ("costs", "even"),
    "credit": ("schedule", "final", "moves"),
    "baseline": ("optimistic", "batch", "scaled", "moving"),
}
RANGES = {
    "max_nodes": (1, 2**20),
    "width": (4, 512),
    "layers": (1, 16),
    "rounds": (0, 256),
    "anchors": (0, 32),
    "samples": (2, 4096),
    "passes": (1, 64),
    "updates": (1, 10**9),
    "learning_rate": (1e-9, 1.0),
    "entropy": (1e-9, 1e3),
    "final_entropy": (1e-9, 1e3),
    "reheat": (1.0, 1e3),
    "discount": (0.0, 1.0),
    "memory_penalty": (0.0, 1e12),
}
# The most nodes where work grows with their square: in the pooled encoder, which compares all pairs, and
# outside Construct-v0, where each step handles every node.
MOST_DENSE_NODES = 4096


@dataclass(frozen=True)
class MethodSettings:
    coarsening: str = "none"  # the fixed rule that merges ops into nodes
    max_nodes: int = 32_768  # larger graphs are merged further
    order: str = "sweep"  # in which ops run. Only Construct-v0 can sweep; elsewhere that stands for "path"
    start: str = "random"  # the placement that Refine-v1 begins with
    features: tuple[str, ...] = FEATURES  # the structural ones; costs are always shown
    attributes: tuple[str, ...] = ()  # the user's own columns
    edge_features: bool = True
    encoder: str = "position"
    # Subtract the graph's mean embedding. Otherwise what all nodes share outgrows what tells them apart.
    centred: bool = True
    grouper: str = "parse"  # how nodes are grouped, after the encoder
    head: str = "schedule"  # what gives each group a device; it decides the environment
    width: int = 24
    layers: int = 4  # of message passing in the encoder
    rounds: int = 10  # of messages in the rounds head; with 0 and no encoder, none pass
    anchors: int = 1  # the position-aware encoder's anchor sets of each size; 0 for log2(nodes), as published
    parse_prior: str = "costs"  # before training, nodes join where a cut would be dear, or at even odds
    samples: int = 8  # episodes at a time
    passes: int = 2  # batches of episodes for each update; each goes on from the best episode of the last
    updates: int = 600  # the effort when no limit is given
    learning_rate: float = 1e-2  # it falls to a tenth over the second half of a run
    entropy: float = 0.3  # the bonus for exploring: a nat of entropy is worth so many mean node times
    final_entropy: float = 0.03  # the bonus falls geometrically to this over a run
    reheat: float = 8.0  # divides the schedule head's logits after a batch whose episodes all earned the same
    reward: str = "inverse"  # with t the time over the unsplit time: 1 / t, -t ("linear") or -2 sqrt(t)
    # The rewards that a choice is credited with: the later ones, discounted ("schedule") or not ("moves"),
    # or one for the whole episode ("final").
    credit: str = "schedule"
    discount: float = 0.95  # under the credit "schedule", a reward k steps later counts discount ** k
    # What a return is compared with: its batch's soft maximum ("optimistic") or mean ("batch"), that mean in
    # units of the batch's deviation ("scaled"), or a moving mean over its problem's earlier batches.
    baseline: str = "optimistic"
    memory_penalty: float = 0.0  # seconds for each GB over; 0 makes such a plan worse than all that fit

    def __post_init__(self) -> None:
        for name, known in CHOICES.items():
            if getattr(self, name) not in known:
                raise InputError(unknown(name, getattr(self, name), known))
        for name, (low, high) in RANGES.items():
            value, whole = getattr(self, name), isinstance(low, int)
            number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
            if not (number and low <= value <= high):
                kind = "whole number" if whole else "number"
                raise InputError(f"{name} must be a {kind} from {low:g} to {high:g}, not {value!r}")
        if not isinstance(self.features, list | tuple):
            raise InputError(f"features must be a list of names, not {self.features!r}")
        for name in self.features:
            if name not in FEATURES:
                raise InputError(unknown("feature", name, FEATURES))
        object.__setattr__(self, "features", tuple(name for name in FEATURES if name in self.features))
        if not isinstance(self.attributes, list | tuple) or not all(type(a) is str for a in self.attributes):
            raise InputError(f"attributes must be a list of names, not {self.attributes!r}")
        object.__setattr__(self, "attributes", tuple(self.attributes))
        for name in ("edge_features", "centred"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r}")

    @property
    def environment(self) -> str:
        return ENVIRONMENTS[self.head]

    @property
    def episodes_in_a_row(self) -> int:
        """Only a sweep or a refinement can go on from an earlier one."""
        return 1 if self.environment == ONE_SHOT or self.head == "stepwise" else self.passes

    @property
    def sweeps(self) -> bool:
        """Whether its episodes run forwards and backwards in turn."""
        return self.environment == CONSTRUCT and self.episodes_in_a_row > 1

    def environment_options(self) -> dict[str, Any]:
        is_dense = self.encoder == "pooled" or self.environment != CONSTRUCT
        may_sweep = self.environment == CONSTRUCT and self.head != "stepwise"
        return {
            "coarsening": self.coarsening,
            "max_nodes": min(self.max_nodes, MOST_DENSE_NODES) if is_dense else self.max_nodes,
            "order": "path" if self.order == "sweep" and not may_sweep else self.order,
            "start": self.start,
            "reward": self.reward,
            "dense": self.credit != "final",
            "memory_penalty": self.memory_penalty or None,
        }

    def changed(self, changes: Mapping[str, Any]) -> "MethodSettings":
        names = [field.name for field in fields(self)]
        for name in changes:
            if name not in names:
                raise InputError(unknown("setting", name, names))
        return replace(self, **changes)


# The papers' networks read no edge features, and each of their episodes starts afresh.
_PAPER = MethodSettings(
    max_nodes=1024,
    edge_features=False,
    centred=False,
    baseline="batch",
    passes=1,
    layers=2,
    learning_rate=2.5e-3,
)
PRESETS = {
    "structure-aware": MethodSettings(
        max_nodes=1024,
        order="ready",
        features=("position", "fractal"),
        centred=False,
        head="rounds",
        width=16,
        layers=1,
        samples=64,
        passes=1,
        updates=2000,
        learning_rate=3e-3,
        entropy=1e-3,
        final_entropy=1e-4,
        reheat=1.0,
        credit="final",
        baseline="scaled",
    ),
    "hsdag": MethodSettings(),
    "placeto": MethodSettings(
        coarsening="cuts",
        max_nodes=128,
        start="single",
        features=(),
        encoder="pooled",
        grouper="none",
        head="moves",
        width=16,
        layers=2,
        reward="linear",
        discount=0.8,
        reheat=1.0,
    ),
    "hsdag-paper": replace(
        _PAPER,
        coarsening="chains",
        encoder="gcn",
        grouper="best-path",
        head="mlp",
        width=128,
        samples=20,
        updates=100,
        learning_rate=1e-3,
        entropy=0.01,
        final_entropy=0.01,
        reward="inverse",
        credit="final",
        baseline="batch",
    ),
    "placeto-paper": replace(
        _PAPER,
        coarsening="outputs",
        max_nodes=48,
        features=(),
        encoder="pooled",
        grouper="none",
        head="replay",
        width=16,
        layers=8,
        samples=8,
        updates=100,
        entropy=0.05,
        final_entropy=0.005,
        reward="linear",
        credit="moves",
        baseline="moving",
        memory_penalty=2.0,
    ),
    "rnn": replace(
        _PAPER,
        coarsening="chains",
        features=("degree", "type", "shape", "position"),
        encoder="none",
        grouper="learned",
        head="rnn",
        width=64,
        samples=8,
        updates=200,
        entropy=0.01,
        final_entropy=0.001,
        reward="sqrt",
        credit="final",
        baseline="moving",
    ),
}


def find_settings(method: str, changes: Mapping[str, Any]) -> MethodSettings:
    if method not in PRESETS:
        raise InputError(unknown("learned method", method, PRESETS))
    return PRESETS[method].changed(changes)
