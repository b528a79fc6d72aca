"""Groups of nodes for a batch of samples, and their pooled embeddings."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from placement.graphs.arrays import group_by
from placement.graphs.support.loops import compiled
from placement.learn.choices import Choices
from placement.learn.instance import Instance


class Grouping(NamedTuple):
    """A group that many samples share is pooled once, and has one row."""

    leader: np.ndarray  # (samples, nodes) the first node of each node's group
    slot: np.ndarray  # for each group of each sample, in order: sample * nodes + leader,
    row: np.ndarray  # and its row in the tables below
    first: np.ndarray  # (rows,) the leader
    seconds: np.ndarray  # (rows, devices)
    held_bytes: np.ndarray  # (rows,)
    pooled: Tensor  # (rows, width) the members' mean
    choices: tuple[Choices, ...]  # those that made the groups

    @property
    def row_of(self) -> np.ndarray:
        """(samples, nodes) the row of each node's group."""
        return self.spread(self.row)

    def spread(self, by_group: np.ndarray) -> np.ndarray:
        """(samples, nodes) from a value for each slot."""
        at_leaders = np.zeros(self.leader.shape, by_group.dtype)
        at_leaders.ravel()[self.slot] = by_group
        return np.take_along_axis(at_leaders, self.leader, axis=1)

    def turns(self) -> np.ndarray:
        """(samples, most groups): each sample's groups in order, as indices of `slot`, padded with -1."""
        sample = self.slot // self.leader.shape[1]
        turn = np.arange(len(sample)) - np.searchsorted(sample, sample)
        turns = np.full((len(self.leader), turn.max() + 1), -1)
        turns[sample, turn] = np.arange(len(sample))
        return turns


def group(instance: Instance, partner: np.ndarray, z: Tensor, *choices: Choices) -> Grouping:
    """The connected components of (samples, nodes) links to a partner. Kept-together nodes always join."""
    leader = np.empty(partner.shape, np.int64)
    _find_leaders(np.require(partner, np.int64, ["C", "W"]), instance.follows, leader)
    slot, row, ptr, members = _distinct_groups(leader)
    pooled = torch.nn.functional.embedding_bag(instance.tensor(members), z, instance.tensor(ptr[:-1]))
    seconds, held_bytes = (
        np.add.reduceat(x[members], ptr[:-1]) for x in (instance.seconds, instance.held_bytes)
    )
    return Grouping(leader, slot, row, members[ptr[:-1]], seconds, held_bytes, pooled, choices)


@lru_cache(16)
def _keys(count: int) -> np.ndarray:
    """A set of nodes is known by the sum of its members' random keys."""
    return np.random.default_rng(0).integers(2**63, size=count)


@compiled
def _find_leaders(partner: np.ndarray, follows: np.ndarray, leader: np.ndarray) -> None:
    """By union-find."""
    count = partner.shape[1]
    for sample in range(len(partner)):
        up = leader[sample]
        for node in range(count):
            up[node] = follows[node]
        for node in range(count):
            one, other = node, partner[sample, node]
            while up[one] != one:
                one = up[one]
            while up[other] != other:
                other = up[other]
            up[max(one, other)] = up[node] = min(one, other)
        for node in range(count):
            up[node] = up[up[node]]


def _distinct_groups(leader: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each group's slot and row, and the rows' members with pointers to them."""
    samples, count = leader.shape
    slot_of = (leader + count * np.arange(samples)[:, None]).ravel()
    slots, keys = np.flatnonzero(leader == np.arange(count)), np.zeros(leader.size, np.int64)
    np.add.at(keys, slot_of, np.tile(_keys(count), samples))
    distinct, rows = np.unique(keys[slots], return_inverse=True)
    shown, row_at = np.zeros(len(distinct), np.int64), np.full(leader.size, -1)
    shown[rows] = slots  # any one of a row's groups gives its members
    row_at[shown] = np.arange(len(distinct))
    members = np.flatnonzero(row_at[slot_of] >= 0)
    ptr, members = group_by(row_at[slot_of[members]], members % count, len(distinct))
    return slots, rows, ptr, members
