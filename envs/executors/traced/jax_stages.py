"""Running a plan in JAX: one jitted function a stage, and `device_put` between them.

Dispatch is asynchronous, so one thread starts all the stages and the devices overlap by themselves.
"""

import os
import pkgutil
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from placement.envs import hooks
from placement.envs.executors.interface import Runnable, Values
from placement.envs.executors.traced.stages import Boxes, Call, Site, Stages, TracedRunnable, check_process
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.plan import Plan
from placement.graphs.formats.traced.from_jax import settings
from placement.graphs.formats.traced.jax_devices import VARIABLE
from placement.graphs.formats.traced.program import TracedPiece, TracedProgram
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError

COMPILED_STAGES_KEPT = 512  # a search meets the same stages again and again


def devices_of(platform: str) -> list[Any]:
    try:
        return list(jax.local_devices(backend=platform))
    except RuntimeError:
        return []


def _resolve(device: Device) -> Any:
    target = device.target or jax.default_backend()
    if not (match := re.fullmatch(r"([a-z_]+)(?::(\d{1,6}))?", target.lower())):
        raise InputError(
            f"device {device.name!r}: a JAX target looks like 'cpu:1' or 'tpu:0', not {target!r}"
        )
    if device.cores or device.options:
        raise InputError(f"device {device.name!r}: a JAX device takes neither cores nor options")
    found, number = devices_of(match[1]), int(match[2] or 0)
    if number >= len(found):
        hint = f"; set {VARIABLE}={number + 1} before JAX starts" if match[1] == "cpu" and found else ""
        raise InputError(f"device {device.name!r} is {target}, and JAX has {len(found)} of that kind{hint}")
    return found[number]


def _sharding_on(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
    return make(device)


@cache
def _default_sharding() -> Any:
    return _sharding_on(jax.local_devices()[0])


def _put(values: Sequence[Any], sharding: Any) -> list[Any]:
    placed = list(values)
    if away := [i for i, value in enumerate(placed) if getattr(value, "sharding", None) != sharding]:
        for i, value in zip(away, jax.device_put([placed[i] for i in away], sharding), strict=True):
            placed[i] = value
    return placed


class JaxSite(Site):
    def __init__(self, device: Device, model: str, tuned: bool = True) -> None:
        self.name, self.device = device.name, _resolve(device)
        self._sharding = _sharding_on(self.device)
        self._model, self._jit = model, pkgutil.resolve_name(hooks.stage_jit) if tuned else jax.jit
        self.precision = {"cpu": "f32", "tpu": "bf16"}.get(self.device.platform, "tf32")  # of products
        self._compiled = lru_cache(COMPILED_STAGES_KEPT)(self._compile)

    def put(self, values: Sequence[Any]) -> list[Any]:
        return _put(values, self._sharding)

    def jitted(self, function: Callable[..., Any], suffix: str = "") -> Callable[..., Any]:
        """Naming the outputs' device also moves a stage that has no inputs."""

        def named(*values: Any) -> Any:
            return function(*values)

        named.__name__ = self._model + suffix  # what the tuner's records call it
        return self._jit(named, out_shardings=self._sharding)

    def compile(self, piece: TracedPiece) -> Call:
        return self._compiled(piece)

    def _compile(self, piece: TracedPiece) -> Call:
        count = len(piece.weights)
        stage = self.jitted(lambda *values: piece.run(self.device, values[:count], values[count:]), "_stage")
        return lambda weights, inputs: stage(*weights, *inputs)

    def wait(self, values: Sequence[Any]) -> None:
        for value in values:
            value.block_until_ready()


class _JaxRunnable(TracedRunnable):
    """Weights that are arguments may come with a request's inputs."""

    def __init__(self, program: TracedProgram) -> None:
        self.program = program
        self._held = {x.name: x.example for x in program.signature.leaves if x.name in program.weights}

    def changed_weights(self, inputs: Values) -> dict[str, Any]:
        """A JAX array cannot change, so its copy is kept while it is the same one. A NumPy array can."""
        changed = {
            name: inputs[name]
            for name, held in self._held.items()
            if name in inputs and (inputs[name] is not held or isinstance(held, np.ndarray))
        }
        self._held.update(changed)
        return changed

    def deliver(self, inputs: Values, outputs: Values) -> list[Any]:
        """On JAX's default device, since arrays on different devices cannot be used together."""
        return _put([outputs[name] for name in self.program.results], _default_sharding())

    def to_numpy(self, outputs: Values) -> dict[str, np.ndarray]:
        def plain(value: Any) -> np.ndarray:
            is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
            return np.asarray(jax.random.key_data(value) if is_key else value)

        return {name: plain(value) for name, value in outputs.items()}


class JaxStages(Stages, _JaxRunnable):
    def __init__(
        self, program: TracedProgram, plan: Plan, sites: dict[str, JaxSite], sequential: bool
    ) -> None:
        Stages.__init__(self, program, plan, sites, sequential)
        _JaxRunnable.__init__(self, program)

    def start(self, inputs: Values) -> Callable[[], Values]:
        check_process(self.process)
        if (now := settings()) != (traced := self.program.watch.settings):
            name = next(name for name in now if now[name] != traced[name])
            raise InputError(
                f"{name} was {traced[name]!r} when the function was placed, and is now {now[name]!r}; "
                "place it again, or set that inside the function"
            )
        self.program.watch.check()
        with self._turn:
            if changed := self.changed_weights(inputs):
                self.hold(changed)
            return super().start(inputs)

    def launch(self, boxes: Boxes) -> Callable[[], None]:
        for task in self.tasks:
            task.run(boxes)
            if self._sequential:
                jax.block_until_ready(list(boxes.values()))
        return lambda: self.sites[0].wait(list(boxes[None].values()))


class JaxWhole(_JaxRunnable):
    """The user's function under one `jit`."""

    def __init__(self, program: TracedProgram, site: JaxSite) -> None:
        super().__init__(program)
        self._site, self.precisions = site, {site.name: site.precision}
        self._turn, self._process = threading.Lock(), os.getpid()
        self._function = site.jitted(program.original)
        self._names = [leaf.name for leaf in program.signature.leaves if leaf.kind is not None]
        self._weights = dict(zip(self._held, site.put(list(self._held.values())), strict=True))

    def __call__(self, inputs: Values, /) -> Values:
        check_process(self._process)
        self.program.watch.check()
        with self._turn:  # another thread may bring other weights
            changed = self.changed_weights(inputs)
            self._weights.update(zip(changed, self._site.put(list(changed.values())), strict=True))
            given = [self._weights[name] if name in self._weights else inputs[name] for name in self._names]
        results = self._function(*self._site.put(given))
        self._site.wait(results)
        return dict(zip(self.program.results, results, strict=True))


class JaxExecutor:
    def __init__(self, graph: Graph, cluster: Cluster) -> None:
        self._program: TracedProgram = graph.source.model
        self._program.check_runnable()
        self._sequential = cluster.execution == "sequential"
        self.sites = {d.name: JaxSite(d, graph.name) for d in cluster.devices if d.backend == "jax"}

    def __call__(self, plan: Plan, /) -> Runnable:
        if len(plan.stages) == 1 and plan.stages[0].device in self.sites:
            return JaxWhole(self._program, self.sites[plan.stages[0].device])
        return JaxStages(self._program, plan, self.sites, self._sequential)

    def example_inputs(self, seed: int = 0, sizes: Mapping[str, int] | None = None) -> Values:
        """The user's own, on JAX's default device."""
        return self._examples

    @cached_property
    def _examples(self) -> Values:
        return jax.device_put(self._program.examples)
