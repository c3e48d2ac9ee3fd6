"""Decoding of video files with PyAV, which is imported on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime.core.frame import MAX_PIXELS, validate_image_size
from runtime.errors import InputError

if TYPE_CHECKING:
    import av

# Other containers declare no duration, so FFmpeg estimates it from the file as it is.
CONTAINERS_WITH_DURATION = ("mov", "matroska", "flv")
MAX_MISSING_FRAMES = 1.5  # muxers round the duration, and may omit that of the last frame
UNSCALED_GRAY_FORMATS = ("gray10le", "gray12le", "gray14le", "grayf32le")


def inspect_video(path: Path) -> tuple[int, float]:
    """Return the frame count and the frame rate that a video's header declares, each 0 if absent."""
    with _open_video(path) as (_, stream):
        return stream.frames, float(stream.guessed_rate or 0)


def read_video(path: Path) -> Iterator[np.ndarray]:
    """Yield the frames of a video as gray, BGR or BGRA, at its bit depth and in its display orientation.

    Raises:
        InputError: `path` is not a video. After the last decodable frame: it is truncated or has corrupt packets.
    """
    import av

    with _open_video(path) as (container, stream):
        stream.codec_context.thread_type = "AUTO"
        reformatter = av.video.reformatter.VideoReformatter()
        end_seconds = 0.0
        corrupt_packet_count = 0
        for packet in container.demux():
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None:  # the container's duration covers the audio too
                end_seconds = max(end_seconds, float((timestamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not stream:
                continue
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                corrupt_packet_count += 1
                continue
            corrupt_packet_count += packet.is_corrupt
            for frame in frames:
                pixels = reformatter.reformat(frame, format=_select_pixel_format(frame.format)).to_ndarray()
                yield np.rot90(pixels, round(frame.rotation / 90))

        declared_seconds = _get_declared_duration(container, stream)
        if (declared_seconds - end_seconds) * (stream.guessed_rate or 0) > MAX_MISSING_FRAMES:
            raise InputError(f"{path} is truncated: it ends at {end_seconds:.2f} s of {declared_seconds:.2f} s")
        if corrupt_packet_count:
            raise InputError(f"{path} is truncated or corrupt: {corrupt_packet_count} of its packets are invalid")


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    import av

    # Older PyAV releases raise on metadata that is not UTF-8, unless given an argument that later ones lack.
    arguments: dict[str, Any] = {"metadata_errors": "ignore"} if "metadata_errors" in str(av.open.__doc__) else {}
    try:
        # FFmpeg parses a relative name with a colon as a URL. `max_pixels` limits the frames that it probes.
        with av.open(str(path.absolute()), options={"max_pixels": str(MAX_PIXELS)}, **arguments) as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise InputError(f"cannot read {path} as a video: it has no decodable video stream")
            validate_image_size(stream.codec_context.width, stream.codec_context.height, str(path))
            yield container, stream
    except av.FFmpegError as error:
        raise InputError(f"cannot read {path} as a video: {error.strerror}") from error


def _get_declared_duration(container: Any, stream: Any) -> float:
    """Return the duration in seconds that the header declares, or 0."""
    import av

    container_name = container.format.name.partition(",")[0]
    if container_name == "avi":  # FFmpeg shortens its duration to the file's size, but keeps its frame count
        return float(stream.frames * stream.time_base)
    return (container.duration or 0) / av.time_base if container_name in CONTAINERS_WITH_DURATION else 0.0


def _select_pixel_format(source_format: "av.VideoFormat") -> str:
    components = source_format.components
    is_deep = max(component.bits for component in components) > 8
    if len(components) == 1 and not source_format.has_palette:
        if source_format.name in UNSCALED_GRAY_FORMATS:  # so that `input_range` refers to the stored values
            return source_format.name
        return "gray16le" if is_deep else "gray"
    if any(component.is_alpha for component in components):
        return "bgra64le" if is_deep else "bgra"
    return "bgr48le" if is_deep else "bgr24"
