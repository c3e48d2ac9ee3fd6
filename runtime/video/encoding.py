"""Encoding of video files with PyAV, which is imported on first use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from runtime.core.atomic import PathLike, atomic_write, translate_write_errors
from runtime.errors import InputError

# The codec and its pixel format, by the file's suffix.
CODECS = {
    ".mp4": ("mpeg4", "yuv420p"),
    ".mov": ("mpeg4", "yuv420p"),
    ".mkv": ("mpeg4", "yuv420p"),
    ".avi": ("mjpeg", "yuvj420p"),
}
QUANTIZER = 4  # from 1, the best quality, to 31
MAX_TIME_BASE_DENOMINATOR = 65535  # MPEG-4's limit


@contextmanager
def open_video_writer(path: PathLike, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends a uint8 BGR frame, resized to the first one's size.

    The file appears only if the block and every append succeed, so it is always playable.

    Args:
        path: The output. Its suffix, one of `CODECS`, selects the format.
        fps: Frames per second.

    Raises:
        InputError: the suffix is unknown, no frame was appended, or `path` cannot be written.
    """
    import av

    suffix = Path(path).suffix.lower()
    if suffix not in CODECS:
        raise InputError(f"cannot write {path}: its suffix must be one of {', '.join(CODECS)}")
    codec_name, pixel_format = CODECS[suffix]
    rate = 1 / Fraction(1 / fps).limit_denominator(MAX_TIME_BASE_DENOMINATOR)
    reformatter = av.video.reformatter.VideoReformatter()
    frame_count = 0
    append_error: InputError | None = None

    def append_frame(pixels: np.ndarray) -> None:
        nonlocal frame_count, append_error
        if not frame_count:
            encoder.height, encoder.width = pixels.shape[:2]
        frame = av.VideoFrame.from_ndarray(pixels, "bgr24")
        try:
            with _translate_ffmpeg_errors(path):
                frame = reformatter.reformat(frame, encoder.width, encoder.height, pixel_format)
                frame.pts = frame_count
                container.mux(stream.encode(frame))
        except InputError as error:
            append_error = error
            raise
        frame_count += 1

    with atomic_write(path) as temporary_path, _translate_ffmpeg_errors(path):
        temporary_path.touch()  # FFmpeg opens it only for the first frame, too late to report a bad path
        container = av.open(str(temporary_path), "w")
        try:
            stream: Any = container.add_stream(codec_name, rate, {"qmin": str(QUANTIZER), "qmax": str(QUANTIZER)})
            encoder = stream.codec_context
            encoder.pix_fmt = pixel_format
            yield append_frame
            if append_error:
                raise append_error
            if not frame_count:
                raise InputError(f"cannot write {path}: there are no frames")
            container.mux(stream.encode(None))
        except BaseException:
            with suppress(av.FFmpegError):
                container.close()
            raise
        container.close()


@contextmanager
def _translate_ffmpeg_errors(path: PathLike) -> Iterator[None]:
    import av

    try:
        with translate_write_errors(path):
            yield
    except av.FFmpegError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
