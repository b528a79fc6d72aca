"""The policy network: features, encoder, grouper and head."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from placement.envs.gym.construct.env import ConstructVectorEnv
from placement.graphs.support.errors import InputError
from placement.learn.choices import Sampler
from placement.learn.divergence import check_finite
from placement.learn.encoders import ENCODERS, PooledAttributes, mlp
from placement.learn.groupers import GROUPERS, CustomParse
from placement.learn.heads import ACTORS, HEADS
from placement.learn.heads.common import Actor, Context
from placement.learn.instance import CONTEXT_COLUMNS, Instance, feature_names
from placement.learn.settings import MethodSettings
from placement.learn.structure import Structure

PARTS = ("encoder", "grouper", "head")
Parts = Mapping[str, Callable[..., nn.Module]]  # the user's own classes, by part


class Encoding(NamedTuple):
    instance: Instance
    inputs: Tensor  # (nodes, width) before the encoder
    z: Tensor  # (nodes, width) after it


class PolicyNetwork(nn.Module):
    def __init__(self, settings: MethodSettings, seed: int = 0, parts: Parts | None = None) -> None:
        super().__init__()
        parts = parts or {}
        for part in PARTS:
            if getattr(settings, part) == "custom" and part not in parts:
                raise InputError(
                    f"this policy has its author's own {part}; in Python, pass its class as {part}="
                )
        self.settings, width = settings, settings.width
        own = {part: parts[part] for part in PARTS if getattr(settings, part) == "custom"}
        with torch.random.fork_rng(devices=[]):  # the caller's random state stays as it is
            torch.default_generator.manual_seed(seed % 2**63)
            self.embed = mlp(len(feature_names(settings)), width, width)
            self.encoder = (own.get("encoder") or ENCODERS[settings.encoder])(width, settings.layers)
            self.norm = nn.LayerNorm(width)
            self.grouper = (
                CustomParse(own["grouper"](width)) if "grouper" in own else GROUPERS[settings.grouper](width)
            )
            self.head = (own.get("head") or HEADS[settings.head])(width)
            self.embed_context = nn.Linear(CONTEXT_COLUMNS + len(settings.attributes), width, bias=False)

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def forward(self, instance: Instance) -> Encoding:
        inputs = self.embed[1:](self.embed[0](instance.features) + self.embed_context(instance.context))
        z = self._encode(inputs, instance.structure)
        z = self.norm(z - z.mean(dim=0) if self.settings.centred else z)
        check_finite(z, "the policy's embeddings")
        return Encoding(instance, inputs, z)

    def _encode(self, x: Tensor, graph: Structure) -> Tensor:
        """Many PyG layers take no batch axis, so a user's encoder gets a batch as one larger graph."""
        if self.settings.encoder == "custom" and x.dim() > 2:
            return self.encoder(x.flatten(0, 1), graph.repeated(len(x))).view_as(x)
        return self.encoder(x, graph)

    def start(
        self, encoding: Encoding, envs: VectorEnv, sampler: Sampler, sure: float
    ) -> tuple[Context, Actor]:
        """Group the nodes for a batch of episodes, and make its actor."""
        instance = encoding.instance

        def encode_at(x: Tensor, members: np.ndarray) -> Tensor:
            """(batch, width): each graph of a batch encoded, and averaged over its (nodes,) members."""
            if isinstance(self.encoder, PooledAttributes) and members.sum() == len(members):
                return self.norm(
                    self.encoder.at(x, instance.structure, instance.tensor(members.argmax(axis=1)))
                )
            mean = instance.tensor(members / members.sum(axis=1, keepdims=True))
            return (mean[:, None] @ self.norm(self._encode(x, instance.structure)))[:, 0]

        grouping = self.grouper(encoding.z, instance, envs.num_envs, sampler)
        # A wrapper or a subclass may change any step, so it must be given one action at a time.
        takes_player = type(envs) is ConstructVectorEnv
        context = Context(*encoding, encode_at, grouping, sampler, sure, takes_player)
        return context, ACTORS[self.settings.head](self.head, context)
