"""The CSV output of `rfmatch track`."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from runtime.core.atomic import atomic_write, is_stream, open_stream, translate_write_errors
from runtime.tracker import Tracks


@contextmanager
def open_track_table(path: Path, has_timestamps: bool) -> Iterator[Callable[[int, Tracks, int | None], None]]:
    """Yield a function that appends the rows of one frame, given its index, its tracks and its timestamp in ns.

    A stream receives each frame at once. A file appears when the block succeeds, and contains only whole frames even
    if an append has failed.
    """
    is_file = not is_stream(path)
    header = "frame,id,x,y,timestamp\n" if has_timestamps else "frame,id,x,y\n"

    def append_text(text: str) -> None:
        data = memoryview(text.encode())
        written_bytes = 0
        with translate_write_errors(path):
            try:
                while written_bytes < len(data):
                    written_bytes += os.write(file.fileno(), data[written_bytes:])
            except OSError:
                if is_file:
                    file.truncate(os.fstat(file.fileno()).st_size - written_bytes)
                raise

    def append_frame(frame_index: int, tracks: Tracks, timestamp_ns: int | None) -> None:
        timestamp = "" if timestamp_ns is None else ",{}.{:09d}".format(*divmod(timestamp_ns, 10**9))
        row_format = f"{frame_index},%d,%.2f,%.2f{timestamp}\n"
        values = np.column_stack([tracks.ids, tracks.points]).ravel().tolist()
        append_text(row_format * len(tracks) % tuple(values))

    with translate_write_errors(path), ExitStack() as stack:
        file = stack.enter_context(stack.enter_context(atomic_write(path)).open("wb") if is_file else open_stream(path))
        append_text(header)
        yield append_frame
