"""The image pyramid."""

import math

from runtime.backends.gpu.cuda.launch import LaunchConfig
from runtime.backends.gpu.cuda.memory import DeviceTensor, Shape, allocate_tensor
from runtime.backends.gpu.cuda.stream import Stream
from runtime.core.config import SamplingPattern
from runtime.core.constants import NOISE_LEVEL


def compute_level_shapes(shape: Shape, level_count: int) -> list[Shape]:
    """Return the (height, width) of each level of a pyramid whose level 0 has `shape`."""
    return [tuple(math.ceil(side / 2**level) for side in shape) for level in range(level_count)]


def allocate_levels(shapes: list[Shape]) -> DeviceTensor:
    """Return one float32 tensor for levels of these `shapes`, each after the previous one."""
    return allocate_tensor(sum(map(math.prod, shapes)))


class Pyramid:
    """The float32 intensities of frames of one (height, width), at each level that `pattern` or the selection reads."""

    def __init__(self, stream: Stream, pattern: SamplingPattern, shape: Shape, min_level_count: int = 1) -> None:
        self._stream = stream
        self._lut = stream.create_tensor(pattern.intensity_lut)
        self._shapes = compute_level_shapes(shape, max(pattern.level_count, min_level_count, NOISE_LEVEL + 1))
        self.height, self.width = shape
        self.levels = allocate_levels(self._shapes)

    def build(self, gray: DeviceTensor) -> None:
        """Enqueue the computation of all levels from the uint8 frame `gray`."""
        self._stream.launch(
            "apply_lut",
            LaunchConfig.thread_per_pixel(self._shapes[0]),
            gray=gray,
            lut=self._lut,
            width=self.width,
            height=self.height,
            pyramid=self.levels,
        )
        for level_index in range(1, len(self._shapes)):
            self._stream.launch(
                "downsample_level",
                LaunchConfig.thread_per_pixel(self._shapes[level_index]),
                pyramid=self.levels,
                level_index=level_index,
                width=self.width,
                height=self.height,
            )
