"""Operations that LLVM does not generate from plain Numba loops. Each gives the same integers on every target."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from runtime.backends.cpu.compiler import emit_per_target

TILE_ROWS = 4
TILE_COLUMNS = 16
TILE_DEPTH = 4  # consecutive elements of the inner dimension that one instruction adds to one lane
ACTIVATION_MAX = 127  # of the left operand: two products then fit int16, and the byte is valid as int8 too

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
INDEX = ir.IntType(64)
TILE_ROW_TYPE = ir.VectorType(I32, TILE_COLUMNS)

# Adds TILE_DEPTH products to each lane: (builder, accumulator, left bytes, right bytes) -> accumulator
Accumulate = Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]


@intrinsic
def count_trailing_zeros(typing_context: Any, value: Any) -> Any:
    """Return the index of the lowest set bit of a nonzero uint64 `value`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return types.int64(types.uint64), generate


@intrinsic
def add_atomically(typing_context: Any, counter: Any, value: Any) -> Any:
    """Add `value` to counter[0], of an int64 array that threads share, and return the previous value."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        pointer = emit_address(context, builder, counter, arguments[0], [INDEX(0)])
        return builder.atomic_rmw("add", pointer, arguments[1], "monotonic")

    return types.int64(counter, types.int64), generate


@intrinsic
def multiply_tile(
    typing_context: Any,
    left: Any,
    row: Any,
    column: Any,
    weights: Any,
    bias: Any,
    panel: Any,
    output: Any,
    output_row: Any,
    output_column: Any,
) -> Any:
    """Write left[row : row + 4, column : column + depth] @ weights[panel] + bias[panel] to a 4x16 tile of `output`.

    Args:
        left: (rows, columns) uint8 in 0..ACTIVATION_MAX.
        weights: (panels, depth / 4, 16, 4) int8. Element (k, n) of a panel is at [k // 4, n, k % 4].
        bias: (panels, 16) int32.
        output: int32 or int16. An int32 sum cannot wrap while depth <= 65,536 and |bias| <= 2**30. An int16 output is
            the sum modulo 2**16, which is faster on AVX2: the caller must prove that the final sum fits.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        is_int16 = output.dtype == types.int16
        bias_pointer = emit_address(context, builder, bias, arguments[4], [arguments[5], INDEX(0)], TILE_COLUMNS)
        bias_vector = emit_load(builder, bias_pointer, TILE_ROW_TYPE)

        def emit(target: Any) -> None:
            is_split = is_int16 and has_split_lanes(target)
            initial = builder.and_(bias_vector, TILE_ROW_TYPE([0xFFFF] * TILE_COLUMNS)) if is_split else bias_vector
            operand_types = [signature.args[position] for position in (0, 3)]
            operands = [arguments[position] for position in (0, 1, 2, 3, 5)]
            rows = emit_tile(context, builder, target, operand_types, operands, initial, is_split)
            for index, sums in enumerate(rows):
                if is_split:
                    sums = _add_pairs(builder, builder.bitcast(sums, ir.VectorType(I16, 2 * TILE_COLUMNS)))
                elif is_int16:
                    sums = builder.trunc(sums, ir.VectorType(I16, TILE_COLUMNS))
                indices = [builder.add(arguments[7], INDEX(index)), arguments[8]]
                emit_store(builder, sums, emit_address(context, builder, output, arguments[6], indices, TILE_COLUMNS))

        emit_per_target(builder, emit)
        return context.get_dummy_value()

    index = types.intp
    return types.void(left, index, index, weights, bias, index, output, index, index), generate


def has_split_lanes(target: Any) -> bool:
    """Return whether `target` is faster with two int16 sums per lane, as it has no four-way dot product."""
    return target.instruction_set in ("avx2", "portable")


def emit_tile(
    context: Any,
    builder: ir.IRBuilder,
    target: Any,
    operand_types: Sequence[Any],
    operands: Sequence[ir.Value],
    initial: ir.Value,
    is_split: bool,
    unroll_count: int = 1,
) -> list[ir.Value]:
    """Return the TILE_ROWS rows of a tile, each of TILE_ROW_TYPE and starting from `initial`.

    `operands` are `multiply_tile`'s left, row, column, weights and panel, and `operand_types` are the types of left and
    weights. If `is_split`, a lane holds two int16 sums: over the elements k with k % 4 < 2, and over the others.
    The depth must be a multiple of TILE_DEPTH * `unroll_count`.
    """
    left, row, column, weights, panel = operands
    left_type, weights_type = operand_types
    lane_count, accumulate = _select_instruction(target, is_split)
    bytes_type = ir.VectorType(I8, TILE_DEPTH * lane_count)
    starts = range(0, TILE_COLUMNS, lane_count)
    initial_vectors = [emit_shuffle(builder, initial, range(start, start + lane_count)) for start in starts]
    accumulators = [[cgutils.alloca_once_value(builder, each) for each in initial_vectors] for _ in range(TILE_ROWS)]

    def emit_step(step: ir.Value) -> None:
        right_vectors = []
        for start in starts:
            pointer = emit_address(context, builder, weights_type, weights, [panel, step, INDEX(start), INDEX(0)])
            right_vectors.append(emit_load(builder, pointer, bytes_type))
        depth_index = builder.add(column, builder.mul(step, INDEX(TILE_DEPTH)))
        for index, row_accumulators in enumerate(accumulators):
            indices = [builder.add(row, INDEX(index)), depth_index]
            pointer = emit_address(context, builder, left_type, left, indices, TILE_DEPTH)
            word = emit_load(builder, pointer, ir.VectorType(I32, 1))
            left_vector = builder.bitcast(emit_shuffle(builder, word, [0] * lane_count), bytes_type)
            for accumulator, right_vector in zip(row_accumulators, right_vectors, strict=True):
                builder.store(accumulate(builder, builder.load(accumulator), left_vector, right_vector), accumulator)

    step_count = builder.extract_value(context.make_array(weights_type)(context, builder, weights).shape, 1)
    with cgutils.for_range(builder, builder.udiv(step_count, INDEX(unroll_count))) as loop:
        for offset in range(unroll_count):
            emit_step(builder.add(builder.mul(loop.index, INDEX(unroll_count)), INDEX(offset)))
    return [emit_concatenation(builder, [builder.load(slot) for slot in slots]) for slots in accumulators]


def emit_pair_products(builder: ir.IRBuilder, target: Any, left: ir.Value, right: ir.Value) -> ir.Value:
    """Return left[2i] * right[2i] + left[2i + 1] * right[2i + 1] of two int16 vectors, as int32."""
    if target.architecture == "x86_64" and left.type.count % 8 == 0:
        return emit_x86_instruction(builder, target, "pmadd.wd", I32, left, right)
    wide_type = ir.VectorType(I32, left.type.count)
    return _add_pairs(builder, builder.mul(builder.sext(left, wide_type), builder.sext(right, wide_type)))


def emit_x86_instruction(
    builder: ir.IRBuilder, target: Any, name: str, lane_type: ir.IntType, left: ir.Value, right: ir.Value
) -> ir.Value:
    """Apply the SSE2 or AVX2 instruction `name` to each register of two vectors. The result has lanes of `lane_type`.

    LLVM recognizes the portable form of these instructions, but its own simplifications often destroy that form first.
    """
    lane_bits = left.type.element.width
    is_avx2 = target.instruction_set != "portable" and left.type.count * lane_bits % 256 == 0
    register_bits = 256 if is_avx2 else 128
    result_type = ir.VectorType(lane_type, register_bits // lane_type.width)
    results = []
    for start in range(0, left.type.count, register_bits // lane_bits):
        lanes = range(start, start + register_bits // lane_bits)
        operands = [emit_shuffle(builder, vector, lanes) for vector in (left, right)]
        results.append(emit_call(builder, f"llvm.x86.{'avx2' if is_avx2 else 'sse2'}.{name}", result_type, *operands))
    return emit_concatenation(builder, results)


def _select_instruction(target: Any, is_split: bool) -> tuple[int, Accumulate]:
    """Return the number of int32 lanes in a register, and the function that accumulates into them."""
    paths: dict[str, tuple[int, Accumulate]] = {
        "vnni": (16 if target.name == "x86_64_avx512vnni" else 8, _accumulate_vnni),
        "avx2": (8, _accumulate_avx2_int16 if is_split else _accumulate_avx2),
        "dotprod": (4, _accumulate_sdot),
        "portable": (4, _accumulate_portable_int16 if is_split else _accumulate_portable),
    }
    return paths[target.instruction_set]


def _accumulate_vnni(builder: ir.IRBuilder, total: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    # LLVM 22 takes byte vectors, and upgrades these int32 operands of earlier versions when it parses the module.
    operands = [builder.bitcast(vector, total.type) for vector in (left, right)]
    return emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * total.type.count}", total.type, total, *operands)


def _accumulate_sdot(builder: ir.IRBuilder, total: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    return emit_call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, right, left)


def _accumulate_avx2(builder: ir.IRBuilder, total: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    pairs = emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), left, right)
    return builder.add(total, emit_call(builder, "llvm.x86.avx2.pmadd.wd", total.type, pairs, pairs.type([1] * 16)))


def _accumulate_avx2_int16(builder: ir.IRBuilder, total: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    """Each int32 lane of `total` holds two int16 partial sums."""
    pairs = emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), left, right)
    return builder.bitcast(builder.add(builder.bitcast(total, pairs.type), pairs), total.type)


def _accumulate_portable(builder: ir.IRBuilder, total: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    pairs = _multiply_pairs(builder, left, right)
    return builder.add(total, _add_pairs(builder, builder.sext(pairs, ir.VectorType(I32, pairs.type.count))))


def _accumulate_portable_int16(builder: ir.IRBuilder, total: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    """Each int32 lane of `total` holds two int16 partial sums."""
    pairs = _multiply_pairs(builder, left, right)
    return builder.bitcast(builder.add(builder.bitcast(total, pairs.type), pairs), total.type)


def _multiply_pairs(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Return the int16 sums of the products of adjacent bytes, as pmaddubsw does, in target-independent IR."""
    words_type = ir.VectorType(I16, left.type.count // 2)
    eight = words_type([8] * words_type.count)
    words = [builder.bitcast(vector, words_type) for vector in (left, right)]
    low = builder.mul(*(builder.ashr(builder.shl(vector, eight), eight) for vector in words))
    return builder.add(low, builder.mul(*(builder.ashr(vector, eight) for vector in words)))


def _add_pairs(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.add(*(emit_shuffle(builder, vector, range(start, vector.type.count, 2)) for start in (0, 1)))


def emit_address(
    context: Any,
    builder: ir.IRBuilder,
    array_type: Any,
    array: ir.Value,
    indices: Sequence[ir.Value],
    element_count: int = 1,
) -> ir.Value:
    """Return the address of array[indices]. With bounds checking, `element_count` elements must fit the last axis."""
    structure = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        shape = cgutils.unpack_tuple(builder, structure.shape)
        last_index = builder.add(indices[-1], INDEX(element_count - 1))
        for index, size in [*zip(indices, shape, strict=True), (last_index, shape[-1])]:
            cgutils.do_boundscheck(context, builder, index, size)
    return cgutils.get_item_pointer(context, builder, array_type, structure, list(indices))


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, value_type: ir.Type) -> ir.Value:
    """Return an unaligned load of `value_type` from `pointer`."""
    return builder.load(builder.bitcast(pointer, value_type.as_pointer()), align=1, typ=value_type)


def emit_store(builder: ir.IRBuilder, value: ir.Value, pointer: ir.Value) -> None:
    """Emit an unaligned store of `value` to `pointer`."""
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_shuffle(
    builder: ir.IRBuilder, vector: ir.Value, indices: Sequence[int], second: ir.Value | None = None
) -> ir.Value:
    """Return the lanes `indices` of `vector` followed by `second`."""
    mask = ir.VectorType(I32, len(indices))(list(indices))
    return builder.shuffle_vector(vector, vector if second is None else second, mask)


def emit_concatenation(builder: ir.IRBuilder, vectors: Sequence[ir.Value]) -> ir.Value:
    """Return one vector with the lanes of `vectors`, whose count is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    low = emit_concatenation(builder, vectors[: len(vectors) // 2])
    high = emit_concatenation(builder, vectors[len(vectors) // 2 :])
    return emit_shuffle(builder, low, range(2 * low.type.count), high)


def emit_call(builder: ir.IRBuilder, name: str, result_type: ir.Type, *operands: ir.Value) -> ir.Value:
    """Return a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)
