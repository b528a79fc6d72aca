"""The execute worker's task: check candidates' outputs against the default's, and time them in turns."""

import random
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from placement.envs.measure.comparison import compare_outputs
from placement.envs.measure.timer import MIN_ROUNDS, time_calls, time_interleaved
from placement.graphs.support.errors import PlacementError
from placement.tune import xla
from placement.tune.inputs import from_bytes, random_inputs
from placement.tune.jobs.identity import Target
from placement.tune.jobs.program import Input
from placement.tune.jobs.stablehlo import as_text

EARLY_STOP_SLOWDOWN = 3
MATMUL_PRECISION = {"gpu": "tf32", "tpu": "bf16"}

TimingStatus = Literal["ok", "wrong", "error", "crash", "timeout"]


@dataclass(frozen=True)
class Timing:
    """One candidate against the default, from one interleaved run; or why there is no figure."""

    status: TimingStatus
    speedup: float = 0.0
    default_seconds: float = 0.0
    tuned_seconds: float = 0.0
    rounds: int = 0
    output_error: float = 0.0  # as a share of the tolerance
    error: str = ""
    details: str = ""

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass(frozen=True)
class Baseline:
    """All that a worker needs to run the default. It is sent once to each."""

    target: Target
    inputs: tuple[Input, ...]
    example: tuple[bytes, ...] | None
    module: bytes
    executable: bytes


class _LoadedBaseline:
    def __init__(self, baseline: Baseline) -> None:
        self.baseline = baseline
        text = as_text(baseline.module)
        self._precisions = [name for name in ("f16", "bf16") if f"x{name}>" in text]
        self._precisions.append(MATMUL_PRECISION.get(baseline.target.platform, "f32"))
        if baseline.example is None:
            choices = random_inputs(baseline.inputs)
        else:
            choices = iter([from_bytes(baseline.inputs, baseline.example)])
        tried = []
        for values in choices:
            self._inputs = xla.put(baseline.target, values)
            self.default = self.load(baseline.executable)
            self._expected = _named(self.default())
            tried.append((_finite_share(self._expected), self._inputs, self.default, self._expected))
            if tried[-1][0] == 1:
                break
        share, self._inputs, self.default, self._expected = max(tried, key=lambda attempt: attempt[0])
        if share == 0:
            raise PlacementError("it gives no finite output on these inputs, so no result could be checked")
        self._checksums = _checksums(self._inputs)

    def load(self, executable: bytes) -> Callable[[], list[Any]]:
        donated = [kind.donated for kind in self.baseline.inputs]
        run = xla.load(self.baseline.target, executable, self._inputs, donated)
        run()  # libraries make their buffers in the first call
        return run

    def is_intact(self) -> bool:
        """Miscompiled code can write over its inputs, and then every later candidate would look wrong."""
        return _checksums(self._inputs) == self._checksums

    def screen(self, run: Callable[[], list[Any]]) -> Timing:
        """Check the outputs, and take a rough time."""
        comparison = compare_outputs(_named(run()), self._expected, self._precisions)
        if not comparison.matches:
            name = comparison.mismatched[0]
            found = f"a share of {comparison.errors[name]:.3g}; {comparison.tolerances[name]:g} is allowed"
            return Timing("wrong", error=f"{name} differs from the default's by {found}")
        error = comparison.largest_error / comparison.tolerance
        (default,), (tuned,) = time_calls(self.default), time_calls(run)
        if tuned > EARLY_STOP_SLOWDOWN * default:  # one slow call may be an interruption, so try again
            tuned = min(tuned, *time_calls(run, least=2))
        return Timing("ok", default / tuned, default, tuned, 1, error)


def _named(outputs: Sequence[Any]) -> dict[str, np.ndarray]:
    return {f"output {position}": np.array(output) for position, output in enumerate(outputs)}


def _checksums(arrays: Sequence[Any]) -> list[int]:
    return [zlib.crc32(np.asarray(array).tobytes()) for array in arrays]


def _finite_share(outputs: dict[str, np.ndarray]) -> float:
    shares = [float(np.isfinite(output).mean()) for output in outputs.values() if output.size]
    return sum(shares) / len(shares) if shares else 0.0


def warm_up(platform: str) -> None:
    """Load JAX, and this module with it."""
    xla.find_target(platform)


_loaded: dict[str, _LoadedBaseline] = {}  # this worker's one program


def measure(
    key: str, baseline: Baseline | None, executables: Sequence[bytes], seconds: float, thorough: bool
) -> list[Timing] | None:
    """The candidates' timings, or None if this worker does not have the baseline yet and was sent none.

    Unless `thorough`, a candidate that is far too slow keeps its rough time.
    """
    if key not in _loaded:
        if baseline is None:
            return None
        _loaded.clear()
        _loaded[key] = _LoadedBaseline(baseline)
    reference = _loaded[key]
    # Where code and buffers land in memory changes times by a few percent, so load in a random order.
    codes = [reference.baseline.executable, *executables]
    loaded = {i: reference.load(codes[i]) for i in random.sample(range(len(codes)), len(codes))}
    control, *runs = (loaded[i] for i in range(len(codes)))
    timings = [reference.screen(run) for run in runs]
    if not reference.is_intact():
        _loaded.clear()
        if len(runs) == 1:
            return [Timing("wrong", error="it wrote over its inputs")]
        raise RuntimeError("a candidate wrote over the inputs")  # the caller tries each alone
    floor = 0 if thorough else 1 / EARLY_STOP_SLOWDOWN
    kept = [i for i, timing in enumerate(timings) if timing.ok and timing.speedup > floor]
    if kept:
        calls = [control, *(runs[i] for i in kept)]
        default, *others = time_interleaved(calls, seconds, MIN_ROUNDS if thorough else 3)
        for i, tuned in zip(kept, others, strict=True):
            figures = tuned.speedup_over(default), default.seconds, tuned.seconds, len(tuned.samples)
            timings[i] = Timing("ok", *figures, timings[i].output_error)
    return timings
