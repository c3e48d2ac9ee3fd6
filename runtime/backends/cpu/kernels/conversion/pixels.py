"""The gray values and the mask of one row of an image, at its full resolution."""

from numpy import float32, int16, int32, uint8, uint16, uint32, uint64

from runtime.backends.cpu.compiler import (
    inline_kernel,
    kernel,
)
from runtime.backends.cpu.kernels.conversion.views import get_row, get_words
from runtime.backends.cpu.kernels.vector import (
    bitcast,
    broadcast,
    concatenate,
    convert,
    create_shuffle,
    load,
    maximum,
    minimum,
    multiply_add_pairs,
    store,
)
from runtime.core.constants import (
    BACKGROUND_GRAY,
)

LANES = 8

# The luma weights of ITU-R BT.601, in the fixed point that OpenCV uses.
LUMA_BITS = 15
BLUE_WEIGHT = 3735
GREEN_WEIGHT = 19235
RED_WEIGHT = 9798

_expand_triples = create_shuffle(
    [16 * (pixel // 4) + 3 * (pixel % 4) + byte for pixel in range(8) for byte in range(4)]
)


@inline_kernel
def compute_luma(values, x, channel_count, is_rgb):
    first = uint64(x * channel_count)
    if channel_count == 1:
        return uint32(values[first])
    total = (RED_WEIGHT if is_rgb else BLUE_WEIGHT) * values[first] + GREEN_WEIGHT * values[first + uint64(1)]
    total += (BLUE_WEIGHT if is_rgb else RED_WEIGHT) * values[first + uint64(2)]
    return uint32(uint32(total + (1 << (LUMA_BITS - 1))) >> LUMA_BITS)


@inline_kernel
def _compute_luma_vector(row, x, channel_count, outer_weights):
    """Return the int32 luma of LANES pixels from `x`. With three channels, it reads 4 bytes beyond them."""
    if channel_count == 3:
        pixels = _expand_triples(concatenate((load(row, 3 * x, 16), load(row, 3 * x + 12, 16))))
    else:
        pixels = load(row, 4 * x, 32)
    words = bitcast(pixels, uint16)
    total = multiply_add_pairs(bitcast(words & 255, int16), outer_weights)
    total += multiply_add_pairs(bitcast(words >> 8, int16), bitcast(broadcast(int32(GREEN_WEIGHT), LANES), int16))
    return (total + (1 << (LUMA_BITS - 1))) >> LUMA_BITS


@inline_kernel
def _convert_color_row(row, width, channel_count, is_rgb, gray):
    packed_weights = RED_WEIGHT | BLUE_WEIGHT << 16 if is_rgb else BLUE_WEIGHT | RED_WEIGHT << 16
    weights = bitcast(broadcast(int32(packed_weights), LANES), int16)
    vector_width = max(width - 2, 0) // (4 * LANES) * (4 * LANES)
    for x in range(0, vector_width, 4 * LANES):
        luma = concatenate(
            (
                _compute_luma_vector(row, x, channel_count, weights),
                _compute_luma_vector(row, x + LANES, channel_count, weights),
                _compute_luma_vector(row, x + 2 * LANES, channel_count, weights),
                _compute_luma_vector(row, x + 3 * LANES, channel_count, weights),
            )
        )
        store(gray, x, convert(minimum(maximum(luma, 0), 255), uint8))
    for x in range(vector_width, width):
        gray[x] = compute_luma(row, x, channel_count, is_rgb)


@inline_kernel(fastmath=False)
def _round_to_byte(value):
    """Round a float32 `value` in [0, 255.5) to the nearest integer, and ties to even."""
    return uint8(float32(value + float32(1 << 23)).view(int32))


@inline_kernel(fastmath=False)
def _scale_row(words, width, channel_count, is_rgb, low, high, gray):
    offset = float32(low)
    span = float32(high - low)
    gain = float32(min(255 / (high - low), 1e38))
    for x in range(width):
        value = float32(int32(compute_luma(words, x, channel_count, is_rgb))) - offset
        value = value if value > 0 else float32(0)
        gray[x] = _round_to_byte((value if value < span else span) * gain)


@inline_kernel
def _composite_row(values, width, opaque_value, gray):
    """Blend `gray` with the background by the alpha channel of `values`."""
    alpha_bits = opaque_value
    for x in range(width):
        alpha_bits &= values[uint64(4 * x + 3)]
    if alpha_bits != opaque_value:
        for x in range(width):
            opacity = float32(values[uint64(4 * x + 3)]) / float32(opaque_value)
            gray[x] = _round_to_byte(float32(BACKGROUND_GRAY) + opacity * float32(int32(gray[x]) - BACKGROUND_GRAY))


@kernel
def convert_row(conversion, low, high, y, gray):
    """Write row `y` of the image to `gray`, at its full resolution."""
    image = conversion.image
    row = get_row(image, y)
    if image.bytes_per_channel == 2 and image.channel_count == 1:
        _scale_row(get_words(row), image.width, 1, False, low, high, gray)
    elif image.bytes_per_channel == 2:
        _scale_row(get_words(row), image.width, image.channel_count, conversion.is_rgb, low, high, gray)
        if image.channel_count == 4:
            _composite_row(get_words(row), image.width, uint16(65535), gray)
    elif image.channel_count == 3:
        _convert_color_row(row, image.width, 3, conversion.is_rgb, gray)
    elif image.channel_count == 4:
        _convert_color_row(row, image.width, 4, conversion.is_rgb, gray)
        _composite_row(row, image.width, uint8(255), gray)
    else:
        for x in range(image.width):
            gray[x] = row[x]


@inline_kernel
def _restrict_row(row, start, pixel_bytes, first_byte, end_byte, allowed):
    """Clear allowed[n] if the bytes `first_byte` to `end_byte` of pixel `start` + n of `row` are all zero."""
    for x in range(len(allowed)):
        bits = uint8(0)
        for byte in range(first_byte, end_byte):
            bits |= row[uint64((start + x) * pixel_bytes + byte)]
        allowed[x] &= bits != 0


@kernel
def exclude_pixels(conversion, y, start, allowed):
    """Clear the elements of `allowed` whose pixels, in row `y` from column `start`, are masked or transparent."""
    image = conversion.image
    mask = conversion.mask
    if mask.height and mask.channel_count * mask.bytes_per_channel == 1:  # constants let the common cases vectorize
        _restrict_row(get_row(mask, y), start, 1, 0, 1, allowed)
    elif mask.height:
        color_bytes = min(mask.channel_count, 3) * mask.bytes_per_channel
        _restrict_row(get_row(mask, y), start, mask.channel_count * mask.bytes_per_channel, 0, color_bytes, allowed)
    if image.channel_count == 4 and image.bytes_per_channel == 1:
        _restrict_row(get_row(image, y), start, 4, 3, 4, allowed)
    elif image.channel_count == 4:
        _restrict_row(get_row(image, y), start, 8, 6, 8, allowed)
