"""The Numba types of the values in `abi`, and their conversion to and from the C layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from numba.np.arrayobj import populate_array

from runtime.backends.cpu.abi import ArrayType, StructType, ValueType

I8 = ir.IntType(8)
I64 = ir.IntType(64)
POINTER = I8.as_pointer()


class Struct(types.Type):
    """The Numba type of `struct_type`. A value is an LLVM aggregate with the C layout."""

    def __init__(self, struct_type: StructType) -> None:
        self.struct_type = struct_type
        super().__init__(f"{struct_type.module}.{struct_type.name}")


@register_model(Struct)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Struct) -> None:
        super().__init__(manager, numba_type, get_llvm_type(numba_type.struct_type))


@infer_getattr
class _StructAttributes(AttributeTemplate):
    key = Struct

    def generic_resolve(self, numba_type: Struct, name: str) -> Any:
        value_type = dict(numba_type.struct_type.fields).get(name)
        return value_type and get_numba_type(value_type)


@lower_getattr_generic(Struct)
def _lower_field(context: Any, builder: ir.IRBuilder, numba_type: Struct, value: ir.Value, name: str) -> ir.Value:
    fields = dict(numba_type.struct_type.fields)
    return convert_from_c(context, builder, fields[name], builder.extract_value(value, list(fields).index(name)))


def get_numba_type(value_type: ValueType) -> Any:
    """Return the type that a value of `value_type` has inside a kernel."""
    if isinstance(value_type, ArrayType):
        return types.Array(get_numba_type(value_type.dtype), len(value_type.dimensions), "C")
    if isinstance(value_type, StructType):
        return Struct(value_type)
    return from_dtype(np.dtype(value_type))


def get_llvm_type(value_type: ValueType) -> ir.Type:
    """Return the LLVM type with the C layout of `value_type`."""
    if isinstance(value_type, ArrayType):
        return ir.LiteralStructType([POINTER, *[I64] * len(value_type.dimensions)])
    if isinstance(value_type, StructType):
        return ir.LiteralStructType([get_llvm_type(field_type) for _, field_type in value_type.fields])
    float_types = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
    return float_types.get(value_type) or ir.IntType(8 * np.dtype(value_type).itemsize)


def convert_from_c(context: Any, builder: ir.IRBuilder, value_type: ValueType, value: ir.Value) -> ir.Value:
    """Return Numba's representation of `value`, which has the C layout of `value_type`."""
    numba_type = get_numba_type(value_type)
    if isinstance(value_type, ArrayType):
        data, *shape = cgutils.unpack_tuple(builder, value)
        return create_array(context, builder, numba_type, data, shape)
    return context.data_model_manager[numba_type].from_data(builder, value)


def convert_to_c(
    context: Any, builder: ir.IRBuilder, value_type: ValueType, numba_type: Any, value: ir.Value
) -> ir.Value:
    """Return `value`, of `numba_type`, in the C layout of `value_type`. A scalar is cast."""
    if isinstance(value_type, ArrayType):
        array = context.make_array(numba_type)(context, builder, value)
        members = [builder.bitcast(array.data, POINTER), *cgutils.unpack_tuple(builder, array.shape)]
        return cgutils.make_anonymous_struct(builder, members)
    declared_type = get_numba_type(value_type)
    cast_value = context.cast(builder, value, numba_type, declared_type)
    return context.data_model_manager[declared_type].as_data(builder, cast_value)


def is_assignable(value_type: ValueType, numba_type: Any) -> bool:
    """Return whether `convert_to_c` accepts `numba_type` for `value_type`. A float is never truncated."""
    declared_type = get_numba_type(value_type)
    if isinstance(value_type, ArrayType):
        return isinstance(numba_type, types.Array) and numba_type.copy(readonly=False) == declared_type
    if isinstance(value_type, StructType):
        return numba_type == declared_type
    if isinstance(numba_type, types.Float):
        return isinstance(declared_type, types.Float)
    return isinstance(numba_type, (types.Integer, types.Boolean))


def create_array(
    context: Any, builder: ir.IRBuilder, array_type: Any, data: ir.Value, shape: Sequence[ir.Value]
) -> ir.Value:
    """Return a C-contiguous Numba array of `array_type` and `shape` that views the memory at `data`."""
    array = context.make_array(array_type)(context, builder)
    strides = [I64(get_item_size(context, array_type.dtype))]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
    populate_array(array, builder.bitcast(data, array.data.type), list(shape), strides, strides[-1], meminfo=None)
    return array._getvalue()


def get_item_size(context: Any, scalar_type: Any) -> int:
    """Return the size in bytes of an array element of the Numba type `scalar_type`."""
    return context.get_abi_sizeof(context.get_data_type(scalar_type))
