"""Heads: from groups to their devices. None has the number of devices in its weights.

A head is a module with the weights, and an actor that carries it through one batch of episodes.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from placement.learn.heads.common import Actor, Context, OneShotActor
from placement.learn.heads.independent import IndependentHead
from placement.learn.heads.moves import MovesActor, MovesHead, ReplayHead
from placement.learn.heads.rnn import RNNHead
from placement.learn.heads.schedule import ConstructActor, ScheduleActor, ScheduleHead
from placement.learn.heads.stepwise import StepwiseActor, StepwiseHead


def _rounds_head(width: int) -> nn.Module:
    from placement.learn.heads.rounds import RoundsHead  # PyG takes seconds to import

    return RoundsHead(width)


HEADS: dict[str, Callable[[int], nn.Module]] = {
    "rounds": _rounds_head,
    "schedule": ScheduleHead,
    "stepwise": StepwiseHead,
    "mlp": IndependentHead,
    "rnn": RNNHead,
    "moves": MovesHead,
    "replay": ReplayHead,
}
ACTORS: dict[str, Callable[[Any, Context], Actor]] = {
    "rounds": OneShotActor,
    "schedule": ScheduleActor,
    "stepwise": StepwiseActor,
    "custom": ConstructActor,
    "mlp": OneShotActor,
    "rnn": OneShotActor,
    "moves": MovesActor,
    "replay": MovesActor,
}
