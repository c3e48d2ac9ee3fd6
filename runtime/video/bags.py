"""Reading of image topics from ROS 1 and ROS 2 bags with `rosbags`, which is imported on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import Error, InputError
from runtime.video.ros_images import decode_compressed_image, decode_raw_image

BAG_SUFFIXES = (".bag", ".db3", ".mcap")
DECODERS = {"sensor_msgs/msg/Image": decode_raw_image, "sensor_msgs/msg/CompressedImage": decode_compressed_image}
NANOSECONDS_PER_SECOND = 10**9


def is_bag(path: Path) -> bool:
    """Return whether `path` is a bag file, or a ROS 2 bag's directory."""
    if not path.is_dir():
        return path.suffix.lower() in BAG_SUFFIXES
    return (path / "metadata.yaml").is_file() and any(
        not set(entry.suffixes).isdisjoint(BAG_SUFFIXES) for entry in path.iterdir()
    )


def inspect_bag(path: Path, topic: str | None) -> tuple[str, int, float]:
    """Return the name, the message count and the mean rate of the image topic `topic`, or of the only one.

    Raises:
        InputError: `path` is unreadable, or `topic` selects no image topic. The message lists those that exist.
    """
    with _open_bag(path) as reader:
        topics = sorted({connection.topic for connection in reader.connections if connection.msgtype in DECODERS})
        selected_topics = [name for name in topics if topic is None or name.lstrip("/") == topic.lstrip("/")]
        if not topics:
            raise InputError(f"{path} has no image topic" + (f" '{topic}', nor any other" if topic else ""))
        if len(selected_topics) != 1:
            cause = "requires a topic" if topic is None else f"has no image topic '{topic}'"
            raise InputError(f"{path} {cause}; its image topics are {', '.join(topics)}")
        count = reader.topics[selected_topics[0]].msgcount
        return selected_topics[0], count, (count - 1) * NANOSECONDS_PER_SECOND / max(reader.duration, 1)


def read_bag(path: Path, topic: str) -> Iterator[tuple[np.ndarray, int]]:
    """Yield each image of `topic` with its header's stamp in nanoseconds, or its recording time if that is zero."""
    with _open_bag(path) as reader:
        connections = [item for item in reader.connections if item.topic == topic and item.msgtype in DECODERS]
        for index, (connection, recording_time_ns, data) in enumerate(reader.messages(connections)):
            message = reader.deserialize(data, connection.msgtype)
            pixels = DECODERS[connection.msgtype](message, f"message {index} of {topic}")
            stamp = message.header.stamp
            yield pixels, stamp.sec * NANOSECONDS_PER_SECOND + stamp.nanosec or recording_time_ns


@contextmanager
def _open_bag(path: Path) -> Iterator[Any]:
    try:
        from rosbags.highlevel import AnyReader
        from rosbags.typesys import Stores, get_typestore
    except ImportError as error:
        raise Error('rosbags is not installed; in the rfmatch checkout, run pip install ".[ros]"') from error
    try:
        # Bags from before ROS 2 Iron contain no message definitions.
        with AnyReader([path], default_typestore=get_typestore(Stores.ROS2_HUMBLE)) as reader:
            yield reader
    except Error:
        raise
    except Exception as error:  # each storage format and decompressor has its own exception types
        raise InputError(f"cannot read {path} as a ROS bag: {error}") from error
