"""The type of an array in a compiled loop, whose indices are never negative.

Numba tests each signed index, in case it counts from the end. That takes a simulation 1.7 to 2.2 times as
long, so here every index is unsigned. test_loops.py checks that no loop uses a negative one.
"""

import operator
from typing import Any

from numba import types
from numba.extending import lower_builtin, models, register_model


class ForwardArray(types.Array):
    def copy(self, *changes: Any, **named: Any) -> Any:
        """Numba calls this for the type of a row or a slice."""
        return forward_array(super().copy(*changes, **named))


register_model(ForwardArray)(models.ArrayModel)


def forward_array(array: types.Array) -> ForwardArray:
    return ForwardArray(array.dtype, array.ndim, array.layout, not array.mutable, aligned=array.aligned)


def _unsigned(index: types.Type) -> types.Type:
    if isinstance(index, types.UniTuple):
        return types.UniTuple(_unsigned(index.dtype), len(index))
    return types.uint64 if index == types.int64 else index


def _index_unsigned(operation: Any, *value: Any) -> None:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, index, *rest = signature.args
        plain = types.Array(array.dtype, array.ndim, array.layout, not array.mutable, aligned=array.aligned)
        usual = context.get_function(operation, signature.return_type(plain, _unsigned(index), *rest))
        return usual(builder, arguments)

    for index in (types.Integer, types.UniTuple):
        lower_builtin(operation, ForwardArray, index, *value)(generate)


_index_unsigned(operator.getitem)
_index_unsigned(operator.setitem, types.Any)
