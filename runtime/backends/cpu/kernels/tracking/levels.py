"""The two pyramid levels on which tracks are aligned, and the conversion of image pixels to theirs."""

from numpy import float32, uint16, uint32

from runtime.backends.cpu.compiler import (
    inline_kernel,
    kernel,
)
from runtime.backends.cpu.kernels.template_alignment import (
    WINDOW_SIZE,
    is_inside_image,
    measure_cornerness,
)
from runtime.backends.cpu.kernels.vector import (
    bitcast,
    convert,
    load,
    store,
)


@kernel
def halve_image(source, target):
    """Fill `target` with the means of the 2x2 blocks of `source`."""
    for y in range(target.height):
        for block in range((target.width + 15) // 16):
            start = 2 * y * source.stride + 32 * block
            sums = load(source.pixels, start, 32) + load(source.pixels, start + source.stride, 32)
            pairs = bitcast(sums, uint32)
            store(
                target.pixels, y * target.stride + 16 * block, convert(((pairs & 0xFFFF) + (pairs >> 16)) >> 2, uint16)
            )


@kernel
def fill_padding(image):
    """Replicate the edges of `image` into the padding between its rows, which a window reads as it leaves."""
    middle = (image.width + image.stride + 1) // 2
    for y in range(image.height if image.width else 0):
        row = image.pixels[y * image.stride :]
        row[image.width : middle] = row[image.width - 1]
        row[middle : image.stride] = row[image.stride if y + 1 < image.height else 0]


@inline_kernel
def get_level(images, level):
    return images[1] if level else images[0]


@inline_kernel
def _get_level_scales(frame, level):
    """Return the pixels of pyramid `level` per image pixel, along x and y."""
    height, width = frame.gray.shape
    return float32(width / (frame.image_width << level)), float32(height / (frame.image_height << level))


@inline_kernel
def to_level(frame, level, point):
    scale_x, scale_y = _get_level_scales(frame, level)
    half = float32(0.5)
    return (point[0] + half) * scale_x - half, (point[1] + half) * scale_y - half


@inline_kernel
def from_level(frame, level, point):
    scale_x, scale_y = _get_level_scales(frame, level)
    half = float32(0.5)
    return (point[0] + half) / scale_x - half, (point[1] + half) / scale_y - half


@inline_kernel
def get_pixel_size(frame):
    """Return the image pixels per frame pixel."""
    return float32(max(frame.image_width, frame.image_height) / max(frame.gray.shape))


@inline_kernel
def is_window_inside(frame, images, level, point):
    x, y = to_level(frame, level, point)
    return is_inside_image(get_level(images, level), x, y, WINDOW_SIZE // 2 - 2)


@inline_kernel
def measure_level_cornerness(frame, images, level, point):
    x, y = to_level(frame, level, point)
    return measure_cornerness(get_level(images, level), x, y)
