"""How Numba reads a Struct: a pointer to words that hold each number, and each array's address and shape."""

import hashlib
from functools import cache
from typing import Any, cast

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)

from placement.graphs.support.compiler.array_type import ForwardArray

NUMBERS = {bool: types.boolean, int: types.int64, float: types.float64}
WORD = ir.IntType(64)


class StructType(types.Type):
    def __init__(self, name: str, members: dict[str, tuple[int, types.Type]]) -> None:
        self.members = members  # each field's first word, and its type
        super().__init__(f"{name}_{hashlib.sha256(repr(members).encode()).hexdigest()[:8]}")


@cache
def struct_type(description: tuple) -> StructType:
    name, layout = description
    members: dict[str, tuple[int, Any]] = {}
    member: Any
    offset = 0
    for field, kind in layout:
        if not isinstance(kind, tuple):
            member = NUMBERS[kind]
        elif isinstance(kind[0], str):
            member = struct_type(kind)
        else:
            member = ForwardArray(from_dtype(kind[0]), kind[1], "C")
        members[field] = offset, member
        offset += 1 + getattr(member, "ndim", 0)
    return StructType(name, members)


register_model(StructType)(models.OpaqueModel)


@infer_getattr
class _Fields(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> types.Type | None:  # type: ignore[override]
        return struct.members[name][1] if name in struct.members else None


@lower_getattr_generic(StructType)
def _read_field(context: Any, builder: ir.IRBuilder, struct: StructType, pointer: Any, name: str) -> Any:
    offset, member = struct.members[name]

    def word(number: int, kind: ir.Type = WORD) -> Any:
        place = builder.gep(builder.bitcast(pointer, WORD.as_pointer()), [WORD(offset + number)])
        value = builder.load(builder.bitcast(place, kind.as_pointer()))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that loops read it once
        return value

    if member == types.boolean:
        return builder.trunc(word(0), cgutils.bool_t)
    if not isinstance(member, types.Array):
        return word(0, context.get_value_type(member))
    model = context.data_model_manager[member]
    array = model.get_value_type()(None)  # with no owner, so that nothing counts references to it

    def fill(part: str, value: Any, *axis: int) -> Any:
        return builder.insert_value(array, value, [model.get_field_position(part), *axis])

    array = fill("data", word(0, context.get_value_type(model.get_type("data"))))
    stride = WORD(context.get_abi_sizeof(context.get_data_type(member.dtype)))
    array, items = fill("itemsize", stride), WORD(1)
    for axis in reversed(range(member.ndim)):
        size = word(1 + axis)
        array = fill("shape", size, axis)
        array = fill("strides", builder.mul(items, stride), axis)
        items = builder.mul(items, size)
    return fill("nitems", items)


@unbox(StructType)
def _unbox(struct: StructType, value: Any, c: Any) -> NativeValue:
    address = c.pyapi.object_getattr_string(value, "address")
    pointer = c.pyapi.long_as_voidptr(address)
    c.pyapi.decref(address)
    return NativeValue(pointer)


@cast(Any, intrinsic)  # callers leave out the typing context
def struct_at(typing_context: Any, like: StructType, address: types.Integer) -> Any:
    """In a compiled loop: the struct at an `address`, which must be alive and have the layout of `like`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[1], cgutils.voidptr_t)

    return like(like, types.int64), generate
