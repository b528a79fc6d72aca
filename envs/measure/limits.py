"""How long a worker may take before it counts as hung."""

from collections.abc import Sequence

from placement.envs.problem.plan import Plan

FIRST_SECONDS = 1800.0  # nothing is known of a device's first compile, and a GPU's or NPU's can take minutes
LEAST_SECONDS = 120.0
PATIENCE = 30  # later work has hung once it takes this many times as long as the longest before it


class TimeLimits:
    """One model's limits. Each device's follows its own first compile, and not a quicker device's."""

    def __init__(self) -> None:
        self._longest: dict[str, float] = {}

    def of(self, plans: Sequence[Plan] = ()) -> float:
        """Seconds to compile and run one of these plans; with none, for work that nothing is known of."""
        devices = {stage.device for plan in plans for stage in plan.stages}
        if not devices:
            return FIRST_SECONDS
        return sum(
            LEAST_SECONDS + PATIENCE * self._longest[name] if name in self._longest else FIRST_SECONDS
            for name in devices
        )

    def record(self, plans: Sequence[Plan], seconds: float) -> None:
        """These plans were compiled and run in that time."""
        for name in {stage.device for plan in plans for stage in plan.stages}:
            self._longest[name] = max(self._longest.get(name, 0.0), seconds)
