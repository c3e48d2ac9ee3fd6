import os
from fractions import Fraction

import av
import numpy as np
import pytest

from runtime import InputError
from runtime.video import Frames, open_video_writer
from tests.helpers.commands import make_panning_frames, write_video


@pytest.mark.parametrize(("pixel_format", "offset"), [("gray", 0), ("gray12le", 3000), ("gray16le", 7000)])
def test_lossless_video_gives_its_stored_values(tmp_path, pixel_format, offset):
    expected = [frame.astype(np.uint16) + offset if offset else frame for frame in make_panning_frames(3)]
    frames = Frames(write_video(tmp_path / "a.mkv", expected, pixel_format=pixel_format))
    np.testing.assert_array_equal(np.array(list(frames)), np.array(expected), strict=True)


def test_deep_color_video_is_not_reduced_to_eight_bits(tmp_path):
    [frame] = Frames(write_video(tmp_path / "a.mkv", make_panning_frames(1), pixel_format="yuv420p10le"))
    assert frame.dtype == np.uint16 and frame.shape == (150, 200, 3) and frame.max() > 50_000


def test_display_rotation_is_applied(tmp_path):
    stored = make_panning_frames(1)
    [frame] = Frames(write_video(tmp_path / "a.mov", stored, "png", rotation=90))
    np.testing.assert_array_equal(frame, np.rot90(stored[0]))


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".avi"])
@pytest.mark.parametrize("fps", [120.013, 30000 / 1001, 0.5])
def test_written_video_has_its_frames_and_rate(tmp_path, suffix, fps):
    expected = [np.dstack([frame, frame // 2, frame // 4])[:149, :199] for frame in make_panning_frames()]
    with open_video_writer(tmp_path / f"a{suffix}", fps) as append_frame:
        for frame in expected:
            append_frame(frame)
    frames = Frames(tmp_path / f"a{suffix}")
    assert np.abs(np.array(list(frames), int) - expected).mean() < 5
    assert frames.fps == pytest.approx(fps, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "options"),
    [
        ("a.avi", "mjpeg", "yuvj420p", None),
        ("a.mkv", "ffv1", "gray", None),
        ("a.mp4", "libx264", "yuv420p", {"movflags": "faststart"}),
        ("a.mp4", "mpeg4", "yuv420p", {"movflags": "faststart"}),
    ],
)
def test_truncated_video_raises_after_its_readable_frames(tmp_path, name, codec, pixel_format, options):
    path = write_video(tmp_path / name, make_panning_frames(40), codec, pixel_format, options=options)
    assert len(list(Frames(path))) == 40
    os.truncate(path, path.stat().st_size * 9 // 10)
    frames = []
    with pytest.raises(InputError, match="truncated"):
        for frame in Frames(path):
            frames.append(frame)
    assert 10 < len(frames) < 40


@pytest.mark.parametrize("name", ["a.mkv", "a.mov", "a.avi"])
def test_dropped_frames_and_longer_audio_are_not_truncation(tmp_path, name):
    with av.open(str(tmp_path / name), "w") as container:
        video = container.add_stream("mpeg4", 30, width=200, height=150)
        audio = container.add_stream("pcm_s16le", 8000, layout="mono")
        for pts, pixels in zip([0, 1, 5, 6, 15], make_panning_frames(5), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "gray")
            frame.pts = pts
            frame.time_base = Fraction(1, 30)
            container.mux(video.encode(frame))
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.int16), layout="mono")
        samples.sample_rate = 8000
        container.mux([*video.encode(None), *audio.encode(samples), *audio.encode(None)])
    assert len(list(Frames(tmp_path / name))) == 5


def test_invalid_sources_are_named(tmp_path):
    (tmp_path / "text.mp4").write_text("text")
    for name, expected_message in ("absent.mp4", "no file"), ("text.mp4", "as a video"):
        with pytest.raises(InputError, match=expected_message):
            Frames(tmp_path / name)
    with pytest.raises(InputError, match="topic requires a ROS bag"):
        Frames(tmp_path, "/camera")
