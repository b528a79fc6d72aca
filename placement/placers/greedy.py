"""The loop under every list scheduler: take a ready op, and give it the best device that keeps the limits."""

from typing import NamedTuple

import numpy as np

from placement.envs.problem.problem import Problem
from placement.envs.simulator.growing import (
    Growing,
    directions,
    finish,
    new_growing,
    place,
    pop,
    push,
    reset,
    try_op,
)
from placement.envs.simulator.growing.state import STAGED, THROUGHPUT
from placement.graphs.support.loops import compiled, inlined, sized

NO_WISH = -1
EARLIEST_FINISH, EARLIEST_START, FILL_IN_TURN = range(3)
# EARLIEST_START chooses among this many of the most urgent ready ops, which keeps wide graphs linear.
READY_OPS_COMPARED = 32
GAPS_KEPT = 256  # idle spans remembered for each device
STEPS_PER_OPTION = 30


class Placed(NamedTuple):
    devices: np.ndarray
    order: np.ndarray
    fits: bool  # by the growing schedule's count of memory and stages, which errs on the safe side


def place_greedily(
    problem: Problem,
    priority: np.ndarray,
    rule: int = EARLIEST_FINISH,
    wish: np.ndarray | None = None,
    queued_links: bool = False,
    fill_gaps: bool = False,
) -> Placed:
    """Ready ops go by falling `priority`. An op gets its `wish` where that fits, and else follows `rule`.

    With `fill_gaps` an op may take idle time before ops placed earlier, which the memory count does not see.
    """
    s = new_growing(problem, directions(problem)[0], gaps=GAPS_KEPT * fill_gaps, queues_links=queued_links)
    if s.regime == THROUGHPUT:  # these rules shorten one request, whatever the objective
        s = s._replace(regime=STAGED)
    wish = np.full(len(priority), NO_WISH, np.int32) if wish is None else np.array(wish, np.int32)
    compared = np.zeros(READY_OPS_COMPARED if rule == EARLIEST_START else 1, np.int64)
    steps = problem.seconds.size * STEPS_PER_OPTION * min(len(compared), 4)
    sized(_place_all, steps)(s, np.array(priority, np.float64), rule, wish, compared)
    return Placed(s.placement, s.order, bool(s.totals[0].fits))


@inlined
def _preference(s: Growing, op: int, here: int, rule: int, previous: int) -> float:
    if rule == FILL_IN_TURN:
        return 0.0 if here == previous and not s.t.parallel[here] else 1.0 + s.t.seconds[op, here]
    return s.options[here].start if rule == EARLIEST_START else s.options[here].finish


@compiled
def _place_all(s: Growing, priority: np.ndarray, rule: int, wish: np.ndarray, compared: np.ndarray) -> None:
    reset(s)
    count, device = 0, NO_WISH
    for _ in range(len(s.ops)):
        for i in range(s.totals[0].released):
            push(s, s.released[i], priority[s.released[i]], s.released[i])
        while s.totals[0].waiting and count < len(compared):
            compared[count] = pop(s)
            count += 1
        best, chosen, previous = (np.inf, np.inf, np.inf, np.inf), 0, device
        for i in range(count):
            op = compared[i]
            least = try_op(s, op)
            for here in range(len(s.devices)):
                if s.options[here].excess == least:
                    unwished = 0.0 if here == wish[op] else 1.0
                    key = (least, unwished, _preference(s, op, here, rule, previous), s.options[here].finish)
                    if key < best:
                        best, chosen, device = key, i, here
        op = compared[chosen]
        count -= 1
        if chosen != count:
            compared[chosen] = compared[count]
            try_op(s, op)
        place(s, op, device)
    finish(s)
