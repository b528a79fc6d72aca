"""The working arrays of one simulation, allocated once and reused."""

import math

import numpy as np

from placement.envs.problem.tables import Tables
from placement.envs.simulator.cost_model import requests_in_flight
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.structs import Struct

PADDING = 128  # elements, each of a byte or more


def private_zeros(shape: int | tuple[int, ...], dtype: type = np.float64) -> np.ndarray:
    """Zeros that share no cache line with another array, so that threads do not slow each other."""
    size = math.prod(shape) if isinstance(shape, tuple) else shape
    return np.zeros(size + 2 * PADDING, dtype)[PADDING:-PADDING].reshape(shape)


class State(Struct):
    # The plan.
    ops: np.ndarray  # (ops,) in plan order
    stage_ptr: np.ndarray  # stage -> its part of `ops`
    stage_device: np.ndarray
    stage_of: np.ndarray  # (ops,)
    # Its schedule.
    start: np.ndarray  # by stage
    end: np.ndarray
    arrival: np.ndarray  # (tensors, devices) when a copy is there; -1 if none is sent
    busy: np.ndarray  # (devices,)
    link_busy: np.ndarray  # (devices, devices)
    resident: np.ndarray  # (devices,) bytes of weights and state
    queued: np.ndarray  # (devices,) bytes of the other requests in flight; `peak` and `live` include them
    peak: np.ndarray  # (devices,) bytes
    live: np.ndarray  # (ops,) bytes of tensors on the op's device while it runs, in plan order
    # Which limits a placement could break.
    may_overflow: bool
    has_rules: bool  # op support, pins or groups
    # Scratch of the timing.
    device_free: np.ndarray
    link_free: np.ndarray
    seen_by: np.ndarray  # (tensors,) the last stage to read it
    waiting: np.ndarray  # tensors that wait for a link
    waiting_since: np.ndarray
    # Of the memory count.
    position: np.ndarray  # (ops,) the inverse of `ops`
    released: np.ndarray  # (ops,) in plan order
    holder: np.ndarray  # (devices, weights) the row's device where it holds the weight
    held: np.ndarray  # (devices,)
    first_held: np.ndarray  # (devices,) the span of one tensor
    last_held: np.ndarray
    # Of staging.
    by_device: np.ndarray  # (3, devices) int32
    by_op: np.ndarray  # (4, ops) int32
    # Of the single pass.
    was_sent: np.ndarray  # (tensors, devices)
    is_open: np.ndarray  # (devices,)
    open_start: np.ndarray  # (devices, 2)
    open_length: np.ndarray


def may_overflow(g: GraphArrays, t: Tables) -> bool:
    """Whether some device could not hold every weight and tensor at once."""
    if not t.has_memory_limit:
        return False
    tensors = g.tensor_bytes.sum() * requests_in_flight(t, t.lanes)
    return bool(g.weight_bytes.sum() + g.state_bytes.sum() + tensors > t.capacity.min())


def new_state(g: GraphArrays, t: Tables) -> State:
    ops, devices = t.seconds.shape
    tensors = len(g.producer)
    return State(
        ops=private_zeros(ops, np.int32),
        stage_ptr=private_zeros(ops + 1, np.int32),
        stage_device=private_zeros(ops, np.int32),
        stage_of=private_zeros(ops, np.int32),
        start=private_zeros(ops),
        end=private_zeros(ops),
        arrival=private_zeros((tensors, devices)),
        busy=private_zeros(devices),
        link_busy=private_zeros((devices, devices)),
        resident=private_zeros(devices),
        queued=private_zeros(devices),
        peak=private_zeros(devices),
        live=private_zeros(ops),
        may_overflow=may_overflow(g, t),
        has_rules=len(t.member_ptr) <= ops or not t.allowed.all(),
        device_free=private_zeros(devices),
        link_free=private_zeros((devices, devices)),
        seen_by=private_zeros(tensors, np.int32),
        waiting=private_zeros(tensors, np.int32),
        waiting_since=private_zeros(tensors),
        position=private_zeros(ops, np.int32),
        released=private_zeros(ops),
        holder=private_zeros((devices, len(g.weight_bytes)), np.int32),
        held=private_zeros(devices),
        first_held=private_zeros(devices, np.int32),
        last_held=private_zeros(devices, np.int32),
        by_device=private_zeros((3, devices), np.int32),
        by_op=private_zeros((4, ops), np.int32),
        was_sent=private_zeros((tensors, devices), np.bool_),
        is_open=private_zeros(devices, np.bool_),
        open_start=private_zeros((devices, 2)),
        open_length=private_zeros((devices, 2)),
    )
