from placement.envs.measure.limits import FIRST_SECONDS, TimeLimits
from tests.builders import plan_of


def test_a_slow_compilers_limit_follows_its_own_first_compile():
    limits, cpu, npu, both = (
        TimeLimits(),
        plan_of("cpu: a b"),
        plan_of("npu: a b"),
        plan_of("cpu: a", "npu: b"),
    )
    limits.record([cpu], 0.1)
    assert limits.of([cpu]) < 200 < FIRST_SECONDS == limits.of([npu]) == limits.of()
    limits.record([npu], 600)
    assert limits.of([cpu]) < 200 and 10 * 600 < limits.of([npu]) < limits.of([both])
