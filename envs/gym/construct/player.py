"""A small network that chooses a sweep's devices in compiled code, with no return to Python between steps.

It is the fast form of the schedule head's actor, and a test holds the two equal.
"""

import math

import numpy as np

from placement.envs.gym.construct.columns import describe
from placement.envs.gym.construct.state import Columns, Sweep, new_columns
from placement.envs.gym.construct.sweep import is_open_to
from placement.graphs.support.loops import inlined
from placement.graphs.support.structs import Struct

FORBIDDEN = -1e9  # the logit of an option that must not be drawn
UNDECIDED = -1


class PlayerWeights(Struct):
    """logit = linear . option + to_logit . relu(option @ from_option + step @ from_step + hidden)"""

    from_option: np.ndarray  # (option columns, units) float32
    from_step: np.ndarray  # (step columns, units)
    to_logit: np.ndarray  # (units,)
    linear: np.ndarray  # (groups, option columns)
    hidden: np.ndarray  # (groups, units)


class Player(Struct):
    """It plays one batch of episodes, and keeps the draws that a trainer needs."""

    weights: PlayerWeights
    leader: np.ndarray  # (samples, nodes) the first node of each node's group
    row_of: np.ndarray  # (samples, nodes) its group's row of the weights
    uniforms: np.ndarray  # (samples, steps) the random number of each draw
    temperature: float
    sure: float  # a draw at least this likely teaches nothing, and is not kept
    # Filled as it plays.
    device_of: np.ndarray  # (samples, nodes) by leader; UNDECIDED at first
    step_of: np.ndarray  # (samples, nodes) when each node was first offered; UNDECIDED at first
    count: np.ndarray  # (1,) of the kept draws
    draws: np.ndarray  # (draws, 2) for each: sample * nodes + node, and the device
    seen: Columns  # what each kept draw saw, and one more row for the draw in hand
    # Scratch space.
    logits: np.ndarray  # (devices,) float32
    units: np.ndarray  # (2, units) float32

    def kept(self) -> list[np.ndarray]:
        """The kept draws' slots and devices, and the options, steps and masks that they saw."""
        parts = *self.draws.T, self.seen.options, self.seen.ops, self.seen.mask
        return [part[: self.count[0]] for part in parts]


def new_player(
    weights: PlayerWeights,
    leader: np.ndarray,
    row_of: np.ndarray,
    uniforms: np.ndarray,
    devices: int,
    temperature: float,
    sure: float,
) -> Player:
    most = 1 + (uniforms.size if sure else 0)
    return Player(
        weights=weights,
        leader=np.ascontiguousarray(leader, np.int64),
        row_of=np.ascontiguousarray(row_of, np.int64),
        uniforms=uniforms,
        temperature=float(temperature),
        sure=float(sure),
        device_of=np.full(leader.shape, UNDECIDED),
        step_of=np.full(leader.shape, UNDECIDED),
        count=np.zeros(1, np.int64),
        draws=np.zeros((most, 2), np.int64),
        seen=new_columns(most, devices),
        logits=np.zeros(devices, np.float32),
        units=np.zeros((2, len(weights.to_logit)), np.float32),
    )


@inlined
def choose(s: Sweep, p: Player, sample: int, step: int, node: int) -> int:
    """A group's first op draws its device. Another draws again only if the mask forbids that device."""
    cursor, seen, draw = s.cursor[0], p.seen, p.count[0]
    leader, row = p.leader[sample, node], p.row_of[sample, node]
    here = p.device_of[sample, leader]
    if p.step_of[sample, node] == UNDECIDED:
        p.step_of[sample, node] = step
    if cursor.choices == 1:
        here = cursor.favourite
    elif here == UNDECIDED or not is_open_to(s, here):
        describe(s, seen, draw)
        _add_layer(seen.ops[draw], p.weights.from_step, p.weights.hidden[row], p.units[0])
        for device in range(len(p.logits)):
            is_open = seen.mask[draw, device]
            p.logits[device] = _logit(p, seen.options[draw, device], row) if is_open else FORBIDDEN
        here, chance = pick(p.logits, p.uniforms[sample, step], p.temperature)
        if chance < p.sure:
            p.draws[draw, 0], p.draws[draw, 1] = sample * p.leader.shape[1] + node, here
            p.count[0] += 1
    p.device_of[sample, leader] = here
    return here


@inlined(fastmath=True)
def _logit(p: Player, option: np.ndarray, row: int) -> np.float32:
    w = p.weights
    hidden, linear, logit = p.units[1], w.linear[row], np.float32(0)
    _add_layer(option, w.from_option, p.units[0], hidden)
    for i in range(len(option)):
        logit += linear[i] * option[i]
    for unit in range(len(hidden)):
        logit += w.to_logit[unit] * max(hidden[unit], np.float32(0))
    return logit


@inlined(fastmath=True)
def _add_layer(inputs: np.ndarray, weights: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """out = inputs @ weights + bias. The option's and the step's columns both come in multiples of four."""
    for unit in range(len(out)):
        out[unit] = bias[unit]
    for i in range(0, len(inputs), 4):
        a, b, c, d = inputs[i], inputs[i + 1], inputs[i + 2], inputs[i + 3]
        wa, wb, wc, wd = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        for unit in range(len(out)):
            out[unit] += a * wa[unit] + b * wb[unit] + c * wc[unit] + d * wd[unit]


@inlined
def pick(logits: np.ndarray, uniform: float, temperature: float) -> tuple[int, float]:
    """An index, and its probability at a temperature of 1. Rounding never leads to a forbidden one."""
    best = 0
    for option in range(len(logits)):
        if logits[option] > logits[best]:
            best = option
    picked, total, tempered = best, 0.0, 0.0
    for option in range(len(logits)):
        total += math.exp(logits[option] - logits[best])
        if temperature > 0:
            tempered += math.exp((logits[option] - logits[best]) / temperature)
    left = uniform * tempered
    for option in range(len(logits) if temperature > 0 else 0):
        left -= math.exp((logits[option] - logits[best]) / temperature)
        if left < 0:
            picked = option
            break
    return picked, math.exp(logits[picked] - logits[best]) / total
