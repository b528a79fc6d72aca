"""Named arrays that reach a compiled loop as one pointer.

Numba passes a tuple word by word, so that a loop over dozens of arrays is slow to compile and to call.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np

_layouts: dict[tuple, int] = {}


@dataclass_transform(frozen_default=True)
class Struct:
    """A subclass is a frozen dataclass of C-contiguous arrays, numbers and other structs.

    Loops read its fields by name and may write into its arrays, but may not return or keep them.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)

    def _replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def __reduce__(self) -> tuple:
        """A copy must not keep the addresses of the original's arrays."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _packed(self) -> tuple[np.ndarray, tuple]:
        """The words that a loop reads, and the name and kind of each field."""
        words, layout = [], []
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, np.ndarray):
                if not value.flags.c_contiguous:
                    raise ValueError(f"{type(self).__name__}.{field.name} must be C-contiguous")
                words += [value.ctypes.data, *value.shape]
                kind: Any = (value.dtype, value.ndim)
            elif isinstance(value, Struct):
                words.append(value.address)
                kind = value.layout
            elif isinstance(value, float | np.floating):
                words.append(int(np.float64(value).view(np.int64)))
                kind = float
            else:
                words.append(int(value))
                kind = bool if isinstance(value, bool | np.bool_) else int
            layout.append((field.name, kind))
        return np.array(words, np.int64), (type(self).__name__, tuple(layout))

    @cached_property
    def address(self) -> int:
        return self._packed[0].ctypes.data

    @property
    def layout(self) -> tuple:
        return self._packed[1]

    @cached_property
    def layout_id(self) -> int:
        """Equal for equal layouts, and quicker to compare."""
        return _layouts.setdefault(self.layout, id(self.layout))
