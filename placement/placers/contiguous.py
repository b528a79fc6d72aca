"""The best split of one order of the ops into runs, a run to a device, by dynamic programming.

This is the linearised form of the program of Tarnawski et al. (NeurIPS 2020), for unequal devices.
"""

import numpy as np

from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.problem.tables import Tables
from placement.envs.simulator.cost_model import (
    bytes_over,
    claim_resident_bytes,
    copy_in_seconds,
    copy_out_seconds,
    queued_bytes,
    stage_peak_after,
    transfer_seconds,
)
from placement.envs.simulator.orders import block_order, fastest_seconds, mean_transfer_seconds
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.loops import compiled, inlined, sized
from placement.graphs.support.structs import Struct
from placement.placers.budget import Budget
from placement.placers.list_scheduling import or_packed

MAX_STATES = 128
MAX_CUTS = 400
OP_VISITS = 4e7  # for one table of costs; large graphs get fewer places to cut
MOST_ORDERS, OPS_IN_ALL_ORDERS = 16, 8000


def contiguous(problem: Problem, budget: Budget) -> Plan:
    """The best contiguous split of the depth-first order, and of a few random ones."""
    rng = np.random.default_rng(budget.seed)
    for attempt in range(int(np.clip(OPS_IN_ALL_ORDERS / len(problem.graph), 1, MOST_ORDERS))):
        if attempt and budget.exhausted:
            break
        if (found := split(problem, *block_order(problem, rng if attempt else None))) is not None:
            budget.evaluate(*found)
    return or_packed(problem, budget)


def split(problem: Problem, order: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Devices and order, or None if no split at these `cuts` fits."""
    t = problem.tables
    kinds = _kinds(problem)
    cuts = _cheap_cuts(problem, order, cuts, int(np.clip(OP_VISITS / len(order) / len(kinds), 48, MAX_CUTS)))
    visits = len(kinds) * len(cuts) * len(order) / 2
    costs = np.array([_run_costs(problem, order, cuts, kind[0], visits) for kind in kinds])
    steps, states = _steps(problem, kinds)
    runs = _best_runs(costs, steps, states, t.throughput and not t.sequential)
    if not runs:
        return None
    devices, unused = np.zeros(len(order), np.int32), [list(kind) for kind in kinds]
    for first, end, kind in reversed(runs):
        devices[order[cuts[first] : cuts[end]]] = unused[kind].pop(0)
    return devices, order


def _kinds(problem: Problem) -> list[list[int]]:
    """Devices that cost the same, the fastest kind first."""
    t = problem.tables
    kinds: dict[tuple, list[int]] = {}
    seconds = np.where(t.allowed, t.seconds, -1)
    for here in np.argsort(np.abs(seconds).sum(axis=0), kind="stable").tolist():
        facts = t.capacity[here], t.launch[here], here == t.host, len(problem.cluster.devices[here].cores)
        kinds.setdefault((seconds[:, here].tobytes(), *facts), []).append(here)
    return list(kinds.values())


def _steps(problem: Problem, kinds: list[list[int]]) -> tuple[np.ndarray, int]:
    """Rows of (state, kind, next state), each state before its successors. A state is the devices used."""
    t = problem.tables
    states: dict[frozenset[int], int] = {frozenset(): 0}
    queue, steps = list(states), []
    for used in queue:
        for number, kind in enumerate(kinds):
            here = next((device for device in kind if device not in used), None)
            if here is None or (
                t.throughput and used & set(t.rivals[t.rival_ptr[here] : t.rival_ptr[here + 1]])
            ):
                continue
            if used | {here} not in states:
                states[used | {here}] = len(states)
                queue.append(used | {here})
            steps.append((states[used], number, states[used | {here}]))
        if len(states) > MAX_STATES:  # too many kinds to try in every order: take the fastest first
            in_turn = [number for number, kind in enumerate(kinds) for _ in kind]
            return np.array([(i, number, i + 1) for i, number in enumerate(in_turn)]), len(in_turn) + 1
    return np.array(steps), len(states)


def _cheap_cuts(problem: Problem, order: np.ndarray, cuts: np.ndarray, most: int) -> np.ndarray:
    """From each stretch of equal work and weights, the cut that the least transfer time crosses."""
    if len(cuts) <= most:
        return cuts
    g = problem.graph.arrays
    position, last_read = np.argsort(order), np.zeros(len(g.producer), np.int64)
    np.maximum.at(last_read, g.inputs, np.repeat(position, np.diff(g.input_ptr)))
    sent = np.flatnonzero((g.producer >= 0) & (last_read > 0))
    seconds = mean_transfer_seconds(problem)[sent]
    change = np.bincount(position[g.producer[sent]] + 1, seconds, len(order) + 1)
    crossing = np.cumsum(change - np.bincount(last_read[sent] + 1, seconds, len(order) + 1))
    amounts = fastest_seconds(problem), g.op_weight_bytes + g.state_bytes, np.full(len(order), 1.0)
    passed = np.cumsum(sum(amount[order] / (amount.sum() or 1) for amount in amounts))
    inner = cuts[1:-1]
    stretch = (passed[inner - 1] / passed[-1] * most).astype(int)
    by_cost = np.lexsort((crossing[inner], stretch))
    chosen = inner[by_cost[np.unique(stretch[by_cost], return_index=True)[1]]]
    return np.array([0, *chosen, len(order)], np.int32)


class _Run(Struct):
    """The tensors and weights of a run of ops that grows from one cut."""

    seen: np.ndarray  # (tensors,) the cut of the last run to touch it
    holder: np.ndarray  # (weights,) likewise
    unread: np.ndarray  # (tensors,) its readers outside the run
    copy_out: np.ndarray  # (tensors,) what the run pays while it has such readers
    is_received: np.ndarray  # (tensors,) whether it comes from outside the run


def _run_costs(problem: Problem, order: np.ndarray, cuts: np.ndarray, here: int, steps: float) -> np.ndarray:
    """(cuts, cuts): what the run between two cuts takes on one device; inf where it may not go."""
    g, costs = problem.graph.arrays, np.full((len(cuts), len(cuts)), np.inf)
    tensors = len(g.producer)
    run = _Run(
        np.full(tensors, -1),
        np.full(len(g.weight_bytes), -1),
        np.zeros(tensors, np.int64),
        np.zeros(tensors),
        np.zeros(tensors, np.bool_),
    )
    sized(_fill_costs, steps)(g, problem.tables, run, order, cuts, here, costs)
    return costs


@compiled
def _fill_costs(
    g: GraphArrays, t: Tables, run: _Run, order: np.ndarray, cuts: np.ndarray, here: int, costs: np.ndarray
) -> None:
    overlaps = t.throughput and not (t.via_host or t.sequential)
    for first in range(len(cuts) - 1):
        seconds, receiving, resident, live, peak, end = t.launch[here], 0.0, 0.0, 0.0, 0.0, first + 1
        read = 0.0  # bytes that the run received, and no longer holds
        for at in range(cuts[first], len(order)):
            op = order[at]
            resident += claim_resident_bytes(g, run.holder, op, first)
            sending, made, unused = _add_outputs(g, t, run, op, here, first)
            arriving, received = _add_inputs(g, t, run, op, here, first)
            saved, freed, freed_received = _finish_inputs(g, run, op)
            seconds, receiving = seconds + t.seconds[op, here] + sending - saved, receiving + arriving
            peak = stage_peak_after(peak, live, made, received)
            live, read = live + made + received - unused - freed, read + freed_received
            if bytes_over(t, here, resident, peak) or not t.allowed[op, here]:
                break
            if at + 1 == cuts[end]:
                link_load = receiving if t.queues_links else 0.0
                costs[first, end] = max(seconds, link_load) if overlaps else seconds + receiving
                lanes = 1 if at + 1 - cuts[first] == len(order) else t.lanes
                if bytes_over(t, here, resident, peak + queued_bytes(t, lanes, live + read)):
                    costs[first, end] = np.inf
                end += 1


@inlined
def _add_outputs(
    g: GraphArrays, t: Tables, run: _Run, op: int, here: int, first: int
) -> tuple[float, float, float]:
    """The seconds to pass them on, their bytes, and the bytes of those that nothing needs."""
    seconds = made = unused = 0.0
    for i in range(g.output_ptr[op], g.output_ptr[op + 1]):
        tensor = g.outputs[i]
        run.seen[tensor], run.unread[tensor] = first, g.reader_ptr[tensor + 1] - g.reader_ptr[tensor]
        made, run.is_received[tensor] = made + g.tensor_bytes[tensor], False
        if run.unread[tensor]:
            run.copy_out[tensor] = t.cut_seconds[tensor] + copy_out_seconds(g, t, tensor, here)
            seconds += run.copy_out[tensor]
        elif not g.is_output[tensor]:
            unused += g.tensor_bytes[tensor]
    return seconds, made, unused


@inlined
def _add_inputs(g: GraphArrays, t: Tables, run: _Run, op: int, here: int, first: int) -> tuple[float, float]:
    """The seconds to receive those from outside the run, and their bytes."""
    source = (here + 1) % len(t.launch)  # the sender is not known yet, so any other device stands for it
    seconds = received = 0.0
    for i in range(g.input_ptr[op], g.input_ptr[op + 1]):
        tensor = g.inputs[i]
        if run.seen[tensor] != first:
            run.seen[tensor], run.unread[tensor] = first, g.reader_ptr[tensor + 1] - g.reader_ptr[tensor]
            run.copy_out[tensor], run.is_received[tensor] = 0.0, True
            received += g.tensor_bytes[tensor]
            if t.via_host:
                seconds += copy_in_seconds(g, t, tensor, here)
            elif g.producer[tensor] >= 0:
                seconds += transfer_seconds(g, t, tensor, source, here)
    return seconds, received


@inlined
def _finish_inputs(g: GraphArrays, run: _Run, op: int) -> tuple[float, float, float]:
    """The seconds and bytes saved on those that no later op reads, and of those bytes the received ones."""
    saved = freed = received = 0.0
    for i in range(g.input_ptr[op], g.input_ptr[op + 1]):
        tensor = g.inputs[i]
        run.unread[tensor] -= 1
        if run.unread[tensor] == 0:
            saved += run.copy_out[tensor]
            size = 0.0 if g.is_output[tensor] else g.tensor_bytes[tensor]
            freed, received = freed + size, received + size * run.is_received[tensor]
    return saved, freed, received


@compiled
def _fill_best(
    costs: np.ndarray, steps: np.ndarray, longest: bool, best: np.ndarray, came: np.ndarray
) -> None:
    """For each state and cut, the least cost of the ops before it, and the step and cut that gave it."""
    cuts = costs.shape[1]
    for step in range(len(steps)):
        state, kind, following = steps[step, 0], steps[step, 1], steps[step, 2]
        for first in range(cuts):
            so_far = best[state, first]
            for end in range(first + 1, cuts if so_far < np.inf else 0):
                cost = max(so_far, costs[kind, first, end]) if longest else so_far + costs[kind, first, end]
                if cost < best[following, end]:
                    best[following, end], came[following, end, 0], came[following, end, 1] = cost, step, first


def _best_runs(
    costs: np.ndarray, steps: np.ndarray, states: int, longest: bool
) -> list[tuple[int, int, int]]:
    """Runs as (first cut, end cut, kind), from last to first, with the least sum or the least longest."""
    cuts = costs.shape[1]
    best, came = np.full((states, cuts), np.inf), np.zeros((states, cuts, 2), np.int64)
    best[0, 0] = 0.0
    sized(_fill_best, len(steps) * cuts**2 / 16)(costs, steps, longest, best, came)
    state, end, runs = best[:, -1].argmin(), cuts - 1, []
    while end and best[state, end] < np.inf:
        step, first = came[state, end]
        runs.append((first, end, steps[step, 1]))
        state, end = steps[step, 0], first
    return runs
