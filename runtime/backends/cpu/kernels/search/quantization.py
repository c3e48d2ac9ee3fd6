"""Descriptors as 8-bit integers whose dot products fit int16."""

import math

from numpy import float32, int32, uint8, uint32

from runtime.backends.cpu.compiler import (
    Array,
    MutableArray,
    allocate,
    allocate_stack,
    entry_point,
    kernel,
    reinterpret,
    struct,
)
from runtime.core.constants import MIN_DESCRIPTOR_NORM

ZERO_POINT = 64
_MAX_MAGNITUDE = 63
_MAX_QUANTIZED_NORM = 180  # its square is below 2**15, so by Cauchy-Schwarz no dot product exceeds int16


@struct
class DescriptorSet:
    """Descriptors of any norm, and the fields that `quantize_descriptors` derives from them."""

    values: Array(float32, "N", None)
    inverse_norms: MutableArray(float32, "N")  # 0 for a descriptor that counts as zero
    quantized: MutableArray(uint8, "N", None)  # the shape of `values`; ZERO_POINT + scale x the unit descriptor
    scale: MutableArray(float32, 1)


@kernel
def allocate_descriptor_set(arena, values):
    """Return a `DescriptorSet` of `values` whose other fields are uninitialized arrays from `arena`."""
    inverse_norms = allocate(arena, float32, len(values))
    return DescriptorSet(values, inverse_norms, allocate(arena, uint8, values.shape), allocate(arena, float32, 1))


@entry_point
def quantize_descriptors(descriptors: DescriptorSet) -> None:
    """Fill the fields of `descriptors` from its `values`, at the largest scale that neither clips nor overflows."""
    count, dimension = descriptors.values.shape
    largest_element = float32(0)
    bits = allocate_stack(uint32, 1)
    for index in range(count):
        values = descriptors.values[index]
        value_bits = reinterpret(values, uint32, dimension)
        squared_norm = float32(0)
        largest_bits = uint32(0)
        for element in range(dimension):
            squared_norm += values[element] * values[element]
            largest_bits = max(largest_bits, uint32(value_bits[element] & 0x7FFFFFFF))
        descriptors.inverse_norms[index] = 0
        if MIN_DESCRIPTOR_NORM**2 < squared_norm < MIN_DESCRIPTOR_NORM**-2:
            inverse_norm = float32(1) / math.sqrt(squared_norm)
            descriptors.inverse_norms[index] = inverse_norm
            bits[0] = largest_bits
            largest_element = max(largest_element, reinterpret(bits, float32, 1)[0] * inverse_norm)

    # Rounding adds at most 1/2 to an element, and at most doubles it.
    safe_scale = max(_MAX_QUANTIZED_NORM - 0.5 * math.sqrt(dimension), 0.5 * _MAX_QUANTIZED_NORM)
    scale = float32(min(safe_scale, _MAX_MAGNITUDE / largest_element))
    descriptors.scale[0] = scale
    for index in range(count):
        values = descriptors.values[index]
        quantized = descriptors.quantized[index]
        factor = scale * descriptors.inverse_norms[index]
        if factor > 0:
            for element in range(dimension):
                quantized[element] = uint8(int32(values[element] * factor + float32(ZERO_POINT + 0.5)))
        else:
            quantized.fill(ZERO_POINT)
