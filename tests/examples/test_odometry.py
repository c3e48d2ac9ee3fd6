"""The odometry example, on frames that are rendered from the walls of a room."""

import re
import runpy
from pathlib import Path

import cv2
import numpy as np
import pytest

from runtime import samples
from tests.helpers.images import add_noise, load_scenes

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/odometry.py"
WIDTH, HEIGHT = 320, 240
INTRINSICS = np.array([[260, 0, 159.5], [0, 260, 119.5], [0, 0, 1]])
FRAME_COUNT = 50
# The top-left corner of each wall, and its edges along the texture's x and y, in meters. Later walls are in front.
WALLS = [
    ([-4, -2.5, 5], [6, 0, 0], [0, 4.5, 0]),
    ([2, -2.5, 5], [3, 0, -4], [0, 4.5, 0]),
    ([-4, 1.2, 5], [8, 0, 0], [0, 0, -3.5]),
]


def render_frame(camera_to_world):
    frame = np.zeros((HEIGHT, WIDTH), np.uint8)
    projection = INTRINSICS @ np.linalg.inv(camera_to_world)[:3]
    for (corner, x_edge, y_edge), texture in zip(WALLS, load_scenes((400, 300)), strict=False):
        texture_to_world = np.vstack([np.c_[np.divide(x_edge, 400), np.divide(y_edge, 300), corner], [0, 0, 1]])
        homography = projection @ texture_to_world
        cv2.warpPerspective(texture, homography, (WIDTH, HEIGHT), frame, borderMode=cv2.BORDER_TRANSPARENT)
    return frame


@pytest.fixture
def run_odometry(monkeypatch, capsys, tmp_path):
    """Return a function that runs the example in `tmp_path`, and returns its status, output and error output."""
    monkeypatch.chdir(tmp_path)
    np.savetxt("K.txt", INTRINSICS)

    def run(*arguments):
        status = runpy.run_path(str(EXAMPLE_PATH))["main"](list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


def test_trajectory_follows_the_ground_truth_and_relocalizes(run_odometry):
    Path("frames").mkdir()
    poses = []
    for index, time in enumerate(np.linspace(0, 1, FRAME_COUNT)):
        pose = np.eye(4)
        pose[:3, :3] = cv2.Rodrigues(np.array([0, 0.3 * time, 0.2 * np.sin(3 * time)]))[0]
        pose[:3, 3] = [1.5 * time - 0.8, 0.1 * np.sin(6 * time), 0.5 * np.sin(3 * time)]
        cv2.imwrite(f"frames/{index}.png", add_noise(render_frame(pose), seed=index))
        poses.append(pose.ravel())
    np.savetxt("poses.txt", poses)

    status, output, _ = run_odometry("frames", "K.txt", "path.png", "--ground-truth", "poses.txt", "--replay")
    assert status == 0
    assert int(output.split()[0]) > 0.8 * FRAME_COUNT
    assert float(re.search(r"RMS error (\S+) m", output)[1]) < 0.02
    count, distance = re.search(r"(\d+) relocalizations .* at most (\S+) m", output).groups()
    assert int(count) == 2
    assert float(distance) < 0.03
    assert cv2.imread("path.png") is not None


def test_stereo_pair_is_one_step_to_the_right(run_odometry):
    Path("K.txt").write_text("995 0 311\n0 995 255\n0 0 1")
    words = run_odometry(samples.LEFT.parent, "K.txt", "path.png")[1].split()
    assert words[0] == "1"
    assert float(words[3]) > 0.9
    assert Path("path.png").exists()


def test_fixed_camera_takes_no_step(run_odometry):
    Path("frames").mkdir()
    for index in range(3):
        cv2.imwrite(f"frames/{index}.png", add_noise(render_frame(np.eye(4)), seed=index))
    status, output, _ = run_odometry("frames", "K.txt", "path.png", "--replay")
    assert (status, output.split()[0]) == (0, "0")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["missing", "K.txt", "path.png"], "missing"),
        ([samples.LEFT.parent, "one_pose.txt", "path.png"], "one_pose.txt contains 16 numbers"),
        ([samples.LEFT.parent, "K.txt", "K.txt"], "would overwrite"),
        ([samples.LEFT.parent, "K.txt", "path.unknown"], "path.unknown"),
        ([samples.LEFT.parent, "K.txt", "path.png", "--ground-truth", "K.txt"], "K.txt, line 1"),
        ([samples.LEFT.parent, "K.txt", "path.png", "--ground-truth", "one_pose.txt"], "1 poses for 2 frames"),
    ],
)
def test_bad_input_is_named_in_one_line(run_odometry, arguments, expected_message):
    np.savetxt("one_pose.txt", np.eye(4).reshape(1, 16))
    status, _, error_output = run_odometry(*arguments)
    assert status == 2
    assert error_output.splitlines()[-1].startswith("error:")
    assert expected_message in error_output.splitlines()[-1]
