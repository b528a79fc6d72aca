"""Stands in for GPUs that are absent. It imports only PyTorch.

Values are computed on the CPU, but each tensor remembers a device, and as on real GPUs an op fails if its
tensors are on different ones.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")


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
        return result if function is torch.Tensor.copy_ else _mark(result, next(iter(devices), CPU))

    def _to(self, tensor, *args, device=None, dtype=None, copy=False, **_):
        for arg in args:
            if isinstance(arg, torch.Tensor):
                device, dtype = device_of(arg), arg.dtype
            elif isinstance(arg, torch.dtype):
                dtype = arg
            elif not isinstance(arg, bool):
                device = arg
        wanted = device_of(tensor) if device is None else _named(device)
        return _mark(tensor.to(dtype or tensor.dtype, copy=copy or wanted != device_of(tensor)), wanted)
