"""The small rules of the cost model, each once. docs/formats.md states them in words.

timing.py and memory.py apply them to a whole plan, and define the right answer. The forms that speed needs
(one_pass.py, growing/ and the annealer's timeline) call the same rules, and tests hold them equal to it.

From Python, the rules of a transfer's time also take arrays, which broadcast.
"""

from typing import Any

import numpy as np

from placement.envs.problem.tables import Tables
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.loops import inlined
from placement.graphs.support.where import where


@inlined
def seconds_over_link(nbytes: Any, recorded: Any, latency: Any, seconds_per_byte: Any) -> Any:
    """A transfer's time. A `recorded` one replaces the link's, and is negative where there is none."""
    return where(recorded >= 0, recorded, latency + nbytes * seconds_per_byte)


@inlined
def transfer_seconds(g: GraphArrays, t: Tables, tensor: Any, source: Any, target: Any) -> Any:
    latency, seconds_per_byte = t.latency[source, target], t.seconds_per_byte[source, target]
    return seconds_over_link(g.tensor_bytes[tensor], t.copy_seconds[tensor], latency, seconds_per_byte)


@inlined
def copy_in_seconds(g: GraphArrays, t: Tables, tensor: Any, here: int) -> Any:
    """With transfers through the host, what a stage pays for a tensor that it reads from outside."""
    return transfer_seconds(g, t, tensor, t.host, here) if t.via_host and here != t.host else 0.0


@inlined
def copy_out_seconds(g: GraphArrays, t: Tables, tensor: Any, here: int) -> Any:
    """With transfers through the host, what a stage pays for a tensor of its own that is read outside."""
    return transfer_seconds(g, t, tensor, here, t.host) if t.via_host and here != t.host else 0.0


@inlined
def send(t: Tables, link_free: np.ndarray, link: Any, ready: float, seconds: float) -> float:
    """When a tensor arrives. It waits until `link_free[link]`, and the next one waits for it."""
    arrival = max(ready, link_free[link]) + seconds
    if t.queues_links:
        link_free[link] = arrival
    return arrival


@inlined
def stage_start(t: Tables, device_free: np.ndarray, here: int, ready: float) -> float:
    """A stage waits for its inputs to be `ready`, for its device, and for those that share a core with it."""
    start = ready if t.parallel[here] else max(ready, device_free[here])
    if len(t.rivals):
        for i in range(t.rival_ptr[here], t.rival_ptr[here + 1]):
            start = max(start, device_free[t.rivals[i]])
    return start


@inlined
def period_of(t: Tables, device_busy: np.ndarray, link_busy: np.ndarray, latency: float) -> float:
    """The time between results with many requests in flight: the load of the busiest device, core or link."""
    if t.sequential:
        return latency
    period = 0.0
    if t.queues_links:
        for load in link_busy.flat:
            period = max(period, load)
    for row in range(len(t.resources)):
        load = 0.0
        for device in range(len(device_busy)):
            if t.resources[row, device]:
                load += device_busy[device]
        period = max(period, load)
    return period


@inlined
def claim_resident_bytes(g: GraphArrays, holder: np.ndarray, op: int, owner: int) -> float:
    """An op's state, and its weights that `owner` does not hold yet. `holder` is (weights,), and updated."""
    size = g.state_bytes[op]
    for i in range(g.weight_ptr[op], g.weight_ptr[op + 1]):
        size += g.weight_bytes[g.weights[i]] * (holder[g.weights[i]] != owner)
        holder[g.weights[i]] = owner
    return size


@inlined
def stage_peak_after(peak: float, live: float, made: float, received: float) -> float:
    """A stage's peak of tensor bytes with one more op. What it receives is held from the stage's start."""
    return max(peak, live + made) + received


@inlined
def requests_in_flight(t: Tables, lanes: int) -> int:
    """As the runner keeps them: for each lane that the plan uses, one at work and one on its way."""
    return 2 * lanes if t.pipelines and lanes > 1 else 1


@inlined
def queued_bytes(t: Tables, lanes: int, border: float) -> float:
    """What the other requests in flight hold on a device while one runs there.

    Each has buffers of its own for the `border` bytes of tensors that enter or leave the device's stages. A
    form that does not know the whole plan yet passes `t.lanes`, which errs on the safe side.
    """
    return (requests_in_flight(t, lanes) - 1) * border


@inlined
def bytes_over(t: Tables, here: int, resident: float, peak: float) -> float:
    """By how much weights and state, with the tensors at their peak, exceed a device's memory."""
    return max(0.0, resident + peak - t.capacity[here])
