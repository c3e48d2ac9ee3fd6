import os
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from runtime import InputError
from runtime.cli import main
from runtime.video import Frames
from runtime.video.ros_images import decode_raw_image
from tests.helpers.commands import make_panning_frames, read_tracks, write_images

START_SECONDS = 1_700_000_000
RAW_TYPE = "sensor_msgs/msg/Image"
COMPRESSED_TYPE = "sensor_msgs/msg/CompressedImage"
BAG_NAMES = ["ros1.bag", "sqlite3", "mcap"]


def get_raw_fields(pixels, encoding, padding_bytes=3):
    rows = np.ascontiguousarray(pixels).view(np.uint8).reshape(len(pixels), -1)
    rows = np.pad(rows, ((0, 0), (0, padding_bytes)))
    return {
        "height": pixels.shape[0],
        "width": pixels.shape[1],
        "encoding": encoding,
        "is_bigendian": int(pixels.dtype.byteorder == ">"),
        "step": rows.shape[1],
        "data": rows.ravel(),
    }


def write_bag(path, frames):
    """Write `frames` to /raw and /compressed. Frame i is stamped i seconds and 1 ns after `START_SECONDS`."""
    is_ros1 = path.suffix == ".bag"
    typestore = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    serialize = typestore.serialize_ros1 if is_ros1 else typestore.serialize_cdr
    types = typestore.types
    if is_ros1:
        writer = rosbag1.Writer(path)
    else:
        writer = rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin[path.name.upper()])
    with writer:
        raw = writer.add_connection("/raw", RAW_TYPE, typestore=typestore)
        compressed = writer.add_connection("/compressed", COMPRESSED_TYPE, typestore=typestore)
        for index, frame in enumerate(frames):
            stamp = types["builtin_interfaces/msg/Time"](START_SECONDS + index, 1)
            header = types["std_msgs/msg/Header"](*[index] * is_ros1, stamp, "camera")
            raw_message = types[RAW_TYPE](header, **get_raw_fields(frame, "mono8"))
            png_message = types[COMPRESSED_TYPE](
                header, "mono8; png compressed", cv2.imencode(".png", frame)[1].ravel()
            )
            writer.write(raw, (index + 1) * 10**8, serialize(raw_message, RAW_TYPE))
            writer.write(compressed, (index + 1) * 10**8, serialize(png_message, COMPRESSED_TYPE))
    return path


@pytest.mark.parametrize("name", BAG_NAMES)
def test_raw_and_compressed_topics_give_their_frames_and_stamps(tmp_path, name):
    expected = make_panning_frames(3)
    path = write_bag(tmp_path / name, expected)
    for topic in "/raw", "compressed":
        frames = Frames(path, topic)
        assert frames.count == 3 and frames.fps == pytest.approx(10)
        for index, frame in enumerate(frames):
            np.testing.assert_array_equal(frame, expected[index])
            assert frames.timestamp_ns == (START_SECONDS + index) * 10**9 + 1
        assert index == 2


def test_track_writes_the_tracks_of_the_frames_with_exact_timestamps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = make_panning_frames(3)
    write_bag(tmp_path / "ros1.bag", frames)
    write_images("frames", {f"{index}.png": frame for index, frame in enumerate(frames)})
    assert main(["track", "ros1.bag", "--topic", "/raw", "--out", "bag.csv"]) == 0
    assert main(["track", "frames", "--out", "frames.csv"]) == 0
    np.testing.assert_array_equal(read_tracks("bag.csv"), read_tracks("frames.csv"))
    lines = (tmp_path / "bag.csv").read_text().splitlines()
    assert lines[0] == "frame,id,x,y,timestamp" and lines[-1].endswith(",1700000002.000000001")


@pytest.mark.parametrize(
    ("topic", "expected_message"), [("/absent", "no image topic '/absent'"), (None, "requires a topic")]
)
def test_wrong_topic_lists_the_image_topics(tmp_path, topic, expected_message):
    with pytest.raises(InputError, match=f"{expected_message}.*/compressed, /raw"):
        Frames(write_bag(tmp_path / "ros1.bag", make_panning_frames(1)), topic)


@pytest.mark.parametrize("name", BAG_NAMES)
def test_truncated_bag_is_named(tmp_path, name):
    path = write_bag(tmp_path / name, make_panning_frames(3))
    data_path = path if path.is_file() else next(path.glob(f"{name}*"))
    os.truncate(data_path, data_path.stat().st_size // 2)
    with pytest.raises(InputError, match=f"{name} as a ROS bag"):
        list(Frames(path, "/raw"))


BGRA = np.random.default_rng(0).integers(0, 256, (4, 6, 4), np.uint8)
GRAY = BGRA[..., 0]


@pytest.mark.parametrize(
    ("encoding", "stored", "expected"),
    [
        ("rgb8", BGRA[..., 2::-1], BGRA[..., :3]),
        ("bgra8", BGRA, BGRA),
        ("rgba16", BGRA[..., [2, 1, 0, 3]].astype("<u2"), BGRA),
        ("mono16", GRAY.astype(">u2"), GRAY),
        ("32FC1", GRAY.astype("<f4"), GRAY),
        ("yuv422", BGRA[..., 1::-1], GRAY),
        ("yuv422_yuy2", BGRA[..., :2], GRAY),
        ("bayer_grbg8", np.tile(np.uint8([[0, 200], [0, 0]]), (2, 3)), np.full((4, 6), 60)),
    ],
)
def test_raw_encodings(encoding, stored, expected):
    message = SimpleNamespace(**get_raw_fields(stored, encoding))
    np.testing.assert_array_equal(decode_raw_image(message, "message"), expected)


@pytest.mark.parametrize(
    ("changes", "expected_message"), [({"height": 5}, "corrupt"), ({"encoding": "h264"}, "'h264'")]
)
def test_invalid_raw_message_is_rejected(changes, expected_message):
    with pytest.raises(InputError, match=expected_message):
        decode_raw_image(SimpleNamespace(**get_raw_fields(GRAY, "mono8") | changes), "message")
