"""Stands in for GPUs that are absent. It imports only PyTorch.

Values are computed on the CPU, but each tensor remembers a device, and as on real GPUs an op fails if its
tensors are on different ones. Work is also queued on streams as CUDA queues it, and an op fails if nothing
orders it after the work that makes its inputs.
"""

import threading
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")


class Work:
    def __init__(self, name, device, after):
        self.name, self.device, self.after, self.is_awaited = name, device, after, False


class Stream:
    """`after` is all the work that ends before its next starts. An event is a copy of that."""

    def __init__(self, device, after=frozenset()):
        self.device, self.after = device, after

    def record_event(self):
        return Stream(self.device, self.after)

    def wait_event(self, event):
        self.after |= event.after

    wait_stream = wait_event

    def synchronize(self):
        for work in self.after:
            work.is_awaited = True

    def queue(self, name, inputs, result):
        """An op in place counts as writing its result. A view queues no work."""
        read = [] if name.partition(".")[0].endswith("_") else list(map(_storage_of, inputs))
        made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and _storage_of(x) not in read]
        if made:
            for maker in filter(None, map(maker_of, inputs)):
                assert maker.is_awaited or maker in self.after, f"{name} may run before {maker.name} ends"
            work = Work(name, self.device, self.after)
            self.after |= {work}
            for tensor in made:
                tensor.untyped_storage().pretend_maker = work
        return result


_default_streams, _thread = {}, threading.local()


def current_stream(device):
    return vars(_thread).get(device) or _default_streams.setdefault(device, Stream(device))


@contextmanager
def _using(stream):
    before, vars(_thread)[stream.device] = vars(_thread).get(stream.device), stream
    yield
    vars(_thread)[stream.device] = before


def pretend_streams(monkeypatch):
    _default_streams.clear()
    replaced = {"Stream": Stream, "stream": _using, "current_stream": current_stream, "synchronize": None}
    for name, value in replaced.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "record_stream", _record_stream)


def _record_stream(tensor, stream):
    assert device_of(tensor) == stream.device


def _storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def maker_of(tensor):
    return getattr(_storage_of(tensor), "pretend_maker", None)


def _queue_copy(source, target, tensor, copy, non_blocking):
    """It runs on the current stream of the first GPU. Between two, both streams wait for each other."""
    first, *others = (current_stream(device) for device in (source, target) if device != CPU)
    for other in others:
        first.wait_stream(other)
    first.queue("copy", [tensor], copy)
    for other in others:
        other.wait_stream(first)
    if not non_blocking and not others:
        first.synchronize()
    assert target != CPU or not non_blocking, "the host may read the copy before it is made"


def device_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "pretend_device", CPU)


def _named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else CPU


def _mark(result, device):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor):
            tensor.untyped_storage().pretend_device = device
    return result


class PretendGpus(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function == torch.Tensor.device.__get__:
            return device_of(args[0])
        if function is torch.device and isinstance(args[0], int):
            return _named(args[0])
        if function is torch.Tensor.to:
            return self._to(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {device_of(x) for x in tensors if x.dim() or device_of(x) != CPU}  # CPU scalars may mix
        if kwargs.get("device") is not None:
            wanted, kwargs["device"] = _named(kwargs["device"]), CPU
            result = function(*args, **kwargs)
            return _mark(result.clone() if devices - {wanted} else result, wanted)
        if len(devices) > 1 and function is not torch.Tensor.copy_:
            raise RuntimeError(f"{function} got tensors on {sorted(map(str, devices))}")
        result = function(*args, **kwargs)
        if function is torch.Tensor.copy_:
            return result
        if (device := next(iter(devices), CPU)) != CPU:
            current_stream(device).queue(function.__name__, tensors, result)
        return _mark(result, device)

    def _to(self, tensor, *args, device=None, dtype=None, copy=False, non_blocking=False, **_):
        for arg in args:
            if isinstance(arg, torch.Tensor):
                device, dtype = device_of(arg), arg.dtype
            elif isinstance(arg, torch.dtype):
                dtype = arg
            elif not isinstance(arg, bool):
                device = arg
        wanted = device_of(tensor) if device is None else _named(device)
        result = tensor.to(dtype or tensor.dtype, copy=copy or wanted != device_of(tensor))
        if wanted != device_of(tensor):
            _queue_copy(device_of(tensor), wanted, tensor, result, non_blocking)
        return _mark(result, wanted)
