"""The whole cost model as constraints. Its solutions are plans, with any stages in any order."""

import math
from itertools import combinations, permutations, product
from typing import Any

import numpy as np
from ortools.sat.python import cp_model

from placement.envs.problem.plan import Plan, Stage
from placement.envs.problem.problem import Problem
from placement.envs.simulator.cost_model import (
    copy_in_seconds,
    copy_out_seconds,
    requests_in_flight,
    transfer_seconds,
)

TICKS = 10**8  # in the slowest plan there could be


class GapWatcher(cp_model.CpSolverSolutionCallback):
    """Says how far the solver is from a proof."""

    best, bound = math.inf, 0.0

    def on_solution_callback(self) -> None:
        self.best = self.objective_value

    def on_bound(self, bound: float) -> None:
        self.bound = bound

    @property
    def status(self) -> str:
        if self.best == math.inf:
            return "no plan yet"
        return f"the bound has reached {self.bound / (self.best or 1):.1%} of the best plan"


class PlanModel:
    """Each op has a device and a position. Two ops share a stage, or one is in an earlier stage."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.g, self.t = problem, problem.graph.arrays, problem.tables
        self.model = m = cp_model.CpModel()
        self.ops, self.devices = range(len(problem.graph)), range(len(problem.cluster))
        g, t = self.g, self.t
        self.readers = [g.readers[a:b].tolist() for a, b in zip(g.reader_ptr, g.reader_ptr[1:], strict=False)]
        self.makers: list[int] = g.producer.tolist()
        ends = range(len(t.latency))
        self.transfer = transfer_seconds(g, t, *np.ix_(range(len(g.producer)), ends, ends))
        slowest = np.where(t.allowed, t.seconds + t.launch, 0).max(axis=1).sum() + t.cut_seconds.sum()
        slowest += self.transfer.max(axis=(1, 2), initial=0) @ (np.diff(g.reader_ptr) + 1)
        self.tick = (slowest or 1.0) / TICKS
        self.horizon = 2 * TICKS
        self.goal = m.new_int_var(0, self.horizon, "")

        self._place()
        self._add_work()
        self._add_transfers()
        if t.has_memory_limit:
            self._limit_memory()
        if t.sequential:
            m.add(self.goal >= sum(self.load) + sum(self.link_load.values()))
        else:
            for row in t.resources & (t.throughput | ~t.parallel):
                m.add(self.goal >= sum(self.load[d] for d in np.flatnonzero(row)))
            for load in self.link_load.values() if t.queues_links else ():
                m.add(self.goal >= load)
            if not t.throughput:
                self._schedule()
        m.minimize(self.goal)

    def plan(self, solver: cp_model.CpSolver) -> Plan:
        stages: dict[tuple[int, int], list[str]] = {}
        for op in sorted(self.ops, key=lambda op: solver.value(self.position[op])):
            key = solver.value(self.first[op]), solver.value(self.device[op])
            stages.setdefault(key, []).append(self.problem.graph.ops[op].name)
        return Plan([Stage(self.problem.cluster.names[d], tuple(ops)) for (_, d), ops in stages.items()])

    def proven_seconds(self, solver: cp_model.CpSolver) -> float:
        return solver.best_objective_bound * self.tick

    def _ticks(self, seconds: float) -> int:
        return math.floor(seconds / self.tick)  # downwards, so that the bound holds

    def _if(self, *conditions: Any) -> Any:
        """True exactly when all the conditions are."""
        result = self.model.new_bool_var("")
        self.model.add_bool_and(conditions).only_enforce_if(result)
        self.model.add_bool_or([result, *(~condition for condition in conditions)])
        return result

    def _unless_all(self, conditions: list[Any]) -> Any:
        return ~self._if(*conditions)

    def _ints(self, most: int) -> list[cp_model.IntVar]:
        return [self.model.new_int_var(0, most, "") for _ in self.ops]

    def _place(self) -> None:
        m, t = self.model, self.t
        self.on = [[m.new_int_var(0, int(t.allowed[op, d]), "") for d in self.devices] for op in self.ops]
        self.device = self._ints(len(self.devices) - 1)
        self.position, self.first, self.last = (self._ints(len(self.ops) - 1) for _ in range(3))
        m.add_all_different(self.position)
        for op in self.ops:
            m.add_exactly_one(self.on[op])
            m.add(self.device[op] == sum(d * self.on[op][d] for d in self.devices))
            m.add(self.device[op] == self.device[t.members[t.member_ptr[t.group[op]]]])
            m.add(self.first[op] <= self.position[op])
            m.add(self.position[op] <= self.last[op])
        self.reaches = np.eye(len(self.ops), dtype=np.bool_)
        for parent, child in self.g.edges.T.tolist():
            m.add(self.position[parent] < self.position[child])
            self.reaches[:, child] |= self.reaches[:, parent]

        self.before = {
            (u, v): m.new_int_var(0, int(not self.reaches[v, u]), "") for u, v in permutations(self.ops, 2)
        }
        self.same = {}
        for u, v in combinations(self.ops, 2):
            same = self.same[u, v] = self.same[v, u] = m.new_bool_var("")
            m.add_exactly_one(same, self.before[u, v], self.before[v, u])
            for values in (self.first, self.last, self.device):
                m.add(values[u] == values[v]).only_enforce_if(same)
        for (u, v), before in self.before.items():
            m.add(self.last[u] < self.first[v]).only_enforce_if(before)
        # A stage's launch is charged to its op of lowest number, which is one that no other there feeds.
        self.leads = [
            [self._if(self.on[v][d], *(~self.same[u, v] for u in range(v))) for d in self.devices]
            for v in self.ops
        ]
        for d in np.flatnonzero(t.max_stages < len(self.ops)):
            m.add(sum(leads[d] for leads in self.leads) <= int(t.max_stages[d]))

    def _add_work(self) -> None:
        """`work[op][device]`: an op's time, with its share of its stage's launch, cuts and host copies."""
        g, t = self.g, self.t
        self.work: list[list[Any]] = [
            [
                self._ticks(t.seconds[op, d]) * self.on[op][d] + self._ticks(t.launch[d]) * self.leads[op][d]
                if t.allowed[op, d]
                else 0
                for d in self.devices
            ]
            for op in self.ops
        ]
        for (tensor, readers), d in product(enumerate(self.readers), self.devices):
            maker, entering = self.makers[tensor], copy_in_seconds(g, t, tensor, d)
            leaving = t.cut_seconds[tensor] + copy_out_seconds(g, t, tensor, d)
            if maker >= 0 and readers and leaving:
                leaves = self._unless_all([self.same[maker, reader] for reader in readers])
                self.work[maker][d] += self._ticks(leaving) * self._if(self.on[maker][d], leaves)
            for turn, reader in enumerate(readers if entering else ()):
                apart = [~self.same[other, reader] for other in (maker, *readers[:turn]) if other >= 0]
                self.work[reader][d] += self._ticks(entering) * self._if(self.on[reader][d], *apart)
        self.load = [sum(work[d] for work in self.work) for d in self.devices]

    def _add_transfers(self) -> None:
        """`sent[source, target][tensor]`: whether the tensor takes that link."""
        self.read_on = [
            [self._unless_all([~self.on[reader][d] for reader in readers]) for d in self.devices]
            for readers in self.readers
        ]
        passed = [tensor for tensor, maker in enumerate(self.makers) if maker >= 0 and self.readers[tensor]]
        self.sent = {
            (a, b): {x: self._if(self.on[self.makers[x]][a], self.read_on[x][b]) for x in passed}
            for a, b in (() if self.t.via_host else permutations(self.devices, 2))
        }
        self.link_load = {
            link: sum(self._ticks(self.transfer[x, *link]) * sent for x, sent in tensors.items())
            for link, tensors in self.sent.items()
        }

    def _schedule(self) -> None:
        m, t = self.model, self.t
        start, end, op_start, op_end, length = (self._ints(self.horizon) for _ in range(5))
        for op in self.ops:
            m.add(length[op] == sum(self.work[op]))
            m.add(op_start[op] + length[op] == op_end[op])
            m.add(start[op] <= op_start[op])
            m.add(op_end[op] <= end[op])
            m.add(end[op] <= self.goal)
        for u, v in combinations(self.ops, 2):
            m.add(start[u] == start[v]).only_enforce_if(self.same[u, v])
            m.add(end[u] == end[v]).only_enforce_if(self.same[u, v])
            m.add(op_end[u] <= op_start[v]).only_enforce_if([] if self.reaches[u, v] else [self.same[u, v]])
        take_turns = (t.resources.T @ t.resources) & ~np.diag(t.parallel)
        for (u, v), before in self.before.items():
            if self.reaches[u, v]:
                m.add(end[u] <= start[v]).only_enforce_if(before)
            elif not self.reaches[v, u]:
                for a, b in np.argwhere(take_turns):
                    m.add(end[u] <= start[v]).only_enforce_if(before, self.on[u][a], self.on[v][b])
        for d in np.flatnonzero(~t.parallel):  # implied, and a great help to the solver
            spans = zip(op_start, length, op_end, (on[d] for on in self.on), strict=True)
            m.add_no_overlap(m.new_optional_interval_var(*span, "") for span in spans)
        for target in () if t.via_host else self.devices:
            self._queue_transfers(target, start, end)

    def _queue_transfers(self, target: int, start: list[cp_model.IntVar], end: list[cp_model.IntVar]) -> None:
        """A link serves the earlier stage first, and within a stage the tensor that was produced first."""
        m, count = self.model, len(self.ops)
        links = [link for link in self.sent if link[1] == target]
        tensors = list(self.sent[links[0]]) if links else []
        leaves, arrives = ({x: m.new_int_var(0, self.horizon, "") for x in tensors} for _ in range(2))
        turn = {}
        for x in tensors:
            needed = m.new_int_var(0, 2 * count, "")
            m.add_min_equality(
                needed, [self.first[r] + count * (1 - self.on[r][target]) for r in self.readers[x]]
            )
            turn[x] = needed
            m.add(leaves[x] >= end[self.makers[x]])
            for link in links:
                sent = self.sent[link][x]
                m.add(arrives[x] == leaves[x] + self._ticks(self.transfer[x, *link])).only_enforce_if(sent)
                for reader in self.readers[x]:
                    m.add(start[reader] >= arrives[x]).only_enforce_if(sent, self.on[reader][target])
        for x, y in combinations(tensors, 2) if self.t.queues_links else ():
            x_first = m.new_bool_var("")
            for link in links:
                both = self.sent[link][x], self.sent[link][y]
                for one, other, chosen in ((x, y, x_first), (y, x, ~x_first)):
                    # Within one stage the rule's order is also the best one, so the solver may choose.
                    m.add(turn[one] <= turn[other]).only_enforce_if(chosen, *both)
                    m.add(arrives[one] <= leaves[other]).only_enforce_if(chosen, *both)

    def _other_requests(self) -> cp_model.IntVar:
        """Those in flight beside the one that a device runs."""
        m, t = self.model, self.t
        used = [
            self._unless_all([~on[d] for on in self.on for d in np.flatnonzero(t.lane == lane)])
            for lane in np.unique(t.lane)
        ]
        counts = [requests_in_flight(t, lanes) - 1 for lanes in range(len(used) + 1)]
        lanes, others = m.new_int_var(1, len(used), ""), m.new_int_var(0, max(counts), "")
        m.add(lanes == sum(used))
        m.add_element(lanes, counts, others)
        return others

    def _queued_bytes(self, d: int, others: cp_model.IntVar) -> Any:
        m, g, sizes = self.model, self.g, []
        for x in np.flatnonzero(g.tensor_bytes):
            maker, readers = self.makers[x], self.readers[x]
            copies = m.new_int_var(0, requests_in_flight(self.t, self.t.lanes), "")
            is_end = maker < 0 or g.is_output[x]
            for crosses in [[]] if is_end else [[~self.same[maker, reader]] for reader in readers]:
                for op in (*readers, *[maker] * (maker >= 0)):
                    m.add(copies >= others).only_enforce_if(self.on[op][d], *crosses)
            sizes.append(int(g.tensor_bytes[x]) * copies)
        return sum(sizes)

    def _limit_memory(self) -> None:
        m, g, count = self.model, self.g, len(self.ops)
        users = [
            np.repeat(self.ops, np.diff(g.weight_ptr))[g.weights == w] for w in range(len(g.weight_bytes))
        ]
        others = self._other_requests() if self.t.pipelines else None
        for d in np.flatnonzero(self.t.capacity < 2**60):
            resident = sum(int(g.state_bytes[op]) * self.on[op][d] for op in self.ops)
            for size, ops in zip(g.weight_bytes, users, strict=True):
                resident += int(size) * self._unless_all([~self.on[op][d] for op in ops])
            if others is not None:
                resident += self._queued_bytes(int(d), others)
            room = m.new_int_var(0, int(self.t.capacity[d]), "")
            m.add(room + resident == int(self.t.capacity[d]))
            spans, tensors = [], np.flatnonzero(g.tensor_bytes)
            for x in tensors:
                maker, readers, held = self.makers[x], self.readers[x], m.new_bool_var("")
                born, length, gone = (m.new_int_var(0, count, "") for _ in range(3))
                m.add_implication(self.read_on[x][d], held)
                received = [~self.on[maker][d]] if maker >= 0 else []
                for reader in readers:
                    m.add(born <= self.first[reader]).only_enforce_if(self.on[reader][d], *received)
                    m.add(gone > self.position[reader]).only_enforce_if(self.on[reader][d])
                if maker >= 0:
                    home = self.on[maker][d]
                    m.add_implication(home, held)
                    m.add(born <= self.position[maker]).only_enforce_if(home)
                    m.add(gone > (self.last if g.is_output[x] else self.position)[maker]).only_enforce_if(
                        home
                    )
                    for reader in readers:
                        m.add(gone > self.last[maker]).only_enforce_if(home, ~self.on[reader][d])
                spans.append(m.new_optional_interval_var(born, length, gone, held, ""))
            m.add_cumulative(spans, [int(size) for size in g.tensor_bytes[tensors]], room)
