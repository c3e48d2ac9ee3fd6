"""Uploads of host arrays through reusable pinned memory."""

from concurrent.futures import Executor, wait

import numpy as np
from numpy.typing import DTypeLike

from runtime.backends.gpu.cuda.memory import DeviceTensor, allocate_pinned, allocate_tensor, round_up_to_power_of_two
from runtime.backends.gpu.cuda.stream import Stream

MIN_CAPACITY_BYTES = 1 << 16
MIN_CHUNKED_BYTES = 2 << 20  # below this, waking a thread takes longer than its part of the copy
CHUNK_COUNT = 4


class StagingBuffer:
    """A pinned buffer and a device buffer, which grow in powers of two.

    Args:
        executor: Shares the host's copy of a large array. With None, the calling thread does all of it.
    """

    def __init__(self, executor: Executor | None = None) -> None:
        self._executor = executor
        self._buffers: tuple[np.ndarray, DeviceTensor] | None = None

    def upload(self, stream: Stream, array: np.ndarray, dtype: DTypeLike) -> DeviceTensor:
        """Enqueue the upload of `array` as `dtype`. `stream` must be synchronized before the next call."""
        byte_count = array.size * np.dtype(dtype).itemsize
        if self._buffers is None or len(self._buffers[0]) < byte_count:
            capacity = max(round_up_to_power_of_two(byte_count), MIN_CAPACITY_BYTES)
            self._buffers = (allocate_pinned(capacity), allocate_tensor(capacity, np.uint8))
        staged = np.ndarray(array.shape, dtype, self._buffers[0])
        tensor = self._buffers[1].create_view(array.shape, dtype)
        if byte_count < MIN_CHUNKED_BYTES:
            np.copyto(staged, array, "unsafe")
            stream.upload(tensor, staged)
        else:
            self._upload_chunks(stream, array, staged, tensor)
        return tensor

    def _upload_chunks(self, stream: Stream, array: np.ndarray, staged: np.ndarray, tensor: DeviceTensor) -> None:
        """Start the transfer of each chunk as soon as it is staged."""
        row_count = -(-len(array) // CHUNK_COUNT)

        def stage_chunk(start: int) -> None:
            np.copyto(staged[start : start + row_count], array[start : start + row_count], "unsafe")

        starts = range(0, len(array), row_count)
        futures = {start: self._executor.submit(stage_chunk, start) for start in starts[1:]} if self._executor else {}
        try:
            for start in starts:
                if start in futures and not futures[start].cancel():
                    futures[start].result()
                else:
                    stage_chunk(start)
                stream.upload(tensor.slice_rows(start, row_count), staged[start : start + row_count])
        except BaseException:
            wait(futures.values())
            raise
