"""The head that builds a schedule in Construct-v0: a group's embedding weighs each device's row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from placement.envs.gym.construct.player import UNDECIDED, Player, PlayerWeights, new_player
from placement.envs.gym.construct.state import OP_COLUMNS, OPTION_COLUMNS
from placement.learn.choices import Choices, log_softmax, to_numpy
from placement.learn.heads.common import Context

UNITS = 32
GAIN = 8.0  # columns lie between -1 and 1, and choices must be able to grow sharp
RULE_WEIGHT = 2.0
GROUP_SCALE = 0.25


class ScheduleHead(nn.Module):
    """Before training it follows the classical rule, with some noise."""

    def __init__(self, width: int) -> None:
        super().__init__()
        outputs = len(OPTION_COLUMNS) + UNITS
        # Tanh, because ReLU units here can all fall silent, and then no gradient reaches the encoder again.
        self.by_group = nn.Sequential(
            nn.Linear(2 * width, 2 * width), nn.Tanh(), nn.Linear(2 * width, outputs)
        )
        self.from_option = nn.Parameter(torch.randn(len(OPTION_COLUMNS), UNITS) * 0.3)
        self.from_step = nn.Parameter(torch.randn(len(OP_COLUMNS), UNITS) * 0.3)
        self.to_logit = nn.Parameter(torch.randn(UNITS) * 0.01)
        self.linear = nn.Parameter(-RULE_WEIGHT * torch.tensor([name == "rule" for name in OPTION_COLUMNS]))
        for weights in self.by_group[-1].parameters():
            nn.init.zeros_(weights)

    def group_terms(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        linear, hidden = self.by_group(groups).split([len(OPTION_COLUMNS), UNITS], dim=1)
        return GAIN * (self.linear + GROUP_SCALE * linear), hidden

    def logits(self, linear: Tensor, hidden: Tensor, options: Tensor, step: Tensor) -> Tensor:
        units = torch.relu(options @ self.from_option + torch.addmm(hidden, step, self.from_step)[:, None])
        return (options * linear[:, None]).sum(dim=2) + units @ (GAIN * self.to_logit)

    def forward(self, groups: Tensor, options: Tensor, step: Tensor) -> Tensor:
        """(batch, devices) logits, from (batch, 2 * width) groups and the observation's columns."""
        return self.logits(*self.group_terms(groups), options, step)


class ConstructActor:
    """A group's first op draws its device. Another draws again only if the mask forbids that device."""

    def __init__(self, head: nn.Module, context: Context) -> None:
        self._head, self._context = head, context
        self._groups, self._row_of = context.describe_groups(), context.grouping.row_of
        self._uniforms = context.sampler.rng.random((len(self._row_of), context.instance.ops))
        self._device_of, self.step_of = np.full((2, *self._row_of.shape), UNDECIDED)
        self._step, self._width = 0, context.instance.seconds.shape[1]
        shapes = (), (), (self._width, len(OPTION_COLUMNS)), (len(OP_COLUMNS),), (self._width,)
        kinds = np.int64, np.int64, np.float32, np.float32, np.int8
        # Batches of slots, devices, options, steps and masks.
        self._kept = [[np.zeros((0, *shape), kind) for shape, kind in zip(shapes, kinds, strict=True)]]

    def _logits(self, rows: np.ndarray, options: np.ndarray, step: np.ndarray, mask: np.ndarray) -> Tensor:
        tensor = self._context.instance.tensor
        return self._head(self._groups.index_select(0, tensor(rows)), tensor(options), tensor(step))

    def _log_probs(
        self, slots: np.ndarray, options: np.ndarray, step: np.ndarray, mask: np.ndarray
    ) -> Tensor:
        logits = self._logits(self._row_of.ravel()[slots], options, step, mask)
        return log_softmax(logits, self._context.instance.tensor(mask > 0))

    def act(self, observation: Mapping[str, Any]) -> Any:
        node, mask = observation["node"], observation["action_mask"][:, : self._width]
        samples = np.arange(len(node))
        leader = self._context.grouping.leader[samples, node]
        first = self.step_of[samples, node]
        self.step_of[samples, node] = np.where(first == UNDECIDED, self._step, first)
        devices = np.where(mask.sum(axis=1) == 1, mask.argmax(axis=1), self._device_of[samples, leader])
        if len(free := np.flatnonzero((devices == UNDECIDED) | (mask[samples, devices] == 0))):
            slots = free * self.step_of.shape[1] + node[free]
            seen = observation["options"][free, : self._width], observation["step"][free], mask[free]
            with torch.no_grad():
                log_probs = self._log_probs(slots, *seen)
            rows = np.arange(len(free))
            drawn = devices[free] = self._context.sampler.draw(
                log_probs, rows, self._uniforms[free, self._step]
            )
            unsure = np.exp(to_numpy(log_probs)[rows, drawn]) < self._context.sure
            self._kept.append([part[unsure] for part in (slots, drawn, *seen)])
        self._device_of[samples, leader] = devices
        self._step += 1
        return devices

    def choices(self) -> Choices:
        slots, drawn, *seen = (
            self._kept[0] if len(self._kept) == 1 else map(np.concatenate, zip(*self._kept, strict=True))
        )
        return Choices(self._log_probs(slots, *seen), np.arange(len(slots)), drawn, slots)


class ScheduleActor(ConstructActor):
    """Where the environment allows it, its one action is a Player that makes the same draws far sooner."""

    _head: ScheduleHead

    def __init__(self, head: ScheduleHead, context: Context) -> None:
        super().__init__(head, context)
        self._terms = head.group_terms(self._groups)
        self._player: Player | None = None

    def _logits(self, rows: np.ndarray, options: np.ndarray, step: np.ndarray, mask: np.ndarray) -> Tensor:
        tensor = self._context.instance.tensor
        linear, hidden = (term.index_select(0, tensor(rows)) for term in self._terms)
        return self._head.logits(linear, hidden, tensor(options), tensor(step)) / self._context.sampler.heat

    def act(self, observation: Mapping[str, Any]) -> Any:
        head, context = self._head, self._context
        if not context.takes_player:
            return super().act(observation)
        (linear, hidden), heat = self._terms, context.sampler.heat
        weights = PlayerWeights(
            from_option=to_numpy(head.from_option),
            from_step=to_numpy(head.from_step),
            to_logit=to_numpy(GAIN * head.to_logit / heat),
            linear=to_numpy(linear / heat),
            hidden=to_numpy(hidden),
        )
        leader, temperature = context.grouping.leader, context.sampler.temperature
        self._player = new_player(
            weights, leader, self._row_of, self._uniforms, self._width, temperature, context.sure
        )
        self.step_of = self._player.step_of
        return self._player

    def choices(self) -> Choices:
        if self._player is not None:
            self._kept = [self._player.kept()]
        return super().choices()
