"""Points and row-major 2x2 affines as tuples, and their rows in arrays."""

from numpy import float32

from runtime.backends.cpu.compiler import (
    inline_kernel,
)

FAR_PX = 1e9
IDENTITY = (float32(1), float32(0), float32(0), float32(1))


@inline_kernel
def get_point(points, row):
    return points[row, 0], points[row, 1]


@inline_kernel
def set_row(array, row, values):
    for column, value in enumerate(values):
        array[row, column] = value


@inline_kernel
def get_affine(affines, row):
    return affines[row, 0], affines[row, 1], affines[row, 2], affines[row, 3]


@inline_kernel
def invert_affine(affine):
    scale = float32(1) / (affine[0] * affine[3] - affine[1] * affine[2])
    return affine[3] * scale, -affine[1] * scale, -affine[2] * scale, affine[0] * scale


@inline_kernel
def compute_squared_distance(point0, point1):
    dx = point1[0] - point0[0]
    dy = point1[1] - point0[1]
    return dx * dx + dy * dy
