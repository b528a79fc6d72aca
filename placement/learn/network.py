"""The policy network: features, encoder, grouper and head."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from placement.graphs.errors import InputError
from placement.learn.choices import Choices
from placement.learn.encoders import ENCODERS, EncoderType, mlp
from placement.learn.groupers import GROUPERS
from placement.learn.heads import HEADS
from placement.learn.heads.common import Scene
from placement.learn.instance import Instance, feature_columns
from placement.learn.settings import Settings


class Samples(NamedTuple):
    placed: np.ndarray  # (samples, nodes) devices
    leader: np.ndarray  # (samples, nodes) the first node of each node's group
    start: np.ndarray  # (samples, nodes) the devices before any move
    choices: tuple[Choices, ...]


class Network(nn.Module):
    def __init__(self, settings: Settings, seed: int = 0, encoder: EncoderType | None = None) -> None:
        super().__init__()
        if encoder is None and settings.encoder not in ENCODERS:
            raise InputError(
                "this policy has an encoder of its author's; in Python, pass its class as encoder="
            )
        self.settings, width = settings, settings.width
        with torch.random.fork_rng(devices=[]):  # the caller's random state stays as it is
            torch.default_generator.manual_seed(seed % 2**63)
            self.embed = mlp(feature_columns(settings), width, width)
            self.encoder = (encoder or ENCODERS[settings.encoder])(width, settings.layers)
            self.norm = nn.LayerNorm(width)
            self.grouper = GROUPERS[settings.grouper](width)
            self.head = HEADS[settings.head](width)

    def forward(self, instance: Instance, samples: int, rng: np.random.Generator) -> Samples:
        def encode(x: Tensor) -> Tensor:
            return self.norm(self.encoder(x, instance.structure))

        inputs = self.embed(instance.features)
        z = encode(inputs)
        grouping = self.grouper(z, instance, samples, rng)
        if self.settings.head == "replay" or self.settings.credit == "moves":
            start = np.take_along_axis(instance.nodes.random_choices(rng, samples), grouping.leader, axis=1)
        else:
            start = np.broadcast_to(instance.nodes.home, grouping.leader.shape)
        devices = self.head(Scene(instance, inputs, z, encode, grouping, start, rng))
        return Samples(grouping.spread(devices.option), grouping.leader, start, (*grouping.choices, devices))
