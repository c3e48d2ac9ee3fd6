"""An explicit SIMD type for kernels. It maps to LLVM's vectors, so every target gets its own instructions.

The operators + - * / & | << >> and the comparisons work lane by lane. A scalar operand is cast to the lane type and
broadcast. Unlike Numba's scalars, lanes are never promoted: integers wrap at their own width. Lane counts, lane indices
and shuffle patterns must be compile-time constants.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from runtime.backends.cpu.compiler import emit_per_target
from runtime.backends.cpu.kernels.intrinsics import (
    I16,
    I32,
    INDEX,
    emit_address,
    emit_call,
    emit_concatenation,
    emit_load,
    emit_pair_products,
    emit_shuffle,
    emit_store,
    emit_x86_instruction,
)

_FLOAT_FLAGS = ("contract", "nsz")  # a multiplication and an addition may fuse, but keep their order


class Vector(types.Type):
    """The Numba type of `lane_count` lanes of the scalar type `dtype`. A comparison gives lanes of `types.boolean`."""

    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        self.is_float = isinstance(dtype, types.Float)
        self.is_signed = getattr(dtype, "signed", False)
        self.bit_count = getattr(dtype, "bitwidth", 1)
        lane_type = ir.FloatType() if self.is_float else ir.IntType(self.bit_count)
        self.llvm_type = ir.VectorType(lane_type, lane_count)
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Vector) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


def _emit_operands(context: Any, builder: ir.IRBuilder, operand_types: Any, operands: Any) -> list[ir.Value]:
    """Return `operands` as vectors of the one vector type among `operand_types`."""
    vector_type = _get_common_type(*operand_types)
    return [
        value if value_type == vector_type else _emit_broadcast(context, builder, value, value_type, vector_type)
        for value, value_type in zip(operands, operand_types, strict=True)
    ]


def _emit_broadcast(context: Any, builder: ir.IRBuilder, value: ir.Value, value_type: Any, vector_type: Vector) -> Any:
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    single_lane = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return emit_shuffle(builder, single_lane, [0] * vector_type.lane_count)


def _get_common_type(*operand_types: Any) -> Vector | None:
    vector_types = {each for each in operand_types if not isinstance(each, types.Number)}
    vector_type = vector_types.pop() if len(vector_types) == 1 else None
    return vector_type if isinstance(vector_type, Vector) else None


def _emit_comparison(builder: ir.IRBuilder, vector_type: Vector, symbol: str, left: Any, right: Any) -> ir.Value:
    if vector_type.is_float:
        return builder.fcmp_ordered(symbol, left, right)
    return (builder.icmp_signed if vector_type.is_signed else builder.icmp_unsigned)(symbol, left, right)


def _define_operator(functions: list[Callable], emit: Callable[..., ir.Value], is_comparison: bool = False) -> None:
    """Make each of the binary `functions` emit `emit(builder, vector_type, left, right)` for vector operands."""

    def resolve_type(left: Any, right: Any) -> Any:
        vector_type = _get_common_type(left, right)
        return Vector(types.boolean, vector_type.lane_count) if vector_type and is_comparison else vector_type

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        vectors = _emit_operands(context, builder, signature.args, operands)
        return emit(builder, _get_common_type(*signature.args), *vectors)

    for function in functions:
        type_callable(function)(lambda context: resolve_type)
        for operand_types in [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
            lower_builtin(function, *operand_types)(lower)


def _define_arithmetic(name: str, float_instruction: str, signed_instruction: str, unsigned_instruction: str) -> None:
    def emit(builder: ir.IRBuilder, vector_type: Vector, left: ir.Value, right: ir.Value) -> ir.Value:
        if vector_type.is_float:
            return getattr(builder, float_instruction)(left, right, flags=_FLOAT_FLAGS)
        return getattr(builder, signed_instruction if vector_type.is_signed else unsigned_instruction)(left, right)

    _define_operator([getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")], emit)


def _define_comparison(function: Callable, symbol: str) -> None:
    _define_operator([function], lambda builder, kind, *pair: _emit_comparison(builder, kind, symbol, *pair), True)


_define_arithmetic("add", "fadd", "add", "add")
_define_arithmetic("sub", "fsub", "sub", "sub")
_define_arithmetic("mul", "fmul", "mul", "mul")
_define_arithmetic("truediv", "fdiv", "", "")
_define_arithmetic("and", "", "and_", "and_")
_define_arithmetic("or", "", "or_", "or_")
_define_arithmetic("lshift", "", "shl", "shl")
_define_arithmetic("rshift", "", "ashr", "lshr")
_define_comparison(operator.lt, "<")
_define_comparison(operator.le, "<=")
_define_comparison(operator.gt, ">")
_define_comparison(operator.ge, ">=")


def _emit_element_address(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any, count: int) -> ir.Value:
    """Return the address of array[index], the first two `arguments`, where `count` elements are accessed."""
    array_type, index_type = signature.args[:2]
    is_tuple = isinstance(index_type, types.BaseTuple)
    indices = cgutils.unpack_tuple(builder, arguments[1]) if is_tuple else [arguments[1]]
    typed_indices = zip(indices, index_type if is_tuple else [index_type], strict=True)
    indices = [context.cast(builder, value, value_type, types.intp) for value, value_type in typed_indices]
    return emit_address(context, builder, array_type, arguments[0], indices, count)


@intrinsic(prefer_literal=True)
def load(typing_context: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Return `lane_count` consecutive elements of a C-contiguous `array`, from a nonnegative `index` per axis."""
    result_type = Vector(array.dtype, lane_count.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        pointer = _emit_element_address(context, builder, signature, arguments, result_type.lane_count)
        return emit_load(builder, pointer, result_type.llvm_type)

    return result_type(array, index, lane_count), generate


@intrinsic
def store(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to the elements of `array` that `load` would read."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        pointer = _emit_element_address(context, builder, signature, arguments, vector.lane_count)
        emit_store(builder, arguments[2], pointer)
        return context.get_dummy_value()

    return (types.void(array, index, vector), generate) if array.dtype == vector.dtype else None


@intrinsic(prefer_literal=True)
def gather_pairs(typing_context: Any, array: Any, indices: Any, start: Any, lane_count: Any) -> Any:
    """Return array[i] and array[i + 1], interleaved, for `lane_count` elements i of uint32 `indices` from `start`.

    It reads each pair with one scalar load, which is faster than a gather instruction on most processors.
    """
    pair_count = lane_count.literal_value
    result_type = Vector(array.dtype, 2 * pair_count)
    pair_type = ir.IntType(2 * result_type.bit_count)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        pairs = ir.VectorType(pair_type, pair_count)(ir.Undefined)
        for lane in range(pair_count):
            position = builder.add(arguments[2], INDEX(lane))
            index = builder.load(emit_address(context, builder, indices, arguments[1], [position]))
            pointer = emit_address(context, builder, array, arguments[0], [builder.zext(index, INDEX)], 2)
            pairs = builder.insert_element(pairs, emit_load(builder, pointer, pair_type), I32(lane))
        return builder.bitcast(pairs, result_type.llvm_type)

    return result_type(array, indices, types.intp, lane_count), generate


@intrinsic(prefer_literal=True)
def broadcast(typing_context: Any, value: Any, lane_count: Any) -> Any:
    """Return `lane_count` copies of the scalar `value`, with its type."""
    result_type = Vector(types.unliteral(value), lane_count.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return _emit_broadcast(context, builder, arguments[0], value, result_type)

    return result_type(value, lane_count), generate


@intrinsic
def convert(typing_context: Any, vector: Any, dtype: Any) -> Any:
    """Return the lanes of `vector` cast to `dtype` as in C: a float is truncated, and must be in range."""
    result_type = Vector(dtype.dtype, vector.lane_count)
    if result_type.is_float:
        instruction = "sitofp" if vector.is_signed else "uitofp"
    elif vector.is_float:
        instruction = "fptosi"
    elif result_type.bit_count < vector.bit_count:
        instruction = "trunc"
    else:
        instruction = "sext" if vector.is_signed else "zext"

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return getattr(builder, instruction)(arguments[0], result_type.llvm_type)

    return result_type(vector, dtype), generate


@intrinsic
def bitcast(typing_context: Any, vector: Any, dtype: Any) -> Any:
    """Return the bits of `vector` as lanes of `dtype`, in little-endian order."""
    result_type = Vector(dtype.dtype, vector.lane_count * vector.bit_count // dtype.dtype.bitwidth)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.bitcast(arguments[0], result_type.llvm_type)

    return result_type(vector, dtype), generate


def _create_extremum(symbol: str) -> Any:
    def resolve(typing_context: Any, left: Any, right: Any) -> Any:
        vector_type = _get_common_type(left, right)

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            vectors = _emit_operands(context, builder, signature.args, arguments)
            flags = ("nsz",) if vector_type.is_float else ()
            return builder.select(_emit_comparison(builder, vector_type, symbol, *vectors), *vectors, flags=flags)

        return vector_type(left, right), generate

    return intrinsic(resolve)


maximum = _create_extremum(">")  # maximum(left, right) is `right` in each lane where either is NaN
minimum = _create_extremum("<")


def _create_float_function(name: str) -> Any:
    def resolve(typing_context: Any, vector: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            return emit_call(builder, f"llvm.{name}.v{vector.lane_count}f32", vector.llvm_type, arguments[0])

        return vector(vector), generate

    return intrinsic(resolve)


square_root = _create_float_function("sqrt")
absolute = _create_float_function("fabs")


@intrinsic
def select(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where the boolean vector `condition` holds, and `if_false` in the others."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.select(arguments[0], *_emit_operands(context, builder, signature.args[1:], arguments[1:]))

    return _get_common_type(if_true, if_false)(condition, if_true, if_false), generate


@intrinsic
def average(typing_context: Any, left: Any, right: Any) -> Any:
    """Return (left + right + 1) >> 1 of two uint16 vectors of 8, 16 or 32 lanes, without overflow."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        def emit(target: Any) -> ir.Value:
            if target.architecture == "x86_64":
                return emit_x86_instruction(builder, target, "pavg.w", I16, *arguments)
            registers = []
            for start in range(0, left.lane_count, 8):
                operands = [emit_shuffle(builder, each, range(start, start + 8)) for each in arguments]
                registers.append(emit_call(builder, "llvm.aarch64.neon.urhadd.v8i16", operands[0].type, *operands))
            return emit_concatenation(builder, registers)

        return emit_per_target(builder, emit)

    return left(left, right), generate


@intrinsic
def multiply_add_pairs(typing_context: Any, left: Any, right: Any) -> Any:
    """Return left[2i] * right[2i] + left[2i + 1] * right[2i + 1] of two int16 vectors, as int32."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return emit_per_target(builder, lambda target: emit_pair_products(builder, target, *arguments))

    return Vector(types.int32, left.lane_count // 2)(left, right), generate


@intrinsic
def concatenate(typing_context: Any, vectors: Any) -> Any:
    """Return one vector with the lanes of a tuple of `vectors`, whose length is a power of two."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return emit_concatenation(builder, cgutils.unpack_tuple(builder, arguments[0]))

    return Vector(vectors.dtype.dtype, vectors.count * vectors.dtype.lane_count)(vectors), generate


@intrinsic
def interleave(typing_context: Any, even: Any, odd: Any) -> Any:
    """Return even[0], odd[0], even[1], odd[1] and so on."""
    indices = [lane + start for lane in range(even.lane_count) for start in (0, even.lane_count)]

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return emit_shuffle(builder, arguments[0], indices, arguments[1])

    return Vector(even.dtype, len(indices))(even, odd), generate


@intrinsic(prefer_literal=True)
def slice_lanes(typing_context: Any, vector: Any, start: Any, stop: Any, step: Any) -> Any:
    """Return vector[start:stop:step]."""
    indices = range(start.literal_value, stop.literal_value, step.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return emit_shuffle(builder, arguments[0], indices)

    return Vector(vector.dtype, len(indices))(vector, start, stop, step), generate


def create_shuffle(indices: Sequence[int]) -> Any:
    """Return a function for kernels that maps a vector to its lanes `indices`."""

    def resolve(typing_context: Any, vector: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            return emit_shuffle(builder, arguments[0], indices)

        return Vector(vector.dtype, len(indices))(vector), generate

    return intrinsic(resolve)


@intrinsic
def get_lane(typing_context: Any, vector: Any, index: Any) -> Any:
    """Return the scalar vector[index]."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.extract_element(*arguments)

    return vector.dtype(vector, types.intp), generate


@intrinsic
def pack_bits(typing_context: Any, condition: Any) -> Any:
    """Return a uint64 whose bit i is lane i of the boolean vector `condition`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(condition.lane_count)), INDEX)

    return types.uint64(condition), generate


def _create_reduction(combine: Callable[[ir.IRBuilder, Vector, ir.Value, ir.Value], ir.Value]) -> Any:
    def resolve(typing_context: Any, vector: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            value = arguments[0]
            while (half := value.type.count // 2) > 0:
                halves = [emit_shuffle(builder, value, range(start, start + half)) for start in (0, half)]
                value = combine(builder, vector, *halves)
            return builder.extract_element(value, I32(0))

        return vector.dtype(vector), generate

    return intrinsic(resolve)


sum_lanes = _create_reduction(lambda builder, kind, *pair: (builder.fadd if kind.is_float else builder.add)(*pair))
max_lanes = _create_reduction(
    lambda builder, kind, *pair: builder.select(_emit_comparison(builder, kind, ">", *pair), *pair)
)
