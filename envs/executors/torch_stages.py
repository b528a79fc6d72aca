"""Running a plan in PyTorch: a thread for each device runs its stages in order.

Kernels release the GIL, so the devices overlap. A GPU's thread only queues work: stages on the default
stream, copies on streams of their own, and events between them.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from placement.envs.cluster import Cluster, Device
from placement.envs.executors.cores import check_cores, mask_of, thread_count
from placement.envs.executors.interface import Runnable, Values
from placement.envs.executors.runner.cores import pin
from placement.envs.executors.traced import Boxes, Call, Result, Site, Stages, Task, TracedRunnable
from placement.envs.plan import Plan
from placement.graphs.errors import InputError
from placement.graphs.formats.traced.program import TracedPiece, TracedProgram
from placement.graphs.graph import Graph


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


class TorchSite(Site):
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
            return self.thread.submit(work).result()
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


class _TorchRunnable(TracedRunnable):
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
        super().__init__(program, plan, sites)
        self._homes = [sites[stage.device] for stage in plan.stages]
        self._awaited: list[list[int]] = []  # for each task, the earlier ones that must have ended
        maker: dict[str, int] = {}
        latest: dict[TorchSite, int] = {}
        for i, (task, home) in enumerate(zip(self.tasks, self._homes, strict=True)):
            sharing = [
                turn
                for other, turn in latest.items()
                if other is home or sequential or other.cores & home.cores
            ]
            self._awaited.append(sorted({*sharing, *(maker[n] for n in task.piece.inputs if n in maker)}))
            maker.update(dict.fromkeys(task.piece.outputs, i))
            latest[home] = i
        self._last = list(latest.values())
        self._sequential = sequential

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
        self._run = self.program.original()

    def __call__(self, inputs: Values, /) -> Values:
        names = self.program.examples
        given = dict(zip(names, self._site.put([inputs[name] for name in names]), strict=True))
        with self._turn:
            outputs: Values = self._site.call(lambda: self._run(given))
        self._site.wait(())
        return outputs


class TorchExecutor:
    def __init__(self, graph: Graph, cluster: Cluster) -> None:
        self._program: TracedProgram = graph.source.model
        self._program.check_runnable()
        self._sequential = cluster.execution == "sequential"
        self.sites = {d.name: TorchSite(d) for d in cluster.devices if d.backend == "torch"}

    def __call__(self, plan: Plan, /) -> Runnable:
        """The module itself can run only where it lives. On another device its trace stands in for it."""
        program, site = self._program, self.sites.get(plan.stages[0].device)
        held = (*program.weights.values(), *program.state.values(), *program.examples.values())
        if len(plan.stages) == 1 and site and all(tensor.device == site.device for tensor in held):
            return TorchWhole(program, site)
        return TorchStages(program, plan, self.sites, self._sequential)

    def example_inputs(self, seed: int = 0, sizes: Mapping[str, int] | None = None) -> Values:
        """The user's own."""
        return self._program.examples
