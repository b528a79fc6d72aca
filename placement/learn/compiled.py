"""Drawing from a distribution, and whole episodes of Construct-v0 under a small network, as kernels.

This is a fast path. A test holds it equal to stepping the environment.
"""

import math

import numpy as np

from placement.envs.gym.construct.columns import describe
from placement.envs.gym.construct.state import Columns, Sweep, new_columns
from placement.envs.gym.construct.sweep import advance, is_open_to
from placement.graphs.loops import compiled, inlined
from placement.graphs.struct_type import struct_at
from placement.graphs.structs import Struct

FORBIDDEN = -1e9  # a logit
UNDECIDED = -1


class HeadWeights(Struct):
    """logit = linear . option + to_logit . relu(option @ from_option + step @ from_step + hidden)"""

    from_option: np.ndarray  # (option columns, units) float32
    from_step: np.ndarray  # (step columns, units)
    to_logit: np.ndarray  # (units,)
    linear: np.ndarray  # (groups, option columns)
    hidden: np.ndarray  # (groups, units)
    scratch: np.ndarray  # (2, units)


class Walk(Struct):
    """What a policy keeps through one episode."""

    node_of: np.ndarray  # (ops,)
    leader: np.ndarray  # (samples, nodes) the first node of each node's group
    row_of: np.ndarray  # (samples, nodes) its group's row of the weights
    uniforms: np.ndarray  # (samples, steps)
    temperature: float
    sure: float  # a draw at least this likely teaches nothing, and is not recorded
    # Filled.
    device_of: np.ndarray  # (samples, nodes) by leader; UNDECIDED at first
    step_of: np.ndarray  # (samples, nodes) when each node was first offered; UNDECIDED at first
    estimates: np.ndarray  # (samples, steps)
    seen: Columns  # a row for each recorded draw, and one more
    draws: np.ndarray  # (draws, 2) each one's slot and device
    logits: np.ndarray  # (devices,) float32 scratch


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


@compiled
def pick_each(
    table: np.ndarray, rows: np.ndarray, uniforms: np.ndarray, temperature: float, out: np.ndarray
) -> None:
    for i in range(len(rows)):
        out[i] = pick(table[rows[i]], uniforms[i], temperature)[0]


@inlined(fastmath=True)
def _add_layer(inputs: np.ndarray, weights: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    for unit in range(len(out)):
        out[unit] = bias[unit]
    for i in range(0, len(inputs), 4):  # both kinds of row have a multiple of four columns
        a, b, c, d = inputs[i], inputs[i + 1], inputs[i + 2], inputs[i + 3]
        wa, wb, wc, wd = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        for unit in range(len(out)):
            out[unit] += a * wa[unit] + b * wb[unit] + c * wc[unit] + d * wd[unit]


@inlined(fastmath=True)
def _logit(w: HeadWeights, option: np.ndarray, row: int) -> np.float32:
    hidden, linear, logit = w.scratch[1], w.linear[row], np.float32(0)
    _add_layer(option, w.from_option, w.scratch[0], hidden)
    for i in range(len(option)):
        logit += linear[i] * option[i]
    for unit in range(len(hidden)):
        logit += w.to_logit[unit] * max(hidden[unit], np.float32(0))
    return logit


@inlined
def _play_episode(s: Sweep, w: HeadWeights, walk: Walk, sample: int, recorded: int) -> int:
    """Advance a sweep that has begun to its end. Returns the number of draws recorded, with the earlier ones.

    A group's first op draws its device. Another draws again only if the mask forbids that device.
    """
    cursor, seen = s.cursor[0], walk.seen
    for step in range(len(s.ops)):
        node = walk.node_of[cursor.op]
        leader, row = walk.leader[sample, node], walk.row_of[sample, node]
        here = walk.device_of[sample, leader]
        if walk.step_of[sample, node] == UNDECIDED:
            walk.step_of[sample, node] = step
        if cursor.choices == 1:
            here = cursor.favourite
        elif here == UNDECIDED or not is_open_to(s, here):
            describe(s, seen, recorded)
            _add_layer(seen.ops[recorded], w.from_step, w.hidden[row], w.scratch[0])
            for device in range(len(walk.logits)):
                is_open = seen.mask[recorded, device]
                walk.logits[device] = _logit(w, seen.options[recorded, device], row) if is_open else FORBIDDEN
            here, chance = pick(walk.logits, walk.uniforms[sample, step], walk.temperature)
            if chance < walk.sure:
                walk.draws[recorded, 0], walk.draws[recorded, 1] = sample * walk.leader.shape[1] + node, here
                recorded += 1
        walk.device_of[sample, leader] = here
        advance(s, here)
        walk.estimates[sample, step] = cursor.estimate
    return recorded


@compiled
def play_episodes(like: Sweep, addresses: np.ndarray, w: HeadWeights, walk: Walk) -> int:
    """Of the sweeps at these addresses. Returns the number of draws recorded."""
    recorded = 0
    for sample in range(len(addresses)):
        recorded = _play_episode(struct_at(like, addresses[sample]), w, walk, sample, recorded)
    return recorded


def new_walk(
    node_of: np.ndarray,
    leader: np.ndarray,
    row_of: np.ndarray,
    uniforms: np.ndarray,
    devices: int,
    temperature: float,
    sure: float,
) -> Walk:
    most = 1 + (uniforms.size if sure else 0)
    return Walk(
        node_of=np.ascontiguousarray(node_of, np.int64),
        leader=np.ascontiguousarray(leader, np.int64),
        row_of=np.ascontiguousarray(row_of, np.int64),
        uniforms=uniforms,
        temperature=float(temperature),
        sure=float(sure),
        device_of=np.full(leader.shape, UNDECIDED),
        step_of=np.full(leader.shape, UNDECIDED),
        estimates=np.zeros(uniforms.shape),
        seen=new_columns(most, devices),
        draws=np.zeros((most, 2), np.int64),
        logits=np.zeros(devices, np.float32),
    )
