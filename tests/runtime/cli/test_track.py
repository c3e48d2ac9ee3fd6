import os
import signal
from pathlib import Path

import numpy as np
import pytest

from runtime import Tracker
from runtime.cli import main
from runtime.video import Frames
from tests.helpers.commands import (
    assert_one_line_error,
    make_panning_frames,
    read_tracks,
    run_command,
    start_command,
    write_images,
    write_video,
)

OUTPUTS = ["--out", "tracks.csv", "--video", "tracks.mp4"]


@pytest.fixture(autouse=True)
def frame_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images("frames", {f"{index}.png": frame for index, frame in enumerate(make_panning_frames())})


def count_output_frames():
    """Return the frame counts of the CSV and of the video."""
    return len(set(read_tracks("tracks.csv")[:, 0])), len(list(Frames("tracks.mp4")))


def assert_tracks_of_default_tracker(path, frames):
    tracker = Tracker()
    expected = []
    for index, tracks in enumerate(map(tracker.update, frames)):
        expected.append(np.column_stack([np.full(len(tracks), index), tracks.ids, tracks.points]))
    np.testing.assert_allclose(read_tracks(path), np.concatenate(expected), atol=0.0051)


def test_directory_gives_the_tracks_of_a_default_tracker(capsys):
    assert main(["track", "frames", *OUTPUTS]) == 0
    assert "12 frames at" in capsys.readouterr().out and count_output_frames() == (12, 12)
    assert_tracks_of_default_tracker("tracks.csv", make_panning_frames())


def test_sixteen_bit_video_gives_the_tracks_of_its_arrays():
    frames = [7000 + frame.astype(np.uint16) for frame in make_panning_frames(4)]
    write_video("thermal.mkv", frames, pixel_format="gray16le")
    assert main(["track", "thermal.mkv", *OUTPUTS]) == 0
    assert_tracks_of_default_tracker("tracks.csv", frames)


def test_mask_and_frame_limit():
    write_images(".", {"mask.png": np.uint8(np.indices((150, 200))[1] >= 100)})
    assert main(["track", "frames", "--mask", "mask.png", "--frames", "3", *OUTPUTS]) == 0
    assert read_tracks("tracks.csv")[:, 2].min() > 99 and count_output_frames() == (3, 3)


@pytest.mark.parametrize(("max_missed_frames", "expected_survival"), [(0, False), (1, True)])
def test_max_missed_frames_decides_whether_tracks_survive_a_blank_frame(max_missed_frames, expected_survival):
    write_images("frames", {"1.png": np.zeros((150, 200), np.uint8)})
    main(["track", "frames", "--frames", "3", "--max-missed-frames", str(max_missed_frames), *OUTPUTS[:2]])
    frame_indices, ids = read_tracks("tracks.csv").T[:2]
    assert np.isin(ids[frame_indices == 2], ids[frame_indices == 0]).any() == expected_survival


def test_unreadable_last_frame_keeps_the_finished_frames(capsys):
    Path("frames/12.png").write_text("text")
    assert main(["track", "frames", *OUTPUTS]) == 2
    assert "12.png" in capsys.readouterr().err and count_output_frames() == (12, 12)


def test_truncated_video_fails_and_keeps_the_finished_frames(capsys):
    write_video("input.mkv", make_panning_frames())
    os.truncate("input.mkv", os.path.getsize("input.mkv") // 2)
    assert main(["track", "input.mkv", *OUTPUTS]) == 2
    assert "input.mkv is truncated" in capsys.readouterr().err and count_output_frames() in [(5, 5), (6, 6)]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_keeps_both_outputs(signal_number):
    os.mkfifo("frames/12.png")
    process = start_command(
        "track", "frames", *OUTPUTS, preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL)
    )
    with open("frames/12.png", "wb"):  # returns once the command waits for this frame
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=60)
    assert (process.returncode, stderr) == (0, "") and count_output_frames() == (12, 12)
    assert sorted(os.listdir()) == ["frames", "tracks.csv", "tracks.mp4"]


@pytest.mark.parametrize("name", ["tracks.mp4", "tracks.avi"])
def test_full_disk_leaves_no_unplayable_video(name):
    result = run_command("track", "frames", "-k", 10, "--out", "tracks.csv", "--video", name, max_file_bytes=10_000)
    assert_one_line_error(result, f"cannot write {name}: File too large")
    assert sorted(os.listdir()) == ["frames", "tracks.csv"]


def test_full_disk_keeps_the_whole_frames_of_the_csv():
    assert_one_line_error(
        run_command("track", "frames", *OUTPUTS[:2], max_file_bytes=40_000), "cannot write tracks.csv"
    )
    frame_count = len(set(read_tracks("tracks.csv")[:, 0]))
    assert 0 < frame_count < 12
    assert_tracks_of_default_tracker("tracks.csv", make_panning_frames(frame_count))


def test_csv_is_streamed_to_redirected_stdout_without_the_summary():
    with open("log.csv", "w") as log:
        inode = os.fstat(log.fileno()).st_ino
        result = run_command("track", "frames", "--out", "/dev/stdout", stdout=log)
    assert result.returncode == 0 and "12 frames at" in result.stderr and os.stat("log.csv").st_ino == inode
    assert_tracks_of_default_tracker("log.csv", make_panning_frames())
