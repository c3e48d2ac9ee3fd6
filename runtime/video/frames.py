"""One iterator over every source of frames."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from runtime.core.atomic import PathLike
from runtime.errors import InputError
from runtime.images import list_images, read_image
from runtime.video.bags import inspect_bag, is_bag, read_bag
from runtime.video.decoding import inspect_video, read_video

DEFAULT_FPS = 30.0


class Frames:
    """Iterates over the frames of a source: gray, BGR or BGRA arrays at the source's bit depth.

    Args:
        source: A video file, a directory of images in natural order, a ROS 1 or ROS 2 bag, or a camera's index.
        topic: The image topic of a bag. It may be omitted if the bag has only one.

    Attributes:
        fps: Frames per second; 30 if the source does not declare it.
        count: The number of frames that the source declares, or 0.
        paths: The files that are read.
        timestamp_ns: For a bag, the header stamp of the latest frame in nanoseconds; otherwise None.

    Raises:
        InputError: `source` cannot be opened. Iteration raises it after the last readable frame of a corrupt or
            truncated source.
    """

    def __init__(self, source: PathLike | int, topic: str | None = None) -> None:
        self.count = 0
        self.paths: list[Path] = []
        self.timestamp_ns: int | None = None
        self._source = source
        self._read_frames: Callable[[], Iterator[np.ndarray]]
        fps = 0.0
        if not isinstance(source, int) and not Path(source).exists():
            raise InputError(f"there is no file or directory {source}")
        if not isinstance(source, int) and is_bag(Path(source)):
            self.paths = [Path(source)]
            self.timestamp_ns = 0
            topic, self.count, fps = inspect_bag(Path(source), topic)
            self._read_frames = partial(self._read_bag, Path(source), topic)
        elif topic is not None:
            raise InputError(f"a topic requires a ROS bag (.bag, .mcap, .db3 or a ROS 2 directory), got {source}")
        elif isinstance(source, int):
            capture = cv2.VideoCapture(source)
            if not capture.isOpened():
                raise InputError(f"cannot open camera {source}")
            fps = capture.get(cv2.CAP_PROP_FPS)
            self._read_frames = partial(_read_camera, capture, source)
        elif Path(source).is_dir():
            self.paths = list_images(source, required=True)
            self.count = len(self.paths)
            self._read_frames = partial(map, read_image, self.paths)
        else:
            self.paths = [Path(source)]
            if Path(source).is_file():  # a pipe can be opened only once
                self.count, fps = inspect_video(Path(source))
            self._read_frames = partial(read_video, Path(source))
        self.fps = fps if fps > 0 else DEFAULT_FPS

    def __iter__(self) -> Iterator[np.ndarray]:
        frame = None
        for frame in self._read_frames():
            yield frame
        if frame is None:
            raise InputError(f"{self._source} contains no frames")

    def _read_bag(self, path: Path, topic: str) -> Iterator[np.ndarray]:
        for frame, timestamp_ns in read_bag(path, topic):
            self.timestamp_ns = timestamp_ns
            yield frame


def _read_camera(capture: cv2.VideoCapture, index: int) -> Iterator[np.ndarray]:
    while True:
        has_frame, frame = capture.read()
        if not has_frame:
            raise InputError(f"camera {index} stopped delivering frames")
        yield frame
