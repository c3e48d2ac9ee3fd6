"""Arrays inside a kernel, which cannot use the heap: views of a caller's workspace, of the stack, or of an array."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, lower_getattr, models, register_model

from runtime.backends.cpu.abi import ALIGNMENT_BYTES
from runtime.backends.cpu.compiler.values import I8, I64, POINTER, create_array, get_item_size

_ARENA_STATE = ir.LiteralStructType([POINTER, I64, I64])  # data, capacity and size, in bytes


class _ArenaType(types.Type):
    def __init__(self) -> None:
        super().__init__("Arena")


@register_model(_ArenaType)
class _ArenaModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _ArenaType) -> None:
        super().__init__(manager, numba_type, _ARENA_STATE.as_pointer())


@infer_getattr
class _ArenaAttributes(AttributeTemplate):
    key = _ArenaType

    def resolve_size(self, numba_type: _ArenaType) -> Any:
        return types.int64


@lower_getattr(_ArenaType, "size")
def _lower_size(context: Any, builder: ir.IRBuilder, numba_type: _ArenaType, arena: ir.Value) -> ir.Value:
    return builder.extract_value(builder.load(arena), 2)


@intrinsic
def Arena(typing_context: Any, workspace: Any, offset: Any) -> Any:
    """A bump allocator over the uint8 array `workspace`, from byte `offset`. `arena.size` is the end of the last array.

    Its state is on the stack, so a kernel must not return it. Over an empty `workspace` it only measures.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        array = context.make_array(workspace)(context, builder, arguments[0])
        state = cgutils.make_anonymous_struct(builder, [array.data, array.nitems, arguments[1]])
        return cgutils.alloca_once_value(builder, state)

    return _ArenaType()(workspace, types.int64), generate


@intrinsic
def allocate(typing_context: Any, arena: Any, dtype: Any, shape: Any) -> Any:
    """Return an uninitialized array of `dtype` and `shape` from `arena`."""
    array_type = _get_array_type(dtype, shape)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        state = builder.load(arguments[0])
        data, capacity, offset = cgutils.unpack_tuple(builder, state)
        sizes = _unpack_shape(context, builder, shape, arguments[2])
        end = builder.add(offset, _compute_byte_count(context, builder, array_type, sizes))
        if context.enable_boundscheck:
            is_measuring = builder.icmp_signed("==", capacity, I64(0))
            with builder.if_then(builder.not_(is_measuring)):
                _check_size(context, builder, end, capacity, "the workspace is too small")
        aligned_end = builder.and_(builder.add(end, I64(ALIGNMENT_BYTES - 1)), I64(-ALIGNMENT_BYTES))
        builder.store(builder.insert_value(state, aligned_end, 2), arguments[0])
        return create_array(context, builder, array_type, builder.gep(data, [offset]), sizes)

    return array_type(arena, dtype, shape), generate


@intrinsic(prefer_literal=True)
def allocate_stack(typing_context: Any, dtype: Any, shape: Any) -> Any:
    """Return an uninitialized array of `dtype` on the stack, which a kernel must not return. `shape` is constant."""
    array_type = _get_array_type(dtype, shape)
    size_types = list(shape) if isinstance(shape, types.BaseTuple) else [shape]
    if not all(isinstance(size_type, types.IntegerLiteral) for size_type in size_types):
        raise TypingError(f"allocate_stack: shape must consist of integer constants, got {shape}")
    sizes = [size_type.literal_value for size_type in size_types]

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        with builder.goto_entry_block():
            data = builder.alloca(ir.ArrayType(I8, math.prod(sizes) * get_item_size(context, array_type.dtype)))
        data.align = 16
        return create_array(context, builder, array_type, data, [I64(size) for size in sizes])

    return array_type(dtype, shape), generate


@intrinsic
def reinterpret(typing_context: Any, array: Any, dtype: Any, shape: Any) -> Any:
    """Return a view with `dtype` and `shape` of the first bytes of the C-contiguous `array`."""
    if array.layout != "C":
        raise TypingError(f"reinterpret: array must be C-contiguous, got {array}")
    array_type = _get_array_type(dtype, shape)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        source = context.make_array(array)(context, builder, arguments[0])
        sizes = _unpack_shape(context, builder, shape, arguments[2])
        if context.enable_boundscheck:
            byte_count = _compute_byte_count(context, builder, array_type, sizes)
            capacity = builder.mul(source.nitems, source.itemsize)
            _check_size(context, builder, byte_count, capacity, "the view is larger than its array")
        return create_array(context, builder, array_type, source.data, sizes)

    return array_type(array, dtype, shape), generate


def _get_array_type(dtype: Any, shape: Any) -> Any:
    return types.Array(dtype.dtype, len(shape) if isinstance(shape, types.BaseTuple) else 1, "C")


def _unpack_shape(context: Any, builder: ir.IRBuilder, shape_type: Any, shape: ir.Value) -> list[ir.Value]:
    if not isinstance(shape_type, types.BaseTuple):
        return [context.cast(builder, shape, shape_type, types.int64)]
    sizes = zip(cgutils.unpack_tuple(builder, shape), shape_type, strict=True)
    return [context.cast(builder, size, size_type, types.int64) for size, size_type in sizes]


def _compute_byte_count(context: Any, builder: ir.IRBuilder, array_type: Any, sizes: list[ir.Value]) -> ir.Value:
    byte_count = I64(get_item_size(context, array_type.dtype))
    for size in sizes:
        byte_count = builder.mul(byte_count, size)
    return byte_count


def _check_size(context: Any, builder: ir.IRBuilder, byte_count: ir.Value, capacity: ir.Value, message: str) -> None:
    with cgutils.if_unlikely(builder, builder.icmp_unsigned(">", byte_count, capacity)):
        context.call_conv.return_user_exc(builder, IndexError, (message,))
