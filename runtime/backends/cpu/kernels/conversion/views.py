"""The input of a conversion, and access to its rows."""

from numpy import bool_, float64, int64, uint8, uint16

from runtime.backends.cpu.compiler import (
    Array,
    entry_point,
    kernel,
    reinterpret,
    struct,
)


@struct
class ImageView:
    """Interleaved pixels. Row y starts at data[offset + y * row_stride], and `row_stride` may be negative."""

    data: Array(uint8, None)
    offset: int64
    row_stride: int64
    height: int64
    width: int64
    channel_count: int64  # 1, 3 or 4
    bytes_per_channel: int64  # 1 or 2


@struct
class Conversion:
    """The input of `convert_image`."""

    image: ImageView  # gray, or color with an optional alpha channel
    is_rgb: bool_  # else the first channel is blue
    mask: ImageView  # of the image's size, or of height 0 for none. It allows pixels with a nonzero color
    low: float64  # the 16-bit values that map to 0 and 255. They are estimated unless low < high
    high: float64
    height: int64  # of the frame, at most that of the image
    width: int64


@kernel
def is_view_valid(view):
    if not (0 < min(view.height, view.width) <= max(view.height, view.width, abs(view.row_stride)) < 1 << 31):
        return False
    last_offset = view.offset + (view.height - 1) * view.row_stride
    row_bytes = view.width * view.channel_count * view.bytes_per_channel
    is_inside = 0 <= min(view.offset, last_offset) <= max(view.offset, last_offset) <= len(view.data) - row_bytes
    return is_inside and view.channel_count in (1, 3, 4) and view.bytes_per_channel in (1, 2)


@entry_point
def needs_mask(conversion: Conversion) -> bool_:
    """Return whether `convert_image` writes a mask: if there is a mask or an alpha channel."""
    return conversion.mask.height > 0 or conversion.image.channel_count == 4


@kernel(inline="always")  # Numba cannot otherwise return a view
def get_row(view, y):
    start = view.offset + y * view.row_stride
    return view.data[start : start + view.width * view.channel_count * view.bytes_per_channel]


@kernel(inline="always")
def get_words(row):
    return reinterpret(row, uint16, (len(row) // 2,))
