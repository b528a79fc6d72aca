"""What a PyTorch trace leaves out of its module: hooks, the effects of Python code, and later changes."""

import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from torch.utils import _pytree as pytree

from placement.graphs.formats.traced.snapshot import MISSING, Change, Snapshot
from placement.graphs.support.errors import InputError

HOOKS = ("_forward_pre_hooks", "_forward_hooks")
TABLES = ("_modules", "_parameters", "_buffers")
# Hooks that only compute, such as those of pruning and weight normalisation, so a trace stands for them.
TRACED_HOOKS = ("torch.nn.utils.", "torch.export.", "torch.ao.", "transformers.")
# Recurrent layers list their weights again, and transformers adds its own hooks on first use.
BOOKKEEPING = re.compile(r"\b(_flat_weights|_flat_weight_refs|_output_capturing_hooks_installed)\b")
AUTOCAST_DEVICES = ("cpu", "cuda")
_version = attrgetter("_version")


def _origin(hook: Any) -> str:
    return str(getattr(getattr(hook, "func", hook), "__module__", ""))


def _is_traced(hook: Any) -> bool:
    return _origin(hook).startswith(TRACED_HOOKS)


def _plain(path: str) -> str:
    """As `named_parameters` spells it."""
    return re.sub(rf"\b({'|'.join(TABLES)})\.", "", path)


def _is_hook(change: Change) -> bool:
    return any(name in change.path for name in HOOKS)


class ModuleSnapshot(Snapshot):
    def __init__(self, module: torch.nn.Module, entry: str = "forward") -> None:
        super().__init__(module, (entry, "forward", *TABLES, *HOOKS))
        self.modules = [(path, x) for path, x in self.objects if isinstance(x, torch.nn.Module)]
        self.unwatched: set[str] = set()
        for path, part in self.modules:
            for hook in filter(_is_traced, part._forward_pre_hooks.values()):  # each call sets this weight
                name = getattr(hook, "name", None) or getattr(hook, "_tensor_name", None)
                self.unwatched.add(f"{path}.{name}".lstrip("."))

    def enter(self, path: str, value: Any) -> None:
        if not path.rpartition(".")[0].endswith(HOOKS):  # what a hook records is not the module's
            super().enter(path, value)

    def is_opaque(self, value: Any) -> bool:
        is_tensor = isinstance(value, torch.Tensor)
        return is_tensor or (super().is_opaque(value) and not isinstance(value, torch.nn.Module))

    def matters(self, change: Change) -> bool:
        if _is_hook(change) and _origin(change.new).startswith("transformers."):
            return False
        return change.path not in self.unwatched and not BOOKKEEPING.search(change.path)


def check_global_hooks() -> None:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise InputError(
            "a forward hook is registered for all modules, and a trace cannot call it; remove it"
        )


def autocasts() -> dict[str, torch.dtype]:
    """This thread's, by the type of device."""
    return {x: torch.get_autocast_dtype(x) for x in AUTOCAST_DEVICES if torch.is_autocast_enabled(x)}


@contextlib.contextmanager
def without_hooks(module: torch.nn.Module) -> Iterator[None]:
    """The user's hooks are never shown the tensors of a trace, which have no values."""
    check_global_hooks()
    tables = [getattr(part, name) for _, part in ModuleSnapshot(module).modules for name in HOOKS]
    saved = [(table, dict(table)) for table in tables if not all(map(_is_traced, table.values()))]
    try:
        for table, hooks in saved:
            for key in [key for key, hook in hooks.items() if not _is_traced(hook)]:
                del table[key]
        yield
    finally:
        for table, hooks in saved:
            table.clear()
            table.update(hooks)


@contextlib.contextmanager
def noting_effects(module: torch.nn.Module, effects: list[str]) -> Iterator[None]:
    """Lists what a call does besides computing. `torch.export` hides that by the time that it returns.

    Assigning to a buffer becomes writing to it, which a trace does record.
    """
    started: list[tuple[ModuleSnapshot, dict[str, Any]]] = []

    def before(*_: Any) -> None:
        snapshot = ModuleSnapshot(module)
        started.append((snapshot, snapshot.random_states()))

    def after(_module: Any, _args: Any, result: Any) -> Any:
        snapshot, states = started.pop()
        buffers = {id(x) for _, x in snapshot.objects if isinstance(x, torch.Tensor)}
        for path, old, new in snapshot.changes():
            if "_buffers." in path and _is_alike(old, new) and id(_base(new)) not in buffers:
                result = pytree.tree_map_only(torch.Tensor, partial(_apart_from, old), result)
                if not path.startswith("_buffers."):  # export sees only the root's assignments
                    old.copy_(new)
            else:
                effects.append(f"changes {_plain(path)!r}")
        now = snapshot.random_states()
        effects.extend(f"draws from {_plain(path)!r}" for path in states if states[path] != now[path])
        return result

    with module.register_forward_pre_hook(before, prepend=True), module.register_forward_hook(after):
        yield


def _is_alike(old: Any, new: Any) -> bool:
    are_tensors = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
    return are_tensors and (old.shape, old.dtype) == (new.shape, new.dtype)


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _apart_from(buffer: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if _base(tensor) is buffer else tensor


class ModuleWatch:
    """Tells whether the trace still stands for the module. All the traces of one placement share it."""

    def __init__(self, snapshot: ModuleSnapshot, read: Mapping[int, str], state: Mapping[str, Any]) -> None:
        """`read` has the program's name for each of the module's parameters and buffers, by id.

        The trace may have looked at the values of any other tensor, so those must not be written to.
        """
        self._snapshot, self._dtype = snapshot, torch.get_default_dtype()
        self.turn, self.shares_state = threading.RLock(), False
        self._homes: dict[str, tuple[Mapping[str, Any], str]] = {}
        for path, part in snapshot.modules:
            for key, buffer in part._buffers.items():
                if (name := read.get(id(buffer), "")) in state:  # a call may assign another tensor to it
                    self._homes[name] = part._buffers, key
                    snapshot.unwatched.add(f"{path}._buffers.{key}".lstrip("."))
        tensors = [(path, x) for path, x in snapshot.objects if isinstance(x, torch.Tensor)]
        self._kinds = {name: (x.shape, x.dtype) for name, x in self.buffers().items()}
        tensors = [(path, x) for path, x in tensors if read.get(id(x)) not in state]
        dense = [(path, x) for path, x in tensors if _is_dense(x)]
        # The alias keeps the storage, so that no other can come to have its address.
        self._dense = [(path, x, x.detach()) for path, x in dense]
        self._tensors = [x for _, x in dense]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        self._counted = [x for _, x in tensors if not x.is_inference()]
        self._baked = [(p, x, x._version) for p, x in tensors if id(x) not in read and not x.is_inference()]
        self._versions = self.versions()

    def versions(self) -> list[int]:
        """It differs once a weight is written to."""
        return list(map(_version, self._counted))

    def buffers(self) -> dict[str, torch.Tensor]:
        """The module's own tensors for the program's state."""
        return {name: table.get(key, MISSING) for name, (table, key) in self._homes.items()}

    @contextlib.contextmanager
    def sharing_state(self) -> Iterator[None]:
        """Calls made meanwhile read the module's buffers and write to them."""
        with self.turn:
            self.shares_state = True
            try:
                yield
            finally:
                self.shares_state = False

    def write_buffers(self, state: Mapping[str, torch.Tensor]) -> None:
        with torch.inference_mode():  # the only mode that may write to any tensor
            for name, buffer in self.buffers().items():
                buffer.copy_(state[name])

    def changes(self, hooks: bool = True) -> list[str]:
        """Weights that were written in place are no change, since the stages follow them."""
        found = []
        for change in self._snapshot.changes():
            path = _plain(change.path)
            owner = repr(name) if (name := path.rpartition(".")[0].rpartition(".")[0]) else "the module"
            if _is_hook(change) and change.old is MISSING and not _is_traced(change.new):
                found += [f"{owner} has a forward hook"] * hooks
            elif path.rpartition(".")[2] == "training":
                part = repr(name) if (name := path.rpartition(".")[0]) else "the module"
                found.append(f"{part} is now in {'training' if change.new else 'eval'} mode")
            else:
                found.append(str(change._replace(path=path)))
        versions = self.versions()
        if versions != self._versions or list(map(torch.Tensor.data_ptr, self._tensors)) != self._addresses:
            moved = [_conversion(*each) for each in self._dense]
            moved += [f"{_plain(path)!r} was written to" for path, x, old in self._baked if x._version != old]
            found += filter(None, moved)
            self._versions = self._versions if any(moved) else versions
        for name, buffer in self.buffers().items():
            if not isinstance(buffer, torch.Tensor) or (buffer.shape, buffer.dtype) != self._kinds[name]:
                found.append(f"{name!r} has another shape or type")
        if torch.get_default_dtype() != self._dtype:
            found.append(f"the default type is now {torch.get_default_dtype()}")
        return found

    def check(self, hooks: bool = True) -> None:
        if not (found := self.changes(hooks)):
            return
        if hooked := [text for text in found if text.endswith("forward hook")]:
            raise InputError(f"{hooked[0]}, which a split model cannot call; remove it, or do not split")
        more = f" and {len(found) - 3} more" if len(found) > 3 else ""
        raise InputError(
            f"the module has changed since it was placed: {', '.join(found[:3])}{more}; place it again"
        )


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _conversion(path: str, now: torch.Tensor, old: torch.Tensor) -> str | None:
    """`Module.to` and assigning to `.data` keep the parameter, and swap what it holds."""
    if (now.dtype, now.device) != (old.dtype, old.device):
        return f"{_plain(path)!r} is now {now.dtype} on {now.device}"
    is_same = (now.data_ptr(), now.shape, now.stride()) == (old.data_ptr(), old.shape, old.stride())
    return None if is_same else f"{_plain(path)!r} was replaced"
