"""Device copies of the descriptors and frames that the backend has returned, so that matching them uploads nothing."""

import weakref
from typing import Any

import numpy as np

from runtime.backends.gpu.cuda.memory import DeviceTensor, Shape, allocate_tensor
from runtime.backends.gpu.cuda.stream import StreamLock

MAX_CACHE_BYTES = 32 << 20
MIN_ENTRY_COUNT = 2  # a pair is kept at any size


class DeviceFrame:
    """A uint8 frame on the device. `np.asarray` downloads it once, and returns a read-only array.

    Attributes:
        tensor: The device copy, or None once the cache has evicted it.
    """

    dtype = np.dtype(np.uint8)

    def __init__(self, lock: StreamLock, tensor: DeviceTensor) -> None:
        self.lock = lock
        self.tensor: DeviceTensor | None = tensor
        self.shape = tensor.shape
        self._host_copy: np.ndarray | None = None

    def download(self) -> np.ndarray:
        """Return the host copy.

        Raises:
            BackendError: it has to be downloaded, and the process was forked.
        """
        if self._host_copy is None:
            with self.lock as stream:
                if self.tensor is not None:
                    pixels = stream.read_tensor(self.tensor)
                    pixels.flags.writeable = False
                    self._host_copy = pixels
        assert self._host_copy is not None
        return self._host_copy

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.download(), dtype) if copy else np.asarray(self.download(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self.download(),)


class CacheEntry:
    """One device buffer, with weak references to the host objects whose copies it holds."""

    def __init__(self, buffer: DeviceTensor, frame: DeviceFrame) -> None:
        self.buffer = buffer
        self.get_frame = weakref.ref(frame)
        self._descriptors: weakref.ref[np.ndarray] | None = None

    def attach_descriptors(self, descriptors: np.ndarray) -> None:
        """Declare that the buffer starts with `descriptors`, which become read-only so that the two stay equal."""
        descriptors.flags.writeable = False
        self._descriptors = weakref.ref(descriptors)

    def get_descriptors(self) -> np.ndarray | None:
        """Return the attached descriptors, unless they have been collected."""
        return None if self._descriptors is None else self._descriptors()


class DeviceFeatureCache:
    """A buffer is reused once its features are collected, or when it is the oldest of a full cache.

    Every method requires `lock`.
    """

    def __init__(self, lock: StreamLock) -> None:
        self._lock = lock
        self._entries: list[CacheEntry] = []  # from the oldest
        self._byte_count = 0

    def insert(self, source: DeviceTensor, frame_offset: int, frame_shape: Shape) -> tuple[CacheEntry, DeviceFrame]:
        """Enqueue a copy of `source`, which has descriptors at its start and a frame at `frame_offset` bytes."""
        buffer = self._acquire_buffer(source.nbytes)
        self._lock.stream.copy(buffer, source)
        frame = DeviceFrame(self._lock, buffer.create_view(frame_shape, np.uint8, frame_offset))
        entry = CacheEntry(buffer, frame)
        self._entries.append(entry)
        self._byte_count += buffer.nbytes
        return entry, frame

    def find_descriptors(self, descriptors: np.ndarray) -> DeviceTensor | None:
        """Return the buffer that starts with a copy of `descriptors`, if there is one."""
        if not descriptors.flags.writeable:
            for entry in reversed(self._entries):
                if entry.get_descriptors() is descriptors:
                    return entry.buffer
        return None

    def _acquire_buffer(self, byte_count: int) -> DeviceTensor:
        for entry in self._entries:
            if entry.buffer.nbytes >= byte_count and entry.get_frame() is None and entry.get_descriptors() is None:
                return self._evict_entry(entry)
        while len(self._entries) >= MIN_ENTRY_COUNT and self._byte_count + byte_count > MAX_CACHE_BYTES:
            buffer = self._evict_entry(self._entries[0])
            if buffer.nbytes >= byte_count:
                return buffer
        return allocate_tensor(byte_count, np.uint8)

    def _evict_entry(self, entry: CacheEntry) -> DeviceTensor:
        frame = entry.get_frame()
        if frame is not None:
            frame.download()
            frame.tensor = None
        self._entries.remove(entry)
        self._byte_count -= entry.buffer.nbytes
        return entry.buffer
