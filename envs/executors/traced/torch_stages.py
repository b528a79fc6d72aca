"""Running a plan in PyTorch: a thread for each device runs its stages in order.

Kernels release the GIL, so the devices overlap. A GPU's thread only queues work: stages on the default
stream, copies on streams of their own, and events between them.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from placement.envs.executors.cores import check_cores, mask_of, thread_count
from placement.envs.executors.interface import Runnable, Values
from placement.envs.executors.runner.cores import pin
from placement.envs.executors.runner.routes import ONE_LANE
from placement.envs.executors.runner.scheduler import awaited_by
from placement.envs.executors.traced.stages import (
    Boxes,
    Call,
    Result,
    Site,
    Stages,
    Task,
    TracedRunnable,
    check_process,
)
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.plan import Plan
from placement.graphs.formats.traced.program import TracedPiece, TracedProgram
from placement.graphs.formats.traced.torch_watch import autocasts, check_global_hooks
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError

SAMPLED = 16  # values of each copied weight that every call compares


def _resolve(device: Device) -> torch.device:
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d{1,2}))?", (device.target or "cpu").lower())):
        raise InputError(
            f"device {device.name!r}: a PyTorch target is 'cpu' or 'cuda:N', not {device.target!r}"
        )
    if device.options:
        raise InputError(f"device {device.name!r}: a PyTorch device takes no options")
    if match[0] == "cpu":
        return torch.device("cpu")
    if (number := int(match[1] or 0)) >= (count := torch.cuda.device_count()):
        raise InputError(f"device {device.name!r} is cuda:{number}, and PyTorch sees {count} GPUs here")
    return torch.device("cuda", number)


def _start_thread(device: Device) -> None:
    torch.set_grad_enabled(False)
    if threads := thread_count(device):
        torch.get_num_threads()  # else the first op would put this thread back to the process's count
        torch.set_num_threads(threads)
        pin(mask_of(device))


def _autocast(types: Mapping[str, torch.dtype], work: Callable[[], Result]) -> Result:
    with contextlib.ExitStack() as stack:
        for kind, dtype in types.items():
            stack.enter_context(torch.autocast(kind, dtype))
        return work()


class TorchSite(Site):
    cores: set[int]

    def __init__(self, device: Device) -> None:
        check_cores(device)
        self.name, self.device, self.cores = device.name, _resolve(device), set(device.cores)
        self._described, self._is_part_of_cpu = device, thread_count(device) is not None
        self.precision = "f32" if self.device.type == "cpu" else "tf32"  # cuDNN's default for convolutions
        self._copy_streams: dict[torch.device, list[Any]] = {}  # by the device that the copies come from

    @cached_property
    def thread(self) -> ThreadPoolExecutor:
        """It ends when this site is collected."""
        before = torch.get_num_threads()
        thread = ThreadPoolExecutor(1, f"placement-{self.name}")
        thread.submit(_start_thread, self._described).result()
        torch.set_num_threads(before)  # it is also the default for threads that start later
        return thread

    def call(self, work: Callable[[], Result]) -> Result:
        if self._is_part_of_cpu:
            return self.thread.submit(_autocast, autocasts(), work).result()
        with torch.no_grad():
            return work()

    def put(self, values: Sequence[Any]) -> list[Any]:
        tensors = [_from_numpy(x) if isinstance(x, np.ndarray) else x for x in values]
        return [x.to(self.device) if isinstance(x, torch.Tensor) else x for x in tensors]

    def receive(self, value: Any, ready: Any) -> Any:
        """The value on this device, for this thread's next stage. `ready` is its maker's event, on a GPU.

        `Tensor.to` queues behind everything on both devices' current streams, so those are swapped out.
        """
        value = _from_numpy(value) if isinstance(value, np.ndarray) else value
        if not isinstance(value, torch.Tensor):
            return value
        if value.device == self.device:
            if ready is not None and self.device.type == "cuda":
                torch.cuda.current_stream(self.device).wait_event(ready)
            return value
        if value.device not in self._copy_streams:
            gpus = [device for device in (value.device, self.device) if device.type == "cuda"]
            self._copy_streams[value.device] = list(map(torch.cuda.Stream, gpus))
        streams = self._copy_streams[value.device]
        between_gpus = len(streams) == 2  # with the host at one end, only this thread waits
        with contextlib.ExitStack() as swapped:
            for stream in streams:
                swapped.enter_context(torch.cuda.stream(stream))
            if ready is not None:
                streams[0].wait_event(ready)
            copy = value.to(self.device, non_blocking=between_gpus)
        # record_stream keeps the allocator from reusing memory that another stream still reads.
        if between_gpus:
            value.record_stream(streams[0])
        if self.device.type == "cuda":
            compute = torch.cuda.current_stream(self.device)
            compute.wait_stream(streams[-1])
            copy.record_stream(compute)
        return copy

    def compile(self, piece: TracedPiece) -> Call:
        return partial(piece.run, self.device)

    def wait(self, values: Sequence[Any]) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def keep(self, value: Any) -> Any:
        return value.detach().clone()


def _event_on(device: Any) -> Any:
    """It fires when what this thread has queued there is done. None on the CPU, where it is done already."""
    is_gpu = getattr(device, "type", None) == "cuda"
    return torch.cuda.current_stream(device).record_event() if is_gpu else None


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.name.startswith(("bfloat", "float8")):  # PyTorch does not know NumPy's versions of them
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def _to_numpy(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if (name := str(value.dtype).removeprefix("torch.")).startswith(("bfloat", "float8")):
        import ml_dtypes

        return value.float().numpy(force=True).astype(getattr(ml_dtypes, name))
    return value.numpy(force=True)


def check_splittable(program: TracedProgram) -> None:
    """Raises InputError unless the trace does what a call of the module would do now."""
    if program.effects:
        raise InputError(
            f"each call of the module {' and '.join(program.effects[:3])}, which a split model cannot do; "
            "keep state in a buffer, draw with torch, and fill any cache by calling the module first"
        )
    check_global_hooks()
    program.watch.check()


class _Samples:
    """A write through `.data` or NumPy leaves a tensor's version as it was, and shows only in its values."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._views: dict[Any, list[torch.Tensor]] = {}
        for x in tensors:
            if x.layout == torch.strided and x.numel() and not x.is_quantized:
                span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
                count = min(SAMPLED, span)
                view = x.as_strided((count,), (max(1, (span - 1) // max(1, count - 1)),))
                self._views.setdefault((x.device, x.dtype), []).append(view)

    def read(self) -> list[bytes]:
        return [torch.cat(views).cpu().view(torch.uint8).numpy().tobytes() for views in self._views.values()]


class _TorchRunnable(TracedRunnable):
    _buffers: list[tuple[torch.Tensor, int]]

    def buffers_changed(self) -> bool:
        """Whether the module's own buffers have, since this was last asked."""
        old = getattr(self, "_buffers", [])
        new = [(x, 0 if x.is_inference() else x._version) for x in self.program.watch.buffers().values()]
        self._buffers = new
        return [(id(x), version) for x, version in old] != [(id(x), version) for x, version in new]

    def deliver(self, inputs: Values, outputs: Values) -> list[Any]:
        """On the device of the first input. An input that the model writes to is written to."""
        home = next((tensor.device for tensor in inputs.values()), torch.device("cpu"))
        written = {new: inputs[old] for old, new in self.program.updates.items() if old in inputs}
        with torch.no_grad():
            for name, tensor in written.items():
                tensor.copy_(outputs[name])
        results = [written.get(name, outputs[name]) for name in self.program.results]
        return [x.to(home) if isinstance(x, torch.Tensor) else x for x in results]

    def to_numpy(self, outputs: Values) -> dict[str, np.ndarray]:
        return {name: _to_numpy(value) for name, value in outputs.items()}


class TorchStages(Stages, _TorchRunnable):
    def __init__(
        self, program: TracedProgram, plan: Plan, sites: dict[str, TorchSite], sequential: bool
    ) -> None:
        check_splittable(program)
        super().__init__(program, plan, sites, sequential)
        self._homes = [sites[stage.device] for stage in plan.stages]
        places = [ONE_LANE if sequential else {"name": x.name, "cores": x.cores} for x in self._homes]
        self._awaited = awaited_by([task.piece for task in self.tasks], places)
        self._last = list({home: number for number, home in enumerate(self._homes)}.values())
        # Stages read the module's own memory, except on other devices.
        away = {
            name: program.weights[name]
            for task in self.tasks
            for name, held in zip(task.piece.weights, task.weights, strict=True)
            if held.device != program.weights[name].device
        }
        self._copied, self._samples = away, _Samples(away.values())
        # Copies that other traces made may be older than the weights.
        self._weights_seen = self._weights_now() if program.placed is None else None

    def _weights_now(self) -> Any:
        return self._copied and (self.program.watch.versions(), self._samples.read())

    def reset(self) -> None:
        self.buffers_changed()
        self.state = {name: x.detach().clone() for name, x in self.program.watch.buffers().items()}

    def start(self, inputs: Values) -> Callable[[], Values]:
        check_process(self.process)
        check_splittable(self.program)
        if autocasts():
            raise InputError("a split model cannot run under autocast; turn it on inside `forward` instead")
        with self._turn:
            if (now := self._weights_now()) != self._weights_seen:
                self._copy_weights_again()
                self._weights_seen = now
            if self.state and (self.buffers_changed() or self.program.watch.shares_state):
                self.reset()
            return super().start(inputs)

    def _copy_weights_again(self) -> None:
        """In place, since a device may have no room for two copies, and other traces share them."""
        copies = {
            id(held): (held, self._copied[name])
            for task in self.tasks
            for name, held in zip(task.piece.weights, task.weights, strict=True)
            if name in self._copied and held is not self._copied[name]
        }
        with torch.inference_mode():
            for held, weight in copies.values():
                held.copy_(weight)

    def deliver(self, inputs: Values, outputs: Values) -> list[Any]:
        if self.program.watch.shares_state:
            self.program.watch.write_buffers(self.state)
        return super().deliver(inputs, outputs)

    def launch(self, boxes: Boxes) -> Callable[[], None]:
        given = {name: value for box in boxes.values() for name, value in box.items()}
        ready = {name: _event_on(getattr(value, "device", None)) for name, value in given.items()}

        def run(task: Task, home: TorchSite, awaited: list[Future[Any]]) -> Any:
            for earlier in awaited:
                earlier.result()  # a failure passes down to the last task of a device
            box = boxes[home]
            box.update({name: home.receive(box[name], ready[name]) for name in task.arrivals})
            task.run(boxes)
            done = _event_on(home.device)
            ready.update(dict.fromkeys(task.piece.outputs, done))
            if done is not None and self._sequential:
                done.synchronize()
            return done

        started: list[Future[Any]] = []
        for task, home, awaited in zip(self.tasks, self._homes, self._awaited, strict=True):
            started.append(home.thread.submit(run, task, home, [started[i] for i in awaited]))

        def wait() -> None:
            """For this request alone, and not for later ones on the same GPUs."""
            for i in self._last:
                if (done := started[i].result()) is not None:
                    done.synchronize()

        return wait


class TorchWhole(_TorchRunnable):
    """The user's module, run eagerly."""

    def __init__(self, program: TracedProgram, site: TorchSite) -> None:
        self.program, self._site, self.precisions = program, site, {site.name: site.precision}
        self._turn = threading.Lock() if program.state else contextlib.nullcontext()
        self.reset()

    def reset(self) -> None:
        self.buffers_changed()
        self._run, self._changes = self.program.original(), self.program.watch.changes()

    def __call__(self, inputs: Values, /) -> Values:
        names = self.program.examples
        given = dict(zip(names, self._site.put([inputs[name] for name in names]), strict=True))
        with self._turn:
            if self.program.state and (
                self.buffers_changed() or self.program.watch.changes() != self._changes
            ):
                self.reset()  # it runs a copy
            outputs: Values = self._site.call(lambda: self._run(given))
        self._site.wait(())
        return outputs


def home_of(program: TracedProgram, plan: Plan, sites: Mapping[str, TorchSite]) -> TorchSite | None:
    """The module itself can run an unsplit plan only where it lives. Elsewhere its trace stands in for it."""
    site = sites.get(plan.stages[0].device) if len(plan.stages) == 1 else None
    held = (*program.weights.values(), *program.state.values(), *program.examples.values())
    return site if site and all(tensor.device == site.device for tensor in held) else None


class TorchExecutor:
    def __init__(self, graph: Graph, cluster: Cluster) -> None:
        self._program: TracedProgram = graph.source.model
        self._program.check_runnable()
        self._sequential = cluster.execution == "sequential"
        self.sites = {d.name: TorchSite(d) for d in cluster.devices if d.backend == "torch"}

    def __call__(self, plan: Plan, /) -> Runnable:
        if site := home_of(self._program, plan, self.sites):
            return TorchWhole(self._program, site)
        return TorchStages(self._program, plan, self.sites, self._sequential)

    def example_inputs(self, seed: int = 0, sizes: Mapping[str, int] | None = None) -> Values:
        """The user's own."""
        return self._program.examples
